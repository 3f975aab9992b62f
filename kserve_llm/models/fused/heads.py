"""How the families whose attention differs from Llama's describe it, each from its config."""

from dataclasses import dataclass, replace
from typing import Any

from transformers.modeling_rope_utils import yarn_apply_mscale

from kserve_llm.models.fused.rope import NotFused


@dataclass(frozen=True, slots=True)
class Heads:
    """One layer's keys and values."""

    count: int
    width: int  # of a query too
    source: int | None = None  # an earlier layer whose cache it reads, in place of making its own
    keys_are_values: bool = False  # before their norms
    unit_scores: bool = False  # queries and keys get a norm without weights, after RoPE
    unit_values: bool = False


def plain(config: Any, index: int) -> Heads:
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return Heads(config.num_key_value_heads, width)


def llama4(config: Any, index: int) -> Heads:
    return replace(plain(config, index), unit_scores=bool(config.use_qk_norm and config.no_rope_layers[index]))


def llama4_temperature(config: Any) -> tuple[float, int] | None:
    return (config.attn_scale, config.floor_scale) if config.attn_temperature_tuning else None


def gemma4(config: Any, index: int) -> Heads:
    """Its last layers read the keys of the last layer of their type that has any."""
    kind, source, owners = config.layer_types[index], None, config.num_hidden_layers - config.num_kv_shared_layers
    if index >= owners:
        source = max((at for at in range(owners) if config.layer_types[at] == kind), default=None)
        if source is None:
            raise NotFused("a layer shares the keys of no earlier one")
    keys_are_values = config.attention_k_eq_v and kind != "sliding_attention"
    heads = plain(config.per_layer_config[index], index)
    return replace(heads, source=source, keys_are_values=keys_are_values, unit_values=True)


def gemma4_mlp_factor(config: Any, index: int) -> int:
    return 2 if config.use_double_wide_mlp and index >= config.num_hidden_layers - config.num_kv_shared_layers else 1


def latent_scale(config: Any) -> float:
    return float(yarn_apply_mscale(config.rope_parameters, config.qk_head_dim**-0.5))
