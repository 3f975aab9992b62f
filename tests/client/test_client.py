"""The Python client against a real server. Each test runs with the sync client and with the async one."""

import asyncio
import dataclasses
import datetime
import http.server
import inspect
import subprocess
import sys
import threading
from typing import Literal

import httpx
import pytest
from pydantic import BaseModel, Field, field_validator

from kserve_llm import client as package
from kserve_llm.api.v2.schemas import GenerateParameters
from kserve_llm.client import (
    AccessError,
    AsyncClient,
    Client,
    DeadlineError,
    GenerationError,
    InvalidRequestError,
    NotFoundError,
    OutputError,
    OverloadedError,
    Reply,
    TransportError,
    UnavailableError,
)
from kserve_llm.client.output import Output
from tests.support.server import KEYS, wait_for
from tests.support.shared import ROOT

PROMPT = "this is a test of the"
GREEDY = {"max_tokens": 12, "temperature": 0}
EVENT = (
    'data: {"text_output": "a", "model_name": "m", "model_version": "1",'
    ' "token": {"id": 1, "text": "a", "logprob": -1, "special": false}}\r\n\r\n'
)


@pytest.fixture(scope="module")
def server(full_server):
    return full_server


class Blocking:
    """An `AsyncClient` that is called like a `Client`."""

    def __init__(self, runner, client):
        self.runner, self.client = runner, client

    def __getattr__(self, name):
        return lambda *args, **options: self.runner.run(getattr(self.client, name)(*args, **options))

    def stream(self, *args, **options):
        events = self.client.stream(*args, **options)

        async def wait(step):
            return await step

        try:
            while event := self.runner.run(wait(anext(events, None))):
                yield event
        finally:
            self.runner.run(wait(events.aclose()))


@pytest.fixture(params=["sync", "async"])
def connect(request):
    clients = []
    with asyncio.Runner() as runner:

        def connect(url, *args, api_key=f"{KEYS[0]}\n", **options):
            kind = Client if request.param == "sync" else AsyncClient
            client = kind(url, *args, api_key=api_key, **options)
            clients.append(client if kind is Client else Blocking(runner, client))
            return clients[-1]

        yield connect
        for client in clients:
            client.close()


@pytest.fixture
def client(connect, server):
    return connect(server.url)


def test_generate_and_stream(client, server):
    body = {"text_input": PROMPT, "parameters": GREEDY}
    expected = httpx.post(f"{server.url}/v2/models/tiny/generate", json=body).json()["text_output"]
    reply = client.generate(PROMPT, **GREEDY, top_logprobs=2, prompt_logprobs=0)
    assert (reply.text, reply.model_name, reply.details.finish_reason) == (expected, "tiny", "length")
    assert [token.top_logprobs[0].id for token in reply.details.tokens] == [token.id for token in reply.details.tokens]
    assert len(reply.details.prompt_logprobs) == reply.details.prompt_tokens
    assert Reply.model_validate_json(reply.model_dump_json()) == reply
    events = list(client.stream(PROMPT, **GREEDY))
    assert "".join(event.text for event in events) == expected
    assert [event.details and event.details.generated_tokens for event in events] == [None] * 11 + [12]


def test_any_text_survives_a_stream(client):
    text = "🦊\u2028\x85\r\n\ndata: \x0b鬱"
    assert "".join(event.text for event in client.stream(PROMPT, guided_choice=[text], max_tokens=64)) == text


def test_leaving_a_stream_stops_the_work(client, server):
    series = 'kserve_llm_finished_sequences_total{finish_reason="cancelled"'
    before = server.metric(series)

    def cancelled():  # on a busy machine, a reply may end before the server hears of the leaving
        events = client.stream(PROMPT, max_tokens=2000, ignore_eos=True)
        next(events)
        events.close()
        return server.metric(series) > before

    assert wait_for(cancelled, "a cancelled sequence")


def test_adapters(connect, client, server):
    assert client.ready()
    assert [(model.name, model.version) for model in client.models()] == [
        ("tiny", "1"),
        ("pirate", "1"),
        ("tuned", "2"),
    ]
    client.unload_adapter("tuned")  # other tests have used it, and left other adapters resident
    others = server.metric("kserve_llm_resident_adapters")
    client.load_adapter("tuned")
    assert server.metric("kserve_llm_resident_adapters") == others + 1
    named = connect(f"{server.url}/", "tuned").generate(PROMPT, **GREEDY)
    assert (named.model_name, named.model_version) == ("tuned", "2")
    assert named.text == client.generate(PROMPT, **GREEDY, adapter_id="tuned", adapter_version=2).text
    assert named.text != client.generate(PROMPT, **GREEDY).text
    client.unload_adapter("tuned")
    wait_for(lambda: server.metric("kserve_llm_resident_adapters") == others, "the adapter to leave")


@dataclasses.dataclass
class Point:
    side: Literal["left", "right"]


class Shape(BaseModel):
    corners: list[Point] = Field(min_length=2, max_length=3)
    size: int = Field(ge=1, le=9)


def test_parse_pydantic(client):
    shape = client.parse(PROMPT, Shape, seed=1)
    assert isinstance(shape, Shape)
    assert isinstance(shape.corners[1], Point)
    assert client.parse(PROMPT, Literal["yes", 7]) in ("yes", 7)
    assert client.parse(PROMPT, {"const": [1, None]}) == [1, None]


