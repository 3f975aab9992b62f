"""From floats to grouped codes, for --quantize. A row's codes depend on that row alone."""

from collections.abc import Callable
from functools import reduce, wraps
from itertools import starmap

import torch
import torch.nn.functional as F
from torch import Tensor

from kserve_llm.kernels.base import FP8, FP8_MAX
from kserve_llm.kernels.groups import SUPER_GROUP, GroupedWeight

# The grids that int4 tries: the steps across a group's range, and how many of them lie below the lowest level.
_GRIDS = ((15, 0), (14.6, 0), (15.4, 0), (15.4, 0.4), (14.6, -0.4), (15.7, 0.35))


def _in_bands(round_band: Callable[[Tensor], GroupedWeight]) -> Callable[[Tensor], GroupedWeight]:
    """Give it float32, a few rows at a time: on a CPU, as many as stay in the cache from one pass to the next."""

    @wraps(round_band)
    def round_all(floats: Tensor) -> GroupedWeight:
        height = max(1, (2**18 * torch.get_num_threads() if floats.is_cpu else 2**24) // floats.shape[1])
        return GroupedWeight.join([round_band(band.float()) for band in floats.split(height)])

    return round_all


@_in_bands
def to_int4(floats: Tensor) -> GroupedWeight:
    """Each 32 inputs get 16 even levels: round them to several grids, and keep the line that best fits the codes."""
    x = _in_groups(floats, 32)
    shares = x.abs()  # in the least squares, larger weights count for more
    shares += shares.mean(-1, keepdim=True) + 1e-30
    shares /= shares.sum(-1, keepdim=True)
    mean, above = (shares * x).sum(-1, keepdim=True), x - x.amin(-1, keepdim=True)
    above /= above.amax(-1, keepdim=True).clamp_min(1e-30)

    def fit(steps: float, below: float) -> Tensor:
        """How much of the values' variance the line explains, its slope, and the code at which it meets their mean."""
        codes = (above * steps).sub_(below).round_().clamp_(0, 15)
        middle = (shares * codes).sum(-1, keepdim=True)
        weighted = shares * codes.sub_(middle)
        variance = codes.mul_(weighted).sum(-1, keepdim=True)
        covariance = weighted.mul_(x).sum(-1, keepdim=True)
        slope = covariance / variance.clamp_min(1e-6)
        return torch.stack((covariance * slope, slope, middle))

    _, step, middle = reduce(lambda best, new: torch.where(new[0] > best[0], new, best), starmap(fit, _GRIDS))
    scales, sub_scales, step = _in_two_levels(step, 32)
    mins, sub_mins, offset = _in_two_levels(step * middle - mean, 32)
    codes = _nearest(x + offset, step, 0, 15).byte().flatten(1)[:, : floats.shape[1]]
    return GroupedWeight.pack(codes, 4, 32, scales, mins=mins, sub_scales=sub_scales, sub_mins=sub_mins)


@_in_bands
def to_int6(floats: Tensor) -> GroupedWeight:
    """Each 16 inputs get 64 even levels. There is one more below zero, so a scale's sign gives it to the largest."""
    x = _in_groups(floats, 16)
    low, high = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)
    scales, sub_scales, step = _in_two_levels(torch.where(high > -low, high, low) / -32, 16)
    codes = _nearest(x.clone(), step, -32, 31).add_(32).byte().flatten(1)[:, : floats.shape[1]]
    return GroupedWeight.pack(codes, 6, 16, scales, zero=32, sub_scales=sub_scales)


@_in_bands
def to_fp8(floats: Tensor) -> GroupedWeight:
    """One scale for each row."""
    scales = floats.abs().amax(1, keepdim=True).clamp_min(1e-30) / FP8_MAX
    return GroupedWeight.pack((floats / scales).clamp_(-FP8_MAX, FP8_MAX).to(FP8), 8, floats.shape[1], scales)


def _in_groups(floats: Tensor, group: int) -> Tensor:
    padding = -floats.shape[1] % group
    return torch.unflatten(F.pad(floats, (0, padding)) if padding else floats, 1, (-1, group))


def _nearest(values: Tensor, step: Tensor, least: int, most: int) -> Tensor:
    """In place."""
    return values.mul_(step.reciprocal().nan_to_num_(0, 0, 0)).round_().clamp_(least, most)


def _in_two_levels(factors: Tensor, group: int) -> tuple[Tensor, Tensor, Tensor]:
    """One factor for each group, as a float for each span times an int8 for each group; and what those come to."""
    count, spans = factors.shape[1], _in_groups(factors[..., 0], SUPER_GROUP // group)
    floats = (spans.abs().amax(-1, keepdim=True) / 127).bfloat16()  # in float16, small weights' would be subnormal
    integers = _nearest(spans.clone(), floats.float(), -127, 127)
    return floats[..., 0], integers.char().flatten(1)[:, :count], (integers * floats).flatten(1)[:, :count, None]
