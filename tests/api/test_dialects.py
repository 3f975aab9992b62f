"""What must hold in every dialect alike."""

import json

import httpx
import pytest

from kserve_llm.config import Config
from kserve_llm.parameters import PARAMETERS
from kserve_llm.service.validate import operator_defaults
from tests.api.openai.kit import HELLO, say
from tests.support.server import KEYED, ROOT

DIALECTS = {
    "/v2/models/tiny/generate": lambda fields: {"text_input": "a", "parameters": {"max_tokens": 9} | fields},
    "/generate": lambda fields: {"inputs": "a", "parameters": {"max_new_tokens": 9} | fields},
    "/v1/completions": lambda fields: {"prompt": "a", "max_tokens": 9} | fields,
    "/v1/chat/completions": lambda fields: {"messages": HELLO, "max_tokens": 9} | fields,
    "/v1/responses": lambda fields: {"input": "a", "max_output_tokens": 9} | fields,
    "/v1/messages": lambda fields: {"messages": HELLO, "max_tokens": 9} | fields,
}
DEEP = "[" * 900 + "]" * 900
every_dialect = pytest.mark.parametrize("path", DIALECTS)


def ask(server, path, **fields):
    return httpx.post(server.url + path, json=DIALECTS[path](fields), headers=KEYED, timeout=300)


@every_dialect
@pytest.mark.parametrize(("stop", "finishes"), [("", True), ([""], True), (["", "two"], False)])
def test_an_empty_stop_string_is_ignored(tiny_server, path, stop, finishes):
    response = ask(tiny_server, path, stop=stop, **say(" one two three"))
    assert (response.status_code, "one" in response.text, "three" in response.text) == (200, True, finishes)


@pytest.mark.parametrize(("stop", "kept"), [("", None), ([""], None), (["", "a"], ["a"]), ([], [])])
def test_an_empty_stop_string_is_ignored_in_the_operators_defaults(stop, kept):
    assert operator_defaults(Config(generation_defaults={"stop": stop})).stop == kept


@every_dialect
@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": DEEP},
        {"structured_outputs": f'{{"json": {DEEP}}}'},
        {"structured_outputs": json.dumps({"json": DEEP})},
        {"guided_json": DEEP},
        {"schema": DEEP},
        {"grammar": {"type": "json", "value": DEEP}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": DEEP}}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_json_in_a_string_is_held_to_the_depth_of_a_body(tiny_server, path, fields):
    response = ask(tiny_server, path, **fields)
    assert response.status_code in (400, 422)
    assert (next(iter(fields)) in response.text, "--max_json_depth" in response.text) == (True, True)


def test_null_means_not_set_in_a_repository_request(full_server):
    body = {"parameters": {"unload_dependents": None}}
    assert httpx.post(f"{full_server.url}/v2/repository/models/pirate/unload", json=body, timeout=120).is_success


def test_deep_json_in_the_strings_that_one_dialect_has(tiny_server):
    assert "--max_json_depth" in ask(tiny_server, "/v2/models/tiny/generate", sampling_parameters=DEEP).text
    text = {"format": {"type": "json_schema", "schema": DEEP}}
    assert "--max_json_depth" in ask(tiny_server, "/v1/responses", text=text).text
    # An earlier call's arguments are the model's own text, so they need not be JSON at all.
    for depth in (900, 960, 5000):
        call = {"id": "1", "function": {"name": "f", "arguments": "[" * depth + "]" * depth}}
        messages = [*HELLO, {"role": "assistant", "tool_calls": [call]}]
        assert ask(tiny_server, "/v1/chat/completions", messages=messages).status_code in (200, 400)


@every_dialect
@pytest.mark.parametrize("name", [name for name, each in PARAMETERS.items() if each.metadata["from_model"]])
def test_a_parameters_declared_bounds_are_checked_and_published(tiny_server, path, name):
    low, high = PARAMETERS[name].metadata["bounds"]
    assert f"`{name}` must be from {low} to {high}" in ask(tiny_server, path, **{name: high + 1}).text
    dialect = {"v1": "openai", "v2": "v2", "ge": "tgi"}[path[1:3]]
    schemas = json.loads((ROOT / f"openapi/{dialect}.json").read_text())["components"]["schemas"]
    shown = schemas["ChatRequest" if dialect == "openai" else "GenerateParameters"]["properties"][name]
    assert (shown["minimum"], shown["maximum"]) == (low, high)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v2/models/tiny/generate", {"max_tokens": 300, "top_logprobs": 20, "ignore_eos": True}),
        ("/generate", {"max_new_tokens": 300, "top_n_tokens": 20, "ignore_eos_token": True}),
        ("/v1/completions", {"max_tokens": 300, "logprobs": 20, "ignore_eos": True}),
        ("/v1/chat/completions", {"max_tokens": 300, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}),
        ("/v1/responses", {"max_output_tokens": 300, "top_logprobs": 20, "ignore_eos": True}),
    ],
)
def test_a_reply_that_is_not_streamed_is_limited(guarded_server, path, fields):
    response = ask(guarded_server, path, **fields)
    assert (response.is_client_error, "--max_reply_tokens" in response.text) == (True, True)


@pytest.mark.parametrize(
    ("fields", "name", "version"),
    [
        ({}, "tiny", "1"),
        ({"adapter_id": "tiny"}, "tiny", "1"),
        ({"adapter_id": "tuned"}, "tuned", "2"),
        ({"adapter_id": "tuned/2"}, "tuned", "2"),
        ({"lora_name": "pirate"}, "pirate", "1"),
        ({"merged_adapters": {"ids": ["tuned", "tuned/2"]}}, "tuned+tuned", "2+2"),
    ],
)
def test_a_v2_reply_names_the_adapter_that_answered(full_server, fields, name, version):
    import grpc
    from kserve.protocol.grpc.grpc_predict_v2_pb2 import ModelInferRequest
    from kserve.protocol.grpc.grpc_predict_v2_pb2_grpc import GRPCInferenceServiceStub

    from kserve_llm.api.v2.proto import TRITON

    url, values = f"{full_server.url}/v2/models/tiny", {"text_input": "a", "sampling_parameters": json.dumps(fields)}
    tensors = [{"name": key, "datatype": "BYTES", "shape": [1]} for key in values]
    inputs = [tensor | {"data": [values[tensor["name"]]]} for tensor in tensors]
    events = httpx.post(f"{url}/generate_stream", json=values, timeout=300).text.split("data: ")[1:]
    replies = [httpx.post(f"{url}/generate", json=values).json(), *map(json.loads, events)]
    replies.append(httpx.post(f"{url}/infer", json={"inputs": inputs}).json())
    assert {(reply["model_name"], reply["model_version"]) for reply in replies} == {(name, version)}

    inputs = [tensor | {"contents": {"bytes_contents": [values[tensor["name"]].encode()]}} for tensor in tensors]
    request = ModelInferRequest(model_name="tiny", inputs=inputs)
    with grpc.insecure_channel(full_server.grpc) as channel:
        stream = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
        [streamed] = map(TRITON["StreamResponse"].FromString, stream(iter([request.SerializeToString()])))
        for reply in (GRPCInferenceServiceStub(channel).ModelInfer(request), streamed.infer_response):
            assert (reply.model_name, reply.model_version) == (name, version)
