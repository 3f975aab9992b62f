"""What the dialect's tests share."""

import json

import httpx
from pydantic import TypeAdapter

from kserve_llm.api.openai.routes import ROUTES

HELLO = [{"role": "user", "content": "hello world"}]
WEATHER = {
    "name": "weather",
    "description": "The weather in a city",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


def say(text, **arguments):
    """Request fields under which the tiny model writes `text`."""
    return {"logits_processors": [{"name": "Script", "arguments": {"text": text, **arguments}}], "temperature": 0}


def call_text(*cities):
    calls = (json.dumps({"name": "weather", "arguments": {"city": city}}) for city in cities)
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)


def post(server, path, **body):
    """The reply, or a stream's events, after checking them against the route's published types."""
    response = httpx.post(server.url + path, json=body, timeout=300)
    assert response.status_code == 200, response.text
    route = next(route for route in ROUTES if path in route.paths)
    if not body.get("stream"):
        TypeAdapter(route.response).validate_json(response.content, strict=True, extra="forbid")
        return response.json()
    payloads = [block.partition("data: ")[2] for block in response.text.split("\n\n")[:-1]]
    assert (payloads[-1] == "[DONE]") == ("completions" in path)
    events = [json.loads(payload) for payload in payloads if payload != "[DONE]"]
    TypeAdapter(list[route.event]).validate_python(events, strict=True, extra="forbid")
    return events


def refusal(server, path, status=400, **body):
    response = httpx.post(server.url + path, json=body, timeout=300)
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json"), response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def rendered(server, **body):
    """A chat as the model sees it."""
    return post(server, "/detokenize", tokens=post(server, "/tokenize", **body)["tokens"])["prompt"]
