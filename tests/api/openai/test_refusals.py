import httpx
import openai
import pytest
from pydantic import TypeAdapter

from kserve_llm.api.openai.routes import ROUTES
from tests.api.openai.kit import HELLO, post, refusal

BODIES = {"completions": {"prompt": "a"}, "chat/completions": {"messages": HELLO}, "responses": {"input": "a"}}


def tool(**function):
    return {"tools": [{"type": "function", "function": function}]}


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        *((route, {"temperature": -1}, "temperature") for route in BODIES),
        *((route, {"temprature": 1}, "temprature") for route in BODIES),
        *((route, {"audio": {"voice": "alloy"}}, "audio") for route in BODIES),
        *((route, {"metadata": 5}, "metadata") for route in BODIES),
        ("completions", {"prompt": None}, "prompt"),
        ("completions", {"prompt": []}, "prompt"),
        ("completions", {"prompt": [1, 10**6]}, "prompt"),
        ("completions", {"prompt": [True]}, "prompt.0"),
        ("completions", {"logprobs": 21}, "logprobs"),
        ("completions", {"logprobs": 21, "echo": True}, "logprobs"),
        ("completions", {"best_of": 3}, "best_of"),
        ("completions", {"suffix": "end"}, "suffix"),
        ("completions", {"n": 0}, "n"),
        ("completions", {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ("completions", {"logit_bias": {"fox": 1}}, "logit_bias.fox"),
        ("completions", {"prompt_logprobs": 1}, "prompt_logprobs"),
        ("chat/completions", {"messages": []}, "messages"),
        ("chat/completions", {"messages": [{"role": "robot"}]}, "messages.0.role"),
        ("chat/completions", {"messages": [{"role": "user", "content": "a " * 3000}]}, "messages"),
        ("chat/completions", {"max_completion_tokens": 5000}, "max_completion_tokens"),
        ("chat/completions", {"top_logprobs": 2}, "top_logprobs"),
        ("chat/completions", {"reasoning_effort": "hgih"}, "reasoning_effort"),
        ("chat/completions", {"modalities": ["audio"]}, "modalities.0"),
        ("chat/completions", {"tool_choice": "required"}, "tool_choice"),
        ("chat/completions", tool(name="a b"), "tools[0].function.name"),
        ("chat/completions", tool(name="f", parameters={"abc": "def"}), "tools[0].function.parameters"),
        ("chat/completions", {"response_format": {"type": "yaml"}}, "response_format.type"),
        ("responses", {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("responses", {"input": []}, "input"),
        ("responses", {"input": [{"type": "compaction", "id": "x"}]}, "input.0"),
        ("responses", {"max_output_tokens": 5000}, "max_output_tokens"),
        ("responses", {"tools": [{"type": "functoin", "name": "f"}]}, "tools.0"),
        ("responses", {"tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ("responses", {"tools": [{"type": "web_search"}, {"type": "function", "name": "a b"}]}, "tools.1.name"),
        ("responses", {"conversation": "conv_1"}, "conversation"),
        ("responses", {"max_tokens": 1}, "max_tokens"),
        ("responses", {"reasoning": {"effort": 3}}, "reasoning.effort"),
        ("responses", {"text": {"format": {"type": "json_object"}}, "guided_regex": "a"}, "guided_regex"),
    ],
)
def test_a_bad_stream_request_gets_a_400_that_names_the_field(server, route, fields, param):
    error = refusal(server, f"/v1/{route}", **BODIES[route] | fields, stream=True)
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert error["message"].startswith(f"`{param}` ")


@pytest.mark.parametrize("route", BODIES)
def test_annotations_and_values_with_no_effect_change_nothing(server, route):
    idle = {"user": "u", "metadata": {"a": "b"}, "store": False, "service_tier": "auto", "prompt_cache_key": "k"}
    idle |= {"stop": [], "presence_penalty": 0, "top_k": -1, "stream_options": None, "audio": None}
    plain = BODIES[route] | {"seed": 3, "max_output_tokens" if route == "responses" else "max_tokens": 8}
    first, second = (post(server, f"/v1/{route}", **body) for body in (plain, plain | idle))
    if route == "responses":
        assert first["output"][0]["content"] == second["output"][0]["content"]
    else:
        assert first["choices"] == second["choices"]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/tokenize"])
@pytest.mark.parametrize("body", [b"", b"{", b"[]"])
def test_a_body_that_is_no_object(server, path, body):
    response = httpx.post(server.url + path, content=body)
    assert (response.status_code, response.json()["error"]["message"][:8]) == (400, "the body")


def test_an_unknown_model_is_a_404_that_lists_the_names(client):
    with pytest.raises(openai.NotFoundError, match=r"tiny, gpt-3\.5-turbo-instruct, pirate") as caught:
        client.chat.completions.create(model="gpt-4", messages=HELLO, stream=True)
    assert caught.value.code == "model_not_found"


def test_every_field_has_a_description():
    kinds = [kind for route in ROUTES for kind in (route.request, route.response, route.event) if kind]
    schemas = TypeAdapter(tuple[*kinds]).json_schema()["$defs"]
    fields = {(name, key): field for name, each in schemas.items() for key, field in each.get("properties", {}).items()}
    assert len(fields) > 300
    assert [place for place, field in fields.items() if "description" not in field] == []
