"""Several tenants on one real server, over REST and gRPC."""

import contextlib
import json
import queue
import shutil
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import openai
import pytest
import yaml

from tests.api.v2.kit import ENDLESS, body, wait_for_load, wait_until_idle
from tests.host.kit import infer_request, logged, raw_connection, refusal, silence
from tests.support.server import PLUGINS, serve, wait_for

pytestmark = pytest.mark.slow
TENANTS = {
    "red": {"adapters": ["pirate", "red-*"], "manage_adapters": True, "min_priority": -3, "weight": 2},
    "blue": {"adapters": "tuned"},
    "single": {"max_concurrent_requests": 1},
    "metered": {"tokens_per_minute": 120},
    "bursting": {"tokens_per_minute": 120},
    "left": {"cache_group": "pair"},
    "right": {"cache_group": "pair"},
    "rotating": {},
}
SHORT = {"prompt": "hello", "max_tokens": 2, "ignore_eos": True}


def write_tenants(folder, **keys):
    """As the kubelet does: a new file, and then a swap of links."""
    tenants = {name: {"keys": keys.get(name, f"{name}-secret"), **settings} for name, settings in TENANTS.items()}
    (file := folder / f"{len([*folder.iterdir()])}.yaml").write_text(yaml.safe_dump({"tenants": tenants}))
    (folder / "next").symlink_to(file)
    (folder / "next").replace(folder / "tenants.yaml")


@pytest.fixture(scope="module")
def secrets(tmp_path_factory):
    write_tenants(folder := tmp_path_factory.mktemp("secrets"))
    (folder / "keys").write_text("plain-secret\n")
    return folder


@pytest.fixture(scope="module")
def server(tiny_model, served_adapters, secrets, tmp_path_factory):
    adapters = shutil.copytree(served_adapters, tmp_path_factory.mktemp("tenants") / "adapters")
    flags = ["--tenants_file", secrets / "tenants.yaml", "--api_key_file", secrets / "keys", "--log_json", *PLUGINS]
    flags += ["--adapter_dir", adapters, "--enable_adapter_routes", "--kv_cache_size", "16Mi"]
    with serve(tiny_model, *flags, "--max_num_seqs", 4, "--max_queue", 4, "--max_connections", 16) as server:
        yield server
        assert "secret" not in server.log().replace(str(secrets), "") + httpx.get(f"{server.url}/metrics").text
        assert "Traceback" not in server.log()


def key(tenant):
    return {"authorization": f"Bearer {tenant}-secret"}


@pytest.fixture
def of(server):
    """Gives a tenant's client."""
    with contextlib.ExitStack() as stack:
        yield lambda tenant: stack.enter_context(httpx.Client(base_url=server.url, headers=key(tenant), timeout=120))


@pytest.fixture
def rpc(server):
    from kserve.protocol.grpc.grpc_predict_v2_pb2_grpc import GRPCInferenceServiceStub

    from kserve_llm.api.v2.proto import TRITON

    with grpc.insecure_channel(server.grpc) as channel:
        stub, prefix = GRPCInferenceServiceStub(channel), "/inference.GRPCInferenceService/"
        write = lambda message: message.SerializeToString()  # noqa: E731
        stub.stream = channel.stream_stream(prefix + "ModelStreamInfer", write, TRITON["StreamResponse"].FromString)
        stub.index = channel.unary_unary(prefix + "RepositoryIndex", None, TRITON["IndexResponse"].FromString)
        yield stub


def test_concurrent_requests_are_limited_over_rest_and_grpc_together(server, of, rpc):
    client, metadata = of("single"), [*key("single").items()]
    with of("single").stream("POST", "/v2/models/tiny/generate_stream", json=body(**ENDLESS)) as held:
        assert held.headers["x-ratelimit-remaining-requests"] == "0"
        refused = client.post("/v1/completions", json=SHORT)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert refused.headers["x-ratelimit-limit-requests"] == "1"
        assert "max_concurrent_requests" in refused.json()["error"]["message"]
        anthropic = client.post("/v1/messages", json={})
        assert (anthropic.status_code, anthropic.json()["error"]["type"]) == (429, "rate_limit_error")
        with pytest.raises(grpc.RpcError) as caught:
            rpc.ModelInfer(infer_request(), metadata=metadata)
        assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert ("retry-after", "1") in caught.value.trailing_metadata()
        (response,) = rpc.stream(iter([infer_request()]), metadata=metadata)
        assert "max_concurrent_requests" in response.error_message
        assert client.get("/v1/models").status_code == of("red").post("/v1/completions", json=SHORT).status_code == 200
    wait_until_idle(server)
    assert client.post("/v1/completions", json=SHORT).status_code == 200


