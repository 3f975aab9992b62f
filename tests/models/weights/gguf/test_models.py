"""GGUF files of each family, against transformers on the same weights."""

import contextlib
from pathlib import Path

import gguf
import httpx
import pytest
import torch

from kserve_llm.models.weights.gguf.config import read_config
from tests.kubernetes.programs import run
from tests.support.adapters import install, save_adapter
from tests.support.checkpoints.families import save_family
from tests.support.checkpoints.gguf_files import Source
from tests.support.runner import largest_error, load, random_prompts, reference_logprobs, runner_logprobs
from tests.support.server import serve
from tests.support.tiny import EOS, SECOND_EOS, tiny_tokenizer

PROMPTS = random_prompts([50, 21])
EXACT = {"dtype": "float32", "kernels": "reference"}  # so that activations are not rounded
MIXED = "Q4_0 Q8_0 Q5_0 F16 Q4_1 BF16 Q5_1 MXFP4"
_NO_WINDOW = {"use_sliding_window": False, "sliding_window": None}
FAMILIES = {  # each without what the format cannot say
    "llama": {},
    "llama3": {},
    "mistral": {"sliding_window": None},
    "qwen2": _NO_WINDOW,
    "qwen3-yarn": {},
    "smollm3": _NO_WINDOW | {"num_hidden_layers": 4, "no_rope_layer_interval": 4},
    "granite": {},
    "phi3-longrope": {},
    "phi3-partial": {},
    "gemma": {},
    "gemma2": {"query_pre_attn_scalar": 32},
    "gemma3": {"query_pre_attn_scalar": 32, "num_hidden_layers": 6, "layer_types": None},
}


@pytest.fixture
def source(tmp_path):
    return Source(save_family(tmp_path / "source", "llama"))


def assert_matches(file, model, **settings):
    """`model` has the dequantized weights. The tolerance is for every logprob of the vocabulary."""
    with contextlib.closing(load(file, **EXACT | settings)) as runner:
        assert largest_error(runner_logprobs(runner, PROMPTS), reference_logprobs(model, PROMPTS)) < 2e-4
        return runner.info


def assert_close_by_default(file, model):
    """The fast kernels round activations to 8 bits, and the cache has 16."""
    runner = load(file)
    ours = runner_logprobs(runner, PROMPTS)
    assert (torch.cat(ours) - torch.cat(reference_logprobs(model, PROMPTS))).abs().mean() < 0.05
    if runner.info.batch_invariant:
        assert torch.equal(runner_logprobs(runner, PROMPTS[:1], chunk=7, decode=12)[0], ours[0])
    return runner.info


@pytest.mark.parametrize("family", FAMILIES)
def test_family(tmp_path, family):
    source = Source(save_family(tmp_path / "source", family, **FAMILIES[family]))
    file = source.write(tmp_path / "model.gguf", MIXED)
    info = assert_matches(file, source.dequantized(file))
    assert info.architecture == source.config.architectures[0].replace("Mistral", "Llama")


@pytest.mark.parametrize(
    ("types", "dtype"),
    [("F32", "float32"), ("F16", "float16"), ("BF16", "bfloat16"), ("Q8_0", "bfloat16"), ("Q4_0 Q5_0", "bfloat16")],
)
def test_default_settings_hold_the_file_once(tmp_path, types, dtype):
    source = Source(save_family(tmp_path / "source", "llama3", vocab_size=1024))  # tied, and half of it that table
    file = source.write(tmp_path / "model.gguf", types)
    info = assert_close_by_default(file, source.dequantized(file))
    assert info.dtype == dtype
    assert info.weight_bytes < 1.4 * sum(tensor.n_bytes for tensor in gguf.GGUFReader(file).tensors)


def test_a_split_model_in_a_folder_is_left_unmapped(tmp_path, source):
    expected = source.dequantized(source.write(tmp_path / "whole.gguf", MIXED))
    source.write(tmp_path / "m-Q4_0.gguf", MIXED, split_max_tensors=9, small_first_shard=True)
    assert_matches(tmp_path, expected, gguf_file="q4_0")
    with contextlib.closing(load(tmp_path, gguf_file="q4_0")), contextlib.suppress(FileNotFoundError):
        assert "m-Q4_0" not in Path("/proc/self/maps").read_text()


def test_joined_projections_a_missing_bias_and_a_scale_for_a_matrix(tmp_path, source):
    tensors, attention = source.tensors, source.model.model.layers[0].self_attn
    for part in ("weight", "bias"):
        tensors[f"blk.1.attn_qkv.{part}"] = torch.cat([tensors.pop(f"blk.1.attn_{each}.{part}") for each in "qkv"])
    del tensors["blk.0.attn_output.bias"]
    attention.o_proj.bias = None
    tensors["blk.0.attn_v.weight"] = tensors["blk.0.attn_v.weight"] * 4
    tensors["blk.0.attn_v.scale"] = torch.tensor([0.25])
    for parameter in source.model.parameters():
        if parameter.ndim == 2:
            rounded = gguf.quantize(parameter.detach().numpy(), gguf.GGMLQuantizationType.Q4_1)
            parameter.data = torch.from_numpy(gguf.dequantize(rounded, gguf.GGMLQuantizationType.Q4_1))
    assert_matches(source.write(tmp_path / "model.gguf", "Q4_1"), source.model)


