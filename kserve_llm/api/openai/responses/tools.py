"""The tools of a request, and the plain functions that the model is shown in their place."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Discriminator, Field, Tag, model_validator

from kserve_llm.api.fields.base import Ignored, Kind, RequestSchema
from kserve_llm.api.fields.unknown import near_miss
from kserve_llm.api.openai.messages import FunctionDefinition
from kserve_llm.errors import InvalidRequest, excerpt
from kserve_llm.service.request import Constraint, Tool

CallType = Literal["function_call", "custom_tool_call", "tool_search_call"]
SEARCH = "tool_search"  # the name under which the model calls the client's search for tools
_TYPES = frozenset(["function", "custom", "namespace", SEARCH])
_INPUT_SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def qualified(namespace: str | None, name: str) -> str:
    """The name that the model knows a tool by. Some formats give a dot a meaning, but none an underscore."""
    return f"{namespace}__{name}" if namespace else name


class _CallableTool(RequestSchema):
    """What a function and a custom tool share."""

    defer_loading: bool = False
    """Where the client has a `tool_search`, offer this only once a search has found it."""
    allowed_callers: Ignored = None


class FunctionTool(FunctionDefinition, _CallableTool):
    """A function that the model may call."""

    type: Kind[Literal["function"]] = "function"
    output_schema: Ignored = None


class InputFormat(RequestSchema):
    """What a custom tool's input must match."""

    type: Literal["text", "grammar"]
    """Any text, or one that the `definition` allows."""
    syntax: Literal["lark", "regex"] = "lark"
    """How the `definition` is written."""
    definition: str | None = None
    """The grammar or the regular expression."""

    @model_validator(mode="after")
    def _has_a_definition(self) -> "InputFormat":
        if (self.type == "grammar") != (self.definition is not None):
            raise ValueError("must have a `definition` if its type is grammar, and only then")
        return self


class CustomTool(_CallableTool):
    """A tool that takes one text. The model sees a function with the one argument `input`."""

    type: Kind[Literal["custom"]]
    name: str
    """1 to 128 letters, digits or `_.:/-`."""
    description: str | None = None
    """Tells the model when to call it."""
    format: InputFormat = InputFormat(type="text")
    """What the text must match."""

    def tool(self) -> Tool:
        note, grammar = "Give the tool's whole input, unchanged, as the argument `input`.", None
        if self.format.definition is not None:
            note += f" It must match this {self.format.syntax} grammar:\n{self.format.definition}"
            grammar = Constraint(self.format.syntax, self.format.definition)
        return Tool(self.name, f"{self.description or ''}\n{note}".lstrip(), _INPUT_SCHEMA, grammar=grammar)


class SearchTool(RequestSchema):
    """A search for more tools, which the client runs."""

    type: Kind[Literal["tool_search"]]
    execution: Literal["client"]
    """A search that the server is to run is a hosted tool."""
    description: str | None = None
    """Tells the model when to search."""
    parameters: dict[str, Any] | None = None
    """A JSON Schema of its arguments."""


class HostedTool(RequestSchema):
    """A tool of OpenAI's own, such as `web_search`. It is left out of the prompt."""

    type: str = Field(max_length=64)
    """Any type but function, custom and namespace."""

    @model_validator(mode="before")
    @classmethod
    def _only_its_type(cls, fields: dict[str, Any]) -> Any:
        """Its settings are neither checked nor kept: those of `mcp` hold secrets."""
        kind = fields["type"]
        if isinstance(kind, str) and kind != SEARCH and (meant := near_miss(kind, _TYPES)):
            raise ValueError(f"has the unknown type {excerpt(kind)}; did you mean {meant}?")
        return {"type": kind}


def _tool_type(tool: Any) -> str:
    kind = (tool.get("type") or "function") if isinstance(tool, dict) else getattr(tool, "type", "function")
    execution = tool.get("execution") if isinstance(tool, dict) else getattr(tool, "execution", None)
    return kind if kind in ("function", "custom", "namespace") or (kind, execution) == (SEARCH, "client") else "hosted"


