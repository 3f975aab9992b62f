"""Each C++ kernel against the reference, on seeded odd shapes, and its bits against its own under other batching."""

import random
from itertools import pairwise

import pytest
import torch

from kserve_llm.kernels.base import AttentionSpec, LowRankWeights
from kserve_llm.kernels.reference import Kernels
from kserve_llm.kernels.weight import FLOAT, INT8, Weight
from kserve_llm.types import BLOCK_SIZE
from tests.kernels.cpu.kit import (
    EMULATED,
    each_backend,
    each_dtype,
    gaps_are_untouched,
    ints,
    layout,
    load,
    poisoned_cache,
    same_bits,
    segments,
    strided,
    threads,
)

pytestmark = each_backend
each_format = pytest.mark.parametrize("int8", [False, True], ids=["16or32", "int8"])
CPU = torch.device("cpu")
REFERENCE = Kernels(CPU, torch.float32)
SIZES = [1, 2, 3, 7, 15, 16, 17, 31, 63, 64, 65, 100, 127, 129, 255, 256, 257, 515]


def cases(count):
    for seed in range(count):
        torch.manual_seed(seed)
        yield random.Random(seed)


def assert_close(actual, expected):
    """To float32 arithmetic, and one rounding to the result's type."""
    tolerance = 2e-5 + torch.finfo(actual.dtype).eps
    torch.testing.assert_close(actual.float(), expected.float(), rtol=tolerance, atol=2e-5)


def product_error(name, dtype, int8):
    """The most that a product may be off, over its two vectors' norms: how finely the format holds its inputs."""
    if int8:
        return 1.5e-2
    if dtype == torch.bfloat16:
        return {"avx2": 1e-4, "neon": 1e-6}.get(name, 5e-3)
    return 1e-6


@each_dtype
@each_format
def test_linear(name, dtype, int8):
    for rng in cases(40):
        tokens, inputs, outputs = rng.choice([*range(14), 16, 130, 261]), rng.choice(SIZES), rng.choice(SIZES)
        weight = (torch.randn(outputs, inputs) * torch.rand(outputs, 1)).to(dtype)
        bias = rng.choice([None, torch.randn(outputs).to(dtype)])
        x = (torch.randn(tokens, inputs) * 10 ** rng.uniform(-2, 2)).to(rng.choice([dtype, torch.float32]))
        out = strided(torch.zeros(tokens, outputs, dtype=rng.choice([dtype, torch.float32])))
        load(name, dtype).linear(Weight(weight, INT8 if int8 else FLOAT), bias)(strided(x), out)

        plain = weight.double()
        expected = x.double() @ plain.T + (0 if bias is None else bias.double())
        norms = x.double().norm(dim=1)[:, None] * plain.norm(dim=1)
        allowed = product_error(name, dtype, int8) * norms + torch.finfo(out.dtype).eps * expected.abs() + 1e-7
        assert ((out - expected).abs() <= allowed).all()
        assert gaps_are_untouched(out)


@each_format
@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
def test_integer_sums_do_not_overflow(name, int8, size):
    """A row that is parallel to a column has the largest sum, most of all when the norm is just under a power of 2."""
    signs = torch.randn(1024, generator=torch.Generator().manual_seed(0)).sign()
    shapes = [torch.ones(1024), -torch.ones(1024), signs, *((torch.arange(1024) < n) * 1.0 for n in (1, 2, 4, 5))]
    x = torch.stack(shapes)
    weight = torch.cat([x * factor for factor in (1, 255 / 256, 229 / 256, 181 / 256)]).bfloat16()
    x = (x * size).bfloat16().float()
    out = torch.empty(len(x), len(weight))
    load(name, torch.bfloat16).linear(Weight(weight, INT8 if int8 else FLOAT))(x, out)
    x, weight = x / size, weight.float()
    allowed = (0.01 if int8 else 3e-4) * x.norm(dim=1)[:, None] * weight.norm(dim=1)
    assert ((out / size - x @ weight.T).abs() <= allowed).all()


def test_outliers_cost_no_more_than_rounding_to_bfloat16(name):
    torch.manual_seed(0)
    weight, x = torch.randn(256, 1024), torch.randn(32, 1024)
    x[:, 5] *= 100
    weight[:, 5] /= 100  # the worst case: a large input sets the scale, but adds little to the sum
    weight[::8, 700] *= 30
    weight, out = weight.bfloat16(), torch.empty(32, 256)
    load(name, torch.bfloat16).linear(Weight(weight))(x, out)
    exact, rounded = x @ weight.float().T, x.bfloat16().float() @ weight.float().T
    assert (out - exact).norm() <= 1.01 * (rounded - exact).norm()


def test_int8_is_not_spoiled_by_a_large_feature_or_a_mean(name):
    torch.manual_seed(0)
    weight, x, out = torch.randn(256, 1024), torch.randn(32, 1024) + 2, torch.empty(32, 256)
    weight[:, 700] *= 20  # alone, this would leave the other weights 5 bits
    x[:, 700] /= 20
    load(name, torch.float32).linear(Weight(weight, INT8))(x, out)
    assert (out - x @ weight.T).norm() <= 0.02 * out.norm()


