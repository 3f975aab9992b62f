"""Folders as people really have them: each loads, or is refused in one line."""

import codecs
import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from kserve_llm.config import EngineConfig
from kserve_llm.errors import StartupError
from kserve_llm.kernels import select
from kserve_llm.kernels.reference import Kernels
from kserve_llm.kernels.weight import FORMATS
from kserve_llm.models.hf.wrapped import wrapped_bytes
from kserve_llm.models.ranks import Rank
from kserve_llm.runtime import sizing
from kserve_llm.runtime.loader import Loader
from tests.support.runner import largest_error, load, random_prompts, reference_logprobs, runner_logprobs
from tests.support.shared import ROOT
from tests.support.tiny import EOS, SECOND_EOS, save_tiny_model

PROMPTS = random_prompts([20])
DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return Path(shutil.copytree(tiny_model, tmp_path / "model"))


@pytest.fixture(scope="module")
def expected(tiny_model):
    return reference_logprobs(tiny_model, PROMPTS)


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_weights(folder, change):
    file = folder / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in change(load_file(file)).items()}, file, {"format": "pt"})


def pickle_weights(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def shard(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="100KB")
    return sorted(folder.glob("*.safetensors"))


def save_as_on_windows(folder):
    for file in folder.glob("*.j*"):
        text = file.read_text().replace("\n", "\r\n")
        file.write_bytes(text.encode("utf-16") if file.name == "config.json" else codecs.BOM_UTF8 + text.encode())


def write(name, content):
    return lambda folder: (folder / name).write_bytes(content)


def replace_config(model_type, *architectures):
    return lambda folder: AutoConfig.for_model(model_type, architectures=architectures or None).save_pretrained(folder)


def test_info_describes_the_model(tiny_model):
    info = load(tiny_model, threads=1).info
    assert (info.architecture, info.device, info.path, info.threads) == ("LlamaForCausalLM", "cpu", "fused", 1)
    assert torch.get_num_threads() == 1
    assert info.eos_token_ids == {EOS, SECOND_EOS}
    assert info.generation_config == {"bos_token_id": 1, "eos_token_id": [EOS, SECOND_EOS]}
    assert (info.cache_bytes, info.num_blocks) == (32 * 2**20, 4096)
    assert (info.max_model_len, info.rope_switch, info.adapter_memory) == (2048, None, 0)


@pytest.mark.parametrize(
    ("change", "settings"),
    [
        (shard, {}),
        (save_as_on_windows, {}),
        (pickle_weights, {"allow_pickle": True}),
        (lambda folder: (folder / "generation_config.json").unlink(), {}),
        (lambda folder: edit_config(folder, auto_map={"AutoModelForCausalLM": "absent.Model"}), {}),
        (lambda folder: edit_config(folder, tie_word_embeddings=True), {}),
        (lambda folder: edit_weights(folder, lambda w: {k.removeprefix("model."): v for k, v in w.items()}), {}),
    ],
    ids=["sharded", "bom-crlf", "pickled", "no-generation-config", "unneeded-code", "wrongly-tied", "bare-names"],
)
def test_folder_loads_and_is_not_left_mapped(folder, expected, change, settings):
    change(folder)
    runner = load(folder, kernels="reference", **settings)
    assert runner.info.path == "fused"
    assert largest_error(runner_logprobs(runner, PROMPTS), expected) < 1e-4
    assert AutoTokenizer.from_pretrained(runner.info.folder).chat_template.startswith("{{")
    if sys.platform == "linux":
        assert str(folder) not in Path("/proc/self/maps").read_text()


REFUSALS = {
    "has no config.json": lambda folder: (folder / "config.json").unlink(),
    "is not a folder": shutil.rmtree,
    "config.json is not plain JSON": write("config.json", b"{,}"),
    "generation_config.json must hold a JSON object": write("generation_config.json", b"[]"),
    "eos_token_id must be an integer": write("generation_config.json", b'{"eos_token_id": "</s>"}'),
    "has no model_type": write("config.json", b"{}"),
    "does not know the model type 'novel'": lambda folder: edit_config(folder, model_type="novel"),
    "is not valid: .*hidden_size": lambda folder: edit_config(folder, hidden_size="wide"),
    "--trust_remote_code": lambda folder: edit_config(folder, model_type="novel", auto_map={"AutoConfig": "a.B"}),
    "has no weights": lambda folder: (folder / "model.safetensors").unlink(),
    "--allow_pickle": pickle_weights,
    r"model-00002-of-\d+.safetensors is missing": lambda folder: shard(folder)[1].unlink(),
    "are damaged": lambda f: write("model.safetensors", (f / "model.safetensors").read_bytes()[:-100])(f),
    "git lfs pull": write("model.safetensors", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n"),
    f"{DOWN} is missing": lambda folder: edit_weights(folder, lambda w: {k: v for k, v in w.items() if k != DOWN}),
    f"{DOWN} is quantized": lambda folder: edit_weights(folder, lambda w: w | {DOWN: w[DOWN].to(torch.int8)}),
    r"has the shape \[96, 64\], but config.json implies \[128, 64\]": lambda f: edit_config(f, intermediate_size=128),
    "is an encoder-decoder model, but not": replace_config("whisper", "WhisperForConditionalGeneration"),
    "is a model for text_embedding, so it cannot": replace_config("bert", "BertModel"),
    "vit .* a causal language model": replace_config("vit"),
    "LlamaForSequenceClassification is not a causal": replace_config("llama", "LlamaForSequenceClassification"),
    "LlamaForCausalLM is not a causal": lambda folder: edit_config(folder, is_causal=False),
    "quantized with gptq": lambda folder: edit_config(folder, quantization_config={"quant_method": "gptq", "bits": 3}),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_folder_is_refused_in_one_line(folder, message):
    REFUSALS[message](folder)
    with pytest.raises(StartupError, match=message) as refusal:
        load(folder, kernels="reference")
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "gpu"}, "--device must be auto, cpu, cuda or cuda:N, got 'gpu'"),
        ({"device": "cuda:99"}, "--device (is )?cuda:99"),
        ({"kv_cache_dtype": "fp8"}, "--kv_cache_dtype fp8 needs a GPU .* but the device is cpu"),
        ({"kv_cache_size": "1000Ti"}, "--kv_cache_size is .* but only"),
        ({"max_model_len": 4096}, "at most the model's 2048"),
    ],
)
def test_setting_is_refused(tiny_model, settings, message):
    with pytest.raises(StartupError, match=message):
        load(tiny_model, kernels="reference", **settings)


