"""A response's output items, built from chunks, and the events that tell of each change."""

from typing import Annotated, Any, Literal, NotRequired, TypeVar

from pydantic import Field

from kserve_llm.api.fields.base import Kind, ResponseDict
from kserve_llm.api.http.sse import event
from kserve_llm.api.openai.replies import TokenLogprob, new_id, token_logprob
from kserve_llm.service.generation import Generation
from kserve_llm.service.request import Chunk
from kserve_llm.types import FinishReason

T = TypeVar("T")
_Echoed = Annotated[T, Field(description="As in the request, or its default.")]
Status = Literal["in_progress", "completed", "incomplete"]


class OutputPart(ResponseDict):
    """The text of a message or of reasoning."""

    type: Kind[Literal["output_text", "reasoning_text"]]
    text: str
    """The text."""
    annotations: NotRequired[list[Any]]
    """In a message. Always empty."""
    logprobs: NotRequired[list[TokenLogprob]]
    """In a message. Empty unless asked for."""


class OutputItem(ResponseDict):
    """Thinking, a message or a tool call."""

    type: Kind[Literal["reasoning", "message", "function_call"]]
    id: str
    """Names the item in events."""
    status: Status
    """`incomplete` where it was cut short."""
    role: NotRequired[Literal["assistant"]]
    """In a message."""
    content: NotRequired[list[OutputPart]]
    """In a message and in reasoning: one part."""
    summary: NotRequired[list[Any]]
    """In reasoning. Always empty."""
    call_id: NotRequired[str]
    """In a call: what its output must name."""
    name: NotRequired[str]
    """In a call: the function."""
    arguments: NotRequired[str]
    """In a call: a string of JSON."""


class InputTokensDetails(ResponseDict):
    """What the prefix cache saved."""

    cached_tokens: int
    """Input tokens that came from the prefix cache."""
    cache_write_tokens: int
    """Always 0: writing the cache costs nothing more."""


class OutputTokensDetails(ResponseDict):
    """How the output tokens were spent."""

    reasoning_tokens: int
    """Output tokens that added to the thinking."""


class ResponseUsage(ResponseDict):
    """The tokens that a response read and wrote."""

    input_tokens: int
    """In the prompt."""
    output_tokens: int
    """In the response."""
    total_tokens: int
    """The two together."""
    input_tokens_details: InputTokensDetails
    """What the cache saved."""
    output_tokens_details: OutputTokensDetails
    """What went to thinking."""


class IncompleteDetails(ResponseDict):
    """Why a response was cut short."""

    reason: Literal["max_output_tokens"]
    """Why the response was cut short."""


class ModelResponse(ResponseDict):
    """A response."""

    id: str
    """Names this response, which is not stored."""
    object: Kind[Literal["response"]]
    created_at: int
    """Unix time, in seconds."""
    model: str
    """The model or adapter that answered."""
    status: Status
    """`incomplete` where it was cut short."""
    error: None
    """Always null: a failure is an error reply, or an `error` event."""
    incomplete_details: IncompleteDetails | None
    """Null unless it was cut short."""
    output: list[OutputItem]
    """Thinking, text and calls, in the order in which they were written."""
    usage: ResponseUsage | None
    """Null while in progress."""
    instructions: _Echoed[str | None]
    max_output_tokens: _Echoed[int | None]
    temperature: _Echoed[float | None]
    top_p: _Echoed[float | None]
    text: _Echoed[dict[str, Any]]
    tools: _Echoed[list[dict[str, Any]]]
    tool_choice: _Echoed[str | dict[str, str]]
    parallel_tool_calls: _Echoed[bool]
    truncation: _Echoed[Literal["auto", "disabled"]]
    metadata: _Echoed[dict[str, Any]]


class ResponseEvent(ResponseDict):
    """One event. The last is always `response.completed`, which openai's stream helper needs."""

    type: str
    """Such as `response.output_text.delta`. It is the event's name too."""
    sequence_number: int
    """From 0."""
    response: NotRequired[ModelResponse]
    """In `response.created`, `.in_progress` and `.completed`."""
    output_index: NotRequired[int]
    """The place of the item that this is about."""
    item: NotRequired[OutputItem]
    """In `response.output_item.added` and `.done`."""
    item_id: NotRequired[str]
    """The item that this is about."""
    content_index: NotRequired[int]
    """Always 0."""
    part: NotRequired[OutputPart]
    """In `response.content_part.added` and `.done`."""
    delta: NotRequired[str]
    """The next piece of text, thinking or arguments."""
    text: NotRequired[str]
    """In `response.output_text.done` and `response.reasoning_text.done`."""
    logprobs: NotRequired[list[TokenLogprob]]
    """In `response.output_text.delta` and `.done`. Empty unless asked for."""
    name: NotRequired[str]
    """In `response.function_call_arguments.done`."""
    arguments: NotRequired[str]
    """In `response.function_call_arguments.done`."""


