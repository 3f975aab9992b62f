"""A GGUF file's metadata as transformers' config. What the format leaves unsaid is filled in as llama.cpp does it."""

import math
import re
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig

from kserve_llm.errors import StartupError, excerpt
from kserve_llm.models.fused.families import FAMILIES
from kserve_llm.models.weights.gguf import gemma4
from kserve_llm.models.weights.gguf.attention import YARN_MULTIPLIER, latent_settings, llama4_settings
from kserve_llm.models.weights.gguf.experts import expert_settings
from kserve_llm.models.weights.gguf.hybrids import hybrid_settings
from kserve_llm.models.weights.gguf.metadata import Metadata
from kserve_llm.models.weights.gguf.tensors import FLOATS, read_floats
from kserve_llm.storage.gguf import Header, read_header
from kserve_llm.storage.model import one_line


class Conversion(NamedTuple):
    """How llama.cpp stores one of the fused decoder's families."""

    model_type: str
    name: str
    interleaved: bool = False  # queries and keys are reordered, for RoPE on adjacent pairs
    window_period: int = 1  # every layer has a sliding window but the last of each so many
    wide_query_depth: int | None = None  # the 27B models, known by their depth, scale queries by hidden size / heads
    second_norm: str = "ffn_norm"  # before the feed-forward
    final_norm: str = "output_norm"


_LLAMA = Conversion("llama", "LlamaForCausalLM", interleaved=True)
_MIXTRAL = Conversion("mixtral", "MixtralForCausalLM", interleaved=True)  # stored as a Llama with experts
CONVERSIONS = {  # by general.architecture
    "llama": _LLAMA,  # Mistral too
    "mistral3": _LLAMA,
    "qwen2": Conversion("qwen2", "Qwen2ForCausalLM"),
    "qwen3": Conversion("qwen3", "Qwen3ForCausalLM"),
    "qwen3moe": Conversion("qwen3_moe", "Qwen3MoeForCausalLM"),
    "gpt-oss": Conversion("gpt_oss", "GptOssForCausalLM", window_period=2, second_norm="post_attention_norm"),
    "glm4moe": Conversion("glm4_moe", "Glm4MoeForCausalLM", second_norm="post_attention_norm"),
    "llama4": Conversion("llama4_text", "Llama4ForCausalLM"),
    "deepseek2": Conversion("deepseek_v3", "DeepseekV3ForCausalLM"),
    "smollm3": Conversion("smollm3", "SmolLM3ForCausalLM", interleaved=True),
    "granite": Conversion("granite", "GraniteForCausalLM", interleaved=True),
    "granitemoe": Conversion("granitemoe", "GraniteMoeForCausalLM", interleaved=True),
    "qwen35": Conversion("qwen3_5_text", "Qwen3_5ForCausalLM", second_norm="post_attention_norm"),
    "qwen35moe": Conversion("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", second_norm="post_attention_norm"),
    "qwen3next": Conversion("qwen3_next", "Qwen3NextForCausalLM", second_norm="post_attention_norm"),
    "lfm2": Conversion("lfm2", "Lfm2ForCausalLM", final_norm="token_embd_norm"),
    "lfm2moe": Conversion("lfm2_moe", "Lfm2MoeForCausalLM", final_norm="token_embd_norm"),
    "granitehybrid": Conversion("granitemoehybrid", "GraniteMoeHybridForCausalLM", interleaved=True),
    "phi3": Conversion("phi3", "Phi3ForCausalLM"),
    "gemma": Conversion("gemma", "GemmaForCausalLM"),
    "gemma2": Conversion("gemma2", "Gemma2ForCausalLM", window_period=2, wide_query_depth=46),
    "gemma3": Conversion("gemma3_text", "Gemma3ForCausalLM", window_period=6, wide_query_depth=62),
    "gemma4": Conversion("gemma4_text", "Gemma4ForCausalLM", window_period=6),
}
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_UNSERVED = {  # settings that make a model something else when they are not zero
    "pooling_type": "is an embedding model",
    "attention.temperature_scale": "scales its attention by position",
    YARN_MULTIPLIER: "has a variant of YaRN",
}
_ALWAYS_WIDE = re.compile(r"\.bias$|ffn_gate_inp|ssm_(a$|d$|norm|conv1d)|shortconv\.conv")
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"} | {
    name: name for name in ("top_k", "top_p", "min_p")
}


def read_config(path: Path) -> Any:
    header = read_header(path)
    conversion = conversion_of(path, header)
    metadata = _Settings(path, header)
    usual = partial(metadata.settings, conversion)
    settings = gemma4.settings(metadata, usual) if conversion.model_type == "gemma4_text" else usual()
    try:
        return AutoConfig.for_model(conversion.model_type, architectures=[conversion.name], **settings)
    except Exception as error:  # each model validates in its own way
        raise StartupError(f"the metadata of {path} is not valid: {one_line(error)}") from None


