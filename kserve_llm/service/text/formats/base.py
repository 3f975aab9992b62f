"""What describes a reply format. The parser and the grammar are both made from one such description.

A description is made of patterns. A pattern is the text as the family's template writes it, except that:

- a space or a newline stands for a little whitespace or none, and so does `~`, where the template writes none;
- `${id}` is a call's id, `${index}` is its number, and `${space}` is one space that cannot be left out.

A tuple of patterns lists the ways to write one thing, the template's own first.
"""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from kserve_llm.service.request import Message

NAME_CHARACTERS = "A-Za-z0-9_.:/-"  # of a tool's name
MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")  # a piece of a pattern that may be a token of its own
SPACE = r"(?: |\n[ \t]{1,32}|\n\n?)?"  # bounded, so that a model cannot write whitespace for ever
NEWLINE = r"\r?\n"
MAX_PADDING = 2  # newlines beside a marker that belong to it, and not to the text
PADDING = rf"\n{{0,{MAX_PADDING}}}"
PYTHON_ESCAPE = r"\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U000[0-9a-fA-F]{5}|[^uxU])"
FIRST_STAND_IN = 0xD800
_VARIABLES = {"${id}": "[A-Za-z0-9]{1,32}", "${index}": "[0-9]{1,6}", "${space}": " "}


@dataclass(frozen=True)
class Notation:
    """How the arguments of a call are written. Its patterns open, divide and close an object.

    `values` is "json" or "python" where strings have that language's quotes and escapes, "quoted" where a string stands
    unescaped between `quotes`, and "tagged" where every value does, so that only the schema tells 24 from "24".
    """

    values: Literal["json", "python", "quoted", "tagged"]
    open: str  # empty where it is part of the call's `after_name`
    keys: tuple[tuple[str, str], ...]  # the patterns before and after a key
    comma: str
    close: str
    quotes: tuple[tuple[str, str], ...] = ()  # plain text before and after a value, where ~ is a newline or none
    python_words: bool = False  # True, False and None may stand for true, false and null
    nested: "Notation | None" = None  # for objects inside the arguments, where they are written another way

    def write(self, value: Any) -> str:
        inner = self.nested or self
        if isinstance(value, dict):
            before, after = map(_usual, self.keys[0])
            keys = [json.dumps(key, ensure_ascii=False)[1:-1] if before == '"' else key for key in value]
            members = [
                f"{before}{key}{after}{self._member(item)}" for key, item in zip(keys, value.values(), strict=True)
            ]
            return _usual(self.open) + _usual(self.comma).join(members) + _usual(self.close)
        if isinstance(value, list):
            return f"[{_usual(inner.comma).join(map(inner.write, value))}]"
        if isinstance(value, str) and self.quotes:
            return value.join(self.quotes[0])
        if self.values == "python" and (value is None or isinstance(value, bool)):
            return str(value)
        return json.dumps(value, ensure_ascii=False)

    def _member(self, value: Any) -> str:
        if self.values == "tagged":
            return (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)).join(self.quotes[0])
        return (self.nested or self).write(value)


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """How tool calls are written: opener, section, a call, then `again` and a call for each further one, then `end`.

    A call is: before_name, the tool's name, after_name, the arguments, close.
    """

    opener: str  # the marker that ends the text
    section: str = ""
    before_name: tuple[str, ...] = ("",)
    after_name: tuple[str, ...] = ("",)
    arguments: Notation
    close: tuple[str, ...] = ("",)
    again: str | None  # None where a reply has room for one call
    end: str = ""
    bare: bool = False  # a reply that starts with a call may leave the opener out
    exact: bool = False  # whitespace is only what the patterns show, which keeps an untrained model on its way

    def heads(self, lead: str) -> list[tuple[str, str]]:
        """Each pair of patterns that may stand round a call's name, where `lead` comes before the call."""
        return [(lead + before, split_space(after)[0]) for before in self.before_name for after in self.after_name]

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """The model's own text for these names and arguments. Arguments that are a string are written as they are."""
        texts = []
        for index, (name, arguments) in enumerate(calls):
            after = _usual(self.after_name[0].replace("${index}", str(index)))
            written = arguments if isinstance(arguments, str) else self.arguments.write(arguments)
            texts.append(_usual(self.before_name[0]) + name + after + written + _usual(self.close[0]))
        return _usual(self.opener + self.section) + _usual(self.again or "").join(texts) + _usual(self.end)


