"""The dialect on the wire: its events, its limits and its errors."""

import asyncio
import contextlib
import itertools
from types import SimpleNamespace

import httpx
import pytest

from kserve_llm.api.anthropic import routes
from tests.api.anthropic.kit import HELLO, WEATHER, error_of, post, saying, send
from tests.support.scripted import call_text
from tests.support.server import KEYS, wait_for

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
CALL = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {}}


def user(*content):
    return {"messages": [{"role": "user", "content": list(content)}]}


def test_the_order_of_events(scripted_server):
    messages = saying(f"<think>\nIt is cold.\n</think>\n\nI will look.\n{call_text('weather', {'city': 'Oslo'})}")
    options = {"messages": messages, "tools": [WEATHER], "thinking": {"type": "adaptive"}}
    post(scripted_server, **options)
    events = [each for each in post(scripted_server, **options, stream=True) if each["type"] != "ping"]
    steps = [(each.get("delta", {}).get("type", each["type"]), each.get("index")) for each in events]
    assert [step for step, _ in itertools.groupby(steps)] == [
        ("message_start", None),
        *((kind, 0) for kind in ("content_block_start", "thinking_delta", "signature_delta", "content_block_stop")),
        *((kind, 1) for kind in ("content_block_start", "text_delta", "content_block_stop")),
        *((kind, 2) for kind in ("content_block_start", "input_json_delta", "content_block_stop")),
        ("message_delta", None),
        ("message_stop", None),
    ]
    first, last = events[0]["message"]["usage"], events[-2]["usage"]
    assert first["cache_read_input_tokens"] == last["cache_read_input_tokens"] > 0
    assert first["input_tokens"] == last["input_tokens"] > 0


async def test_a_stream_has_pings_until_its_first_token(monkeypatch):
    async def generation():
        yield await prompt_is_read

    monkeypatch.setattr(routes, "PING_SECONDS", 0)
    prompt_is_read = asyncio.Future()
    stream = routes.stream_events(generation(), SimpleNamespace(events=lambda chunks: chunks))
    assert [await anext(stream), await anext(stream)] == [b'event: ping\ndata: {"type":"ping"}\n\n'] * 2
    prompt_is_read.set_result([{"type": "message_stop"}])
    assert [write async for write in stream][-1].startswith(b"event: message_stop\n")


def test_max_tokens_gives_way_to_the_context_and_a_prompt_does_not(tiny_server):
    def of_length(tokens):
        messages = [{"role": "user", "content": "x" * 100}]
        counted = send(tiny_server, "/v1/messages/count_tokens", messages=messages).json()["input_tokens"]
        return {"messages": [{"role": "user", "content": "x" * (tokens - counted + 100)}], "max_tokens": 32000}

    for length in (2040, 2047):
        reply = post(tiny_server, **of_length(length), ignore_eos=True)
        assert (reply["stop_reason"], reply["usage"]["output_tokens"]) == ("max_tokens", 2048 - length)
    for length, stream in ((2048, False), (3000, True)):
        message = error_of(send(tiny_server, **of_length(length), stream=stream), 400, "invalid_request_error")
        assert message == f"prompt is too long: {length} tokens > 2047 maximum"
    assert error_of(send(tiny_server, **of_length(300_000)), 400, "invalid_request_error").startswith("prompt is too")


def test_the_operators_default_does_not_replace_max_tokens(guarded_server):
    reply = post(guarded_server, key=KEYS[0], messages=HELLO, max_tokens=7, ignore_eos=True)
    assert reply["usage"]["output_tokens"] == 7


