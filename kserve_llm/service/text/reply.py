"""Splits a chat's reply, as it arrives, into reasoning, content and tool calls."""

import re
import secrets
from collections.abc import Callable, Collection
from enum import Enum

from kserve_llm.service.request import ToolDelta
from kserve_llm.service.text.tools import ToolPlan

THINK, END_THINK = "<think>", "</think>"
MAX_PADDING = 2  # newlines beside a marker that belong to it, and not to the text
_JSON_MARKS = re.compile(r'\\.?|["{}]', re.DOTALL)


class Reasoning(Enum):
    """Whether a reply holds thinking, as far as its prompt tells."""

    NONE = "none"
    POSSIBLE = "possible"  # the reply may open a thought
    OPEN = "open"  # the prompt ends inside one


def reasoning_of(template: str | None, prompt_text: str) -> Reasoning:
    if template is None or (THINK not in template and END_THINK not in template):
        return Reasoning.NONE
    # Only the prompt's very end counts: a user's message may hold the markers too.
    ending = prompt_text[-256:].rstrip()
    if ending.endswith(THINK):
        return Reasoning.OPEN
    return Reasoning.NONE if ending.endswith(END_THINK) else Reasoning.POSSIBLE


class ReplyReader:
    """A streaming parser of one reply. Each state takes what it can, and says whether the next may go on at once.

    What is held back is short, so reading takes linear time, and the result does not depend on how the text is split.
    `constrained` says that the request has a constraint of its own, apart from its tools.
    """

    def __init__(self, plan: ToolPlan | None, reasoning: Reasoning, constrained: bool) -> None:
        self._plan = plan.beside_constraint() if plan and constrained else plan
        self._needs_ending = constrained or bool(plan and plan.required)
        self.markers = frozenset(plan.format.markers if plan else ())
        if reasoning is not Reasoning.NONE:
            self.markers |= {THINK, END_THINK}
        states = {Reasoning.NONE: self._answer, Reasoning.POSSIBLE: self._opening, Reasoning.OPEN: self._thought_start}
        self._state: Callable[[], bool] = states[reasoning]
        self._pending = ""
        self._last = False
        self._content = self._reasoning = ""
        self._deltas: list[ToolDelta] = []
        self._lead = ""  # what stands before the next call's name
        self._calls = 0
        self._in_call = False
        self._depth = 0
        self._in_string = self._escaped = False

    @property
    def constrained(self) -> bool:
        """Whether a cut here would leave something invalid."""
        return self._in_call or (self._needs_ending and not self._calls)

    @property
    def called_tools(self) -> bool:
        return self._calls > 0 and not self._in_call

    def feed(self, text: str, last: bool) -> tuple[str, str, list[ToolDelta]]:
        if not self.markers:
            return text, "", []
        self._pending, self._last = self._pending + text, last
        self._content, self._reasoning, self._deltas = "", "", []
        while self._state():
            pass
        return self._content, self._reasoning, self._deltas

    def _opening(self) -> bool:
        padding = self._padding()
        if self._pending.startswith(THINK, padding):
            self._take(padding + len(THINK))
            return self._go(self._thought_start)
        return not self._may_become([THINK], padding) and self._go(self._answer)

    def _thought_start(self) -> bool:
        return self._skip_padding() and self._go(self._thought)

    def _thought(self) -> bool:
        text, marker = self._until([END_THINK])
        self._reasoning += text
        return bool(marker) and self._go(self._thought_end)

    def _thought_end(self) -> bool:
        return self._skip_padding() and self._go(self._answer)

    def _answer(self) -> bool:
        if self._plan is None:
            return self._go(self._text)
        openers = self._plan.format.openers
        if not self._plan.format.anchored:
            text, opener = self._until(openers)
            self._content += text
        elif not (opener := next((one for one in openers if self._pending.startswith(one)), "")):
            return not self._may_become(openers) and self._go(self._text)
        else:
            self._take(len(opener))
        if not opener:
            return False
        self._lead, self._in_call = openers[opener.lstrip("\n")], True
        return self._go(self._name)

    def _text(self) -> bool:
        self._content += self._take(len(self._pending))
        return False

    def _name(self) -> bool:
        assert self._plan
        middle = self._plan.format.middle
        end = self._pending.find(middle, len(self._lead))
        if end < 0:
            return False
        name = self._take(end + len(middle))[len(self._lead) : end]
        self._deltas.append(ToolDelta(self._calls, "", f"call_{secrets.token_hex(12)}", name))
        return self._go(self._arguments)

    def _arguments(self) -> bool:
        if not self._pending:
            return False
        end, start, self._escaped = None, int(self._escaped), False
        for match in _JSON_MARKS.finditer(self._pending, start):
            mark = match[0]
            self._escaped = mark == "\\"  # alone only at the end: what it escapes comes with the next text
            if mark == '"':
                self._in_string = not self._in_string
            elif mark in "{}" and not self._in_string:
                self._depth += 1 if mark == "{" else -1
                if self._depth == 0:
                    end = match.end()
                    break
        piece = self._take(end or len(self._pending))
        if self._deltas and self._deltas[-1].index == self._calls:
            self._deltas[-1] = self._deltas[-1]._replace(arguments=piece)
        else:
            self._deltas.append(ToolDelta(self._calls, piece))
        if end is None:
            return False
        self._calls, self._in_call = self._calls + 1, False
        return self._go(self._between_calls)

    def _between_calls(self) -> bool:
        assert self._plan
        lead = self._plan.format.close + self._plan.format.again
        if not self._pending.startswith(lead):
            return False
        self._lead, self._in_call = lead, True
        return self._go(self._name)

    def _go(self, state: Callable[[], bool]) -> bool:
        self._state = state
        return True

    def _take(self, count: int) -> str:
        taken, self._pending = self._pending[:count], self._pending[count:]
        return taken

    def _padding(self) -> int:
        start = self._pending[:MAX_PADDING]
        return len(start) - len(start.lstrip("\n"))

    def _skip_padding(self) -> bool:
        padding = self._padding()
        if padding == len(self._pending) < MAX_PADDING and not self._last:
            return False
        self._take(padding)
        return True

    def _may_become(self, markers: Collection[str], start: int = 0) -> bool:
        return not self._last and any(marker.startswith(self._pending[start:]) for marker in markers)

    def _until(self, markers: Collection[str]) -> tuple[str, str]:
        """Take the text that is surely before a marker, and the marker with its padding if it has come."""
        found = [(index, marker) for marker in markers if (index := self._pending.find(marker)) >= 0]
        size = len(self._pending)
        if found:
            start, marker = min(found)
        elif self._last:
            return self._take(size), ""
        else:
            nearest = max(size - max(map(len, markers)), 0)
            start, marker = next(at for at in range(nearest, size + 1) if self._may_become(markers, at)), ""
        before = self._pending[max(start - MAX_PADDING, 0) : start]
        padding = len(before) - len(before.rstrip("\n"))
        return self._take(start - padding), self._take(padding + len(marker)) if marker else ""
