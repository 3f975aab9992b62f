"""infer over REST and gRPC, and generate through LiteLLM, with their real clients."""

import json
import struct
import subprocess
import sys
from pathlib import Path

import grpc
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kserve_llm.api.v2 import tensors
from kserve_llm.config import Config
from kserve_llm.errors import InvalidRequest
from tests.api.v2.kit import ENDLESS, generate, scripted, wait_for_load, wait_until_idle
from tests.support.server import ROOT

GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}


def tensor(name, *data, datatype="BYTES", **changes):
    return {"name": name, "datatype": datatype, "shape": [len(data)], "data": list(data)} | changes


def run(*command, **options):
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def expected(client):
    return [generate(client, prompt, **GREEDY)["text_output"] for prompt in ("hello", "🦊 fox")]


def test_a_batch_with_parameters_as_tensors(client, expected):
    inputs = [tensor("text_input", ["hello"], ["🦊 fox"], shape=[2, 1]), tensor("max_tokens", 6, datatype="INT32")]
    request = {"id": "a", "inputs": inputs, "parameters": {"temperature": 0, "ignore_eos": True}}
    assert client.post("versions/1/infer", json=request).json() == {
        "model_name": "tiny",
        "model_version": "1",
        "id": "a",
        "outputs": [tensor("text_output", *expected)],
    }


def test_seeded_choices_differ_and_repeat(client):
    request = {"inputs": [tensor("text_input", "hello")], "parameters": {"n": 3, "seed": 1}}
    first, second = (client.post("infer", json=request).json()["outputs"][0]["data"] for _ in range(2))
    assert first == second
    assert len(set(first)) == 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"inputs": [tensor("prompt", "a")]}, "`inputs` must have a tensor named text_input"),
        ({"inputs": [tensor("text_input", "a")] * 2}, "`text_input` is given twice"),
        ({"inputs": [tensor("text_input")]}, "`text_input` must not be an empty list"),
        ({"inputs": [tensor("text_input", 1, datatype="INT32")]}, "`text_input` must have the datatype BYTES"),
        ({"inputs": [tensor("text_input", "a", shape=[2])]}, "`text_input` must hold the 2 BYTES elements"),
        ({"inputs": [tensor("text_input", "a", shape=[10**9])]}, "`text_input` must have a shape of at most"),
        ({"inputs": [tensor("text_input", data=None)]}, "`text_input` needs data"),
        ({"inputs": [tensor("text_input", "a"), tensor("image", "a")]}, "`image` is not a field"),
        ({"outputs": [{"name": "logits"}]}, "`outputs` must be among text_output"),
        ({"parameters": {"details": True}}, "`details` has no tensor"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(client, changes, message):
    response = client.post("infer", json={"inputs": [tensor("text_input", "a")]} | changes)
    assert response.status_code == 422
    assert response.json()["error"].startswith(message)


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.lists(st.text(max_size=5), max_size=4), st.binary(min_size=1, max_size=6), st.integers(1, 6))
def test_binary_strings_are_read_whole_or_refused(texts, extra, cut):
    def read(raw):
        return tensors.elements("text_input", "BYTES", [len(texts)], raw, Config())

    raw = b"".join(struct.pack("<I", len(text.encode())) + text.encode() for text in texts)
    assert tensors.packed("BYTES", texts) == raw
    assert read(raw) == [text.encode() for text in texts]
    for damaged in {raw + extra, raw[:-cut]} - {raw}:
        with pytest.raises(InvalidRequest):
            read(damaged)


@pytest.mark.parametrize("binary", [True, False])
def test_tritons_http_client(v2_server, expected, binary):
    import tritonclient.http as triton

    def given(name, *values):
        return triton.InferInput(name, [len(values)], "BYTES").set_data_from_numpy(np.array(values, object), binary)

    with triton.InferenceServerClient(v2_server.url.removeprefix("http://")) as client:
        assert (client.is_server_live(), client.is_server_ready(), client.is_model_ready("tiny", "1")) == (True,) * 3
        assert not client.is_model_ready("other")
        assert client.get_model_metadata("tiny")["outputs"][0]["name"] == "text_output"
        assert client.get_model_config("tiny")["input"][0]["data_type"] == "TYPE_STRING"
        inputs = [given("text_input", "hello", "🦊 fox"), given("sampling_parameters", json.dumps(GREEDY))]
        outputs = [triton.InferRequestedOutput(name, binary) for name in ("num_output_tokens", "text_output")]
        result = client.infer("tiny", inputs, outputs=outputs)
        assert [text.decode() if binary else text for text in result.as_numpy("text_output")] == expected
        assert result.as_numpy("num_output_tokens").tolist() == [6, 6]
        assert client.infer("tiny", inputs).as_numpy("text_output")[0].decode() == expected[0]
        with pytest.raises(triton.InferenceServerException, match="must not be compressed"):
            client.infer("tiny", inputs, request_compression_algorithm="gzip")
        with pytest.raises(triton.InferenceServerException, match="--enable_adapter_routes"):
            client.unload_model("tiny")


