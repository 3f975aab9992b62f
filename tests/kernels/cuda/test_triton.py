"""The Triton kernels without a GPU: interpreted, and compiled.

Triton chooses between the two when it is first imported, so each has a process of its own.
"""

import multiprocessing
import os
from dataclasses import replace
from unittest import mock

import pytest
import torch

from kserve_llm.errors import StartupError
from kserve_llm.kernels.select import select_kernels
from tests.gpu import checks, compiling, experts_checks, quantized_checks, recurrent_checks
from tests.support.checkpoints.grouped import KINDS
from tests.support.engine import job, load_engine
from tests.support.experts import FORMAT_NAMES, STYLES
from tests.support.interpreter import quicken_interpreter

pytest.importorskip("triton")
pytestmark = pytest.mark.triton

SHARED_MEMORY = {
    80: 99 * 1024,
    89: 99 * 1024,
    90: 227 * 1024,
}  # the A10 and the L4 get sm_80's tiles, and have less than an A100
KERNELS = {"_rms_norm", "_rope", "_gated_activation", "_write_cache", "_attend", "_merge", "_matmul"}
KERNELS |= {"_plan", "_shrink", "_expand"}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def worker(interpret):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", interpret)
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("PYTHONWARNINGS", "ignore::RuntimeWarning")  # numpy's, about NaN in padding rows
        pool = multiprocessing.get_context("spawn").Pool(1, quicken_interpreter)
    with pool:
        yield lambda function, *arguments: pool.apply_async(function, arguments).get(timeout=540)


@pytest.fixture(scope="module")
def interpreted():
    yield from worker("1")


@pytest.fixture(scope="module")
def compiled():
    yield from worker("0")


@pytest.mark.parametrize("seed", [*range(5), *map(slow, range(5, 30))])
@pytest.mark.parametrize("operation", checks.OPERATIONS)
def test_kernel_equals_its_reference(operation, seed, interpreted):
    interpreted(checks.equals_reference, "cpu", ["float32", "float16"][seed % 2], operation, seed)


@pytest.mark.parametrize(("dtype", "batch_invariant"), [("float16", False), slow("float32", True)])
def test_start_up_check_passes(dtype, batch_invariant, interpreted):
    interpreted(checks.passes_the_start_up_check, "cpu", dtype, batch_invariant)


@pytest.mark.parametrize(
    "check",
    [
        checks.a_broken_kernel_gives_way_to_its_reference,
        slow(checks.a_fast_path_that_fails_is_given_up),
        checks.each_sequence_is_split_by_its_own_length,
        checks.attention_is_checked_again_for_the_models_own_heads,
        slow(checks.pages_past_two_billion_values_are_reached),
        checks.a_graph_sees_adapters_that_come_later,
        quantized_checks.every_fp8_code_is_read_exactly,
        quantized_checks.a_matmul_that_fails_its_check_gives_way_for_its_kind_alone,
        slow(checks.hundreds_of_sequences_find_their_rows),
        slow(checks.two_ranks_generate_the_references_tokens),
    ],
)
def test_check(check, interpreted):
    interpreted(check, "cpu")


@pytest.mark.parametrize(
    ("check", "dtype"),
    [
        (checks.the_fp8_cache_equals_its_twin, "float16"),
        (checks.a_row_has_the_same_bits_in_any_batch, "float32"),
        slow(checks.chunked_and_latent_attention_equal_their_reference, "float16"),
        slow(checks.a_reply_has_the_same_bits_under_load, "float16"),
        slow(checks.half_precision_is_as_close_as_transformers, "float16"),
    ],
)
def test_precision(check, dtype, interpreted):
    interpreted(check, "cpu", dtype)


@pytest.mark.parametrize(
    ("family", "quantize"),
    [
        ("llama", None),
        *(slow("llama", quantize) for quantize in ("int8", "int4", "fp8")),
        *(slow(family, None) for family in checks.MODELS if family != "llama"),
    ],
)
def test_engine_generates_the_references_tokens(family, quantize, interpreted):
    interpreted(checks.the_engine_generates_the_references_tokens, "cpu", family, quantize)


