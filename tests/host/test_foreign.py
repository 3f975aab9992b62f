"""The arguments of KServe's samples, its tests and its LLMInferenceService, as their manifests have them."""

import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import grpc
import httpx
import pytest

from kserve_llm.config import Config
from kserve_llm.host import foreign
from kserve_llm.host.flags import build_parser, for_kserve, normalized, parse
from tests.kubernetes.programs import running
from tests.support.server import Server, free_port, wait_for
from tests.support.shared import ROOT

SECRET = "hunter2"
PUBLISHED = "publishers/ns/models/"
SMALL = ["--max_model_len", "512", "--dtype", "bfloat16"]
TUNED = (
    "--gpu-memory-utilization=0.95 --max-model-len=1024 --tensor-parallel-size=1 --enforce-eager --disable-log-stats"
)
TOOLS = "--trust_remote_code --enforce-eager --enable-auto-tool-choice --tool-call-parser hermes"
THINKING = "--trust_remote_code --enforce-eager --reasoning-parser deepseek_r1"
SCRIPT = f"""--served-model-name llm {PUBLISHED}llm --disable-access-log-for-endpoints /health,/metrics,/ping
    --shutdown-timeout 40"""
SAMPLES = """--block-size 64 --prefix-caching-hash-algo sha256_cbor --enable-prefix-caching --enable-expert-parallel
    --enable-log-requests --enable-log-outputs --model-loader-extra-config '{"enable_multithread_load": true}'"""


def speculating(model):
    return [f'--speculative-model="{model}"', "--num-speculative-tokens 5"]


def controllers_adapters(path):
    """The controller leaves a shell's quotes in."""
    modules = [f"'{json.dumps({'name': name, 'path': str(path)})}'" for name in ("sql", f"{PUBLISHED}sql")]
    return ["--enable-lora", "--max-lora-rank=64", "--max-loras=2", "--max-cpu-loras=4", "--lora-modules", *modules]


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        yield


def read(words):
    return parse(normalized(shlex.split(words) if isinstance(words, str) else words))


@pytest.mark.parametrize(
    ("words", "settings", "noted"),
    [
        (SMALL, {"max_model_len": 512, "dtype": "bfloat16"}, ""),
        ("--max_model_len 9 --max_length 256 --dtype half", {"max_model_len": 256, "dtype": "float16"}, ""),
        ("--max_length 9 --max-model-len 32K --dtype=float", {"max_model_len": 32768, "dtype": "float32"}, ""),
        ("--max-model-len=-1 --max-num-batched-tokens 1.5k", {"max_num_batched_tokens": 1500}, ""),
        (
            "--disable_lower_case --return_token_type_ids --disable_log_requests --max_log_len 9 --predictor_host a",
            {},
            "--disable_lower_case --return_token_type_ids --disable_log_requests --max_log_len --predictor_host",
        ),
        (
            TUNED,
            {"gpu_memory_utilization": 0.95, "max_model_len": 1024, "tensor_parallel_size": 1},
            "--enforce-eager --disable-log-stats",
        ),
        (speculating("facebook/opt-125m"), {"draft_model": "facebook/opt-125m"}, "--num-speculative-tokens"),
        (["--speculative-config", '{"model": "org/small"}'], {"draft_model": "org/small"}, ""),
        (["--speculative-config", '{"method": "eagle3", "model": "org/head"}'], {}, "--speculative-config"),
        (TOOLS, {"trust_remote_code": True}, "--enforce-eager --enable-auto-tool-choice --tool-call-parser"),
        (THINKING, {"trust_remote_code": True}, "--enforce-eager --reasoning-parser"),
        (
            ["--enable-lora", "--lora-modules", '{"name": "sql", "path": "/a=b", "base_model_name": "m"}', "c=/d"],
            {"lora_modules": ["sql=/a=b", "c=/d"]},
            "--enable-lora",
        ),
        (
            f"/mnt/models {SCRIPT}",
            {"model_id": "/mnt/models", "model_alias": [f"{PUBLISHED}llm"], "grace_period": 40},
            "--disable-access-log-for-endpoints",
        ),
        (
            controllers_adapters("/a"),
            {"max_lora_rank": 64, "max_adapters": 4, "lora_modules": ["sql=/a", f"{PUBLISHED}sql=/a"]},
            "--enable-lora --max-loras",
        ),
        (
            f"{SAMPLES} --kv-cache-dtype=fp8_e4m3",
            {"log_text": True, "kv_cache_dtype": "fp8"},
            "--block-size --prefix-caching-hash-algo --enable-prefix-caching --enable-expert-parallel "
            "--enable-log-requests --model-loader-extra-config",
        ),
        ("--disable_special_tokens --backend vllm", {"disable_special_tokens": True, "backend": "vllm"}, ""),
        ("--runner pooling --convert embed", {"task": "embed"}, "--runner"),
        ("-tp 2 -q fp8 -pp 1", {"tensor_parallel_size": 2, "quantize": "fp8"}, "-pp"),
        ("--quantization awq --load-format dummy", {"random_weights": True}, "--quantization"),
        ("--enforce-eager org/m --revision v2", {"model_id": "org/m", "model_revision": "v2"}, "--enforce-eager"),
        (["--allowed-origins", '["https://app.example"]'], {"cors_origins": ["https://app.example"]}, ""),
        (["--limit-mm-per-prompt", '{"image": {"count": 2}, "video": 0}'], {"max_images": 2}, ""),
        ("--limit-mm-per-prompt image=3,video=0 -O3", {"max_images": 3}, "-O"),
        ("--limit-mm-per-prompt video=0 --language-model-only", {"max_images": 0}, "--limit-mm-per-prompt"),
        ("--allowed-media-domains a.example", {"allow_image_hosts": ["a.example"]}, ""),
        ("--model_id ours --model theirs", {"model_id": "ours"}, "--model_id"),
    ],
)
def test_their_arguments_become_settings_or_notes(words, settings, noted):
    line = read(words)
    assert Config(**line.settings) == Config(**settings)
    assert [note.split()[0] for note in line.notes] == noted.split()