def test_tritons_grpc_client(v2_server, expected):
    run(Path(__file__).with_name("triton_grpc_checks.py"), v2_server.grpc, json.dumps(expected[0]))
    wait_until_idle(v2_server)  # it left in the middle of a long request


def test_the_triton_example(smol_server):
    assert run(ROOT / "examples/triton_grpc.py", smol_server.grpc, smol_server.name).startswith(" Paris")


def kserve_request(binary, **parameters):
    import kserve

    text = kserve.InferInput("text_input", [2], "BYTES")
    text.set_data_from_numpy(np.array([b"hello", "🦊 fox".encode()], object), binary_data=binary)
    return kserve.InferRequest("tiny", [text], "id-1", parameters=parameters)


def texts_of(response):
    return [text.decode() if isinstance(text, bytes) else text for text in response.outputs[0].as_numpy()]


@pytest.mark.parametrize("binary", [True, False])
async def test_kserves_clients(v2_server, expected, binary):
    import kserve

    async with kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2", timeout=120)) as rest:
        assert await rest.is_server_live(v2_server.url)
        assert await rest.is_server_ready(v2_server.url)
        assert await rest.is_model_ready(v2_server.url, "tiny")
        response = await rest.infer(v2_server.url, kserve_request(binary, **GREEDY), "tiny")
        assert (response.id, texts_of(response)) == ("id-1", expected)
    async with kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v1", timeout=120)) as rest:
        assert await rest.is_server_live(v2_server.url)
        assert await rest.is_model_ready(v2_server.url, "tiny")
    async with kserve.InferenceGRPCClient(v2_server.grpc, timeout=120) as client:
        assert await client.is_server_ready()
        assert await client.is_model_ready("tiny")
        response = await client.infer(kserve_request(binary, **GREEDY))
        assert (response.id, texts_of(response)) == ("id-1", expected)


def test_a_cancelled_grpc_call_stops_its_work(v2_server):
    from kserve.protocol.grpc.grpc_predict_v2_pb2_grpc import GRPCInferenceServiceStub

    with grpc.insecure_channel(v2_server.grpc) as channel:
        request = kserve_request(True, sampling_parameters=json.dumps(ENDLESS)).to_grpc()
        call = GRPCInferenceServiceStub(channel).ModelInfer.future(request)
        wait_for_load(v2_server, 2)
        call.cancel()
        wait_until_idle(v2_server)
        with pytest.raises(grpc.RpcError, match="not a valid ModelInferRequest"):
            channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"\xff")


@pytest.mark.usefixtures("only_loopback")  # it would ask the hub for a chat template
def test_litellms_triton_provider(v2_server, tokenizer):
    import litellm

    def complete(**options):
        messages = [{"role": "user", "content": "hello"}]
        return litellm.completion(
            "triton/tiny", messages, api_base=f"{v2_server.url}/v2/models/tiny/generate", **options
        )

    ids = tokenizer.convert_tokens_to_ids(["a", "▁fox"])
    assert complete(max_completion_tokens=2, **scripted(ids)).choices[0].message.content == "a fox"
    chunks = [chunk.choices[0] for chunk in complete(max_tokens=2, stream=True, **scripted(ids))]
    assert ("".join(chunk.delta.content or "" for chunk in chunks), chunks[-1].finish_reason) == ("a fox", "length")
    with pytest.raises(litellm.BadRequestError, match="top_k"):
        complete(max_tokens=2, top_k=-5)
    with pytest.raises(Exception, match="incomplete chunked read"):
        list(complete(max_tokens=5, stream=True, **scripted(ids, then_fail=True)))
