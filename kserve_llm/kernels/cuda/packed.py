# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""How a GPU holds a `GroupedWeight`, and how a kernel widens a tile of it.

A row is cut into tiles of 128 columns, and a tile into 8 strips of 16. The layout lets Triton widen each weight in the
very thread that hands it to the tensor cores. It does so only while all that leads there is a load, a constant, or an
operation on single elements: one `tl.arange` among the operands would send every weight through shared memory.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from kserve_llm.kernels.base import FP8
from kserve_llm.kernels.cuda.tiles import cdiv, triton_type
from kserve_llm.kernels.groups import GroupedWeight, unpack_codes

DEPTH = tl.constexpr(128)
_REPACKED_AT_ONCE = 2**22  # codes
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # that hold eight fields of so many bits


class _Part(NamedTuple):
    """Where a tile's scales, or their like, are among its factors."""

    offset: int  # in bytes
    strips: int  # that share a value
    dtype: tl.dtype


class Form(NamedTuple):
    """What a kernel is compiled for."""

    bits: int
    fp8: bool
    zero: int
    words: int  # of factors, for a tile of one output
    scales: _Part
    mins: _Part | None = None
    zeros: _Part | None = None
    sub_scales: _Part | None = None
    sub_mins: _Part | None = None


class Packed(NamedTuple):
    """Field j of a tile's word i belongs to column i of strip j, so a thread needs every field that it reads."""

    codes: Tensor  # int32 words of the low 4 bits. Codes of 8 bits are plain bytes, as torch's FP8 matmul takes them
    high_bits: Tensor | None  # words of the other 1 or 2 bits
    factors: Tensor  # int32 [tiles, words, outputs], since Triton prefetches nothing that is narrower


