"""What a token takes in the cache, in the shapes of published models."""

import re

import httpx
import pytest
import torch
from transformers import AutoConfig

from kserve_llm.kernels.reference import Kernels
from kserve_llm.models.fused.decoder import fused_cache
from kserve_llm.models.fused.families import Architecture
from kserve_llm.models.fused.reader import LayerReader
from kserve_llm.models.ranks import Rank
from kserve_llm.models.weights.checkpoint import Shapes
from kserve_llm.types import BLOCK_SIZE, held_tokens
from tests.support.checkpoints.families import save_family
from tests.support.engine import job, load_engine
from tests.support.server import serve
from tests.support.shared import ROOT

CONTEXT, SIZE = 32_000, 2**36
FIELDS = ("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim", "sliding_window")


def shape(model_type, *values, **settings):
    return {"model_type": model_type, **dict(zip(FIELDS, values, strict=False)), **settings}


MODELS = {
    "Gemma 3 1B": shape("gemma3_text", 26, 4, 1, 256, 512),
    "Gemma 3 4B": shape("gemma3_text", 34, 8, 4, 256, 1024),
    "Gemma 3 12B": shape("gemma3_text", 48, 16, 8, 256, 1024),
    "Gemma 3 27B": shape("gemma3_text", 62, 32, 16, 128, 1024),
    "gpt-oss-120b": shape("gpt_oss", 36, 64, 8, 64, 128),
    "Llama 4 Scout": shape("llama4_text", 48, 40, 8, 128, attention_chunk_size=8192),
    "Gemma 4 E4B": shape("gemma4_text", 42, 8, 2, 256, 512, global_head_dim=512, num_kv_shared_layers=18),
    "DeepSeek-V3": shape("deepseek_v3", 61, 128, 128),
}


def every_key_and_value(config):
    """A token's bytes, were each layer to keep its own."""
    if config.model_type == "deepseek_v3":
        return 2 * config.num_hidden_layers * config.num_key_value_heads * (config.qk_head_dim + config.v_head_dim)
    layers = config.per_layer_config if config.model_type == "gemma4_text" else [config] * config.num_hidden_layers
    return sum(4 * layer.num_key_value_heads * layer.head_dim for layer in layers)


@pytest.mark.parametrize("name", MODELS)
def test_the_manuals_table_is_what_the_decoder_lays_out(name):
    config = AutoConfig.for_model(**MODELS[name])
    reader = LayerReader(Architecture(config), Shapes([]), Kernels(torch.device("meta"), torch.bfloat16), Rank())
    groups, _ = fused_cache(reader, CONTEXT, 2)
    tokens = held_tokens(groups, SIZE // BLOCK_SIZE // groups[0].token_bytes, CONTEXT, 512)
    gain = tokens * every_key_and_value(config) / SIZE
    assert gain >= 4 or not name.startswith("Gemma 3")
    row = f"| {name} | {SIZE / tokens * CONTEXT / 2**20:,.0f} | {gain:.1f} |"
    assert row in (ROOT / "docs/models.md").read_text().splitlines()


@pytest.mark.slow
def test_four_sequences_run_in_the_memory_that_one_takes_with_every_token_kept(tmp_path):
    model = save_family(tmp_path, "gemma3", num_hidden_layers=6, layer_types=None)
    size = 2048 * 2 * every_key_and_value(AutoConfig.from_pretrained(model))  # in float32
    engine = load_engine(model, kv_cache_size=size, max_num_batched_tokens=32, speculation=False)
    replies = engine.generate([job(index, [index + 8] * 16, 2032) for index in range(4)])
    assert ([len(reply) for reply in replies], engine.stats().preemptions) == ([2032] * 4, 0)


@pytest.mark.slow
def test_a_server_with_windows_and_experts_hits_a_prefix_and_states_its_tokens(tmp_path):
    body = {"prompt": "one two three " * 40, "max_tokens": 30, "temperature": 0, "ignore_eos": True}
    with serve(save_family(tmp_path, "gpt-oss"), "--kv_cache_size", "4Mi") as server:
        cold, warm = (httpx.post(f"{server.url}/v1/completions", json=body, timeout=120).json() for _ in range(2))
        stated = int(re.search(r"cache +([\d,]+) tokens", server.log())[1].replace(",", ""))
        metrics = httpx.get(f"{server.url}/metrics").text
    assert warm["choices"] == cold["choices"]
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] == 112
    assert f'num_gpu_blocks="{stated // BLOCK_SIZE}"' in metrics
