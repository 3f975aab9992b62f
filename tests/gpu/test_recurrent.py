"""On a GPU: the kernels of recurrent layers against their references, and hybrid models against transformers."""

import functools

import pytest

from kserve_llm.kernels import recurrent_check
from kserve_llm.kernels.check import compare
from tests.gpu import recurrent_checks
from tests.gpu.checks import GPU, unchecked
from tests.gpu.recurrent_checks import REAL
from tests.support.checkpoints.families import save_family

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("seed", "dtype"), [(0, "bfloat16"), (1, "float16"), (2, "float32"), (3, "bfloat16")])
@pytest.mark.parametrize("operation", ["convolve", "scan"])
def test_kernel_equals_its_reference(operation, seed, dtype):
    recurrent_checks.equals_reference(GPU, dtype, operation, seed)


@pytest.mark.parametrize("model", REAL)
def test_scan_at_full_size(model):
    counts = [*[1] * 260, 2048, 9, 100]
    compare(functools.partial(recurrent_check.scan, counts=counts, **REAL[model]), unchecked(GPU, "bfloat16"))


@pytest.mark.parametrize("counts", [[1] * 256, [1, 2048, 9, 3]])
def test_convolution_at_full_size(counts):
    trial = functools.partial(recurrent_check.convolve, counts=counts, channels=6144, bias=False)
    compare(trial, unchecked(GPU, "bfloat16"))


@pytest.mark.parametrize("model", ["qwen3.5-0.8b", "granite-4-h-tiny"])
def test_batch_invariance(model):
    recurrent_checks.batch_invariance_holds(GPU, "bfloat16", REAL[model])


def test_chunks_survive_one_token_repeated():
    recurrent_checks.chunks_survive_one_token_repeated(GPU, "bfloat16")


def test_a_draft_may_overwrite_the_state_that_it_read():
    recurrent_checks.a_draft_may_overwrite_the_state_that_it_read(GPU, "bfloat16")


def assert_in_graphs(runner):
    assert (runner.info.kernels, runner.kernels.replaced) == ("triton", [])
    assert runner.graph_states is not None
    assert "scanning in chunks" in runner.kernels.fast_paths


@pytest.mark.parametrize("family", ["qwen3.5", "lfm2", "granite4"])
def test_the_engine_replies_as_transformers(tmp_path, family):
    engine = recurrent_checks.assert_replies_as_transformers(save_family(tmp_path, family), GPU)
    assert_in_graphs(engine.runner)
    assert engine.stats().accepted_draft_tokens > 0


@pytest.mark.parametrize(("family", "invariant"), [("qwen3.5", False), ("qwen3.5", True), ("granite4", False)])
def test_the_engine_in_bfloat16(family, invariant):
    runner = recurrent_checks.half_precision_is_as_close_as_transformers(GPU, family, batch_invariant=invariant)
    assert_in_graphs(runner)
    assert runner.info.batch_invariant == invariant
