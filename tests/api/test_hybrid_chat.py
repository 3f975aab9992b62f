"""A chat with a recurrent model through a real server, under Qwen3.5's template, which rewrites past turns."""

import shutil

import httpx
import pytest
from transformers import AutoTokenizer

from kserve_llm.types import BLOCK_SIZE
from tests.support.checkpoints.families import save_family
from tests.support.server import serve
from tests.support.shared import shared_file
from tests.support.tiny import tiny_tokenizer

pytestmark = pytest.mark.slow
MARKERS = ["<|im_start|>", "<|im_end|>", "<think>", "</think>"]


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    save_family(folder, "qwen3.5", vocab_size=len(tiny_tokenizer()) + len(MARKERS))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(MARKERS)
    tokenizer.save_pretrained(folder)
    shutil.copy(shared_file("data/templates/qwen3_5_think.jinja"), folder / "chat_template.jinja")
    with serve(folder, "--kv_cache_size", "16Mi") as server, httpx.Client(base_url=server.url, timeout=60) as http:
        yield http


@pytest.mark.parametrize("thinks", [False, True])
def test_each_turn_reads_only_what_is_new_and_replies_as_if_it_read_all(http, thinks):
    messages, before = [{"role": "system", "content": f"{thinks} " * 20}], []
    body = {"model": "tiny", "messages": messages, "chat_template_kwargs": {"enable_thinking": thinks}}
    sampling = {"max_tokens": 20, "temperature": 0, "ignore_eos": True, "logprobs": True}
    ends = set()
    for turn in range(40):
        messages.append({"role": "user", "content": "say" + " one" * (turn % 3)})
        prompt = http.post("/tokenize", json=body).json()["tokens"]
        warm, cold = (
            http.post("/v1/chat/completions", json=body | sampling | {"cache_salt": salt}).raise_for_status().json()
            for salt in ("chat", f"turn {turn}")
        )
        assert warm["choices"] == cold["choices"]
        if before:
            common = next(at for at, token in enumerate(before) if token != prompt[at])  # they part at <think>
            assert len(before) - 2 * BLOCK_SIZE < warm["usage"]["prompt_tokens_details"]["cached_tokens"] <= common
        messages.append({"role": "assistant", "content": "the fox"})
        before = prompt
        ends.add(len(prompt) % BLOCK_SIZE)
    assert len(ends) > 12  # so some generation prompts lay across a block's end
