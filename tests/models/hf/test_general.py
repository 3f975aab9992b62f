"""The general path against transformers in float32: chunked, beside other sequences, on scattered blocks."""

import json
import logging
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig, DynamicCache

from kserve_llm.config import EngineConfig
from kserve_llm.errors import StartupError
from kserve_llm.kernels.weight import FLOAT
from kserve_llm.models.ranks import Rank
from kserve_llm.runtime.loader import Loader
from tests.support import runner as support
from tests.support.adapters import install, peft_model, save_adapter
from tests.support.checkpoints.quantized import write_compressed
from tests.support.engine import job, load_engine
from tests.support.runner import largest_error, random_prompts, reference_logprobs, runner_logprobs
from tests.support.tiny import save_tiny_model

PROMPTS = random_prompts([45, 21, 30])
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


def load(folder, **settings):
    return support.load(folder, **{"dtype": "float32"} | settings)


@pytest.fixture(autouse=True)
def no_family_is_fused(monkeypatch):
    """So that each model chooses between the two general paths."""
    monkeypatch.setattr("kserve_llm.models.fused.families.FAMILIES", {})


def logprobs(runner, **options):
    return runner_logprobs(runner, PROMPTS, chunk=13, **options)


def assert_matches(runner, model):
    assert largest_error(logprobs(runner), reference_logprobs(model, PROMPTS)) < 5e-4


