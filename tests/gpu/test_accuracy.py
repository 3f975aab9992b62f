"""On a GPU: the start-up check, and logprobs at the 8B model's real widths."""

import pytest

from tests.gpu import checks, real_widths

pytestmark = pytest.mark.gpu


def test_start_up_check_passes():
    checks.passes_the_start_up_check(checks.GPU, "bfloat16", batch_invariant=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("8b")


@pytest.mark.parametrize("settings", [{}, {"batch_invariant": True}, {"kv_cache_dtype": "fp8"}], ids=str)
def test_logprobs_match_transformers(folder, settings):
    if "kv_cache_dtype" in settings:
        checks.skip_without_fp8()
    real_widths.logprobs_match_transformers(
        checks.GPU, "bfloat16", folder, "Llama-3.1-8B", [9000, 700, 40, 5], settings
    )
