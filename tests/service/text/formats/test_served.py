"""Thinking and strict calls on a real server, whose model writes what it is told to."""

import json
import subprocess
import sys

import httpx
import pytest

from tests.support.shared import shared_file

TAG = {"type": "object", "properties": {"ids": {"type": "array", "uniqueItems": True}}}


def chat(server, text, **fields):
    script = [{"name": "Script", "arguments": {"text": text}}]
    body = {"messages": [{"role": "user", "content": "say"}], "max_tokens": 200, "logits_processors": script}
    return httpx.post(f"{server.url}/v1/chat/completions", json=body | fields, timeout=100)


def test_thinking_is_counted_and_is_not_cut_by_stop_strings(full_server):
    reply = chat(full_server, "<think>xSTOPx</think>yySTOPz", stop=["STOP"]).json()
    (choice,) = reply["choices"]
    assert (choice["message"]["reasoning"], choice["message"]["content"]) == ("xSTOPx", "yy")
    assert choice["finish_reason"] == "stop"
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 6


@pytest.mark.parametrize("constraint", [{}, {"guided_regex": "y+"}])
def test_a_thinking_budget_ends_the_thought_and_the_answer_follows(full_server, constraint):
    # The script skips a character for each one that is forced, and the closing marker has eight.
    reply = chat(full_server, f"<think>{'x' * (5 + 8)}yyy", thinking_token_budget=5, **constraint).json()
    message = reply["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("xxxxx", "yyy")
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 5


@pytest.mark.parametrize(("ids", "strict", "status"), [([1, 1], False, 200), ([1, 2], True, 200), ([1, 1], True, 424)])
def test_only_a_strict_call_that_does_not_fit_fails(full_server, ids, strict, status):
    tools = [{"type": "function", "function": {"name": "tag", "parameters": TAG, "strict": strict}}]
    text = f"<tool_call>\n{json.dumps({'name': 'tag', 'arguments': {'ids': ids}})}\n</tool_call>"
    whole, streamed = (chat(full_server, text, tools=tools, stream=stream) for stream in (False, True))
    assert whole.status_code == status
    assert streamed.headers["x-unenforced-keywords"] == "tag:uniqueItems"
    for response in (whole, streamed):
        assert ("`uniqueItems` fails" in response.text) == (status == 424)
        assert ('"finish_reason":"tool_calls"' in response.text) == (status == 200)


def test_the_summary_names_the_format(full_server):
    assert "format   prompted" in full_server.log()


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_scripted_chats_of_real_templates():
    chats = sorted(shared_file("data/chats").glob("*.jsonl"))
    result = subprocess.run([sys.executable, shared_file("tools/replay.py"), *chats], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