@pytest.mark.parametrize(("family", "depth", "scalar"), [("gemma2", 46, 16), ("gemma3", 62, 16), ("gemma3", 46, 32)])
def test_the_largest_gemmas_scale_queries_otherwise(tmp_path, family, depth, scalar):
    source = Source(save_family(tmp_path / "source", family))
    source.metadata[f"{family}.block_count"] = depth
    source.tensors |= {f"blk.{index}.attn_norm.weight": torch.ones(64) for index in range(depth)}
    assert read_config(source.write(tmp_path / "model.gguf")).query_pre_attn_scalar == scalar


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_adapters_of_the_original_checkpoint(tmp_path, source, ranks):
    """With two ranks, a share of the MLP's 96 inputs ends within a block."""
    from peft import PeftModel

    file = source.write(tmp_path / "model.gguf", MIXED)
    kinds = {"plain": {}, "dora": {"use_dora": True}, "ends": {"target_modules": ["embed_tokens", "lm_head", "k_proj"]}}
    with contextlib.closing(load(file, enable_adapter_routes=True, tensor_parallel_size=ranks, **EXACT)) as runner:
        for name, options in kinds.items():
            adapter = save_adapter(tmp_path / "source", tmp_path / name, **options)
            model = Source(tmp_path / "source").dequantized(file)
            expected = reference_logprobs(model, PROMPTS[:1])
            adapted = PeftModel.from_pretrained(model, adapter)
            if name == "ends":  # peft would put back the original's tables, which it saved
                tables = Source(tmp_path / "source").dequantized(file)
                adapted.get_input_embeddings().base_layer = tables.get_input_embeddings()
                adapted.get_output_embeddings().base_layer = tables.get_output_embeddings()
            expected += reference_logprobs(adapted, PROMPTS[1:])
            ours = runner_logprobs(runner, PROMPTS, adapters=[None, install(runner, adapter)])
            assert largest_error(ours, expected) < 5e-4, name


def test_a_server_needs_nothing_but_the_file(tmp_path, source):
    source.metadata |= {"general.sampling.temp": 0.7, "general.sampling.top_k": 1}
    source.metadata["tokenizer.ggml.add_space_prefix"] = False
    (folder := tmp_path / "alone").mkdir()
    model = source.dequantized(source.write(folder / "model.gguf", MIXED))
    messages = [{"role": "user", "content": "hello world"}]
    prompt = tiny_tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")[
        "input_ids"
    ]
    with serve(folder, "--dtype", "float32", "--kernels", "reference") as server:
        body = {"model": "tiny", "messages": messages, "max_tokens": 6, "logprobs": True}
        reply = httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=120).json()
    tokens = model.generate(prompt, max_new_tokens=6, do_sample=False)[0].tolist()
    expected = reference_logprobs(model, [tokens])[0][prompt.shape[1] - 1 : -1].amax(1)
    assert reply["usage"]["prompt_tokens"] == prompt.shape[1]
    logprobs = [token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]]
    assert logprobs == pytest.approx(expected.tolist(), abs=1e-3)


def test_end_tokens_and_defaults_for_sampling(tmp_path, source):
    source.metadata |= {"general.sampling.temp": 0.7, "general.sampling.top_k": 20, "tokenizer.ggml.eom_token_id": 7}
    info = load(source.write(tmp_path / "model.gguf")).info
    assert info.generation_config == {"temperature": 0.7, "top_k": 20}
    assert info.eos_token_ids == {EOS, SECOND_EOS, 7}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mix", "types"),
    [
        ("Q4_K_M", "Q4_K Q6_K"),
        ("Q5_K_M", "Q5_K Q6_K"),
        ("Q2_K", "Q2_K Q3_K"),
        ("IQ4_XS", "IQ4_XS"),
        ("IQ3_M", "IQ3_S Q4_K"),
    ],
)
def test_files_of_llama_quantize(tmp_path, mix, types):
    """Two ranks cut the rows of 256 and 768 within their blocks."""
    shape = {"hidden_size": 256, "intermediate_size": 768, "initializer_range": 0.06}
    source, file = Source(save_family(tmp_path / "source", "llama3", **shape)), tmp_path / f"{mix}.gguf"
    run("llama-quantize", source.write(tmp_path / "F16.gguf", "F16"), file, mix, 1)
    assert set(types.split()) <= {tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}
    assert_matches(file, model := source.dequantized(file), tensor_parallel_size=2 if mix == "Q4_K_M" else 1)
    assert_close_by_default(file, model)
