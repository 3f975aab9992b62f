# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Segmented LoRA: each sequence's rows go through its own adapter, `x @ a.T` and then `@ b.T`.

The kernels find an adapter's tensors and rank in a table on the device, so a replayed graph sees new adapters.
Tiles and sums have fixed shapes, so a row's bits do not depend on the batch.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from kserve_llm.kernels.base import LowRankWeights, Segments
from kserve_llm.kernels.cuda.tiles import cdiv, count_tiles, find_tile, triton_type
from kserve_llm.kernels.reference import LowRank

PARTS = tl.constexpr(3)
# The fields of a part in the table. The first four are addresses, and 0 where there is no tensor.
A, B, SCALE, SHIFT, RANK, START, COLUMNS, SCALING, FIELDS = (tl.constexpr(index) for index in range(9))
TILE = tl.constexpr(16)  # rows, and ranks
SLICES = tl.constexpr(4)  # of the input features, each summed by a program of its own
BLOCK = tl.constexpr(256)  # features
_BUSY_PROGRAMS = 512
_PER_STEP = ["starts", "slots", "sequences"]


@triton.jit
def _locate(table, starts, slots, sequences):
    """This program's rows, which of them are real, its part's entry, and whether there is any work."""
    sequence, first = find_tile(starts, sequences, tl.program_id(0), TILE)
    start, end, slot = tl.load(starts + sequence) + first, tl.load(starts + sequence + 1), tl.load(slots + sequence)
    entry = table + (tl.maximum(slot, 0) * PARTS + tl.program_id(1)) * FIELDS
    row = start + tl.arange(0, TILE)[:, None]
    return row.to(tl.int64), row < end, entry, (slot >= 0) & (start < end) & (tl.load(entry + COLUMNS) > 0)


@triton.jit
def _pointer(entry, DTYPE: tl.constexpr):
    return tl.multiple_of(tl.load(entry).to(tl.pointer_type(DTYPE)), 16)


@triton.jit(do_not_specialize=_PER_STEP)
def _shrink(x, middle, table, starts, slots, sequences, x_stride, depth, max_rank, DTYPE: tl.constexpr):
    row, real, entry, needed = _locate(table, starts, slots, sequences)
    if needed:
        a, rank = _pointer(entry + A, DTYPE), tl.load(entry + RANK).to(tl.int32)
        share = tl.cdiv(depth, SLICES * BLOCK) * BLOCK
        low = tl.program_id(2) * share
        sums = middle + ((row * PARTS + tl.program_id(1)) * SLICES + tl.program_id(2)) * max_rank
        for first in range(0, rank, TILE):
            index = first + tl.arange(0, TILE)[None, :]
            result = tl.zeros([TILE, TILE], tl.float32)
            for done in range(0, share, BLOCK):
                at = low + done + tl.arange(0, BLOCK)
                left = tl.load(x + row * x_stride + at[None, :], real & (at < depth)[None, :], 0.0)
                right = tl.load(a + index * depth + at[:, None], (index < rank) & (at < depth)[:, None], 0.0)
                result = tl.dot(left.to(DTYPE), right, result, input_precision="ieee")
            tl.store(sums + index, result, real & (index < rank))


@triton.jit(do_not_specialize=_PER_STEP)
def _expand(middle, out, table, starts, slots, sequences, out_stride, max_rank, DTYPE: tl.constexpr):
    row, real, entry, needed = _locate(table, starts, slots, sequences)
    if needed:
        b, rank = _pointer(entry + B, DTYPE), tl.load(entry + RANK).to(tl.int32)
        start, columns = tl.load(entry + START).to(tl.int32), tl.load(entry + COLUMNS).to(tl.int32)
        scaling = tl.load(entry + SCALING).to(tl.int32).to(tl.float32, bitcast=True)
        scale, shift = _pointer(entry + SCALE, tl.float32), _pointer(entry + SHIFT, tl.float32)
        scaled = tl.where(tl.load(entry + SCALE) != 0, columns, 0)
        shifted = tl.where(tl.load(entry + SHIFT) != 0, columns, 0)
        b_stride = tl.cdiv(columns, 16) * 16
        sums = middle + (row * PARTS + tl.program_id(1)) * SLICES * max_rank
        for block in range(tl.program_id(2), tl.cdiv(columns, BLOCK), tl.num_programs(2)):
            column = block * BLOCK + tl.arange(0, BLOCK)[None, :]
            change = tl.zeros([TILE, BLOCK], tl.float32)
            for first in range(0, rank, TILE):
                index = first + tl.arange(0, TILE)
                left = tl.zeros([TILE, TILE], tl.float32)
                for piece in tl.static_range(SLICES):
                    left += tl.load(sums + piece * max_rank + index[None, :], real & (index < rank)[None, :], 0.0)
                known = (index < rank)[:, None] & (column < b_stride)
                right = tl.load(b + index[:, None] * b_stride + column, known, 0.0)
                change = tl.dot(left.to(DTYPE), right, change, input_precision="ieee")
            at, inside = out + row * out_stride + start + column, real & (column < columns)
            result = tl.load(at, inside, 0.0).to(tl.float32) + change * scaling
            result *= tl.load(scale + column, column < scaled, 1.0)
            result += tl.load(shift + column, column < shifted, 0.0)
            tl.store(at, result, inside)


