"""The shapes that every backend shares. `kernels/reference.py` specifies the operations.

Activations are `[tokens, features]` or `[tokens, heads, width]`. A token's own values are contiguous, but tokens
may be strided, as the slices of a joined projection are. Operations write into the caller's buffers.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Activation = Literal["silu", "gelu_tanh", "sigmoid", "identity"]
FP8, FP8_MAX = torch.float8_e4m3fn, 448.0  # of the cache. Values are stored unscaled, and larger ones are clamped


@dataclass(frozen=True, slots=True)
class Segments:
    """Which sequence owns which rows, as int32 on the device. Padding sequences own none."""

    starts: Tensor  # [sequences + 1]: sequence i owns rows starts[i] up to starts[i + 1]
    adapter_slots: Tensor  # [sequences], -1 for the base model
    max_rows: int  # at least the most rows that one sequence owns


@dataclass(frozen=True, slots=True)
class Layout:
    """Where a step's tokens are in the paged cache, as int32 on the device.

    A sequence's rows are the last ones of its context. Rows that no sequence owns are padding: their cache slot is
    -1 and their results are never read.
    """

    segments: Segments
    cache_slots: Tensor  # [tokens]: block * BLOCK_SIZE + offset
    context_lens: Tensor  # [sequences], this step's tokens included; 0 for padding
    block_tables: Tensor  # [sequences, blocks]; entries past a context, or before a window, are arbitrary


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    """How one layer turns its queries and keys into weights."""

    scale: float
    window: int | None = None  # a token sees this many keys, its own included
    soft_cap: float | None = None
    sinks: Tensor | None = None  # [heads] float32: one more logit in each softmax, with no value
    chunked: bool = False  # the window does not slide: a token sees back to the last multiple of it


@dataclass(frozen=True, slots=True)
class LayerCache:
    """One layer's pages, in the backend's own layout. Unwritten slots may hold anything, NaN included.

    A latent cache has a `value_dim` of 0 and one head: the end of each key is also its value.
    """

    keys: Tensor
    values: Tensor
    kv_heads: int
    key_dim: int
    value_dim: int


def heads_at_once(cache: LayerCache, heads: int) -> int:
    """How many query heads read a KV head together. All of them share a latent one, so they take it in runs."""
    sharing = heads // cache.kv_heads
    return sharing if cache.value_dim else math.gcd(sharing, 16)


@dataclass(frozen=True, slots=True)
class LowRankWeights:
    """One adapter's change to some columns of a layer: `out = (out + x @ a.T @ b.T * scaling) * scale + shift`."""

    start: int  # the first column
    a: Tensor  # [rank, in_features]
    b: Tensor  # [columns, rank]
    scaling: float
    scale: Tensor | None = None  # [columns] float32, for DoRA
    shift: Tensor | None = None  # [columns] float32


def halves(gate_up: Tensor, up: Tensor | None) -> tuple[Tensor, Tensor]:
    """The operands of a gated activation, which lie side by side unless `up` is given."""
    if up is not None:
        return gate_up, up
    return gate_up[:, : gate_up.shape[1] // 2], gate_up[:, gate_up.shape[1] // 2 :]
