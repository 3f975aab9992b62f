"""The C++ kernels for quantized checkpoints, against the values that the checkpoints stand for."""

import random
from itertools import pairwise

import pytest
import torch

from kserve_llm.kernels.groups import GroupedWeight
from tests.kernels.cpu.kit import each_backend, gaps_are_untouched, load, same_bits, strided, threads
from tests.support.checkpoints.grouped import KINDS, random_grouped, random_grouped_with_values

pytestmark = each_backend
each_kind = pytest.mark.parametrize("kind", KINDS)
SIZES = [1, 15, 17, 32, 65, 100, 256, 257, 600]


def product(name, weight, x):
    out = torch.empty(len(x), weight.shape[0])
    load(name, torch.bfloat16).linear(weight)(x, out)
    return out


@each_kind
def test_products_and_rows(name, kind):
    for seed in range(8):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        tokens, inputs, outputs = rng.choice([*range(9), 16, 110]), rng.choice(SIZES), rng.choice(SIZES)
        weight, values = random_grouped_with_values(kind, outputs, inputs, seed)
        if seed % 2 and inputs > 1:  # one rank's share, which cuts through groups
            share = slice(rng.randrange(inputs // 2), rng.randint(inputs // 2 + 1, inputs))
            weight, values = weight.split(slice(None), share), values[:, share]
        bias = rng.choice([None, torch.randn(outputs).bfloat16()])
        x = torch.randn(tokens, values.shape[1]) * 10 ** rng.uniform(-2, 2)
        x = x.to(rng.choice([torch.bfloat16, torch.float32]))
        out = strided(torch.zeros(tokens, outputs, dtype=rng.choice([torch.bfloat16, torch.float32])))
        linear = load(name, torch.bfloat16).linear(weight, bias)
        linear(strided(x), out)

        expected = x.double() @ values.double().T + (0 if bias is None else bias.double())
        norms = x.double().norm(dim=1)[:, None] * values.norm(dim=1)
        error = 1e-6 if "fp8" in kind else 1e-2  # integer codes meet inputs that are rounded to 8 bits
        assert ((out - expected).abs() <= error * norms + torch.finfo(out.dtype).eps * expected.abs() + 1e-5).all()
        assert gaps_are_untouched(out)

        ids = torch.randint(outputs, (5,), dtype=rng.choice([torch.int32, torch.int64]))
        found = strided(torch.zeros(5, values.shape[1]))
        linear.rows(ids, found)
        torch.testing.assert_close(found, values[ids], rtol=1e-6, atol=1e-6)
        assert gaps_are_untouched(found)


@each_kind
def test_every_weight_keeps_its_value(name, kind):
    """An input that is alone in its row loses nothing to rounding."""
    weight, values = random_grouped_with_values(kind, 20, 288)
    torch.testing.assert_close(product(name, weight, torch.eye(288)).T, values, rtol=1e-5, atol=1e-6)


@each_kind
def test_rows_have_the_same_bits_in_any_batch(name, kind):
    torch.manual_seed(0)
    weight, x = random_grouped(kind, 83, 531), torch.randn(150, 531) * torch.rand(150, 1) * 100
    x[7], x[40, 3], x[41] = torch.nan, torch.inf, 0
    whole, pieces = product(name, weight, x), []
    for index, (start, stop) in enumerate(pairwise([0, 1, 3, 6, 10, 15, 21, 28, 44, 150])):
        with threads(1 + index % 3):
            pieces.append(product(name, weight, x[start:stop]))
    real = x.isfinite().all(1)
    assert whole[real].isfinite().all()
    assert not whole[~real].isfinite().any()
    assert same_bits(whole[real], torch.cat(pieces)[real])


@pytest.mark.parametrize("group", [16, 32])
@pytest.mark.parametrize("bits", [4, 5, 6, 8])
def test_the_largest_codes_do_not_overflow(name, bits, group):
    codes = torch.full((3, 256), 2**bits - 1, dtype=torch.uint8)
    weight = GroupedWeight.pack(codes, bits, group, torch.ones(3, 256 // group))
    x = torch.stack([torch.ones(256), -torch.ones(256), (torch.arange(256) % 2).float(), torch.full((256,), 1e12)])
    torch.testing.assert_close(product(name, weight, x), x @ codes.float().T, rtol=0.01, atol=0)


@pytest.mark.parametrize("kind", ["q4_0", "q5_0", "q8_0", "q4_k", "q5_k", "q6_k", "zeros", "fp8-blocks"])
def test_packing_adds_next_to_no_memory(name, kind):
    weight = random_grouped(kind, 64, 1024)
    assert load(name, torch.bfloat16).linear(weight).nbytes <= 1.02 * weight.nbytes


def test_an_id_outside_the_table_is_refused(name):
    linear = load(name, torch.bfloat16).linear(random_grouped("q4_k", 20, 256))
    with pytest.raises(RuntimeError, match="outside the weights"):
        linear.rows(torch.tensor([20]), torch.empty(1, 256))
