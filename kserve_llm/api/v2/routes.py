"""V2 over REST: health, metadata, generate and infer."""

from collections.abc import AsyncIterator
from typing import Any

import orjson
from starlette.responses import Response

from kserve_llm.api.fields.base import validated
from kserve_llm.api.http import large
from kserve_llm.api.http.body import parse_json
from kserve_llm.api.http.routing import Call, Dialect
from kserve_llm.api.http.sse import EventStream, event
from kserve_llm.api.openai.replies import finish_reason
from kserve_llm.api.v2 import predict, schemas, tensors
from kserve_llm.api.v2.dialect import Outputs, V2Request, infer_request
from kserve_llm.errors import InvalidRequest, Unavailable, excerpt
from kserve_llm.service.catalog import Target
from kserve_llm.service.generation import Generation
from kserve_llm.service.request import Chunk, PromptDetails, Token

V2 = Dialect("v2")
_JSON_LENGTH = "Inference-Header-Content-Length"


async def _target(call: Call) -> Target:
    return await call.find(call.path["name"], call.path.get("version"))


async def live(call: Call) -> Any:
    """Whether every engine is alive."""
    for service in call.catalog.services:
        if not service.live:
            raise Unavailable(f"the model {service.name} has failed")
    return {"live": True, "status": "alive"}


async def ready(call: Call) -> Any:
    """Whether every model takes requests."""
    for service in call.catalog.services:
        service.require_ready()
    return {"ready": True}


async def model_ready(call: Call) -> Any:
    """Whether a model takes requests."""
    target = await _target(call)
    target.service.require_ready()
    return {"name": target.name, "ready": True}


def _tensors_of(target: Target) -> tuple[list[tuple[str, str, list[int]]], ...]:
    """The name, datatype and shape of each input, and of each output. Only the first input is required."""
    if target.service.pools:
        return [(predict.INPUT, "BYTES", [-1])], [(predict.OUTPUT, *predict.output_of(target.service))]
    inputs = [(name, datatype, [-1 if name == "text_input" else 1]) for name, datatype in tensors.INPUTS.items()]
    return inputs, [(name, datatype, [-1]) for name, datatype in tensors.OUTPUTS.items()]


def metadata_of(target: Target) -> dict[str, Any]:
    inputs, outputs = ([tensors.Tensor(*each, None).metadata for each in side] for side in _tensors_of(target))
    names = {"name": target.name, "versions": [target.version], "platform": "kserve-llm"}
    return names | {"inputs": inputs, "outputs": outputs}


async def metadata(call: Call) -> Any:
    """A model's tensors."""
    return metadata_of(await _target(call))


def config_of(target: Target) -> dict[str, Any]:
    """The part of Triton's model configuration that its clients read."""

    def described(name: str, datatype: str, shape: list[int]) -> dict[str, Any]:
        return {"name": name, "data_type": "TYPE_" + datatype.replace("BYTES", "STRING"), "dims": shape}

    (inputs, outputs), pools = _tensors_of(target), target.service.pools
    return {
        "name": target.name,
        "backend": "kserve-llm",
        "max_batch_size": 0,
        "input": [
            described(name, datatype, shape if pools else [1]) | {"optional": index > 0}
            for index, (name, datatype, shape) in enumerate(inputs)
        ],
        "output": [described(*each) for each in outputs],
        "model_transaction_policy": {"decoupled": not pools},
    }


async def model_config(call: Call) -> Any:
    """Triton's model configuration."""
    return config_of(await _target(call))


async def _start(call: Call) -> tuple[V2Request, Outputs, dict[str, Any]]:
    """The request, its outputs, and the fields that each reply or event has."""
    target, config = await _target(call), call.catalog.config
    request = await call.parse(lambda: V2Request.from_json(parse_json(call.raw, config), config))
    if len(request.prompts) != 1:
        raise InvalidRequest(f"must be one string, got {len(request.prompts)}; infer takes several", field="text_input")
    if request.body.n != 1:
        raise InvalidRequest(f"must be 1, got {request.body.n}; infer can return several", field="n")
    outputs = await request.start(target, len(call.raw))
    call.record.generation = outputs.generation
    return request, outputs, outputs.model | ({} if request.body.id is None else {"id": request.body.id})


def _token(token: Token) -> dict[str, Any]:
    value: dict[str, Any] = {"id": token.id, "text": token.text, "logprob": token.logprob, "special": token.special}
    if token.top:
        value["top_logprobs"] = [_token(each) for each in token.top]
    return value


def _outcome(generation: Generation, last: Chunk, prompt: PromptDetails | None) -> dict[str, Any]:
    outcome: dict[str, Any] = {"finish_reason": last.finish, "prompt_tokens": generation.prompt_tokens}
    outcome |= {"generated_tokens": generation.completion_tokens, "seed": generation.seed}
    if prompt:
        outcome["prompt_logprobs"] = [_token(token) for token in prompt.tokens]
    return outcome


async def generate(call: Call) -> Any:
    """Continue a prompt."""
    request, outputs, head = await _start(call)
    generation = outputs.generation

    def write(choices: list[list[Chunk]]) -> Response:
        chunks, prompt = choices[0], choices[0][0].prompt
        reply = head | {name: values[0] for name, values in outputs.take(chunks).items()}
        if request.body.details or generation.parameters.top_logprobs or prompt:
            tokens = [_token(chunk.token) for chunk in chunks if chunk.token]
            reply["details"] = _outcome(generation, chunks[-1], prompt) | {"logprobs": tokens}
        return Response(orjson.dumps(reply), media_type="application/json")

    return await large.collect(generation, outputs.config, write)


