"""The body of POST /v1/responses."""

import time
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from kserve_llm.api.fields.base import Ignored, Int, Off, PlainObject, RequestSchema
from kserve_llm.api.fields.constraints import constraint_from_format, format_objects, with_parsed_schema
from kserve_llm.api.fields.sampling import parameter_field
from kserve_llm.api.openai.fields import GenerationFields
from kserve_llm.api.openai.messages import TemplateFields
from kserve_llm.api.openai.replies import new_id
from kserve_llm.api.openai.responses.items import InputMessage, Item, found_tools, messages_of
from kserve_llm.api.openai.responses.output import ModelResponse
from kserve_llm.api.openai.responses.tools import AnyTool, HostedTool, OfferedTool, ToolChoice, offered_tools
from kserve_llm.config import Config
from kserve_llm.errors import InvalidRequest
from kserve_llm.parameters import Parameters
from kserve_llm.service.catalog import Target
from kserve_llm.service.request import Constraint, Message, Request


class TextOptions(RequestSchema):
    """The form of the text."""

    format: dict[str, Any] | None = None
    """Its type is text, json_object, or json_schema with a `schema`."""
    verbosity: Ignored = None


class ResponseRequest(GenerationFields, TemplateFields):
    """Answer a conversation."""

    input: str | list[Item] = Field(default_factory=list)
    """A user's text, or items. They follow those of the previous response."""
    instructions: str | None = None
    """A system message, put first. A later response does not inherit it."""
    previous_response_id: str | None = None
    """A stored response, whose input and output come before `input`."""
    store: bool = True
    """Keep the response and its conversation, so that later requests can name them."""
    max_tokens: Int | None = parameter_field("max_tokens", alias="max_output_tokens")
    text: TextOptions = TextOptions()
    """Asks for JSON, or for a schema to be followed."""
    tools: list[AnyTool] = Field(default_factory=list)
    """Tools that the model may call."""
    tool_choice: ToolChoice = "auto"
    """Whether the response is a call, or which tools it may call."""
    include: list[str] = Field(default_factory=list)
    """`message.output_text.logprobs` gives the text's logprobs. Others have no effect: thinking comes in the clear."""
    top_logprobs: Int | None = parameter_field("top_logprobs")
    truncation: Literal["auto", "disabled"] = "disabled"
    """`auto` drops the first tokens of a prompt that does not fit."""
    background: Off = False
    max_tool_calls: Ignored = None  # it counts only the calls of hosted tools

    @property
    def items(self) -> list[Item]:
        return [InputMessage(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include

    def plain_objects(self) -> Iterator[PlainObject]:
        yield from super().plain_objects()
        yield from format_objects(self.text.format, "text.format")

    def constraint(self, config: Config) -> Constraint | None:
        own, other = constraint_from_format(self.text.format, "text.format"), super().constraint(config)
        if own and other:
            raise InvalidRequest("cannot be combined with `text.format`", field=other.field)
        return with_parsed_schema(own, config) if own else other

    def request_for(self, target: Target, items: list[Item]) -> tuple[Request, list[OfferedTool]]:
        """`items` is the whole conversation, with what is stored filled in."""
        offered, choice = offered_tools(self.tools, found_tools(items), self.tool_choice)
        system = [Message("system", self.instructions)] if self.instructions else []
        chat = self.chat_of(system + messages_of(items), tools=[each.function for each in offered], tool_choice=choice)
        field_names = {"prompt": "input", "messages": "input", "max_tokens": "max_output_tokens"} | {
            f"tools[{index}].{name}": f"{each.path}.{name}"
            for index, each in enumerate(offered)
            for name in ("name", "parameters", "format")
        }
        own = {"truncate": -1} if self.truncation == "auto" and self.truncate is None else {}
        return self.request(target, [chat], own, field_names), offered

    def opening(self, model: str, parameters: Parameters, store: bool) -> ModelResponse:
        """The response before its first token."""
        choice, tools = self.tool_choice, [tool for tool in self.tools if not isinstance(tool, HostedTool)]
        return {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "instructions": self.instructions,
            "previous_response_id": self.previous_response_id,
            "store": store,
            "max_output_tokens": self.max_tokens,
            "temperature": parameters.temperature,
            "top_p": parameters.top_p,
            "reasoning": {"effort": self.reasoning_effort or self.reasoning.effort, "summary": None},
            "text": {"format": self.text.format or {"type": "text"}},
            "tools": [{"type": tool.type, **tool.model_dump(exclude_unset=True, warnings=False)} for tool in tools],
            "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_none=True),
            "parallel_tool_calls": self.parallel_tool_calls,
            "truncation": self.truncation,
            "metadata": self.metadata or {},
        }
