"""From tokens to text, one at a time: whole characters only, and cut exactly at a stop string."""

import codecs
from collections.abc import Sequence

from kserve_llm.service.request import Token
from kserve_llm.service.text.vocabulary import Vocabulary
from kserve_llm.types import ScoredToken

_Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Gives each token of one text its characters. Part of a character waits for the rest, or is dropped."""

    def __init__(self, vocabulary: Vocabulary, before: Sequence[int] = (), verbatim: bool = False) -> None:
        self._vocabulary = vocabulary
        self._decoder = _Decoder("replace")
        # SentencePiece writes a space before a text's first word, which is no part of the text.
        self._at_start = vocabulary.adds_space and not verbatim and all(token in vocabulary.special for token in before)
        # A prompt of token ids may end inside a character, which a grammar's text does not go on with.
        for token in () if verbatim else before[-3:]:
            self._decoder.decode(vocabulary.raw(token))

    def token(self, token_id: int, logprob: float | None, top: Sequence[tuple[int, float]] = ()) -> Token:
        vocabulary = self._vocabulary
        raw, special = vocabulary.raw(token_id), token_id in vocabulary.special
        text = raw.decode(errors="replace") if special else self._decoder.decode(raw)
        if self._at_start and text and not special:
            self._at_start, text = False, text.removeprefix(" ")
        return Token(token_id, text, logprob, special, raw, tuple(vocabulary.token(*pair) for pair in top))


def describe(vocabulary: Vocabulary, ids: Sequence[int], scores: Sequence[ScoredToken] | None = None) -> list[Token]:
    """A whole text's tokens. `scores` start at the second, as nothing predicts the first."""
    detokenizer = Detokenizer(vocabulary)
    if scores is None:
        return [detokenizer.token(token, None) for token in ids]
    return [detokenizer.token(ids[0], None), *(detokenizer.token(*score) for score in scores)]


class StopStrings:
    """Finds stop strings in a stream of text, which it holds back while it may be the start of one."""

    def __init__(self, stops: Sequence[str], keep: bool) -> None:
        self._stops, self._keep = stops, keep
        self._initials = frozenset(stop[0] for stop in stops)
        self._held = ""
        self.matched: str | None = None

    def feed(self, text: str, armed: bool, last: bool) -> str:
        """The text that is now safe to send. While not `armed`, a stop string that completes is plain text."""
        if not self._stops:
            return text
        seen, text = len(self._held), self._held + text
        if armed:
            hits = [(text.find(stop, max(0, seen - len(stop) + 1)), len(stop)) for stop in self._stops]
            if ends := [(start + size, start) for start, size in hits if start >= 0]:
                end, start = min(ends)
                self.matched = text[start:end]
                return text[: end if self._keep else start]
        cut = len(text) if last else self._first_doubt(text)
        self._held = text[cut:]
        return text[:cut]

    def _first_doubt(self, text: str) -> int:
        for start, character in enumerate(text):
            if character in self._initials:
                tail = text[start:]
                if any(len(stop) > len(tail) and stop.startswith(tail) for stop in self._stops):
                    return start
        return len(text)
