"""Splits a chat's reply, as it arrives, into reasoning, content and tool calls. `constraints/lark.py` mirrors it."""

import functools
import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kserve_llm.service.request import Token, ToolCall, ToolDelta
from kserve_llm.service.text.formats.arguments import read_arguments
from kserve_llm.service.text.formats.base import (
    MAX_PADDING,
    NAME_CHARACTERS,
    NEWLINE,
    PADDING,
    SPACE,
    CallSyntax,
    Markers,
)
from kserve_llm.service.text.formats.plan import ReplyPlan, Stage, ValueTypes
from kserve_llm.service.text.formats.stream import Match, Reading, Stream


class Parsed(NamedTuple):
    """What one token released. The content comes before the calls."""

    content: str
    reasoning: str
    deltas: Sequence[ToolDelta]
    finished: Sequence[ToolCall]  # the calls that are now whole


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


@dataclass
class _Call:
    """A call that is being read."""

    name: str
    id: str = field(default_factory=new_call_id)
    pieces: list[str] = field(default_factory=list)  # of its arguments
    sent: int | None = None  # how many of them, once its name was sent
    whole: bool = False


class ReplyReader:
    """A streaming parser of one reply. `constrained` says that the request has a constraint apart from its tools.

    A call inside a thought counts only if nothing but the thought's end follows it, so it is held back until the reply
    ends. By then it is known whether the model made it again after the thought.
    """

    def __init__(self, plan: ReplyPlan, constrained: bool = False, types: ValueTypes | None = None) -> None:
        self._plan, self._constrained, self._types = plan, constrained, types or {}
        self._markers = plan.format.markers
        self._names = {tool.name for tool in plan.tools.tools.values()} if plan.tools else set()
        self._required = bool(plan.tools and plan.tools.required)
        self._parallel = bool(plan.tools and plan.tools.parallel)
        self._stream = Stream()
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[_Call] = []
        self._sent = 0  # calls that were sent to their end
        self._drafts = 0  # calls that stand in the thought
        self._stray: dict[int, str] = {}  # the text of each marker token, for where it marks nothing
        self.thinking = plan.stage is Stage.THOUGHT
        self._steps = self._reply()

    @property
    def unfinished(self) -> bool:
        """Whether a cut here would leave something invalid."""
        return not self._calls[-1].whole if self._calls else self._constrained or self._required

    @property
    def called_tools(self) -> bool:
        return bool(self._calls) and self._calls[-1].whole

    def read(self, token: Token, shown: bool, last: bool) -> Parsed:
        """A token that is not `shown` adds no text, but counts as the marker that it may be."""
        text = token.text if shown else ""
        if stand_in := self._markers.stand_ins.get(token.id):
            self._stray[ord(stand_in)], text = text, stand_in
        self._stream.feed(text, last)
        next(self._steps, None)
        if last and self._drafts:
            self._settle_drafts()
        deltas, finished = ([], []) if self._drafts else self._send()
        return Parsed(self._drain(self._content), self._drain(self._reasoning), deltas, finished)

    def _reply(self) -> Reading[None]:
        stage, thinking = self._plan.stage, self._plan.format.thinking
        if self._plan.format.answer:
            yield from self._messages()
        else:
            if thinking and (stage is Stage.THOUGHT or (stage is Stage.START and (yield from self._thought_opens()))):
                yield from self._thought()
            elif stage is Stage.AFTER_THOUGHT:
                yield from self._padding()
            yield from self._answer()
        yield from self._stream.rest(len)  # after calls the grammar allows only their end

    def _messages(self) -> Reading[None]:
        """A reply that is a series of messages, each with a header: thoughts, texts, and at last perhaps a call."""
        stream, plan = self._stream, self._plan
        assert plan.format.thinking
        header = _either(self._markers, plan.format.answer)
        close = self._markers.literal(plan.format.thinking.close)
        in_text = plan.stage is Stage.ANSWER
        if plan.stage is Stage.THOUGHT:
            yield from self._thought()
        elif plan.stage is Stage.AFTER_THOUGHT:
            yield from self._padding()
        while True:
            if not in_text:
                if (yield from self._thought_opens()):
                    yield from self._thought()
                    continue
                if plan.calls and (head := (yield from self._head("~"))):
                    yield from self._group(head, parallel=False)
                    return
                yield from stream.take(header)
            if self._constrained and not self._required:
                return (yield from stream.rest(self._content.append))
            if not (yield from stream.until(close, self._content.append)):
                return
            in_text = False

    def _thought_opens(self) -> Reading[bool]:
        assert self._plan.format.thinking
        return bool((yield from self._stream.take(PADDING + self._markers.literal(self._plan.format.thinking.open))))

    def _thought(self) -> Reading[None]:
        plan = self._plan
        assert plan.format.thinking
        close = self._markers.literal(plan.format.thinking.close)
        ends = close
        if plan.calls and plan.calls_in_thought:
            ends += f"|{_heads(self._markers, plan.calls, plan.calls.opener + plan.calls.section)}"
        self.thinking = True
        yield from self._padding()
        while found := (yield from self._stream.until(f"{PADDING}(?:{ends})", self._reasoning.append)):
            if not found.groupdict().get("name") or (yield from self._calls_end_thought(found, close)):
                break
        self.thinking = False
        yield from self._padding()

    def _calls_end_thought(self, first: Match, close: str) -> Reading[bool]:
        """Read the calls that start here. If the thought goes on after them, they are part of it."""
        stream, calls = self._stream, self._plan.calls
        assert calls
        stream.record = text = [first[0]]
        head: Match | None = first
        ends = False
        self._drafts = 1
        # Calls that have no section of their own are taken one at a time, since thinking may follow each.
        parallel = self._parallel and bool(calls.end)
        while head and head["name"] in self._names and (yield from self._group(head, parallel)):
            if ends := bool((yield from stream.take(SPACE + close)) or (yield from self._at_end())):
                break
            head = yield from stream.take(_heads(self._markers, calls, f"~{calls.opener}{calls.section}"))
        stream.record = None
        if not ends:
            self._calls.clear()
            self._reasoning += text
        self._drafts = len(self._calls)
        return ends

    def _at_end(self) -> Reading[bool]:
        """Take a little whitespace, if the reply ends with it."""
        more = yield from self._stream.peek(rf"(?s)(?>{SPACE}).")
        return more is None and bool((yield from self._stream.take(SPACE)))

    def _padding(self) -> Reading[None]:
        for _ in range(MAX_PADDING):
            yield from self._stream.take(NEWLINE)

    def _answer(self) -> Reading[None]:
        stream, calls = self._stream, self._plan.calls
        if calls is None:
            return (yield from stream.rest(self._content.append))
        opener = self._markers.regex(calls.opener)
        head = None
        if calls.bare and (self._required or not self._constrained):
            head = yield from self._head("~")
        if head is None:
            if self._required or self._constrained:  # the reply is calls or text, and its start tells which
                opened = yield from stream.take(self._markers.regex("~" * self._required, calls.exact) + opener)
            else:
                opened = yield from stream.until(PADDING + opener, self._content.append)
            head = (yield from self._head(calls.section)) if opened else None
        if head is None:
            return (yield from stream.rest(self._content.append))
        yield from self._group(head, self._parallel)

    def _head(self, lead: str) -> Reading[Match | None]:
        """Take the start of a call, up to its arguments, if it names a tool that may be called."""
        assert self._plan.calls
        heads = _heads(self._markers, self._plan.calls, lead)
        found = yield from self._stream.peek(heads)
        return (yield from self._stream.take(heads)) if found and found["name"] in self._names else None

    def _group(self, head: Match | None, parallel: bool) -> Reading[bool]:
        """Read calls that follow each other, from after the first one's head. Says whether they were whole."""
        stream, calls = self._stream, self._plan.calls
        assert calls
        while head:
            self._calls.append(call := _Call(head["name"]))
            types = self._types.get(call.name, {})
            call.whole = yield from read_arguments(stream, calls, self._markers, types, call.pieces.append)
            if not call.whole or not (yield from stream.take(_either(self._markers, calls.close))):
                return False
            head = (yield from self._head(calls.again)) if parallel and calls.again is not None else None
        return bool((yield from stream.take(self._markers.regex(calls.end))))

    def _settle_drafts(self) -> None:
        """A call that the model made in its thought and again after it is one call."""
        drafts, later = self._calls[: self._drafts], self._calls[self._drafts :]
        made = [_meaning(call) for call in later if call.whole]
        self._calls = [call for call in drafts if _meaning(call) not in made] + later
        self._calls = self._calls if self._parallel else self._calls[-1:]
        self._drafts = 0

    def _send(self) -> tuple[list[ToolDelta], list[ToolCall]]:
        deltas, finished = [], []
        for index in range(self._sent, len(self._calls)):
            call = self._calls[index]
            text = "".join(call.pieces[call.sent :]).translate(self._stray)
            if call.sent is None:
                deltas.append(ToolDelta(index, text, call.id, call.name))
            elif text:
                deltas.append(ToolDelta(index, text))
            call.sent = len(call.pieces)
            if call.whole:
                finished.append(ToolCall(call.id, call.name, "".join(call.pieces).translate(self._stray)))
                self._sent += 1
        return deltas, finished

    def _drain(self, pieces: list[str]) -> str:
        text = "".join(pieces).translate(self._stray)
        pieces.clear()
        return text


def _meaning(call: _Call) -> object:
    try:
        return call.name, json.loads("".join(call.pieces))
    except (ValueError, RecursionError):
        return call


@functools.lru_cache(maxsize=256)
def _either(markers: Markers, patterns: tuple[str, ...]) -> str:
    return "|".join(map(markers.regex, patterns))


@functools.lru_cache(maxsize=256)
def _heads(markers: Markers, calls: CallSyntax, lead: str) -> str:
    name, name_ends = f"(?P<name>[{NAME_CHARACTERS}]{{1,128}})", f"(?=[^{NAME_CHARACTERS}])"
    return "|".join(
        markers.regex(before, calls.exact) + name + (markers.regex(after, calls.exact) or name_ends)
        for before, after in calls.heads(lead)
    )
