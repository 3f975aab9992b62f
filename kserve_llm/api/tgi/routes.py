"""TGI's routes, and Predibase's paths to them."""

import importlib.metadata
import os
import re
from dataclasses import replace
from typing import Any

from starlette.responses import Response

from kserve_llm.api.http import large
from kserve_llm.api.http.routing import Call, Dialect, json_response
from kserve_llm.api.http.sse import EventStream
from kserve_llm.api.tgi import replies
from kserve_llm.api.tgi.schemas import GenerateRequest, GenerateResponse, Info, StreamResponse, TokenizeRequest
from kserve_llm.api.v2.routes import ready
from kserve_llm.errors import InvalidRequest, RequestError
from kserve_llm.parameters import PARAMETERS, Parameters
from kserve_llm.service.catalog import Target
from kserve_llm.service.images.marks import image_mark
from kserve_llm.service.request import Chunk, Request
from kserve_llm.service.validate import room
from kserve_llm.types import Task

_PIPELINES = {
    Task.GENERATION: "text-generation",
    Task.TEXT2TEXT: "text2text-generation",
    Task.EMBEDDING: "feature-extraction",
    Task.CLASSIFICATION: "text-classification",
}
TGI = Dialect("tgi")
_PREDIBASE = "/{tenant}/deployments/v2/llms/{name:path}"
_VERSION = next((each.version for each in importlib.metadata.distributions(name="kserve-llm")), "not installed")
# As in TGI, generation_config.json does not apply, so each parameter that it could set has its plain default.
_PLAIN = {name: each.metadata["default"] for name, each in PARAMETERS.items() if each.metadata["from_model"]}
_FIELD_NAMES = {"prompt": "inputs", "max_tokens": "max_new_tokens", "n": "best_of"}
_IMAGE = re.compile(r"!\[\]\(((?:data|https?):[^()]*+)\)")


def _prompt(inputs: str, target: Target) -> str:
    """As in TGI, `![](url)` is an image for a model that takes them, and text for any other."""
    target.service.require_ready()
    if not target.service.info.image_tokens:
        return inputs
    most = target.service.config.max_images + 1  # enough to be refused: a body has room for millions
    return _IMAGE.sub(lambda found: image_mark(found[1]), inputs, count=most)


def _request(body: GenerateRequest, target: Target) -> Request:
    options = body.parameters
    top = max(("top_n_tokens", "return_k_alternatives"), key=lambda name: getattr(options, name) or 0)
    asked = options.to_parameters(
        max_tokens=options.max_new_tokens,
        top_logprobs=getattr(options, top),
        prompt_logprobs=0 if options.decoder_input_details else None,
    )
    # TGI's rule: a parameter that reshapes the distribution switches sampling on.
    reshaped = any(value not in (None, 1) for value in (asked.temperature, asked.top_p, asked.typical_p))
    samples = asked.temperature != 0 and bool(options.do_sample or reshaped or asked.min_p or (asked.top_k or 0) > 0)
    if options.best_of > 1 and not samples:
        raise InvalidRequest("above 1 needs sampling: set `do_sample`, and no `temperature` of 0", field="best_of")
    if options.return_full_text:
        large.check_echo(len(body.inputs), options.best_of, target.service.config, "return_full_text")
    if not samples and (options.do_sample is False or asked.temperature is not None):
        asked = replace(asked, temperature=0.0)
    return Request(
        prompts=[_prompt(body.inputs, target)],
        # Clients send `stop: []` for none, which must not hide the operator's.
        parameters=replace(asked, stop=asked.stop or None),
        defaults=replace(Parameters(**_PLAIN), temperature=float(samples)),
        n=options.best_of,
        adapters=options.adapters(target),
        constraint=options.constraint(target.service.config),
        processors=options.processors(),
        cache_salt=options.cache_salt,
        priority=options.priority,
        add_special_tokens=body.add_special_tokens,
        keep_stop_text=True,
        field_names=_FIELD_NAMES | {"top_logprobs": top},
    )


async def _generate(call: Call) -> Response | EventStream:
    """Generate a reply, or stream it. At the root, a reply comes as a list of one."""
    body = await call.body(GenerateRequest)
    stream, as_list = body.stream or str(call.record.route).endswith("_stream"), call.record.route == "/"
    if stream and body.parameters.best_of > 1:
        raise InvalidRequest("must be 1 in a stream", field="best_of")
    if stream and body.parameters.decoder_input_details:
        raise InvalidRequest("must be false in a stream", field="decoder_input_details")
    if "name" in call.path and body.model not in (None, call.path["name"]):
        raise InvalidRequest("must be the model that the path names, or be left out", field="model")
    target = await call.find(call.path.get("name", body.model))
    generation = await call.generate(target.service, await call.parse(lambda: _request(body, target)))
    if stream:
        return EventStream(replies.events(generation, body), {"x-prompt-tokens": str(generation.prompt_tokens)})

    def write(choices: list[list[Chunk]]) -> Response:
        answer = replies.response(generation, body, choices)
        return json_response([answer] if as_list else answer, headers=replies.headers(generation, body))

    return await large.collect(generation, target.service.config, write)


async def tokenize(call: Call) -> Any:
    """POST /tokenize for a body with `inputs`. The route is shared, so errors are put in TGI's shape here."""
    call.lenient = TGI.lenient
    try:
        body = await call.body(TokenizeRequest)
        target = await call.find(body.model)
        pipeline = await target.service.pipeline(body.parameters.adapters(target))
        spans = await pipeline.token_spans(body.inputs, body.add_special_tokens)
    except RequestError as error:
        error.field = _FIELD_NAMES.get(error.field or "", error.field)
        return call.refuse(TGI, error)
    tokens = ({"id": token, "text": body.inputs[start:end], "start": start, "stop": end} for token, start, end in spans)
    return await large.WRITERS.run(lambda: json_response(list(tokens)), size=len(spans))


async def _info(call: Call) -> Info:
    """The model and its limits."""
    service = call.catalog.default
    service.require_ready()
    config, info = service.config, service.info
    capacity = info.max_num_seqs + config.max_queue
    from_hub = config.model_id and "://" not in config.model_id and not os.path.exists(config.model_id)
    return Info(
        model_id=config.source if from_hub else service.name,
        model_pipeline_tag="image-text-to-text" if info.image_tokens else _PIPELINES[info.task],
        model_dtype=info.dtype,
        model_device_type=info.device.partition(":")[0],
        max_concurrent_requests=capacity,
        max_best_of=min(config.max_choices, capacity),
        max_stop_sequences=config.max_stop_sequences,
        max_input_tokens=min(info.encoder_len or room(info), room(info) - (not info.task.pools)),
        max_total_tokens=room(info),
        max_client_batch_size=min(config.max_choices, capacity),
        validation_workers=2,
        router="kserve-llm",
        version=_VERSION,
    )


async def _health(call: Call) -> Response:
    """200 when ready, and otherwise 503."""
    await ready(call)
    return Response()


ROUTES = [
    TGI.post(["/"], _generate, GenerateRequest, list[GenerateResponse], event=StreamResponse),
    TGI.post(
        ["/generate", f"{_PREDIBASE}/generate"], _generate, GenerateRequest, GenerateResponse, event=StreamResponse
    ),
    TGI.post(["/generate_stream", f"{_PREDIBASE}/generate_stream"], _generate, GenerateRequest, event=StreamResponse),
    TGI.get(["/info"], _info, Info),
    TGI.get(["/health", "/ping"], _health),
]
