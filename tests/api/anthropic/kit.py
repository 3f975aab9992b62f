"""What the dialect's tests share."""

import json

import httpx
from pydantic import TypeAdapter

from kserve_llm.api.anthropic.errors import AnthropicError
from kserve_llm.api.anthropic.replies import MessageEvent, OutputMessage
from tests.support.scripted import KEY, logged_request, script

WEATHER = {
    "name": "weather",
    "description": "The weather in a city",
    "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
HELLO = [{"role": "user", "content": "Hello"}]


def saying(*replies):
    """Messages under which the scripted model writes `replies`."""
    return [{"role": "user", "content": script(*replies)}]


def send(server, path="/v1/messages", key=KEY, **body):
    return httpx.post(server.url + path, json=body, headers={"x-api-key": key}, timeout=300)


def post(server, **body):
    """The reply, or a stream's events, after checking them against the published types."""
    response = send(server, **body)
    assert response.status_code == 200, response.text
    if not body.get("stream"):
        return TypeAdapter(OutputMessage).validate_json(response.content, strict=True, extra="forbid")
    events = []
    for block in response.text.split("\n\n")[:-1]:
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return TypeAdapter(list[MessageEvent]).validate_python(events, strict=True, extra="forbid")


def error_of(response, status, kind):
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json"), response.text
    error = AnthropicError.model_validate_json(response.content, extra="forbid").error
    assert error.type == kind
    return error.message


def prompt_of(server, **body):
    """A request as the model sees it."""
    response = send(server, max_tokens=1, **body)
    assert response.status_code == 200, response.text
    return logged_request(server, response)["prompts"][0]
