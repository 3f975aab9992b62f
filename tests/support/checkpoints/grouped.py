"""Random quantized matrices of every kind that a checkpoint can hold."""

from typing import NamedTuple

import torch

from kserve_llm.kernels.base import FP8
from kserve_llm.kernels.groups import SUPER_GROUP, GroupedWeight


class Kind(NamedTuple):
    bits: int
    group: int | None  # None for a whole row
    parts: str = ""  # those that it has, beside codes and scales
    dtype: torch.dtype = torch.float16  # of the scales


KINDS = {
    "q4_0": Kind(4, 32, "zero signed"),
    "q4_1": Kind(4, 32, "mins"),
    "q5_0": Kind(5, 32, "zero signed"),
    "q5_1": Kind(5, 32, "mins"),
    "q8_0": Kind(8, 32, "zero"),
    "q4_k": Kind(4, 32, "sub_scales mins"),
    "q5_k": Kind(5, 32, "sub_scales mins"),
    "q6_k": Kind(6, 16, "sub_scales zero signed"),
    "symmetric": Kind(4, 128, "zero", torch.bfloat16),
    "zeros": Kind(4, 128, "zeros"),
    "zeros-48": Kind(4, 48, "zeros", torch.float32),
    "zeros-8-bits": Kind(8, 64, "zeros"),
    "act-order": Kind(4, 64, "zeros order"),
    "int4-rows": Kind(4, None, "zero", torch.bfloat16),
    "int8-rows": Kind(8, None, "zero", torch.bfloat16),
    "fp8-rows": Kind(8, None, "fp8", torch.float32),
    "fp8-blocks": Kind(8, 128, "fp8", torch.float32),
}


def random_grouped(kind, rows, columns, seed=0):
    """The values are about `columns ** -0.5`."""
    return random_grouped_with_values(kind, rows, columns, seed)[0]


def random_grouped_with_values(kind, rows, columns, seed=0):
    """The matrix, and its float32 values, worked out without it. Every seed has the same order, so that they join."""
    bits, group, has, dtype = KINDS[kind]
    group, has, generator = group or columns, has.split(), torch.Generator().manual_seed(seed)
    span = SUPER_GROUP if "sub_scales" in has else group

    def integers(low, high, width, dtype):
        return torch.randint(low, high, (rows, -(-columns // width)), generator=generator).to(dtype)

    def floats(size):
        return ((torch.rand(rows, -(-columns // span), generator=generator) + 0.5) * size / columns**0.5).to(dtype)

    def each(part, width):
        return part.float()[:, torch.arange(columns) // width]

    codes, parts = integers(0, 2**bits, 1, torch.uint8), {}
    if "fp8" in has:  # from the subnormals to the largest, and no NaN
        codes = torch.where(integers(0, 8, 1, torch.uint8) > 0, codes | 96, codes)
        codes = torch.where(codes & 127 == 127, 0, codes).view(FP8)
    sub_range = (-128, 128) if "signed" in has else (0, 64)
    sub_size = sub_range[1] / 2 if "sub_scales" in has else 1
    scales = floats((1 / 150 if "fp8" in has else 3 / 2**bits) / sub_size)
    if "signed" in has:
        scales *= integers(0, 2, span, dtype) * 2 - 1
    values, factors = codes.float(), each(scales, span)
    if "zero" in has:
        parts["zero"] = 2 ** (bits - 1)
        values -= parts["zero"]
    if "zeros" in has:
        parts["zeros"] = integers(0, 2**bits, group, torch.uint8)
        values -= each(parts["zeros"], group)
    if "sub_scales" in has:
        parts["sub_scales"] = integers(*sub_range, group, torch.int8)
        factors *= each(parts["sub_scales"], group)
    values *= factors
    if "mins" in has:
        parts["mins"] = floats(1.5 / sub_size)
        if "sub_scales" in has:
            parts["sub_mins"] = integers(0, 64, group, torch.int8)
        values -= each(parts["mins"], span) * (each(parts["sub_mins"], group) if "sub_mins" in parts else 1)
    if "order" in has:
        order = torch.randperm(columns, generator=torch.Generator().manual_seed(columns))
        parts["order"], values = order.int(), values[:, order.argsort()]
    return GroupedWeight.pack(codes, bits, group, scales, **parts), values
