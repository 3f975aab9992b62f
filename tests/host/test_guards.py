"""One server with everything turned on and every limit small: keys, CORS, JSON logs, traces, a short queue."""

import contextlib
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest

from tests.api.v2.kit import ENDLESS, body, connect, generate, stream, wait_for_load, wait_until_idle
from tests.host.kit import infer_request, logged, raw_connection, refusal, silence
from tests.support.server import KEYED, KEYS, ORIGIN, wait_for

LONG = ENDLESS | {"max_tokens": 900}
MAX_BODY = 256 * 1024


@pytest.fixture(scope="module")
def server(guarded_server):
    return guarded_server


@pytest.fixture
def client(server):
    with connect(server, headers=KEYED) as client:
        yield client


@pytest.fixture
def stub(server):
    from kserve.protocol.grpc.grpc_predict_v2_pb2_grpc import GRPCInferenceServiceStub

    with grpc.insecure_channel(server.grpc) as channel:
        stub = GRPCInferenceServiceStub(channel)
        stub.channel = channel
        yield stub


def raw_request(path, value):
    text = json.dumps(value)
    head = f"POST {path} HTTP/1.1\r\nHost: test\r\nX-API-Key: {KEYS[0]}\r\nContent-Length: {len(text)}\r\n\r\n"
    return (head + text).encode()


def test_every_route_but_the_probes_needs_a_key(server):
    from kserve_llm.api.routes import ROUTES

    routes = {(route.method, path) for route in ROUTES for path in route.paths}
    routes |= {("GET", path) for path in ("/v2", "/v2/models", "/metrics", "/openapi.json", "/nowhere")}
    routes |= {("POST", "/v1/models/tiny:predict"), ("POST", "/metrics"), ("GET", "/v2/models/other/ready")}
    opened = set()
    with httpx.Client(base_url=server.url, headers={"authorization": "Bearer wrong"}) as client:
        for method, template in routes:
            path = template.replace(":path", "").format(name="tiny", model="tiny", version=7, tenant="t", id="r")
            if client.request(method, path).status_code != 401:
                opened.add(f"{method} {path}")
    probes = ["/", "/health", "/ping", "/metrics", "/v2/health/live", "/v2/health/ready", "/playground"]
    assert opened == {f"GET {path}" for path in (*probes, "/v2/models/tiny/ready", "/v2/models/tiny/versions/7/ready")}


def test_keys_come_from_the_file_and_the_environment(server):
    def status(**headers):
        return httpx.get(f"{server.url}/v1/models", headers=headers).status_code

    assert [status(authorization=f"bearer {key}") for key in KEYS] == [200] * 3
    assert status(**{"x-api-key": KEYS[1]}) == 200
    assert {status(authorization=value) for value in ("Bearer", "Bearer # tenants", "Bearer first", KEYS[0])} == {401}
    response = httpx.get(f"{server.url}/v1/models")
    assert (response.json()["error"]["code"], response.headers["www-authenticate"]) == ("invalid_api_key", "Bearer")


def test_grpc_needs_a_key_too(stub):
    from kserve.protocol.grpc import grpc_predict_v2_pb2 as pb

    assert stub.ServerLive(pb.ServerLiveRequest()).live
    assert stub.ServerReady(pb.ServerReadyRequest()).ready
    assert stub.ModelReady(pb.ModelReadyRequest(name="tiny")).ready
    names = ("ServerMetadata", "ModelReady", "ModelMetadata", "ModelConfig", "ModelInfer", "ModelStreamInfer")
    for name in (*names, "RepositoryIndex", "RepositoryModelLoad", "RepositoryModelUnload"):
        call = stub.channel.stream_stream(f"/inference.GRPCInferenceService/{name}")
        assert refusal(lambda: list(call(iter([b""]))))[0] == "UNAUTHENTICATED"  # noqa: B023
    assert stub.ModelInfer(infer_request(), metadata=[*KEYED.items()]).model_version == "7"
    unload = pb.RepositoryModelUnloadRequest(model_name="tiny")
    assert refusal(lambda: stub.RepositoryModelUnload(unload, metadata=[*KEYED.items()]))[0] == "PERMISSION_DENIED"


def test_cors_admits_only_the_listed_origin(server):
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    for origin, allowed in ((ORIGIN, ORIGIN), ("https://other.example", None)):
        preflight = httpx.options(f"{server.url}/generate", headers=asking | {"origin": origin})
        refused = httpx.post(f"{server.url}/generate", headers={"origin": origin})
        assert [each.headers.get("access-control-allow-origin") for each in (preflight, refused)] == [allowed] * 2


