# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The kernels that work on one token at a time: norm, RoPE, the gated activation and the cache write."""

import triton
import triton.language as tl
from torch import Tensor

from kserve_llm.kernels.base import FP8_MAX, Activation, LayerCache, Layout, halves
from kserve_llm.kernels.cuda.tiles import cdiv, padded

_CHUNK = 1024
_FP8_MAX = tl.constexpr(FP8_MAX)


def _warps(elements: int) -> int:
    return min(16, max(1, elements // 512))


@triton.jit
def _rms_norm(
    x, weight, out, residual, x_stride, out_stride, residual_stride, eps,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_W: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head, column = tl.arange(0, BLOCK_H)[:, None], tl.arange(0, BLOCK_W)[None, :]
    at, inside = head * WIDTH + column, (head < HEADS) & (column < WIDTH)
    values = tl.load(x + token * x_stride + at, inside, 0.0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + token * residual_stride + at, inside, 0.0).to(tl.float32)
        values = values.to(residual.dtype.element_ty).to(tl.float32)
    factor = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)
    result = values * factor[:, None] * tl.load(weight + column, column < WIDTH, 0.0)
    tl.debug_barrier()  # in place, and several warps may read one value
    if residual is not None:
        tl.store(residual + token * residual_stride + at, values, inside)
    tl.store(out + token * out_stride + at, result, inside)


def rms_norm(x: Tensor, weight: Tensor, eps: float, out: Tensor, residual: Tensor | None = None) -> None:
    heads, width = x.shape[1] if x.dim() == 3 else 1, x.shape[-1]
    _rms_norm[(len(x),)](
        x, weight, out, residual, x.stride(0), out.stride(0), 0 if residual is None else residual.stride(0), eps,
        heads, width, padded(heads), padded(width), num_warps=_warps(padded(heads) * padded(width)),
    )  # fmt: skip


@triton.jit
def _rotate(
    start, cos, sin, pair,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, HALF: tl.constexpr, ADJACENT: tl.constexpr, BLOCK_H: tl.constexpr,
):  # fmt: skip
    STEP: tl.constexpr = 2 if ADJACENT else 1
    GAP: tl.constexpr = 1 if ADJACENT else HALF
    head = tl.arange(0, BLOCK_H)[:, None]
    at, inside = start + head * WIDTH + pair * STEP, (head < HEADS) & (pair < HALF)
    first, second = tl.load(at, inside, 0.0).to(tl.float32), tl.load(at + GAP, inside, 0.0).to(tl.float32)
    tl.debug_barrier()  # in place, and several warps may read one value
    tl.store(at, first * cos - second * sin, inside)
    tl.store(at + GAP, second * cos + first * sin, inside)


@triton.jit(do_not_specialize=["rows"])
def _rope(
    queries, keys, table, rows, query_stride, key_stride, table_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, HALF: tl.constexpr, ADJACENT: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_KV: tl.constexpr, BLOCK_HALF: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    angles = table + tl.load(rows + token).to(tl.int64) * table_stride + pair
    cos, sin = tl.load(angles, pair < HALF, 0.0), tl.load(angles + HALF, pair < HALF, 0.0)
    if tl.program_id(1) == 0:
        _rotate(queries + token * query_stride, cos, sin, pair, HEADS, WIDTH, HALF, ADJACENT, BLOCK_H)
    else:
        _rotate(keys + token * key_stride, cos, sin, pair, KV_HEADS, WIDTH, HALF, ADJACENT, BLOCK_KV)


def rope(queries: Tensor, keys: Tensor, table: Tensor, table_rows: Tensor, adjacent: bool = False) -> None:
    (tokens, heads, width), kv_heads, half = queries.shape, keys.shape[1], table.shape[1] // 2
    _rope[(tokens, 2 if kv_heads else 1)](
        queries, keys, table, table_rows, queries.stride(0), keys.stride(0), table.stride(0), heads, kv_heads, width,
        half, adjacent, padded(heads), padded(kv_heads), padded(half),
        num_warps=_warps(padded(heads) * padded(half)),
    )  # fmt: skip


@triton.jit
def gelu_tanh(x):
    """(1 + tanh(u)) / 2 is sigmoid(2u), and the constant is 2 * sqrt(2 / pi)."""
    return x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))


@triton.jit
def _gated_activation(
    gates, ups, out, gate_stride, up_stride, out_stride, WIDTH: tl.constexpr, KIND: tl.constexpr, CHUNK: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    inside = column < WIDTH
    gate = tl.load(gates + token * gate_stride + column, inside, 0.0).to(tl.float32)
    up = tl.load(ups + token * up_stride + column, inside, 0.0).to(tl.float32)
    if KIND == "silu":
        gate *= tl.sigmoid(gate)
    elif KIND == "gelu_tanh":
        gate = gelu_tanh(gate)
    elif KIND == "sigmoid":
        gate = tl.sigmoid(gate)
    tl.store(out + token * out_stride + column, gate * up, inside)


def gated_activation(gate_up: Tensor, kind: Activation, out: Tensor, up: Tensor | None = None) -> None:
    (tokens, width), (gate, up) = out.shape, halves(gate_up, up)
    grid = (tokens, cdiv(width, _CHUNK))
    _gated_activation[grid](gate, up, out, gate.stride(0), up.stride(0), out.stride(0), width, kind, _CHUNK)


@triton.jit(do_not_specialize=["slots"])
def _write_cache(
    keys, values, key_pages, value_pages, slots, key_stride, value_stride,
    KEYS: tl.constexpr, VALUES: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    if slot >= 0:
        at = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
        key = tl.load(keys + token * key_stride + at, at < KEYS)
        value = tl.load(values + token * value_stride + at, at < VALUES)
        if key_pages.dtype.element_ty == tl.float8e4nv:
            key = tl.clamp(key.to(tl.float32), -_FP8_MAX, _FP8_MAX, tl.PropagateNan.ALL)
            value = tl.clamp(value.to(tl.float32), -_FP8_MAX, _FP8_MAX, tl.PropagateNan.ALL)
        tl.store(key_pages + slot * KEYS + at, key, at < KEYS)
        tl.store(value_pages + slot * VALUES + at, value, at < VALUES)


def write_cache(keys: Tensor, values: Tensor, cache: LayerCache, layout: Layout) -> None:
    widths = cache.kv_heads * cache.key_dim, cache.kv_heads * cache.value_dim
    _write_cache[(len(keys), cdiv(max(widths), _CHUNK))](
        keys, values, cache.keys, cache.values, layout.cache_slots, keys.stride(0), values.stride(0), *widths, _CHUNK
    )
