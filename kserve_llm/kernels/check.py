"""The start-up check: seeded work for each kernel, done by a backend and by the reference, and compared.

The data is as awkward as the engine's: strided rows, padding, scattered pages, and NaN wherever nothing was written.
Each trial returns whole buffers, so that a write outside its columns shows too.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, cycle, product
from typing import get_args

import torch
from torch import Tensor

from kserve_llm.kernels.base import Activation, AttentionSpec, Layout, LowRankWeights, Segments
from kserve_llm.kernels.groups import GroupedWeight
from kserve_llm.kernels.reference import Kernels
from kserve_llm.kernels.weight import FORMATS, Weight
from kserve_llm.types import BLOCK_SIZE, CacheGroup

Trial = Callable[[Kernels], list[Tensor]]

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}  # of a buffer's largest value
_MARGIN = 16  # columns beside a strided tensor
_PADDING = 2  # rows, and sequences


def compare(trial: Trial, kernels: Kernels, tolerance: float | None = None) -> None:
    """Raise `AssertionError` unless the kernels give what the reference does."""
    reference = Kernels(kernels.device, kernels.activation_dtype)
    reference.cache_dtype = kernels.cache_dtype
    for found, wanted in zip(trial(kernels), trial(reference), strict=True):
        limit = (tolerance or _TOLERANCES[kernels.dtype]) * float(wanted.nan_to_num().abs().max())
        torch.testing.assert_close(found, wanted, rtol=0, atol=limit, equal_nan=True)


class _Data:
    """The same random tensors for every backend, in the type of its activations."""

    def __init__(self, kernels: Kernels) -> None:
        self.device, self.dtype = kernels.device, kernels.activation_dtype
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, dtype or self.dtype)

    def strided(self, rows: int, *shape: int, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
        """A buffer, and `[rows, *shape]` within it."""
        buffer = self.normal(rows, _MARGIN + torch.Size(shape).numel(), dtype=dtype)
        return buffer, buffer[:, _MARGIN:].unflatten(1, shape)

    def ints(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def segments(self, counts: Sequence[int], slots: Sequence[int]) -> Segments:
        starts = [0, *accumulate([*counts, *[0] * _PADDING])]
        return Segments(self.ints(starts), self.ints([*slots, *[-1] * _PADDING]), max(counts))

    def layout(self, counts: Sequence[int], lengths: Sequence[int]) -> Layout:
        """Sequence i has every `len(lengths)`th page, from the last one down."""
        width, step = -(-max(lengths) // BLOCK_SIZE), len(lengths)
        tables = [[(width - 1 - page) * step + index for page in range(width)] for index in range(step)]
        slots = [
            table[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE
            for table, count, length in zip(tables, counts, lengths, strict=True)
            for at in range(length - count, length)
        ]
        for table, length in zip(tables, lengths, strict=True):
            used = -(-length // BLOCK_SIZE)
            table[used:] = [-1] * (width - used)
        padded = [*slots, *[-1] * _PADDING], [*lengths, *[0] * _PADDING], [*tables, *[[-1] * width] * _PADDING]
        return Layout(self.segments(counts, [-1] * step), *map(self.ints, padded))


def rms_norm(kernels: Kernels, rows: int = 3, heads: int = 3, width: int = 80) -> list[Tensor]:
    data = _Data(kernels)
    x, residual, out = (data.normal(rows, heads * width) for _ in range(3))
    weight, plain = data.normal(heads * width, dtype=torch.float32), torch.empty_like(x)
    kernels.rms_norm(x, weight, 1e-5, plain)
    kernels.rms_norm(x, weight, 0.1, out, residual)
    buffer, by_head = data.strided(rows, heads, width)
    kernels.rms_norm(by_head, weight[:width], 1e-6, by_head)
    return [plain, out, residual, buffer]


def rope(
    kernels: Kernels, rows: int = 3, heads: int = 6, kv_heads: int = 2, width: int = 64, rotated: int = 48
) -> list[Tensor]:
    data = _Data(kernels)
    buffer, joined = data.strided(rows, heads + kv_heads, width)
    table = data.normal(50, rotated, dtype=torch.float32)
    table_rows = data.ints([row * 7 % 50 for row in range(rows)])
    kernels.rope(joined[:, :heads], joined[:, heads:], table, table_rows)
    alone, queries = data.strided(rows, heads, width)
    kernels.rope(queries, queries[:, :0], table, table_rows, adjacent=True)
    return [buffer, alone]


def add(kernels: Kernels, rows: int = 3, width: int = 75) -> list[Tensor]:
    data = _Data(kernels)
    buffer, out = data.strided(rows, width)
    kernels.add(data.strided(rows, width)[1], out, 0.3)
    return [buffer]


def gated_activation(kernels: Kernels, rows: int = 2, width: int = 1200) -> list[Tensor]:
    data, buffers = _Data(kernels), []
    for kind in get_args(Activation):
        buffer, out = data.strided(rows, width)
        if kind in ("silu", "gelu_tanh"):
            kernels.gated_activation(data.strided(rows, 2 * width)[1], kind, out)
        else:  # as the mixers call it
            kernels.gated_activation(data.strided(rows, width)[1], kind, out, out)
        buffers.append(buffer)
    return buffers


def write_cache(kernels: Kernels, kv_heads: int = 2, key_dim: int = 48, value_dim: int = 32) -> list[Tensor]:
    data = _Data(kernels)
    layout, cache = data.layout((3, 1), (18, 5)), kernels.new_cache(4, kv_heads, key_dim, value_dim)
    keys, values = (data.strided(len(layout.cache_slots), kv_heads, width)[1] for width in (key_dim, value_dim))
    pages = [cache.keys.fill_(torch.nan), cache.values.fill_(torch.nan)]
    kernels.write_cache(keys, values, cache, layout)
    return [each.float() for each in pages]


def attention(
    kernels: Kernels,
    spec: AttentionSpec = AttentionSpec(0.2),  # noqa: B008
    kv_heads: int = 1,
    group: int = 4,
    key_dim: int = 64,
    value_dim: int = 64,
    steps: Sequence[Sequence[tuple[int, int]]] = (((1, 270), (2, 2), (5, 140), (35, 70)), ((1, 21),)),
    latent: bool = False,
) -> list[Tensor]:
    """A step is each sequence's new tokens and context length. The default ones reach every kind of tile."""
    data, buffers, stored = _Data(kernels), [], (key_dim, 0 if latent else value_dim)
    for step in steps:
        counts, lengths = zip(*step, strict=True)
        whole, layout = data.layout(lengths, lengths), data.layout(counts, lengths)
        cache = kernels.new_cache(len(step) * layout.block_tables.shape[1], kv_heads, *stored)
        cache.keys.fill_(torch.nan)
        cache.values.fill_(torch.nan)
        keys, values = (data.normal(len(whole.cache_slots), kv_heads, width) for width in stored)
        kernels.write_cache(keys, values, cache, whole)
        group_of_layers = CacheGroup(0, True, spec.window, spec.chunked)
        for table, count, length in zip(layout.block_tables, counts, lengths, strict=False):
            passed = table[: group_of_layers.first_block((length - count) // BLOCK_SIZE)]  # now another's
            for pages in (cache.keys, cache.values):
                pages.view(torch.uint8).index_fill_(0, passed.long(), 255)  # NaN in every type
        queries = data.strided(len(layout.cache_slots), kv_heads * group, key_dim)[1]
        queries *= 2 / (spec.scale * key_dim**0.5)  # a softmax that is neither flat nor all on one key
        buffer, out = data.strided(len(queries), kv_heads * group, value_dim)
        kernels.attention(queries, cache, layout, spec, out)
        buffers += buffer.split([*counts, _PADDING])
    return buffers


def linear(kernels: Kernels, rows: Sequence[int] = (3, 20, 130), depth: int = 272, columns: int = 48) -> list[Tensor]:
    data, buffers = _Data(kernels), []
    weight, bias = data.normal(columns, depth) / depth**0.5, data.normal(columns)
    biased = cycle((True, False, False, True))
    formats = [format for format in FORMATS.values() if not format.group]
    for format, dtype in product(formats, (data.dtype, torch.float32)):
        layer = kernels.linear(Weight(weight, format), bias if next(biased) else None)
        for count in rows:
            buffer, out = data.strided(count, columns, dtype=dtype)
            layer(data.strided(count, depth)[1], out)
            buffers.append(buffer)
        buffers.append(data.normal(2, depth))
        layer.rows(data.ints([columns - 1, 0]), buffers[-1])
    return buffers


def quantized_linear(
    kernels: Kernels, weight: GroupedWeight, bias: Tensor | None, rows: Sequence[int] = (3, 20, 70)
) -> list[Tensor]:
    """On a model's own matrix. FP8 holds these activations exactly, so a matmul may round them to it."""
    data, layer, buffers = _Data(kernels), kernels.linear(weight, bias), []
    columns, depth = weight.shape
    for count, dtype in product(rows, dict.fromkeys((data.dtype, torch.float32))):
        values = torch.randint(-7, 8, (count, depth), generator=data.generator)
        values[:, ::16] = 7  # the largest that FP8 holds is 7 * 64
        shifts = torch.randint(2, 5, (count, depth), generator=data.generator)[:, torch.arange(depth) // 128]
        margin = _MARGIN * (count % 2)
        buffer = torch.zeros(count, margin + columns, dtype=dtype, device=data.device)
        layer(data.strided(count, depth)[1].copy_(values / 2**shifts), buffer[:, margin:].fill_(torch.nan))
        found = torch.full((2, depth), torch.nan, dtype=dtype, device=data.device)
        layer.rows(data.ints([columns - 1, count % columns]), found)
        buffers += [buffer, found]
    return buffers


def low_rank(
    kernels: Kernels, counts: Sequence[int] = (18, 1, 2, 1), depth: int = 272, columns: int = 300, rank: int = 20
) -> list[Tensor]:
    """Sequences take turns: three parts with DoRA's rows, one part, an emptied slot, the base model."""
    data = _Data(kernels)

    def part(start: int, width: int, rank: int, dora: bool = False) -> LowRankWeights:
        scale, shift = (data.normal(width, dtype=torch.float32) if dora else None for _ in range(2))
        a, b = data.normal(rank, depth) / depth**0.5, data.normal(width, rank) / rank**0.5
        return LowRankWeights(start, a, b, 1.5, scale, shift)

    layer, quarter = kernels.low_rank(depth, columns, 3, rank), columns // 4
    whole = layer.pack([part(0, columns, rank)])
    layer.put(0, layer.pack([part(0, quarter, 1), part(quarter, quarter, rank, True), part(3 * quarter, quarter, 1)]))
    layer.put(1, whole)
    layer.put(2, whole)
    layer.put(2, None)
    buffer, out = data.strided(sum(counts) + _PADDING, columns)
    segments = data.segments(counts, [(0, 1, 2, -1)[index % 4] for index in range(len(counts))])
    layer(data.strided(len(out), depth)[1], out, segments)
    return [buffer]


_EVERY_TRIAL: list[Trial] = [rms_norm, rope, gated_activation, write_cache, attention, linear, low_rank]
TRIALS = {trial.__name__: trial for trial in _EVERY_TRIAL}  # each has the name of the kernel that it checks
# A GPU has no kernel for the first, and checks the other when a model first uses it.
CPU_TRIALS: dict[str, Trial] = {
    "add": add,
    "latent attention in chunks": partial(
        attention, spec=AttentionSpec(0.2, 48, chunked=True), group=6, key_dim=48, value_dim=40, latent=True
    ),
}
