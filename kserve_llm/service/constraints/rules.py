"""Collects the rules of one grammar, in llguidance's dialect of Lark."""

import json
import re
from typing import Any

from kserve_llm.service.constraints.strings import JSON_OPTIONS, PATTERN_OPTIONS
from kserve_llm.service.text.formats.base import Markers

ANY_TEXT = "(?s:.*)"
STAND_IN = re.compile("([\ud800-\udfff])")


class Rules:
    """Each method returns a piece of Lark that later rules may use. Equal rules are written once.

    llguidance's lexer takes the longest match and never goes back. So text that belongs together must be one terminal.
    """

    def __init__(self, markers: Markers) -> None:
        self.markers = markers
        self._lines = ['%llguidance {"ignore_once": true}']  # as in %json, so that both share their terminals
        self._names: dict[tuple[str, str, str], str] = {}
        self._count = 0

    def source(self, start: str) -> str:
        return "\n".join([*self._lines, f"start: {start}"])

    def reserve(self, prefix: str = "r") -> str:
        """The name of a rule that is defined later, as one that refers to itself must be."""
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, *alternatives: str) -> None:
        self._lines.append(f"{name}: " + " | ".join(one.strip() or '""' for one in alternatives))

    def either(self, *alternatives: str) -> str:
        return self._named("r", "", *alternatives)

    def json(self, schema: dict[str, Any]) -> str:
        escapes: dict[str, Any] = PATTERN_OPTIONS if "pattern" in schema else JSON_OPTIONS
        options = {"x-guidance": {"whitespace_flexible": False} | escapes}
        return self._named("r", "", f"%json {json.dumps(schema | options)}")

    def text(self, regex: str, lazy: bool = False) -> str:
        """A regex that may hold markers. A `lazy` one wins as soon as it matches, over any text that could go on."""
        *pieces, last = STAND_IN.split(regex)
        items = [self._token(piece) if index % 2 else piece and f"/{piece}/" for index, piece in enumerate(pieces)]
        if last:
            items.append(self._named("r", "[lazy]", f"/{last}/") if lazy else f"/{last}/")
        return " ".join(filter(None, items))

    def through(self, regex: str) -> str:
        """Any text, up to and with the first match of this regex."""
        return self.text(ANY_TEXT + regex, lazy=True)

    def between(self, before: str, terminal: str, after: str, limits: str = "") -> str:
        """An expression of terminals, between two regexes that may hold markers. `limits` apply to all their text."""
        left, right = STAND_IN.split(before)[-1], STAND_IN.split(after)[0]
        whole = " ".join([f"/{left}/" * bool(left), f"({terminal})", f"/{right}/" * bool(right)]) + limits
        middle = self._named("T", "", whole)
        return f"{self.text(before.removesuffix(left))} {middle} {self.text(after.removeprefix(right))}"

    def _token(self, stand_in: str) -> str:
        return f"<[{self.markers.token(stand_in)}]>"

    def _named(self, prefix: str, options: str, *alternatives: str) -> str:
        key = (prefix, options, "\n".join(alternatives))
        if key not in self._names:
            self._names[key] = self.reserve(prefix)
            self.define(self._names[key] + options, *alternatives)
        return self._names[key]
