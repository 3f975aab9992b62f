"""The items of a request's input, and the messages that they stand for."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag, model_validator

from kserve_llm.api.fields.base import Ignored, Kind, RequestSchema
from kserve_llm.api.openai.messages import ROLES, Content, ImagePart, TextPart, text_of
from kserve_llm.api.openai.responses.tools import SEARCH, AnyTool, offered_tools, qualified
from kserve_llm.service.request import Message, ToolCall

_HOSTED = "web_search_call file_search_call code_interpreter_call image_generation_call mcp_call mcp_list_tools".split()


class InputItem(RequestSchema):
    """What every item of the input may have."""

    id: str | None = Field(default=None, max_length=256)
    """Names the item in the list of a stored response's input."""
    status: Ignored = None


class InputMessage(InputItem):
    """One turn of the conversation."""

    type: Kind[Literal["message"]] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    """`developer` is rendered as `system`."""
    content: Content
    """A text, or parts. Texts in a row are joined by line breaks."""
    phase: Ignored = None


class _NamedCall(InputItem):
    """What the calls of functions and of custom tools share."""

    call_id: str
    """Ties the call to its output."""
    name: str
    """The tool."""
    namespace: str | None = None
    """The tool's namespace, if it is in one."""
    caller: Ignored = None


class FunctionCallItem(_NamedCall):
    """An earlier call of a function."""

    type: Kind[Literal["function_call"]]
    arguments: str
    """A string of JSON."""
    parsed_arguments: Ignored = None

    def call(self) -> ToolCall:
        return ToolCall(self.call_id, qualified(self.namespace, self.name), self.arguments)


class CustomCallItem(_NamedCall):
    """An earlier call of a custom tool."""

    type: Kind[Literal["custom_tool_call"]]
    input: str
    """The text that the tool was given."""

    def call(self) -> ToolCall:
        arguments = json.dumps({"input": self.input}, ensure_ascii=False)
        return ToolCall(self.call_id, qualified(self.namespace, self.name), arguments)


class _SearchItem(InputItem):
    """What a search for tools and its result share."""

    call_id: str = ""
    """Ties the search to its result."""
    execution: Ignored = None


class SearchCallItem(_SearchItem):
    """An earlier search for tools."""

    type: Kind[Literal["tool_search_call"]]
    arguments: dict[str, Any] = Field(default_factory=dict)
    """What was searched for."""

    def call(self) -> ToolCall:
        return ToolCall(self.call_id, SEARCH, json.dumps(self.arguments, ensure_ascii=False))


class FoundToolsItem(_SearchItem):
    """Tools that the model is offered from here on: the result of a search, or simply more."""

    type: Kind[Literal["tool_search_output", "additional_tools"]]
    tools: list[AnyTool]
    """The tools."""
    role: Ignored = None


class CallOutputItem(InputItem):
    """The result of a call."""

    type: Kind[Literal["function_call_output", "custom_tool_call_output"]]
    call_id: str = ""
    """The call that this answers. Codex leaves it out of notes that it adds by itself, such as a goal."""
    output: Content
    """A text, or texts and images."""
    name: Ignored = None
    namespace: Ignored = None
    caller: Ignored = None


class ReasoningItem(InputItem):
    """An earlier response's thinking, for templates that write it."""

    type: Kind[Literal["reasoning"]]
    content: list[TextPart] = Field(default_factory=list)
    """The thinking."""
    summary: list[TextPart] = Field(default_factory=list)
    """Stands in where there is no content."""
    encrypted_content: Ignored = None


class ItemReference(RequestSchema):
    """An item of a stored response."""

    type: Kind[Literal["item_reference"]] = "item_reference"
    id: str
    """The item's id."""


class HostedCallItem(InputItem):
    """A call that another server made of one of its own tools. It is left out of the prompt."""

    type: str
    """Such as `web_search_call`."""

    @model_validator(mode="before")
    @classmethod
    def _only_its_type(cls, fields: dict[str, Any]) -> Any:
        return {"type": fields["type"]}


_TAGS = {"custom_tool_call_output": "function_call_output", "additional_tools": "tool_search_output"}
_TAGS |= dict.fromkeys(_HOSTED, "hosted")


def _item_type(item: Any) -> str | None:
    if not isinstance(item, dict):
        return "message"
    kind = str(item.get("type") or ("item_reference" if item.keys() <= {"id", "type"} and "id" in item else "message"))
    return None if kind == "hosted" else _TAGS.get(kind, kind)


Item = Annotated[
    Annotated[InputMessage, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[FunctionCallItem, Tag("function_call")]
    | Annotated[CustomCallItem, Tag("custom_tool_call")]
    | Annotated[SearchCallItem, Tag("tool_search_call")]
    | Annotated[CallOutputItem, Tag("function_call_output")]
    | Annotated[FoundToolsItem, Tag("tool_search_output")]
    | Annotated[ItemReference, Tag("item_reference")]
    | Annotated[HostedCallItem, Tag("hosted")],
    Discriminator(
        _item_type,
        custom_error_type="item_type",
        custom_error_message="must be a message, reasoning, a tool's call or output, or an item_reference",
    ),
]


def found_tools(items: Iterable[Item]) -> list[AnyTool]:
    return [tool for item in items if isinstance(item, FoundToolsItem) for tool in item.tools]


def as_stored(item: Item, item_id: str) -> dict[str, Any]:
    """The item as OpenAI lists it: with an id, a type and a status, and a message's text in parts."""
    fields = {"status": "completed", **item.model_dump(exclude_unset=True, warnings=False), "id": item_id}
    if isinstance(item, InputMessage):
        part = {"type": "output_text", "annotations": []} if item.role == "assistant" else {"type": "input_text"}
        given = [TextPart(type="text", text=item.content)] if isinstance(item.content, str) else item.content
        content = [
            each.model_dump(exclude_unset=True) if isinstance(each, ImagePart) else {**part, "text": each.text}
            for each in given
        ]
        fields |= {"type": "message", "content": content}
    return fields


def messages_of(items: Sequence[Item]) -> list[Message]:
    """An assistant's thinking, text and calls are separate items here, and one message in a template."""
    messages: list[Message] = []
    calls: list[ToolCall] = []  # of the last message
    for item in items:
        last = messages[-1] if messages and messages[-1].role == "assistant" else None
        if isinstance(item, CallOutputItem):
            messages.append(Message("tool", text_of(item.output), tool_call_id=item.call_id))
        elif isinstance(item, FoundToolsItem) and item.type == "tool_search_output":
            names = ", ".join(each.function.name for each in offered_tools([], item.tools, "auto")[0])
            text = f"These tools can now be called: {names}" if names else "No tools were found."
            messages.append(Message("tool", text, tool_call_id=item.call_id))
        elif isinstance(item, ReasoningItem) and (thinking := text_of(item.content or item.summary)):
            messages.append(Message("assistant", reasoning=thinking))
        elif isinstance(item, FunctionCallItem | CustomCallItem | SearchCallItem):
            if not (last and last.tool_calls):
                calls = []
                messages.append(replace(messages.pop() if last else Message("assistant"), tool_calls=calls))
            calls.append(item.call())
        elif isinstance(item, InputMessage) and item.role == "assistant" and last and not last.content:
            messages[-1] = replace(last, content=text_of(item.content))
        elif isinstance(item, InputMessage):
            messages.append(Message(ROLES.get(item.role, item.role), text_of(item.content)))
    return messages
