"""How the hybrid families' configs describe their recurrent layers."""

import math
from dataclasses import dataclass
from typing import Any

from kserve_llm.models.fused.rope import NotFused


@dataclass(frozen=True, kw_only=True)
class Recurrence:
    """The shape of a model's recurrent mixers. A short convolution has a head for each channel, and no keys."""

    taps: int  # of the convolution
    heads: int
    value_dim: int = 1
    key_heads: int = 1  # which Mamba-2 calls groups
    key_dim: int = 1
    eps: float = 0.0  # of the norm on the result
    bias: bool = False  # in the projections
    convolution_bias: bool = False
    joined: bool = False  # Qwen3-Next's projections, which hold all that belongs to one key head after another

    def __post_init__(self) -> None:
        sizes = (self.taps - 1, self.heads, self.value_dim, self.key_heads, self.key_dim)
        if min(sizes) < 1 or self.heads % self.key_heads:
            raise NotFused("the recurrent layers have no past, or heads that do not share key heads evenly")

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def values(self) -> int:
        return self.heads * self.value_dim


def gated_delta(config: Any) -> Recurrence:
    _check_activation(config)
    return Recurrence(
        taps=config.linear_conv_kernel_dim,
        heads=config.linear_num_value_heads,
        value_dim=config.linear_value_head_dim,
        key_heads=config.linear_num_key_heads,
        key_dim=config.linear_key_head_dim,
        eps=config.rms_norm_eps,
        joined=config.model_type == "qwen3_next",
    )


def mamba2(config: Any) -> Recurrence:
    _check_activation(config)
    if tuple(config.time_step_limit or (0, math.inf)) != (0, math.inf):
        raise NotFused("time_step_limit bounds the steps of its recurrent layers")
    return Recurrence(
        taps=config.mamba_d_conv,
        heads=config.mamba_n_heads,
        value_dim=config.mamba_d_head,
        key_heads=config.mamba_n_groups,
        key_dim=config.mamba_d_state,
        eps=config.rms_norm_eps,
        bias=bool(config.mamba_proj_bias),
        convolution_bias=bool(config.mamba_conv_bias),
    )


def short_convolution(config: Any) -> Recurrence:
    bias = bool(config.conv_bias)
    return Recurrence(taps=config.conv_L_cache, heads=config.hidden_size, bias=bias, convolution_bias=bias)


def lfm2_mlp_size(config: Any) -> int:
    """Its config may state the width of a feed-forward without a gate, of which the model has two thirds."""
    size: int = config.intermediate_size
    if not config.block_auto_adjust_ff_dim:
        return size
    size, multiple = int(2 * size / 3), int(config.block_multiple_of)
    if config.block_ffn_dim_multiplier is None:
        return size
    return -(-int(config.block_ffn_dim_multiplier * size) // multiple) * multiple


def _check_activation(config: Any) -> None:
    if config.hidden_act not in ("silu", "swish"):
        raise NotFused(f"the activation of its recurrent layers is {config.hidden_act}")
