"""Hybrid models in files from llama.cpp's own converter and quantizer, against transformers."""

import contextlib
import json
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from kserve_llm.errors import StartupError
from tests.kubernetes.programs import run
from tests.models.fused.test_hybrids import MIXERS
from tests.models.weights.gguf.test_converted import PROMPTS, assert_matches
from tests.support.adapters import install, peft_model, save_adapter
from tests.support.checkpoints.converter import convert
from tests.support.checkpoints.families import save_family
from tests.support.runner import largest_error, load, reference_logprobs, runner_logprobs

pytestmark = pytest.mark.slow

FAMILIES = {  # each without what the format cannot say
    "qwen3.5": {"attention_bias": False},
    "qwen3.5-moe": {},
    "qwen3-next": {"mlp_only_layers": []},
    "lfm2": {"conv_bias": False},
    "lfm2-moe": {"routed_scaling_factor": 1.0},
    "granite4": {"num_experts_per_tok": 0},  # or llama-quantize aborts
    "granite4-moe": {"position_embedding_type": "nope", "mamba_proj_bias": False},
}


def converted(folder, family, type="f32", **settings):
    """The source's folder, and its file."""
    source = save_family(folder / "source", family, **FAMILIES[family] | settings)
    if family.startswith("granite4"):  # the converter knows only the layers' types that IBM's own configs have
        config = json.loads(Path(source, "config.json").read_text())
        config["layer_types"] = ["attention" if each == "full_attention" else "mamba" for each in config["layer_types"]]
        Path(source, "config.json").write_text(json.dumps(config))
    return source, convert(source, folder / "model.gguf", type, *["--no-mtp"] * family.startswith("qwen"))


@pytest.mark.parametrize("family", FAMILIES)
def test_family(tmp_path, family):
    source, file = converted(tmp_path, family)
    assert_matches(file, source)


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3-next"])
def test_an_adapter_on_two_ranks_finds_the_heads_in_their_own_order(tmp_path, family):
    source, file = converted(tmp_path, family)
    adapter = save_adapter(source, tmp_path / "adapter", target_modules=MIXERS, use_dora=True, spread=0.04)
    with contextlib.closing(load(file, enable_adapter_routes=True, tensor_parallel_size=2)) as runner:
        ours = runner_logprobs(runner, PROMPTS, adapters=[install(runner, adapter)] * len(PROMPTS))
    assert largest_error(ours, reference_logprobs(peft_model(source, adapter), PROMPTS)) < 5e-4


@pytest.mark.parametrize(("family", "ranks"), [("qwen3.5", 1), ("qwen3.5", 2), ("qwen3-next", 1), ("granite4", 1)])
def test_a_mix_of_quantized_types(tmp_path, family, ranks):
    """A block of 256 inputs spans several heads, and the halves of a matrix have different types."""
    heads = {"linear_num_value_heads": 8} if family.startswith("qwen") else {}
    _, file = converted(tmp_path, family, "f16", hidden_size=256, initializer_range=0.03, **heads)
    small, wide = tmp_path / "small.gguf", tmp_path / "wide.gguf"
    run("llama-quantize", "--tensor-type", "attn_gate=q8_0", "--tensor-type", "ffn_up=q8_0", file, small, "Q6_K", 1)
    # The same values as floats, which `test_family` holds to transformers. The source differs by Q6_K's rounding.
    run("llama-quantize", "--allow-requantize", small, wide, "F32", 1)
    exact = {"dtype": "float32", "kernels": "reference"}
    expected = runner_logprobs(load(wide, **exact), PROMPTS)
    with contextlib.closing(load(small, tensor_parallel_size=ranks, **exact)) as runner:
        assert largest_error(runner_logprobs(runner, PROMPTS), expected) < 2e-4
    with contextlib.closing(load(small, tensor_parallel_size=ranks)) as runner:
        assert runner.info.quantization == "GGUF Q6_K"
        errors = torch.cat(runner_logprobs(runner, PROMPTS)) - torch.cat(expected)
    assert errors.abs().mean(-1).median() < 0.04


@pytest.mark.parametrize(
    ("family", "joined", "older"),
    [
        (
            "qwen3.5",
            {"attn_qkv_gate", "ssm_beta_alpha"},
            {"attn_qkv": 288, "attn_gate": 192, "ssm_beta": 6, "ssm_alpha": 6},
        ),
        ("qwen3-next", {"attn_qkv", "attn_gate"}, None),
    ],
)
def test_the_layouts_of_older_converters(tmp_path, family, joined, older):
    source, file = converted(tmp_path, family)
    reader, weights = gguf.GGUFReader(file), load_file(f"{source}/model.safetensors")
    tensors = {each.name: each.data for each in reader.tensors}
    for layer in (0, 2):
        stacked = np.concatenate([tensors.pop(f"blk.{layer}.{name}.weight") for name in sorted(joined)])
        if older is None:
            tensors[f"blk.{layer}.ssm_in.weight"] = weights[f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"]
        for name, height in (older or {}).items():
            tensors[f"blk.{layer}.{name}.weight"], stacked = stacked[:height], stacked[height:]
    writer = gguf.GGUFWriter(tmp_path / "older.gguf", reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.")):
            writer.add_key_value(name, field.contents(), *field.types)
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    assert_matches(tmp_path / "older.gguf", source)


def test_a_state_that_would_grow_without_bound_is_refused(tmp_path):
    _, file = converted(tmp_path, "qwen3.5")
    rates = next(each for each in gguf.GGUFReader(file, "r+").tensors if each.name == "blk.0.ssm_a")
    rates.data[0] = 1
    with pytest.raises(StartupError, match=r"damaged: blk\.0\.ssm_a must not hold positive"):
        load(file)