@pytest.mark.parametrize(
    ("dtype", "batch_invariant"), [("bfloat16", False), slow("bfloat16", True), slow("float16", False)]
)
@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_and_fits(capability, dtype, batch_invariant, compiled):
    kernels = compiled(compiling.every_kernel, capability, dtype, batch_invariant)
    assert {name for name, _, _ in kernels} == KERNELS - ({"_merge"} if batch_invariant else set())
    assert all(shared <= SHARED_MEMORY[capability] for _, _, shared in kernels), kernels
    assert all(prefetches for name, prefetches, _ in kernels if name in ("_attend", "_matmul")), kernels


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape", [(5, 128, 128, False), (8, 512, 512, False), (128, 576, 512, True)], ids=["llama4", "gemma4", "deepseek"]
)
@pytest.mark.parametrize("capability", [80, 90])
def test_chunked_wide_and_latent_attention_fit(capability, shape, compiled):
    kernels = compiled(compiling.chunked_attention, capability, *shape)
    assert all(shared <= SHARED_MEMORY[capability] for _, _, shared in kernels), kernels


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape",
    [
        ("bfloat16", 8, 64, 64),  # GPT-OSS
        ("bfloat16", 1, 96, 96),  # Phi-3
        ("bfloat16", 2, 256, 256),  # Gemma
        ("bfloat16", 1, 192, 128),  # DeepSeek-V3
        ("bfloat16", 71, 64, 64),  # Falcon
        ("float32", 3, 64, 64),
    ],
)
@pytest.mark.parametrize("capability", [80, 90])
def test_attention_fits_for_real_heads(capability, shape, compiled):
    kernels = compiled(compiling.attention, capability, *shape)
    variants = 3 if shape[1] > 64 else 4  # so many heads fill the large tile, which is then the small one too
    assert len([name for name, _, _ in kernels if name in ("_attend", "_merge")]) == variants
    assert all(shared <= SHARED_MEMORY[capability] for _, _, shared in kernels), kernels


@pytest.mark.parametrize(("dtype", "width"), [("bfloat16", 128), slow("float16", 128), slow("bfloat16", 256)])
@pytest.mark.parametrize("capability", [89, 90])
def test_the_fp8_cache_compiles_and_fits(capability, dtype, width, compiled):
    kernels = compiled(compiling.fp8_cache, capability, dtype, width)
    assert {name for name, _, _ in kernels} == {"_write_cache", "_plan", "_attend", "_merge"}
    assert all(shared <= SHARED_MEMORY[capability] for _, _, shared in kernels), kernels
    assert all(prefetches for name, prefetches, _ in kernels if name == "_attend"), kernels


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 6))])
@pytest.mark.parametrize("kind", KINDS)
def test_quantized_weights_give_the_dequantized_product(kind, seed, interpreted):
    dtype = "float32" if seed == 4 else "float16"
    interpreted(quantized_checks.equals_the_dequantized_product, "cpu", dtype, kind, seed)


@pytest.mark.parametrize(
    ("kind", "batch_invariant"), [("int8-rows", False), slow("q5_k", False), slow("act-order", True)]
)
def test_quantized_weights_give_a_row_the_same_bits_in_any_batch(kind, batch_invariant, interpreted):
    interpreted(quantized_checks.a_row_has_the_same_bits_in_any_batch, "cpu", "float16", kind, batch_invariant)


@pytest.mark.parametrize(
    ("capability", "dtype", "kind"),
    [
        (80, "bfloat16", "act-order"),
        *(slow(capability, "bfloat16", kind) for capability in (80, 90) for kind in ("q4_k", "q6_k", "fp8-blocks")),
        *(slow(89, "float16", kind) for kind in ("q5_0", "q8_0", "zeros-48", "fp8-rows")),
        slow(89, "float32", "q8_0"),
    ],
)
def test_quantized_matmuls_compile_and_fit(capability, dtype, kind, compiled):
    quick = kind == "act-order"  # only the tile for decoding
    kernels, later = compiled(compiling.quantized, capability, dtype, kind, [1] if quick else [1, 64, 256])
    assert {name for name, *_ in kernels} >= {"_grouped_matmul", "_add_pieces", "_look_up"}
    assert ("_round_to_fp8" in [name for name, *_ in kernels]) == (capability > 80 and kind.startswith("fp8"))
    assert all(shared <= SHARED_MEMORY[capability] for _, shared, _ in kernels), kernels
    assert dtype == "float32" or all(straight for name, _, straight in kernels if name == "_grouped_matmul"), kernels
    assert later == []


@pytest.mark.parametrize("seed", [1, 3, *map(slow, (0, 2, 4, 5, 6, 7))])
@pytest.mark.parametrize("operation", ["convolve", "scan"])
def test_recurrent_kernel_equals_its_reference(operation, seed, interpreted):
    interpreted(recurrent_checks.equals_reference, "cpu", ["float32", "float16"][seed % 2], operation, seed)


