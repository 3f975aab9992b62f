"""On a GPU: the matmuls for quantized weights, alone and in the engine."""

import pytest
import torch

from tests.gpu import quantized_checks as checks
from tests.gpu.checks import GPU, skip_without_fp8, the_engine_generates_the_references_tokens
from tests.support.checkpoints.grouped import KINDS

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("seed", "dtype"), [(1, "bfloat16"), (2, "float16")])
@pytest.mark.parametrize("kind", KINDS)
def test_they_give_the_dequantized_product(kind, seed, dtype):
    checks.equals_the_dequantized_product(GPU, dtype, kind, seed)


@pytest.mark.parametrize("kind", ["q4_k", "act-order"])
def test_a_layer_of_real_size_passes_its_check_and_replays(kind):
    checks.passes_its_check_and_replays(GPU, "bfloat16", kind, 4096, 14_336)


@pytest.mark.parametrize("batch_invariant", [True, False])
@pytest.mark.parametrize("kind", ["q4_k", "fp8-blocks"])
def test_a_row_has_the_same_bits_in_any_batch(kind, batch_invariant):
    checks.a_row_has_the_same_bits_in_any_batch(GPU, "bfloat16", kind, batch_invariant)


@pytest.mark.parametrize(
    "check", [checks.every_fp8_code_is_read_exactly, checks.a_matmul_that_fails_its_check_gives_way_for_its_kind_alone]
)
def test_check(check):
    check(GPU)


@pytest.mark.parametrize("kind", ["fp8-rows", "fp8-blocks"])
def test_torchs_fp8_matmul(kind):
    skip_without_fp8()
    if kind == "fp8-blocks" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("torch takes scales in blocks only on compute capability 9")
    checks.passes_its_check_and_replays(GPU, "bfloat16", kind, 4096, 14_336, "Fp8Linear")
    checks.torchs_fp8_matmul_rounds_each_token_by_itself(GPU, "bfloat16", kind, 32, 300)


@pytest.mark.parametrize("quantize", ["int4", "fp8"])
def test_engine_generates_the_references_tokens(quantize):
    the_engine_generates_the_references_tokens(GPU, "llama", quantize)
