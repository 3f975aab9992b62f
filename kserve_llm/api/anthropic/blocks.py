"""The content blocks that a request's messages are made of."""

import base64
import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from kserve_llm.api.fields.base import Ignored, Kind, RequestSchema
from kserve_llm.errors import excerpt
from kserve_llm.service.images.marks import image_mark, join_parts
from kserve_llm.service.request import Message, ToolCall

_SIGNATURE_PREFIX = "kserve-llm:"


def signature_of(hidden_thinking: str) -> str:
    """Clients send a signature back unchanged, so it carries the thinking that they asked not to see."""
    return _SIGNATURE_PREFIX + base64.b64encode(hidden_thinking.encode()).decode()


def of_types(*types: str) -> BeforeValidator:
    """Refuses a block of any other type by name, as pydantic's own message would quote a text of any length."""

    def check(block: Any) -> Any:
        if isinstance(block, dict) and (given := block.get("type")) not in types:
            problem = "has no type" if given is None else f"has the type {excerpt(given)}, which is not supported"
            raise ValueError(f"{problem}: it must be one of {', '.join(types)}")
        return block

    return BeforeValidator(check)


def _text_as_block(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def or_text(blocks: Any) -> BeforeValidator:
    """Wherever a list of blocks goes, a string stands for one text block."""
    return BeforeValidator(_text_as_block, json_schema_input_type=str | blocks)


class Block(RequestSchema):
    """A part of a message."""

    cache_control: Ignored = None


class TextBlock(Block):
    """Text. Several in a row are joined by line breaks."""

    type: Kind[Literal["text"]]
    text: str
    """The text."""
    citations: Ignored = None
    parsed_output: Ignored = None


class Base64Source(RequestSchema):
    """An image in the request."""

    type: Kind[Literal["base64"]]
    media_type: Ignored = None
    data: str
    """A JPEG, PNG, WebP or GIF file, in base64."""

    @property
    def url(self) -> str:
        return f"data:;base64,{self.data}"


class URLSource(RequestSchema):
    """An image to fetch."""

    type: Kind[Literal["url"]]
    url: str
    """A data URL, or one on a host that the server allows."""


class ImageBlock(Block):
    """An image, for a model that takes them."""

    type: Kind[Literal["image"]]
    source: Annotated[Base64Source | URLSource, Field(discriminator="type"), of_types("base64", "url")]
    """Where it is."""

    @property
    def text(self) -> str:
        return image_mark(self.source.url)


class ThinkingBlock(Block):
    """The thinking of an earlier reply."""

    type: Literal["thinking", "redacted_thinking"]
    """The kind of block. Redacted thinking is another server's, and is left out."""
    thinking: str = ""
    """The thinking, or empty where it was omitted."""
    signature: str = ""
    """Never checked. Ours holds the thinking that was omitted."""
    data: Ignored = None

    def reasoning(self) -> str:
        if self.thinking or not self.signature.startswith(_SIGNATURE_PREFIX):
            return self.thinking
        try:
            return base64.b64decode(self.signature.removeprefix(_SIGNATURE_PREFIX)).decode()
        except ValueError:
            return ""


class ToolUseBlock(Block):
    """A tool call of an earlier reply."""

    type: Kind[Literal["tool_use"]]
    id: str
    """What its result gives as `tool_use_id`."""
    name: str
    """The tool."""
    input: dict[str, Any] = Field(default_factory=dict)
    """Its arguments."""
    caller: Ignored = None

    def call(self) -> ToolCall:
        """The arguments are spaced as models write them, so that the cache still matches the earlier reply."""
        return ToolCall(self.id, self.name, json.dumps(self.input, ensure_ascii=False))


class ToolReferenceBlock(Block):
    """A deferred tool that the client's own search has found. From here on the model is offered it."""

    type: Kind[Literal["tool_reference"]]
    tool_name: str
    """Its name in `tools`."""

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} can now be called."


_ResultBlocks = list[
    Annotated[
        TextBlock | ImageBlock | ToolReferenceBlock,
        Field(discriminator="type"),
        of_types("text", "image", "tool_reference"),
    ]
]


class ToolResultBlock(Block):
    """What a tool call gave."""

    type: Kind[Literal["tool_result"]]
    tool_use_id: str
    """The call that it answers."""
    content: Annotated[_ResultBlocks, or_text(_ResultBlocks)] = Field(default_factory=list)
    """The result."""
    is_error: bool = False
    """The call failed, so the model reads `Error: ` before the result."""
    status: Literal["completed", "failed"] = "completed"
    """`failed` is another way to say `is_error`."""

    def message(self) -> Message:
        text = join_parts(block.text for block in self.content)
        failed = self.is_error or self.status == "failed"
        return Message("tool", f"Error: {text}" if failed else text, tool_call_id=self.tool_use_id)


class ToolName(RequestSchema):
    """A tool in `tools`."""

    type: Literal["tool_reference"]
    """Only a reference is supported, and not a definition."""
    name: str
    """Its name."""


class ToolChangeBlock(Block):
    """Offers a tool from here on, or withdraws it."""

    type: Kind[Literal["tool_addition", "tool_removal"]]
    tool: ToolName
    """The tool."""
