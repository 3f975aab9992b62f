"""Starting, draining and dying. The tests that end a shared server run after all the others."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from tests.api.v2.kit import ENDLESS, body, connect, generate, joined, stream, wait_for_load, wait_until_idle
from tests.support.server import KEYED, PLUGINS, engine_of, serve, wait_for, wait_until_gone

FLAGS = ("--kv_cache_size", "64Mi", *PLUGINS)
LIVENESS = ("/", "/v2/health/live")
READINESS = ("/v2/health/ready", "/v2/models/tiny/ready", "/v1/models/tiny", "/health")


def statuses(server, paths):
    return {httpx.get(server.url + path, headers=KEYED, timeout=120).status_code for path in paths}


def serving(server):
    """What gRPC's health service says of readiness and of liveness."""
    with grpc.insecure_channel(server.grpc) as channel:
        answers = [HealthStub(channel).Check(HealthCheckRequest(service=name)) for name in ("", "liveness")]
    return [answer.status == HealthCheckResponse.SERVING for answer in answers]


def test_the_health_service_needs_no_key_and_knows_only_its_names(guarded_server):
    assert serving(guarded_server) == [True, True]
    with grpc.insecure_channel(guarded_server.grpc) as channel:
        health, unknown = HealthStub(channel), HealthCheckRequest(service="other")
        assert next(health.Watch(unknown)).status == HealthCheckResponse.SERVICE_UNKNOWN
        assert health.Check.future(unknown).code() == grpc.StatusCode.NOT_FOUND


def test_probes_tell_the_truth_while_loading_and_sigterm_does_not_wait_for_it(tiny_model):
    with serve(tiny_model, *FLAGS, wait=False) as server, connect(server) as client:
        (engine := engine_of(server)).suspend()
        assert (statuses(server, [*LIVENESS, "/v2/models/tiny", "/metrics"]), statuses(server, READINESS)) == (
            {200},
            {503},
        )
        assert serving(server) == [False, True]
        response = client.post("generate", json=body())
        assert (response.status_code, response.json()["error"]) == (503, "the model tiny is still loading")
        assert httpx.get(f"{server.url}/health").json()["error_type"] == "unavailable"
        server.process.terminate()
        assert server.process.wait(120) == 0
        wait_until_gone(engine)
        assert "Traceback" not in server.log()


@pytest.mark.ends_server
def test_sigterm_drains(tiny_server, tmp_path):
    server, release = tiny_server, tmp_path / "release"
    short = {"max_tokens": 300, "logits_processors": [{"name": "Slow", "arguments": {"until": str(release)}}]}
    wait_for(lambda: f"curl {server.url}/v2/models/tiny/generate" in server.log(), "the summary")
    engine, earlier = engine_of(server), server.log()
    with connect(server) as client, ThreadPoolExecutor() as pool, grpc.insecure_channel(server.grpc) as channel:
        watch = HealthStub(channel).Watch(HealthCheckRequest(), timeout=300)
        assert next(watch).status == HealthCheckResponse.SERVING
        streamed = pool.submit(stream, client, **ENDLESS | short)
        whole = pool.submit(generate, client, details=True, **ENDLESS | short)
        wait_for_load(server, 2)
        os.killpg(server.process.pid, signal.SIGTERM)  # as some supervisors do: the engine gets it too
        wait_for(lambda: statuses(server, READINESS) == {503}, "readiness to fail")
        assert statuses(server, LIVENESS) == {200}
        assert next(watch).status == HealthCheckResponse.NOT_SERVING
        watch.cancel()
        assert client.post("generate_stream", json=body()).status_code == 503
        release.touch()
        assert streamed.result()[-1]["details"]["generated_tokens"] == 300
        assert whole.result()["details"]["generated_tokens"] == 300
        assert server.process.wait(100) == 0
    wait_until_gone(engine)
    assert "Traceback" not in server.log().removeprefix(earlier)


def test_past_the_grace_period_requests_end_with_an_error(tiny_model):
    flags = (*FLAGS, "--grace_period", 0.5, "--enable_grpc", "false", "--event_loop", "asyncio", "--log_text")
    with serve(tiny_model, *flags) as server, connect(server) as client, ThreadPoolExecutor() as pool:
        text = joined(stream(client, "two\nlines"))
        wait_for(lambda: f'prompts=["two\\nlines"] outputs=[{json.dumps(text)}]' in server.log(), "the text's log line")
        assert "access-control-allow-origin" not in client.get("ready", headers={"origin": "https://a.example"}).headers
        streamed = pool.submit(stream, client, **ENDLESS)
        whole = pool.submit(client.post, "generate", json=body(**ENDLESS))
        wait_for_load(server, 2)
        server.process.terminate()
        error = {"error": "the server shut down before the reply was complete", "error_type": "unavailable"}
        assert (streamed.result()[-1], whole.result().json()) == (error, error)
        assert server.process.wait(120) == 0
        assert " ERROR " not in server.log()


