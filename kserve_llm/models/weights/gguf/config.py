"""A GGUF file's metadata as transformers' config. What the format leaves unsaid is filled in as llama.cpp does it."""

import math
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig

from kserve_llm.errors import StartupError, excerpt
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


_LLAMA = Conversion("llama", "LlamaForCausalLM", interleaved=True)
CONVERSIONS = {  # by general.architecture
    "llama": _LLAMA,  # Mistral too
    "mistral3": _LLAMA,
    "qwen2": Conversion("qwen2", "Qwen2ForCausalLM"),
    "qwen3": Conversion("qwen3", "Qwen3ForCausalLM"),
    "smollm3": Conversion("smollm3", "SmolLM3ForCausalLM", interleaved=True),
    "granite": Conversion("granite", "GraniteForCausalLM", interleaved=True),
    "phi3": Conversion("phi3", "Phi3ForCausalLM"),
    "gemma": Conversion("gemma", "GemmaForCausalLM"),
    "gemma2": Conversion("gemma2", "Gemma2ForCausalLM", window_period=2, wide_query_depth=46),
    "gemma3": Conversion("gemma3_text", "Gemma3ForCausalLM", window_period=6, wide_query_depth=62),
}
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_UNSERVED = {  # settings that make a model something else when they are not zero
    "expert_count": "is a mixture of experts",
    "pooling_type": "is an embedding model",
    "attention.temperature_scale": "scales its attention by position",
    "rope.scaling.yarn_log_multiplier": "has a variant of YaRN",
}
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"} | {
    name: name for name in ("top_k", "top_p", "min_p")
}
_REQUIRED: Any = object()


def read_config(path: Path) -> Any:
    header = read_header(path)
    conversion = conversion_of(path, header)
    settings = _Metadata(path, header).settings(conversion)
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
    return CONVERSIONS[str(architecture)]


def _decimal(value: Any) -> Any:
    """The number that was written, such as 0.7, before it was rounded to float32."""
    return float(f"{value:.7g}") if isinstance(value, float) else value