@each_dtype
@each_format
def test_linear_rows_have_the_same_bits_in_any_batch(name, dtype, int8):
    torch.manual_seed(0)
    linear = load(name, dtype).linear(Weight(torch.randn(83, 531), INT8 if int8 else FLOAT), torch.randn(83))
    x = torch.randn(300, 531) * torch.rand(300, 1) * 100
    x[7], x[40], x[41] = torch.nan, torch.inf, 0
    whole, pieces = torch.empty(300, 83), torch.empty(300, 83)
    linear(x, whole)
    for index, (start, stop) in enumerate(pairwise([0, 1, 3, 6, 10, 15, 21, 28, 44, 300])):
        with threads(1 + index % 4):
            linear(x[start:stop], pieces[start:stop])
    real = x.isfinite().all(1)
    assert whole[real].isfinite().all()
    assert not whole[~real].isfinite().any()
    assert same_bits(whole[real], pieces[real])


@each_dtype
@each_format
def test_a_nan_weight_shows_in_its_own_output(name, dtype, int8):
    weight, out = torch.ones(3, 600), torch.zeros(1, 3)
    weight[1, 5] = torch.nan
    load(name, dtype).linear(Weight(weight, INT8 if int8 else FLOAT))(torch.ones(1, 600), out)
    assert out.isnan().tolist() == [[False, True, False]]


@each_dtype
@each_format
def test_rows_read_the_weights_back(name, dtype, int8):
    for rng in cases(15):
        weight = torch.randn(rng.choice(SIZES), rng.choice(SIZES)).to(dtype)
        ids = torch.randint(len(weight), (9,), dtype=rng.choice([torch.int32, torch.int64]))
        out = strided(torch.zeros(9, weight.shape[1]))
        load(name, dtype).linear(Weight(weight, INT8 if int8 else FLOAT)).rows(ids, out)
        expected = weight[ids].float()
        precision = 0.015 if int8 else 2**-12 if (name, dtype) == ("avx2", torch.bfloat16) else 0
        assert ((out - expected).norm(dim=1) <= precision * expected.norm(dim=1)).all()
        assert int8 or (out == expected).float().mean() > 0.8


def random_adapter(rng, inputs, outputs):
    edges = sorted(rng.sample(range(outputs + 1), min(outputs + 1, rng.randint(2, 4))))
    parts = []
    for start, stop in pairwise(edges):
        rank, columns = rng.choice([0, 1, 4, 16, 17, 40]), stop - start
        scale, shift = (rng.choice([None, torch.randn(columns)]) for _ in range(2))
        a, b = torch.randn(rank, inputs) / inputs**0.5, torch.randn(rank, columns).T / 4
        parts.append(LowRankWeights(start, a, b, rng.uniform(0.1, 2), scale, shift))
    return rng.sample(parts, len(parts))


@each_dtype
def test_low_rank(name, dtype):
    for rng in cases(25):
        inputs, outputs, kind = rng.choice(SIZES), rng.choice(SIZES), rng.choice([dtype, torch.float32])
        ours, theirs = (k.low_rank(inputs, outputs, 4, 40) for k in (load(name, dtype), Kernels(CPU, dtype)))
        for slot in range(3):
            parts = random_adapter(rng, inputs, outputs)
            for low_rank in (ours, theirs):
                low_rank.put(slot, low_rank.pack(parts))
        counts = [rng.choice([0, 1, 1, 2, 5, 7, 53]) for _ in range(6)]
        batch = segments(counts, [rng.randrange(-1, 4) for _ in counts])
        x, base = (torch.randn(sum(counts) + 2, width).to(kind) for width in (inputs, outputs))
        out, expected, alone = strided(base), base.float().clone(), base.clone()
        ours(strided(x), out, batch)
        theirs(x, expected, batch)
        assert_close(out, expected)
        assert gaps_are_untouched(out)

        slots = batch.adapter_slots.repeat_interleave(ints(counts)).tolist()
        with threads(3):
            for row, slot in enumerate(slots):
                ours(x[row : row + 1], alone[row : row + 1], segments([1], [slot]))
        assert same_bits(out, alone)


def test_rms_norm(name):
    for rng in cases(30):
        shape = (rng.randint(0, 5), *rng.choice([(), (1,), (3,)]), rng.choice(SIZES))
        x, weight, residual = torch.randn(shape), torch.randn(shape[-1]), rng.choice([None, torch.randn(shape)])
        ours, our_residual = strided(x), None if residual is None else strided(residual)
        out, expected = rng.choice([ours, strided(x)]), torch.empty(shape)
        load(name, torch.float32).rms_norm(ours, weight, 0.01, out, our_residual)
        REFERENCE.rms_norm(x, weight, 0.01, expected, residual)
        assert_close(out, expected)
        assert gaps_are_untouched(out)
        assert residual is None or torch.equal(our_residual, residual)


