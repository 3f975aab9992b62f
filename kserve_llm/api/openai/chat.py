"""POST /v1/chat/completions."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NotRequired

from pydantic import Field
from starlette.responses import Response

from kserve_llm.api.fields.base import Ignored, Int, Kind, Off, ResponseDict
from kserve_llm.api.fields.sampling import parameter_field
from kserve_llm.api.http.routing import Call
from kserve_llm.api.http.sse import EventStream
from kserve_llm.api.openai import replies
from kserve_llm.api.openai.fields import ChoiceFields
from kserve_llm.api.openai.messages import ConversationFields
from kserve_llm.api.openai.replies import PromptLogprobs, TokenLogprob
from kserve_llm.errors import InvalidRequest
from kserve_llm.service.request import Chunk, Reply, Token, ToolDelta

Finish = Literal["stop", "length", "tool_calls"]


class ChatRequest(ChoiceFields, ConversationFields):
    """Answer a conversation, written out by the model's chat template."""

    max_completion_tokens: Int | None = parameter_field("max_tokens")
    max_tokens: Int | None = parameter_field("max_tokens", description="`max_completion_tokens` wins over it.")
    logprobs: bool = False
    """Give each token's logprob."""
    top_logprobs: Int | None = parameter_field("top_logprobs")
    modalities: list[Literal["text"]] | None = None
    """Only text is supported."""
    verbosity: Ignored = None
    prediction: Ignored = None
    echo: Off = False


class FunctionCall(ResponseDict):
    """The function of a tool call."""

    name: NotRequired[str]
    """In a stream, only in a call's first piece."""
    arguments: str
    """A string of JSON, or in a stream its next piece."""


class ChatToolCall(ResponseDict):
    """A tool call, or in a stream a piece of one."""

    index: NotRequired[int]
    """In a stream, which call this is a piece of."""
    id: NotRequired[str]
    """In a stream, only in a call's first piece."""
    type: NotRequired[Literal["function"]]
    """In a stream, only in a call's first piece."""
    function: FunctionCall
    """What to call."""


class AssistantMessage(ResponseDict):
    """What the model wrote, or in a stream the next piece of it."""

    role: NotRequired[Literal["assistant"]]
    """In a stream, only in a choice's first event."""
    content: str | None
    """The text, or in a stream its next piece. Null in a whole reply that only calls tools."""
    reasoning: NotRequired[str]
    """What the model thought before it answered."""
    reasoning_content: NotRequired[str]
    """The same, under the name that other clients read."""
    tool_calls: NotRequired[list[ChatToolCall]]
    """The calls, or in a stream their next pieces."""


class ChatLogprobs(ResponseDict):
    """The logprobs of a choice's tokens."""

    content: list[TokenLogprob]
    """Every token, those of thinking, tool calls and the end of the reply too."""


class _ChoiceFields(ResponseDict):
    """What a choice has, streamed or not."""

    index: Annotated[int, Field(description="From 0 to n - 1.")]
    logprobs: Annotated[ChatLogprobs | None, Field(description="Null unless asked for.")]
    finish_reason: Annotated[Finish | None, Field(description="Null until the end. `length` where it was cut short.")]


class ChatChoice(_ChoiceFields):
    """One of the replies to a conversation."""

    message: AssistantMessage
    """The reply."""


class ChatCompletion(replies.Envelope):
    """A reply that is not streamed."""

    object: Kind[Literal["chat.completion"]]
    choices: list[ChatChoice]
    """In the order of their indexes."""
    usage: replies.Usage
    """The tokens read and written."""
    prompt_logprobs: PromptLogprobs | None = None
    """For each of the prompt's tokens but the first, it and its alternatives by id."""


class ChunkChoice(_ChoiceFields):
    """A choice in an event of a stream."""

    delta: AssistantMessage
    """What one token adds to the reply."""


class ChatCompletionChunk(replies.Envelope):
    """One event of a stream."""

    object: Kind[Literal["chat.completion.chunk"]]
    choices: list[ChunkChoice]
    """One; none in the event that has the usage."""


class _ChoiceWriter:
    """Writes finished choices, or a stream's deltas in order."""

    def __init__(self, body: ChatRequest) -> None:
        self.body = body
        self.opened: set[int] = set()

    def delta(self, chunk: Chunk) -> ChunkChoice:
        delta: AssistantMessage = {"content": chunk.text}
        if chunk.index not in self.opened:  # openai's stream helper would join repeated roles
            self.opened.add(chunk.index)
            delta["role"] = "assistant"
        if chunk.reasoning:
            delta["reasoning"] = delta["reasoning_content"] = chunk.reasoning
        if chunk.tool_deltas:
            delta["tool_calls"] = [_call_piece(each) for each in chunk.tool_deltas]
        logprobs = _logprobs([chunk.token] if chunk.token else []) if self.body.logprobs else None
        return {"index": chunk.index, "delta": delta, "logprobs": logprobs, "finish_reason": _finish(chunk)}

    def choice(self, reply: Reply) -> ChatChoice:
        message: AssistantMessage = {"role": "assistant", "content": reply.text}
        if reply.reasoning:
            message["reasoning"] = message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            message["content"] = reply.text or None
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in reply.tool_calls
            ]
        logprobs = _logprobs(reply.tokens) if self.body.logprobs else None
        return {"index": reply.index, "message": message, "logprobs": logprobs, "finish_reason": _finish(reply)}

    def scored_prompt(self, reply: Reply) -> dict[str, Any]:
        if self.body.prompt_logprobs is None or reply.prompt is None:
            return {}
        return {"prompt_logprobs": replies.prompt_logprobs(reply.prompt.tokens, self.body.prompt_logprobs)}


def _call_piece(delta: ToolDelta) -> ChatToolCall:
    piece: ChatToolCall = {"index": delta.index, "function": {"arguments": delta.arguments}}
    if delta.id is not None and delta.name is not None:
        piece["id"], piece["type"], piece["function"]["name"] = delta.id, "function", delta.name
    return piece


def _logprobs(tokens: Sequence[Token]) -> ChatLogprobs:
    return {"content": [replies.token_logprob(token) for token in tokens]}


def _finish(part: Chunk | Reply) -> Finish | None:
    if part.finish is None:
        return None
    return "tool_calls" if part.called_tools else replies.finish_reason(part.finish)


async def chat(call: Call) -> Response | EventStream:
    """Answer a conversation."""
    body = await call.body(ChatRequest)
    body.check(call)
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("needs `logprobs` to be true", field="top_logprobs")
    target = await call.find(body.model)
    limit = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    own = {"max_tokens": getattr(body, limit)}
    field_names = {"prompt": "messages", "max_tokens": limit} | {
        f"tools[{index}].{name}": f"tools[{index}].function.{name}"
        for index in range(min(len(body.tools), target.service.config.max_tools))
        for name in ("name", "parameters")
    }
    request = await call.parse(lambda: body.request(target, [body.chat()], own, field_names, body.n))
    generation = await call.generate(target.service, request)
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    head, writer = replies.envelope("chatcmpl-", kind, target.name), _ChoiceWriter(body)
    if body.stream:
        return replies.stream_choices(generation, head, writer.delta, body.stream_options)
    return await replies.collect_choices(generation, target.service.config, head, writer.choice, writer.scored_prompt)
