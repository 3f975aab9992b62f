# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""FP8 weights on a GPU that can multiply them as they are, through torch's `_scaled_mm`.

It takes only FP8 operands, so the activations are rounded too. Each token gets scales of its own, for the same groups
of inputs as the weights, so no token's rounding depends on another.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kserve_llm.kernels.base import FP8, FP8_MAX
from kserve_llm.kernels.cuda.grouped import TritonGroupedLinear
from kserve_llm.kernels.cuda.tiles import cdiv, padded
from kserve_llm.kernels.groups import GroupedWeight
from kserve_llm.kernels.reference import Kernels

_FP8_MAX = tl.constexpr(FP8_MAX)
_BLOCK = 128  # the only size of group that torch takes, short of a whole row
_BLOCK_ROWS = 4  # with such groups, cuBLAS wants a multiple of this many tokens


@triton.jit(do_not_specialize=["rows"])
def _round_to_fp8(
    x, codes, scales, rows, inputs, x_stride,
    GROUPS: tl.constexpr, WIDTH: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_W: tl.constexpr,
):  # fmt: skip
    """`scales` is `[groups, programs]`. Programs past `rows`, and columns past `inputs`, write zeros."""
    row, group, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_G), tl.arange(0, BLOCK_W)[None, :]
    at, inside = group[:, None] * WIDTH + column, (group < GROUPS)[:, None] & (column < WIDTH)
    values = tl.load(x + row * x_stride + at, inside & (at < tl.where(row < rows, inputs, 0)), 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-20) / _FP8_MAX
    tl.store(codes + row * (GROUPS * WIDTH) + at, values / scale[:, None], inside)
    tl.store(scales + group * tl.num_programs(0) + row, scale, group < GROUPS)


class Fp8Linear(TritonGroupedLinear):
    """Logits still come from the Triton matmul, which leaves the activations as they are."""

    @staticmethod
    def takes(kernels: Kernels, weight: GroupedWeight) -> bool:
        """cuBLAS chooses its order of sums by the batch, so it cannot serve batch invariance."""
        if kernels.device.type != "cuda" or kernels.dtype == torch.float32 or kernels.batch_invariant:
            return False
        others = weight.zeros, weight.mins, weight.sub_scales, weight.order
        if weight.codes.dtype != FP8 or weight.shape[0] % 16 or any(part is not None for part in others):
            return False
        capability = torch.cuda.get_device_capability(kernels.device)
        return capability >= (8, 9) if weight.scales.shape[1] == 1 else weight.group == _BLOCK and capability[0] == 9

    def __init__(self, kernels: Kernels, weight: GroupedWeight, bias: Tensor | None) -> None:
        super().__init__(kernels, weight, bias)
        self._codes = self._weight.codes.view(FP8).T
        self._scales = weight.scales.T.to(kernels.device, torch.float32, copy=True).contiguous()
        self._row_step = 1 if len(self._scales) == 1 else _BLOCK_ROWS
        self.nbytes += self._scales.nbytes

    def scratch_bytes(self, rows: int, dtype: torch.dtype) -> int:
        if dtype != self.dtype:
            return super().scratch_bytes(rows, dtype)
        row = self.columns + len(self._scales) * 4 + self.out_features * dtype.itemsize
        return int(cdiv(rows, self._row_step)) * self._row_step * row

    def __call__(self, x: Tensor, out: Tensor) -> None:
        if out.dtype != self.dtype:
            super().__call__(x, out)
            return
        x, rows, groups = x.to(self.dtype), len(x), len(self._scales)
        height, width = cdiv(rows, self._row_step) * self._row_step, self.columns // groups
        codes, scales = x.new_empty(height, self.columns, dtype=FP8), x.new_empty(groups, height, dtype=torch.float32)
        _round_to_fp8[(height,)](
            x, codes, scales, rows, self.in_features, x.stride(0), groups, width, padded(groups), padded(width),
            num_warps=min(16, max(1, padded(self.columns) // 1024)),
        )  # fmt: skip
        product = out if height == rows and out.is_contiguous() else out.new_empty(height, self.out_features)
        torch._scaled_mm(codes, self._codes, scales.T, self._scales, out_dtype=out.dtype, out=product)
        if self.bias is not None:
            torch.add(product[:rows], self.bias, out=out)
        elif product is not out:
            out.copy_(product[:rows])
