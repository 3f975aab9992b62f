# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Linear layers: cuBLAS where it serves, and a Triton matmul for int8 weights and batch invariance."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kserve_llm.kernels.cuda.tiles import cdiv, locate_tile
from kserve_llm.kernels.reference import HeadLinear, Kernels, Linear

CUBLAS_LOGITS = "cuBLAS's float32 logits"


class _Tile(NamedTuple):
    """The block of the product that one program computes, and how it is launched."""

    rows: int
    columns: int
    depth_bytes: int
    warps: int
    stages: int


# With few rows the weights' bandwidth is the limit, so tiles are narrow, to occupy every multiprocessor, and deep.
_FEW, _SOME, _MANY = _Tile(16, 32, 512, 4, 4), _Tile(64, 64, 256, 4, 3), _Tile(128, 128, 128, 8, 3)


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x, weight, scales, bias, out, rows, columns, depth, x_stride, out_stride,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    row, column = locate_tile(rows, columns, BLOCK_M, BLOCK_N)
    step = tl.arange(0, BLOCK_K)
    x_at = x + row.to(tl.int64)[:, None] * x_stride + step[None, :]
    weight_at = weight + column.to(tl.int64)[None, :] * depth + step[:, None]
    result = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for done in range(0, depth, BLOCK_K):
        left = tl.load(x_at, (row < rows)[:, None] & (step < depth - done)[None, :], 0.0)
        right = tl.load(weight_at, (column < columns)[None, :] & (step < depth - done)[:, None], 0)
        result = tl.dot(left, right.to(left.dtype), result, input_precision="ieee")
        x_at += BLOCK_K
        weight_at += BLOCK_K
    if scales is not None:
        result *= tl.load(scales + column, column < columns, 0.0)[None, :]
    if bias is not None:
        result += tl.load(bias + column, column < columns, 0.0).to(tl.float32)[None, :]
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    tl.store(out + row.to(tl.int64)[:, None] * out_stride + column[None, :], result, inside)


class BatchedHeadLinear(HeadLinear):
    """All the heads in one call of cuBLAS."""

    def __init__(self, kernels: Kernels, weights: Tensor) -> None:
        self._weights = weights.to(kernels.device, kernels.dtype, copy=True).contiguous()
        self.nbytes = self._weights.nbytes

    def __call__(self, x: Tensor, out: Tensor) -> None:
        torch.bmm(x.transpose(0, 1), self._weights.mT, out=out.transpose(0, 1))


class TritonLinear(Linear):
    """A linear layer on a GPU. For batch invariance, every batch takes one tile shape, and so one order of sums."""

    def __call__(self, x: Tensor, out: Tensor) -> None:
        x, rows, weight, invariant = x.to(self.dtype), len(x), self.weight, self.kernels.batch_invariant
        if self.format.layout == "float" and not invariant:
            if out.dtype == self.dtype and self.bias is not None:
                torch.addmm(self.bias, x, weight.values.T, out=out)
                return
            if out.dtype == self.dtype:
                torch.mm(x, weight.values.T, out=out)
                return
            if self.bias is None and CUBLAS_LOGITS in self.kernels.fast_paths:
                torch.mm(x, weight.values.T, torch.float32, out=out)
                return
        tile = _SOME if invariant or 16 < rows <= 128 else _FEW if rows <= 16 else _MANY
        _matmul[(cdiv(rows, tile.rows) * cdiv(self.out_features, tile.columns),)](
            x, weight.values, weight.scales, self.bias, out, rows, self.out_features, self.in_features,
            x.stride(0), out.stride(0), tile.rows, tile.columns, tile.depth_bytes // x.element_size(),
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
