"""Kernels from the hub are remote code. Nothing here reaches the hub: its downloads are replaced by a recorder."""

from unittest import mock

import pytest
from transformers import PreTrainedModel
from transformers.integrations import hub_kernels as theirs

from kserve_llm.errors import StartupError
from kserve_llm.models.hf import hub_kernels
from tests.models.hf.test_general import edit_config
from tests.support.checkpoints.quantized import save_mxfp4
from tests.support.pretend import pretend_gpu
from tests.support.runner import load, random_prompts, runner_logprobs
from tests.support.tiny import save_tiny_model

pytestmark = [pytest.mark.pretend, pytest.mark.usefixtures("only_loopback")]
ON_A_GPU = {"device": "cuda", "kernels": "reference", "max_num_batched_tokens": 16, "max_num_seqs": 2}


@pytest.fixture
def downloads(monkeypatch):
    recorder = mock.Mock(side_effect=FileNotFoundError("no hub in this test"))
    monkeypatch.setattr(hub_kernels, "_download", recorder)
    monkeypatch.setattr(theirs, "get_kernel_hub", recorder, raising=False)
    monkeypatch.setattr(hub_kernels, "_users_switch", "1")
    monkeypatch.setenv("USE_HUB_KERNELS", "1")
    return recorder


@pytest.mark.parametrize("trusted", [False, True])
def test_layers_are_swapped_for_the_hubs_only_with_the_flag(tiny_model, trusted, downloads):
    with mock.patch.object(PreTrainedModel, "set_use_kernels") as swap:
        load(tiny_model, model_path="packed", trust_remote_code=trusted)
    assert swap.call_args.args[0] == trusted


@pytest.mark.parametrize("trusted", [False, True])
def test_a_model_that_fetches_its_own_kernel_does_so_only_with_the_flag(tmp_path, trusted, downloads):
    folder = save_tiny_model(tmp_path, "rwkv")
    found = mock.patch.multiple(
        "transformers.models.rwkv.modeling_rwkv", is_ninja_available=lambda: True, is_torch_cuda_available=lambda: True
    )
    with found:
        load(folder, trust_remote_code=trusted, random_weights=True)
    assert downloads.called == trusted


def test_a_quantizer_that_needs_the_hub_is_refused_with_the_flags_name(tmp_path, downloads):
    folder = save_tiny_model(tmp_path)
    edit_config(folder, quantization_config={"quant_method": "eetq", "weights": "int8"})
    with pretend_gpu(), pytest.raises(StartupError, match=r"quantized with eetq.*only with --trust_remote_code"):
        load(folder, **ON_A_GPU)
    assert not downloads.called


def test_mxfp4_is_widened_in_place_of_its_kernel(tmp_path, downloads, caplog):
    folder, _ = save_mxfp4(tmp_path)
    with pretend_gpu():
        (logprobs,) = runner_logprobs(load(folder, model_path="packed", **ON_A_GPU), random_prompts([9]))
    assert logprobs.isfinite().all()
    assert not downloads.called
    assert "THE WEIGHTS ARE WIDENED to --dtype: transformers cannot multiply mxfp4" in caplog.text
