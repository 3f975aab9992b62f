"""Checks of the Triton kernels for experts. They run on a GPU, and on a CPU under Triton's interpreter."""

import logging
from functools import partial
from unittest import TestCase, mock

import torch

from kserve_llm.kernels import check, experts_check
from tests.gpu.checks import rows_multiplied_alike, unchecked
from tests.support.experts import new_scratch, random_layer, results


def without_the_check(device, dtype, batch_invariant=False):
    from kserve_llm.kernels.cuda.experts import TritonExperts

    kernels = unchecked(device, dtype, batch_invariant)
    kernels.experts = partial(TritonExperts, kernels)
    return kernels


def equals_reference(device, dtype, style, format, hidden=144, width=40, **changes):
    spec, weights = random_layer(style, format, hidden, width, device, **changes)
    trial = partial(experts_check.own_layer, spec=spec, weights=weights)
    check.compare(trial, without_the_check(device, dtype))


@rows_multiplied_alike
def a_row_has_the_same_bits_in_any_batch(device, dtype, format):
    """Beside rows of NaN and infinity too, which padding may hold."""
    experts = without_the_check(device, dtype, True).experts(*random_layer("deepseek", format, 144, 40, device))
    torch.manual_seed(0)
    x, logits = torch.randn(24, 144).to(device, experts.kernels.dtype), torch.randn(24, 12).to(device)
    x[1], logits[1], logits[2], logits[3] = torch.nan, torch.nan, torch.inf, -torch.inf
    together = results(experts, x, logits)
    assert together[4:].isfinite().all()
    for rows in (slice(0, 1), slice(19, 24)):
        assert torch.equal(results(experts, x[rows], logits[rows]), together[rows])


def a_graph_follows_new_choices(device, dtype, rows=3):
    kernels, (spec, weights) = without_the_check(device, dtype), random_layer("qwen", "float", 64, 32, device)
    experts = kernels.experts(spec, weights)
    x, out = (torch.zeros(rows, 64, dtype=kernels.dtype, device=device) for _ in range(2))
    logits = torch.zeros(rows, spec.count, device=device)
    replay = kernels.capture(partial(experts, x, logits, new_scratch(experts, x), out))
    for _ in range(2):
        x.copy_(torch.randn(x.shape))
        logits.copy_(torch.randn(logits.shape))
        replay()
        assert torch.equal(out, results(experts, x, logits))


def a_layer_that_fails_its_check_gives_way(device):
    kernels, layer = unchecked(device, "float16"), random_layer("gelu", "float", 32, 16, device)
    with (
        mock.patch("kserve_llm.kernels.cuda.experts._activate"),  # does nothing
        TestCase().assertLogs("kserve_llm", logging.WARNING) as log,
    ):
        assert type(kernels.experts(*layer)).__name__ == "Experts"
    assert "the slow reference replaces experts. CUDA graphs are off." in log.output[0]
    assert type(unchecked(device, "float16").experts(*layer)).__name__ == "TritonExperts"