def test_too_little_memory_is_found_before_loading(tmp_path, monkeypatch):
    AutoConfig.for_model("llama", dtype="bfloat16").save_pretrained(tmp_path)
    monkeypatch.setattr(sizing, "free_memory", lambda: 4 * 2**30)
    with pytest.raises(StartupError, match=r"needs 12\.8 GiB, but 4\.0 GiB of memory is free on cpu: .*int8"):
        load(tmp_path, random_weights=True)


@pytest.mark.parametrize("path", ["fused", "packed"])
@pytest.mark.parametrize(
    "allocate",
    [
        lambda: torch.empty(2**60, dtype=torch.uint8),
        lambda: bytearray(2**60),
        mock.Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory")),
    ],
)
def test_running_out_of_memory_while_loading_is_one_line(tiny_model, path, allocate, monkeypatch):
    monkeypatch.setattr(Kernels, "linear", lambda *_: allocate())
    with pytest.raises(StartupError, match="cpu ran out of memory while loading"):
        load(tiny_model, kernels="reference", model_path=path)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"hidden_act": "relu"}, "the activation is relu"),
        ({"partial_rotary_factor": 0.5}, "part of a head"),
    ],
)
def test_what_the_decoder_lacks_takes_the_general_path(folder, change, reason):
    edit_config(folder, **change)
    with pytest.raises(StartupError, match=f"--model_path fused .*{reason}"):
        load(folder, model_path="fused")
    runner = load(folder, kernels="reference")
    assert runner.info.path == "packed"
    assert largest_error(runner_logprobs(runner, PROMPTS), reference_logprobs(folder, PROMPTS)) < 1e-4


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_auto_dtype_is_the_checkpoints_whatever_the_config_says(tmp_path, dtype):
    save_tiny_model(tmp_path, dtype=getattr(torch, dtype))
    edit_config(tmp_path, dtype="float16")
    assert load(tmp_path, kernels="reference").info.dtype == dtype


