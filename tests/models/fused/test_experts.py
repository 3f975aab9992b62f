"""Mixtures of experts on the fused decoder: each way to store them, two ranks, adapters and the pretend GPU."""

import contextlib
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kserve_llm.config import EngineConfig
from kserve_llm.errors import InvalidRequest, StartupError
from kserve_llm.models.ranks import Rank
from kserve_llm.models.weights import checkpoint
from kserve_llm.runtime.loader import Loader
from tests.engine.test_pretend import STEADY_STEP, assert_as_on_the_cpu, run_watched
from tests.support.adapters import install, peft_model, save_adapter
from tests.support.checkpoints.families import save_family
from tests.support.checkpoints.quantized import edit_weights, save_mxfp4, save_quantized
from tests.support.engine import job, load_engine
from tests.support.family_checks import assert_as_transformers
from tests.support.pretend import pretend_gpu
from tests.support.runner import largest_error, load, random_prompts, reference_logprobs, runner_logprobs

PROMPTS = random_prompts([40, 1, 19])
EXACT = {"kernels": "reference", "dtype": "float32"}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_matches(folder, model, **settings):
    with contextlib.closing(load(folder, **EXACT | settings)) as runner:
        assert runner.info.path == "fused"
        assert largest_error(runner_logprobs(runner, PROMPTS), reference_logprobs(model, PROMPTS)) < 2e-4
        return runner.info


def assert_close_by_default(folder, model, error, **settings):
    """By the median row, since rounding now and then makes a router pick another expert."""
    runner = load(folder, **settings)
    ours, theirs = runner_logprobs(runner, PROMPTS), reference_logprobs(model, PROMPTS)
    assert 0 < (torch.cat(ours) - torch.cat(theirs)).abs().mean(-1).median() < error
    if runner.info.batch_invariant:
        assert torch.equal(runner_logprobs(runner, PROMPTS[:1], chunk=7, decode=12)[0], ours[0])


def assert_sized(folder, info):
    loader = Loader(EngineConfig(model_id=str(folder), device="cpu", **EXACT), Rank(), print)
    assert loader._weight_bytes(loader._format) == pytest.approx(info.weight_bytes, rel=0.04)


@pytest.mark.parametrize("kind", ["gptq-ordered", *map(slow, ("awq", "fp8-blocks", "fp8-tensors", "gptq-v2-mixed"))])
def test_quantized_checkpoints(tmp_path, kind):
    small, wide = save_quantized(tmp_path, kind, "qwen3-moe", moe_intermediate_size=192)
    assert_sized(small, assert_matches(small, wide))
    assert_close_by_default(small, wide, 0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "kind"),
    [("deepseek-v3", "fp8-blocks"), ("deepseek-v3", "awq"), ("glm4-moe", "fp8-tensors"), ("mixtral", "gptq-ordered")],
)
def test_other_families_in_the_formats_that_they_are_published_in(tmp_path, family, kind):
    sizes = {"moe_intermediate_size": 192, "kv_lora_rank": 64, "q_lora_rank": 64}
    small, wide = save_quantized(tmp_path, kind, family, **sizes)
    assert assert_matches(small, wide).weight_bytes < 0.5 * load(wide, **EXACT).info.weight_bytes
    assert_close_by_default(small, wide, 0.03)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama4", "deepseek-v3", "gpt-oss", "gemma4", "gemma4-moe"])
@pytest.mark.parametrize(
    ("settings", "error"),
    [({"dtype": "bfloat16"}, 0.01), ({"quantize": "int8"}, 0.02), ({"quantize": "int4"}, 0.15)],
    ids=str,
)
def test_other_families_in_fewer_bits(tmp_path, family, settings, error):
    folder = save_family(tmp_path, family, initializer_range=0.05)
    deeper = 2.5 if family == "gemma4" else 1  # it has five layers, and the others two
    assert_close_by_default(folder, folder, error * deeper, **settings)


def test_mxfp4_is_read_exactly_and_stays_packed(tmp_path):
    small, wide = save_mxfp4(tmp_path)
    info = assert_matches(small, wide)
    assert info.quantization == "mxfp4"
    assert info.weight_bytes < 0.5 * load(wide, **EXACT).info.weight_bytes
    assert_sized(small, info)
    assert_close_by_default(small, wide, 0.05)


@pytest.mark.parametrize(("quantize", "error"), [("int8", 0.01), slow("fp8", 0.03), slow("int4", 0.08)])
def test_the_flag_quantizes_experts(tmp_path, quantize, error):
    folder = save_family(tmp_path, "glm4-moe", initializer_range=0.05)
    assert_close_by_default(folder, folder, error, quantize=quantize)


@pytest.mark.parametrize("family", ["mixtral", slow("qwen3-moe")])
def test_experts_that_are_stored_as_stacks(tmp_path, family):
    model = AutoModelForCausalLM.from_pretrained(save_family(tmp_path, family))
    edit_weights(tmp_path, lambda _: {name: tensor.clone() for name, tensor in model.state_dict().items()})
    assert any(tensor.ndim == 3 for tensor in model.state_dict().values())
    assert_matches(tmp_path, model)


def test_a_files_header_is_parsed_once(tmp_path):
    """That of a quantized mixture lists tens of thousands of tensors."""
    folder = save_family(tmp_path, "mixtral")
    with mock.patch.object(checkpoint, "safe_open", wraps=checkpoint.safe_open) as opened:
        load(folder)
    assert opened.call_count == 1


