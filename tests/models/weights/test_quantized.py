"""AWQ, GPTQ, compressed-tensors and FP8 on the fused decoder, against transformers on the widened weights."""

import contextlib
import functools
import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from benchmarks import perplexity
from kserve_llm.config import EngineConfig
from kserve_llm.errors import StartupError
from kserve_llm.kernels.groups import GroupedWeight
from kserve_llm.models.ranks import Rank
from kserve_llm.models.weights.select import open_checkpoint
from kserve_llm.runtime.loader import Loader
from tests.support.adapters import install, peft_model, save_adapter
from tests.support.checkpoints.quantized import LEFT_OUT, WRITERS, edit_scheme, edit_weights, save_quantized
from tests.support.engine import job, load_engine
from tests.support.runner import largest_error, load, random_prompts, reference_logprobs, runner_logprobs

PROMPTS = random_prompts([40, 1, 19])
DOWN = "model.layers.1.mlp.down_proj"
ROUNDED = 0.03  # the mean error of a logprob, where the kernels round activations to int8


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda kind: save_quantized(tmp_path_factory.mktemp(kind), kind))


def mean_error(ours, theirs):
    return (torch.cat(ours) - torch.cat(theirs)).abs().mean().item()


@pytest.mark.parametrize("kind", WRITERS)
def test_the_values_are_unchanged_and_the_logprobs_are_transformers(saved, kind):
    small, wide = saved(kind)
    config = EngineConfig(model_id=str(small), device="cpu", kernels="reference")
    checkpoint = open_checkpoint(small, AutoConfig.from_pretrained(small), config)
    for name, values in load_file(wide / "model.safetensors").items():
        if values.ndim == 2:
            matrix = checkpoint.matrix(name, *values.shape)
            assert torch.equal(matrix.widen(), values), name
            quantized = ("_proj" in name and LEFT_OUT not in name) or (name, kind) == ("lm_head.weight", "gptq")
            assert isinstance(matrix, GroupedWeight) == quantized

    expected, exact, fast = reference_logprobs(wide, PROMPTS), load(small, kernels="reference"), load(small)
    assert largest_error(runner_logprobs(exact, PROMPTS), expected) < 1e-4
    assert mean_error(runner_logprobs(fast, PROMPTS), expected) < ROUNDED
    assert (fast.info.path, fast.info.dtype) == ("fused", "float32")
    assert fast.info.quantization.startswith(AutoConfig.from_pretrained(small).quantization_config["quant_method"])

    loader = Loader(config, Rank(), print)
    assert loader._weight_bytes(loader._format) == pytest.approx(exact.info.weight_bytes, rel=0.03)
    assert fast.info.weight_bytes < 1.1 * checkpoint.file_bytes
    del matrix
    assert str(small) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize(("kind", "family"), [("fp8-blocks", "phi3-partial"), ("gptq", "llama3"), ("w4a16", "gemma3")])
def test_joined_projections_and_tied_heads(tmp_path, kind, family):
    small, wide = save_quantized(tmp_path, kind, family, hidden_size=64)
    ours = runner_logprobs(load(small, kernels="reference"), PROMPTS)
    assert largest_error(ours, reference_logprobs(wide, PROMPTS)) < 1e-4


@pytest.mark.parametrize("kind", ["gptq-ordered", "compressed-mixed", "int4"])
def test_adapters_apply_as_peft_applies_them_to_the_widened_weights(saved, kind, tmp_path):
    if quantize := None if kind in WRITERS else kind:
        small, wide = saved("awq")[1], tmp_path / "widened"
        perplexity.widened_model(small, EngineConfig(model_id=str(small), quantize=quantize)).save_pretrained(wide)
    else:
        small, wide = saved(kind)
    adapter = save_adapter(wide, tmp_path, use_dora=True, spread=0.04)  # DoRA reads the base weights back
    expected = reference_logprobs(peft_model(wide, adapter), PROMPTS)
    assert mean_error(expected, reference_logprobs(wide, PROMPTS)) > 5 * ROUNDED
    for kernels, bound in (("reference", 1e-5), ("auto", ROUNDED)):
        runner = load(small, kernels=kernels, quantize=quantize, enable_adapter_routes=True)
        assert mean_error(runner_logprobs(runner, PROMPTS, adapters=[install(runner, adapter)] * 3), expected) < bound


