"""Two replicas behind nginx are restarted in turn under streaming load."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kserve_llm.client import Client
from tests.kubernetes.programs import program, running
from tests.support.server import Server, free_port, serve, wait_for

NGINX = """
daemon off; master_process off; pid nginx.pid; events {}
user root root;  # ignored unless it is root already, and then its default group may not exist
http {
    access_log off;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    upstream replicas { server 127.0.0.1:%d max_fails=0; server 127.0.0.1:%d max_fails=0; }
    server {
        listen 127.0.0.1:%d;
        location / {
            proxy_pass http://replicas;
            proxy_http_version 1.1;
            proxy_read_timeout 610s;
            proxy_next_upstream error http_503 non_idempotent;
        }
    }
}
"""
ASKED = {"max_tokens": 300, "temperature": 0, "ignore_eos": True}


@pytest.mark.slow
def test_a_rolling_restart_loses_no_request(tiny_model, tmp_path):
    nginx, ports, front = program("nginx"), [free_port(), free_port()], free_port()
    (tmp_path / "nginx.conf").write_text(NGINX % (*ports, front))
    over, log = threading.Event(), tmp_path / "log"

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
        replicas = [start(port) for port in ports]
        proxy = stack.enter_context(running([nginx, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"], log))
        for server in (*replicas, Server("nginx", f"http://127.0.0.1:{front}", "", proxy, log)):
            wait_until_ready(server)
        client = stack.enter_context(Client(f"http://127.0.0.1:{front}"))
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