def test_tied_and_int8_weights_take_less_memory(tmp_path):
    save_tiny_model(tmp_path, tie_word_embeddings=True, dtype=torch.bfloat16)
    stored = sum(tensor.nbytes for tensor in load_file(tmp_path / "model.safetensors").values())
    assert stored <= load(tmp_path, kernels="reference").info.weight_bytes < 1.01 * stored
    assert load(tmp_path, kernels="reference", quantize="int8").info.weight_bytes < 0.55 * stored


@pytest.mark.parametrize("quantize", FORMATS)
@pytest.mark.parametrize(
    ("family", "settings", "ranks"),
    [
        ("llama", {}, 1),
        ("llama", {"tie_word_embeddings": True}, 1),
        ("llama", {"num_key_value_heads": 1}, 2),  # each rank holds the one KV head
        ("gpt_neox", {}, 1),  # an untied embedding, which stays as it is
        ("gpt2", {}, 1),  # a tied one, beside a table of positions
        ("mixtral", {"num_local_experts": 8}, 1),
        ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16}, 1),  # transposed experts
        ("mixtral", {"num_local_experts": 8}, 2),
        ("phimoe", {"num_local_experts": 8}, 1),  # experts on the general path
        ("mamba", {}, 1),
    ],
)
def test_the_memory_check_counts_what_the_weights_really_take(tmp_path, family, settings, ranks, quantize):
    save_tiny_model(tmp_path, family, **settings)
    config = EngineConfig(model_id=str(tmp_path), device="cpu", kernels="reference", quantize=quantize)
    loader = Loader(config, Rank(0, ranks), print)
    estimate = loader._weight_bytes(FORMATS[quantize])
    held = loader.read_network().weight_bytes
    if quantize and family == "phimoe":  # transformers holds them whole first, and that must fit
        assert estimate == loader._weight_bytes(FORMATS[None]) > 2.5 * held
        estimate = wrapped_bytes(AutoModelForCausalLM.from_pretrained(tmp_path), FORMATS[quantize])
    assert estimate == pytest.approx(held, rel=0.025)


@pytest.mark.parametrize(
    ("settings", "ranks", "reason"),
    [
        ({"model_path": "packed"}, 1, "the packed path"),
        ({"model_path": "fallback"}, 1, "the fallback path"),
        ({}, 4, "more than two ranks"),
        ({}, 1, "reference kernels"),
    ],
)
def test_batch_invariance_that_cannot_hold_is_a_warning(tiny_model, settings, ranks, reason, monkeypatch, caplog):
    monkeypatch.setattr(select, "_CPU_INFO", Path(tiny_model, "absent"))
    loader = Loader(
        EngineConfig(model_id=tiny_model, device="cpu", batch_invariant=True, **settings), Rank(0, ranks), print
    )
    assert not loader._is_batch_invariant(loader.read_network())
    assert "--batch_invariant DOES NOT HOLD" in caplog.messages[-1]
    assert reason in caplog.messages[-1]


def test_random_weights_need_only_the_config(tiny_model, tmp_path):
    shutil.copy(f"{tiny_model}/config.json", tmp_path)
    first, second = (runner_logprobs(load(tmp_path, random_weights=True), PROMPTS)[0] for _ in range(2))
    assert first.isfinite().all()
    assert first.std() > 0.01
    assert torch.equal(first, second)


def test_the_fused_path_imports_no_modeling_code(tiny_model):
    script = f"""
import sys
import kserve_llm.storage.model
assert "torch" not in sys.modules
from tests.support.runner import load
load({tiny_model!r})
assert not {{"transformers.modeling_utils", "torch._dynamo", "peft"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
