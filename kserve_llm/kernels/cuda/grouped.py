# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Linear layers whose weights stay packed. A tile of them is widened in registers, on its way to the tensor cores.

Each weight is computed in float32 and rounded once, so the product is that of the dequantized model in its own type.

A row's inputs are cut into pieces, by the matrix's shape alone. Each piece is summed from zero, and the pieces are
added in order. With few rows, each piece gets a program of its own, to occupy the device. With many, one program takes
them all. The sums are the same either way.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from kserve_llm.kernels.cuda.packed import DEPTH, repack, widen_tile
from kserve_llm.kernels.cuda.tiles import cdiv, locate_tile
from kserve_llm.kernels.groups import GroupedWeight
from kserve_llm.kernels.reference import Kernels, Linear
from kserve_llm.kernels.weight import format_of

_CHUNK = tl.constexpr(512)
_BUSY_PROGRAMS = 512  # about four for each multiprocessor of a large GPU
_MOST_PIECES, _LEAST_PIECE = 8, 512  # a shorter piece would end before its loads were ahead of it


class _Tile(NamedTuple):
    """The block of the product that one program computes, and how it is launched."""

    rows: int
    outputs: int
    warps: int
    stages: int


_FEW, _SOME, _MANY = _Tile(16, 64, 4, 4), _Tile(64, 64, 4, 3), _Tile(64, 128, 8, 3)
_MANY_ON_HOPPER = _Tile(128, 128, 8, 3)  # on other cards it spills registers, and overflows an A10's shared memory


def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