def test_one_request_after_another_never_counts_as_two(of, rpc):
    client, requests = of("single"), queue.SimpleQueue()
    for number in range(60):
        response = client.post("/v1/completions", json=SHORT | {"stream": number % 2 == 0, "n": number % 3})
        assert response.status_code == (200 if number % 3 else 400)
    responses = rpc.stream(iter(requests.get, None), metadata=[*key("single").items()])
    for _ in range(30):
        requests.put(infer_request(max_tokens=1))
        assert next(responses).error_message == ""
    requests.put(None)


def test_tokens_a_minute_are_limited_and_the_headers_say_how_far(server, of, rpc):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="metered-secret", max_retries=0)
    with pytest.raises(openai.BadRequestError, match="has 121 tokens, but the tenant metered may use 120"):
        client.completions.create(model="tiny", prompt=[5] * 121)
    _, call = rpc.ModelInfer.with_call(infer_request(max_tokens=1), metadata=[*key("metered").items()])
    assert ("x-ratelimit-limit-tokens", "120") in call.trailing_metadata()
    last = of("metered").post("/v1/completions", json=SHORT | {"prompt": [5] * 100, "max_tokens": 260})
    assert (last.json()["usage"]["total_tokens"], last.headers["x-ratelimit-remaining-tokens"]) == (360, "0")
    with pytest.raises(openai.RateLimitError, match="tokens_per_minute") as caught:
        client.completions.create(model="tiny", prompt=[5] * 120)
    headers = caught.value.response.headers  # this prompt needs a full bucket, so an earlier retry would fail too
    assert abs(int(headers["retry-after"]) - int(headers["x-ratelimit-reset-tokens"].removesuffix("s"))) <= 2
    assert 120 < int(headers["retry-after"]) <= 183
    assert "x-ratelimit-limit-tokens" not in of("red").post("/v1/completions", json=SHORT).headers


def test_requests_that_wait_for_one_grammar_do_not_spend_the_same_tokens(of):
    asked = {"prompt": [5] * 110, "max_tokens": 1, "guided_regex": "[xy]{3}", "model": "pirate"}
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda client: client.post("/v1/completions", json=asked), [of("bursting")] * 4)
        assert sorted(reply.status_code for reply in replies) == [200, 429, 429, 429]


def test_a_tenant_that_fills_the_queue_shuts_nobody_else_out(server, of):
    flood = body(**ENDLESS)
    with contextlib.ExitStack() as stack:
        for _ in range(8):
            stack.enter_context(of("blue").stream("POST", "/v2/models/tiny/generate_stream", json=flood))
        wait_for_load(server, 4, 4)
        assert of("blue").post("/v1/completions", json=SHORT).status_code == 429
        assert server.metric('kserve_llm_tenant_sequences{model_name="tiny",tenant="blue"') == 8
        with of("red").stream("POST", "/v2/models/tiny/generate_stream", json=body()) as admitted:
            assert admitted.status_code == 200
    wait_until_idle(server)
    assert server.metric("kserve_llm_tenant_sequences") == 0


def test_a_tenant_that_holds_every_connection_shuts_nobody_else_out(server, of):
    head = b"POST /generate HTTP/1.1\r\nHost: a\r\nX-API-Key: blue-secret\r\nContent-Length: 9\r\n\r\n"
    blue = of("blue")
    with contextlib.ExitStack() as stack:
        for _ in range(16):
            stack.enter_context(raw_connection(server)).sendall(head)
        wait_for(lambda: blue.get("/v1/models").status_code == 503, "the limit")
        admitted = stack.enter_context(raw_connection(server))
        admitted.sendall(head.replace(b"blue", b"red").replace(b"9\r\n", b"2\r\nExpect: 100-continue\r\n"))
        assert admitted.recv(100).startswith(b"HTTP/1.1 100")
        oldest, *_ = [stack.enter_context(raw_connection(server)) for _ in range(40)]
        assert oldest.recv(100).startswith(b"HTTP/1.1 503")  # silent connections make room, and the admitted one stays
        admitted.sendall(b"{}")
        assert admitted.recv(100).startswith(b"HTTP/1.1 422")
        assert of("red").post("/v1/completions", json=SHORT).status_code == 200
    wait_for(lambda: blue.get("/v1/models").status_code == 200, "the connections to close")