def assert_everything_fails(server, max_num_seqs, fault, reason):
    """One request streams, a second fills the rest of the batch, and a third waits. Then the engine gets `fault`."""
    slow = ENDLESS | {"max_tokens": 900}
    filling = {"prompt": "a", "n": max_num_seqs - 1, "max_tokens": 900, "ignore_eos": True}
    with connect(server, headers=KEYED) as client, ThreadPoolExecutor() as pool:
        running = pool.submit(stream, client, **slow)
        wait_for_load(server, 1)
        whole = pool.submit(client.post, f"{server.url}/v1/completions", json=filling)
        wait_for_load(server, max_num_seqs)
        waiting = pool.submit(client.post, "generate", json=body(**slow))
        wait_for_load(server, max_num_seqs, 1)
        (engine := engine_of(server)).send_signal(fault)
        assert running.result()[-1]["error"].startswith(f"the engine {reason}")
        assert whole.result().status_code == waiting.result().status_code == 503
        assert statuses(server, LIVENESS + READINESS) == {503}
        assert serving(server) == [False, False]
        wait_until_gone(engine)
        server.process.terminate()
        assert server.process.wait(120) == 0


@pytest.mark.ends_server
def test_an_engine_that_dies_fails_liveness_and_every_request(full_server):
    assert_everything_fails(full_server, 64, signal.SIGKILL, "died")


@pytest.mark.ends_server
def test_an_engine_that_hangs_fails_liveness_and_every_request(guarded_server):
    assert_everything_fails(guarded_server, 2, signal.SIGSTOP, "hung")


@pytest.mark.ends_server
def test_a_server_that_is_killed_leaves_no_engine(bare_server):
    engine = engine_of(bare_server)
    bare_server.process.kill()
    wait_until_gone(engine)


@pytest.fixture(scope="module")
def impatient(bare_server):
    return bare_server


def test_a_client_that_stops_reading_loses_its_place(impatient):
    request = json.dumps(
        {"prompt": "a", "n": 64, "max_tokens": 2000, "ignore_eos": True, "logprobs": 20, "stream": True}
    )
    head = f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: {len(request)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", httpx.URL(impatient.url).port)) as reader:
        reader.sendall((head + request).encode())
        wait_for(lambda: "client_left=true" in impatient.log(), "the server to give up")
        wait_until_idle(impatient)
        assert impatient.metric("kserve_llm_generated_tokens_total") < 64 * 2000


def test_so_does_one_that_stops_reading_a_grpc_stream(impatient):
    from kserve.protocol.grpc.grpc_predict_v2_pb2 import ModelInferRequest

    parameters = {"n": 64, "max_tokens": 2000, "ignore_eos": True, "logprobs": 20, "return_logprobs": True}
    inputs = [
        {"name": name, "datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": [value.encode()]}}
        for name, value in (("text_input", "a"), ("sampling_parameters", json.dumps(parameters | {"stream": True})))
    ]
    with grpc.insecure_channel(impatient.grpc, [("grpc.http2.bdp_probe", 0)]) as channel:
        call = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
        unread = call(iter([ModelInferRequest(model_name="tiny", inputs=inputs).SerializeToString()]))
        wait_for(lambda: "the client read nothing" in impatient.log(), "the server to give up")
        wait_until_idle(impatient)
        with pytest.raises(grpc.RpcError, match="the client read nothing"):
            list(unread)
    assert "Traceback" not in impatient.log()


@pytest.mark.slow
def test_a_request_ends_at_its_deadline(impatient):
    with connect(impatient) as client:
        assert stream(client, **ENDLESS)[-1]["error_type"] == "timeout"
    wait_until_idle(impatient)


def test_probes_answer_during_a_step_and_while_a_huge_prompt_is_tokenized(tiny_server, tmp_path):
    # A longer text would be refused unread. These are all tokenized before the first is found to be too long.
    prompts, started = ["fox " * 2**16] * 12, tmp_path / "started"
    asked = {"prompt": prompts, "logits_processors": [{"name": "Mark", "arguments": {"file": str(started)}}]}
    with connect(tiny_server) as client, ThreadPoolExecutor() as pool:
        (engine := engine_of(tiny_server)).suspend()
        try:
            held = pool.submit(generate, client)
            huge = pool.submit(client.post, f"{client.root}/v1/completions", json=asked)
            wait_for(started.exists, "the tokenizing to start")
            for _ in range(3):
                assert client.get("ready").is_success
                assert client.post(f"{client.root}/tokenize", json={"prompt": "fox"}).json()["count"] == 2
            assert not huge.done()
            assert f"has {2**16 + 2} tokens" in huge.result().json()["error"]["message"]
            assert (huge.result().status_code, held.done(), client.get("ready").status_code) == (400, False, 200)
            unread = client.post("generate", json=body("fox " * 500_000))
            assert (unread.status_code, "got 2000000 characters" in unread.text) == (422, True)
        finally:
            engine.resume()
        assert held.result()["model_name"] == "tiny"


@pytest.mark.parametrize(
    ("flags", "env", "message"),
    [
        (["--workers", 2], {}, "--workers must be 1: each worker would load the model again"),
        (["--max-queue", -1], {}, "--max_queue must be at least 0"),
        (["--max_tokens", 5], {}, "unrecognized arguments: --max_tokens"),
        (["--http_port", "TAKEN"], {}, "Address already in use; change --http_port"),
        (["--grpc_port", "TAKEN"], {}, "Address already in use; change --grpc_port"),
        ([], {"KSERVE_LLM_API_KEYS": " "}, "KSERVE_LLM_API_KEYS holds no key"),
        (["--model_id", "/no/such/folder"], {}, "/no/such/folder"),
    ],
)
def test_a_failure_to_start_is_one_line(tiny_model, flags, env, message):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [taken.getsockname()[1] if flag == "TAKEN" else flag for flag in flags]
        with serve(tiny_model, *flags, env=env, wait=False) as server:
            assert server.process.wait(300) > 0
            (line,) = [line for line in server.log().splitlines() if " INFO " not in line]
            assert message in line
