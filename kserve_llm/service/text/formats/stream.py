"""Text that arrives in pieces, for parsers that are written as generators: they yield when they need more."""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar, cast

import regex

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], object]
Match = re.Match[str]  # in all that is used here, the same as that of `regex`
_compiled = functools.lru_cache(maxsize=1024)(regex.compile)  # the patterns are those of formats, never of requests


class Stream:
    """Holds back only text that may yet become what is looked for, so reading takes linear time.

    The result does not depend on how the text is split, provided that no pattern's match can grow with more text.
    """

    def __init__(self) -> None:
        self._text, self._at = "", 0
        self.ended = False
        self.record: list[str] | None = None  # where set, it gets all that is taken

    def feed(self, text: str, last: bool) -> None:
        self._text, self._at, self.ended = self._text[self._at :] + text, 0, last

    def peek(self, pattern: str) -> Reading[Match | None]:
        """Wait until it is sure whether the pattern comes next."""
        compiled = _compiled(pattern)
        while (found := compiled.match(self._text, self._at, partial=not self.ended)) and found.partial:
            yield
        return cast("Match | None", found)

    def take(self, pattern: str) -> Reading[Match | None]:
        """Take the pattern, if it comes next."""
        if found := (yield from self.peek(pattern)):
            self._advance(found.end())
        return found

    def until(self, pattern: str, emit: Emit) -> Reading[Match | None]:
        """Emit the text before the pattern, and take the pattern. None if the text ends first."""
        compiled = _compiled(pattern)
        while True:
            found = compiled.search(self._text, self._at, partial=not self.ended)
            emit(self._advance(found.start() if found else len(self._text)))
            if found and not found.partial:
                self._advance(found.end())
                return cast(Match, found)
            if self.ended:
                return None
            yield

    def rest(self, emit: Emit) -> Reading[None]:
        while True:
            emit(self._advance(len(self._text)))
            if self.ended:
                return
            yield

    def skip_space(self) -> Reading[None]:
        while (yield from self.take(r"[ \t\r\n]")):
            pass

    def _advance(self, to: int) -> str:
        taken, self._at = self._text[self._at : to], to
        if self.record is not None:
            self.record.append(taken)
        return taken