@pytest.mark.parametrize(
    ("tenant", "method"), [("blue", "ModelStreamInfer"), ("blue", "ModelInfer"), ("no", "ModelInfer")]
)
def test_a_client_that_holds_every_grpc_call_shuts_nobody_else_out(server, rpc, tenant, method):
    def outcome(name):
        call = rpc.ModelInfer.future(infer_request(max_tokens=1), metadata=[*key(name).items()])
        return call.code().name, call.details()

    with grpc.insecure_channel(server.grpc) as channel, silence() as nothing:
        start = channel.stream_unary(f"/inference.GRPCInferenceService/{method}").future
        calls = [start(nothing, metadata=[*key(tenant).items()]) for _ in range(20)]
        full = ("UNAVAILABLE", "at most 16 calls may be open at once (--max_connections); try again")
        wait_for(lambda: sum(call.done() for call in calls) == 4, "the limit")
        assert {(call.code().name, call.details()) for call in calls if call.done()} == {outcome(tenant)} == {full}
        assert outcome("red")[0] == "OK"
        if tenant == "blue":  # its probes too
            assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"", metadata=[*key(tenant).items()])
        for call in calls:
            call.cancel()
    wait_for(lambda: outcome(tenant) != full, "the calls to end")


@pytest.mark.parametrize(
    ("path", "make"),
    [
        ("/v1/completions", lambda given: SHORT | given),
        (
            "/v1/chat/completions",
            lambda given: {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1} | given,
        ),
        ("/v1/responses", lambda given: {"input": "a", "max_output_tokens": 16} | given),
        ("/v1/messages", lambda given: {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1} | given),
        ("/generate", lambda given: {"inputs": "a", "parameters": {"max_new_tokens": 1} | given}),
        ("/v2/models/tiny/generate", lambda given: body(**given)),
    ],
)
def test_priority_is_taken_within_what_the_tenant_may_ask(server, of, path, make):
    def ask(tenant, priority):
        return of(tenant).post(path, json=make({"priority": priority}))

    assert logged(server, ask("red", -3).headers["x-request-id"])["parameters"]["priority"] == -3
    assert ask("blue", 10).status_code == ask("plain", None).status_code == 200
    assert "from -3 (min_priority in --tenants_file) to 10, got -4" in ask("red", -4).text
    assert "from 0 (min_priority in --tenants_file) to 10, got -1" in ask("plain", -1).text
    assert "got 11" in ask("red", 11).text


def test_grpc_takes_tritons_priority(server, rpc):
    request = infer_request()
    request.parameters["priority"].int64_param = 2
    rpc.ModelInfer(request, metadata=[*key("blue").items(), ("x-request-id", "urgent")])
    line = logged(server, "urgent")
    assert (line["tenant"], line["parameters"]["priority"]) == ("blue", 2)


def test_a_tenant_sees_only_its_adapters(of, rpc):
    for tenant, expected in {"red": ["pirate"], "blue": ["tuned"], "plain": ["pirate", "tuned"]}.items():
        client = of(tenant)
        assert [each["id"] for each in client.get("/v1/models").json()["data"]] == ["tiny", *expected]
        assert [each["name"] for each in client.post("/v2/repository/index").json()] == ["tiny", *expected]
        assert [each.name for each in rpc.index(b"", metadata=[*key(tenant).items()]).models] == ["tiny", *expected]
        assert client.post("/v1/completions", json=SHORT | {"model": expected[0]}).status_code == 200


def test_another_tenants_adapter_is_like_one_that_is_not_there(of, rpc):
    client = of("red")

    def answers(name):
        merged = {"merged_adapters": {"ids": ["pirate", name], "weights": [1, 1]}}
        models = (name, f"tiny:{name}", f"{name}/2", f"{name}/9")
        replies = [
            *(client.post("/v1/completions", json=SHORT | {"model": model}) for model in models),
            *(client.post("/generate", json={"inputs": "a", "parameters": p}) for p in ({"adapter_id": name}, merged)),
            *(client.get(path) for path in (f"/v1/models/{name}", f"/v2/models/{name}", f"/v2/models/{name}/ready")),
            *(client.post(f"/v2/repository/models/{name}/{verb}") for verb in ("load", "unload")),
            client.post("/tokenize", json={"model": name, "prompt": "a"}),
            client.post("/v1/load_lora_adapter", json={"lora_name": "red-copy", "lora_path": name}),
            client.post("/v1/load_lora_adapter", json={"lora_name": "red-copy", "lora_path": f"pirate/../{name}"}),
            client.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": "pirate"}),
        ]
        assert all(reply.is_client_error for reply in replies)
        request = infer_request()
        request.model_name = name
        code, text = refusal(lambda: rpc.ModelInfer(request, metadata=[*key("red").items()]))
        return [f"{reply.status_code} {reply.text}" for reply in replies] + [f"{code} {text}"]

    absent = answers("never")
    assert "tuned" not in "".join(absent)
    assert answers("tuned") == [text.replace("never", "tuned") for text in absent]


