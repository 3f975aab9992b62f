"""The one form that quantized checkpoints are brought to: codes of a few bits, with scales for groups of inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kserve_llm.kernels.base import FP8

RUN = 32  # codes are packed this many columns at a time
SUPER_GROUP = 256  # the columns that share a float scale, where each group has an integer one of its own
_PLANES = {4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}  # a code's bits are stored in these parts, lowest first
_BY_GROUP = ("zeros", "sub_scales", "sub_mins")
_BY_ROW = ("codes", "scales", "mins", *_BY_GROUP)


@dataclass(frozen=True, slots=True)
class GroupedWeight:
    """A matrix whose values are `scale * sub_scale * (code - zero) - min * sub_min`, with the parts that it has.

    Every tensor but `order` has one row for each output. Make one with `pack`.
    """

    codes: Tensor  # uint8, as `pack_codes` leaves them, or FP8
    bits: int  # 4, 5, 6 or 8
    group: int  # 16, or a multiple of 32. The last group may be short
    in_features: int
    scales: Tensor  # float32, float16 or bfloat16, for each `span` columns. The last span may be short
    zero: int = 0  # for all groups, unless there are `zeros`
    zeros: Tensor | None = None  # uint8, for each group
    mins: Tensor | None = None  # like `scales`
    sub_scales: Tensor | None = None  # int8, for each group
    sub_mins: Tensor | None = None  # int8, for each group, only beside `sub_scales` and `mins`
    order: Tensor | None = None  # int32: the input that each column multiplies, or -1 for none
    precision: int | None = None  # in bits, where the checkpoint's codes are coarser than ours

    @staticmethod
    def pack(codes: Tensor, bits: int, group: int, scales: Tensor, **parts: Any) -> "GroupedWeight":
        """From one uint8 or FP8 code for each weight. `group` is a multiple of 16, or at least the row's length."""
        columns = codes.shape[1]
        padding = -columns % RUN
        if group >= columns and parts.get("sub_scales") is None:
            group = columns + padding
        if group % 16:
            raise ValueError(f"a group must be a multiple of 16 inputs, got {group}")
        if group % RUN:  # groups of 16 stand in for it, and the padding may add one more
            parts["scales"] = scales
            for name in _BY_GROUP if parts.get("sub_scales") is not None else _BY_ROW:
                if (part := parts.get(name)) is not None:
                    part = F.pad(part.repeat_interleave(group // 16, dim=1), (0, 1))
                    parts[name] = part[:, : (columns + padding) // 16]
            group, scales = 16, parts.pop("scales")
        if padding:
            codes = F.pad(codes.view(torch.uint8), (0, padding)).view(codes.dtype)
            if parts.get("order") is not None:
                parts["order"] = F.pad(parts["order"], (0, padding), value=-1)
        return GroupedWeight(pack_codes(codes, bits), bits, group, parts.pop("in_features", columns), scales, **parts)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.in_features

    @property
    def columns(self) -> int:
        """How many codes a row holds, padding included."""
        return self.codes.shape[1] * 8 // self.bits

    @property
    def span(self) -> int:
        return self.group if self.sub_scales is None else SUPER_GROUP

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors().values()) + (self.order is not None) * 4 * self.columns

    def to(self, device: torch.device) -> "GroupedWeight":
        """Always a copy, so that nothing keeps a checkpoint mapped."""
        moved = self._each(lambda tensor: tensor.to(device, copy=True, memory_format=torch.contiguous_format))
        return moved if self.order is None else replace(moved, order=self.order.to(device, copy=True))

    def split(self, rows: slice | Tensor, columns: slice = slice(None)) -> "GroupedWeight":
        """Some outputs, and a range of inputs that need not respect the groups."""
        start, stop, _ = columns.indices(self.in_features)
        part = self._each(lambda tensor: tensor[rows])
        return part if stop - start == self.in_features else part._keep_inputs(start, stop)

    @property
    def kind(self) -> tuple[object, ...]:
        """How a row is held."""
        parts = ((name, tensor.dtype, tensor.shape[1]) for name, tensor in self._tensors().items())
        return self.bits, self.group, self.in_features, self.zero, self.order is None, *parts

    def joins(self, other: object) -> bool:
        """Whether the other's rows can be stacked under these."""
        if not isinstance(other, GroupedWeight) or self.kind != other.kind:
            return False
        return self.order is None or other.order is None or torch.equal(self.order, other.order)

    @staticmethod
    def join(parts: Sequence["GroupedWeight"]) -> "GroupedWeight":
        stacked: dict[str, Any] = {
            name: torch.cat([getattr(part, name) for part in parts]) for name in parts[0]._tensors()
        }
        return replace(parts[0], **stacked)

    def widen(self) -> Tensor:
        """The values in float32, exactly as the checkpoint's own tools compute them."""

        def spread(tensor: Tensor, width: int) -> Tensor:
            return tensor.float().repeat_interleave(width // 16, dim=1)[:, : self.columns // 16, None]

        def factor(floats: Tensor, integers: Tensor | None) -> Tensor:
            return spread(floats, self.span) * (1 if integers is None else spread(integers, self.group))

        values: Tensor = unpack_codes(self.codes, self.bits).float().unflatten(1, (-1, 16))
        values -= self.zero if self.zeros is None else spread(self.zeros, self.group)
        values *= factor(self.scales, self.sub_scales)
        if self.mins is not None:
            values -= factor(self.mins, self.sub_mins)
        values = values.flatten(1)
        if self.order is not None:  # columns that multiply no input land in one more column, which is dropped
            places = self.order.long().remainder(self.in_features + 1)
            values = values.new_zeros(len(values), self.in_features + 1).index_copy_(1, places, values)
        return values[:, : self.in_features]

    def _tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name in _BY_ROW if (tensor := getattr(self, name)) is not None}

    def _each(self, change: Callable[[Tensor], Tensor]) -> "GroupedWeight":
        changed: dict[str, Any] = {name: change(tensor) for name, tensor in self._tensors().items()}
        return replace(self, **changed)

    def _keep_inputs(self, start: int, stop: int) -> "GroupedWeight":
        """Keep the spans that hold any of these inputs. Their other columns are dropped, or multiply no input."""
        span, padding = self.span, -self.columns % self.span
        order = torch.arange(self.columns, dtype=torch.int32) if self.order is None else self.order.cpu()
        order = F.pad(torch.where((start <= order) & (order < stop), order - start, -1), (0, padding), value=-1)
        counts = (order >= 0).view(-1, span).sum(dim=1)
        spans = counts.nonzero()[:, 0]
        places, group = torch.arange(len(order)).view(-1, span)[spans], self.group
        if self.sub_scales is None:  # a group's columns may be in any order, so those in use move to its front
            group = min(group, -(-int(counts.max()) // RUN) * RUN)
            places = places.gather(1, (order[places] < 0).byte().argsort(dim=1, stable=True))[:, :group]
        places = places.flatten()
        order, parts = order[places], self._tensors()
        codes = F.pad(unpack_codes(parts.pop("codes").view(torch.uint8), self.bits), (0, padding))
        for name, part in parts.items():
            per_span = span // self.group if name in _BY_GROUP else 1
            whole = F.pad(part, (0, -part.shape[1] % per_span))
            parts[name] = whole.unflatten(1, (-1, per_span))[:, spans].flatten(1)
        in_place = torch.equal(order[: stop - start], torch.arange(stop - start, dtype=torch.int32))
        if in_place:
            places = places[: stop - start]
            parts |= {name: part[:, : -(-len(places) // group)] for name, part in parts.items() if name in _BY_GROUP}
        return GroupedWeight.pack(
            codes[:, places].view(self.codes.dtype),
            self.bits,
            group,
            in_features=stop - start,
            zero=self.zero,
            order=None if in_place else order.to(codes.device),
            **parts,
        )


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """Each run of 32 codes becomes its planes, in turn. A plane of b bits has 4b bytes, and field j of its byte i
    belongs to column 4bj + i. So with 4 bits, byte i holds columns i and i + 16."""
    if bits == 8:
        return codes
    planes, low = [], 0
    for width in _PLANES[bits]:
        fields = codes if bits == 4 else codes >> low & 2**width - 1
        first, *others = fields.unflatten(1, (-1, 8 // width, 4 * width)).unbind(2)
        for index, field in enumerate(others, start=1):
            first = torch.add(first, field, alpha=1 << index * width)
        planes.append(first)
        low += width
    return (planes[0] if bits == 4 else torch.cat(planes, dim=2)).flatten(1)


def unpack_codes(packed: Tensor, bits: int) -> Tensor:
    if bits == 8 or packed.dtype == FP8:
        return packed
    widths, runs = _PLANES[bits], packed.unflatten(1, (-1, 4 * bits))
    low, *high = (
        torch.cat([plane >> shift & 2**width - 1 for shift in range(0, 8, width)], dim=2)
        for width, plane in zip(widths, runs.split([4 * width for width in widths], dim=2), strict=True)
    )
    return (low | high[0] << 4 if high else low).flatten(1)
