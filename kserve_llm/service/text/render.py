"""Gives a template its messages in the form that it reads, and puts back what it would lose of an earlier reply."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kserve_llm.service.images.marks import MARK, template_parts
from kserve_llm.service.request import Message, Tool, ToolCall
from kserve_llm.service.text.control import Escaper, private_mark
from kserve_llm.service.text.messages import Habits

Json = dict[str, Any]
Apply = Callable[[list[Json], list[Json] | None, Mapping[str, Any]], str]  # a template, on messages, tools and options

_MARK = private_mark()


class Rendering:
    """One use of a template, for messages that are already arranged.

    A past reply should read as the model wrote it, or the cache misses it. So where the template would respace a
    call's JSON, or lose the text before a call, it is given a numbered mark, which is replaced afterwards.
    """

    def __init__(self, apply: Apply, habits: Habits, escaper: Escaper) -> None:
        self._apply, self._habits, self._escaper = apply, habits, escaper
        self._held: dict[str, str] = {}

    def text(self, messages: Sequence[Message], tools: Sequence[Tool], options: Mapping[str, Any]) -> str:
        listed = [{"type": "function", "function": describe_tool(tool)} for tool in tools]
        text = self._apply([self._message(message) for message in messages], listed or None, options)
        if not self._held:
            return text
        text = re.sub(rf'\{{"({_MARK}\d+)": ""\}}', lambda found: self._held[found[1]], text)
        # The name may come again in the call's result, where its text must not.
        before_call = rf"((?:{re.escape(self._habits.call_opening or '')})?)({_MARK}\d+)_"
        text = re.sub(before_call, lambda found: self._held.pop(found[2], "") + found[1], text)
        if _MARK not in text:
            return text
        # The template wrote this call in another way than it wrote the sample, as Llama's does for built-in tools.
        unmarked = replace(self._habits, arguments="other", call_opening=None)
        return Rendering(self._apply, unmarked, self._escaper).text(messages, tools, options)

    def _hold(self, text: str) -> str:
        mark = f"{_MARK}{len(self._held)}"
        self._held[mark] = text
        return mark

    def _message(self, message: Message) -> Json:
        habits, text, thought, calls = self._habits, message.content, message.reasoning, list(message.tool_calls)
        if calls and text and habits.call_opening is not None:
            calls[0], text = replace(calls[0], name=f"{self._hold(text)}_{calls[0].name}"), ""
        content: str | list[Json] = [{"type": "text", "text": text}] if habits.parts else text
        if MARK in text:
            content = template_parts(text)
        if thought and habits.thinking == "parts":
            content, thought = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": text}], None
        optional = {
            "name": message.name,
            habits.thinking: thought,
            "tool_calls": [self._call(call) for call in calls],
            "tool_call_id": message.tool_call_id,
        }
        return {"role": message.role, "content": content} | {key: item for key, item in optional.items() if item}

    def _call(self, call: ToolCall) -> Json:
        function = {"name": call.name, "arguments": self._arguments(call.arguments)}
        return {"id": call.id, "type": "function", "function": function}

    def _arguments(self, written: str) -> Any:
        form, parsed = self._habits.arguments, parse_arguments(written)
        if form == "string":
            return written
        if form == "json" and json.dumps(parsed, ensure_ascii=False) != written:
            return {self._hold(written): ""}
        return self._escaper.data(parsed)  # JSON's own escapes may have hidden a control token


def parse_arguments(written: str) -> Json:
    """A call that was cut short keeps its text as one argument, so that its chat can go on."""
    try:
        parsed = json.loads(written)
        json.dumps(parsed, ensure_ascii=False).encode()  # an escape may stand for half a character
    except (ValueError, RecursionError):
        parsed = None
    return parsed if isinstance(parsed, dict) else {"arguments": written}


def describe_tool(tool: Tool) -> Json:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    return {"name": tool.name, "description": tool.description or "", "parameters": parameters}
