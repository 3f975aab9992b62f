"""The general path against transformers in float32: chunked, beside other sequences, on scattered blocks."""

import json
import logging
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from kserve_llm.config import EngineConfig
from kserve_llm.errors import StartupError
from kserve_llm.kernels.base import Layout, LowRankWeights, Segments
from kserve_llm.kernels.reference import Kernels
from kserve_llm.kernels.select import select_kernels
from kserve_llm.runtime.base import Batch
from kserve_llm.runtime.general import load_general
from kserve_llm.runtime.network import Inputs
from kserve_llm.types import BLOCK_SIZE
from tests.support.tiny import save_tiny_model

CPU = torch.device("cpu")
MAX_LEN = 64
MHA = {"num_key_value_heads": 4}
MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
MLA = MHA | MOE | {"kv_lora_rank": 16, "q_lora_rank": 24, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16}
MLA |= {"v_head_dim": 16, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 32}
LONG_ROPE |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}

# name: (the path that it must take, its settings). Prompts are longer than every window.
FAMILIES = {
    "gpt2": ("packed", {"scale_attn_by_inverse_layer_idx": True}),
    "gpt_neox": ("packed", {}),
    "opt": ("packed", {"ffn_dim": 96, "word_embed_proj_dim": 32, "init_std": 0.15, "pad_token_id": 0}),
    "mixtral": ("packed", {"num_local_experts": 4, "sliding_window": 12}),
    "qwen2_moe": (
        "packed",
        MOE
        | {"num_experts": 4, "shared_expert_intermediate_size": 32}
        | {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 2},
    ),
    "gpt_oss": ("packed", {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, "sliding_window": 12}),
    "deepseek_v3": ("packed", MLA),
    "bloom": ("fallback", {}),
    "lfm2": ("fallback", {"layer_types": ["conv", "full_attention"]}),
}
MORE_FAMILIES = {
    "llama": ("packed", {"tie_word_embeddings": True}),
    "gemma2": ("packed", {"head_dim": 16, "sliding_window": 12, "attn_logit_softcapping": 2.0}),
    "gemma3_text": ("packed", {"head_dim": 16, "sliding_window": 12, "final_logit_softcapping": 3.0}),
    "granite": ("packed", {"logits_scaling": 4.0, "embedding_multiplier": 3.0, "attention_multiplier": 0.1}),
    "cohere": ("packed", {}),
    "cohere2": ("packed", {"sliding_window": 12}),
    "stablelm": ("packed", {}),
    "phi": ("packed", {}),
    "phimoe": ("packed", {"num_local_experts": 4, "sliding_window": 12}),
    "olmo": ("packed", {"tie_word_embeddings": True}),
    "olmo2": ("packed", {}),
    "starcoder2": ("packed", {"sliding_window": 12}),
    "gpt_bigcode": ("packed", {}),
    "qwen3_moe": ("packed", MOE | {"num_experts": 4}),
    "falcon": (None, {}),
    "gptj": (None, {"rotary_dim": 8}),
    "codegen": (None, {"rotary_dim": 8}),
    "gpt_neo": (None, {"attention_types": [[["global", "local"], 1]], "window_size": 12}),
    "xglm": (None, {"ffn_dim": 96, "init_std": 0.15, "pad_token_id": 0}),
    "biogpt": (None, {}),
    "diffllama": (None, {}),
    "doge": (None, {}),
    "bert": (None, {"is_decoder": True}),
    "roberta": ("fallback", {"is_decoder": True, "pad_token_id": 1}),
    "mpt": ("fallback", {}),
    "llama4_text": (
        "fallback",
        {"head_dim": 16, "attention_chunk_size": 12, "num_local_experts": 2, "intermediate_size_mlp": 96}
        | {"no_rope_layers": [1, 0], "floor_scale": 8},
    ),
    "mamba": ("fallback", {}),
    "mamba2": ("fallback", {"num_heads": 8, "head_dim": 16, "n_groups": 1, "state_size": 8, "chunk_size": 8}),
    "falcon_mamba": ("fallback", {}),
    "bamba": ("fallback", MAMBA2 | {"attn_layer_indices": [1]}),
    "jamba": ("fallback", {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2}),
    "qwen3_next": (
        "fallback",
        MOE
        | {"layer_types": ["linear_attention", "full_attention"], "num_experts": 4, "head_dim": 16}
        | {"shared_expert_intermediate_size": 32, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
    ),
    "rwkv": ("fallback", {}),
    "openai-gpt": ("fallback", {}),
}


def load(folder, *, dtype=torch.float32, kernels=None, **settings):
    config = EngineConfig(model_id=str(folder), **settings)
    hf_config = AutoConfig.from_pretrained(folder, trust_remote_code=config.trust_remote_code)
    network = load_general(Path(folder), hf_config, config, kernels or Kernels(CPU, dtype))
    network.allocate(16, 128, MAX_LEN)
    return network


def prompts(vocab_size, lengths=(45, 21, 30)):
    return [np.random.default_rng(length).integers(8, vocab_size, length) for length in lengths]


def logprobs(network, sequences, slots=None, chunks=(7, 1, 13, 1, 1, 4)):
    """Every position's logprobs, with all unfinished sequences in each step."""

    def ints(values):
        return torch.tensor(np.array(values), dtype=torch.int32)

    tables = np.random.default_rng(0).permutation(16).reshape(4, 4)
    long = np.array([len(tokens) > (network.rope_switch or MAX_LEN) for tokens in sequences])
    done, results, step = [0] * len(sequences), [[] for _ in sequences], 0
    while live := [index for index, tokens in enumerate(sequences) if done[index] < len(tokens)]:
        ends = [min(done[i] + chunks[(step + i) % len(chunks)], len(sequences[i])) for i in live]
        rows = [(i, at) for i, end in zip(live, ends, strict=True) for at in range(done[i], end)]
        counts = [end - done[i] for i, end in zip(live, ends, strict=True)]
        tokens, positions = ints([sequences[i][at] for i, at in rows]), ints([at for _, at in rows])
        cache_slots = ints([tables[i, at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for i, at in rows])
        segments = Segments(ints(np.cumsum([0, *counts])), ints([slots[i] if slots else -1 for i in live]), max(counts))
        layout = Layout(segments, cache_slots, ints(ends), ints(tables[live]))
        arrays = (tokens, positions, cache_slots, segments.starts, layout.context_lens, layout.block_tables)
        batch = Batch(*(array.numpy() for array in arrays), long[live], live, [None] * len(live), np.arange(len(rows)))
        inputs = Inputs(tokens, positions, positions + ints([MAX_LEN * long[i] for i, _ in rows]), layout)
        hidden, logits = torch.empty(len(rows), network.hidden_size), torch.empty(len(rows), network.vocab_size)
        with torch.inference_mode():
            network.embed(tokens, hidden)
            network.head(network.run(hidden, inputs, batch).contiguous(), logits)
            network.finish_logits(logits)
        for index, end, part in zip(live, ends, logits.split(counts), strict=True):
            results[index].append(part.log_softmax(-1))
            done[index] = end
        step += 1
    return torch.cat([part for parts in results for part in parts])


def reference(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager").eval()


@torch.no_grad()
def expected(model, sequences):
    return torch.cat([model(torch.tensor(tokens)[None]).logits[0].float().log_softmax(-1) for tokens in sequences])


def assert_matches(network, folder):
    sequences = prompts(network.vocab_size)
    torch.testing.assert_close(logprobs(network, sequences), expected(reference(folder), sequences), atol=5e-4, rtol=0)


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def neox(tmp_path):
    return save_tiny_model(tmp_path, "gpt_neox")


@pytest.mark.parametrize("family", [*FAMILIES, *(pytest.param(name, marks=pytest.mark.slow) for name in MORE_FAMILIES)])
def test_family_matches_transformers(family, tmp_path, caplog):
    path, settings = (FAMILIES | MORE_FAMILIES)[family]
    folder = save_tiny_model(tmp_path, family, **settings)
    with caplog.at_level(logging.WARNING, "kserve_llm"):
        network = load(folder)
    assert network.path == (path or network.path)  # None: it depends on the version of transformers
    assert ("one sequence at a time" in caplog.text) == (network.path == "fallback")
    assert network.cache_bytes_per_token > 0
    assert_matches(network, folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_low_precision_on_the_fast_kernels_takes_the_same_path(family, tmp_path):
    path, settings = FAMILIES[family]
    folder = save_tiny_model(tmp_path, family, **settings)
    network = load(folder, kernels=select_kernels(EngineConfig(), CPU, torch.bfloat16))
    assert network.path == path
    sequences = prompts(network.vocab_size)
    exact = expected(reference(folder), sequences)
    own_error = (expected(reference(folder, torch.bfloat16), sequences) - exact).abs().mean(-1).median()
    assert (logprobs(network, sequences) - exact).abs().mean(-1).median() <= 1.5 * own_error


def test_real_gpt2():
    folder = Path(snapshot_download("openai-community/gpt2", allow_patterns=["config.json", "model.safetensors"]))
    network = load(folder)
    assert network.path == "packed"
    assert network.weight_bytes < 1.01 * 4 * 124_439_808  # the tied embedding is held once
    assert_matches(network, folder)
    assert load(folder, dtype=torch.bfloat16).path == "packed"


@pytest.mark.parametrize("path", ["packed", "fallback"])
def test_long_rope_follows_each_sequence(path, tmp_path):
    folder = save_tiny_model(tmp_path, "phi3", rope_parameters=LONG_ROPE, original_max_position_embeddings=32)
    network = load(folder, model_path=path)
    assert (network.path, network.rope_switch) == (path, 32)
    assert_matches(network, folder)


def test_dynamic_rope_is_refused_past_its_trained_length(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    folder = save_tiny_model(tmp_path, rope_parameters=rope, max_position_embeddings=MAX_LEN)
    network = load(folder)
    assert_matches(network, folder)
    with pytest.raises(StartupError, match=r"at most 64.*dynamic RoPE"):
        network.allocate(16, 128, MAX_LEN + 1)


def test_the_trial_catches_what_the_config_does_not_show(tmp_path):
    folder = save_tiny_model(tmp_path, "roberta", is_decoder=True, pad_token_id=1)  # counts positions from 2
    with pytest.raises(StartupError, match=r"packed cannot run RobertaForCausalLM: a packed trial run was off"):
        load(folder, model_path="packed")


def test_a_cache_that_cannot_take_several_tokens_is_worked_around(tmp_path, monkeypatch, caplog):
    from transformers import BloomForCausalLM, DynamicCache

    folder = save_tiny_model(tmp_path, "bloom")
    update = DynamicCache.update

    def forgetful(cache, keys, values, layer, *args, **kwargs):
        continued = cache.get_seq_length(layer) > 0 and keys.shape[2] > 1
        return update(cache, keys, values * (not continued), layer, *args, **kwargs)

    monkeypatch.setattr(DynamicCache, "update", forgetful)
    with caplog.at_level(logging.INFO, "kserve_llm"):
        network = load(folder)
    assert isinstance(network.model, BloomForCausalLM)
    assert "one token at a time" in caplog.text
    assert_matches(network, folder)


@pytest.mark.parametrize(("family", "layer"), [("gpt2", "h.0.attn.c_attn"), ("bloom", "h.0.mlp.dense_h_to_4h")])
def test_an_adapter_changes_only_its_sequence(family, layer, tmp_path):
    folder = save_tiny_model(tmp_path, family)
    network, model = load(folder), reference(folder)
    site = network.sites[f"transformer.{layer}"]
    a, b = torch.randn(4, site.in_features) * 0.2, torch.randn(site.out_features, 4) * 0.2
    low_rank = site.projection.low_rank = network.kernels.low_rank(site.in_features, site.out_features, 2, 4)
    low_rank.put(1, low_rank.pack([LowRankWeights(0, a, b, 1.0)]))
    first, second = prompts(network.vocab_size, (20, 25))
    plain = expected(model, [first])
    model.transformer.get_submodule(layer).weight.data += (b @ a).T if family == "gpt2" else b @ a
    wanted = torch.cat((plain, expected(model, [second])))
    torch.testing.assert_close(logprobs(network, [first, second], slots=[-1, 1]), wanted, atol=5e-4, rtol=0)


def test_a_weight_that_the_model_reads_directly_works_and_takes_no_adapter(tmp_path):
    folder = save_tiny_model(tmp_path, "bloom", pretraining_tp=2, slow_but_exact=True)
    network = load(folder)
    assert "transformer.h.0.self_attention.query_key_value" in network.sites
    assert "transformer.h.0.self_attention.dense" not in network.sites
    assert_matches(network, folder)


def test_int8_shrinks_the_weights_and_stays_close(tmp_path):
    folder = save_tiny_model(tmp_path, tie_word_embeddings=True)
    plain, small = load(folder), load(folder, quantize="int8")
    assert small.path == "packed"
    assert small.weight_bytes < 0.3 * plain.weight_bytes
    sequences = prompts(plain.vocab_size)
    assert 0 < (logprobs(small, sequences) - logprobs(plain, sequences)).abs().mean() < 0.06


def test_the_fallback_can_be_forced_and_forgets_released_sequences(neox):
    network = load(neox, model_path="fallback")
    assert network.path == "fallback"
    assert_matches(network, neox)
    for index in range(3):
        network.release(index)
    assert not network._way._sequences


def test_a_forced_path_that_would_be_wrong_is_refused(tmp_path):
    with pytest.raises(StartupError, match="packed cannot run Lfm2ForCausalLM: it has conv layers"):
        load(save_tiny_model(tmp_path, "lfm2", **FAMILIES["lfm2"][1]), model_path="packed")


def test_models_that_are_not_causal_are_refused_by_name(tmp_path):
    with pytest.raises(StartupError, match="BertLMHeadModel cannot be served: its logits depend on later tokens"):
        load(save_tiny_model(tmp_path / "bert", "bert"))
    AutoConfig.for_model("t5", architectures=["T5ForConditionalGeneration"]).save_pretrained(tmp_path / "t5")
    with pytest.raises(StartupError, match="T5ForConditionalGeneration is not a causal language model"):
        load(tmp_path / "t5")


def test_missing_and_damaged_weights_are_never_made_up(neox):
    file = Path(neox, "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    name = "gpt_neox.layers.1.mlp.dense_4h_to_h.weight"
    save_file(weights | {name: weights[name][:3].clone()}, file)
    with pytest.raises(StartupError, match=rf"{name} has the shape \[3, 96\]"):
        load(neox)
    del weights[name]
    save_file(weights, file)
    with pytest.raises(StartupError, match=f"lacks 1 of the model's weights, such as {name}"):
        load(neox)
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(StartupError, match="GPTNeoXForCausalLM cannot be served"):
        load(neox)
    file.unlink()
    with pytest.raises(StartupError, match="has no weights"):
        load(neox)
    assert load(neox, random_weights=True).path == "packed"


def test_pickles_need_the_flag(neox):
    file = Path(neox, "model.safetensors")
    torch.save(load_file(file), Path(neox, "pytorch_model.bin"))
    file.unlink()
    with pytest.raises(StartupError, match="--allow_pickle"):
        load(neox)
    assert_matches(load(neox, allow_pickle=True), neox)


def test_remote_code_needs_the_flag(neox, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    Path(neox, "own.py").write_text(
        "from transformers import GPTNeoXConfig, GPTNeoXForCausalLM\n"
        "class OwnConfig(GPTNeoXConfig):\n    model_type = 'own'\n"
        "class OwnForCausalLM(GPTNeoXForCausalLM):\n    config_class = OwnConfig\n"
    )
    Path(neox, "model.safetensors").unlink()
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    edit_config(neox, model_type="own", auto_map=auto_map, architectures=["OwnForCausalLM"])
    hf_config = AutoConfig.from_pretrained(neox, trust_remote_code=True)
    with pytest.raises(StartupError, match=r"OwnForCausalLM .* --trust_remote_code"):
        load_general(Path(neox), hf_config, EngineConfig(), Kernels(CPU, torch.float32))
    assert type(load(neox, trust_remote_code=True, random_weights=True).model).__name__ == "OwnForCausalLM"


@pytest.mark.parametrize(
    ("quantization", "settings", "message"),
    [
        ({"quant_method": "exl9"}, {}, "quantized with exl9, which transformers cannot run"),
        ({"group_size": 64, "bits": 4}, {}, "quantized with an unnamed method"),
        ({"quant_method": "gptq", "bits": 4}, {}, "quantized with gptq, cannot be served"),
        ({"quant_method": "gptq", "bits": 4}, {"quantize": "int8"}, "already quantized with gptq"),
    ],
)
def test_a_quantized_checkpoint_without_its_library_is_refused_by_name(quantization, settings, message, neox):
    edit_config(neox, quantization_config=quantization)
    with pytest.raises(StartupError, match=message):
        load(neox, **settings)
