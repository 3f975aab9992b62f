"""GGUF files of each family, against transformers on the same weights."""

import pytest

from tests.support.families import save_family
from tests.support.gguf_files import Source
from tests.support.runner import largest_error, load, random_prompts, reference_logprobs, runner_logprobs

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
    "phi3-longrope": {},
    "phi3-partial": {},
    "gemma": {},
    "gemma2": {"query_pre_attn_scalar": 32},
    "gemma3": {"query_pre_attn_scalar": 32, "num_hidden_layers": 6, "layer_types": None},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_family(tmp_path, family):
    source = Source(save_family(tmp_path / "source", family, **FAMILIES[family]))
    file = source.write(tmp_path / "model.gguf", MIXED)
    runner = load(file, **EXACT)
    assert runner.info.architecture == source.config.architectures[0].replace("Mistral", "Llama")
    assert largest_error(runner_logprobs(runner, PROMPTS), reference_logprobs(source.dequantized(file), PROMPTS)) < 1e-3