@pytest.mark.parametrize(
    "kind",
    [
        "gptq-ordered",
        *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("awq", "fp8-blocks", "compressed-mixed")),
    ],
)
def test_two_ranks_cut_across_groups_with_an_adapter(saved, kind, tmp_path):
    small, wide = saved(kind)
    adapter = save_adapter(wide, tmp_path, use_dora=True, spread=0.04)
    expected = [*reference_logprobs(peft_model(wide, adapter), PROMPTS[:1]), *reference_logprobs(wide, PROMPTS[1:])]
    with contextlib.closing(load(small, tensor_parallel_size=2, enable_adapter_routes=True)) as two:
        together = runner_logprobs(two, PROMPTS, adapters=[install(two, adapter), None, None])
        assert max(mean_error([ours], [theirs]) for ours, theirs in zip(together, expected, strict=True)) < ROUNDED
        if two.info.batch_invariant:
            assert torch.equal(runner_logprobs(two, PROMPTS[2:], chunk=7)[0], together[2])


@pytest.mark.slow
@pytest.mark.parametrize("quantize", ["int4", "fp8"])
def test_each_rank_quantizes_its_own_share(saved, quantize):
    wide = saved("awq")[1]
    exact = reference_logprobs(wide, PROMPTS)
    one = mean_error(runner_logprobs(load(wide, quantize=quantize), PROMPTS), exact)
    with contextlib.closing(load(wide, quantize=quantize, tensor_parallel_size=2)) as two:
        assert mean_error(runner_logprobs(two, PROMPTS), exact) == pytest.approx(one, rel=0.2)


def test_the_memory_check_knows_that_scattered_groups_do_not_halve(tmp_path):
    small, _ = save_quantized(tmp_path, "gptq-ordered", intermediate_size=2048)
    loader = Loader(EngineConfig(model_id=str(small), device="cpu", kernels="reference"), Rank(1, 2), print)
    assert loader._weight_bytes(loader._format) == pytest.approx(loader.read_network().weight_bytes, rel=0.05)


@pytest.mark.parametrize("kind", ["gptq-ordered", "compressed-mixed", "int4", "fp8"])
def test_the_same_bits_alone_in_a_crowd_and_with_speculation(saved, kind):
    model, quantize = (saved(kind)[0], None) if kind in WRITERS else (saved("awq")[1], kind)
    solo = load_engine(str(model), quantize=quantize, speculation=False)
    if solo.info.kernels == "reference":
        pytest.skip("the same bits are promised on the C++ kernels, which cannot run here")
    rng, settings = random.Random(0), {"temperature": 0, "top_logprobs": 2, "logit_bias": {30: 25.0, 31: 25.0}}
    prompts = [rng.choices(range(8, 400), k=length) for length in (70, 3, 33, 17, 1)]
    jobs = [job(index, prompt, 10 + 8 * index, **settings) for index, prompt in enumerate(prompts)]
    crowded = load_engine(str(model), quantize=quantize, max_num_batched_tokens=37)
    assert crowded.generate(jobs) == [solo.generate([each])[0] for each in jobs]
    assert crowded.info.batch_invariant
    assert crowded.stats().accepted_draft_tokens > 0


@pytest.mark.parametrize("quantize", [None, "int4", "fp8"])
def test_the_perplexity_is_that_of_the_widened_weights(saved, quantize):
    small, wide = saved("awq")
    arguments = [str(wide), "--quantize", quantize] if quantize else [str(small)]
    ours, theirs = perplexity.main([*arguments, "--tokens", "600", "--kernels", "reference"])
    assert ours == pytest.approx(theirs, rel=1e-5)


@pytest.mark.parametrize("nested", [False, True])
def test_the_early_configs_of_compressed_tensors(saved, tmp_path, nested):
    small, wide = saved("w8a8")
    file = shutil.copytree(small, tmp_path / "copy") / "config.json"
    config = json.loads(file.read_text())
    settings = config.pop("quantization_config")
    if nested:
        config["quantization_config"] = {"quant_method": "compressed-tensors", "quantization_config": settings}
    else:
        config["compression_config"] = settings
    file.write_text(json.dumps(config))
    ours = runner_logprobs(load(file.parent, kernels="reference"), PROMPTS)
    assert largest_error(ours, reference_logprobs(wide, PROMPTS)) < 1e-4


def test_transformers_never_takes_codes_without_their_scales(saved, tmp_path):
    small, wide = saved("fp8-tensors")
    ours = runner_logprobs(load(small, model_path="packed", kernels="reference"), PROMPTS)
    assert largest_error(ours, reference_logprobs(wide, PROMPTS)) < 1e-4
    undeclared(folder := shutil.copytree(small.parent, tmp_path / "copy") / "quantized")
    with pytest.raises(StartupError, match=r"weight is quantized, but config\.json has no quantization_config"):
        load(folder, model_path="packed")


