"""A response, its output items and the events of its stream."""

from typing import Annotated, Any, Literal, NotRequired, TypeVar

from pydantic import Field

from kserve_llm.api.fields.base import Kind, ResponseDict
from kserve_llm.api.openai.replies import OutputTokensDetails, TokenLogprob
from kserve_llm.api.openai.responses.tools import CallType

T = TypeVar("T")
_Echoed = Annotated[T, Field(description="As in the request, or its default.")]
Status = Literal["in_progress", "completed", "incomplete", "failed"]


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

    type: Kind[Literal["reasoning", "message"] | CallType]
    id: str
    """Names the item in events, and in an `item_reference`."""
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
    """In a call: the tool."""
    namespace: NotRequired[str]
    """In a call: the tool's namespace, if it is in one."""
    arguments: NotRequired[str | dict[str, Any]]
    """In a function's call, a string of JSON. In a search for tools, an object."""
    input: NotRequired[str]
    """In a custom tool's call: its text."""
    execution: NotRequired[Literal["client"]]
    """In a search for tools: who runs it."""


class InputTokensDetails(ResponseDict):
    """What the prefix cache saved."""

    cached_tokens: int
    """Input tokens that came from the prefix cache."""
    cache_write_tokens: int
    """Always 0: writing the cache costs nothing more."""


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
    """Names this response. It cannot be guessed."""
    object: Kind[Literal["response"]]
    created_at: int
    """Unix time, in seconds."""
    model: str
    """The model or adapter that answered."""
    status: Status
    """`incomplete` where it was cut short."""
    error: dict[str, str] | None
    """Null except in `response.failed`, where it has a `code` and a `message`."""
    incomplete_details: IncompleteDetails | None
    """Null unless it was cut short."""
    output: list[OutputItem]
    """Thinking, text and calls, in the order in which they were written."""
    usage: ResponseUsage | None
    """Null while in progress."""
    instructions: _Echoed[str | None]
    previous_response_id: _Echoed[str | None]
    store: bool
    """Whether the response is kept."""
    reasoning: _Echoed[dict[str, str | None]]
    max_output_tokens: _Echoed[int | None]
    temperature: _Echoed[float | None]
    top_p: _Echoed[float | None]
    text: _Echoed[dict[str, Any]]
    tools: list[dict[str, Any]]
    """Those of the request, less the hosted ones."""
    tool_choice: _Echoed[str | dict[str, Any]]
    parallel_tool_calls: _Echoed[bool]
    truncation: _Echoed[Literal["auto", "disabled"]]
    metadata: _Echoed[dict[str, Any]]


class ResponseEvent(ResponseDict):
    """One event. Even a response that is cut short ends with `response.completed`, which openai's helper needs."""

    type: str
    """Such as `response.output_text.delta`. It is the event's name too."""
    sequence_number: int
    """From 0."""
    response: NotRequired[ModelResponse]
    """In `response.created`, `.in_progress`, `.completed` and `.failed`."""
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
    """The next piece of text, thinking, arguments or input."""
    text: NotRequired[str]
    """In `response.output_text.done` and `response.reasoning_text.done`."""
    logprobs: NotRequired[list[TokenLogprob]]
    """In `response.output_text.delta` and `.done`. Empty unless asked for."""
    name: NotRequired[str]
    """In `response.function_call_arguments.done`."""
    arguments: NotRequired[str]
    """In `response.function_call_arguments.done`."""
    input: NotRequired[str]
    """In `response.custom_tool_call_input.done`."""