async def generate_stream(call: Call) -> EventStream:
    """Continue a prompt, one token an event."""
    request, outputs, head = await _start(call)
    generation = outputs.generation
    plain = len(request.wanted) == 1 and not request.echoes

    def write(chunks: list[Chunk], prompt: PromptDetails | None) -> bytes:
        events = []
        for chunk in chunks:
            value = {**head, "text_output": chunk.text, "token": chunk.token and _token(chunk.token)}
            if not plain:
                value |= {name: values[0] for name, values in outputs.take([chunk]).items()}
            if chunk.finish:
                value["details"] = _outcome(generation, chunk, prompt) | {"token": value["token"]}
                value |= {"is_finished": True, "stop_reason": finish_reason(chunk.finish)}
            events.append(event(value))
        return b"".join(events)

    async def writes() -> AsyncIterator[bytes]:
        first = None
        async for chunks in generation:
            first = first or chunks[0]
            if first.prompt and chunks[-1].finish:  # the last event has the scored prompt
                yield await large.WRITERS.run(write, chunks, first.prompt, size=large.size_of([first]))
            else:
                yield write(chunks, None)

    return EventStream(writes(), cut_on_error=True)  # LiteLLM skips the error event


def _read_infer(call: Call, target: Target) -> tuple[schemas.InferRequest, V2Request | predict.PredictRequest]:
    """The body is JSON, which binary tensors may follow."""
    config, raw = call.catalog.config, call.raw
    length = call.headers.get(_JSON_LENGTH, str(len(raw)))
    if not (length.isdecimal() and len(length) < 20 and (end := int(length)) <= len(raw)):
        raise InvalidRequest(f"must be from 0 to the body's {len(raw)}, got {excerpt(length)}", field=_JSON_LENGTH)
    body, inputs = validated(schemas.InferRequest, parse_json(raw[:end], config)), []
    for tensor in body.inputs:
        data, size = tensor.data, tensor.parameters.get("binary_data_size")
        if data is None:
            if not isinstance(size, int) or not 0 <= size <= len(raw) - end:
                raise InvalidRequest("needs data, or a binary_data_size within the body", field=tensor.name[:200])
            data, end = raw[end : end + size], end + size
        inputs.append((tensor.name, tensors.elements(tensor.name, tensor.datatype, tensor.shape, data, config)))
    if end != len(raw):
        raise InvalidRequest(f"the body ends with {len(raw) - end} bytes that belong to no input")
    wanted = [output.name for output in body.outputs]
    return body, infer_request(target.service, inputs, body.parameters, wanted, config)


async def infer(call: Call) -> Response:
    """Continue, embed or classify texts that are given as tensors."""
    target = await _target(call)
    body, request = await call.parse(lambda: _read_infer(call, target))
    started = await request.start(target, len(call.raw))
    call.record.generation = started.generation
    outputs = await started.collect()
    size = sum(len(each.data) for each in outputs) // large.VALUES_A_TOKEN
    return await large.WRITERS.run(_infer_response, body, started.model, outputs, size=size)


def _infer_response(body: schemas.InferRequest, model: dict[str, str], results: list[tensors.Tensor]) -> Response:
    binary = {output.name: output.parameters.get("binary_data") for output in body.outputs}
    outputs, tails = [], []
    for each in results:
        if body.parameters.get("binary_data_output") if binary.get(each.name) is None else binary[each.name]:
            tails.append(tensors.packed(each.datatype, each.data))
            outputs.append(each.metadata | {"parameters": {"binary_data_size": len(tails[-1])}})
        else:
            outputs.append(each.metadata | {"data": large.in_pieces(each.data)})
    text = orjson.dumps({**model, "id": body.id or "", "outputs": outputs})
    if not tails:
        return Response(text, media_type="application/json")
    return Response(b"".join([text, *tails]), 200, {_JSON_LENGTH: str(len(text))}, "application/octet-stream")


def _of_a_model(suffix: str) -> list[str]:
    return ["/v2/models/{name:path}/versions/{version}" + suffix, "/v2/models/{name:path}" + suffix]


ROUTES = [
    V2.get(["/v2/health/live", "/"], live, schemas.ServerLive),
    V2.get(["/v2/health/ready"], ready, schemas.ServerReady),
    V2.get(_of_a_model("/ready"), model_ready, schemas.ModelReady),
    V2.get(_of_a_model("/config"), model_config, dict[str, Any]),
    V2.get(_of_a_model(""), metadata, schemas.ModelMetadata),
    V2.post(_of_a_model("/generate"), generate, schemas.GenerateRequest, schemas.GenerateResponse),
    V2.post(
        _of_a_model("/generate_stream"), generate_stream, schemas.GenerateRequest, event=schemas.GenerateStreamResponse
    ),
    V2.post(_of_a_model("/infer"), infer, schemas.InferRequest, schemas.InferResponse),
    V2.post(
        ["/v1/models/{name:path}:predict"],
        predict.predict,
        predict.PredictRequest,
        predict.PredictResponse,
        error=predict.PredictError,
    ),
]
