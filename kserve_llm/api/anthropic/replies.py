"""A reply's content blocks, built from chunks, and the events that tell of each change."""

import secrets
from typing import Any, Literal, NotRequired

import orjson
import pydantic_core

from kserve_llm.api.anthropic.blocks import signature_of
from kserve_llm.api.fields.base import Kind, ResponseDict
from kserve_llm.errors import GenerationFailed
from kserve_llm.service.generation import Generation
from kserve_llm.service.request import Chunk
from kserve_llm.types import FinishReason

StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]


class OutputBlock(ResponseDict):
    """A part of a reply. In `content_block_start` its text, thinking, signature and input are empty."""

    type: Kind[Literal["text", "thinking", "tool_use"]]
    text: NotRequired[str]
    """In a text block."""
    thinking: NotRequired[str]
    """In a thinking block. Empty where the request omits it."""
    signature: NotRequired[str]
    """In a thinking block. It signs nothing, but holds the thinking that was omitted, in base64."""
    id: NotRequired[str]
    """In a call: what its result must name."""
    name: NotRequired[str]
    """In a call: the tool."""
    input: NotRequired[Any]
    """In a call: an object of its arguments, or of those that were finished where it was cut short."""


class OutputTokensDetails(ResponseDict):
    """What the output tokens went to."""

    thinking_tokens: int
    """Output tokens that were thinking."""


class Usage(ResponseDict):
    """The tokens read and written."""

    input_tokens: int
    """Prompt tokens that did not come from the prefix cache."""
    cache_read_input_tokens: int
    """Prompt tokens that did."""
    cache_creation_input_tokens: int
    """Always 0: writing the cache costs nothing more."""
    output_tokens: int
    """In the reply, with its thinking."""
    output_tokens_details: OutputTokensDetails
    """What went to thinking."""


class OutputMessage(ResponseDict):
    """A reply."""

    id: str
    """Names this reply."""
    type: Kind[Literal["message"]]
    role: Literal["assistant"]
    """Who speaks."""
    model: str
    """The model or adapter that answered."""
    content: list[OutputBlock]
    """Thinking, text and calls, in the order in which they were written."""
    stop_reason: StopReason | None
    """Null in `message_start`. `max_tokens` also at the end of the context, and where a call was cut short."""
    stop_sequence: str | None
    """The stop sequence that matched."""
    usage: Usage
    """In `message_start`, only the prompt's tokens."""


class Delta(ResponseDict):
    """The next piece of a block, or in `message_delta` how the reply ended."""

    type: NotRequired[Literal["text_delta", "thinking_delta", "signature_delta", "input_json_delta"]]
    """The kind of piece."""
    text: NotRequired[str]
    """More text."""
    thinking: NotRequired[str]
    """More thinking."""
    signature: NotRequired[str]
    """The whole signature, at the end of a thinking block."""
    partial_json: NotRequired[str]
    """More of a call's arguments."""
    stop_reason: NotRequired[StopReason]
    """As in a whole reply."""
    stop_sequence: NotRequired[str | None]
    """As in a whole reply."""


class MessageEvent(ResponseDict):
    """One event of a stream."""

    type: Literal[
        "ping",
        "message_start",
        "content_block_start",
        "content_block_delta",
        "content_block_stop",
        "message_delta",
        "message_stop",
    ]
    """It is the event's name too."""
    message: NotRequired[OutputMessage]
    """In `message_start`, with no content."""
    index: NotRequired[int]
    """The place of the block that this is about."""
    content_block: NotRequired[OutputBlock]
    """In `content_block_start`."""
    delta: NotRequired[Delta]
    """In `content_block_delta` and `message_delta`."""
    usage: NotRequired[Usage]
    """In `message_delta`: the totals."""


