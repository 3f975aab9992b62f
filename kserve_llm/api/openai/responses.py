"""POST /v1/responses, without state: each request carries its whole conversation."""

import time
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag
from starlette.responses import Response

from kserve_llm.api.fields.base import Ignored, Int, Kind, Off, RequestSchema
from kserve_llm.api.fields.constraints import constraint_from_format, with_parsed_schema
from kserve_llm.api.fields.sampling import parameter_field
from kserve_llm.api.http import large
from kserve_llm.api.http.routing import Call, json_response
from kserve_llm.api.http.sse import EventStream
from kserve_llm.api.openai.fields import GenerationFields
from kserve_llm.api.openai.messages import (
    ROLES,
    Content,
    FunctionDefinition,
    TemplateFields,
    TextPart,
    ToolKind,
    text_of,
)
from kserve_llm.api.openai.output import ModelResponse, ResponseBuilder
from kserve_llm.api.openai.replies import new_id
from kserve_llm.config import Config
from kserve_llm.errors import InvalidRequest
from kserve_llm.service.generation import Generation
from kserve_llm.service.request import Chat, Chunk, Constraint, Message, ToolCall


class InputItem(RequestSchema):
    """What every item of the input may have."""

    id: Ignored = None
    status: Ignored = None


class InputMessage(InputItem):
    """One turn of the conversation."""

    type: Kind[Literal["message"]] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    """`developer` is rendered as `system`."""
    content: Content
    """A text, or text parts, which are joined by line breaks."""
    phase: Ignored = None


class InputCall(InputItem):
    """A call of an earlier response."""

    type: Kind[Literal["function_call"]]
    call_id: str
    """Ties the call to its output."""
    name: str
    """The function."""
    arguments: str
    """A string of JSON."""
    parsed_arguments: Ignored = None


class InputCallOutput(InputItem):
    """The result of a call."""

    type: Kind[Literal["function_call_output"]]
    call_id: str
    """The call that this answers."""
    output: Content
    """A text, or text parts."""


class InputReasoning(InputItem):
    """An earlier response's thinking, for templates that write it."""

    type: Kind[Literal["reasoning"]]
    content: list[TextPart] = Field(default_factory=list)
    """The thinking."""
    summary: list[TextPart] = Field(default_factory=list)
    """Stands in where there is no content."""


def _item_type(item: Any) -> str:
    return str(item.get("type") or "message") if isinstance(item, dict) else "message"


Item = Annotated[
    Annotated[InputMessage, Tag("message")]
    | Annotated[InputCall, Tag("function_call")]
    | Annotated[InputCallOutput, Tag("function_call_output")]
    | Annotated[InputReasoning, Tag("reasoning")],
    Discriminator(
        _item_type,
        custom_error_type="item_type",
        custom_error_message="must have the type message, function_call, function_call_output or reasoning",
    ),
]


class FunctionTool(FunctionDefinition, ToolKind):
    """A function that the model may call, or in `tool_choice` the name of one."""


class TextOptions(RequestSchema):
    """The form of the text."""

    format: dict[str, Any] | None = None
    """Its type is text, json_object, or json_schema with a `schema`."""
    verbosity: Literal["medium"] = "medium"
    """Not supported."""


class ReasoningOptions(RequestSchema):
    """An effort is not supported: `chat_template_kwargs` sets what the model's template offers."""

    summary: Literal["auto"] = "auto"
    """No summary is written: the thinking comes whole."""