def change(part, to):
    name = f"{DOWN}.{part}"
    return lambda folder: edit_weights(folder, lambda weights: weights | {name: to(weights[name])})


def scheme(**settings):
    return lambda folder: edit_scheme(folder, **settings)


def cut(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])


def undeclared(folder):
    shutil.copy(folder.parent / "widened" / "config.json", folder)


def group(**weights):
    return scheme(config_groups={"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4} | weights}})


ROTATION = {"config_groups": {"v": {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": "input"}]}}}
REFUSALS = [
    ("awq", cut, "model.safetensors are damaged"),
    ("awq", undeclared, "q_proj.weight is quantized, but config.json has no quantization_config"),
    ("awq", change("qzeros", lambda _: None), f"{DOWN}.qzeros is missing"),
    ("awq", change("scales", lambda _: None), f"{DOWN}.scales is missing"),
    ("awq", change("qweight", lambda _: None), f"{DOWN}.weight is missing"),
    ("awq", change("qweight", lambda words: words[1:]), r"qweight has the shape \[191, 16\], but .* \[192, 16\]"),
    ("awq", change("qweight", torch.Tensor.short), r"qweight is stored as int16, which is not read for awq \(int4\)"),
    ("awq", change("scales", lambda scales: scales / 0), f"model.safetensors are damaged: {DOWN}.scales holds NaN"),
    ("awq", scheme(group_size=32), r"scales has the shape \[\d, 128\], but config.json implies"),
    ("awq", scheme(group_size=0), "quantization_config for awq in config.json is not valid: .* positive, got 0"),
    ("awq", scheme(version="gemv"), r"quantized with awq \(gemv\)"),
    ("awq", scheme(quant_method="gptq"), "qweight has the shape"),
    ("gptq-ordered", change("g_idx", lambda _: None), f"{DOWN}.g_idx is missing"),
    ("gptq-ordered", change("g_idx", lambda groups: groups * 9), "g_idx does not make groups of 128 inputs"),
    ("gptq-ordered", scheme(bits=3), r"quantized with gptq \(int3\)"),
    ("gptq-ordered", scheme(group_size=8), r"quantized with gptq \(groups of 8\)"),
    ("gptq-ordered", scheme(checkpoint_format="marlin"), r"quantized with gptq \(marlin\)"),
    ("gptq-ordered", scheme(dynamic=[1]), "quantization_config for gptq in config.json is not valid"),
    ("fp8-blocks", change("weight", lambda codes: codes.clone().fill_(torch.nan)), f"{DOWN}.weight holds NaN"),
    ("fp8-blocks", change("weight", lambda codes: codes.view(torch.float8_e5m2)), "stored as float8_e5m2"),
    ("fp8-blocks", change("weight_scale_inv", lambda _: None), f"{DOWN}.weight_scale is missing"),
    ("w4a16-zeros", change("weight_zero_point", lambda _: None), f"{DOWN}.weight_zero_point is missing"),
    ("w4a16-ordered", change("weight_g_idx", lambda _: None), f"{DOWN}.weight_g_idx is missing"),
    ("w4a16", scheme(transform_config=ROTATION), "transform_config rotates activations"),
    (
        "w4a16",
        scheme(format="marlin-24", config_groups={"group_0": {"targets": ["Linear"], "weights": {}}}),
        r"compressed-tensors \(marlin-24\)",
    ),
    ("w4a16", group(type="novel"), r"compressed-tensors \(novel4\)"),
    ("w4a16", group(strategy="group"), "is not valid: it lacks 'group_size'"),
]


@pytest.mark.parametrize(("kind", "spoil", "message"), REFUSALS, ids=[message for *_, message in REFUSALS])
def test_a_damaged_file_or_an_unknown_variant_is_refused_in_one_line(saved, tmp_path, kind, spoil, message):
    folder = shutil.copytree(saved(kind)[0].parent, tmp_path / "copy") / "quantized"
    spoil(folder)
    with pytest.raises(StartupError, match=message) as refusal:
        load(folder, kernels="reference")
    assert "\n" not in str(refusal.value)


def test_quantize_is_refused_by_name(saved):
    with pytest.raises(StartupError, match=r"--quantize cannot apply: .* already quantized with awq \(int4\)"):
        load(saved("awq")[0], quantize="int4")
