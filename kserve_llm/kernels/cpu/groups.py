"""A quantized checkpoint's matrices, in the order that the C++ matmul reads. See csrc/ops/groups.h."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from kserve_llm.kernels.base import FP8
from kserve_llm.kernels.cpu.arena import Arena
from kserve_llm.kernels.cpu.native import INT32, TYPES, Library, Op, address
from kserve_llm.kernels.cpu.weights import NativeLinear
from kserve_llm.kernels.groups import RUN, GroupedWeight, pack_codes, unpack_codes

_STRIP, _PIECE, _CACHE_LINE = 16, 256, 64
# The bits and the group of each kind of integer code in csrc/codes.h, and then FP8. The first that fits is taken.
_KINDS = ((4, 32), (4, 16), (5, 32), (6, 16), (8, 32), (8, 16))


class PackedGroups(NativeLinear):
    """A matrix whose codes and scales are only reordered, so its values stay as they are."""

    _product, _lookup = Op.GROUPED_LINEAR, Op.GROUPED_UNPACK

    def __init__(
        self, library: Library, arena: Arena, weight: GroupedWeight, bias: Tensor | None, dtype: torch.dtype
    ) -> None:
        super().__init__(library, weight, bias, dtype)
        outputs, columns = self.out_features, weight.columns
        self.columns, (kind, codes) = columns, _kind_and_codes(weight)
        scales, header = _header(weight, _KINDS[kind][1] if kind < len(_KINDS) else 16)
        self._order = None if weight.order is None else weight.order.clone()
        if self._order is not None and not -1 <= self._order.min() <= self._order.max() < self.in_features:
            raise ValueError(f"an order must name inputs below {self.in_features}")
        if self._order is None and columns < self.in_features:
            raise ValueError(f"{columns} codes cannot cover {self.in_features} inputs")

        strips, pieces, whole_pieces = -(-outputs // _STRIP), -(-columns // _PIECE), columns // _PIECE
        header_bytes = -(-sum(part.shape[2] for part in header.values()) // _CACHE_LINE) * _CACHE_LINE
        piece_units = codes.shape[2] * _PIECE // columns
        record_bytes = header_bytes + piece_units * _STRIP * codes.element_size()
        strip_bytes = pieces * header_bytes + codes[0].nbytes
        self._memory = arena.take(strips * strip_bytes)
        self.nbytes += self._memory.nbytes + (0 if self._order is None else self._order.nbytes)

        by_strip, starts, start = self._memory.view(strips, strip_bytes), {}, 0
        headers = by_strip.as_strided((strips, pieces, header_bytes), (strip_bytes, record_bytes, 1))
        for name, part in header.items():
            starts[name], start = start, start + part.shape[2]
            headers[:, :, starts[name] : start] = part
        # The last record is short if the columns end inside it.
        whole, last = by_strip.tensor_split([whole_pieces * record_bytes], dim=1)
        units = codes.transpose(1, 2).tensor_split([whole_pieces * piece_units], dim=1)
        for records, source in zip((whole.unflatten(1, (-1, record_bytes)), last[:, None]), units, strict=True):
            if source.numel():
                target = records[:, :, header_bytes:].view(codes.dtype).unflatten(2, (-1, _STRIP))
                target.copy_(source.unflatten(1, target.shape[1:3]))

        self.matrix = (
            *(self._memory.data_ptr(), address("order", self._order, (columns,), INT32)),
            *(kind, outputs, self.in_features, columns, strip_bytes, record_bytes, TYPES[scales]),
            math.gcd(weight.span, _PIECE).bit_length() - 1,
            weight.zero if weight.zeros is None else 128,
            *(starts.get(name, 0) for name in ("mins", "sub_scales", "sub_mins", "zeros")),
            header_bytes,
        )


def _by_strip(tensor: Tensor) -> Tensor:
    """[strips, 16 outputs, ...], padded with zeros."""
    padding = -len(tensor) % _STRIP
    return torch.unflatten(F.pad(tensor, (0, 0, 0, padding)) if padding else tensor, 0, (-1, _STRIP))


def _kind_and_codes(weight: GroupedWeight) -> tuple[int, Tensor]:
    """The codes come in the units that outputs take turns in: words of four bytes, or single FP8 values."""
    if weight.columns % RUN or weight.group % 16:
        raise ValueError(f"codes must come in runs of {RUN}, and groups in multiples of 16")
    if weight.codes.dtype == FP8:
        return len(_KINDS), _by_strip(weight.codes.view(torch.uint8))
    kind = next(
        index for index, (bits, group) in enumerate(_KINDS) if bits >= weight.bits and weight.group % group == 0
    )
    codes, bits = weight.codes, _KINDS[kind][0]
    if bits != weight.bits:
        codes = pack_codes(unpack_codes(codes, weight.bits), bits)
    return kind, _by_strip(codes.contiguous().view(torch.int32))


def _header(weight: GroupedWeight, group: int) -> tuple[torch.dtype, dict[str, Tensor]]:
    """The floats' type, and the bytes of each part of the scales, as [strips, pieces, bytes]."""
    columns = -(-weight.columns // _PIECE) * _PIECE
    span = math.gcd(weight.span, _PIECE)  # scales are repeated, so that none reaches over two records

    def by_piece(part: Tensor, width: int, step: int) -> Tensor:
        starts = torch.arange(0, columns, step).clamp_(max=weight.columns - 1)
        if width != step or part.shape[1] != len(starts):
            part = part[:, starts // width]
        laid_out = _by_strip(part).transpose(1, 2).contiguous()
        return laid_out.view(len(laid_out), columns // _PIECE, -1).view(torch.uint8)

    floats = torch.promote_types(weight.scales.dtype, (weight.scales if weight.mins is None else weight.mins).dtype)
    by_span = {"scales": weight.scales, "mins": weight.mins}
    zeros = None if weight.zeros is None else weight.zeros ^ 128  # the library reads signed bytes
    by_group = {"sub_scales": weight.sub_scales, "sub_mins": weight.sub_mins, "zeros": zeros}
    header = {name: by_piece(part.to(floats), weight.span, span) for name, part in by_span.items() if part is not None}
    step = span if weight.sub_scales is None else group
    for name, part in by_group.items():
        if part is not None:
            header[name] = by_piece(part, weight.group, step)
    return floats, header