def test_the_operators_settings_apply(client):
    reply = generate(client, details=True, ignore_eos=True)
    assert (reply["model_version"], reply["details"]["generated_tokens"]) == ("7", 3)
    assert len(stream(client, ignore_eos=True, max_tokens=5)) == 5
    assert client.get(f"{client.root}/playground").status_code == 404


@pytest.mark.parametrize("path", ["/v2/models/tiny/generate", "/v1/completions", "/v1/models/tiny:predict"])
def test_size_and_depth_are_limited_on_our_routes_and_kserves(client, path):
    for content, flag in [
        (b" " * (MAX_BODY + 1), "--max_body_size"),
        (iter([b" " * 1024] * 257), "--max_body_size"),
        (b"[" * 50_000 + b"]" * 50_000, "--max_json_depth"),
    ]:
        response = client.post(client.root + path, content=content)
        assert response.is_client_error
        assert flag in response.text


def test_grpc_waits_only_so_long_for_a_connection_or_a_call_that_says_nothing(server, stub):
    host, port = server.grpc.split(":")
    methods = ["/inference.GRPCInferenceService/ModelInfer", "/grpc.health.v1.Health/Check"]
    with socket.create_connection((host, port), timeout=60) as unspoken, silence() as nothing:
        calls = [stub.channel.stream_unary(method).future(nothing, timeout=60) for method in methods]
        late = ("DEADLINE_EXCEEDED", "the message must arrive within 4 s (--client_timeout)")
        assert [refusal(call.result) for call in calls] == [late] * 2
        while unspoken.recv(1000):  # gRPC's own greeting, and then the end
            pass
    for method in methods:
        for messages in ([], [b"\xff"]):
            call = stub.channel.stream_unary(method).future(iter(messages))
            assert refusal(call.result)[0] == "INVALID_ARGUMENT"


def test_grpc_has_the_same_limits(stub):
    def ask(*arguments, **parameters):
        return refusal(lambda: stub.ModelInfer(infer_request(*arguments, **parameters), metadata=[*KEYED.items()]))

    assert ask("a" * MAX_BODY)[0] == "RESOURCE_EXHAUSTED"
    assert "--max_json_depth" in ask(schema=json.loads("[" * 200 + "]" * 200))[1]
    assert ask(stop=["a"] * 65) == (
        "INVALID_ARGUMENT",
        "`stop` must hold at most 64 strings (--max_stop_sequences), got 65",
    )


def test_a_head_is_limited_but_not_the_body_that_follows_it(client):
    assert client.get("ready", headers={"x-large": "a" * 70_000}).status_code == 431
    padded = json.dumps(body()) + " " * 200_000
    for _ in range(3):
        assert client.post("generate", content=padded, headers={"x-large": "a" * 60_000}).status_code == 200


def test_trailers_are_limited_like_a_head(server):
    head = f"POST /generate HTTP/1.1\r\nHost: test\r\nX-API-Key: {KEYS[0]}\r\nTransfer-Encoding: chunked\r\n\r\n"
    with raw_connection(server) as connection, pytest.raises(ConnectionError):
        connection.sendall(f"{head}2\r\n{{}}\r\n0\r\n".encode() + (b"a: " + b"b" * 1019 + b"\r\n") * 32_768)


def test_a_reply_that_is_held_whole_is_limited(server, client, stub):
    many = {"max_tokens": 100, "ignore_eos": True, "logprobs": 20, "n": 4}
    scored = {"prompt": "fox " * 100, "max_tokens": 0, "echo": True, "logprobs": 20, "n": 4}
    tgi = {"max_new_tokens": 100, "ignore_eos_token": True, "top_n_tokens": 20, "best_of": 4, "do_sample": True}
    for path, value in [
        ("/v1/completions", {"prompt": "a", **many}),
        ("/v1/completions", scored),
        ("/generate", {"inputs": "a", "parameters": tgi}),
        ("/v2/models/tiny/generate_stream", body("fox " * 300, prompt_logprobs=20)),
    ]:
        response = client.post(client.root + path, json=value)
        assert (response.is_client_error, "--max_reply_tokens" in response.text) == (True, True)
        wait_until_idle(server)
    assert "--max_reply_tokens" in refusal(lambda: stub.ModelInfer(infer_request(**many), metadata=[*KEYED.items()]))[1]
    wait_until_idle(server)
    assert client.post(f"{client.root}/v1/completions", json=scored | {"stream": True}).text.count("text_offset") == 4
    assert len(stream(client, "fox " * 200, prompt_logprobs=20)[-1]["details"]["prompt_logprobs"]) == 202


