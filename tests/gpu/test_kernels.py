"""On a GPU: each Triton kernel against its reference."""

import functools

import pytest

from kserve_llm.kernels import check as trials
from kserve_llm.kernels.base import AttentionSpec
from tests.gpu import checks, sampler_checks

pytestmark = pytest.mark.gpu

DTYPES = ["bfloat16", "float16", "float32"]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("operation", checks.OPERATIONS)
def test_kernel_equals_its_reference(operation, seed):
    checks.equals_reference(checks.GPU, DTYPES[seed % 3], operation, seed)


@pytest.mark.parametrize(("dtype", "batch_invariant"), [("bfloat16", True), ("float16", False)])
def test_start_up_check_passes(dtype, batch_invariant):
    checks.passes_the_start_up_check(checks.GPU, dtype, batch_invariant)


@pytest.mark.parametrize(
    "step", [[(1, 20_000)], [(2048, 3000), (1, 900), (3, 4000)], [(1, 200)] * 256, [(1, 200)] * 40 + [(5, 20_000)]]
)
def test_attention_at_full_size(step):
    shape = {"kv_heads": 8, "group": 4, "key_dim": 128, "value_dim": 128, "steps": [step]}
    trial = functools.partial(trials.attention, spec=AttentionSpec(128**-0.5), **shape)
    trials.compare(trial, checks.unchecked(checks.GPU, "bfloat16"))


@pytest.mark.parametrize(
    "check",
    [
        checks.a_broken_kernel_gives_way_to_its_reference,
        checks.attention_is_checked_again_for_the_models_own_heads,
        checks.pages_past_two_billion_values_are_reached,
        checks.hundreds_of_sequences_find_their_rows,
        checks.a_fast_path_that_fails_is_given_up,
        checks.each_sequence_is_split_by_its_own_length,
    ],
)
def test_check(check):
    check(checks.GPU)


@pytest.mark.parametrize("dtype", DTYPES)
def test_chunked_and_latent_attention(dtype):
    checks.chunked_and_latent_attention_equal_their_reference(checks.GPU, dtype)


@pytest.mark.parametrize("shape", [(8, 512, 512, False), (128, 576, 512, True)], ids=["gemma4", "deepseek"])
def test_the_widest_heads(shape):
    shape = dict(zip(("group", "key_dim", "value_dim", "latent"), shape, strict=True))
    trial = functools.partial(trials.attention, steps=[[(1, 5000), (300, 900), (3, 400)]], **shape)
    trials.compare(trial, checks.unchecked(checks.GPU, "bfloat16"))


def test_a_row_has_the_same_bits_in_any_batch():
    checks.a_row_has_the_same_bits_in_any_batch(checks.GPU, "bfloat16")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_fp8_cache_equals_its_twin(dtype):
    checks.skip_without_fp8()
    checks.the_fp8_cache_equals_its_twin(checks.GPU, dtype)


def test_the_samplers_kernels_equal_their_twins():
    sampler_checks.the_kernels_equal_their_twins(128_256)
    sampler_checks.the_draw_equals_its_twin_on_awkward_rows(5000)
