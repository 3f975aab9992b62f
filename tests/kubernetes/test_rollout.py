"""Two replicas behind nginx are restarted in turn under streaming load."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kserve_llm.client import Client
from tests.kubernetes.programs import nginx
from tests.support.server import free_port, serve, wait_for

REPLICAS = "upstream replicas { server 127.0.0.1:%d max_fails=0; server 127.0.0.1:%d max_fails=0; }"
LOCATION = "location / { proxy_pass http://replicas; proxy_next_upstream error http_503 non_idempotent; }"
ASKED = {"max_tokens": 300, "temperature": 0, "ignore_eos": True}


@pytest.mark.slow
def test_a_rolling_restart_loses_no_request(tiny_model, tmp_path):
    ports, over = (free_port(), free_port()), threading.Event()

    def start(port):
        flags = [f"--http_port={port}", "--kv_cache_size=16Mi", "--threads=1", "--grace_period=300"]
        replica = stack.enter_context(serve(tiny_model, *flags, wait=False))
        replica.url = f"http://127.0.0.1:{port}"
        return replica

    def wait_until_ready(server):
        wait_for(lambda: server.answers("/v2/health/ready"), "readiness", seconds=400)

    def wait_for_traffic(replica):
        served = replica.metric("kserve_llm_generated_tokens_total")
        wait_for(lambda: over.is_set() or replica.metric("kserve_llm_generated_tokens_total") > served, "traffic")

    def user():
        texts = []
        try:
            while not over.wait(0.2):
                texts.append("".join(event.text for event in client.stream("hello", **ASKED)))
        finally:
            over.set()
        return texts

    with contextlib.ExitStack() as stack:
        front = stack.enter_context(nginx(tmp_path, LOCATION, REPLICAS % ports))
        replicas = [start(port) for port in ports]
        for server in (*replicas, front):
            wait_until_ready(server)
        client = stack.enter_context(Client(front.url))
        expected = client.generate("hello", **ASKED).text
        pool = stack.enter_context(ThreadPoolExecutor(4))
        stack.callback(over.set)
        users = [pool.submit(user) for _ in range(4)]
        for port, replica in zip(ports, replicas, strict=True):
            wait_for_traffic(replica)
            with Client(replica.url) as direct:  # one stream is sure to span the signal
                events = direct.stream("hello", **ASKED | {"max_tokens": 2000})
                next(events)
                replica.process.terminate()
                assert sum(1 for _ in events) == 1999
            assert replica.process.wait(300) == 0
            wait_until_ready(successor := start(port))
            wait_for_traffic(successor)
        over.set()
        assert [set(each.result()) for each in users] == [{expected}] * 4
