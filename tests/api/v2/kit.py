"""Small helpers for talking V2 to a test's server."""

import contextlib
import json

import httpx

from tests.support.server import wait_for

ENDLESS = {"max_tokens": 1500, "ignore_eos": True, "logits_processors": ["Slow"]}


@contextlib.contextmanager
def connect(server, **options):
    """A client whose relative paths are the model's, and whose `root` is the server's URL."""
    with httpx.Client(base_url=f"{server.url}/v2/models/{server.name}/", timeout=120, **options) as client:
        client.root = server.url
        yield client


def body(prompt="hello", **parameters):
    return {"text_input": prompt, "parameters": parameters}


def generate(client, prompt="hello", **parameters):
    response = client.post("generate", json=body(prompt, **parameters))
    assert response.status_code == 200, response.text
    return response.json()


def events_of(response):
    """Up to the end, or to where the body is cut."""
    with contextlib.suppress(httpx.RemoteProtocolError):
        for line in response.iter_lines():
            if line.startswith("data: "):
                yield json.loads(line.removeprefix("data: "))


def stream(client, prompt="hello", **parameters):
    with client.stream("POST", "generate_stream", json=body(prompt, **parameters)) as response:
        assert response.status_code == 200, response.read()
        assert response.headers["content-type"] == "text/event-stream; charset=utf-8"
        return list(events_of(response))


def joined(events):
    return "".join(event["text_output"] for event in events)


def scripted(ids, then_fail=False):
    return {"logits_processors": [{"name": "Script", "arguments": {"ids": ids, "fail": then_fail}}]}


def wait_for_load(server, running, waiting=0):
    names = ("vllm:num_requests_running", "vllm:num_requests_waiting")
    wait_for(lambda: [server.metric(name) for name in names] == [running, waiting], f"{running} and {waiting}")


def wait_until_idle(server):
    wait_for_load(server, 0)
    wait_for(lambda: server.metric("vllm:kv_cache_usage_perc") == 0, "every block to be free")