def typical_error(ours, theirs):
    """Not the largest: in low precision, any implementation's router now and then picks another expert."""
    return (torch.cat(ours) - torch.cat(theirs)).abs().mean(-1).median()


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
    runner = load(folder)
    assert runner.info.path == (path or runner.info.path)  # None: it depends on the version of transformers
    assert ("one sequence at a time" in caplog.text) == (runner.info.path == "fallback")
    assert_matches(runner, folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_takes_the_same_path_and_is_as_close_as_transformers(family, tmp_path):
    path, settings = FAMILIES[family]
    folder = save_tiny_model(tmp_path, family, **settings)
    runner = load(folder, dtype="bfloat16")
    assert runner.info.path == path
    exact, theirs = (reference_logprobs(folder, PROMPTS, dtype) for dtype in (torch.float32, torch.bfloat16))
    assert typical_error(logprobs(runner), exact) <= 1.5 * typical_error(theirs, exact)


def test_real_gpt2():
    runner = load("openai-community/gpt2")
    assert runner.info.path == "packed"
    assert runner.info.weight_bytes < 1.02 * 4 * 124_439_808  # the tied embedding is held once
    assert_matches(runner, "openai-community/gpt2")
    assert load("openai-community/gpt2", dtype="bfloat16").info.path == "packed"


@pytest.mark.parametrize("family", ["gpt_neox", "lfm2"])
def test_the_engine_survives_preemption(family, tmp_path):
    folder = save_tiny_model(tmp_path, family, **FAMILIES[family][1])
    info = load(folder).info
    size = 5 * info.cache_bytes // info.num_blocks
    engine = load_engine(folder, dtype="float32", kv_cache_size=size, max_num_batched_tokens=16)
    replies = engine.generate([job(index, prompt, 24) for index, prompt in enumerate(PROMPTS)])
    assert engine.stats().preemptions > 0
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        tokens = [token.id for token in reply]
        (expected,) = reference_logprobs(folder, [prompt + tokens])
        assert expected[len(prompt) - 1 : -1].argmax(-1).tolist() == tokens


@pytest.mark.parametrize("path", ["packed", "fallback"])
def test_long_rope_follows_each_sequence(path, tmp_path):
    folder = save_tiny_model(tmp_path, "phi3", rope_parameters=LONG_ROPE, original_max_position_embeddings=32)
    runner = load(folder, model_path=path)
    assert (runner.info.path, runner.info.rope_switch) == (path, 32)
    assert_matches(runner, folder)


def test_dynamic_rope_stops_at_its_trained_length(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    folder = save_tiny_model(tmp_path, "gpt_neox", rope_parameters=rope, max_position_embeddings=45)
    assert_matches(load(folder), folder)
    with pytest.raises(StartupError, match="at most the model's 45 tokens"):
        load(folder, max_model_len=46)


def test_the_trial_catches_what_the_config_does_not_show(tmp_path):
    folder = save_tiny_model(tmp_path, "roberta", is_decoder=True, pad_token_id=1)  # counts positions from 2
    with pytest.raises(StartupError, match=r"packed cannot run RobertaForCausalLM: a packed trial run was off"):
        load(folder, model_path="packed")


def test_a_cache_that_cannot_take_several_tokens_is_worked_around(tmp_path, monkeypatch, caplog):
    folder = save_tiny_model(tmp_path, "bloom")
    update = DynamicCache.update

    def forgetful(cache, keys, values, layer, *args, **kwargs):
        continued = cache.get_seq_length(layer) > 0 and keys.shape[2] > 1
        return update(cache, keys, values * (not continued), layer, *args, **kwargs)

    monkeypatch.setattr(DynamicCache, "update", forgetful)
    with caplog.at_level(logging.INFO, "kserve_llm"):
        runner = load(folder)
    assert "one token at a time" in caplog.text
    assert_matches(runner, folder)


@pytest.mark.parametrize("family", ["gpt2", "opt", "lfm2"])
def test_an_adapter_changes_only_its_sequence(family, tmp_path):
    folder = save_tiny_model(tmp_path / "model", family, **FAMILIES[family][1])
    adapter = save_adapter(folder, tmp_path / "adapter")
    runner = load(folder, enable_adapter_routes=True)
    ours = logprobs(runner, adapters=[None, install(runner, adapter), None])
    plain, adapted = (reference_logprobs(model, PROMPTS) for model in (folder, peft_model(folder, adapter)))
    assert largest_error(ours, [plain[0], adapted[1], plain[2]]) < 5e-4 < largest_error(plain, adapted)


def test_a_weight_that_the_model_reads_directly_works_and_takes_no_adapter(tmp_path):
    folder = save_tiny_model(tmp_path, "bloom", pretraining_tp=2, slow_but_exact=True)
    runner = load(folder)
    assert "transformer.h.0.self_attention.query_key_value" in runner._network.targets
    assert "transformer.h.0.self_attention.dense" not in runner._network.targets
    assert_matches(runner, folder)


@pytest.mark.parametrize(
    ("quantize", "size", "error"), [("int8", 0.35, 0.02), ("fp8", 0.35, 0.04), ("int4", 0.25, 0.1)]
)
def test_quantize_shrinks_the_weights_and_stays_close(tmp_path, quantize, size, error):
    folder = save_tiny_model(tmp_path, "gpt2", hidden_size=128, initializer_range=0.05, max_position_embeddings=64)
    plain, small = load(folder), load(folder, quantize=quantize)
    assert (small.info.path, small.info.quantization) == ("packed", quantize)
    assert small.info.weight_bytes < size * plain.info.weight_bytes
    assert 0 < typical_error(logprobs(small), logprobs(plain)) < error


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "deepseek_v3"])
def test_int8_quantizes_the_experts(family, tmp_path):
    folder = save_tiny_model(tmp_path, family, initializer_range=0.05, **FAMILIES[family][1])
    plain, small = load(folder), load(folder, quantize="int8")
    assert small.info.path == "packed"
    assert not [name for name, tensor in small._network.model.named_parameters() if tensor.ndim == 3]
    assert 0 < typical_error(logprobs(small), logprobs(plain)) < 0.01


def test_the_fallback_can_be_forced_and_forgets_released_sequences(neox):
    runner = load(neox, model_path="fallback")
    assert runner.info.path == "fallback"
    assert_matches(runner, neox)
    assert not runner._network._executor._sequences


def test_a_forced_path_that_would_be_wrong_is_refused(tmp_path):
    with pytest.raises(StartupError, match="packed cannot run Lfm2ForCausalLM: it has conv layers"):
        load(save_tiny_model(tmp_path, "lfm2", **FAMILIES["lfm2"][1]), model_path="packed")


