"""What a server's surroundings and its largest requests can do to it."""

import contextlib
import json
import os
import pty
import re
import resource
import shutil
import subprocess
import sys
import threading

import grpc
import httpx
import psutil
import pytest

from tests.api.v2.kit import ENDLESS, body, connect, generate, wait_until_idle
from tests.host.kit import infer_request, raw_connection, refusal
from tests.support.adapters import save_chatml_tokenizer
from tests.support.server import PLUGINS, serve, wait_for

MOST = 8  # connections
LOUD = """
import os, subprocess, sys
from kserve_llm.system.output import RELAYS, relay_pipes, relay_terminal

relay_pipes()
relay_terminal()
for _ in range(20_000):
    os.write(2, b"a" * 999 + b"\\n")
subprocess.run([sys.executable, "-c", "import os; os.write(2, b'b' * 200_000 + b'\\\\n')"])
print(RELAYS[-1].dropped, flush=True)
"""


@pytest.mark.parametrize("channel", [os.pipe, pty.openpty])
def test_a_process_and_its_child_write_on_and_exit_while_nobody_reads(channel):
    unread, written = channel()
    with open(unread), open(written, "w") as stderr:
        output = subprocess.check_output([sys.executable, "-c", LOUD], stderr=stderr, timeout=120)
    assert 10_000 < int(output) < 20_000


@pytest.mark.parametrize(
    ("given", "spins", "heaps"),
    [
        ({}, "2000", "3"),
        ({"OMP_WAIT_POLICY": "active"}, None, "3"),
        ({"GOMP_SPINCOUNT": "7", "MALLOC_ARENA_MAX": "9"}, "7", "9"),
    ],
)
def test_a_child_spins_briefly_and_has_few_heaps_unless_the_operator_has_chosen(monkeypatch, given, spins, heaps):
    from kserve_llm.system.process import Child

    monkeypatch.setattr(os, "environ", {"PATH": os.environ["PATH"]} | given)
    monkeypatch.setattr("kserve_llm.system.hardware.cpu_count", lambda: 3)
    with Child("kserve_llm.engine.process.worker") as child:
        environment = wait_for(psutil.Process(child.pid).environ, "the child")
        child.kill()
    assert (environment.get("GOMP_SPINCOUNT"), environment["MALLOC_ARENA_MAX"]) == (spins, heaps)


@pytest.fixture(scope="module")
def unread():
    """A pipe's two ends."""
    reading, writing = os.pipe()
    with open(reading, "rb") as reader, open(writing, "wb") as writer:
        yield reader, writer


@pytest.fixture(scope="module")
def server(tiny_model, served_adapters, tmp_path_factory, unread):
    """Its standard error is a pipe that nobody reads."""
    adapters = shutil.copytree(served_adapters, tmp_path_factory.mktemp("faults") / "adapters")
    save_chatml_tokenizer(shutil.copytree(adapters / "pirate", adapters / "own-words"))
    flags = ["--adapter_dir", adapters, "--max_connections", MOST, "--kv_cache_size", "16Mi", "--log_text", *PLUGINS]
    with serve(tiny_model, *flags, stderr=unread[1]) as server:
        yield server


@pytest.mark.slow
def test_large_requests_that_are_refused_are_freed_at_once(server):
    from kserve.protocol.grpc.grpc_predict_v2_pb2_grpc import GRPCInferenceServiceStub

    text, web = "word " * 1_400_000, psutil.Process(server.process.pid)
    refused = [
        ("/v1/completions", {"prompt": text}),
        ("/v1/completions", {"prompt": text, "temperature": -1}),
        ("/v1/completions", {"prompt": [300] * 900_000}),
        ("/v1/chat/completions", {"model": "absent", "messages": [{"role": "user", "content": text}]}),
        ("/v1/messages", {"max_tokens": 1, "messages": [{"role": "user", "content": text}]}),
        ("/v1/responses", {"input": text}),
        ("/generate", {"inputs": text * 2}),
        ("/v2/models/tiny/generate", {"text_input": "a", "parameters": {"stop": ["abc"] * 900_000}}),
        ("/nowhere", {"text": text}),
    ]
    with connect(server) as client:
        generate(client)
    before = web.memory_info().rss
    with contextlib.ExitStack() as stack:
        for path, value in refused:  # each connection stays open
            client = stack.enter_context(httpx.Client(base_url=server.url, timeout=120))
            assert client.post(path, content=json.dumps(value)).is_client_error
        stub = GRPCInferenceServiceStub(stack.enter_context(grpc.insecure_channel(server.grpc)))
        for _ in range(5):
            assert refusal(lambda: stub.ModelInfer(infer_request(text)))[0] == "INVALID_ARGUMENT"
        wait_for(lambda: web.memory_info().rss - before < 15e6, "the memory to be given back", seconds=20)


