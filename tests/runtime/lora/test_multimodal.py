"""Adapters that were trained on a multimodal model, as Unsloth trains them, against peft on text."""

import contextlib
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from kserve_llm.errors import InvalidRequest
from tests.support.adapters import WEIGHTS, edit_config, install
from tests.support.checkpoints.families import save_family
from tests.support.runner import largest_error, load, random_prompts, reference_logprobs, runner_logprobs

# The shape of Unsloth's: a tower, a kind of block and a layer, or a layer of a model that has no towers.
LAYERS = r".*?(?:self_attn|attention|attn|mlp).*?\.(?:q_proj|v_proj|down_proj|in_proj_qkv|qkv|fc1)"
TARGETS = rf"(?:.*?(?:vision|visual|language|text){LAYERS})|(?:\bmodel\.layers\.\d+\.{LAYERS})"
NEW, OLD, ALONE = "model.language_model.", "language_model.model.", "model."
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {"vocab_size": 400, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "pad_token_id": 0}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.15}
TEXT |= {"bos_token_id": 1, "eos_token_id": 2}
PROMPTS = random_prompts([25])


def save_model(folder, model_type, text, vision=VISION):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return str(folder)


def train(model, folder, **options):
    """Saves an adapter of the whole model, and returns peft's logprobs with it."""
    base = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")
    before = reference_logprobs(base.eval(), PROMPTS)
    adapted = get_peft_model(base, LoraConfig(**{"r": 4, "target_modules": TARGETS} | options))
    with torch.no_grad():
        for weight in adapted.parameters():
            weight += 0.08 * weight.requires_grad * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    after = reference_logprobs(adapted.eval(), PROMPTS)
    assert largest_error(before, after) > 0.1
    assert any("vis" in name for name in load_file(folder / WEIGHTS))
    return after


def respelled(adapter, folder, renames, **options):
    shutil.copytree(adapter, folder)
    tensors = load_file(folder / WEIGHTS)
    for old, new in renames.items():
        prefix = "base_model.model."
        tensors = {name.replace(prefix + old, prefix + new): tensor for name, tensor in tensors.items()}
    save_file(tensors, folder / WEIGHTS)
    edit_config(folder, **options)
    return folder


def serving(model, **settings):
    return contextlib.closing(load(model, enable_adapter_routes=True, **settings))


def error_of(runner, folder, expected):
    return largest_error(runner_logprobs(runner, PROMPTS, adapters=[install(runner, folder)]), expected)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    return save_model(folder, "gemma3", AutoConfig.from_pretrained(save_family(folder, "gemma3")).to_dict())


@pytest.fixture(scope="module")
def adapters(gemma, tmp_path_factory):
    """One adapter in each spelling, and peft's logprobs."""
    root = tmp_path_factory.mktemp("adapters")

    def patterns(body):
        return {"rank_pattern": {rf"^{body}layers\.1\..*q_proj": 7}, "alpha_pattern": {f"^{body}.*down_proj": 20}}

    expected = train(gemma, root / "new", modules_to_save=["lm_head"], **patterns(NEW))
    older = {NEW: OLD, "lm_head": "language_model.lm_head", "model.vision_tower.": "vision_tower.vision_model."}
    folders = [
        root / "new",
        respelled(root / "new", root / "old", older, target_modules=f"({OLD}|vision){LAYERS}", **patterns(OLD)),
        respelled(root / "new", root / "mixed", older, target_modules=f"{NEW}{LAYERS}"),
        respelled(root / "new", root / "alone", {NEW: ALONE}, **patterns(ALONE)),
    ]
    return folders, expected


@pytest.mark.parametrize("path", ["fused", "packed", "fallback"])
def test_every_spelling_matches_peft(gemma, adapters, path):
    folders, expected = adapters
    with serving(gemma, model_path=path) as runner:
        assert runner.info.path == path
        assert max(error_of(runner, folder, expected) for folder in folders) < 2e-4


def test_it_loads_on_the_text_layers_alone(gemma, adapters, tmp_path):
    whole, (folders, expected) = load_file(f"{gemma}/model.safetensors"), adapters
    text = {f"model.{name.split('model.')[-1]}": each for name, each in whole.items() if "language_model" in name}
    save_file(text, f"{save_family(tmp_path, 'gemma3')}/model.safetensors", {"format": "pt"})
    with serving(str(tmp_path)) as runner:
        assert max(error_of(runner, folder, expected) for folder in folders) < 2e-4


@pytest.mark.parametrize(
    ("model_type", "text", "vision"),
    [
        (
            "qwen3_5",
            TEXT | {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 16},
            {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64},
        ),
        (
            "mllama",  # text skips its layers of cross-attention
            TEXT | {"num_hidden_layers": 3, "cross_attention_layers": [1]},
            VISION
            | {"num_global_layers": 1, "attention_heads": 2, "intermediate_layers_indices": [0], "image_size": 28},
        ),
        (
            "gemma4",
            TEXT | {"head_dim": 16, "global_head_dim": 16, "vocab_size_per_layer_input": 400},
            VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
        ),
    ],
    ids=["qwen3_5", "mllama", "gemma4"],
)
def test_other_families_match_peft(tmp_path, model_type, text, vision):
    model = save_model(tmp_path / "model", model_type, text, vision)
    targets = rf".*language{LAYERS}|.*vision.*q_proj\.linear" if model_type == "gemma4" else TARGETS
    expected = train(model, tmp_path / "adapter", target_modules=targets)
    with serving(model) as runner:
        assert error_of(runner, tmp_path / "adapter", expected) < 2e-4


def test_one_that_leaves_text_alone_or_has_another_shape_is_refused(gemma, adapters, tmp_path):
    (new, *_), _ = adapters
    towers = respelled(new, tmp_path / "towers", {}, target_modules=f".*vision{LAYERS}", modules_to_save=None)
    save_file({name: each for name, each in load_file(new / WEIGHTS).items() if "vision" in name}, towers / WEIGHTS)
    with serving(gemma) as runner, pytest.raises(InvalidRequest, match="no layer that text passes through"):
        install(runner, towers)
    with (
        serving(save_family(tmp_path / "llama", "llama")) as runner,
        pytest.raises(InvalidRequest, match="another base"),
    ):
        install(runner, new)