@pytest.mark.slow
def test_recurrent_kernels_in_hard_cases(interpreted):
    interpreted(recurrent_checks.batch_invariance_holds, "cpu", "float16", {"heads": 1, "value_dim": 16})
    interpreted(recurrent_checks.chunks_survive_one_token_repeated, "cpu", "float16")
    interpreted(recurrent_checks.a_broken_scan_gives_way, "cpu")


def test_a_draft_may_overwrite_the_state_that_it_read(interpreted):
    interpreted(recurrent_checks.a_draft_may_overwrite_the_state_that_it_read, "cpu", "float32")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "dtype", "model"),
    [(90, "bfloat16", "qwen3-next"), (80, "float16", "qwen3-next"), (80, "bfloat16", "granite-4-h-tiny")],
)
def test_recurrent_kernels_compile_once_and_fit(capability, dtype, model, compiled):
    kernels = compiled(recurrent_checks.compiles, capability, dtype, model)
    assert [name for name, _ in kernels] == ["_convolve", "_convolve", "_scan_chunks", "_scan_tokens"]
    assert all(shared <= SHARED_MEMORY[capability] for _, shared in kernels), kernels


@pytest.mark.parametrize(
    ("style", "format"),
    [
        ("llama4", "float"),
        *(slow(style, "float") for style in STYLES if style != "llama4"),
        *(slow("gpt-oss", format) for format in FORMAT_NAMES[1:]),
    ],
)
def test_experts_equal_their_reference(style, format, interpreted):
    interpreted(experts_checks.equals_reference, "cpu", "float16", style, format)


@pytest.mark.slow
def test_experts_give_a_row_the_same_bits_in_any_batch(interpreted):
    interpreted(experts_checks.a_row_has_the_same_bits_in_any_batch, "cpu", "float16", "float")


@pytest.mark.slow
def test_experts_that_fail_their_check_give_way(interpreted):
    interpreted(experts_checks.a_layer_that_fails_its_check_gives_way, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "style", "format"),
    [(90, "deepseek", "float"), (80, "llama4", "int8"), (90, "gpt-oss", "q5_0"), (80, "gelu", "act-order")],
)
def test_experts_compile_and_fit(capability, style, format, compiled):
    kernels, later = compiled(compiling.experts, capability, style, format)
    assert {name for name, _, _ in kernels} == {"_route", "_sort", "_expert_matmul", "_activate", "_add_up"}
    assert all(shared <= SHARED_MEMORY[capability] for _, _, shared in kernels), kernels
    assert all(prefetches for name, prefetches, _ in kernels if name == "_expert_matmul" and format == "float"), kernels
    assert later == []


def test_no_batch_size_compiles_again(compiled):
    assert compiled(compiling.kernels_for_other_batches, 90) == []
    assert compiled(compiling.kernels_for_a_requests_logits, 90) == []


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="the interpreter does run on a CPU")
def test_kernels_that_cannot_run_are_an_error_only_when_asked_for(caplog):
    cpu = torch.device("cpu")
    with pytest.raises(StartupError, match="--kernels triton cannot run: the device is cpu"):
        select_kernels("triton", cpu, torch.float16)
    with mock.patch.multiple(torch.cuda, get_device_capability=lambda _: (7, 5), get_device_name=lambda _: "Tesla T4"):
        assert select_kernels("auto", torch.device("cuda"), torch.float16, batch_invariant=True).name == "reference"
    assert "SLOW reference kernels: Tesla T4 is older than compute capability 8.0" in caplog.text
    with pytest.raises(StartupError, match="--batch_invariant cannot hold"):
        select_kernels("reference", cpu, torch.float16, batch_invariant=True)


def test_only_a_sticky_cuda_error_ends_the_engine(tiny_model):
    engine = load_engine(tiny_model)
    engine.info = replace(engine.info, device="cuda:0")
    with (
        mock.patch.object(engine.runner, "forward", side_effect=RuntimeError("CUDA error")),
        mock.patch("torch.cuda.synchronize", side_effect=[None, RuntimeError("illegal memory access")]),
    ):
        engine.submit([job(0, [5, 6])])
        assert engine.step()[0].error
        engine.submit([job(1, [5, 6])])
        with pytest.raises(RuntimeError, match="illegal memory access"):
            engine.step()
