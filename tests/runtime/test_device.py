"""Starting on a GPU: one that cannot be used, one that lacks a type, and kernels that fail on it."""

import logging
from unittest import mock

import pytest
import torch
from transformers import AutoConfig

from kserve_llm.config import EngineConfig
from kserve_llm.errors import StartupError
from kserve_llm.kernels import check
from kserve_llm.kernels.base import FP8
from kserve_llm.kernels.select import select_kernels
from kserve_llm.kernels.weight import Weight
from kserve_llm.models.ranks import Rank
from kserve_llm.runtime import device
from tests.support.pretend import pretend_gpu
from tests.support.runner import largest_error, load, random_prompts, runner_logprobs

pytestmark = pytest.mark.pretend

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040)."
SMALL = {"max_num_seqs": 1, "max_num_batched_tokens": 8, "max_model_len": 32, "kv_cache_size": "64Ki"}


@pytest.fixture
def unusable_gpu(tmp_path, monkeypatch):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(device, "_DEVICE_FILES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "set_device", mock.Mock(side_effect=RuntimeError(OLD_DRIVER)))


@pytest.mark.parametrize(
    ("build", "cause"), [("13.0", "too old .* CUDA 13.0, which needs NVIDIA's driver 580"), (None, "has no CUDA")]
)
def test_an_unusable_gpu_is_a_loud_warning_or_an_error(unusable_gpu, build, cause, monkeypatch, caplog):
    monkeypatch.setattr(torch.version, "cuda", build)
    assert device.choose_device(EngineConfig(), Rank()) == CPU
    with pytest.raises(StartupError, match=f"--device is cuda, but cuda:0 cannot be used: .*{cause}") as refusal:
        device.choose_device(EngineConfig(device="cuda"), Rank())
    (warning,) = caplog.records
    assert warning.levelno == logging.WARNING
    assert warning.message.startswith("A GPU IS PRESENT BUT UNUSABLE")
    assert warning.message.endswith(str(refusal.value).partition("used: ")[2])


def test_a_gpu_that_is_absent_or_hidden_is_no_warning(unusable_gpu, tmp_path, monkeypatch, caplog):
    assert device.choose_device(EngineConfig(device="cpu"), Rank()) == CPU
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert device.choose_device(EngineConfig(), Rank()) == CPU
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    (tmp_path / "nvidia0").rename(tmp_path / "nvidiactl")
    assert device.choose_device(EngineConfig(), Rank()) == CPU
    assert not caplog.records


def test_a_gpu_that_torch_has_no_kernels_for_is_unusable(caplog):
    with pretend_gpu():
        assert device.choose_device(EngineConfig(), Rank()) == CUDA
        with mock.patch("torch.ones", side_effect=RuntimeError("CUDA error: no kernel image is available")):
            assert device.choose_device(EngineConfig(), Rank()) == CPU
    assert "UNUSABLE, so the model runs on the CPU: CUDA error: no kernel image" in caplog.text


@pytest.mark.parametrize(
    ("family", "stored", "capability", "chosen"),
    [
        ("llama", "bfloat16", (7, 5), "float16"),
        ("llama", "float16", (8, 0), "float16"),
        ("llama", "float32", (8, 0), "bfloat16"),
        *((family, "bfloat16", (7, 5), "float32") for family in ("gemma", "gemma2", "gemma3", "gemma3n", "glm4")),
        ("gemma3_text", "float16", (8, 0), "bfloat16"),
    ],
)
def test_what_overflows_in_float16_never_gets_it(family, stored, capability, chosen, caplog):
    config = AutoConfig.for_model(family)
    with pretend_gpu(capability=capability):
        assert device.choose_dtype(EngineConfig(), config, getattr(torch, stored), CUDA, True) == getattr(torch, chosen)
    assert (f"{family} overflows in float16" in caplog.text) == (chosen == "float32")


def test_float16_is_refused_for_gemma_unless_the_activations_are_wider():
    gemma, asked = AutoConfig.for_model("gemma2"), EngineConfig(dtype="float16")
    assert device.choose_dtype(asked, gemma, None, CPU, fused=True) == torch.float16
    for place, fused in ((CUDA, True), (CPU, False)):
        with pytest.raises(StartupError, match="gemma2 overflows in float16"):
            device.choose_dtype(asked, gemma, None, place, fused)


@pytest.mark.parametrize("path", ["fused", "packed"])
def test_an_fp8_cache_holds_more_tokens_and_stays_close(tiny_model, path):
    prompts, settings = random_prompts([20]), SMALL | {"dtype": "float32", "model_path": path}
    plain = load(tiny_model, **settings)
    expected = runner_logprobs(plain, prompts, chunk=8, decode=1)
    with pretend_gpu(capability=(8, 9)), mock.patch.object(check, "compare"):  # which other tests run
        small = load(tiny_model, device="cuda", kv_cache_dtype="fp8", **settings)
        found = runner_logprobs(small, prompts, chunk=8, decode=1)
    assert (small.info.path, small.info.kernels, small.info.num_blocks) == (path, "triton", 4 * plain.info.num_blocks)
    assert 1e-3 < largest_error(found, expected) < 0.6 * expected[0].std()


@pytest.mark.parametrize(
    ("capability", "path", "message"),
    [((8, 0), "auto", "8.9 or later, .* but Pretend GPU has 8.0"), ((9, 0), "fallback", "needs a paged cache")],
)
def test_an_fp8_cache_is_refused_by_name(tiny_model, capability, path, message):
    settings = SMALL | {"kernels": "reference", "dtype": "float32", "model_path": path}
    with pretend_gpu(capability=capability), pytest.raises(StartupError, match=f"--kv_cache_dtype fp8 .*{message}"):
        load(tiny_model, device="cuda", kv_cache_dtype="fp8", **settings)


@pytest.fixture
def unchecked_kernels():
    with pretend_gpu() as gpu, mock.patch.dict(check.TRIALS, {"rope": check.rope}, clear=True):
        yield gpu, select_kernels("triton", CUDA, torch.float16)


def test_an_fp8_cache_that_fails_its_check_gives_way_to_the_models_type(unchecked_kernels, caplog):
    _, kernels = unchecked_kernels
    with mock.patch.object(kernels, "write_cache", side_effect=RuntimeError("fp8e4nv is not supported")):
        kernels.use_fp8_cache()
    assert kernels.new_cache(1, 1, 16, 16).keys.dtype == torch.float16 != FP8
    assert "the KV cache is not FP8, so it holds fewer tokens. RuntimeError: fp8e4nv" in caplog.text


def test_logits_come_from_cublas_unless_that_fails_its_check(unchecked_kernels, caplog):
    (gpu, kernels), mm = unchecked_kernels, torch.mm
    head = kernels.linear(Weight(torch.randn(40, 32)))

    def launches():
        x = torch.ones(2, 32, dtype=torch.float16, device=CUDA)
        with gpu.watch() as work:
            head.apply(x, torch.float32)
        return [name for _, name in work]

    kernels._check("linear", lambda each: check.linear(each, rows=[3]))
    assert launches() == ["mm"]
    with mock.patch("torch.mm", lambda x, weight, *, out: mm(x, weight, out=out)):  # a torch without out_dtype
        kernels._check("linear", lambda each: check.linear(each, rows=[3]))
    assert (launches(), kernels.replaced) == (["_matmul"], [])
    assert "linear is slower, without cuBLAS's float32 logits" in caplog.text


def test_a_kernel_cache_that_cannot_be_written_is_a_warning(tmp_path, caplog):
    import triton

    (tmp_path / "file").touch()
    with triton.knobs.cache.scope(), pretend_gpu(), mock.patch.object(check, "compare"):
        triton.knobs.cache.dir = str(tmp_path / "file" / "kernels")
        with mock.patch("tempfile.tempdir", str(tmp_path)):
            assert select_kernels("auto", CUDA, torch.float16).name == "triton"
        assert triton.knobs.cache.dir.startswith(f"{tmp_path}/triton-")
    assert "COMPILED KERNELS ARE NOT KEPT" in caplog.text
