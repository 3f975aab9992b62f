"""On a GPU: the engine on the Triton kernels, against the reference kernels and transformers."""

import multiprocessing

import pytest
import torch

from tests.gpu import checks, sampler_checks

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "check",
    [
        checks.a_graph_sees_adapters_that_come_later,
        checks.steps_do_not_wait_for_the_device,
    ],
)
def test_check(check):
    check(checks.GPU)


def test_it_samples_as_a_cpu_does_without_waiting():
    sampler_checks.it_samples_as_a_cpu_does(140, "triton", checks.no_waiting(checks.GPU))


@pytest.mark.parametrize(
    "check", [checks.a_reply_has_the_same_bits_under_load, checks.half_precision_is_as_close_as_transformers]
)
def test_in_bfloat16(check):
    check(checks.GPU, "bfloat16")


@pytest.mark.parametrize(("family", "quantize"), [*((family, None) for family in checks.MODELS), ("llama", "int8")])
def test_engine_generates_the_references_tokens(family, quantize):
    checks.the_engine_generates_the_references_tokens(checks.GPU, family, quantize)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_ranks_generate_the_references_tokens():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply_async(checks.two_ranks_generate_the_references_tokens, [checks.GPU]).get(timeout=240)
