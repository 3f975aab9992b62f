"""A conversation in Anthropic's schema, and the chat that it stands for."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from kserve_llm.api.anthropic.blocks import (
    Block,
    ImageBlock,
    TextBlock,
    ThinkingBlock,
    ToolChangeBlock,
    ToolReferenceBlock,
    ToolResultBlock,
    ToolUseBlock,
    of_types,
    or_text,
)
from kserve_llm.api.fields.base import Ignored, Int, Kind, RequestSchema, Unsupported
from kserve_llm.config import Config
from kserve_llm.service.images.marks import join_parts
from kserve_llm.service.request import Chat, Message, Tool

# Claude Code starts its system prompt with this line. It differs from chat to chat, so it would defeat the cache.
_BILLING_HEADER = "x-anthropic-billing-header:"
_TextBlocks = list[Annotated[TextBlock, of_types("text")]]
_Blocks = list[
    Annotated[
        TextBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock | ToolChangeBlock,
        Field(discriminator="type"),
        of_types(*"text image thinking redacted_thinking tool_use tool_result tool_addition tool_removal".split()),
    ]
]
_ROLES = {ThinkingBlock: "assistant", ToolUseBlock: "assistant", ToolResultBlock: "user", ToolChangeBlock: "system"}


class InputMessage(RequestSchema):
    """One turn. Several in a row with one role are joined."""

    role: Literal["user", "assistant", "system"]
    """A system message is rendered in its place."""
    content: Annotated[_Blocks, or_text(_Blocks)]
    """A text, or blocks. Documents are not supported."""
    clear_at: Literal["never", "next_user_message"] = "never"
    """Whether a system message is left out once a user's message follows it."""
    output_config: Ignored = None

    @model_validator(mode="after")
    def _suits_its_role(self) -> Self:
        if self.clear_at != "never" and self.role != "system":
            raise ValueError(f"has `clear_at`, so its role must be system, got {self.role}")
        for block in self.content:
            if (role := _ROLES.get(type(block), self.role)) != self.role:
                raise ValueError(f"has a {block.type} block, so its role must be {role}, got {self.role}")
        return self


class ToolDefinition(RequestSchema):
    """A tool that the model may call."""

    type: str = "custom"
    """A tool of any other type is one of Anthropic's own, and is left out."""
    name: str
    """1 to 128 letters, digits or `_.:/-`."""
    description: str | None = None
    """Tells the model when to call it."""
    input_schema: dict[str, Any] | None = None
    """A JSON Schema of its arguments."""
    strict: bool = False
    """Check each finished call against the whole schema."""
    defer_loading: bool = False
    """Offer it only once a `tool_reference` or `tool_addition` block names it."""
    cache_control: Ignored = None
    eager_input_streaming: Ignored = None
    allowed_callers: Ignored = None

    @model_validator(mode="before")
    @classmethod
    def _only_the_type_of_a_built_in_tool(cls, fields: Any) -> Any:
        """Each of Anthropic's own tools has settings of its own, which go with it."""
        if isinstance(fields, dict) and "function" in fields:
            raise ValueError("is in OpenAI's form: give `name` and `input_schema` at its top level")
        if isinstance(fields, dict) and fields.get("type") not in (None, "custom"):
            return {"type": fields["type"], "name": ""}
        return fields


class ToolChoice(RequestSchema):
    """Whether the reply is a call, or which tool it calls."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    """`any` demands a call, and `tool` a call of the tool that is named."""
    name: str | None = None
    """With `tool`, its name."""
    disable_parallel_tool_use: bool = False
    """Allow at most one call."""

    @model_validator(mode="after")
    def _has_a_name_for_a_tool(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("must have a `name` if its type is tool, and only then")
        return self

    def choice(self) -> Literal["none", "auto", "required"] | Tool:
        if self.type == "tool":
            return Tool(self.name or "")
        return "required" if self.type == "any" else self.type


class Thinking(RequestSchema):
    """Whether the model thinks. One that cannot think ignores it."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    """All but `disabled` turn thinking on."""
    budget_tokens: Int | None = Field(None, ge=0, lt=2**31)
    """Most tokens of thinking."""
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"
    """`omitted` leaves the text out of thinking blocks. The others show all of it."""
    block_binding: Ignored = None


class OutputFormat(RequestSchema):
    """A schema for the reply."""

    type: Kind[Literal["json_schema"]]
    json_schema: dict[str, Any] = Field(alias="schema")
    """A JSON Schema, which the reply's text follows."""


class OutputConfig(RequestSchema):
    """How hard the model tries, and the form of its reply."""

    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    """Mapped to what the chat template offers."""
    format: OutputFormat | None = None
    """A schema for the reply."""
    task_budget: Ignored = None


