"""POST /v1/messages and /v1/messages/count_tokens."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from starlette.responses import Response

from kserve_llm.api.anthropic.conversation import Conversation
from kserve_llm.api.anthropic.errors import NO_THREADS, AnthropicError, render_error
from kserve_llm.api.anthropic.replies import MessageBuilder, MessageEvent, OutputMessage
from kserve_llm.api.fields.base import Ignored, Int, Metadata, ResponseDict, Unsupported
from kserve_llm.api.fields.sampling import SamplingFields, parameter_field
from kserve_llm.api.http import large
from kserve_llm.api.http.routing import Call, Dialect, json_response
from kserve_llm.api.http.sse import EventStream, event
from kserve_llm.config import Config
from kserve_llm.errors import InvalidRequest, RequestError
from kserve_llm.parameters import Parameters
from kserve_llm.service.catalog import Target
from kserve_llm.service.generation import Generation
from kserve_llm.service.request import Chunk, Constraint, Request

ANTHROPIC = Dialect("anthropic", AnthropicError, render_error, prefixes=["/v1/messages"], lenient=True)
PING_SECONDS = 10.0


class MessageRequest(SamplingFields, Conversation):
    """Answer a conversation."""

    max_tokens: Int | None = parameter_field(
        "max_tokens", description="Most tokens in the reply. It is cut down to what the context has left."
    )
    stop_sequences: list[str] | None = None
    """Strings that end the reply. They are left out of it."""
    stream: bool = False
    """Answer with server-sent events."""
    metadata: Metadata = None
    service_tier: Ignored = None
    inference_geo: Ignored = None
    diagnostics: Ignored = None
    container: Unsupported = None
    compaction: Unsupported = None
    thread: dict[str, Any] | None = None
    """Not supported. The refusal tells Anthropic's tool runner to send the whole conversation instead."""

    def constraint(self, config: Config) -> Constraint | None:
        own, other = self.output_config.format or self.output_format, super().constraint(config)
        field = "output_config.format" if self.output_config.format else "output_format"
        if own and other:
            raise InvalidRequest(f"cannot be combined with `{field}`", field=other.field)
        return Constraint("json", own.json_schema, f"{field}.schema") if own else other

    def request(self, target: Target) -> Request:
        if self.thread is not None:
            raise InvalidRequest("is not supported: send the whole conversation", field="thread", code=NO_THREADS)
        stop = {} if self.stop_sequences is None else {"stop": self.stop_sequences}
        if stop and "stop" in self.model_fields_set:
            raise InvalidRequest("cannot be combined with `stop_sequences`", field="stop")
        return Request(
            prompts=[self.chat()],
            parameters=self.to_parameters(**stop),
            fallbacks=Parameters(temperature=1.0),
            clamp_max_tokens=True,
            adapters=target.adapters,
            constraint=self.constraint(target.service.config),
            processors=self.processors(),
            cache_salt=self.cache_salt,
            priority=self.priority,
            field_names=self.field_names(target.service.config) | dict.fromkeys(stop, "stop_sequences"),
        )


class TokenCount(ResponseDict):
    """The size of a prompt."""

    input_tokens: int
    """All of its tokens, whether or not they are cached."""


def _report_built_in_tools(call: Call, body: Conversation) -> None:
    for index, tool in enumerate(body.tools):
        if tool.type != "custom":
            call.ignore(f"tools.{index} ({tool.type})")


async def create_message(call: Call) -> Response | EventStream:
    """Answer a conversation."""
    body = await call.body(MessageRequest)
    target = await call.find(body.model)
    _report_built_in_tools(call, body)
    generation = await call.generate(target.service, await call.parse(lambda: body.request(target)))
    builder = MessageBuilder(generation, target.name, bool(body.thinking and body.thinking.display == "omitted"))
    if body.stream:
        return EventStream(stream_events(generation, builder))
    return await large.collect(generation, target.service.config, lambda all: json_response(builder.whole(all[0])))


async def stream_events(generation: Generation, builder: MessageBuilder) -> AsyncIterator[bytes]:
    """Clients give up on a silent stream, and a CPU can take minutes over a long prompt, so the wait has pings."""

    def written(chunks: list[Chunk]) -> bytes:
        return b"".join(event(each, each["type"]) for each in builder.events(chunks))

    first = asyncio.ensure_future(anext(generation))
    try:
        while not (await asyncio.wait([first], timeout=PING_SECONDS))[0]:
            yield event({"type": "ping"}, "ping")
    finally:
        first.cancel()
    yield written(first.result())
    async for chunks in generation:
        yield written(chunks)


async def count_tokens(call: Call) -> TokenCount:
    """Count the tokens of a conversation's prompt."""
    body = await call.body(MessageRequest)  # people send the very body that they are about to have answered
    target = await call.find(body.model)
    _report_built_in_tools(call, body)
    request = await call.parse(lambda: body.request(target))
    try:
        pipeline = await target.pipeline()
        return {"input_tokens": len(await pipeline.tokenize(request.prompts[0]))}
    except RequestError as error:
        error.field = request.field_names.get(error.field or "", error.field)
        raise


ROUTES = [
    ANTHROPIC.post(["/v1/messages"], create_message, MessageRequest, OutputMessage, event=MessageEvent),
    ANTHROPIC.post(["/v1/messages/count_tokens"], count_tokens, MessageRequest, TokenCount),
]
