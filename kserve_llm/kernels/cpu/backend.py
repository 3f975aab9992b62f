"""The kernels of `reference.py`, as calls into one instruction set's library."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import get_args

import torch
from torch import Tensor

from kserve_llm.kernels.base import Activation, AttentionSpec, LayerCache, Layout, halves, heads_at_once
from kserve_llm.kernels.cpu import recurrent
from kserve_llm.kernels.cpu.arena import Arena
from kserve_llm.kernels.cpu.experts import PackedExperts
from kserve_llm.kernels.cpu.groups import PackedGroups
from kserve_llm.kernels.cpu.native import FLOAT32, INT32, TYPES, Library, Op, address, double, rows, segment_words
from kserve_llm.kernels.cpu.weights import PackedLinear, PackedLowRank
from kserve_llm.kernels.experts import Expert, Experts, ExpertsSpec
from kserve_llm.kernels.recurrent import Convolution, Scan, StateLayout
from kserve_llm.kernels.reference import Kernels, Linear, LowRank
from kserve_llm.kernels.weight import Matrix, Weight
from kserve_llm.types import BLOCK_SIZE

_STRIP = 16  # see csrc/ops/cache.h


def _page_shapes(blocks: int, kv_heads: int, key_dim: int, value_dim: int) -> tuple[tuple[int, ...], ...]:
    return (blocks, kv_heads, key_dim, BLOCK_SIZE), (blocks, kv_heads, -(-value_dim // _STRIP), BLOCK_SIZE, _STRIP)


def _cache_words(cache: LayerCache) -> tuple[int, ...]:
    sizes = (cache.keys.shape[0], cache.kv_heads, cache.key_dim, cache.value_dim)
    key_shape, value_shape = _page_shapes(*sizes)
    keys = address("the cache's keys", cache.keys, key_shape, TYPES)
    values = address("the cache's values", cache.values, value_shape, (cache.keys.dtype,))
    return keys, values, TYPES[cache.keys.dtype], *sizes


class CpuKernels(Kernels):
    """The C++ kernels. Activations are float32, whatever the weights' type."""

    batch_invariant = True
    captures = True

    def __init__(self, name: str, library: Library, dtype: torch.dtype) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self.name, self.activation_dtype = name, torch.float32
        self._library, self._arena = library, Arena()

    def linear(self, weight: Matrix, bias: Tensor | None = None) -> Linear:
        if not isinstance(weight, Weight):
            return PackedGroups(self._library, self._arena, weight, bias, self.dtype)
        return PackedLinear(self._library, self._arena, weight, bias, self.dtype)

    def experts(self, spec: ExpertsSpec, weights: Iterable[Expert]) -> Experts:
        return PackedExperts(self, self._library, spec, weights)

    def low_rank(self, in_features: int, out_features: int, slots: int, max_rank: int) -> LowRank:
        return PackedLowRank(self._library, self.dtype, in_features, out_features, slots, max_rank)

    def new_cache(self, blocks: int, kv_heads: int, key_dim: int, value_dim: int) -> LayerCache:
        keys, values = (
            self._arena.take(math.prod(shape) * self.dtype.itemsize).view(self.dtype).view(shape)
            for shape in _page_shapes(blocks, kv_heads, key_dim, value_dim)
        )
        return LayerCache(keys, values, kv_heads, key_dim, value_dim)

    def new_states(self, count: int, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        return self._arena.take(count * math.prod(shape) * dtype.itemsize).view(dtype).view(count, *shape)

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        return self._library.capture(run)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor, residual: Tensor | None = None) -> None:
        tokens, *heads, width = shape = x.shape
        words = (
            *(tokens, math.prod(heads), width),
            *rows("x", x, shape, FLOAT32),
            *rows("out", out, shape, FLOAT32),
            *((0, 0, 0) if residual is None else rows("residual", residual, shape, FLOAT32)),
            address("weight", weight, (width,), FLOAT32),
            double(eps),
        )
        self._library.call(Op.RMS_NORM, words, x, weight, out, residual)

    def rope(self, queries: Tensor, keys: Tensor, table: Tensor, table_rows: Tensor, adjacent: bool = False) -> None:
        (tokens, query_heads, width), key_heads, (positions, rotated) = queries.shape, keys.shape[1], table.shape
        if rotated % 2 or rotated > width:
            raise ValueError(f"the table's width must be even and at most {width}, got {rotated}")
        words = (
            *(tokens, query_heads, key_heads, width),
            *rows("queries", queries, (tokens, query_heads, width), FLOAT32),
            *rows("keys", keys, (tokens, key_heads, width), FLOAT32),
            *rows("table", table, (positions, rotated), FLOAT32),
            *(positions, rotated // 2, adjacent, address("table_rows", table_rows, (tokens,), INT32)),
        )
        self._library.call(Op.ROPE, words, queries, keys, table, table_rows)

    def add(self, x: Tensor, out: Tensor, scale: float = 1.0) -> None:
        shape = tokens, width = out.shape
        words = (tokens, width, *rows("x", x, shape, FLOAT32), *rows("out", out, shape, FLOAT32), double(scale))
        self._library.call(Op.ADD, words, x, out)

    def gated_activation(self, gate_up: Tensor, kind: Activation, out: Tensor, up: Tensor | None = None) -> None:
        (tokens, width), (gate, up) = out.shape, halves(gate_up, up)
        words = (
            *(tokens, width, get_args(Activation).index(kind)),
            *rows("gate", gate, (tokens, width), FLOAT32),
            *rows("up", up, (tokens, width), FLOAT32),
            *rows("out", out, (tokens, width), FLOAT32),
        )
        self._library.call(Op.GATED_ACTIVATION, words, gate, up, out)

    def convolve(self, x: Tensor, spec: Convolution, states: Tensor, layout: StateLayout, out: Tensor) -> None:
        recurrent.convolve(self._library, x, spec, states, layout, out)

    def scan(self, x: Tensor, gates: Tensor, spec: Scan, states: Tensor, layout: StateLayout, out: Tensor) -> None:
        recurrent.scan(self._library, x, gates, spec, states, layout, out)

    def layer_norm(self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> None:
        tokens, width = shape = x.shape
        words = (
            *(tokens, width),
            *rows("x", x, shape, FLOAT32),
            *rows("residual", residual, shape, FLOAT32),
            *(address("weight", weight, (width,), FLOAT32), address("bias", bias, (width,), FLOAT32), double(eps)),
        )
        self._library.call(Op.LAYER_NORM, words, x, residual, weight, bias)

    def gelu(self, x: Tensor) -> None:
        tokens, width = x.shape
        self._library.call(Op.GELU, (tokens, width, *rows("x", x, (tokens, width), FLOAT32)), x)

    def text_attention(self, joined: Tensor, starts: Sequence[int], out: Tensor) -> None:
        (tokens, heads, width), bounds = out.shape, torch.tensor(starts, dtype=torch.int32)
        longest = max(0, *(end - start for start, end in pairwise(starts)))
        words = (
            *(bounds.data_ptr(), len(starts) - 1, tokens, longest, heads, width),
            *rows("joined", joined, (tokens, 3, heads, width), FLOAT32),
            *rows("out", out, (tokens, heads, width), FLOAT32),
        )
        self._library.call(Op.TEXT_ATTENTION, words, joined, bounds, out)

    def write_cache(self, keys: Tensor, values: Tensor, cache: LayerCache, layout: Layout) -> None:
        tokens = keys.shape[0]
        words = (
            *_cache_words(cache),
            tokens,
            *rows("keys", keys, (tokens, cache.kv_heads, cache.key_dim)),
            *rows("values", values, (tokens, cache.kv_heads, cache.value_dim)),
            address("cache_slots", layout.cache_slots, (tokens,), INT32),
        )
        self._library.call(Op.WRITE_CACHE, words, keys, values, cache, layout)

    def attention(self, queries: Tensor, cache: LayerCache, layout: Layout, spec: AttentionSpec, out: Tensor) -> None:
        tokens, heads, _ = queries.shape
        if not 0 < cache.kv_heads <= heads or heads % cache.kv_heads:
            raise ValueError(f"{heads} query heads cannot share {cache.kv_heads} KV heads")
        if spec.window is not None and spec.window < 0:
            raise ValueError(f"a window must not be negative, got {spec.window}")
        value_dim, group = cache.value_dim or out.shape[-1], heads_at_once(cache, heads)
        if not cache.value_dim and not 0 < value_dim <= cache.key_dim:
            raise ValueError(f"a latent value must be from 1 to {cache.key_dim} wide, got {value_dim}")
        tables = layout.block_tables
        sequences, table_width = tables.shape
        words = (
            *_cache_words(cache),
            *segment_words(layout.segments, sequences, tokens),
            address("context_lens", layout.context_lens, (sequences,), INT32),
            address("block_tables", tables, (sequences, table_width), INT32, strided=True),
            *(tables.stride(0), table_width, group, heads // group, value_dim, spec.window or 0, spec.chunked),
            *(double(spec.scale), double(spec.soft_cap or 0), address("sinks", spec.sinks, (heads,), FLOAT32)),
            *rows("queries", queries, (tokens, heads, cache.key_dim)),
            *rows("out", out, (tokens, heads, value_dim)),
        )
        self._library.call(Op.ATTENTION, words, queries, cache, layout, spec, out)
