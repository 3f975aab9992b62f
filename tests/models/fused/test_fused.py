"""The fused decoder against transformers, in float32."""

import re

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from kserve_llm.kernels.cpu import native
from kserve_llm.models.fused import families
from kserve_llm.models.weights.gguf.config import CONVERSIONS
from kserve_llm.storage.images.processors import PROCESSORS
from tests.support.checkpoints.families import FAMILIES, disturb, save_family
from tests.support.runner import largest_error, load, random_prompts, reference_logprobs, runner_logprobs
from tests.support.shared import ROOT
from tests.support.tiny import save_tiny_model

PROMPTS = random_prompts([70, 40, 1, 41])  # past the window, and on both sides of LongRoPE's switch


def assert_matches(model):
    native._warn_once.cache_clear()
    runner = load(model, kernels="reference")
    assert (runner.info.path, runner.info.kernels, runner.info.dtype) == ("fused", "reference", "float32")
    reference = AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager")
    expected = reference_logprobs(reference, PROMPTS)
    for each in (runner, load(model)):
        assert largest_error(runner_logprobs(each, PROMPTS), expected) < 1e-4
    assert native._warn_once.cache_info().currsize == 0  # every step was captured

    # Adapters find their layers by these names.
    modules, network = dict(reference.named_modules()), runner._network
    assert modules[network.embedding_name] is reference.get_input_embeddings()
    assert modules[network.head_name] is reference.get_output_embeddings()
    linears = {name for name, module in modules.items() if isinstance(module, torch.nn.Linear) and "vision" not in name}
    fixed = {name for name in linears if name.endswith(("kv_b_proj", "router", "router.proj"))}
    assert set(network.targets) == linears - fixed - {network.head_name}
    return runner.info


@pytest.mark.parametrize("family", FAMILIES)
def test_family_matches_transformers(tmp_path, family):
    info = assert_matches(save_family(tmp_path, family))
    assert info.rope_switch == (40 if family.startswith("phi3") else None)


def test_gemma3_with_a_vision_tower_serves_text(tmp_path):
    text = AutoConfig.from_pretrained(save_family(tmp_path, "gemma3")).to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    assert assert_matches(disturb(tmp_path)).architecture == "Gemma3ForConditionalGeneration"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "model_type"), [("llama4", "llama4"), ("gemma4", "gemma4"), ("gemma4-moe", "gemma4")]
)
def test_a_family_that_is_published_with_a_tower_serves_text(tmp_path, family, model_type):
    text = AutoConfig.from_pretrained(save_family(tmp_path, family, pad_token_id=0)).to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"projector_input_dim": 16, "projector_output_dim": 16, "vision_output_dim": 16}
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    runner = load(disturb(tmp_path))
    assert (runner.info.path, runner.info.image_tokens) == ("fused", 0)
    reference = AutoModelForImageTextToText.from_pretrained(tmp_path, attn_implementation="eager")
    assert largest_error(runner_logprobs(runner, PROMPTS), reference_logprobs(reference, PROMPTS)) < 2e-4


def test_the_manuals_table_has_every_family():
    rows = [line.split(" | ") for line in (ROOT / "docs/models.md").read_text().splitlines() if "| `fused` | " in line]
    listed = {name: row for row in rows if len(row) == 7 for name in re.findall(r"`(\w+)`", row[1])}
    assert listed.keys() - PROCESSORS.keys() == families.FAMILIES.keys() - {"gemma3"}  # which has a tower
    in_gguf = {conversion.model_type for conversion in CONVERSIONS.values()}
    for name in listed.keys() & families.FAMILIES.keys():
        assert listed[name][3] != "No" or families.FAMILIES[name].routing is None
        assert (listed[name][5] == "Yes") == (name.removesuffix("_text") in PROCESSORS)
        assert listed[name][6] != "No |" or name not in in_gguf


def test_a_new_family_is_one_row(tmp_path, monkeypatch):
    monkeypatch.setitem(families.FAMILIES, "ministral", families.Family(windows="by_layer_type"))
    mixed = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 16}
    assert_matches(disturb(save_tiny_model(tmp_path, "ministral", **mixed)))
