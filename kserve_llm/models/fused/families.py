"""Which models the fused decoder runs, and how their configs describe it."""

from dataclasses import dataclass
from typing import Any

from kserve_llm.kernels.base import Activation, AttentionSpec
from kserve_llm.models.fused.rope import ROPE_TYPES, Rope, read_rope, rope_parameters

_GEMMAS = ("gemma", "gemma2", "gemma3_text")
_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "smollm3", "phi3", *_GEMMAS)
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


class NotFused(Exception):
    """The model needs something that the fused decoder lacks. The message says what."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Architecture:
    body: str  # the module that holds the layers, in transformers
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    attention: tuple[AttentionSpec, ...]  # for each layer
    ropes: tuple[Rope | None, ...]  # for each layer
    activation: Activation
    norm_eps: float
    norm_offset: float  # Gemma stores a norm's weight less one
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    head_norms: bool  # on queries and keys
    output_norms: bool  # on what attention and the MLP add to the residual
    joined: bool  # the checkpoint already joins q, k and v, and gate and up
    tied: bool
    embedding_scale: float
    logit_cap: float | None

    def parameters(self, ranks: int) -> int:
        """Roughly, for one rank."""
        layer = 2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.mlp_size
        return self.hidden_size * (len(self.attention) * layer // ranks + self.vocab_size * (1 if self.tied else 2))


def read_architecture(hf_config: Any) -> Architecture:
    """Each setting is read only for the families where transformers reads it."""
    with_vision = hf_config.model_type == "gemma3"
    config = hf_config.text_config if with_vision else hf_config
    family = config.model_type
    if family not in _FAMILIES:
        raise NotFused(f"{family} is not one of its families")
    if getattr(config, "is_heterogeneous", False):
        raise NotFused("the layers have configs of their own")
    later_gemma = family in ("gemma2", "gemma3_text")
    activation = config.hidden_activation if later_gemma else config.hidden_act
    if activation not in _ACTIVATIONS:
        raise NotFused(f"the activation is {activation}")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if head_dim % 2 or config.num_attention_heads % config.num_key_value_heads:
        raise NotFused("the heads are of an odd width, or do not share KV heads evenly")
    scale = (config.query_pre_attn_scalar if later_gemma else head_dim) ** -0.5
    soft_cap = config.attn_logit_softcapping if family == "gemma2" else None
    attention_bias = family not in ("mistral", "qwen2", "phi3") and config.attention_bias
    return Architecture(
        body="model.language_model" if with_vision else "model",
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        attention=tuple(AttentionSpec(scale, window, soft_cap) for window in _windows(config)),
        ropes=_ropes(config, head_dim),
        activation=_ACTIVATIONS[activation],
        norm_eps=config.rms_norm_eps,
        norm_offset=1.0 if family in _GEMMAS else 0.0,
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family in ("llama", "smollm3") and config.mlp_bias,
        head_norms=family in ("qwen3", "gemma3_text"),
        output_norms=later_gemma,
        joined=family == "phi3",
        tied=bool(hf_config.tie_word_embeddings),
        embedding_scale=config.hidden_size**0.5 if family in _GEMMAS else 1.0,
        logit_cap=config.final_logit_softcapping if later_gemma and not with_vision else None,
    )


def _windows(config: Any) -> list[int | None]:
    if config.model_type in ("mistral", "phi3"):
        return [config.sliding_window] * int(config.num_hidden_layers)
    if config.model_type in ("llama", "gemma"):
        return [None] * int(config.num_hidden_layers)
    if others := set(config.layer_types) - {"full_attention", "sliding_attention"}:
        raise NotFused(f"it has layers of the type {min(others)}")
    return [config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types]


def _ropes(config: Any, head_dim: int) -> tuple[Rope | None, ...]:
    family = config.model_type
    layer_types = config.layer_types if family == "gemma3_text" else [None] * config.num_hidden_layers
    ropes = {}
    for layer_type in set(layer_types):
        parameters = rope_parameters(config, layer_type)
        kind = parameters.get("rope_type")
        if kind not in ROPE_TYPES or (kind == "longrope" and layer_type):
            raise NotFused(f"the RoPE type is {kind}")
        if parameters.get("partial_rotary_factor", 1.0) != 1.0 and family != "phi3":
            raise NotFused(f"RoPE covers part of a head in {family}")
        ropes[layer_type] = read_rope(config, head_dim, layer_type)
    rotates = config.no_rope_layers if family == "smollm3" else [True] * len(layer_types)
    return tuple(ropes[layer_type] if rotates[index] else None for index, layer_type in enumerate(layer_types))
