"""A weight matrix that knows its format. Sizing, sharding and the backends ask it, and nothing else names a format."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kserve_llm.kernels.base import FP8
from kserve_llm.kernels.groups import GroupedWeight
from kserve_llm.kernels.rounding import to_fp8, to_int4, to_int6


class Format(NamedTuple):
    """One way to hold a matrix in memory."""

    layout: str  # which of a backend's matmuls reads it: float, int8 or grouped
    rounding: float  # the step between two values that it holds, as a share of a row's largest value
    value_bytes: int | None = None  # None for those of the model's dtype
    scale_bytes: int = 0  # for each row
    quantize: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None  # from floats to values and scales
    group: Callable[[Tensor], GroupedWeight] | None = None  # in place of those three, for the grouped layout
    head: "Format | None" = None  # a finer one for the head, where errors cost the most

    def nbytes(self, rows: int, columns: int, dtype: torch.dtype) -> int:
        if self.group:
            return rows * _row_bytes(self.group, columns)
        return rows * (columns * (self.value_bytes or dtype.itemsize) + self.scale_bytes)


@cache
def _row_bytes(group: Callable[[Tensor], GroupedWeight], columns: int) -> int:
    return group(torch.zeros(1, columns)).nbytes


def _quantize_int8(floats: Tensor) -> tuple[Tensor, Tensor]:
    scales = floats.abs().amax(dim=1).float().clamp_min(1e-30) / 127
    return (floats / scales[:, None]).round_().to(torch.int8), scales


FLOAT, INT8 = Format("float", 1 / 1024), Format("int8", 1 / 127, 1, 4, _quantize_int8)
_INT6 = Format("grouped", 1 / 32, group=to_int6)
_INT4 = Format("grouped", 1 / 8, group=to_int4, head=_INT6)
_FP8 = Format("grouped", 1 / 16, group=to_fp8, head=INT8)
FORMATS = {None: FLOAT, "int8": INT8, "int4": _INT4, "fp8": _FP8}  # by the value of --quantize


class Weight(NamedTuple):
    """A matrix and its format. Floats stay floats until a backend takes them, since each rounds in its own way."""

    values: Tensor  # [out_features, in_features]
    format: Format = FLOAT
    scales: Tensor | None = None  # [out_features] float32, once the values are quantized

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.values.shape[1]

    @property
    def nbytes(self) -> int:
        return self.format.nbytes(*self.shape, self.values.dtype)

    def split(self, rows: slice | Tensor, columns: slice = slice(None)) -> "Weight":
        return Weight(self.values[rows, columns], self.format, None if self.scales is None else self.scales[rows])

    def joins(self, other: object) -> bool:
        """Whether the other's rows can be stacked under these."""
        return isinstance(other, Weight) and other.format == self.format

    @staticmethod
    def join(parts: Sequence["Weight"], device: torch.device, dtype: torch.dtype) -> "Weight":
        """Stack the parts' rows as floats. Always a copy, so that nothing keeps a checkpoint mapped."""
        heights = [len(part.values) for part in parts]
        joined = torch.empty(sum(heights), parts[0].values.shape[1], dtype=dtype, device=device)
        for rows, part in zip(joined.split(heights), parts, strict=True):
            rows.copy_(part.widen())
        return Weight(joined, parts[0].format)

    def as_head(self) -> "Weight":
        return self._replace(format=self.format.head or self.format)

    def for_kernels(self, device: torch.device) -> "Matrix":
        """A backend takes the grouped layout already rounded, which is quickest on its own device."""
        return self.format.group(self.values.to(device)) if self.format.group else self

    def widen(self) -> Tensor:
        return self.values if self.scales is None else self.values * self.scales[:, None]

    def stored(self, device: torch.device, dtype: torch.dtype) -> "Weight":
        """The same matrix on a device, rounded to its format."""
        floats = self.widen().to(device, dtype).contiguous()
        values, scales = self.format.quantize(floats) if self.format.quantize else (floats, None)
        return Weight(values, self.format, scales)


Matrix = Weight | GroupedWeight


def format_of(matrix: Matrix) -> Format:
    if isinstance(matrix, Weight):
        return matrix.format
    return Format("grouped", 1 / 16 if matrix.codes.dtype == FP8 else 2 / 2 ** (matrix.precision or matrix.bits))


def join(pieces: Sequence[Matrix], device: torch.device, dtype: torch.dtype) -> list[Matrix]:
    """Stack the pieces, in order, into as few matrices as their formats allow."""
    runs: list[list[Any]] = []
    for piece in pieces:
        if runs and runs[-1][0].joins(piece):
            runs[-1].append(piece)
        else:
            runs.append([piece])
    return [
        Weight.join(run, device, dtype).for_kernels(device) if isinstance(run[0], Weight) else GroupedWeight.join(run)
        for run in runs
    ]