def test_only_keys_that_pydantic_would_drop_are_forbidden():
    class Tree(BaseModel, extra="allow"):
        shape: Shape
        counts: dict[str, int]
        children: list["Tree"]

    described = Output.of(Tree).parameters["schema"]["$defs"]
    open_to_more = {name: schema["additionalProperties"] for name, schema in described.items()}
    assert open_to_more == {"Tree": True, "Shape": False, "Point": False}
    assert described["Tree"]["properties"]["counts"]["additionalProperties"] == {"type": "integer"}


def test_parse_outlines(client):
    from outlines import types

    assert client.parse(PROMPT, types.JsonSchema({"type": "array", "const": [1, None]})) == [1, None]
    assert client.parse(PROMPT, types.Choice([1, 2])) in (1, 2)
    assert client.parse(PROMPT, types.CFG('start: "(" "a" ")"')) == "(a)"
    assert client.parse(PROMPT, "a.b c-" + types.either("x", "y").exactly(1)) in ("a.b c-x", "a.b c-y")
    assert isinstance(client.parse(PROMPT, types.integer, seed=1), int)
    assert isinstance(client.parse(PROMPT, types.number, seed=1), float)
    assert isinstance(client.parse(PROMPT, types.boolean), bool)
    assert isinstance(client.parse(PROMPT, types.time, seed=1), datetime.time)


def test_parse_never_returns_a_wrong_value(client):
    class Picky(BaseModel):
        ok: bool

        @field_validator("ok")
        @classmethod
        def refuse(cls, ok):
            raise ValueError("never good enough")

    with pytest.raises(OutputError, match="max_tokens") as cut:
        client.parse(PROMPT, {"const": 123456}, max_tokens=3)
    assert cut.value.text == "123"
    with pytest.raises(OutputError, match="never good enough"):
        client.parse(PROMPT, Picky)
    with pytest.raises(InvalidRequestError, match="cannot be combined"):
        client.parse(PROMPT, Shape, guided_regex="a")


def test_every_call_carries_the_key(connect, guarded_server):
    client = connect(guarded_server.url)
    assert client.generate(PROMPT, **GREEDY).text == "".join(event.text for event in client.stream(PROMPT, **GREEDY))
    assert [model.name for model in client.models()] == ["tiny"]
    for call in (client.load_adapter, client.unload_adapter):
        with pytest.raises(AccessError, match="--enable_adapter_routes"):
            call("tuned")


def test_the_servers_errors(connect, client, server, guarded_server):
    for error, caller, parameters, status in [
        (InvalidRequestError, client, {"top_p": 2}, 422),
        (InvalidRequestError, client, {"max_token": 2}, 422),
        (NotFoundError, connect(server.url, "a/b?c"), {}, 404),
        (AccessError, connect(guarded_server.url, api_key=None), {}, 401),
    ]:
        with pytest.raises(error) as whole:
            caller.generate(PROMPT, **parameters)
        with pytest.raises(error) as streamed:
            list(caller.stream(PROMPT, **parameters))
        assert whole.value.status == streamed.value.status == status
        assert whole.value.request_id != streamed.value.request_id
    events = client.stream(PROMPT, logits_processors=["Failing"], ignore_eos=True)
    assert all(next(events) for _ in range(3))
    with pytest.raises(GenerationError, match="Failing"):
        next(events)


@pytest.fixture
def proxy():
    """Answers with given bytes, as something between the client and the server might; with None, not at all."""
    over = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            over.wait() if listener.answer is None else self.wfile.write(listener.answer.encode())

        do_GET = do_POST

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        listener.url = f"http://127.0.0.1:{listener.server_port}"
        threading.Thread(target=listener.serve_forever, args=[0.01]).start()
        yield listener
        over.set()
        listener.shutdown()


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (f"HTTP/1.1 200 OK\r\n\r\n: ping\r\n\r\n{EVENT}", TransportError),
        (f"HTTP/1.1 200 OK\r\n\r\n{EVENT[:40]}", TransportError),
        (f"HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\n{EVENT}", TransportError),
        ("HTTP/1.1 200 OK\r\n\r\n<html>Sign in</html>", TransportError),
        ("HTTP/1.1 302 Found\r\nLocation: /login\r\n\r\n", TransportError),
        ("HTTP/1.1 502 Bad Gateway\r\n\r\n<html>", UnavailableError),
        ("HTTP/1.1 429 Too Many\r\nRetry-After: 7\r\n\r\n[]", OverloadedError),
        ("", TransportError),
        (None, DeadlineError),
    ],
)
def test_a_broken_answer_raises(connect, proxy, answer, error):
    proxy.answer = answer
    client = connect(proxy.url, timeout=httpx.Timeout(60, read=0.05 if answer is None else 60))
    with pytest.raises(error):
        client.generate(PROMPT)
    with pytest.raises(error) as raised:
        list(client.stream(PROMPT))
    assert raised.value.retry_after == (7 if error is OverloadedError else None)


def test_not_ready(connect, proxy):
    proxy.answer = "HTTP/1.1 503 Unavailable\r\n\r\n"
    assert connect(proxy.url).ready() is False


def test_the_two_clients_match_each_other_and_the_server():
    def methods(kind):
        public = (name for name in vars(kind) if name == "__init__" or not name.startswith("_"))
        return {name: inspect.signature(getattr(kind, name)).parameters for name in public}

    assert methods(Client) == methods(AsyncClient)
    assert package.Parameters.__annotations__.keys() <= GenerateParameters.model_fields.keys()


def test_importing_it_loads_nothing_heavy():
    script = "import sys, kserve_llm.client; print({'torch', 'kserve', 'outlines', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "set()\n"


def test_the_example(tiny_server):
    command = [sys.executable, "-m", "examples.v2_client", tiny_server.url]
    assert b"\nReview(sentiment=" in subprocess.check_output(command, cwd=ROOT)
