"""Renders a chat with a model's template, whatever that template's habits."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from kserve_llm.errors import InvalidRequest, excerpt
from kserve_llm.service.images.marks import MARK
from kserve_llm.service.request import Chat, Message, Tool
from kserve_llm.service.text.control import ControlTokens, Escaper, unescape
from kserve_llm.service.text.formats.base import ReplyFormat
from kserve_llm.service.text.formats.plan import ToolPlan
from kserve_llm.service.text.messages import arrange, calls_in_tags, joined
from kserve_llm.service.text.probe import EFFORTS, Probe
from kserve_llm.service.text.render import Apply, Rendering, describe_tool, parse_arguments

_TOOL_PROMPT = """\
You can call these functions:
<tools>
{tools}
</tools>
To call one, write:
{example}
{rule}"""
_EXAMPLE = '<tool_call>\n{"name": "the function\'s name", "arguments": {its arguments}}\n</tool_call>'


class ChatTemplate:
    """A template as it serves chats with tools, or chats without. Many behave differently in the two."""

    def __init__(self, apply: Apply, source: str, reply_format: ReplyFormat, with_tools: bool) -> None:
        self.source, self.format = source, reply_format
        self._apply = apply
        self._knows_tools = reply_format.name != "prompted"
        self._probe = Probe(apply, source, with_tools, self._knows_tools)

    @property
    def markup(self) -> str:
        """Holds every marker that the template or the model writes."""
        calls = self.format.calls.write([("name", {"key": "value"})]) if self.format.calls else ""
        return "".join([self.source, self._probe.turns, calls, *self._thinking_markers])

    @property
    def turns(self) -> str:
        """Holds the markers that open and close turns."""
        text = self._probe.turns
        for marker in self._thinking_markers:
            text = text.replace(marker, "")
        return text

    @property
    def _thinking_markers(self) -> list[str]:
        return [self.format.thinking.open, self.format.thinking.close] if self.format.thinking else []

    def render(self, chat: Chat, plan: ToolPlan | None, controls: ControlTokens) -> str:
        """The prompt, with the control tokens in users' and tools' text escaped."""
        try:
            chat = controls.escape(chat)
            if chat.continue_final_message and len(chat.messages) > 1 and chat.messages[-1].role == "assistant":
                return self._continued(chat, plan, controls.escaper)
            return self._render(chat, plan, controls.escaper)
        except Exception as error:  # a template's own checks, or its surprise at a value
            message = f"were refused by the chat template: {excerpt(unescape(str(error)).replace(MARK, ''), 300)}"
            raise InvalidRequest(message, field="messages") from None

    def _continued(self, chat: Chat, plan: ToolPlan | None, escaper: Escaper) -> str:
        """Templates close a thought, or drop it. Then it is written after the prompt, as the model would write it."""
        last, thinking = chat.messages[-1], self.format.thinking
        written = self.format.open_thought(last)
        if written is None and thinking and last.content.lstrip().startswith(thinking.open):
            written = last.content.lstrip().removeprefix(thinking.open).removeprefix(thinking.lead)
        if written is None:
            text = self._render(chat, plan, escaper)
            if not (thinking and last.reasoning) or last.reasoning.strip() in text:
                return text
            written = last.reasoning + thinking.close + "".join(self.format.answer[:1]) + last.content
        before = replace(chat, messages=chat.messages[:-1], continue_final_message=False, add_generation_prompt=True)
        text = self._render(before, plan, escaper)
        return text + self.format.thought_opener(text) + written

    def _render(self, chat: Chat, plan: ToolPlan | None, escaper: Escaper) -> str:
        habits, messages = self._probe.habits, chat.messages
        tools = chat.tools if plan else ()
        if plan and (plan.prompted or not habits.tools):
            messages, tools = self._with_tool_prompt(chat, plan), ()
        write_calls = functools.partial(self._write_calls, escaper) if self._knows_tools or plan else None
        messages = arrange(messages, habits, write_calls)
        if habits.call_opening is not None:
            messages = [self._with_preamble(message) for message in messages]
        options = {
            "add_generation_prompt": chat.add_generation_prompt,
            "continue_final_message": chat.continue_final_message,
            **self._thinking_options(chat.effort, chat.template_kwargs),
            **chat.template_kwargs,
        }
        try:
            return Rendering(self._apply, habits, escaper).text(messages, tools, options)
        except Exception:
            if not tools:
                raise
        # A template that rewrites schemas in a notation of its own fails on some that are valid.
        return Rendering(self._apply, habits, escaper).text(messages, [_schema_in_words(t) for t in tools], options)

    def _with_tool_prompt(self, chat: Chat, plan: ToolPlan) -> Sequence[Message]:
        tools = "\n".join(json.dumps(describe_tool(chat.tools[index]), ensure_ascii=False) for index in plan.tools)
        example = _EXAMPLE
        if self.format.calls and not plan.prompted:
            example = self.format.calls.write([("function_name", {"argument_name": "its value"})])
        rule = "If you need no call, or have its result, answer in plain words."
        prompt = _TOOL_PROMPT.format(
            tools=tools, example=example, rule="Answer with a call." if plan.required else rule
        )
        first, *rest = chat.messages
        if first.role == "system":
            return [replace(first, content=f"{first.content}\n\n{prompt}"), *rest]
        # A template that writes whatever role it is given is no sign that the model knows a system's.
        if first.role == "user" and "system" not in self.source:
            return [replace(first, content=f"{prompt}\n\n{first.content}"), *rest]
        return [Message("system", prompt), *chat.messages]

    def _with_preamble(self, message: Message) -> Message:
        """Where a reply is a series of messages, as in Harmony, the text before a call is one of them."""
        answer, thinking = self.format.answer, self.format.thinking
        if not (answer and thinking and message.content and message.tool_calls):
            return message
        return replace(message, content=answer[-1] + message.content + thinking.close)

    def _write_calls(self, escaper: Escaper, message: Message) -> str:
        """A reply as the model writes it, for a template that would leave its calls out."""
        if not self._knows_tools or self.format.calls is None:
            return calls_in_tags(message)
        is_json = self.format.calls.arguments.values == "json"  # which keeps its spacing
        calls = [
            (call.name, call.arguments if is_json else escaper.data(parse_arguments(call.arguments)))
            for call in message.tool_calls
        ]
        return message.content + self.format.calls.write(calls)

    def _thinking_options(self, effort: str | None, given: Mapping[str, Any]) -> dict[str, Any]:
        """The template's own variables for an effort: its switches, and the nearest of its levels."""
        if effort is None:
            return {}
        switches, levels = self._probe.switches, self._probe.efforts
        options = {name: off if effort == "none" else on for name, (off, on) in switches.items()}
        if given.keys() & switches.keys():  # a second switch could overrule the one that the request set
            options = {}
        if levels:
            wanted = EFFORTS.index(effort)
            options["reasoning_effort"] = min(levels, key=lambda level: abs(EFFORTS.index(level) - wanted))
        return options


def _schema_in_words(tool: Tool) -> Tool:
    schema = json.dumps(describe_tool(tool)["parameters"], ensure_ascii=False)
    description = joined(tool.description, f"Its arguments follow this JSON Schema: {schema}", separator=" ")
    return replace(tool, description=description, parameters=None)
