"""A conversation as clients send it: messages, tools, and options for the chat template."""

from typing import Any, Literal

from pydantic import Field

from kserve_llm.api.fields.base import Ignored, RequestSchema
from kserve_llm.service.request import Chat, Message, Tool, ToolCall

Role = Literal["system", "developer", "user", "assistant", "tool"]


def template_role(role: Role) -> str:
    return "system" if role == "developer" else role


class TextPart(RequestSchema):
    """A part of a message. Images, audio and files are not supported."""

    type: Literal["text", "input_text", "output_text"]
    """The kind of part."""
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


class ChatTool(RequestSchema):
    """A tool, or in `tool_choice` the name of one."""

    type: Literal["function"] = "function"
    """Only functions are supported."""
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


class EarlierCall(RequestSchema):
    """A tool call of an earlier reply."""

    id: str = ""
    """What its result gives as `tool_call_id`."""
    type: Literal["function"] = "function"
    """Only functions are supported."""
    function: CalledFunction
    """What was called."""
    index: Ignored = None


class ChatMessage(RequestSchema):
    """One turn. An assistant's may be sent back as the client received it."""

    role: Role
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
            template_role(self.role),
            text_of(self.content) or self.refusal or "",
            self.name,
            self.reasoning or self.reasoning_content,
            [ToolCall(call.id, call.function.name, call.function.arguments) for call in self.tool_calls],
            self.tool_call_id,
        )


class ConversationFields(RequestSchema):
    """A conversation, as chats and /tokenize take it."""

    messages: list[ChatMessage]
    """The conversation so far."""
    tools: list[ChatTool] = Field(default_factory=list)
    """Functions that the model may call."""
    tool_choice: Literal["none", "auto", "required"] | ChatTool = "auto"
    """Whether the reply is a call, or which function it calls."""
    parallel_tool_calls: bool = True
    """Allow more than one call in a reply."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """More variables for the chat template, such as `enable_thinking`."""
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