def test_served_names_come_before_the_runtimes_name():
    line = read("--model_name=service --served-model-name first second")
    assert (line.name, line.settings["model_alias"]) == ("first", ["second", "service"])


def test_the_runtimes_port_holds():
    ports = [read(words).flags.http_port for words in ("", "--port 8000", "--http_port=8080 --port 8000")]
    assert ports == [None, 8000, 8080]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            "--tensor_input_names=input_ids --predictor_protocol=v2",
            "--tensor_input_names is not supported: .*predictor",
        ),
        ("--pipeline-parallel-size 2", "--pipeline-parallel-size is not supported: .*--tensor_parallel_size"),
        (["--kv-transfer-config", f'{{"password": "{SECRET}"}}'], "--kv-transfer-config is not supported: .*replicas"),
        (["--kv-events-config {}"], "--kv-events-config is not supported: .*prefix-cache-scorer"),
        ("--enable-ssl-refresh", "--enable-ssl-refresh is not supported: .*restart"),
        (f"--speculative-config.model {SECRET}", "--speculative-config cannot be given key by key"),
        ("org/m --enforce-eager True", "a switch takes no value"),
        ("--kv-cache-dtype fp8_e5m2", "--kv_cache_dtype: invalid choice"),
        (["--lora-modules", f'{{"name": "{SECRET}"}}'], "--lora_modules: takes name=path"),
        (f"--api-keys {SECRET} --token={SECRET}", r"arguments: --api_keys --token \(is it --api_key\?\)"),
        ([f"--token {SECRET}", f"--key:{SECRET}"], "arguments: --token --key "),
        (f"--api-key {SECRET} --nonsense", "arguments: --nonsense;"),
        (f"--api-key {SECRET},2", "--api-key takes keys that"),
        (["--api-key", ""], "--api-key takes keys that"),
        (f"--log_text={SECRET}", "--log_text: takes no value"),
        (f"org/m {SECRET} -k{SECRET}", "a word follows no flag"),
        (f"--model_id org/m {SECRET}", "the model is given twice"),
    ],
)
def test_a_refusal_is_one_line_that_names_the_flag_and_no_value(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        read(words)
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(message, line)
    assert SECRET not in line


def test_kserves_own_parser_takes_none_of_their_flags_for_one_of_its_own():
    from kserve.model_server import parser

    for name in (name for row in foreign.ROWS for name in row.names.split()):
        for words in ([name, "a"], [f"{name}=a"]):
            assert parser.parse_known_args(for_kserve(normalized(words)))[0] == parser.parse_args([])
    assert parser.parse_args(for_kserve(normalized(["--grpc-port=9"]))).grpc_port == 9


def test_the_manual_has_their_flags_and_the_help_does_not():
    listed = set(re.findall(r"`(-[\w-]+)", (ROOT / "docs/migrating.md").read_text()))
    shown = set(re.findall(r"(?<!\S)-[\w-]+", build_parser().format_help()))
    for row in foreign.ROWS:
        assert row.names.split()[0] in listed
        assert not shown & set(normalized(row.names.split()))


@pytest.mark.slow
def test_a_server_starts_with_all_the_arguments_that_can_go_together(tiny_model, adapter, tmp_path):
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

    spans = []

    class Collector(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            spans.extend(request.resource_spans[0].scope_spans[0].spans)
            return trace_service_pb2.ExportTraceServiceResponse()

    collector, port, log = grpc.server(ThreadPoolExecutor(1)), free_port(), tmp_path / "log"
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Collector(), collector)
    endpoint = f"http://127.0.0.1:{collector.add_insecure_port('127.0.0.1:0')}"
    collector.start()
    words = ["serve", tmp_path / "models", "--model_name=service", "--host=127.0.0.1", "--port", port]
    words += ["--grpc_port", free_port(), "--kv-cache-memory-bytes=16M", "--api-key", SECRET]
    words += [*shlex.split(f"{TUNED} {TOOLS} {THINKING} {SCRIPT}"), *SMALL, *speculating(tiny_model)]
    words += ["--disable_special_tokens", "--backend=huggingface", "--disable_lower_case", "--return_token_type_ids"]
    words += ["--max_length=512", "--disable_log_requests", "--max_log_len=9", "--predictor_protocol=v2"]
    words += ["--lora-modules", json.dumps({"name": "sample", "path": str(adapter), "base_model_name": "base"})]
    words += [*controllers_adapters(adapter), "--otlp-traces-endpoint", endpoint, "--collect-detailed-traces", "all"]
    # The model is linked late, as the sidecar of an oci:// model does.
    env = {"VLLM_ADDITIONAL_ARGS": SAMPLES, "MODEL_INIT_MODE": "async", "OTEL_BSP_SCHEDULE_DELAY": "200"}
    with running([sys.executable, "-m", "kserve_llm", *words], log, cwd=ROOT, env=os.environ | env) as process:
        server = Server("llm", f"http://127.0.0.1:{port}", "", process, log)
        wait_for(lambda: server.answers("/v2/health/live") and "Waiting for" in server.log(), "the wait", seconds=400)
        (tmp_path / "models").symlink_to(tiny_model)
        wait_for(lambda: server.answers("/v2/health/ready"), "readiness", seconds=400)

        def complete(model, key=SECRET):
            body, headers = {"model": model, "prompt": "hi", "max_tokens": 3}, {"authorization": f"Bearer {key}"}
            return httpx.post(f"{server.url}/openai/v1/completions", json=body, headers=headers, timeout=120)

        for name in ("llm", f"{PUBLISHED}llm", "service", "sample", "sql", f"{PUBLISHED}sql"):
            assert complete(name).status_code == 200
        assert complete("llm", "wrong").status_code == 401
        assert server.metric('vllm:prompt_tokens_total{model_name="llm"') > 0
        wait_for(lambda: any(span.name == "inference" for span in spans), "spans over gRPC")
        assert [server.log().count(f"{flag} has no effect") for flag in ("--enforce-eager", "--block-size")] == [1, 1]
        assert "its draft model has" in server.log()
        assert "of up to 512 tokens" in server.log()
        assert SECRET not in server.log()
    collector.stop(0)


@pytest.mark.slow
def test_kserves_own_parser_shows_no_value_either():
    done = subprocess.run([sys.executable, "-m", "kserve_llm", f"--pre={SECRET}"], capture_output=True, cwd=ROOT)
    assert (done.returncode, b"--pre" in done.stderr, SECRET.encode() in done.stderr) == (2, True, False)
