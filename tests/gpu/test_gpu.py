"""What only a GPU can prove. It needs neither the web stack nor a network."""

import functools
import multiprocessing

import pytest
import torch

from kserve_llm.kernels import check as trials
from kserve_llm.kernels.base import AttentionSpec
from tests.gpu import checks

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]

DEVICE = "cuda:0"
DTYPES = ["bfloat16", "float16", "float32"]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("operation", checks.OPERATIONS)
def test_kernel_equals_its_reference(operation, seed):
    checks.equals_reference(DEVICE, DTYPES[seed % 3], operation, seed)


@pytest.mark.parametrize(("dtype", "batch_invariant"), [("bfloat16", False), ("bfloat16", True), ("float16", False)])
def test_start_up_check_passes(dtype, batch_invariant):
    checks.passes_the_start_up_check(DEVICE, dtype, batch_invariant)


@pytest.mark.parametrize("step", [[(1, 20_000)], [(2048, 3000), (1, 900), (3, 4000)], [(1, 200)] * 256])
def test_attention_at_full_size(step):
    shape = {"kv_heads": 8, "group": 4, "key_dim": 128, "value_dim": 128, "steps": [step]}
    trial = functools.partial(trials.attention, spec=AttentionSpec(128**-0.5), **shape)
    trials.compare(trial, checks.unchecked(DEVICE, "bfloat16"))


@pytest.mark.parametrize(
    "check",
    [
        checks.a_broken_kernel_gives_way_to_its_reference,
        checks.attention_is_checked_again_for_the_models_own_heads,
        checks.pages_past_two_billion_values_are_reached,
        checks.a_graph_sees_adapters_that_come_later,
        checks.hundreds_of_sequences_find_their_rows,
        checks.steps_do_not_wait_for_the_device,
        checks.the_sampler_draws_as_on_a_cpu_without_waiting,
    ],
)
def test_check(check):
    check(DEVICE)


@pytest.mark.parametrize(
    "check",
    [
        checks.a_row_has_the_same_bits_in_any_batch,
        checks.a_reply_has_the_same_bits_under_load,
        checks.half_precision_is_as_close_as_transformers,
    ],
)
def test_in_bfloat16(check):
    check(DEVICE, "bfloat16")


@pytest.mark.parametrize(("family", "quantize"), [*((family, None) for family in checks.MODELS), ("llama", "int8")])
def test_engine_generates_the_references_tokens(family, quantize):
    checks.the_engine_generates_the_references_tokens(DEVICE, family, quantize)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_ranks_generate_the_references_tokens():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply_async(checks.two_ranks_generate_the_references_tokens, [DEVICE]).get(timeout=240)
