"""Real weights, 16-bit types and int8, on each set of kernels that this machine has."""

import functools
import platform

import pytest
import torch
from transformers import AutoTokenizer

from benchmarks.perplexity import TEXT, engine_perplexity
from kserve_llm.errors import StartupError
from tests.support.checkpoints.families import save_family
from tests.support.runner import largest_error, load, random_prompts, reference_logprobs, runner_logprobs
from tests.support.server import SMOL

NATIVE = ["neon", "i8mm"] if platform.machine() == "aarch64" else ["avx2", "avx512"]
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def load_on(kernels, model, **settings):
    try:
        runner = load(model, kernels=kernels, **settings)
    except StartupError as error:
        if "does not report" not in str(error):  # only a processor that lacks the instructions is excused
            raise
        pytest.skip(str(error))
    assert runner.info.path == "fused"
    assert kernels in runner.info.kernels
    return runner


def mean_error(ours, theirs):
    return (torch.cat(ours) - torch.cat(theirs)).abs().mean().item()


@functools.cache
def real_tokens():
    return AutoTokenizer.from_pretrained(SMOL)(TEXT[:200_000], verbose=False).input_ids


@functools.cache
def smol_reference(dtype):
    prompts = [real_tokens()[:60], real_tokens()[3000:3020]]
    return prompts, reference_logprobs(SMOL, prompts, dtype)


def test_smollm2_in_float32():
    prompts, expected = smol_reference(torch.float32)
    runner = load(SMOL, dtype="float32")
    assert (runner.info.path, runner.info.dtype) == ("fused", "float32")
    assert largest_error(runner_logprobs(runner, prompts), expected) < 1e-3


@pytest.mark.parametrize("kernels", [*NATIVE, slow("reference")])
def test_smollm2_in_bfloat16(kernels):
    runner = load_on(kernels, SMOL)
    assert (runner.info.dtype, runner.info.batch_invariant) == ("bfloat16", kernels in NATIVE)
    (prompts, exact), (_, theirs) = smol_reference(torch.float32), smol_reference(torch.bfloat16)
    ours = runner_logprobs(runner, prompts)
    assert mean_error(ours, exact) <= 1.5 * mean_error(theirs, exact)
    assert largest_error(ours, exact) <= 1.5 * largest_error(theirs, exact)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3-yarn", "phi3-partial", "gemma2", "gemma3"])
@pytest.mark.parametrize("kernels", [*NATIVE, "reference"])
def test_family_in_bfloat16(tmp_path, kernels, family):
    model, prompts = save_family(tmp_path, family, dtype=torch.bfloat16), random_prompts([70, 33, 1, 41])
    runner = load_on(kernels, model)
    ours = runner_logprobs(runner, prompts)
    exact, theirs = (reference_logprobs(model, prompts, dtype) for dtype in (torch.float32, torch.bfloat16))
    assert mean_error(ours, exact) <= 1.5 * mean_error(theirs, exact)
    if kernels in NATIVE:
        for prompt, together in zip(prompts, ours, strict=True):
            assert torch.equal(runner_logprobs(runner, [prompt], chunk=7, decode=12)[0], together)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("kernels", NATIVE)
def test_int8_keeps_perplexity_in_half_the_memory(kernels):
    plain, int8 = (load_on(kernels, SMOL, quantize=quantize) for quantize in (None, "int8"))
    assert int8.info.weight_bytes < 0.55 * plain.info.weight_bytes
    before, after = (engine_perplexity(runner, real_tokens()[:20_000]) for runner in (plain, int8))
    print(f"perplexity: {before:.4f} in bfloat16, {after:.4f} in int8")
    assert abs(after / before - 1) < 0.01
