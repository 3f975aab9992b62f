"""On a GPU: the kernels of recurrent layers against their references."""

import functools

import pytest

from kserve_llm.kernels import recurrent_check
from kserve_llm.kernels.check import compare
from tests.gpu import recurrent_checks
from tests.gpu.checks import GPU, unchecked
from tests.gpu.recurrent_checks import REAL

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