class ResponseBuilder:
    """Builds a response from chunks, one item at a time. Events are serialized at once, as items go on changing."""

    def __init__(self, response: ModelResponse, generation: Generation, logprobs: bool, streamed: bool) -> None:
        self.response = response
        self._generation, self._logprobs, self._streamed = generation, logprobs, streamed
        self._items = response["output"]
        self._pieces: list[str] = []  # of the open item
        self._place: dict[str, Any] = {}  # how events name it
        self._unsent: list[TokenLogprob] = []  # of tokens whose text is held back
        self._events: list[bytes] = []
        self._sequence_number = self._reasoning_tokens = 0
        self._emit("created", response=response)
        self._emit("in_progress", response=response)

    def take_events(self) -> bytes:
        """The events since the last call."""
        events, self._events = self._events, []
        return b"".join(events)

    def add(self, chunk: Chunk) -> None:
        if self._logprobs and chunk.token is not None:
            self._unsent.append(token_logprob(chunk.token))
        if chunk.reasoning:
            self._reasoning_tokens += 1
            self._add_reasoning(chunk.reasoning)
        if chunk.text:
            self._add_text(chunk.text)
        elif chunk.reasoning or chunk.tool_deltas:
            self._unsent = []
        for delta in chunk.tool_deltas:
            if delta.id is not None and delta.name is not None:
                self._open("function_call", "fc_", call_id=delta.id, name=delta.name, arguments="")
            if delta.arguments:
                self._delta("function_call_arguments", delta.arguments)
        if chunk.finish is not None:
            self._finish("incomplete" if chunk.finish is FinishReason.LENGTH else "completed")

    def _add_reasoning(self, text: str) -> None:
        if not self._items or self._items[-1]["type"] != "reasoning":
            self._open("reasoning", "rs_", {"type": "reasoning_text", "text": ""}, summary=[], content=[])
        self._delta("reasoning_text", text)

    def _add_text(self, text: str) -> None:
        if not self._items or self._items[-1]["type"] != "message":
            part: OutputPart = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
            self._open("message", "msg_", part, role="assistant", content=[])
        self._items[-1]["content"][0]["logprobs"] += self._unsent
        self._delta("output_text", text, logprobs=self._unsent)
        self._unsent = []

    def _finish(self, status: Status) -> None:
        if not self._items or (self._unsent and self._items[-1]["type"] == "message"):
            self._add_text("")
        self._close(status)
        read, wrote = self._generation.prompt_tokens, self._generation.completion_tokens
        self.response["status"] = status
        self.response["incomplete_details"] = {"reason": "max_output_tokens"} if status == "incomplete" else None
        self.response["usage"] = {
            "input_tokens": read,
            "output_tokens": wrote,
            "total_tokens": read + wrote,
            "input_tokens_details": {"cached_tokens": self._generation.cached_tokens, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }
        self._emit("completed", response=self.response)

    def _open(self, kind: str, prefix: str, part: OutputPart | None = None, **fields: Any) -> None:
        if self._items:
            self._close("completed")
        item: Any = {"type": kind, "id": new_id(prefix), "status": "in_progress", **fields}
        self._pieces, self._place = [], {"output_index": len(self._items), "item_id": item["id"]}
        self._emit("output_item.added", output_index=len(self._items), item=item)
        self._items.append(item)
        if part is not None:
            item["content"].append(part)
            self._place["content_index"] = 0
            self._emit("content_part.added", **self._place, part=part)

    def _delta(self, kind: str, text: str, **fields: Any) -> None:
        self._pieces.append(text)
        self._emit(f"{kind}.delta", **self._place, delta=text, **fields)

    def _close(self, status: Status) -> None:
        item, text = self._items[-1], "".join(self._pieces)
        item["status"] = status
        if item["type"] == "function_call":
            item["arguments"] = text
            self._emit("function_call_arguments.done", **self._place, name=item["name"], arguments=text)
        else:
            part = item["content"][0]
            part["text"] = text
            logprobs = {"logprobs": part["logprobs"]} if "logprobs" in part else {}
            self._emit(f"{part['type']}.done", **self._place, text=text, **logprobs)
            self._emit("content_part.done", **self._place, part=part)
        self._emit("output_item.done", output_index=len(self._items) - 1, item=item)

    def _emit(self, kind: str, **fields: Any) -> None:
        if self._streamed:
            name = f"response.{kind}"
            self._events.append(event({"type": name, "sequence_number": self._sequence_number, **fields}, name))
            self._sequence_number += 1