class _Metadata:
    """The keys under a file's architecture, each checked as it is read."""

    def __init__(self, path: Path, header: Header) -> None:
        self._path, self._tensors = path, header.tensors
        self._prefix = prefix = f"{header.metadata['general.architecture']}."
        self._stated = {key[len(prefix) :]: value for key, value in header.metadata.items() if key.startswith(prefix)}

    def settings(self, conversion: Conversion) -> dict[str, Any]:
        for key, what in _UNSERVED.items():
            if self._stated.get(key):
                raise StartupError(f"{self._path} {what} ({self._prefix}{key}), which is not served from GGUF")
        if self._stated.get("attention.causal") is False:
            raise StartupError(f"{self._path} is not a causal language model, and only those are served")
        if "token_embd.weight" not in self._tensors:
            raise StartupError(f"the weights are incomplete: {self._path} has no token_embd.weight")
        hidden, heads, depth = map(self._count, ("embedding_length", "attention.head_count", "block_count"))
        if depth > len(self._tensors):
            raise StartupError(f"{self._path} is damaged: it states {depth:,} layers, but has fewer tensors")
        head_dim = self._count("attention.key_length", hidden // heads)
        biased = {name.split(".")[-2].partition("_")[0] for name in self._tensors if name.endswith(".bias")}
        settings = {
            "vocab_size": self._tensors["token_embd.weight"].shape[0],
            "hidden_size": hidden,
            "intermediate_size": self._count("feed_forward_length"),
            "num_hidden_layers": depth,
            "num_attention_heads": heads,
            "num_key_value_heads": self._count("attention.head_count_kv", heads),
            "head_dim": head_dim,
            "max_position_embeddings": self._count("context_length"),
            "rms_norm_eps": self._number("attention.layer_norm_rms_epsilon"),
            "tie_word_embeddings": "output.weight" not in self._tensors,
            "attention_bias": "attn" in biased,
            "mlp_bias": "ffn" in biased,
            "rope_parameters": self._rope(head_dim),
            "dtype": self._dtype(),
            **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),  # a class's defaults are one model's
        }
        if ROPE_TENSORS[0] in self._tensors:
            settings["rope_freqs"] = self._divisors(ROPE_TENSORS[0], self._count("rope.dimension_count", head_dim))
        return settings | self._quirks(conversion, settings)

    def _quirks(self, conversion: Conversion, settings: dict[str, Any]) -> dict[str, Any]:
        depth, rope, kind = settings["num_hidden_layers"], settings["rope_parameters"], conversion.model_type
        window = self._count("attention.sliding_window", 4096 if kind == "gemma2" else None)
        if kind == "smollm3":
            return {"no_rope_layers": [int(rotates) for rotates in self._pattern("attention.rope_pattern", 4, depth)]}
        if kind == "granite":
            if self._stated.get("rope.scaling.finetuned") is False:  # the converter's switch for RoPE
                raise StartupError(f"{self._path} is a Granite without RoPE, which is not served from GGUF")
            return {
                "embedding_multiplier": self._number("embedding_scale", 1.0),
                "attention_multiplier": self._number("attention.scale", settings["head_dim"] ** -0.5),
                "residual_multiplier": self._number("residual_scale", 1.0),
                "logits_scaling": self._number("logit_scale"),
            }
        if kind == "phi3":
            original = self._count("rope.scaling.original_context_length", settings["max_position_embeddings"])
            return {"sliding_window": window, "original_max_position_embeddings": original}
        if kind not in ("gemma2", "gemma3_text"):
            return {}
        slides = self._pattern("attention.sliding_window_pattern", conversion.window_period, depth)
        wide = settings["hidden_size"] // settings["num_attention_heads"]
        quirks = {
            "sliding_window": window,
            "layer_types": ["sliding_attention" if window and each else "full_attention" for each in slides],
            "query_pre_attn_scalar": wide if depth == conversion.wide_query_depth else settings["head_dim"],
            "attn_logit_softcapping": self._number("attn_logit_softcapping", 50.0 if kind == "gemma2" else None),
            "final_logit_softcapping": self._number("final_logit_softcapping", 30.0 if kind == "gemma2" else None),
        }
        if kind == "gemma3_text":
            local = {"rope_type": "default", "rope_theta": self._number("rope.freq_base_swa", 10_000.0)}
            quirks["rope_parameters"] = {"full_attention": rope, "sliding_attention": local}
        return quirks

    def _rope(self, head_dim: int) -> dict[str, Any]:
        width, context = self._count("rope.dimension_count", head_dim), self._count("context_length")
        rope = {"rope_type": "default", "rope_theta": self._number("rope.freq_base", 10_000.0)}
        if width > head_dim:
            raise StartupError(f"{self._path} is damaged: RoPE covers {width} of a head's {head_dim} features")
        if width < head_dim:  # transformers rounds the product down
            rope["partial_rotary_factor"] = (width + 0.5) / head_dim
        original = {"original_max_position_embeddings": self._count("rope.scaling.original_context_length", context)}
        if self._tensors.keys() & ROPE_TENSORS[1:]:
            short, long = (self._divisors(name, width) for name in ROPE_TENSORS[1:])
            scale = self._number("rope.scaling.attn_factor", 1.0)
            factors = {"short_factor": short, "long_factor": long, "attention_factor": scale}
            return rope | original | factors | {"rope_type": "longrope"}
        kind = self._stated.get("rope.scaling.type", "linear")
        factor = self._number("rope.scaling.factor", self._number("rope.scale_linear", 1.0))
        if kind not in ("none", "linear", "yarn"):
            raise StartupError(f"{self._path} has the RoPE scaling {excerpt(kind)}, but no factors for it")
        if kind == "none" or factor == 1:
            return rope
        rope |= {"rope_type": kind, "factor": factor}
        if kind == "yarn":
            rope |= original | {"truncate": bool(self._stated.get("rope.scaling.yarn_truncate", True))}
            rope["beta_fast"] = self._number("rope.scaling.yarn_beta_fast", 32.0)
            rope["beta_slow"] = self._number("rope.scaling.yarn_beta_slow", 1.0)
            rope["attention_factor"] = (1 + 0.1 * math.log(factor)) * self._number("rope.scaling.attn_factor", 1.0)
        return rope

    def _divisors(self, name: str, width: int) -> list[float]:
        """A number for each of RoPE's frequencies."""
        info = self._tensors.get(name)
        if info is None or info.shape != (width // 2,) or (divisors := read_floats(name, info)).min() <= 0:
            raise StartupError(f"{self._path} is damaged: {name} must hold {width // 2} positive numbers")
        return divisors.tolist()

    def _dtype(self) -> torch.dtype:
        """That of most unquantized matrices. Norms are always float32, so they do not count."""
        counts = Counter[torch.dtype]()
        for tensor in self._tensors.values():
            if len(tensor.shape) == 2 and tensor.type in FLOATS:
                counts[FLOATS[tensor.type]] += math.prod(tensor.shape)
        return max(counts, key=counts.__getitem__, default=torch.bfloat16)

    def _pattern(self, key: str, period: int, depth: int) -> list[bool]:
        """A flag for each layer, from a list, or from a period whose last layer alone is false."""
        stated = self._stated.get(key, period)
        if isinstance(stated, list) and len(stated) == depth:
            return [bool(flag) for flag in stated]
        if type(stated) is not int:
            raise self._invalid(key, f"a period or {depth} flags")
        return [not stated or (index + 1) % stated != 0 for index in range(depth)]

    def _count(self, key: str, default: Any = _REQUIRED) -> Any:
        return self._positive(key, default, (int,), "a positive integer, the same for every layer")

    def _number(self, key: str, default: Any = _REQUIRED) -> Any:
        value = self._positive(key, default, (int, float), "a positive number")
        return None if value is None else float(value)

    def _positive(self, key: str, default: Any, types: tuple[type, ...], rule: str) -> Any:
        """Converters write zero for a setting that a model does not have."""
        value = self._stated.get(key)
        if isinstance(value, list) and value and value.count(value[0]) == len(value):
            value = value[0]
        if not value and default is not _REQUIRED:
            return default
        if value is None or type(value) not in types or not 0 < value < 2**31:
            raise self._invalid(key, rule)
        return value

    def _invalid(self, key: str, rule: str) -> StartupError:
        return StartupError(f"{self._prefix}{key} in {self._path} must be {rule}, got {excerpt(self._stated.get(key))}")