class MessageBuilder:
    """Turns chunks into events, or into the whole message. Only the last block is ever open."""

    def __init__(self, generation: Generation, model: str, omit_thinking: bool) -> None:
        self._generation, self._model, self._omit_thinking = generation, model, omit_thinking
        self._id = f"msg_{secrets.token_hex(16)}"
        self._blocks: list[tuple[OutputBlock, list[str]]] = []  # each as it opened, with its pieces
        self._events: list[MessageEvent] = []
        self._started = False

    def events(self, chunks: list[Chunk]) -> list[MessageEvent]:
        """`message_start` waits for the first chunk, since only then is it known what the cache held."""
        self._events = []
        if not self._started:
            self._started = True
            self._events.append({"type": "message_start", "message": self._message([], None)})
        for chunk in chunks:
            self._add(chunk)
        return self._events

    def whole(self, chunks: list[Chunk]) -> OutputMessage:
        self.events(chunks)
        return self._message([self._filled(*block) for block in self._blocks], chunks[-1])

    def _add(self, chunk: Chunk) -> None:
        if chunk.reasoning:
            if not self._is_in("thinking"):
                self._open({"type": "thinking", "thinking": "", "signature": ""})
            # An empty piece still tells the client that the model is at work.
            shown = "" if self._omit_thinking else chunk.reasoning
            self._extend(chunk.reasoning, {"type": "thinking_delta", "thinking": shown})
        if chunk.text:
            if not self._is_in("text"):
                self._open({"type": "text", "text": ""})
            self._extend(chunk.text, {"type": "text_delta", "text": chunk.text})
        for call in chunk.tool_deltas:
            if call.id is not None and call.name is not None:
                self._open({"type": "tool_use", "id": call.id, "name": call.name, "input": {}})
            if call.arguments:
                self._extend(call.arguments, {"type": "input_json_delta", "partial_json": call.arguments})
        if chunk.finish is not None:
            self._close()
            reason, sequence = _stop(chunk)
            ending: Delta = {"stop_reason": reason, "stop_sequence": sequence}
            self._events.append({"type": "message_delta", "delta": ending, "usage": self._usage(ended=True)})
            self._events.append({"type": "message_stop"})

    def _is_in(self, kind: str) -> bool:
        return bool(self._blocks) and self._blocks[-1][0]["type"] == kind

    def _open(self, block: OutputBlock) -> None:
        self._close()
        self._events.append({"type": "content_block_start", "index": len(self._blocks), "content_block": block})
        self._blocks.append((block, []))

    def _extend(self, piece: str, delta: Delta) -> None:
        self._blocks[-1][1].append(piece)
        self._events.append({"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": delta})

    def _close(self) -> None:
        if self._is_in("thinking"):
            self._extend("", {"type": "signature_delta", "signature": self._filled(*self._blocks[-1])["signature"]})
        if self._blocks:
            self._events.append({"type": "content_block_stop", "index": len(self._blocks) - 1})

    def _filled(self, block: OutputBlock, pieces: list[str]) -> OutputBlock:
        text = "".join(pieces)
        if block["type"] == "text":
            return {**block, "text": text}
        if block["type"] == "tool_use":
            return {**block, "input": _input(text)}
        shown, hidden = ("", text) if self._omit_thinking else (text, "")
        return {**block, "thinking": shown, "signature": signature_of(hidden)}

    def _message(self, content: list[OutputBlock], last: Chunk | None) -> OutputMessage:
        reason, sequence = _stop(last) if last else (None, None)
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": content,
            "stop_reason": reason,
            "stop_sequence": sequence,
            "usage": self._usage(ended=last is not None),
        }

    def _usage(self, ended: bool) -> Usage:
        generation = self._generation
        return {
            "input_tokens": generation.prompt_tokens - generation.cached_tokens,
            "cache_read_input_tokens": generation.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": generation.completion_tokens if ended else 0,
            "output_tokens_details": {"thinking_tokens": generation.reasoning_tokens if ended else 0},
        }


def _stop(last: Chunk) -> tuple[StopReason, str | None]:
    if last.called_tools:
        return "tool_use", None
    if last.finish is FinishReason.LENGTH:
        return "max_tokens", None
    return "end_turn" if last.stop is None else "stop_sequence", last.stop


def _input(arguments: str) -> orjson.Fragment:
    """What Anthropic's SDK would make of the same arguments in a stream. orjson refuses integers over 64 bits."""
    try:
        value = pydantic_core.from_json(arguments or "{}", allow_partial=True)
    except ValueError as error:
        raise GenerationFailed(f"the arguments of a tool call cannot be read: {error}") from None
    return orjson.Fragment(pydantic_core.to_json(value, inf_nan_mode="null"))