def test_a_named_tenant_loads_and_unloads_only_if_the_file_says_so(of, rpc):
    from kserve.protocol.grpc.grpc_predict_v2_pb2 import RepositoryModelLoadRequest

    for path in ("/v2/repository/models/tuned/load", "/v2/repository/models/tuned/unload"):
        refused = of("blue").post(path)
        assert (refused.status_code, "manage_adapters" in refused.text) == (403, True)
        assert of("plain").post(path).status_code == 200
    load = RepositoryModelLoadRequest(model_name="tuned")
    assert refusal(lambda: rpc.RepositoryModelLoad(load, metadata=[*key("blue").items()]))[0] == "PERMISSION_DENIED"
    naming = {"lora_name": "red-copy", "lora_path": "pirate"}
    assert [of(tenant).post("/v1/load_lora_adapter", json=naming).status_code for tenant in ("blue", "red")] == [
        403,
        200,
    ]
    assert of("red").post("/v1/unload_lora_adapter", json={"lora_name": "red-copy"}).status_code == 200


def test_prefixes_are_shared_only_within_a_tenant_or_its_group(of):
    def cached(tenant, salt=None):
        reply = of(tenant).post("/v1/completions", json=SHORT | {"prompt": [7] * 40, "cache_salt": salt}).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(tenant) for tenant in ("red", "blue", "plain", "left")] == [0] * 4
    assert [cached(tenant) for tenant in ("red", "blue", "plain", "right")] == [32] * 4
    assert [cached("red", "salt"), cached("blue", "salt"), cached("red", "salt")] == [0, 0, 32]
    assert [cached("blue", salt) for salt in ("red", "red/", "../red/")] == [0] * 3


def test_tokens_are_counted_by_tenant_in_the_log_and_the_metrics(server, of):
    def totals():
        labels = 'model_name="tiny",tenant="left"'
        tokens = [server.metric(f"kserve_llm_tenant_{kind}_tokens_total{{{labels}") for kind in ("prompt", "generated")]
        return [*tokens, server.metric(f'kserve_llm_tenant_errors_total{{error_type="validation",{labels}')]

    before, client = totals(), of("left")
    logged(server, client.post("/v1/completions", json={}).headers["x-request-id"])
    response = client.post("/v1/completions", json=SHORT | {"prompt": [9] * 5, "n": 3})
    expected = {"tenant": "left", "prompt_tokens": 5, "generated_tokens": 6}
    assert logged(server, response.headers["x-request-id"]).items() >= expected.items()
    assert [now - then for now, then in zip(totals(), before, strict=True)] == [5, 6, 1]


def test_a_new_key_needs_no_restart_and_loses_no_response(server, of, rpc, secrets):
    old, new, requests = of("rotating"), of("rotated"), queue.SimpleQueue()
    path = "/v1/responses/" + old.post("/v1/responses", json={"input": "a", "max_output_tokens": 16}).json()["id"]
    responses = rpc.stream(iter(requests.get, None), metadata=[*key("rotating").items()])
    requests.put(infer_request())
    assert next(responses).error_message == ""
    write_tenants(secrets, rotating="rotated-secret")
    wait_for(lambda: new.get(path).status_code == 200, "the new key")
    assert [client.get(path).status_code for client in (old, of("red"), of("plain"))] == [401, 404, 404]
    requests.put(infer_request())
    assert "a valid API key is needed" in next(responses).error_message
    requests.put(None)


def test_a_bad_new_file_keeps_the_old_keys_and_says_so(server, of, secrets):
    file = secrets / "tenants.yaml"
    sound = file.read_text()
    file.write_text("tenants:\n  red: {keys: [red-secret\n")
    wait_for(lambda: server.metric("kserve_llm_key_files_stale"), "the file to be refused")
    (line,) = [json.loads(line) for line in server.log().splitlines() if "The old keys stay valid" in line]
    assert (line["level"], "is not valid YAML or JSON in line 3" in line["message"]) == ("ERROR", True)
    assert of("blue").get("/v1/models").status_code == 200
    (secrets / "keys").write_text("plain-secret\nanother-secret\n")
    another = of("another")
    wait_for(lambda: another.get("/v1/models").status_code == 200, "the other file's new key")
    file.write_text(sound)
    wait_for(lambda: not server.metric("kserve_llm_key_files_stale"), "the file to be taken")
