"""Adapters in the runner, against peft in float32. Every test's adapters share their batches, with the base model."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists

from kserve_llm.runtime.lora.changes import is_target
from tests.support.adapters import adapter_spec, install, peft_model, save_adapter
from tests.support.checkpoints.families import disturb, save_family
from tests.support.engine import job, load_engine
from tests.support.runner import largest_error, load, random_prompts, reference_logprobs, runner_logprobs
from tests.support.tiny import save_tiny_model

TOLERANCE = 2e-4  # of a logprob, anywhere in the vocabulary
ENDS = ["embed_tokens", "lm_head"]
KINDS = {
    "plain": {},
    "narrow": {"r": 1, "target_modules": ["v_proj"], "lora_alpha": 3},
    "wide": {"r": 37, "target_modules": ["q_proj", "v_proj", "up_proj"], "lora_alpha": 20.5},
    "rslora": {"r": 16, "use_rslora": True},
    "patterns": {
        "rank_pattern": {"layers.0.mlp.up_proj": 9, "up_proj": 2, r"^model\.layers\.1\..*k_proj": 7},
        "alpha_pattern": {"o_proj": 20, "1.mlp.down_proj": 1},
        "use_rslora": True,
    },
    "layers": {"target_modules": ["k_proj", "down_proj"], "layers_to_transform": [1], "layers_pattern": "layers"},
    "regex": {"target_modules": r".*\.mlp\..*_proj", "exclude_modules": ["layers.0.mlp.gate_proj"]},
    "dora": {"use_dora": True},
    "ends": {"target_modules": [*ENDS, "o_proj"], "rank_pattern": {"lm_head": 3}},
    "dora-ends": {"target_modules": ENDS, "use_dora": True},
    "saved-head": {"modules_to_save": ["lm_head"]},
    "saved-embedding": {"modules_to_save": ["embed_tokens"], "target_modules": ["lm_head"]},
    "saved-ends": {"modules_to_save": ENDS},
}
TIED = {
    "tied-lora": {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True},
    "tied-saved": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
}
ANY_SHAPE = {"plain": {}, "dora": {"use_dora": True}, "saved-head": {"modules_to_save": ["lm_head"]}}


def save_all(model, root, kinds):
    return [save_adapter(model, root / name, seed=seed, **kinds[name]) for seed, name in enumerate(kinds)]


def serving(model, **settings):
    return contextlib.closing(load(model, enable_adapter_routes=True, **settings))


def errors_of(runner, model, folders):
    """For each adapter, and for the base: the distance from peft, and the distance of peft from the base model."""
    prompts = random_prompts([20 + 3 * index for index in range(len(folders) + 1)])
    ours = runner_logprobs(runner, prompts, chunk=9, adapters=[*(install(runner, each) for each in folders), None])
    plain = reference_logprobs(model, prompts)
    errors = {"base": (largest_error(ours[-1:], plain[-1:]), None)}
    for folder, prompt, own, base in zip(folders, prompts, ours, plain, strict=False):
        theirs = reference_logprobs(peft_model(model, folder), [prompt])
        errors[folder.name] = largest_error([own], theirs), largest_error([base], theirs)
    return errors


def assert_match(runner, model, folders):
    for name, (error, effect) in errors_of(runner, model, folders).items():
        assert error < TOLERANCE, name
        assert name == "base" or effect > 0.1, f"{name} changes too little to tell"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """It has biases, which DoRA must not scale."""
    return save_family(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="module")
def adapters(llama, tmp_path_factory):
    return save_all(llama, tmp_path_factory.mktemp("adapters"), KINDS)


@pytest.mark.parametrize(
    ("path", "kernels"), [("fused", "auto"), ("fused", "reference"), ("packed", "auto"), ("fallback", "auto")]
)
def test_every_kind_matches_peft_in_one_batch(llama, adapters, path, kernels):
    with serving(llama, model_path=path, kernels=kernels) as runner:
        assert runner.info.path == path
        assert_match(runner, llama, adapters)


@pytest.mark.parametrize("path", ["fused", "packed"])
def test_a_tied_and_scaled_embedding_with_capped_logits(tmp_path, path):
    model = save_family(tmp_path / "model", "gemma2")
    kinds = TIED | {name: KINDS[name] for name in ("ends", "dora-ends", "saved-head", "saved-embedding", "saved-ends")}
    with serving(model, model_path=path) as runner:
        assert_match(runner, model, save_all(model, tmp_path, kinds))


@pytest.mark.parametrize("path", ["fused", "packed"])
def test_joined_projections(tmp_path, path):
    model = save_family(tmp_path / "model", "phi3-partial")
    with serving(model, model_path=path) as runner:
        assert_match(runner, model, save_all(model, tmp_path, ANY_SHAPE))


@pytest.mark.parametrize(("model_type", "ends"), [("gpt2", ["wte", "lm_head"]), ("phi", ENDS)])
def test_conv1d_layers_and_a_head_with_a_bias(tmp_path, model_type, ends):
    model = disturb(save_tiny_model(tmp_path / "model", model_type))
    kinds = ANY_SHAPE | {"dora-ends": {"target_modules": ends, "use_dora": True}}
    with serving(model) as runner:
        assert runner.info.path == "packed"
        assert_match(runner, model, save_all(model, tmp_path, kinds))


@pytest.mark.parametrize("settings", [{"quantize": "int8"}, {"dtype": "bfloat16"}, {"dtype": "float16"}], ids=str)
def test_narrow_weights_cost_an_adapter_no_more_than_they_cost_the_base(llama, adapters, settings):
    with serving(llama, **settings) as runner:
        errors = errors_of(runner, llama, adapters)
    rounding, _ = errors.pop("base")
    for name, (error, effect) in errors.items():
        assert error < min(4 * rounding, effect / 2), name


@pytest.mark.parametrize("family", ["llama", pytest.param("phi3-partial", marks=pytest.mark.slow)])
def test_two_ranks(tmp_path, family):
    model = save_family(tmp_path / "model", family)
    kinds = ANY_SHAPE | {"dora-ends": KINDS["dora-ends"]}
    with serving(model, tensor_parallel_size=2) as runner:
        assert_match(runner, model, save_all(model, tmp_path, kinds))


@pytest.mark.parametrize("weights", [[0.7, -0.4, 1.5], [0.5], [1.0, 0.0]], ids=str)
def test_a_linear_merge_matches_pefts(llama, tmp_path, weights):
    kinds = {"a": {"target_modules": ["q_proj", "v_proj"]}, "b": {"target_modules": ["v_proj", *ENDS], "lora_alpha": 3}}
    kinds["c"] = {"target_modules": ["v_proj", "down_proj", "embed_tokens"], "use_rslora": True}
    folders, prompts = save_all(llama, tmp_path, kinds)[: len(weights)], random_prompts([25])
    with serving(llama) as runner:
        ours = runner_logprobs(runner, prompts, adapters=[install(runner, *folders, weights=weights)])
    assert largest_error(ours, reference_logprobs(peft_model(llama, *folders, weights=weights), prompts)) < TOLERANCE
    assert largest_error(ours, reference_logprobs(llama, prompts)) > 0.1


@pytest.mark.parametrize("settings", [{}, {"dtype": "bfloat16"}, {"quantize": "int8"}, {"quantize": "int4"}], ids=str)
def test_a_mixed_batch_has_the_bits_of_solo_runs(llama, adapters, settings):
    engine = load_engine(llama, enable_adapter_routes=True, max_num_batched_tokens=40, **settings)
    if engine.info.kernels == "reference":
        pytest.skip("the C++ kernels are not built")
    assert engine.info.batch_invariant
    keys = [None, *(install(engine.runner, each) for each in adapters)] * 2
    prompts = random_prompts(range(5, 5 + len(keys)))

    def jobs(salt):
        drawn = {"temperature": 1.0, "top_logprobs": 3, "cache_salt": salt}
        return [job(index, prompts[index], 10, adapter=key, seed=index, **drawn) for index, key in enumerate(keys)]

    assert engine.generate(jobs("together")) == [engine.generate([each])[0] for each in jobs("alone")]


def test_a_reused_slot_keeps_nothing_of_its_last_adapter(llama, adapters):
    prompts = random_prompts([12])
    with serving(llama, max_adapters=len(adapters)) as roomy, serving(llama, max_adapters=1) as tight:
        for folder in reversed(adapters):
            ours = runner_logprobs(tight, prompts, adapters=[key := install(tight, folder)])
            assert torch.equal(*ours, *runner_logprobs(roomy, prompts, adapters=[install(roomy, folder)]))
            tight.drop_adapter(key)


def test_preparing_on_other_threads_changes_no_step(llama, adapters):
    prompts = random_prompts([30, 7])
    with serving(llama) as runner, ThreadPoolExecutor(2) as threads:
        keys = [install(runner, adapters[0]), None]
        alone = runner_logprobs(runner, prompts, adapters=keys)
        preparing = [threads.submit(runner.prepare_adapter, adapter_spec(each)) for each in adapters * 3]
        assert not preparing[-1].done()
        while not all(each.done() for each in preparing):
            assert largest_error(runner_logprobs(runner, prompts, adapters=keys), alone) == 0
        assert all(each.result()[1] > 0 for each in preparing)


def test_resident_bytes_are_in_the_models_dtype(llama, adapters):
    narrow = adapter_spec(adapters[1])  # rank 1 on two layers from 64 features to 32, saved in float32
    with serving(llama, dtype="bfloat16") as runner:
        assert runner.prepare_adapter(narrow)[1] == 2 * (64 + 32) * 2


def test_targets_are_chosen_as_peft_chooses_them():
    names = ["lm_head", "model.embed_tokens", "h.1.q_proj", "transformer.h.0.attn.c_proj", "model.layers.1.mlp.0.up"]
    names += [f"model.layers.{index}.self_attn.{name}" for index in (0, 1, 11) for name in ("q_proj", "kq_proj")]
    choices = {
        "target_modules": [
            ["q_proj", "up"],
            ["c_proj", "lm_head"],
            [names[-2], "embed_tokens"],
            r".*\.1\..*",
            "q_proj",
        ],
        "exclude_modules": [None, ["1.self_attn.q_proj"], ".*kq.*"],
        "modules_to_save": [None, ["lm_head"], ["self_attn"]],
        "layers_to_transform": [None, [], 0, [1, 11]],
        "layers_pattern": [None, "layers", ["h", "mlp"]],
    }
    verdicts = set()
    for values in itertools.product(*choices.values()):
        options = dict(zip(choices, values, strict=True))
        try:
            config = LoraConfig(**options)
        except ValueError:
            continue
        for name in names:
            verdicts.add(verdict := bool(check_target_module_exists(config, name)))
            assert is_target(options, name, inner=True) == verdict, (name, options)
    assert verdicts == {True, False}