def test_models_that_are_not_causal_are_refused_by_name(tmp_path):
    with pytest.raises(StartupError, match="BertGenerationDecoder cannot be served: its logits depend on later tokens"):
        load(save_tiny_model(tmp_path / "encoder", "bert-generation"))
    AutoConfig.for_model("vit", architectures=["ViTModel"]).save_pretrained(tmp_path / "vit")
    with pytest.raises(StartupError, match="cannot run ViTModel as a causal language model"):
        load(tmp_path / "vit", random_weights=True)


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
    assert load(neox, random_weights=True).info.path == "packed"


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
    with pytest.raises(StartupError, match="--trust_remote_code"):
        load(neox, random_weights=True)
    runner = load(neox, trust_remote_code=True, random_weights=True)
    assert type(runner._network.model).__name__ == "OwnForCausalLM"


def test_a_quantized_checkpoint_runs_through_transformers(tmp_path):
    """FP8 needs no library: transformers widens it."""
    folder = save_tiny_model(tmp_path, num_key_value_heads=4)
    file = Path(folder, "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    projections = [name for name in weights if name.endswith("_proj.weight")]
    small = {name: (weights[name] * 64).to(torch.float8_e4m3fn) for name in projections}
    save_file(weights | {name: tensor.float() / 64 for name, tensor in small.items()}, file)
    expected = reference_logprobs(folder, PROMPTS)
    scales = {f"{name}_scale_inv": torch.full([side // 32 for side in small[name].shape], 1 / 64) for name in small}
    save_file(weights | small | scales, file)
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    runner = load(folder, model_path="packed")
    assert largest_error(logprobs(runner), expected) < 5e-4
    config = EngineConfig(model_id=folder, device="cpu", dtype="float32", model_path="packed")
    assert Loader(config, Rank(), print)._weight_bytes(FLOAT) == pytest.approx(runner.info.weight_bytes, rel=0.01)


@pytest.mark.parametrize(
    ("family", "preset"), [("gpt_neox", "W4A16_ASYM"), ("gpt_neox", "W8A8"), ("llama", "NVFP4A16")]
)
def test_compressed_tensors_that_the_fused_decoder_lacks_are_widened(tmp_path, family, preset):
    wide = Path(save_tiny_model(tmp_path / "wide", family))
    small = shutil.copytree(wide, tmp_path / "small")
    changes = {"group_size": 32} if preset == "W4A16_ASYM" else {}
    write_compressed({"Linear": (preset, changes)}, small, wide, ignore=["lm_head", "embed_out"])
    runner = load(small)
    assert (runner.info.path, runner.info.quantization) == ("packed", None)
    assert largest_error(logprobs(runner), reference_logprobs(wide, PROMPTS)) < 5e-4
    estimate = Loader(EngineConfig(model_id=str(small), device="cpu"), Rank(), print)._weight_bytes(FLOAT)
    assert estimate == pytest.approx(runner.info.weight_bytes, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("option", ["load_in_4bit", "load_in_8bit"])
def test_bitsandbytes_runs_on_its_own_library(tmp_path, option):
    plain = save_tiny_model(tmp_path / "plain", intermediate_size=128, initializer_range=0.05)
    settings = BitsAndBytesConfig(**{option: True}, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(plain, quantization_config=settings, device_map="cpu")
    model.save_pretrained(tmp_path)
    runner = load(tmp_path)
    assert runner.info.quantization == "bitsandbytes"
    assert runner.info.weight_bytes < 0.7 * load(plain).info.weight_bytes
    assert typical_error(logprobs(runner), reference_logprobs(model, PROMPTS)) < 0.01


@pytest.mark.parametrize(
    ("quantization", "settings", "message"),
    [
        ({"quant_method": "exl9"}, {}, "quantized with exl9, which transformers cannot run"),
        ({"group_size": 64, "bits": 4}, {}, "quantized with an unnamed method"),
        ({"quant_method": "gptq", "bits": 4}, {}, r"quantized with gptq \(int4\), cannot be served"),
        ({"quant_method": "gptq", "bits": 4}, {"quantize": "int8"}, "already quantized with gptq"),
    ],
)
def test_a_quantized_checkpoint_without_its_library_is_refused_by_name(quantization, settings, message, neox):
    edit_config(neox, quantization_config=quantization)
    with pytest.raises(StartupError, match=message):
        load(neox, **settings)
