"""The C++ kernels for a mixture of experts."""

import random
from functools import partial

import pytest
import torch

from kserve_llm.kernels import check, experts_check
from tests.kernels.cpu.kit import each_backend, load, same_bits, threads
from tests.support.experts import FORMAT_NAMES, STYLES, new_scratch, random_layer, results

pytestmark = each_backend


def compare(name, dtype, tolerance, *layer):
    spec, weights = random_layer(*layer)
    check.compare(
        partial(experts_check.layer, spec=spec, weights=weights, rows=[1, 5, 130]), load(name, dtype), tolerance
    )


@pytest.mark.parametrize("style", STYLES)
def test_each_way_of_choosing_equals_the_reference(name, style):
    compare(name, torch.float32, 1e-5, style, "float", 70, 33)


@pytest.mark.parametrize("format", FORMAT_NAMES)
def test_each_format_equals_the_reference(name, format):
    compare(name, torch.bfloat16, 0.05, "gpt-oss", format, 530, 40)


@pytest.mark.parametrize("format", ["float", "mixed"])
def test_a_row_has_the_same_bits_in_any_batch(name, format):
    """Beside rows of NaN and infinity too, and on any number of threads."""
    experts = load(name, torch.bfloat16).experts(*random_layer("deepseek", format, 300, 72))
    torch.manual_seed(0)
    x, logits, pick = torch.randn(260, 300), torch.randn(260, 12), random.Random(0)
    x[1], logits[1], logits[2], logits[3] = torch.nan, torch.nan, torch.inf, -torch.inf
    together = results(experts, x, logits)
    assert together[4:].isfinite().all()
    for count in (1, 1, 2, 7, 30):
        rows = pick.sample(range(4, 260), count)
        with threads(pick.randint(1, 4)):
            assert same_bits(results(experts, x[rows], logits[rows]), together[rows])


def test_a_tape_follows_new_choices(name):
    kernels = load(name, torch.float32)
    experts = kernels.experts(*random_layer("qwen", "float", 32, 16))
    x, logits, out = torch.zeros(3, 32), torch.zeros(3, 7), torch.empty(3, 32)
    run = partial(experts, x, logits, new_scratch(experts, x), out)
    replay = kernels.capture(run)
    assert replay is not run
    for _ in range(3):
        x.normal_(), logits.normal_()
        replay()
        assert same_bits(out, results(experts, x, logits))


def test_weights_of_another_shape_are_refused(name):
    kernels, (spec, weights) = load(name, torch.float32), random_layer("qwen", "float", 32, 16)
    with pytest.raises(ValueError, match="there must be 7 experts, got 6"):
        kernels.experts(spec, weights[1:])
    with pytest.raises(ValueError, match=r"an expert needs \[32, 32\]"):
        kernels.experts(spec, random_layer("qwen", "float", 32, 8)[1])
