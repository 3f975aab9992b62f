"""The fused decoder against transformers, in float32."""

import pytest

from tests.support.families import FAMILIES, save_family
from tests.support.runner import largest_error, load, random_prompts, reference_logprobs, runner_logprobs

PROMPTS = random_prompts([70, 33, 1, 41])  # past the window, and on both sides of LongRoPE's switch


@pytest.mark.parametrize("family", FAMILIES)
def test_family_matches_transformers(tmp_path, family):
    model = save_family(tmp_path, family)
    runner = load(model, kernels="reference")
    assert (runner.info.path, runner.info.kernels, runner.info.dtype) == ("fused", "reference", "float32")
    assert largest_error(runner_logprobs(runner, PROMPTS), reference_logprobs(model, PROMPTS)) < 1e-4