def repack(weight: GroupedWeight, columns: int, device: torch.device) -> tuple[Packed, Form]:
    """Rows are padded to `columns`, which is a whole number of tiles."""
    parts = {}
    pieces: list[Tensor] = []
    for name in Form._fields[4:]:  # the widest come first, so that none straddles two words
        if (part := getattr(weight, name)) is not None:
            span = weight.span if name in ("scales", "mins") else weight.group
            step = DEPTH.value if span >= weight.columns else min(span & -span, DEPTH.value)
            groups = (torch.arange(0, columns, step, device=device) // span).clamp_max(part.shape[1] - 1)
            parts[name] = _Part(sum(piece.shape[2] for piece in pieces), step // 16, triton_type(part.dtype))
            spread = part.to(device).index_select(1, groups).view(torch.uint8)
            pieces.append(spread.unflatten(1, (columns // DEPTH.value, -1)))
    factors = torch.cat(pieces, dim=2)
    factors = F.pad(factors, (0, -factors.shape[2] % 4)).view(torch.int32).permute(1, 2, 0).contiguous()
    form = Form(weight.bits, weight.codes.dtype == FP8, weight.zero, factors.shape[1], **parts)
    return Packed(*_repack_codes(weight, columns, device), factors), form


def _repack_codes(weight: GroupedWeight, columns: int, device: torch.device) -> tuple[Tensor, Tensor | None]:
    stored, padding = weight.codes.view(torch.uint8), (0, columns - weight.columns)
    if weight.bits == 8:
        return F.pad(stored, padding).to(device).contiguous(), None
    widths = [4] if weight.bits == 4 else [4, weight.bits - 4]
    planes = [torch.empty(len(stored), columns // 8, dtype=_WORDS[width], device=device) for width in widths]
    strips, height = torch.arange(8, device=device)[:, None], cdiv(_REPACKED_AT_ONCE, columns)
    for packed, *bands in zip(*(each.split(height) for each in (stored, *planes)), strict=True):
        codes = F.pad(unpack_codes(packed.to(device), weight.bits), padding).unflatten(1, (-1, 8, 16))
        for band, width, fields in zip(bands, widths, (codes & 15, codes >> 4), strict=False):
            band.copy_((fields << strips * width).sum(dim=2).flatten(1))
    return planes[0], planes[1] if planes[1:] else None


@triton.jit
def _factor(factors, outputs, PART: tl.constexpr, STRIP: tl.constexpr):
    BITS: tl.constexpr = PART.dtype.primitive_bitwidth
    AT: tl.constexpr = PART.offset * 8 + STRIP // PART.strips * BITS
    field = tl.load(factors + AT // 32 * outputs) >> AT % 32
    return field.to(tl.core.get_int_dtype(BITS, True)).to(PART.dtype, bitcast=True).to(tl.float32)


@triton.jit
def _widen_strip(codes, high_bits, factors, outputs, FORM: tl.constexpr, STRIP: tl.constexpr):
    """The compiler merges the loads that several strips make of one word."""
    PLACE: tl.constexpr = 0 if FORM.bits == 8 else STRIP % 4 * 4  # a code stays there, which saves a shift
    if FORM.bits == 8:
        codes = tl.load(codes + STRIP * 16).to(tl.int32)
    else:
        codes = tl.load(codes) >> STRIP // 4 * 16 & 15 << PLACE
    if high_bits is not None:
        codes |= high_bits >> STRIP * (FORM.bits - 4) + 12 - PLACE & (1 << FORM.bits) - 16 << PLACE
    if FORM.fp8:  # which older GPUs cannot convert. Its bits are those of a float32 that is 2**120 times smaller
        values = (codes << 24 >> 4 & ~(15 << 27)).to(tl.float32, bitcast=True) * 2.0**120
    else:  # to convert an integer is slow. Under this exponent, a code's lowest bit is worth 1
        zero = FORM.zero if FORM.zeros is None else _factor(factors, outputs, FORM.zeros, STRIP)
        values = (codes | 150 - PLACE << 23).to(tl.float32, bitcast=True) - (zero + 2.0 ** (23 - PLACE))
    scale = _factor(factors, outputs, FORM.scales, STRIP)
    if FORM.sub_scales is not None:
        scale *= _factor(factors, outputs, FORM.sub_scales, STRIP)
    if FORM.mins is None:
        values *= scale
    else:
        least = _factor(factors, outputs, FORM.mins, STRIP)
        if FORM.sub_mins is not None:
            least *= _factor(factors, outputs, FORM.sub_mins, STRIP)
        values = tl.fma(values, scale, -least)  # spelled out, so that every tile rounds alike
    return values


@triton.jit
def _widen_strips(codes, high_bits, factors, outputs, FORM: tl.constexpr, FIRST: tl.constexpr, STEP: tl.constexpr):
    """Every `STEP`th strip from `FIRST` on, as `[outputs, 16]` and an axis of 2 for each bit of their number."""
    if STEP == 8:
        values = _widen_strip(codes, high_bits, factors, outputs, FORM, FIRST)
    else:
        values = tl.join(
            _widen_strips(codes, high_bits, factors, outputs, FORM, FIRST, STEP * 2),
            _widen_strips(codes, high_bits, factors, outputs, FORM, FIRST + STEP, STEP * 2),
        )
    return values


@triton.jit
def widen_tile(weight, output, outputs, columns, tile, FORM: tl.constexpr):
    """These outputs' weights in one tile, as float32 `[outputs, DEPTH]`."""
    first = output.to(tl.int64)[:, None] * (columns // DEPTH) + tile
    codes = weight.codes + first * (DEPTH if FORM.bits == 8 else 16) + tl.arange(0, 16)[None, :]
    high_bits = None
    if weight.high_bits is not None:
        high_bits = tl.load(weight.high_bits + first * 16 + tl.arange(0, 16)[None, :]).to(tl.int32) << 16
    factors = weight.factors + tile * FORM.words * outputs + output[:, None]
    values = _widen_strips(codes, high_bits, factors, outputs, FORM, 0, 1)
    return tl.reshape(tl.permute(values, [0, 2, 3, 4, 1]), [output.shape[0], DEPTH])