_Member = Annotated[FunctionTool, Tag("function")] | Annotated[CustomTool, Tag("custom")]
_NOT_A_MEMBER: Any = {"custom_error_type": "tool_type", "custom_error_message": "must have the type function or custom"}


class Namespace(RequestSchema):
    """A group of tools. The model sees each as `<namespace>__<name>`."""

    type: Kind[Literal["namespace"]]
    name: str
    """A call of one of its tools has this as its `namespace`."""
    description: str | None = None
    """What the tools are for."""
    tools: list[Annotated[_Member, Discriminator(_tool_type, **_NOT_A_MEMBER)]]
    """Its tools."""


AnyTool = Annotated[
    _Member
    | Annotated[Namespace, Tag("namespace")]
    | Annotated[SearchTool, Tag(SEARCH)]
    | Annotated[HostedTool, Tag("hosted")],
    Discriminator(_tool_type),
]


class ToolName(RequestSchema):
    """One of the request's tools."""

    type: Literal["function", "custom"] = "function"
    """A hosted tool cannot be chosen."""
    name: str
    """Its name."""
    namespace: str | None = None
    """Its namespace, if it is in one."""


class AllowedTools(RequestSchema):
    """Offers only some of the request's tools."""

    type: Kind[Literal["allowed_tools"]]
    mode: Literal["auto", "required"] = "auto"
    """Whether the response must call one."""
    tools: list[dict[str, Any]]
    """Each as {type, name}, with its `namespace` if it is in one. Naming a namespace allows all of it."""


ToolChoice = Literal["none", "auto", "required"] | ToolName | AllowedTools


class OfferedTool(NamedTuple):
    """A function in the prompt, and the tool of the request that it stands for."""

    function: Tool
    call_type: CallType
    name: str
    namespace: str | None
    path: str  # in the request, for errors
    deferred: bool = False


def offered_tools(
    tools: Sequence[AnyTool], found: Sequence[AnyTool], choice: ToolChoice
) -> tuple[list[OfferedTool], Literal["none", "auto", "required"] | Tool]:
    """The functions for the prompt, and the choice among them. `found` are those that the client's searches gave."""
    listed = [each for index, tool in enumerate(tools) for each in _flattened(tool, f"tools.{index}")]
    later = {each.function.name: each for tool in found for each in _flattened(tool, "input")}
    chosen = qualified(choice.namespace, choice.name) if isinstance(choice, ToolName) else None
    if any(isinstance(tool, SearchTool) for tool in tools):
        listed = [each for each in listed if not each.deferred or each.function.name == chosen]
    names = {each.function.name for each in listed}
    listed += [each for name, each in later.items() if name not in names]
    if isinstance(choice, ToolName):
        return listed, Tool(qualified(choice.namespace, choice.name))
    if isinstance(choice, AllowedTools):
        allowed = {qualified(each.get("namespace"), str(each.get("name") or each.get("type"))) for each in choice.tools}
        kept = [each for each in listed if each.function.name in allowed or each.namespace in allowed]
        if choice.tools and listed and not kept:
            raise InvalidRequest("names none of the functions or custom tools in `tools`", field="tool_choice.tools")
        return kept, choice.mode
    return listed, choice


def _flattened(tool: AnyTool, path: str) -> Iterator[OfferedTool]:
    if isinstance(tool, FunctionTool):
        yield OfferedTool(tool.tool(), "function_call", tool.name, None, path, tool.defer_loading)
    elif isinstance(tool, CustomTool):
        yield OfferedTool(tool.tool(), "custom_tool_call", tool.name, None, path, tool.defer_loading)
    elif isinstance(tool, SearchTool):
        yield OfferedTool(Tool(SEARCH, tool.description, tool.parameters), "tool_search_call", SEARCH, None, path)
    elif isinstance(tool, Namespace):
        for index, member in enumerate(tool.tools):
            [offered] = _flattened(member, f"{path}.tools.{index}")
            # The group's description is given once, with its first tool.
            description = "\n".join(filter(None, [None if index else tool.description, offered.function.description]))
            function = replace(offered.function, name=qualified(tool.name, member.name), description=description)
            yield offered._replace(function=function, namespace=tool.name)
