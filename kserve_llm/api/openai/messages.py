"""A conversation as clients send it: messages, tools, and options for the chat template."""

from typing import Any, Literal

from pydantic import Field

from kserve_llm.api.fields.base import Ignored, Kind, RequestSchema
from kserve_llm.service.request import Chat, Message, Tool, ToolCall

ROLES = {"developer": "system"}  # as templates know them


class TextPart(RequestSchema):
    """A part of a message or of thinking. Images, audio and files are not supported."""

    type: Kind[Literal["text", "input_text", "output_text", "reasoning_text", "summary_text"]]
    text: str
    """The text."""
    annotations: Ignored = None
    logprobs: Ignored = None
    parsed: Ignored = None
    cache_control: Ignored = None
    prompt_cache_breakpoint: Ignored = None


Content = str | list[TextPart]


def text_of(content: Content) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


class FunctionDefinition(RequestSchema):
    """A function that the model may call."""

    name: str
    """1 to 128 letters, digits or `_.:/-`."""
    description: str | None = None
    """Tells the model when to call it."""
    parameters: dict[str, Any] | None = None
    """A JSON Schema of its arguments."""
    strict: bool | None = None
    """No effect: the arguments always follow the schema."""

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters)


class ToolKind(RequestSchema):
    """The type of a tool or of a call, which is checked before its other fields."""

    type: Kind[Literal["function"]] = "function"


class ChatTool(ToolKind):
    """A tool, or in `tool_choice` the name of one."""

    function: FunctionDefinition
    """The function."""
    cache_control: Ignored = None


class CalledFunction(RequestSchema):
    """The function of an earlier call."""

    name: str
    """Its name."""
    arguments: str = ""
    """Its arguments, as a string of JSON."""
    parsed_arguments: Ignored = None


class EarlierCall(ToolKind):
    """A tool call of an earlier reply."""

    id: str = ""
    """What its result gives as `tool_call_id`."""
    function: CalledFunction
    """What was called."""
    index: Ignored = None


class ChatMessage(RequestSchema):
    """One turn. An assistant's may be sent back as the client received it."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    """`developer` is rendered as `system`."""
    content: Content = ""
    """A text, or text parts, which are joined by line breaks."""
    name: str | None = None
    """The speaker's name, for templates that write it."""
    tool_calls: list[EarlierCall] = Field(default_factory=list)
    """The calls that an assistant made."""
    tool_call_id: str | None = None
    """The call that a tool's message answers."""
    reasoning: str | None = None
    """An assistant's thinking, for templates that write it."""
    reasoning_content: str | None = None
    """Another name for `reasoning`."""
    refusal: str | None = None
    """An assistant's text, where it has no content."""
    annotations: Ignored = None
    parsed: Ignored = None
    provider_specific_fields: Ignored = None
    cache_control: Ignored = None
    type: Ignored = None

    def message(self) -> Message:
        return Message(
            ROLES.get(self.role, self.role),
            text_of(self.content) or self.refusal or "",
            self.name,
            self.reasoning or self.reasoning_content,
            [ToolCall(call.id, call.function.name, call.function.arguments) for call in self.tool_calls],
            self.tool_call_id,
        )


class TemplateFields(RequestSchema):
    """The options that chats and responses share."""

    parallel_tool_calls: bool = True
    """Allow more than one call in a reply."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """More variables for the chat template, such as `enable_thinking`."""


class ConversationFields(TemplateFields):
    """A conversation, as chats and /tokenize take it."""

    messages: list[ChatMessage]
    """The conversation so far."""
    tools: list[ChatTool] = Field(default_factory=list)
    """Functions that the model may call."""
    tool_choice: Literal["none", "auto", "required"] | ChatTool = "auto"
    """Whether the reply is a call, or which function it calls."""
    add_generation_prompt: bool | None = None
    """Open an assistant's turn. True unless `continue_final_message` is."""
    continue_final_message: bool = False
    """Leave the last message open, so that the reply continues it."""

    def chat(self) -> Chat:
        choice, opens = self.tool_choice, self.add_generation_prompt
        return Chat(
            messages=[message.message() for message in self.messages],
            tools=[tool.function.tool() for tool in self.tools],
            tool_choice=choice.function.tool() if isinstance(choice, ChatTool) else choice,
            parallel_tool_calls=self.parallel_tool_calls,
            template_kwargs=self.chat_template_kwargs,
            add_generation_prompt=not self.continue_final_message if opens is None else opens,
            continue_final_message=self.continue_final_message,
        )