def test_a_missing_expert_is_named(tmp_path):
    name = "model.layers.1.block_sparse_moe.experts.3.w3.weight"
    edit_weights(save_family(tmp_path, "mixtral"), lambda weights: weights | {name: None})
    with pytest.raises(StartupError, match=f"{name} is missing"):
        load(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["glm4-moe", "mxfp4", "gptq-ordered"])
def test_two_ranks(tmp_path, kind):
    """Half of an expert's width ends inside a group of the quantized ones."""
    if kind == "gptq-ordered":
        folders = save_quantized(tmp_path, kind, "qwen3-moe", moe_intermediate_size=192)
    else:
        folders = save_mxfp4(tmp_path) if kind == "mxfp4" else [save_family(tmp_path, kind)] * 2
    assert_matches(*folders, tensor_parallel_size=2, kernels="auto" if kind == "glm4-moe" else "reference")


def test_ranks_must_divide_an_experts_width(tmp_path):
    config = EngineConfig(model_id=save_family(tmp_path, "qwen3-moe", moe_intermediate_size=33), device="cpu")
    with pytest.raises(StartupError, match="does not divide the model's moe_intermediate_size, 33"):
        Loader(config, Rank(0, 2), print)


@pytest.mark.parametrize("family", ["glm4-moe", *map(slow, ("mixtral", "qwen3-moe", "gpt-oss", "deepseek-v3"))])
def test_adapters_reach_every_layer_that_they_reach_on_the_general_path(tmp_path, family, monkeypatch):
    # Or peft takes any `gate_proj` to mean the routed experts too, which no path adapts.
    monkeypatch.setattr("peft.utils.transformers_weight_conversion._convert_peft_config_moe", lambda *_, **__: None)
    folder = save_family(tmp_path / "model", family)
    runner = load(folder, enable_adapter_routes=True, model_path="fused")
    general = load(folder, model_path="packed")._network.targets
    targets = sorted(name for name in general if not name.endswith(".kv_b_proj"))
    assert sorted(runner._network.targets) == targets
    adapter = save_adapter(folder, tmp_path / "adapter", target_modules="|".join(targets), use_dora=True, spread=0.04)
    ours = runner_logprobs(runner, PROMPTS, adapters=[install(runner, adapter)] * len(PROMPTS))
    assert largest_error(ours, reference_logprobs(peft_model(folder, adapter), PROMPTS)) < 5e-4


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama4", "gemma4", "gemma4-moe"])
def test_adapters_on_families_that_the_packed_path_does_not_run(tmp_path, family, monkeypatch):
    monkeypatch.setattr("peft.utils.transformers_weight_conversion._convert_peft_config_moe", lambda *_, **__: None)
    folder = save_family(tmp_path / "model", family)
    runner = load(folder, enable_adapter_routes=True, model_path="fused")
    adapter = save_adapter(folder, tmp_path / "adapter", target_modules="|".join(runner._network.targets), spread=0.04)
    ours = runner_logprobs(runner, PROMPTS, adapters=[install(runner, adapter)] * len(PROMPTS))
    assert largest_error(ours, reference_logprobs(peft_model(folder, adapter), PROMPTS)) < 5e-4


@pytest.mark.parametrize(("family", "layer"), [("deepseek-v3", "kv_b_proj"), slow("gemma4-moe", "router.proj")])
def test_a_server_of_adapters_takes_the_path_that_can_change_every_linear_layer(tmp_path, family, layer):
    folder = save_family(tmp_path / "model", family)
    adapter = save_adapter(folder, tmp_path / "adapter", target_modules=[layer], spread=0.04)
    with pytest.raises(InvalidRequest, match="try --model_path"):
        install(load(folder, enable_adapter_routes=True, model_path="fused"), adapter)
    runner = load(folder, enable_adapter_routes=True)
    ours = runner_logprobs(runner, PROMPTS, adapters=[install(runner, adapter)] * len(PROMPTS))
    assert largest_error(ours, reference_logprobs(peft_model(folder, adapter), PROMPTS)) < 5e-4


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_published_mixture_has_transformers_logprobs():
    name, question = "ibm-granite/granite-3.1-1b-a400m-instruct", "What is the capital of France?"
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
    jobs = [job(0, prompt["input_ids"], 12, temperature=0, top_logprobs=3)]
    engine = load_engine(name, dtype="float32")
    assert engine.info.path == "fused"
    replies = engine.generate(jobs)
    del engine
    assert "Paris" in tokenizer.decode([token.id for token in replies[0]])
    assert_as_transformers(name, jobs, replies, 1e-3)


@pytest.mark.pretend
@pytest.mark.slow
def test_the_engine_replays_graphs_on_the_pretend_gpu(tmp_path):
    pytest.importorskip("triton")
    folder = save_family(tmp_path, "glm4-moe", first_k_dense_replace=0, num_hidden_layers=1)
    settings = {"dtype": "float32", "max_num_seqs": 3, "max_num_batched_tokens": 8, "speculation": False}
    cpu, jobs = load_engine(folder, **settings), [job(at, prompt[:9], 5) for at, prompt in enumerate(PROMPTS)]
    with pretend_gpu() as gpu:
        engine = load_engine(folder, device="cuda", **settings)
        outputs, steps = run_watched(gpu, engine, jobs)
        assert engine.runner._stepper.kernels.replaced == []
    assert STEADY_STEP in [step.kinds() for step in steps]
    assert_as_on_the_cpu(outputs, cpu, jobs)
