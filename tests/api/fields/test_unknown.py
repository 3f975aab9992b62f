"""On the OpenAI routes an unknown field is dropped and named, unless dropping it would change the reply."""

import httpx
import pytest

from kserve_llm.api.fields.unknown import validated_leniently
from kserve_llm.api.openai.chat import ChatRequest
from kserve_llm.api.openai.responses.request import ResponseRequest
from kserve_llm.errors import InvalidRequest
from tests.api.openai.kit import HELLO, WEATHER
from tests.support.server import KEYED, ORIGIN, wait_for

CHAT = "/v1/chat/completions"
PLAIN = {"messages": HELLO, "max_tokens": 4, "seed": 1}


def ask(server, path=CHAT, headers=None, **body):
    return httpx.post(server.url + path, json=body, headers=headers, timeout=300)


@pytest.mark.parametrize("stream", [False, True])
def test_unknown_fields_at_any_depth_change_nothing_and_are_named(tiny_server, stream):
    part = {"type": "text", "text": "hello world", "novel": 1}
    novel = {"messages": [{"role": "user", "content": [part], "mood": "glad"}], "zeal": {"a": 1}, "unset": None}
    novel |= {"stream_options": {"glitter": True}, "response_format": {"type": "text", "tint": "mint"}}
    response = ask(tiny_server, **PLAIN | novel, stream=stream)
    names = {
        "zeal",
        "messages.*.mood",
        "messages.*.content.*.novel",
        "stream_options.glitter",
        "response_format.tint",
    }
    assert (response.status_code, set(response.headers["x-ignored-fields"].split(", "))) == (200, names)
    wait_for(lambda: f'ignored="{response.headers["x-ignored-fields"]}"' in tiny_server.log(), "the log's line")
    if not stream:
        plain = ask(tiny_server, **PLAIN)
        assert (response.json()["choices"], "x-ignored-fields" in plain.headers) == (plain.json()["choices"], False)


def test_the_names_are_escaped_and_bounded(tiny_server):
    response = ask(tiny_server, **PLAIN, **{"é\r\nSet-Cookie: a,b": 1})
    assert response.headers["x-ignored-fields"] == "%C3%A9%0D%0ASet-Cookie: a%2Cb"
    listed = ask(tiny_server, **PLAIN, **{f"{index}{'🦊' * 500}": 1 for index in range(200)}).headers[
        "x-ignored-fields"
    ]
    assert (len(listed), listed[-3:]) == (1024, "...")
    many = [HELLO[0] | {f"x{index}": 1} for index in range(300)]
    assert "at most 256 different unknown fields" in ask(tiny_server, messages=many).text


def test_a_browser_may_read_the_headers(guarded_server):
    response = ask(guarded_server, headers=KEYED | {"origin": ORIGIN}, **PLAIN)
    assert "X-Ignored-Fields, X-Unenforced-Keywords" in response.headers["access-control-expose-headers"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_token": 1}, "did you mean `max_tokens`"),
        ({"maxTokens": 1}, "did you mean `max_tokens`"),
        ({"temprature": 1}, "did you mean `temperature`"),
        ({"steram": True}, "did you mean `stream`"),
        ({"top-p": 1}, "did you mean `top_p`"),
        ({"tool": []}, "did you mean `tools`"),
        ({"messages": [{"role": "user", "contents": "a"}]}, "did you mean `content`"),
        ({"tools": [{"function": {"name": "f", "paramters": {}}}]}, "did you mean `parameters`"),
        ({"response_format": {"type": "json_object", "shema": {}}}, "did you mean `schema`"),
        ({"max_output_tokens": 1}, "the token limit"),
        ({"truncate": 1}, "is not a parameter of this route"),
        ({"adapter_id": "pirate"}, "name the adapter in `model`"),
        ({"audio": {"voice": "alloy"}}, "`audio` is not supported"),
        ({"num_beams": 4}, "no beam search"),
        ({"use_beam_search": True, "zeal": 1}, "`use_beam_search` is not supported"),
        ({"functions": [WEATHER]}, "use `tools`"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "function_call` is not supported"),
        ({"zeal": 1, "top_p": "high"}, "`top_p` must be a valid number"),
    ],
)
def test_a_misspelling_or_a_demand_is_still_refused(fields, message):
    with pytest.raises(InvalidRequest, match=message):
        validated_leniently(ChatRequest, {"messages": HELLO} | fields)


def test_a_long_name_that_only_starts_like_a_known_one_is_no_misspelling():
    assert validated_leniently(ChatRequest, {"messages": HELLO, "reasoning_format": "none"})[1] == ["reasoning_format"]


def test_a_demand_for_nothing_is_only_named():
    assert validated_leniently(ChatRequest, {"messages": HELLO, "functions": []})[1] == ["functions"]


def test_ids_metadata_and_hints_are_known_fields():
    hints = {"user": "u", "metadata": {"a": 1}, "prompt_cache_retention": "24h", "prompt_cache_options": {"ttl": "30m"}}
    chat = {"messages": HELLO, "reasoning_effort": "xhigh", "verbosity": "low", "prediction": {"content": "a"}}
    assert validated_leniently(ChatRequest, chat | hints)[1] == []
    response = {"input": "a", "reasoning": {"effort": "low", "summary": "detailed"}, "text": {"verbosity": "high"}}
    response |= {"context_management": [{"type": "compaction"}], "include": ["web_search_call.results"]}
    assert validated_leniently(ResponseRequest, response | hints | {"client_metadata": {}})[1] == []


def test_v2_and_tgi_stay_strict(tiny_server):
    for path, body in [
        ("/v2/models/tiny/generate", {"text_input": "a"}),
        ("/generate", {"inputs": "a"}),
        ("/tokenize", {"inputs": "a"}),
    ]:
        response = ask(tiny_server, path, **body, zeal=1)
        assert (response.status_code, "`zeal` is not a field" in response.text) == (422, True)


def test_strict_fields_refuses_them(bare_server):
    assert ask(bare_server, "/v1/completions", prompt="a", user="u").status_code == 200
    assert ask(bare_server, "/v1/completions", prompt="a", zeal=1).json()["error"]["param"] == "zeal"