def read_generation_config(path: Path) -> dict[str, Any]:
    """The defaults for sampling. End tokens come with the tokenizer."""
    metadata = read_header(path).metadata
    stated = {name: metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    return {name: _decimal(value) for name, value in stated.items() if value is not None}


def conversion_of(path: Path, header: Header) -> Conversion:
    if header.metadata.get("general.type") == "adapter":
        raise StartupError(f"{path} is an adapter, not a model, and adapters are read only in peft's format")
    architecture = header.metadata.get("general.architecture")
    if str(architecture) not in CONVERSIONS:
        raise StartupError(
            f"{path} is of the architecture {excerpt(architecture)}, and GGUF is served only for "
            f"{', '.join(CONVERSIONS)}: take the model's safetensors"
        )
    conversion = CONVERSIONS[str(architecture)]
    return _MIXTRAL if conversion is _LLAMA and header.metadata.get(f"{architecture}.expert_count") else conversion


def _decimal(value: Any) -> Any:
    """The number that was written, such as 0.7, before it was rounded to float32."""
    return float(f"{value:.7g}") if isinstance(value, float) else value


class _Settings(Metadata):
    """The keys that make up a config."""

    def settings(self, conversion: Conversion) -> dict[str, Any]:
        for key, what in _UNSERVED.items():
            if self.stated.get(key) and (key, conversion.model_type) != (YARN_MULTIPLIER, "deepseek_v3"):
                raise StartupError(f"{self.path} {what} ({self.prefix}{key}), which is not served from GGUF")
        if self.stated.get("attention.causal") is False:
            raise StartupError(f"{self.path} is not a causal language model, and only those are served")
        if "token_embd.weight" not in self.tensors:
            raise StartupError(f"the weights are incomplete: {self.path} has no token_embd.weight")
        hidden, heads, depth = map(self.count, ("embedding_length", "attention.head_count", "block_count"))
        depth -= min(depth - 1, self.count("nextn_predict_layers", 0))  # which only guess at later tokens
        if depth > len(self.tensors):
            raise StartupError(f"{self.path} is damaged: it states {depth:,} layers, but has fewer tensors")
        family = FAMILIES[conversion.model_type]
        if family.recurrence and isinstance(kv_heads := self.stated.get("attention.head_count_kv"), list):
            self.stated["attention.head_count_kv"] = [each for each in kv_heads if each]  # recurrent layers have none
        head_dim = self.count("attention.key_length", hidden // heads)
        biased = {name.split(".")[-2].partition("_")[0] for name in self.tensors if name.endswith(".bias")}
        settings = {
            "vocab_size": self.tensors["token_embd.weight"].shape[0],
            "hidden_size": hidden,
            "intermediate_size": self.count("feed_forward_length", None) or self._expert_width(),
            "num_hidden_layers": depth,
            "num_attention_heads": heads,
            "num_key_value_heads": self.count("attention.head_count_kv", heads),
            "head_dim": head_dim,
            "max_position_embeddings": self.count("context_length"),
            "rms_norm_eps": self.number("attention.layer_norm_rms_epsilon"),
            "tie_word_embeddings": "output.weight" not in self.tensors,
            "attention_bias": "attn" in biased,
            "mlp_bias": "ffn" in biased,
            "rope_parameters": self._rope(head_dim),
            "dtype": self._dtype(),
            **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),  # a class's defaults are one model's
        }
        if ROPE_TENSORS[0] in self.tensors:
            settings["rope_freqs"] = self._divisors(ROPE_TENSORS[0], self.count("rope.dimension_count", head_dim))
        settings |= expert_settings(self, family.routing)
        settings |= hybrid_settings(self, family, depth) if family.recurrence else {}
        return settings | self._quirks(conversion, settings)

    def _expert_width(self) -> Any:
        """A model with experts in every layer may state no other width."""
        return self.count("expert_feed_forward_length", None) or self.count("feed_forward_length")

    def _quirks(self, conversion: Conversion, settings: dict[str, Any]) -> dict[str, Any]:
        depth, rope, kind = settings["num_hidden_layers"], settings["rope_parameters"], conversion.model_type
        window = self.count("attention.sliding_window", 4096 if kind == "gemma2" else None)
        if kind == "llama4_text":
            return llama4_settings(self, depth)
        if kind == "deepseek_v3":
            return latent_settings(self, rope)
        if kind == "smollm3":
            return {"no_rope_layers": [int(rotates) for rotates in self.pattern("attention.rope_pattern", 4, depth)]}
        if FAMILIES[kind].multipliers:
            rotates = self.stated.get("rope.scaling.finetuned") is not False  # the converter's switch for RoPE
            if not (rotates or FAMILIES[kind].rope_layers):
                raise StartupError(f"{self.path} is a Granite without RoPE, which is not served from GGUF")
            return {
                "embedding_multiplier": self.number("embedding_scale", 1.0),
                "attention_multiplier": self.number("attention.scale", settings["head_dim"] ** -0.5),
                "residual_multiplier": self.number("residual_scale", 1.0),
                "logits_scaling": self.number("logit_scale"),
            }
        if kind == "phi3":
            original = self.count("rope.scaling.original_context_length", settings["max_position_embeddings"])
            return {"sliding_window": window, "original_max_position_embeddings": original}
        if FAMILIES[kind].partial_rope:  # whose class would rotate a part of a head, unless it is told
            rope.setdefault("partial_rotary_factor", 1.0)
        if kind == "glm4_moe":
            return {"use_qk_norm": "blk.0.attn_q_norm.weight" in self.tensors}
        if conversion.window_period == 1:
            return {}
        slides = self.pattern("attention.sliding_window_pattern", conversion.window_period, depth)
        layer_types = ["sliding_attention" if window and each else "full_attention" for each in slides]
        if kind == "gpt_oss":
            return {"sliding_window": window, "layer_types": layer_types}
        wide = settings["hidden_size"] // settings["num_attention_heads"]
        quirks = {
            "sliding_window": window,
            "layer_types": layer_types,
            "query_pre_attn_scalar": wide if depth == conversion.wide_query_depth else settings["head_dim"],
            "attn_logit_softcapping": self.number("attn_logit_softcapping", 50.0 if kind == "gemma2" else None),
            "final_logit_softcapping": self.number("final_logit_softcapping", 30.0 if kind == "gemma2" else None),
        }
        if kind == "gemma3_text":
            local = {"rope_type": "default", "rope_theta": self.number("rope.freq_base_swa", 10_000.0)}
            quirks["rope_parameters"] = {"full_attention": rope, "sliding_attention": local}
        return quirks

    def _rope(self, head_dim: int) -> dict[str, Any]:
        width, context = self.count("rope.dimension_count", head_dim), self.count("context_length")
        rope = {"rope_type": "default", "rope_theta": self.number("rope.freq_base", 10_000.0)}
        if width > head_dim:
            raise StartupError(f"{self.path} is damaged: RoPE covers {width} of a head's {head_dim} features")
        if width < head_dim:  # transformers rounds the product down
            rope["partial_rotary_factor"] = (width + 0.5) / head_dim
        original = {"original_max_position_embeddings": self.count("rope.scaling.original_context_length", context)}
        if self.tensors.keys() & ROPE_TENSORS[1:]:
            short, long = (self._divisors(name, width) for name in ROPE_TENSORS[1:])
            scale = self.number("rope.scaling.attn_factor", 1.0)
            factors = {"short_factor": short, "long_factor": long, "attention_factor": scale}
            return rope | original | factors | {"rope_type": "longrope"}
        kind = self.stated.get("rope.scaling.type", "linear")
        factor = self.number("rope.scaling.factor", self.number("rope.scale_linear", 1.0))
        if kind not in ("none", "linear", "yarn"):
            raise StartupError(f"{self.path} has the RoPE scaling {excerpt(kind)}, but no factors for it")
        if kind == "none" or factor == 1:
            return rope
        rope |= {"rope_type": kind, "factor": factor}
        if kind == "yarn":
            rope |= original | {"truncate": bool(self.stated.get("rope.scaling.yarn_truncate", True))}
            rope["beta_fast"] = self.number("rope.scaling.yarn_beta_fast", 32.0)
            rope["beta_slow"] = self.number("rope.scaling.yarn_beta_slow", 1.0)
            rope["attention_factor"] = (1 + 0.1 * math.log(factor)) * self.number("rope.scaling.attn_factor", 1.0)
        return rope

    def _divisors(self, name: str, width: int) -> list[float]:
        """A number for each of RoPE's frequencies."""
        info = self.tensors.get(name)
        if info is None or info.shape != (width // 2,) or (divisors := read_floats(name, info)).min() <= 0:
            raise StartupError(f"{self.path} is damaged: {name} must hold {width // 2} positive numbers")
        return divisors.tolist()

    def _dtype(self) -> torch.dtype:
        """That of most unquantized matrices. Biases, routers and the like are always float32, so they do not count."""
        counts = Counter[torch.dtype]()
        for name, tensor in self.tensors.items():
            if len(tensor.shape) > 1 and tensor.type in FLOATS and not _ALWAYS_WIDE.search(name):
                counts[FLOATS[tensor.type]] += math.prod(tensor.shape)
        return max(counts, key=counts.__getitem__, default=torch.bfloat16)
