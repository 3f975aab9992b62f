"""Files from llama.cpp's own converter, against transformers on the checkpoints that they were made from."""

import pytest
import torch
from transformers import AutoConfig

from tests.support.checkpoints.converter import convert
from tests.support.checkpoints.families import save_family
from tests.support.checkpoints.quantized import edit_weights, save_mxfp4
from tests.support.runner import largest_error, load, random_prompts, reference_logprobs, runner_logprobs

pytestmark = pytest.mark.slow

PROMPTS = random_prompts([50, 21])
FAMILIES = {  # each without what the format cannot say
    "mixtral": {"sliding_window": None},
    "qwen3-moe": {"norm_topk_prob": True, "mlp_only_layers": []},
    "gpt-oss": {"swiglu_limit": 7.0},
    "granite-moe": {},
    "glm4-moe": {"num_nextn_predict_layers": 0},
    "llama4": {"num_hidden_layers": 4, "no_rope_layers": None, "moe_layers": None, "interleave_moe_layer_step": 2}
    | {"attention_chunk_size": 8192, "floor_scale": 8192, "attn_scale": 0.1},
    "deepseek-v3": {"attention_bias": False},
    "deepseek-v3-plain": {"rope_interleave": True},
    "gemma4": {},
    "gemma4-moe": {"final_logit_softcapping": 3.0},
}


def assert_matches(file, source):
    runner = load(file, dtype="float32", kernels="reference")
    assert largest_error(runner_logprobs(runner, PROMPTS), reference_logprobs(source, PROMPTS)) < 2e-4
    return runner.info


@pytest.mark.parametrize("family", FAMILIES)
def test_family(tmp_path, family):
    source = save_family(tmp_path / "source", family, **FAMILIES[family])
    info = assert_matches(convert(source, tmp_path / "model.gguf"), source)
    assert info.architecture == AutoConfig.from_pretrained(source).architectures[0]


def test_gpt_oss_keeps_its_mxfp4(tmp_path):
    small, wide = save_mxfp4(tmp_path, **FAMILIES["gpt-oss"])
    assert assert_matches(convert(small, tmp_path / "model.gguf"), wide).quantization == "GGUF MXFP4"


def test_a_layer_that_guesses_later_tokens_is_left_out(tmp_path):
    source = save_family(tmp_path / "source", "glm4-moe", num_nextn_predict_layers=1)

    def with_the_layer(weights):
        extra = {name.replace("layers.1.", "layers.2."): -each for name, each in weights.items() if "layers.1." in name}
        return weights | extra | {"model.layers.2.eh_proj.weight": torch.ones(64, 128)}

    edit_weights(source, with_the_layer)
    assert_matches(convert(source, tmp_path / "model.gguf"), source)


def test_quantized_stacks(tmp_path):
    settings = FAMILIES["qwen3-moe"] | {"moe_intermediate_size": 64, "initializer_range": 0.05}
    source = save_family(tmp_path / "source", "qwen3-moe", **settings)
    runner = load(convert(source, tmp_path / "model.gguf", "q8_0"))
    assert (runner.info.quantization, runner.info.dtype) == ("GGUF Q8_0", "bfloat16")
    errors = (torch.cat(runner_logprobs(runner, PROMPTS)) - torch.cat(reference_logprobs(source, PROMPTS))).abs()
    assert errors.mean(-1).median() < 0.02
