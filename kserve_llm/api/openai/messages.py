"""A conversation as clients send it: messages, tools, and options for the chat template."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from kserve_llm.api.fields.base import Ignored, Int, Kind, RequestSchema, Unsupported
from kserve_llm.service.images.marks import image_mark, join_parts
from kserve_llm.service.request import Chat, Message, Tool, ToolCall

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Budget = Annotated[Int, Field(ge=-1, lt=2**31)]
Detail = Literal["auto", "low", "high", "original"]
ROLES = {"developer": "system"}  # as templates know them


class TextPart(RequestSchema):
    """A part of a message or of thinking. Audio and files are not supported."""

    type: Kind[Literal["text", "input_text", "output_text", "reasoning_text", "summary_text"]]
    text: str
    """The text."""
    annotations: Ignored = None
    logprobs: Ignored = None
    parsed: Ignored = None
    cache_control: Ignored = None
    prompt_cache_breakpoint: Ignored = None


class ImageURL(RequestSchema):
    """Where an image is."""

    url: str
    """A data URL, or one on a host that the server allows."""
    detail: Detail | None = None
    """`low` scales the image down to about 256 tokens."""


class ImagePart(RequestSchema):
    """An image, for a model that takes them."""

    type: Kind[Literal["image_url", "input_image"]]
    image_url: str | ImageURL
    """Its URL. Chats put it in an object."""
    detail: Detail | None = None
    """As in `image_url`, which wins."""
    file_id: Unsupported = None
    cache_control: Ignored = None
    prompt_cache_breakpoint: Ignored = None

    @property
    def text(self) -> str:
        given = self.image_url
        if isinstance(given, str):
            return image_mark(given, self.detail)
        return image_mark(given.url, given.detail or self.detail)


def _part_type(part: Any) -> str:
    kind = part.get("type") if isinstance(part, dict) else getattr(part, "type", None)
    return "an image" if kind in ("image_url", "input_image") else "a text"


Part = Annotated[Annotated[TextPart, Tag("a text")] | Annotated[ImagePart, Tag("an image")], Discriminator(_part_type)]
Content = str | list[Part]


def text_of(content: str | Sequence[Part]) -> str:
    """Each image stands in it as a mark."""
    return content if isinstance(content, str) else join_parts(part.text for part in content)


class FunctionDefinition(RequestSchema):
    """A function that the model may call."""

    name: str
    """1 to 128 letters, digits or `_.:/-`."""
    description: str | None = None
    """Tells the model when to call it."""
    parameters: dict[str, Any] | None = None
    """A JSON Schema of its arguments."""
    strict: bool = False
    """Check each finished call against the whole schema, even the parts that cannot be enforced while it is written."""

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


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
    """A text, or parts. Texts in a row are joined by line breaks."""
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
    id: Ignored = None
    function_call: Unsupported = None
    audio: Unsupported = None

    def message(self) -> Message:
        return Message(
            ROLES.get(self.role, self.role),
            text_of(self.content) or self.refusal or "",
            self.name,
            self.reasoning or self.reasoning_content,
            [ToolCall(call.id, call.function.name, call.function.arguments) for call in self.tool_calls],
            self.tool_call_id,
        )


class ReasoningOptions(RequestSchema):
    """How the model thinks. One that cannot think ignores it."""

    effort: Effort | None = None
    """Mapped to what the chat template offers. `none` turns thinking off."""
    max_tokens: Budget | None = None
    """Most tokens of thinking."""
    summary: Ignored = None
    generate_summary: Ignored = None
    context: Ignored = None
    mode: Ignored = None


class TemplateFields(RequestSchema):
    """The options that chats and responses share."""

    parallel_tool_calls: bool = True
    """Allow more than one call in a reply."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """More variables for the chat template, such as `enable_thinking`."""
    reasoning: ReasoningOptions = ReasoningOptions()
    """The effort and the thinking budget, as Responses and OpenRouter take them."""
    reasoning_effort: Effort | None = None
    """Wins over `reasoning.effort`."""
    thinking_token_budget: Budget | None = None
    """Most tokens of thinking, or -1 for no limit. Wins over `reasoning.max_tokens`."""

    def chat_of(self, messages: Sequence[Message], **own: Any) -> Chat:
        """A chat under these options, and the fields of `Chat` that the route fills on its `own`."""
        budget = self.reasoning.max_tokens if self.thinking_token_budget is None else self.thinking_token_budget
        return Chat(
            messages=messages,
            parallel_tool_calls=self.parallel_tool_calls,
            template_kwargs=self.chat_template_kwargs,
            effort=self.reasoning_effort or self.reasoning.effort,
            thinking_budget=None if budget == -1 else budget,
            **own,
        )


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
        return self.chat_of(
            [message.message() for message in self.messages],
            tools=[tool.function.tool() for tool in self.tools],
            tool_choice=choice.function.tool() if isinstance(choice, ChatTool) else choice,
            add_generation_prompt=not self.continue_final_message if opens is None else opens,
            continue_final_message=self.continue_final_message,
        )