class Conversation(RequestSchema):
    """All that goes into a prompt."""

    model: str | None = None
    """The model, an alias or an adapter. Without it, the base model."""
    system: Annotated[_TextBlocks, or_text(_TextBlocks)] = Field(default_factory=list)
    """The system prompt."""
    messages: list[InputMessage] = Field(min_length=1)
    """The conversation so far. If it ends with an assistant's text, the reply continues that."""
    tools: list[ToolDefinition] = Field(default_factory=list)
    """Tools that the model may call."""
    tool_choice: ToolChoice = ToolChoice()
    """By default the model decides whether to call a tool."""
    thinking: Thinking | None = None
    """Without it or an effort, thinking is off where the chat template can turn it off."""
    output_config: OutputConfig = OutputConfig()
    """The effort, and a schema for the reply."""
    output_format: OutputFormat | None = None
    """An older place for `output_config.format`, which wins."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """More variables for the chat template."""
    cache_control: Ignored = None
    context_management: Ignored = None
    speed: Ignored = None
    mcp_servers: Unsupported = None

    def chat(self) -> Chat:
        messages = list(self._messages())
        if messages[-1:] == [Message("assistant")]:  # an empty prefill
            messages.pop()
        continues = bool(messages) and messages[-1].role == "assistant" and not messages[-1].tool_calls
        tools = self._offered_tools().values()
        return Chat(
            messages=messages,
            tools=[Tool(tool.name, tool.description, tool.input_schema, strict=tool.strict) for tool in tools],
            tool_choice=self.tool_choice.choice(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            template_kwargs=self.chat_template_kwargs,
            add_generation_prompt=not continues,
            continue_final_message=continues,
            effort=self._effort(),
            thinking_budget=self.thinking.budget_tokens if self.thinking else None,
        )

    def field_names(self, config: Config) -> dict[str, str]:
        """What this dialect calls the fields that the service's errors name."""
        places = list(self._offered_tools())[: config.max_tools]
        return {"prompt": "messages"} | {
            f"tools[{offered}].{ours}": f"tools.{place}.{theirs}"
            for offered, place in enumerate(places)
            for ours, theirs in (("name", "name"), ("parameters", "input_schema"))
        }

    def _offered_tools(self) -> dict[int, ToolDefinition]:
        """The tools that go into the prompt, by their places in `tools`."""
        # Anthropic's own search is left out with its other tools, so nothing could find a deferred one.
        defers = not any(tool.type.startswith("tool_search") for tool in self.tools)
        offered = {tool.name: not (tool.defer_loading and defers) for tool in self.tools}
        for block in (block for message in self.messages for block in message.content):
            if isinstance(block, ToolChangeBlock):
                offered[block.tool.name] = block.type == "tool_addition"
            elif isinstance(block, ToolResultBlock):
                offered |= {part.tool_name: True for part in block.content if isinstance(part, ToolReferenceBlock)}
        return {
            index: tool
            for index, tool in enumerate(self.tools)
            if tool.type == "custom" and (offered[tool.name] or tool.name == self.tool_choice.name)
        }

    def _effort(self) -> str:
        if self.thinking is None:
            return self.output_config.effort or "none"
        return "none" if self.thinking.type == "disabled" else self.output_config.effort or "medium"

    def _messages(self) -> Iterator[Message]:
        texts = (_without_billing_header(block.text) for block in self.system)
        if system := "\n".join(filter(None, texts)):
            yield Message("system", system)
        last_user = max((index for index, turn in enumerate(self.messages) if turn.role == "user"), default=0)
        shown = (turn for index, turn in enumerate(self.messages) if turn.clear_at == "never" or index >= last_user)
        for role, turns in groupby(shown, lambda turn: turn.role):
            yield from _turn(role, [block for turn in turns for block in turn.content])


def _without_billing_header(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text


def _turn(role: str, blocks: Sequence[Block]) -> list[Message]:
    """A tool's results are messages of their own, and come before the text that the user sent with them."""
    text = join_parts(filter(None, (block.text for block in blocks if isinstance(block, TextBlock | ImageBlock))))
    if role == "assistant":
        thoughts = (block.reasoning() for block in blocks if isinstance(block, ThinkingBlock))
        calls = tuple(block.call() for block in blocks if isinstance(block, ToolUseBlock))
        return [Message(role, text, reasoning="\n".join(filter(None, thoughts)) or None, tool_calls=calls)]
    results = [block.message() for block in blocks if isinstance(block, ToolResultBlock)]
    return [*results, Message(role, text)] if text or (role == "user" and not results) else results
