"""The fused encoder's C++ kernels against the reference, on seeded odd shapes."""

import random
from itertools import accumulate, pairwise

import pytest
import torch

from kserve_llm.kernels.reference import Kernels
from tests.kernels.cpu.kit import each_backend, gaps_are_untouched, load, same_bits, strided

pytestmark = each_backend
REFERENCE = Kernels(torch.device("cpu"), torch.float32)


@pytest.mark.parametrize("width", [2, 15, 16, 17, 100])
def test_layer_norm(name, width):
    torch.manual_seed(width)
    expected, residual, vectors = torch.randn(5, width), torch.randn(5, width) + 30, torch.randn(2, width)
    load(name, torch.float32).layer_norm(x := strided(expected), strided(residual), *vectors, 0.01)
    REFERENCE.layer_norm(expected, residual, *vectors, 0.01)
    torch.testing.assert_close(x, expected, rtol=1e-4, atol=1e-4)
    assert gaps_are_untouched(x)


def test_gelu_is_the_exact_one(name):
    values = torch.cat([torch.linspace(-9, 9, 2001), torch.tensor([-1e30, 1e30, torch.nan])]).view(3, -1)
    load(name, torch.float32).gelu(x := strided(values))
    expected = values.double() * torch.special.ndtr(values.double())
    torch.testing.assert_close(x.double(), expected, rtol=2e-7, atol=3e-7, equal_nan=True)
    assert gaps_are_untouched(x)


def test_a_text_attends_to_itself_with_the_same_bits_as_alone(name):
    kernels = load(name, torch.float32)
    for seed in range(20):
        draw = random.Random(torch.manual_seed(seed).initial_seed())
        starts = [0, *accumulate(draw.choices([0, 1, 5, 6, 7, 16, 17, 63, 65, 130], k=3)), 400]
        shape = (400, draw.randint(1, 3), draw.choice([1, 8, 26, 32, 64, 88]))
        joined, out, expected = 2 * torch.randn(400, 3, *shape[1:]), strided(torch.zeros(shape)), torch.empty(shape)
        kernels.text_attention(strided(joined), starts, out)
        REFERENCE.text_attention(joined, sorted(set(starts)), expected)
        torch.testing.assert_close(out, expected, rtol=1e-4, atol=1e-4)
        assert gaps_are_untouched(out)
        for start, end in pairwise(sorted(set(starts))):
            kernels.text_attention(joined[start:end], [0, end - start], expected[start:end])
        assert same_bits(out, expected)


def test_a_text_outside_the_batch_is_a_fault(name):
    with pytest.raises(RuntimeError, match="outside the batch"):
        load(name, torch.float32).text_attention(torch.zeros(4, 3, 1, 8), [0, 5], torch.zeros(4, 1, 8))