@triton.jit(do_not_specialize=["rows"])
def _grouped_matmul(
    x, weight, bias, out, rows, outputs, inputs, columns, piece, x_stride, out_stride,
    FORM: tl.constexpr, ALL_PIECES: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """The weights are the left operand, which is the one that an H100's tensor cores take from registers."""
    row, output = locate_tile(rows, outputs, BLOCK_M, BLOCK_N)
    first = tl.program_id(1) * piece
    step, stored = tl.arange(0, DEPTH)[:, None], tl.minimum(output, outputs - 1)
    x_at = x + row.to(tl.int64)[None, :] * x_stride + step
    total, result = tl.zeros([BLOCK_N, BLOCK_M], tl.float32), tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for start in range(first, columns if ALL_PIECES else tl.minimum(first + piece, columns), DEPTH):
        if ALL_PIECES:  # noqa: SIM102 (this one is settled by the compiler)
            if start % piece == 0:
                total, result = total + result, tl.zeros_like(result)
        right = tl.load(x_at + start, (row < rows)[None, :] & (step < inputs - start), 0.0)
        left = widen_tile(weight, stored, outputs, columns, start // DEPTH, FORM)
        result = tl.dot(left.to(right.dtype), right, result, input_precision="ieee")
    if ALL_PIECES:
        result = total + result
    if bias is not None:
        result += tl.load(bias + stored).to(tl.float32)[:, None]
    out_at = out + (tl.program_id(1) * rows + row).to(tl.int64)[None, :] * out_stride + output[:, None]
    tl.store(out_at, result, (row < rows)[None, :] & (output < outputs)[:, None])


@triton.jit
def _add_pieces(partial, bias, out, outputs, out_stride, PIECES: tl.constexpr):
    row, output = tl.program_id(0).to(tl.int64), tl.program_id(1) * _CHUNK + tl.arange(0, _CHUNK)
    total = tl.zeros([_CHUNK], tl.float32)
    for piece in tl.static_range(PIECES):
        total += tl.load(partial + (piece * tl.num_programs(0) + row) * outputs + output, output < outputs)
    if bias is not None:
        total += tl.load(bias + output, output < outputs).to(tl.float32)
    tl.store(out + row * out_stride + output, total, output < outputs)


@triton.jit
def _reorder(x, order, out, columns, x_stride):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * _CHUNK + tl.arange(0, _CHUNK)
    source = tl.load(order + column, column < columns, -1)
    tl.store(out + row * columns + column, tl.load(x + row * x_stride + source, source >= 0, 0.0), column < columns)


@triton.jit(do_not_specialize=["ids"])
def _look_up(weight, order, ids, out, outputs, inputs, columns, out_stride, FORM: tl.constexpr):
    token, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    output = tl.minimum(tl.maximum(tl.load(ids + token + tl.arange(0, 1)), 0), outputs - 1)
    values = widen_tile(weight, output, outputs, columns, tile, FORM)
    target = tile * DEPTH + tl.arange(0, DEPTH)[None, :]
    if order is not None:
        target = tl.load(order + target)
    tl.store(out + token * out_stride + target, values, (target >= 0) & (target < inputs))


class TritonGroupedLinear(Linear):
    """A `GroupedWeight` on a GPU."""

    def __init__(self, kernels: Kernels, weight: GroupedWeight, bias: Tensor | None) -> None:
        self.kernels, self.dtype, self.format, device = kernels, kernels.dtype, format_of(weight), kernels.device
        self.out_features, self.in_features = weight.shape
        self.columns = columns = int(cdiv(weight.columns, DEPTH.value)) * int(DEPTH.value)
        self._weight, self._form = repack(weight, columns, device)
        self._order = weight.order
        if weight.order is not None:
            self._order = F.pad(weight.order.to(device, copy=True), (0, columns - weight.columns), value=-1)
        self.bias = None if bias is None else bias.to(device, self.dtype, copy=True)
        self.nbytes = sum(each.nbytes for each in (*self._weight, self._order, self.bias) if each is not None)
        wanted = min(_BUSY_PROGRAMS // cdiv(self.out_features, _FEW.outputs), _MOST_PIECES, columns // _LEAST_PIECE)
        self._piece = cdiv(columns, max(1, wanted) * DEPTH.value) * DEPTH.value
        self._pieces = cdiv(columns, self._piece)
        self._largest_tile = _MANY_ON_HOPPER if _is_hopper(device) else _MANY

    def scratch_bytes(self, rows: int, dtype: torch.dtype) -> int:
        partial: int = (self._pieces > 1) * self._pieces * min(rows, _SOME.rows) * self.out_features * 4
        return partial + (self._order is not None) * rows * self.columns * self.dtype.itemsize

    def __call__(self, x: Tensor, out: Tensor) -> None:
        x, rows, outputs = x.to(self.dtype), len(x), self.out_features
        if self._order is not None:
            x, unordered = x.new_empty(rows, self.columns), x
            grid = rows, cdiv(self.columns, _CHUNK.value)
            _reorder[grid](unordered, self._order, x, self.columns, unordered.stride(0))
        if self.dtype == torch.float32:  # no tensor cores, and twice the shared memory
            tile = _FEW
        else:
            tile = _FEW if rows <= _FEW.rows else _SOME if rows <= _SOME.rows else self._largest_tile
            tile = _SOME if self.kernels.batch_invariant else tile
        apart = self._pieces > 1 and rows <= _SOME.rows
        sums = out.new_empty(self._pieces * rows, outputs, dtype=torch.float32) if apart else out
        _grouped_matmul[cdiv(rows, tile.rows) * cdiv(outputs, tile.outputs), self._pieces if apart else 1](
            x, self._weight, None if apart else self.bias, sums, rows, outputs, x.shape[1], self.columns, self._piece,
            x.stride(0), sums.stride(0), self._form, self._pieces > 1 and not apart, tile.rows, tile.outputs,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        if apart:
            _add_pieces[rows, cdiv(outputs, _CHUNK.value)](sums, self.bias, out, outputs, out.stride(0), self._pieces)

    def rows(self, ids: Tensor, out: Tensor) -> None:
        _look_up[len(ids), self.columns // DEPTH.value](
            self._weight, self._order, ids, out, self.out_features, self.in_features, self.columns, out.stride(0),
            self._form, num_warps=1,
        )  # fmt: skip