class _Packed(NamedTuple):
    """One adapter's change to a layer, on the device."""

    entries: Tensor  # [PARTS, FIELDS] int64
    tensors: list[Tensor]  # what the entries point to


class TritonLowRank(LowRank):
    """A table of slots on the device, each with the addresses of one adapter's factors."""

    def __init__(self, out_features: int, slots: int, max_rank: int, device: torch.device, dtype: torch.dtype) -> None:
        self._out_features, self._max_rank, self._device, self._dtype = out_features, max_rank, device, dtype
        self._element = triton_type(dtype)
        self._table = torch.zeros(max(slots, 1), PARTS.value, FIELDS.value, dtype=torch.int64, device=device)
        self._resident: dict[int, _Packed | None] = {}

    def pack(self, parts: Sequence[LowRankWeights]) -> _Packed:
        entries, tensors = torch.zeros(self._table.shape[1:], dtype=torch.int64), []

        def address(tensor: Tensor | None, dtype: torch.dtype) -> int:
            if tensor is None:
                return 0
            tensors.append(self._upload(tensor, dtype))
            return tensors[-1].data_ptr()

        for index, part in enumerate(parts):
            columns, rank = part.b.shape
            if rank > self._max_rank or part.start + columns > self._out_features:
                raise ValueError(f"a part of rank {rank} on {columns} columns does not fit this layer")
            b = F.pad(part.b.T, (0, -columns % 16))  # so that each rank's row is aligned
            addresses = [address(matrix, self._dtype) for matrix in (part.a, b)]
            addresses += [address(row, torch.float32) for row in (part.scale, part.shift)]
            (scaling,) = struct.unpack("i", struct.pack("f", part.scaling))
            entries[index] = torch.tensor([*addresses, rank, part.start, columns, scaling])
        return _Packed(self._upload(entries, torch.int64), tensors)

    def _upload(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """A contiguous copy. Pinned, or each of an adapter's hundreds of tensors would wait for a running step."""
        pinned = self._device.type == "cuda" and not tensor.is_cuda
        staged = torch.empty(tensor.shape, dtype=dtype, device=tensor.device, pin_memory=pinned).copy_(tensor)
        return staged.to(self._device, non_blocking=True)

    @torch.inference_mode()
    def put(self, slot: int, packed: _Packed | None) -> None:
        # A step may still be reading the old tensors. It is on this stream, so their memory is reused only after it.
        self._table[slot] = 0 if packed is None else packed.entries
        self._resident[slot] = packed

    def __call__(self, x: Tensor, out: Tensor, segments: Segments) -> None:
        sequences = len(segments.adapter_slots)
        tiles = count_tiles(len(x), sequences, TILE.value)
        middle = x.new_empty(len(x), PARTS.value, SLICES.value, self._max_rank, dtype=torch.float32)
        where = self._table, segments.starts, segments.adapter_slots, sequences
        _shrink[(tiles, PARTS.value, SLICES.value)](
            x, middle, *where, x.stride(0), x.shape[1], self._max_rank, self._element
        )
        programs = min(cdiv(self._out_features, BLOCK.value), cdiv(_BUSY_PROGRAMS, tiles))
        _expand[(tiles, PARTS.value, programs)](
            middle, out, *where, out.stride(0), self._max_rank, self._element, num_warps=8
        )