def test_a_truncated_prompt_cannot_be_echoed_without_end(client, stub):
    prompt, echo = "a" * (MAX_BODY // 2), {"truncate": 5, "return_full_text": True}
    tgi = {"inputs": prompt, "parameters": echo | {"best_of": 3, "do_sample": True}}
    expected = f"`return_full_text` must repeat at most {MAX_BODY} characters"
    assert client.post(f"{client.root}/generate", json=tgi).json()["error"].startswith(expected)
    request = infer_request(prompt, n=3, **echo)
    assert refusal(lambda: stub.ModelInfer(request, metadata=[*KEYED.items()]))[1].startswith(expected)


def test_a_client_that_stalls_while_sending_is_dropped(server):
    request = raw_request("/generate", {"inputs": "hello"})
    with contextlib.ExitStack() as stack:
        silent, in_head, in_body = (stack.enter_context(raw_connection(server)) for _ in range(3))
        in_head.sendall(request[:30])
        in_body.sendall(request[:-3])
        assert silent.recv(100) == in_head.recv(100) == b""
        assert in_body.recv(100).startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize(
    ("method", "path", "status", "allow"),
    [
        ("GET", "/nowhere", 404, None),
        ("GET", "/v2/models/tiny/generate", 405, "POST"),
        ("DELETE", "/", 405, "GET, POST"),
        ("PUT", "/v2", 405, "GET"),
        ("GET", "/v1/chat/completions", 405, "POST"),
        ("POST", "/v1/embeddings", 400, None),
        ("POST", "/v1/models/tiny:predict", 422, None),
        ("POST", "/v2/repository/models/tiny/unload", 403, None),
    ],
)
def test_no_refusal_has_fastapis_shape(client, method, path, status, allow):
    response = client.request(method, client.root + path, json={})
    assert (response.status_code, response.headers.get("allow")) == (status, allow)
    assert isinstance(response.json()["error"], dict if path.startswith(("/v1/c", "/v1/e")) else str)
    assert "detail" not in response.json()


def test_a_full_queue_is_a_429_and_leaving_frees_everything(server, client, stub):
    cancelled = 'kserve_llm_finished_sequences_total{finish_reason="cancelled"'
    before, cancelled_before = server.metric("kserve_llm_generated_tokens_total"), server.metric(cancelled)
    overloaded = 'kserve_llm_errors_total{error_type="overloaded"'
    left_before, overloaded_before = server.log().count('"client_left": true'), server.metric(overloaded)
    with contextlib.ExitStack() as stack:
        for count, route in enumerate(["generate", "generate_stream"] * 2, 1):
            stack.enter_context(raw_connection(server)).sendall(raw_request(f"/v2/models/tiny/{route}", body(**LONG)))
            wait_for_load(server, min(count, 2), max(0, count - 2))
        response = client.post("generate_stream", json=body())
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        assert refusal(lambda: stub.ModelInfer(infer_request(), metadata=[*KEYED.items()]))[0] == "RESOURCE_EXHAUSTED"
    wait_until_idle(server)
    assert server.metric("kserve_llm_generated_tokens_total") - before < LONG["max_tokens"]
    assert server.metric(cancelled) - cancelled_before == 4
    assert server.metric(overloaded) - overloaded_before == 2
    wait_for(lambda: server.log().count('"client_left": true') - left_before == 4, "each to be logged")


def test_what_fits_the_context_but_not_the_cache_is_refused(client):
    response = client.post("generate", json=body(max_tokens=1500))
    assert response.status_code == 422
    assert "holds 1024" in response.json()["error"]
    assert generate(client, max_tokens=1020, ignore_eos=True, details=True)["details"]["generated_tokens"] == 1020


def test_truncating_requests_leave_their_neighbours_prompts_whole(client):
    def count(truncate):
        return generate(client, "fox " * 200, truncate=truncate, details=True, max_tokens=1)["details"]["prompt_tokens"]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(count, [5, None, 9] * 10)) == [5, 202, 9] * 10