@dataclass(frozen=True)
class Thinking:
    """The plain text that opens and closes a thought."""

    open: str
    close: str
    lead: str = "\n"  # what the model writes between `open` and the thought


@dataclass(frozen=True)
class Markers:
    """The markers that are tokens of their own, with their ids. Only the token counts: spelled out, a marker is text.

    In regexes and in the text that is parsed, such a token is a lone surrogate, which no decoded text can hold.
    """

    tokens: tuple[tuple[str, int], ...] = ()

    @functools.cached_property
    def stand_ins(self) -> dict[int, str]:
        return {token: chr(FIRST_STAND_IN + index) for index, (_, token) in enumerate(self.tokens)}

    def token(self, stand_in: str) -> int:
        return self.tokens[ord(stand_in) - FIRST_STAND_IN][1]

    def is_token(self, marker: str) -> bool:
        return marker in dict(self.tokens)

    def bind(self, text: str) -> str:
        """The text with stand-ins for its markers."""
        tokens = dict(self.tokens)
        return MARKER.sub(lambda found: self.stand_ins.get(tokens.get(found[0], -1), found[0]), text)

    def literal(self, text: str) -> str:
        """The regex of plain text that may hold markers."""
        return escape(self.bind(text))

    def quote(self, text: str) -> str:
        """The regex of one of a notation's `quotes`."""
        return self.literal(text).replace("~", r"\n?")

    def regex(self, pattern: str, exact: bool = False) -> str:
        """The regex of a pattern, in the syntax that Python and llguidance share."""
        pieces = re.split(r"(\$\{\w+\}|[~ \n]+)", self.bind(pattern))
        regex = escape(pieces[0])
        for special, text in zip(pieces[1::2], pieces[2::2], strict=True):
            regex += _VARIABLES.get(special) or (escape(_usual(special)) if exact else SPACE)
            regex += escape(text)
        return regex


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """How one family of models writes a reply. A family's row is completed from the model's template and tokenizer."""

    name: str
    calls: CallSyntax | None  # None where we do not know the model's own way
    sign: str = ""  # a regex that the family's templates match
    thinking: Thinking | None = None
    # Where a reply is a series of messages, the patterns that start one of text. Each ends as a thought does.
    answer: tuple[str, ...] = ()
    markers: Markers = Markers()
    response_template: Mapping[str, Any] | None = None  # transformers' description, where we have none

    @property
    def summary(self) -> str:
        notes = {
            "prompted": "the template has no tools, so the server describes them",
            "unknown": "the template's own calls are passed on as text; only required and named ones are enforced",
            "response_template": "the tokenizer's own; only required and named calls are enforced",
        }
        summary = f"{self.name} ({notes[self.name]})" if self.name in notes else self.name
        return summary + (f", thinking in {self.thinking.open}" if self.thinking else "")

    def open_thought(self, message: Message) -> str | None:
        """The thought in which this message stops, if it does."""
        if self.thinking is None or message.tool_calls:
            return None
        text = message.content.lstrip()
        if text.startswith(self.thinking.open) and self.thinking.close not in text:
            return text.removeprefix(self.thinking.open).lstrip("\n")
        return message.reasoning if message.reasoning and not text else None

    def thought_opener(self, prompt: str) -> str:
        """What must follow a generation prompt for a thought to be open."""
        assert self.thinking
        return "" if prompt.rstrip().endswith(self.thinking.open) else self.thinking.open + self.thinking.lead


def escape(text: str) -> str:
    """The regex that matches this text, in Python and between Lark's slashes."""
    escaped = re.sub(r"[\\.+*?()|\[\]{}^$/]", r"\\\g<0>", text)
    return re.sub(r"[\x00-\x1f\x7f]", lambda found: rf"\x{ord(found[0]):02x}", escaped)


def split_space(pattern: str) -> tuple[str, str]:
    """A pattern, and the whitespace at its end. That goes with what follows, as a stream cannot see its end."""
    text = pattern.rstrip("~ \n")
    return text, pattern[len(text) :]


def _usual(pattern: str) -> str:
    return pattern.replace("~", "")
