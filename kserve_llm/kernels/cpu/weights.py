"""Packed weights: linear layers, and the adapters beside them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kserve_llm.kernels.base import LowRankWeights, Segments
from kserve_llm.kernels.cpu.arena import Arena
from kserve_llm.kernels.cpu.native import FLOAT32, INT32, TYPES, Library, Op, address, double, rows, segment_words
from kserve_llm.kernels.reference import Linear, LowRank
from kserve_llm.kernels.weight import FLOAT, INT8, Matrix, Weight, format_of

_QUANTIZED_LAYOUTS, _FIRST_FACTOR_FORMAT = {"int8": 3}, 4  # see csrc/ops/matrix.h
_PARTS, _PART_WORDS = 3, 12  # see csrc/ops/low_rank.h


def _matrix_shape(name: str, matrix: Tensor) -> tuple[int, int]:
    if matrix.dim() != 2:
        raise ValueError(f"{name} must have two axes, got {list(matrix.shape)}")
    return matrix.shape[0], matrix.shape[1]


def _own_floats(values: Tensor | None) -> Tensor | None:
    return None if values is None else values.detach().to("cpu", torch.float32, copy=True).contiguous()


class NativeLinear(Linear):
    """A matrix that the library multiplies. A subclass packs it, and names the operations that read it."""

    _product: Op
    _lookup: Op
    matrix: tuple[int, ...]  # the words that describe it to them

    def __init__(self, library: Library, weight: Matrix, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.out_features, self.in_features = weight.shape
        if 0 in weight.shape:
            raise ValueError(f"weight must not be empty, got {list(weight.shape)}")
        self.format, self._library = format_of(weight), library
        self.bias = _own_floats(None if bias is None else bias.to(dtype))
        self.bias_address = address("bias", self.bias, (self.out_features,), FLOAT32)
        self.nbytes = 0 if self.bias is None else self.bias.nbytes

    def __call__(self, x: Tensor, out: Tensor) -> None:
        tokens = x.shape[0]
        words = (
            *self.matrix,
            self.bias_address,
            tokens,
            *rows("x", x, (tokens, self.in_features)),
            *rows("out", out, (tokens, self.out_features)),
        )
        self._library.call(self._product, words, self, x, out)

    def rows(self, ids: Tensor, out: Tensor) -> None:
        tokens = ids.numel()
        words = (
            *self.matrix,
            address("ids", ids, (tokens,), (torch.int32, torch.int64)),
            ids.element_size(),
            tokens,
            *rows("out", out, (tokens, self.in_features)),
        )
        self._library.call(self._lookup, words, self, ids, out)


class PackedLinear(NativeLinear):
    """A matrix in the order that the C++ matmul reads. The library does the rounding, after it rotates int8 rows."""

    _product, _lookup = Op.LINEAR, Op.UNPACK

    def __init__(self, library: Library, arena: Arena, weight: Weight, bias: Tensor | None, dtype: torch.dtype) -> None:
        if weight.format not in (FLOAT, INT8):  # the library rounds only in these two ways
            weight = weight.stored(torch.device("cpu"), torch.float32)
        floats = weight.widen().to("cpu", dtype).contiguous()
        shape = _matrix_shape("weight", floats)
        super().__init__(library, weight, bias, dtype)
        form = TYPES[dtype] if self.format.layout == "float" else _QUANTIZED_LAYOUTS[self.format.layout]
        self._memory = arena.take(library.packed_bytes(form, *shape))
        self.nbytes += self._memory.nbytes
        self.matrix = (self._memory.data_ptr(), form, *shape)
        library.run(Op.PACK, (*rows("weight", floats, shape), *self.matrix))


class _Adapter(NamedTuple):
    """One adapter's packed change to a layer: its entry for the table, and the memory that it points at."""

    fits: tuple[int, ...]  # the layers that it was checked against
    words: NDArray[np.int64]
    owners: list[Tensor | None]


class PackedLowRank(LowRank):
    """A table of slots, each with the addresses of one adapter's packed factors."""

    def __init__(
        self, library: Library, dtype: torch.dtype, in_features: int, out_features: int, slots: int, max_rank: int
    ) -> None:
        self._library, self._type = library, TYPES[dtype]
        self._in_features, self._out_features, self._max_rank = in_features, out_features, max_rank
        self._fits = (self._type, in_features, out_features, max_rank)
        self._table = np.zeros((slots, _PARTS, _PART_WORDS), np.int64)  # a replay reads it, and so sees later puts
        self._head = (self._table.ctypes.data, slots, self._type, in_features, max_rank)
        self._resident: dict[int, _Adapter | None] = {}

    def pack(self, parts: Sequence[LowRankWeights]) -> Any:
        if len(parts) > _PARTS:
            raise ValueError(f"an adapter may have at most {_PARTS} parts in a layer, got {len(parts)}")
        adapter = _Adapter(self._fits, np.zeros((_PARTS, _PART_WORDS), np.int64), [])
        free = 0
        for index, part in enumerate(sorted(parts, key=lambda part: part.start)):
            columns, rank = _matrix_shape("b", part.b)
            if not free <= part.start < part.start + columns <= self._out_features:
                raise ValueError(f"a part's columns must be its own, and below {self._out_features}")
            if rank > self._max_rank:
                raise ValueError(f"a rank must be at most {self._max_rank}, got {rank}")
            free = part.start + columns
            scale, shift = _own_floats(part.scale), _own_floats(part.shift)
            adapter.owners.extend((scale, shift))
            adapter.words[index] = (
                *self._pack_factor("a", part.a, (rank, self._in_features), adapter),
                *self._pack_factor("b", part.b, (columns, rank), adapter),
                part.start,
                double(part.scaling),
                address("scale", scale, (columns,), FLOAT32),
                address("shift", shift, (columns,), FLOAT32),
            )
        return adapter

    def _pack_factor(self, name: str, factor: Tensor, shape: tuple[int, int], adapter: _Adapter) -> tuple[int, ...]:
        factor = factor.to("cpu", factor.dtype if factor.dtype in TYPES else torch.float32).contiguous()
        form = _FIRST_FACTOR_FORMAT + self._type
        memory = torch.empty(self._library.packed_bytes(form, *shape), dtype=torch.uint8)
        adapter.owners.append(memory)
        matrix = (memory.data_ptr(), form, *shape)
        # One thread, since a second OpenMP team would compete with the one that is running steps.
        self._library.run(Op.PACK, (*rows(name, factor, shape), *matrix), threads=1)
        return matrix

    def put(self, slot: int, packed: Any | None) -> None:
        if not 0 <= slot < len(self._table):
            raise ValueError(f"a slot must be from 0 to {len(self._table) - 1}, got {slot}")
        if packed is not None and packed.fits != self._fits:
            raise ValueError("the adapter was packed for a layer of another shape")
        self._table[slot] = 0 if packed is None else packed.words
        self._resident[slot] = packed

    def __call__(self, x: Tensor, out: Tensor, segments: Segments) -> None:
        tokens, sequences = x.shape[0], segments.adapter_slots.numel()
        words = (
            *self._head,
            *segment_words(segments, sequences, tokens),
            address("adapter_slots", segments.adapter_slots, (sequences,), INT32),
            *rows("x", x, (tokens, self._in_features)),
            *rows("out", out, (tokens, self._out_features)),
        )
        self._library.call(Op.LOW_RANK, words, self, x, out, segments)