def test_a_request_is_one_log_line_without_its_text(server, client):
    request = body("a secret prompt", seed=5, ignore_eos=True, stop=["secret"])
    assert client.post("generate", json=request, headers={"x-request-id": "r-1"}).headers["x-request-id"] == "r-1"
    line = logged(server, "r-1")
    assert line["parameters"] == {"max_tokens": 3, "temperature": 0.8, "stop_count": 1, "ignore_eos": True}
    expected = {"route": "/v2/models/tiny/generate", "status": 200, "model": "tiny", "seed": 5}
    assert line.items() >= (expected | {"generated_tokens": 3, "finish_reason": "length"}).items()
    assert line["total_ms"] + 0.02 >= line["validation_ms"] + line["queue_ms"] + line["inference_ms"]
    assert line["inference_ms"] == pytest.approx(3 * line["per_token_ms"], abs=0.03)

    client.post("generate", json={"text_input": {"a": "secret"}}, headers={"x-request-id": "r-2"})
    assert logged(server, "r-2").items() >= {"status": 422, "error_field": "text_input"}.items()
    client.get("ready", headers={"x-request-id": "a-probe"})
    client.get(f"{client.root}/v2?key=secret", headers={"x-request-id": "r-3"})
    assert logged(server, "r-3")["route"] == "/v2"
    assert "a-probe" not in server.log()


def test_a_grpc_call_is_logged_alike(server, stub):
    metadata = [*KEYED.items(), ("x-request-id", "g-1")]
    _, call = stub.ModelInfer.with_call(infer_request(ignore_eos=True), metadata=metadata)
    assert ("x-request-id", "g-1") in call.initial_metadata()
    assert logged(server, "g-1").items() >= {"route": "ModelInfer", "status": "OK", "generated_tokens": 3}.items()


def test_a_grpc_call_that_never_reaches_its_method_is_logged_unless_it_is_a_probe_or_its_client_left(server, stub):
    def start(method, messages, name):
        return stub.channel.stream_unary(method).future(messages, metadata=[("x-request-id", name)])

    infer = "/inference.GRPCInferenceService/ModelInfer"
    with silence() as nothing:
        late, left = start(infer, nothing, "g-late"), start(infer, nothing, "g-left")
        for method in ("Check", "Watch"):
            large = start(f"/grpc.health.v1.Health/{method}", iter([bytes(4097)]), "g-probe")
            assert refusal(large.result) == (
                "RESOURCE_EXHAUSTED",
                "a probe's message must be at most 4096 bytes, got 4097",
            )
        left.cancel()
        assert ("x-request-id", "g-late") in late.trailing_metadata()
    line = logged(server, "g-late")
    assert (line["status"], line["total_ms"] > 3900) == ("DEADLINE_EXCEEDED", True)
    assert not re.search("g-left|g-probe", server.log())


@pytest.mark.slow
def test_a_burst_of_grpc_calls_within_the_limit_is_answered(stub):
    live = stub.channel.unary_unary("/inference.GRPCInferenceService/ServerLive")
    assert {call.code().name for call in [live.future(b"") for _ in range(4000)]} == {"OK"}


def test_a_request_id_is_made_safe_or_made_up(client):
    assert (
        client.get("ready", headers={"x-request-id": 'a "b' + "c" * 500}).headers["x-request-id"] == "a__b" + "c" * 124
    )
    assert len({client.get("ready").headers["x-request-id"] for _ in range(2)}) == 2


def test_spans_continue_the_callers_trace(server, client, collector):
    trace, parent = "ab" * 16, "cd" * 8
    headers = {"traceparent": f"00-{trace}-{parent}-01", "x-request-id": "t-1"}
    client.post("generate_stream", json=body(ignore_eos=True, seed=2**64 - 1), headers=headers)

    def spans():
        found = {span.name: span for span in collector.spans if span.trace_id.hex() == trace}
        return len(found) == 4 and found

    found = wait_for(spans, "the spans")
    request = found.pop("POST /v2/models/{name}/generate_stream")
    assert request.parent_span_id.hex() == parent
    values = {each.key.removeprefix("gen_ai."): each.value for each in request.attributes}
    assert values["usage.output_tokens"].int_value == values["request.max_tokens"].int_value == 3
    assert (values["operation.name"].string_value, values["response.model"].string_value) == ("text_completion", "tiny")
    assert [each.string_value for each in values["response.finish_reasons"].array_value.values] == ["length"]
    assert {name: span.parent_span_id for name, span in found.items()} == dict.fromkeys(
        ["validation", "queue", "inference"], request.span_id
    )
    assert logged(server, "t-1")["trace_id"] == trace
