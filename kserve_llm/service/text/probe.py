"""Learns a chat template's habits by rendering sample chats, so that no template has to be known in advance."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from kserve_llm.service.request import Message, Tool, ToolCall
from kserve_llm.service.text.control import Escaper
from kserve_llm.service.text.messages import Habits, arrange
from kserve_llm.service.text.render import Apply, Rendering

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# The variables that turn thinking off and on, with their two values.
_SWITCHES: dict[str, tuple[Any, Any]] = {
    **dict.fromkeys(("enable_thinking", "thinking", "reasoning"), (False, True)),
    "thinking_mode": ("chat", "thinking"),
    "thinking_budget": (0, -1),
}
_THINKING_KEYS = ("reasoning_content", "reasoning", "thinking", "tool_plan", "parts")
_MAX_OPENING = 256  # characters

# Every sample text is a word that no template holds.
_TOOL = Tool("Qtool", "Qdescription", {"type": "object", "properties": {"key": {"type": "string", "description": "a"}}})
_SYSTEM, _LATER_SYSTEM = Message("system", "Qsystem"), Message("system", "Qlater")
_USER, _NEXT_USER = Message("user", "Qfirst"), Message("user", "Qnext")
_REPLY, _NEXT_REPLY = Message("assistant", "Qreply"), Message("assistant", "Qagain")
_CALLS = [ToolCall(f"call_of_any_length_{n}", "Qcalled", f'{{"key": "Qvalue{n}"}}') for n in range(2)]
_CALL, _NEXT_CALL = (Message("assistant", tool_calls=[call]) for call in _CALLS)
_RESULT, _NEXT_RESULT = (Message("tool", f"Qresult{n}", tool_call_id=call.id) for n, call in enumerate(_CALLS))


class Probe:
    """What a template does in a chat with tools, or in one without: its `habits`, and how it sets the thinking."""

    def __init__(self, apply: Apply, source: str, with_tools: bool, knows_tools: bool) -> None:
        self._apply = apply
        self._tools = [_TOOL] if with_tools and knows_tools else []
        self.habits = Habits(calls=knows_tools, results=knows_tools)
        self._learn_content()
        self._learn_order()
        if knows_tools:
            self._learn_calls()
        self.switches = {name: values for name, values in _SWITCHES.items() if self._changes(name, *values)}
        self._thinking_on = {name: on for name, (_, on) in self.switches.items()}
        self.efforts = self._learn_efforts(source)
        self._learn_thinking()
        if self.habits.calls:
            self._learn_text_before_calls()
        self.turns = self._render([_SYSTEM, _USER, _REPLY, _NEXT_USER])  # holds the markers that open and close them

    def _learn_content(self) -> None:
        ways: list[dict[str, Any]] = [{}, {"parts": True}]
        if not self._choose([_USER], *ways) and self._tools:  # it fails on any tool
            self._tools = []
            self._choose([_USER], *ways)
        self._set(tools="Qdescription" in self._render([_USER]))

    def _learn_order(self) -> None:
        if not self._shows([_SYSTEM, _USER]):
            self._choose([_SYSTEM, _USER], {"system": "never", "later_system": False})
        self._choose([_SYSTEM, _USER, _REPLY], {}, {"system": "before_a_user_turn"})
        self._choose([_USER, _NEXT_USER, _REPLY, _NEXT_REPLY], {}, {"repeated_roles": False})
        for chat in ([_SYSTEM, _LATER_SYSTEM, _USER], [_USER, _REPLY, _LATER_SYSTEM, _NEXT_USER]):
            self._choose(chat, {}, {"later_system": False})
        self._choose([_REPLY, _USER], {}, {"any_first_turn": False})
        self._choose([_SYSTEM], {}, {"needs_user": True})
        self._choose([_USER, Message("assistant"), _NEXT_USER], {}, {"empty_replies": False})

    def _learn_calls(self) -> None:
        loop = [_USER, _CALL, _RESULT]
        choices = itertools.product((False, True), ("any", "nine", "named"), ("other", "string"))
        ways = [{"named_results": named, "ids": ids, "arguments": form} for named, ids, form in choices]
        if not any(self._choose(chat, *ways, words=["Qcalled", "Qvalue0"]) for chat in (loop, loop[:2])):
            self._set(calls=False)
        elif self.habits.arguments == "other" and _CALLS[0].arguments in self._render([_USER, _CALL]):
            self._set(arguments="json")
        if "functions.Qcalled:0" in self._render(loop):  # it writes a call's id itself, but a result's as given
            self._set(ids="named")
        self._choose(loop, {}, {"results": False})
        self._choose([*loop, _NEXT_RESULT], {}, {"named_results": True})
        for chat in ([_USER, _RESULT], [_USER, _REPLY, _RESULT, _NEXT_REPLY]):
            self._choose(chat, {}, {"lone_results": False})
        self._choose([*loop, _NEXT_USER], {}, {"user_after_result": False})
        self._choose([_CALL, _RESULT, _USER], {}, {"any_first_turn": False})
        if not self._shows([_USER, Message("assistant", tool_calls=_CALLS), _RESULT, _NEXT_RESULT]):
            self._set(parallel_calls=False)

    def _learn_text_before_calls(self) -> None:
        first = [_USER, replace(_CALL, content="Qreply", reasoning="Qthought"), _RESULT]
        if not (self._shows(first) and self._shows([*first, _NEXT_REPLY])):
            plain, calling = self._render([_USER, _REPLY]), self._render([_USER, _CALL])
            shared = os.path.commonprefix([plain, calling])  # noqa: RUF071
            half_marker = re.search(r"[<\[][^\s>\]]{0,32}$", shared)  # two markers may start alike
            start = half_marker.start() if half_marker else len(shared)
            opening = calling[start:].partition("Qcalled")[0][-_MAX_OPENING:]
            self._choose(first, {"call_opening": opening})
        # DeepSeek V3's template writes only the first round of calls in full.
        self._choose([*first, replace(_NEXT_CALL, content="Qagain"), _NEXT_RESULT], {}, {"calls": False})

    def _learn_thinking(self) -> None:
        thinking = [_USER, replace(_CALL, reasoning="Qthought"), _RESULT]
        answered = [_USER, replace(_REPLY, reasoning="Qthought")]
        ways = [{"thinking": key} for key in _THINKING_KEYS]
        if not self._choose(thinking, *ways, words=["Qthought"], options=self._thinking_on):
            self._choose(answered, *ways, words=["Qthought"], options=self._thinking_on)
        if re.search("['\"]thinking['\"]:", self._render(thinking) + self._render(answered)):  # it prints the parts
            self._set(thinking=_THINKING_KEYS[0])

    def _learn_efforts(self, source: str) -> list[str]:
        """The values of `reasoning_effort` that mean something to the template."""

        def prompt(effort: str) -> str:
            return self._render([_USER], options=self._thinking_on | {"reasoning_effort": effort})

        unknown = prompt("Qeffort")
        if "qeffort" in unknown.lower():  # it takes any word, and these three are what such models were taught
            return ["low", "medium", "high"]
        named = {
            effort: text for effort in EFFORTS if re.search(f"['\"]{effort}['\"]", source) and (text := prompt(effort))
        }
        if set(named.values()) <= {unknown}:
            return []
        has_unnamed_default = unknown and unknown not in named.values()
        return [effort for effort in EFFORTS if effort in named or (effort == "medium" and has_unnamed_default)]

    def _changes(self, name: str, off: Any, on: Any) -> bool:
        first, second = (self._render([_USER], options={name: value}) for value in (off, on))
        return bool(first and second) and first != second

    def _set(self, **changes: Any) -> None:
        self.habits = replace(self.habits, **changes)

    def _choose(self, chat: list[Message], *ways: Mapping[str, Any], **how: Any) -> bool:
        """Take on the first change of habits with which the chat shows. Where none helps, nothing changes."""
        before = self.habits
        for changes in ways:
            self._set(**changes)
            if self._shows(chat, **how):
                return True
            self.habits = before
        return False

    def _shows(self, chat: list[Message], words: Sequence[str] = (), options: Mapping[str, Any] | None = None) -> bool:
        """Whether the prompt holds these words in order: by default, all of the chat's texts and arguments."""
        texts = (text for turn in chat for text in (turn.content, *(call.arguments for call in turn.tool_calls)))
        rest = self._render(chat, options)
        for word in words or re.findall(r"Q\w+", " ".join(texts)):
            _, found, rest = rest.partition(word)
            if not found:
                return False
        return True

    def _render(self, chat: list[Message], options: Mapping[str, Any] | None = None) -> str:
        """Empty where the template refuses."""
        options = {"add_generation_prompt": chat[-1].role != "assistant", **(options or {})}
        rendering = Rendering(self._apply, self.habits, Escaper([]))
        try:
            return rendering.text(arrange(chat, self.habits, None), self._tools, options)
        except Exception:  # a template's own checks, or its surprise at a value
            return ""