@pytest.mark.slow
def test_past_the_limit_on_connections_a_request_gets_a_503_and_a_probe_its_answer(server):
    with contextlib.ExitStack() as stack:
        for _ in range(MOST):
            stack.enter_context(
                stack.enter_context(connect(server)).stream("POST", "generate_stream", json=body(**ENDLESS))
            )
        refused = httpx.post(f"{server.url}/v1/completions", json={"prompt": "a"}, timeout=120)
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert "--max_connections" in refused.json()["error"]["message"]
        assert server.answers("/v2/health/live")
    wait_until_idle(server)


@pytest.mark.slow
def test_silent_connections_make_room_for_one_that_asks(server):
    with contextlib.ExitStack() as stack:
        oldest, *_ = [stack.enter_context(raw_connection(server)) for _ in range(10 * MOST)]
        assert generate(stack.enter_context(connect(server)))["model_name"] == "tiny"
        assert oldest.recv(1000).startswith(b"HTTP/1.1 503")
        assert len(psutil.Process(server.process.pid).connections("tcp")) <= 2 * MOST + 2  # and the listeners


@pytest.mark.slow
def test_idle_grpc_connections_give_up_their_places_and_their_clients_go_on(tiny_model):
    flags = ["--max_connections", 2, "--timeout-keep-alive", 5, "--kv_cache_size", "16Mi"]
    with serve(tiny_model, *flags) as server, contextlib.ExitStack() as stack:
        options = [("grpc.use_local_subchannel_pool", 1)]  # or they would share one connection
        channels = [stack.enter_context(grpc.insecure_channel(server.grpc, options)) for _ in range(3)]
        first, second, third = (each.unary_unary("/inference.GRPCInferenceService/ServerLive") for each in channels)
        assert first(b"") == second(b"")
        assert refusal(lambda: third(b""))[0] == "UNAVAILABLE"
        assert third(b"", wait_for_ready=True, timeout=60) == first(b"", wait_for_ready=True, timeout=60)


@pytest.mark.slow
def test_with_no_descriptors_left_a_request_gets_a_503_that_says_so_and_nothing_is_remembered(server):
    web, chat = psutil.Process(server.process.pid), {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    asked = [{"model": "tuned"}, {"model": "own-words"}, {"guided_regex": "[ab]{3}"}]
    with httpx.Client(base_url=server.url, timeout=120) as client:
        assert client.post("/v1/chat/completions", json=chat).status_code == 200
        limits = web.rlimit(resource.RLIMIT_NOFILE)
        web.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            replies = [client.post("/v1/chat/completions", json=chat | each) for each in asked]
            assert client.post("/v1/chat/completions", json=chat).status_code == 200
        finally:
            web.rlimit(resource.RLIMIT_NOFILE, limits)
        assert [(each.status_code, "no file descriptors left" in each.text) for each in replies] == [(503, True)] * 3
        assert [client.post("/v1/chat/completions", json=chat | each).status_code for each in asked] == [200] * 3


@pytest.mark.slow
def test_lines_that_nobody_reads_are_dropped_counted_and_owned_up_to(server, unread):
    with connect(server) as client:
        for _ in range(10):
            prompts = {"prompt": ["hello " * 2000] * 64, "max_tokens": 1}
            assert client.post(f"{server.url}/v1/completions", json=prompts).status_code == 200
        dropped = server.metric("kserve_llm_dropped_log_lines_total")
        assert dropped > 0
        found, reader = [], unread[0]

        def read():
            found.append(next(filter(None, (re.search(rb"lines dropped: (\d+)", each) for each in reader))))

        threading.Thread(target=read, daemon=True).start()
        assert int(wait_for(lambda: found, "the warning")[0][1]) >= dropped
