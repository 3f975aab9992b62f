"""From GGUF's blocks to grouped weights, with every value unchanged.

A reader takes bytes as [rows, blocks, bytes of a block], and cuts a block into its fields.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from kserve_llm.kernels.groups import GroupedWeight
from kserve_llm.models.weights.mxfp4 import from_mxfp4

_WEIGHTS_AT_ONCE = 2**20  # so that unpacked codes stay in the processor's cache
_IQ4_LEVELS = (torch.tensor(gguf.quants.IQ4_NL.kvalues) + 128).byte()


def read_blocks(rows: Tensor, type: str) -> GroupedWeight:
    """`rows` holds a row of bytes for each output."""
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]]
    blocks = rows.unflatten(1, (-1, size))
    bands = blocks.split(max(1, _WEIGHTS_AT_ONCE // (blocks.shape[1] * weights)))
    weight = GroupedWeight.join([READERS[type](band) for band in bands])
    return replace(weight, precision=min(weight.bits, 8 * size // weights))


def _halves(field: Tensor) -> Tensor:
    return field.flatten(1).contiguous().view(torch.float16)


def _fields(packed: Tensor, bits: int, stride: int) -> Tensor:
    """A byte for each field. Of each `stride` bytes, the lowest fields come first, then the next, and so on."""
    runs = packed.contiguous().unflatten(2, (-1, stride))
    return torch.stack([runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)], dim=3).flatten(1)


def _signed(field: Tensor, zero: int = 0) -> Tensor:
    return field.flatten(1).view(torch.int8) - zero


def _nibbles(codes: Tensor, d: Tensor, **parts: Any) -> GroupedWeight:
    """For 4-bit codes that are already in our order."""
    return GroupedWeight(codes.flatten(1), 4, 32, 2 * codes[0].numel(), _halves(d), **parts)


def _q4_0(blocks: Tensor) -> GroupedWeight:
    d, codes = blocks.split([2, 16], dim=2)
    return _nibbles(codes, d, zero=8)


def _q4_1(blocks: Tensor) -> GroupedWeight:
    d, least, codes = blocks.split([2, 2, 16], dim=2)
    return _nibbles(codes, d, mins=-_halves(least))


def _five_bits(high: Tensor, low: Tensor) -> Tensor:
    return _fields(low, 4, 16) | _fields(high, 1, 1) << 4


def _q5_0(blocks: Tensor) -> GroupedWeight:
    d, high, low = blocks.split([2, 4, 16], dim=2)
    return GroupedWeight.pack(_five_bits(high, low), 5, 32, _halves(d), zero=16)


def _q5_1(blocks: Tensor) -> GroupedWeight:
    d, least, high, low = blocks.split([2, 2, 4, 16], dim=2)
    return GroupedWeight.pack(_five_bits(high, low), 5, 32, _halves(d), mins=-_halves(least))


def _q8_0(blocks: Tensor) -> GroupedWeight:
    d, codes = blocks.split([2, 32], dim=2)
    return GroupedWeight.pack(codes.flatten(1) ^ 128, 8, 32, _halves(d), zero=128)


def _q2_k(blocks: Tensor) -> GroupedWeight:
    subs, codes, d, dmin = blocks.split([16, 64, 2, 2], dim=2)
    parts = {"mins": _halves(dmin), "sub_scales": _signed(subs & 15), "sub_mins": _signed(subs >> 4)}
    return GroupedWeight.pack(_fields(codes, 2, 32), 4, 16, _halves(d), **parts)


def _q3_k(blocks: Tensor) -> GroupedWeight:
    high, low, low_subs, high_subs, d = blocks.split([32, 64, 8, 4, 2], dim=2)
    subs = _signed(_fields(low_subs, 4, 8) | _fields(high_subs, 2, 4) << 4, 32)
    codes = _fields(low, 2, 32) | _fields(high, 1, 32) << 2
    return GroupedWeight.pack(codes, 4, 16, _halves(d), zero=4, sub_scales=subs)


def _k_parts(dmin: Tensor, subs: Tensor) -> dict[str, Tensor]:
    """Eight scales and eight mins of 6 bits. The last four of each keep their top bits above the first four."""
    scales, mins, rest = subs.split(4, dim=2)
    return {
        "mins": _halves(dmin),
        "sub_scales": _signed(torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], dim=2)),
        "sub_mins": _signed(torch.cat([mins & 63, rest >> 4 | mins >> 6 << 4], dim=2)),
    }


def _q4_k(blocks: Tensor) -> GroupedWeight:
    d, dmin, subs, codes = blocks.split([2, 2, 12, 128], dim=2)
    first, second = (half.contiguous() for half in codes.unflatten(2, (4, 2, 16)).unbind(3))
    runs = torch.stack([first & 15 | second << 4, first >> 4 | second & 240], dim=3)
    return _nibbles(runs, d, **_k_parts(dmin, subs))


def _q5_k(blocks: Tensor) -> GroupedWeight:
    d, dmin, subs, high, low = blocks.split([2, 2, 12, 32, 128], dim=2)
    codes = _fields(low, 4, 32) | _fields(high, 1, 32) << 4
    return GroupedWeight.pack(codes, 5, 32, _halves(d), **_k_parts(dmin, subs))


def _q6_k(blocks: Tensor) -> GroupedWeight:
    low, high, subs, d = blocks.split([128, 64, 16, 2], dim=2)
    codes = _fields(low, 4, 64) | _fields(high, 2, 32) << 4
    return GroupedWeight.pack(codes, 6, 16, _halves(d), zero=32, sub_scales=_signed(subs))


def _iq4_nl(blocks: Tensor) -> GroupedWeight:
    d, levels = blocks.split([2, 16], dim=2)
    return GroupedWeight.pack(_IQ4_LEVELS[_fields(levels, 4, 16).int()], 8, 32, _halves(d), zero=128)


def _iq4_xs(blocks: Tensor) -> GroupedWeight:
    d, high_subs, low_subs, levels = blocks.split([2, 2, 4, 128], dim=2)
    subs = _signed(_fields(low_subs, 4, 1) | _fields(high_subs, 2, 1) << 4, 32)
    return GroupedWeight.pack(_IQ4_LEVELS[_fields(levels, 4, 16).int()], 8, 32, _halves(d), zero=128, sub_scales=subs)


def _mxfp4(blocks: Tensor) -> GroupedWeight:
    exponents, nibbles = blocks.split([1, 16], dim=2)
    return from_mxfp4(_fields(nibbles, 4, 16), exponents.flatten(1))


def _from_values(type: str, bits: int, group: int, blocks: Tensor) -> GroupedWeight:
    """For the types that look their values up in tables, which the gguf package has.

    A group's values are exact multiples of one number, so their greatest common divisor serves as the scale.
    """
    with np.errstate(all="ignore"):  # a damaged block ends as a scale that is not finite
        values = gguf.dequantize(blocks.flatten(1).numpy(), gguf.GGMLQuantizationType[type])
        values = values.reshape(len(blocks), -1, group)
        largest = np.abs(values).max(axis=2, keepdims=True)
        shift = 30 - np.frexp(largest)[1]
        integers = np.ldexp(values, shift).astype(np.int32)
        divisors = np.gcd.reduce(integers, axis=2, keepdims=True)
        scales = np.ldexp(divisors.astype(np.float32), -shift) + 0 * largest  # which carries NaN along
        codes = (integers // np.maximum(divisors, 1) + 2 ** (bits - 1)).astype(np.uint8)
    row_codes, row_scales = (torch.from_numpy(array).flatten(1) for array in (codes, scales))
    return GroupedWeight.pack(row_codes, bits, group, row_scales, zero=2 ** (bits - 1))


_TABLES = {  # the bits that a type's codes need, and how many of them share a scale
    "IQ1_S": (5, 32),
    "IQ1_M": (5, 16),
    "IQ2_XXS": (8, 32),
    "IQ2_XS": (8, 16),
    "IQ2_S": (8, 16),
    "IQ3_XXS": (6, 32),
    "IQ3_S": (5, 32),
    "TQ1_0": (4, 256),
    "TQ2_0": (4, 256),
    "NVFP4": (5, 16),
}
READERS: dict[str, Callable[[Tensor], GroupedWeight]] = {
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q8_0": _q8_0,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
    **{type: partial(_from_values, type, *layout) for type, layout in _TABLES.items()},
}