class ResponseRequest(GenerationFields, TemplateFields):
    """Answer a conversation. Nothing is stored, so `previous_response_id` and `conversation` are refused."""

    input: str | list[Item]
    """A user's text, or the conversation so far."""
    instructions: str | None = None
    """A system message, put first."""
    max_tokens: Int | None = parameter_field("max_tokens", alias="max_output_tokens")
    text: TextOptions = TextOptions()
    """Asks for JSON, or for a schema to be followed."""
    tools: list[FunctionTool] = Field(default_factory=list)
    """Functions that the model may call."""
    tool_choice: Literal["none", "auto", "required"] | FunctionTool = "auto"
    """Whether the response is a call, or which function it calls."""
    include: list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = Field(default_factory=list)
    """The first gives the text's logprobs. The second has no effect: thinking comes in the clear."""
    top_logprobs: Int | None = parameter_field("top_logprobs")
    truncation: Literal["auto", "disabled"] = "disabled"
    """`auto` drops the first tokens of a prompt that does not fit."""
    reasoning: ReasoningOptions | None = None
    """No effect, and an effort is refused."""
    background: Off = False

    def constraint(self, config: Config) -> Constraint | None:
        own, other = constraint_from_format(self.text.format, "text.format"), super().constraint(config)
        if own and other:
            raise InvalidRequest("cannot be combined with `text.format`", field=other.field)
        return with_parsed_schema(own, config) if own else other

    def chat(self) -> Chat:
        system = [Message("system", self.instructions)] if self.instructions else []
        turns = [Message("user", self.input)] if isinstance(self.input, str) else _messages(self.input)
        return Chat(
            messages=system + turns,
            tools=[tool.tool() for tool in self.tools],
            tool_choice=self.tool_choice.tool() if isinstance(self.tool_choice, FunctionTool) else self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            template_kwargs=self.chat_template_kwargs,
        )


def _messages(items: list[Item]) -> list[Message]:
    """An assistant's thinking, text and calls are separate items here, and one message in a template."""
    messages: list[Message] = []
    calls: list[ToolCall] = []  # of the last message
    for item in items:
        last = messages[-1] if messages and messages[-1].role == "assistant" else None
        if isinstance(item, InputCallOutput):
            messages.append(Message("tool", text_of(item.output), tool_call_id=item.call_id))
        elif isinstance(item, InputReasoning):
            thinking = "\n".join(part.text for part in item.content or item.summary)
            messages.append(Message("assistant", reasoning=thinking))
        elif isinstance(item, InputCall):
            if not (last and last.tool_calls):
                calls = []
                messages.append(replace(messages.pop() if last else Message("assistant"), tool_calls=calls))
            calls.append(ToolCall(item.call_id, item.name, item.arguments))
        elif item.role == "assistant" and last and not last.content:
            messages[-1] = replace(last, content=text_of(item.content))
        else:
            messages.append(Message(ROLES.get(item.role, item.role), text_of(item.content)))
    return messages


def _opening(body: ResponseRequest, model: str, generation: Generation) -> ModelResponse:
    choice = body.tool_choice
    return {
        "id": new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
        "instructions": body.instructions,
        "max_output_tokens": body.max_tokens,
        "temperature": generation.parameters.temperature,
        "top_p": generation.parameters.top_p,
        "text": {"format": body.text.format or {"type": "text"}},
        "tools": [tool.model_dump() for tool in body.tools],
        "tool_choice": choice if isinstance(choice, str) else {"type": "function", "name": choice.name},
        "parallel_tool_calls": body.parallel_tool_calls,
        "truncation": body.truncation,
        "metadata": body.metadata or {},
    }


async def respond(call: Call) -> Response | EventStream:
    """Answer a conversation, as output items."""
    body = await call.body(ResponseRequest)
    target = await call.find(body.model)
    own = {"truncate": -1} if body.truncation == "auto" and body.truncate is None else {}
    field_names = {"prompt": "input", "messages": "input", "max_tokens": "max_output_tokens"}
    request = await call.parse(lambda: body.request(target, [body.chat()], own, field_names))
    generation = await call.generate(target.service, request)
    logprobs = bool(body.top_logprobs) or "message.output_text.logprobs" in body.include
    builder = ResponseBuilder(_opening(body, target.name, generation), generation, logprobs, body.stream)

    async def events() -> AsyncIterator[bytes]:
        yield builder.take_events()
        async for chunks in generation:
            for chunk in chunks:
                builder.add(chunk)
            yield builder.take_events()

    def write(choices: list[list[Chunk]]) -> Response:
        for chunk in choices[0]:
            builder.add(chunk)
        return json_response(builder.response)

    return EventStream(events()) if body.stream else await large.collect(generation, target.service.config, write)