def test_rope(name):
    for rng in cases(30):
        tokens, width = rng.randint(1, 5), rng.choice([2, 7, 16, 24, 64, 80, 256])
        table, rows = torch.randn(11, 2 * rng.randint(1, width // 2)), torch.randint(11, (tokens,)).int()
        queries, keys = torch.randn(tokens, rng.randint(1, 6), width), torch.randn(tokens, rng.randint(1, 2), width)
        ours = strided(queries), strided(keys)
        load(name, torch.float32).rope(*ours, table, rows)
        REFERENCE.rope(queries, keys, table, rows)
        assert_close(ours[0], queries)
        assert_close(ours[1], keys)


@pytest.mark.parametrize("kind", ["silu", "gelu_tanh", "sigmoid", "identity"])
def test_gated_activation(name, kind):
    for rng in cases(30):
        tokens, width = rng.randint(1, 5), rng.choice(SIZES)
        gate_up = torch.randn(tokens, 2 * width)
        gate_up[:, :width] *= rng.choice([1, 10, 1000, 1e15])
        out, expected = strided(torch.zeros(tokens, width)), torch.empty(tokens, width)
        load(name, torch.float32).gated_activation(strided(gate_up), kind, out)
        REFERENCE.gated_activation(gate_up, kind, expected)
        assert_close(out, expected)
        assert gaps_are_untouched(out)


class Contexts:
    """A few sequences' queries, keys and values, in shuffled blocks."""

    def __init__(self, rng, dtype, latent=False):
        kv_heads, key_dim = rng.randint(1, 3), rng.choice([1, 7, 16, 24, 64, 80, 256])
        self.sizes = (kv_heads, key_dim, rng.choice([key_dim, 5, 48, 72]))
        self.heads = kv_heads * rng.choice([1, 2, 3, 4, 5, 7, 8])
        self.value_dim = rng.randint(1, key_dim) if latent else self.sizes[2]
        if latent:
            kv_heads, self.sizes, self.heads = 1, (1, key_dim, 0), rng.choice([1, 6, 32])
        self.lengths = [rng.choice([1, 2, 15, 16, 17, 50, 128, 129, 300]) for _ in range(rng.randint(1, 3))]
        self.spec = AttentionSpec(
            scale=rng.choice([1, 3]) * key_dim**-0.5,
            window=rng.choice([None, None, 1, 5, 16, 37, 140]),
            soft_cap=rng.choice([None, None, 2.0, 30.0]),
            sinks=rng.choice([None, torch.randn(self.heads) * 3]),
            chunked=rng.random() < 0.4,
        )
        counts = [-(-length // BLOCK_SIZE) for length in self.lengths]
        self.blocks = sum(counts)
        free = rng.sample(range(self.blocks), self.blocks)
        self.tables = [[free.pop() for _ in range(count)] for count in counts]
        shapes = [(self.heads, key_dim), (kv_heads, key_dim), (kv_heads, self.sizes[2])]
        kind = rng.choice([dtype, torch.float32])
        self.inputs = [[torch.randn(length, *shape).to(kind) for length in self.lengths] for shape in shapes]

    def attend(self, kernels, steps, padding=0):
        """Each step is a span of positions for each sequence. Returns the results in the sequences' order."""
        cache = poisoned_cache(kernels, self.blocks, *self.sizes)
        results = [[] for _ in self.lengths]
        for spans in steps:
            step = layout(self.tables, spans, padding)
            pieces = [[rows[s.start : s.stop] for rows, s in zip(each, spans, strict=True)] for each in self.inputs]
            queries, keys, values = (
                strided(torch.cat(p + [each[0][:1] * torch.nan] * padding))
                for p, each in zip(pieces, self.inputs, strict=True)
            )
            out = strided(queries.new_zeros(len(queries), self.heads, self.value_dim))
            kernels.write_cache(keys, values, cache, step)
            kernels.attention(queries, cache, step, self.spec, out)
            assert gaps_are_untouched(out)
            for result, rows in zip(results, out[: len(out) - padding].split([len(s) for s in spans]), strict=True):
                result.append(rows)
        return torch.cat([rows for result in results for rows in result])


@each_dtype
def test_attention(name, dtype):
    for index, rng in enumerate(cases(6 if EMULATED else 40)):
        contexts = Contexts(rng, dtype, latent=index % 4 == 3)
        at_once = [[range(length) for length in contexts.lengths]]
        whole = contexts.attend(load(name, dtype), at_once, padding=2)
        assert_close(whole, contexts.attend(Kernels(CPU, dtype), at_once))

        # Chunks of any size, some of them empty, and then token by token.
        cuts = [
            [0, *sorted(rng.randint(0, max(0, n - 3)) for _ in range(3)), *(max(0, n - i) for i in (3, 2, 1, 0))]
            for n in contexts.lengths
        ]
        steps = zip(*([range(*pair) for pair in pairwise(each)] for each in cuts), strict=True)
        with threads(rng.choice([1, 3])):
            assert same_bits(whole, contexts.attend(load(name, dtype), steps))
