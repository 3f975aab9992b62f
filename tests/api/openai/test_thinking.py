"""Thinking and strict tools, in chats and in responses alike."""

import json

import httpx
import pytest

from tests.api.openai.kit import HELLO, post, say

CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
THINKS = say("<think>hmmmmmmm</think>\n\nwait")
TAG = {"name": "tag", "parameters": {"properties": {"tags": {"type": "array", "uniqueItems": True}}}}


def answer(server, path, **fields):
    """The thinking, its tokens, and the prompt's tokens."""
    if path == CHAT:
        reply = post(server, path, messages=HELLO, max_tokens=60, **fields)
        thought, usage = reply["choices"][0]["message"].get("reasoning", ""), reply["usage"]
        return thought, usage["completion_tokens_details"]["reasoning_tokens"], usage["prompt_tokens"]
    reply = post(server, path, input=HELLO, max_output_tokens=60, **fields)
    thought = "".join(item["content"][0]["text"] for item in reply["output"] if item["type"] == "reasoning")
    return thought, reply["usage"]["output_tokens_details"]["reasoning_tokens"], reply["usage"]["input_tokens"]


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
@pytest.mark.parametrize("budget", [{"thinking_token_budget": 3}, {"reasoning": {"max_tokens": 3}}])
def test_a_budget_cuts_the_thinking_and_its_count(server, path, budget):
    free, free_tokens, _ = answer(server, path, thinking_token_budget=-1, **THINKS)
    cut, cut_tokens, _ = answer(server, path, **budget, **THINKS)
    assert (free, cut, free_tokens - cut_tokens) == ("hmmmmmmm", "hmm", 5)


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("strict", [False, True])
def test_what_is_not_enforced_is_named_and_checked_under_strict(server, path, stream, strict):
    tool = TAG | {"strict": strict}
    body = {"messages": HELLO, "tools": [{"function": tool}]} if path == CHAT else {"input": "a", "tools": [tool]}
    body |= say(f"<tool_call>\n{json.dumps({'name': 'tag', 'arguments': {'tags': [1, 1]}})}\n</tool_call>")
    response = httpx.post(server.url + path, json=body | {"stream": stream}, timeout=300)
    assert response.headers["x-unenforced-keywords"] == "tag:uniqueItems"
    assert (response.status_code == 424 or "event: error" in response.text) == strict
    if stream and path == RESPONSES:
        assert ("response.failed" in response.text, "response.completed" in response.text) == (strict, not strict)
