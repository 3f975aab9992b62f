"""The servers that the whole session shares. A start costs many seconds, so use one of these where you can.

Leave a server as you found it, and compare its counters with what they were before. The exception is one test for
each server that is marked `ends_server`, and so runs last.
"""

import http.server
import json
import shutil
import threading
from pathlib import Path

import pytest

from tests.support.server import KEYS, ORIGIN, PLUGINS, SMOL, serve


@pytest.fixture(scope="session")
def tiny_server(tiny_model):
    """The tiny model with the default limits and no adapters. It is also called org/alias."""
    flags = ["--kv-cache-size=64Mi", "--model_alias", "org/alias", "--grace_period", 120]
    with serve(tiny_model, *flags, *PLUGINS) as server:
        yield server


@pytest.fixture(scope="session")
def served_adapters(tiny_model, tmp_path_factory):
    """The folder of `full_server`'s adapters: pirate, and version 2 of tuned."""
    from tests.support.adapters import save_adapter

    folder = tmp_path_factory.mktemp("adapters")
    save_adapter(tiny_model, folder / "pirate", seed=1, lora_alpha=32, target_modules=["q_proj", "v_proj"])
    save_adapter(tiny_model, folder / "tuned/2", spread=0.3)
    return folder


@pytest.fixture(scope="session")
def full_server(tiny_model, served_adapters):
    """The tiny model with an alias, adapters and their routes, and a template that can think."""
    from tests.support.tiny import CHAT_TEMPLATE

    template = CHAT_TEMPLATE.replace("{{ message.content", "{{ message.reasoning_content }}{{ message.content")
    template += "{% if enable_thinking %}<think>{% endif %}"
    flags = ["--kv_cache_size", "64Mi", "--model_alias", "gpt-3.5-turbo-instruct", "--chat_template", template]
    flags += ["--adapter_dir", served_adapters, "--enable_adapter_routes"]
    with serve(tiny_model, *flags, *PLUGINS) as server:
        yield server


@pytest.fixture(scope="session")
def bare_server(tiny_model, tmp_path_factory):
    """A greedy model with no chat template, under any name, with no playground and little patience."""
    folder = Path(shutil.copytree(tiny_model, tmp_path_factory.mktemp("bare") / "model"))
    (folder / "chat_template.jinja").unlink()
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": False}))
    flags = ["--model_alias", "*", "--generation_defaults", '{"max_tokens": 5}', "--no_playground"]
    flags += ["--kv_cache_size", "64Mi", "--client_timeout", 1.5, "--request_timeout", 20]
    flags += ["--strict_fields", "--no_store_responses"]
    with serve(folder, *flags, *PLUGINS) as server:
        yield server


@pytest.fixture(scope="session")
def collector():
    """Receives `guarded_server`'s traces, and keeps them in `spans`."""
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            export = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            self.server.spans += export.resource_spans[0].scope_spans[0].spans
            self.send_response_only(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as collector:
        collector.spans = []
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        yield collector
        collector.shutdown()


@pytest.fixture(scope="session")
def guarded_server(tiny_model, tmp_path_factory, collector):
    """Every guard is on and every limit is small: `KEYS`, CORS for `ORIGIN`, JSON logs, traces, a short queue."""
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_text(f"# tenants\r\n{KEYS[0]} \r\n\r\n", encoding="utf-8-sig")
    flags = ["--api_key_file", keys, "--cors_origins", ORIGIN, "--log_json", "--max_body_size", "256Ki", *PLUGINS]
    flags += ["--max_num_seqs", 2, "--max_queue", 2, "--kv_cache_size", "512Ki", "--client_timeout", 4]
    flags += ["--model_version", 7, "--generation_defaults", '{"max_tokens": 3, "temperature": 0.8}', "--no-playground"]
    flags += ["--max_reply_tokens", 5000, "--step_timeout", 4]
    env = {
        "KSERVE_LLM_API_KEYS": f"{KEYS[1]}, {KEYS[2]}",
        "KSERVE_LLM_PORT": "tcp://10.0.0.1:80",  # as Kubernetes sets it for a Service named kserve-llm
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}",
        "OTEL_BSP_SCHEDULE_DELAY": "200",
    }
    with serve(tiny_model, *flags, env=env) as server:
        yield server
        assert "secret" not in server.log()


@pytest.fixture(scope="session")
def smol_server():
    """A real model."""
    with serve(SMOL, "--kv_cache_size", "1Gi", name="smol") as server:
        yield server


@pytest.fixture(scope="session")
def scripted_server(tmp_path_factory):
    """A model with a long context, thinking and tools, which writes what its prompt says: see scripted.py."""
    from tests.support.scripted import serve_scripted

    with serve_scripted(tmp_path_factory.mktemp("scripted")) as server:
        yield server