def test_an_adapter_answers_as_it_does_in_a_chat(full_server):
    body = {"model": "pirate", "messages": HELLO, "max_tokens": 12, "temperature": 0}
    chat = httpx.post(f"{full_server.url}/v1/chat/completions", json=body, timeout=300).json()
    reply = post(full_server, **body)
    assert (reply["model"], reply["content"][0]["text"]) == ("pirate", chat["choices"][0]["message"]["content"])
    assert reply["content"] != post(full_server, **body | {"model": "tiny"})["content"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (user(IMAGE), "`messages` must hold no image: this model takes only text"),
        (user({"type": "document"}), "`messages.0.content.0` has the type 'document'"),
        (user({"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}), "must hold no image"),
        (user({"type": "x" * 5000}), "has the type 'xxx"),
        (user({"text": "Hello"}), "`messages.0.content.0` has no type"),
        (user({"type": "text"}), "`messages.0.content.0.text` is required"),
        (user(CALL), "`messages.0` has a tool_use block, so its role must be assistant"),
        ({"messages": [HELLO[0] | {"clear_at": "next_user_message"}]}, "so its role must be system"),
        ({"system": [IMAGE]}, "`system.0` has the type 'image'"),
        ({"messages": None}, "`messages` is required"),
        ({"messages": []}, "`messages`"),
        ({"messages": [{"role": "tool", "content": ""}]}, "`messages.0.role` must be"),
        ({"max_tokens": -1}, "`max_tokens` must be from 0"),
        ({"max_token": 5}, "`max_token`"),
        ({"stop_sequences": ["a" * 2000]}, "`stop_sequences` must hold at most 1024"),
        ({"stop_sequences": ["a"], "stop": "b"}, "`stop` cannot be combined with `stop_sequences`"),
        ({"thinking": {"type": "enabled", "budget_tokens": -1}}, "`thinking.budget_tokens` must be"),
        ({"tools": [{"type": "bash_20250124"}, {"name": "a b"}]}, "`tools.1.name` must be"),
        ({"tools": [{"type": "function", "function": WEATHER}]}, "`tools.0` is in OpenAI's form"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool"}}, "`tool_choice` must have a `name`"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "time"}}, "`tool_choice` names 'time'"),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"type": 5}}}},
            "`output_config.format.schema`",
        ),
        ({"output_format": {"type": "json_schema", "schema": {}}, "guided_regex": "a"}, "with `output_format`"),
        ({"mcp_servers": [{"type": "url", "name": "files"}]}, "`mcp_servers` is not supported"),
        ({"thread": {"type": "create"}}, "`thread` is not supported"),
    ],
)
def test_refusals_name_the_field(scripted_server, fields, words):
    response = send(scripted_server, **{"messages": HELLO, "stream": True} | fields)
    message = error_of(response, 400, "invalid_request_error")
    assert words in message
    assert len(message) < 400


def test_counting_refuses_in_the_same_words(scripted_server):
    tools = [{"type": "bash_20250124"}, {"name": "a b"}]
    response = send(scripted_server, "/v1/messages/count_tokens", messages=HELLO, tools=tools)
    assert error_of(response, 400, "invalid_request_error").startswith("`tools.1.name` must be")


def test_errors_from_before_the_route(guarded_server):
    url, keyed = f"{guarded_server.url}/v1/messages", {"x-api-key": KEYS[0]}
    error_of(httpx.post(url, json={}), 401, "authentication_error")
    error_of(httpx.post(f"{url}/batches", json={}), 401, "authentication_error")
    error_of(httpx.post(f"{url}/batches", json={}, headers=keyed), 404, "not_found_error")
    error_of(httpx.get(url, headers=keyed), 405, "invalid_request_error")
    error_of(httpx.post(url, content=b"{", headers=keyed), 400, "invalid_request_error")
    error_of(httpx.post(url, content=b" " * 300_000, headers=keyed), 413, "request_too_large")


def test_a_full_queue_is_an_overload_and_leaving_frees_it(guarded_server):
    body = {"messages": HELLO, "max_tokens": 200, "ignore_eos": True, "stream": True, "logits_processors": ["Slow"]}
    with contextlib.ExitStack() as streams:
        for _ in range(4):
            opening = httpx.stream(
                "POST", f"{guarded_server.url}/v1/messages", json=body, headers={"x-api-key": KEYS[0]}
            )
            assert streams.enter_context(opening).status_code == 200
        response = send(guarded_server, key=KEYS[0], **body)
        assert "--max_queue" in error_of(response, 529, "overloaded_error")
        assert response.headers["retry-after"] == "1"
    wait_for(lambda: send(guarded_server, key=KEYS[0], messages=HELLO, max_tokens=1).is_success, "a free place")
    assert "never retrieved" not in guarded_server.log()
