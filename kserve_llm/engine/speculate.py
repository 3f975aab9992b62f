"""Drafts: guesses at a sequence's next tokens, from its own earlier text and from its grammar.

A draft never changes a reply. Each position is drawn as usual, and a step goes on while the draws match the draft.
"""

from array import array
from collections.abc import Sequence
from itertools import count, takewhile
from operator import eq

_MATCH_LENGTHS = (8, 3, 2)
_SEARCH_WINDOW = 16384  # tokens; the index starts again when it holds twice as many
_INDEXED_A_ROW = 128  # tokens that a step may index for each row it has, so that a long prompt stalls no one
_WORTH_A_ROW = 0.25  # the least chance of being accepted that pays for one more row
_SURE = 0.8  # the hit rate from which a draft model would do no better


class Drafter:
    """One sequence's guesses. It judges them even if they were not run, so it backs off and comes back at no cost."""

    def __init__(self) -> None:
        self._hit_rate = 0.3
        self._guess: list[int] = []
        self._forced: list[int] = []
        self._after: dict[int, int] = {}  # for the hash of a few tokens, the position after their latest occurrence
        self._indexed = 0  # the last position that is among its values

    @property
    def is_sure(self) -> bool:
        return bool(self._forced or (self._guess and self._hit_rate >= _SURE))

    def observe(self, token: int) -> None:
        if self._forced:
            self._forced = self._forced[1:] if token == self._forced[0] else []
        elif self._guess:
            hit = token == self._guess[0]
            self._hit_rate += (hit - self._hit_rate) * 0.15
            self._guess = self._guess[1:] if hit else []

    def look_ahead(self, tokens: "array[int]", forced: list[int], most: int) -> None:
        """Guess far enough for a draft of `most` tokens, behind a step in flight that has one too."""
        self._forced = forced
        self._guess = [] if forced or most < 1 else self._continuation(tokens, most)

    def draft(self, most: int, in_flight: Sequence[int] | None) -> list[int]:
        """`in_flight` is the draft of a step whose tokens are unknown yet, if there is such a step.

        If the guess is right, that step accepts as much of its draft as agrees with the guess, and one token more.
        """
        worthwhile = sum(self._hit_rate**length >= _WORTH_A_ROW for length in range(1, len(self._guess) + 1))
        guess = self._forced or self._guess[:worthwhile]
        taken = 0 if in_flight is None else 1 + sum(takewhile(bool, map(eq, guess, in_flight)))
        return guess[taken : taken + max(0, most)]

    def _continuation(self, tokens: "array[int]", most: int) -> list[int]:
        """What followed the latest earlier occurrence of the last few tokens."""
        self._index(tokens, _INDEXED_A_ROW * (most + 1))
        reach = 2 * most + 1
        for length in _MATCH_LENGTHS:
            if (found := self._after.get(hash(tuple(tokens[-length:])))) is not None:
                return (tokens[found : found + reach].tolist() * reach)[:reach]  # a match near the end is a loop
        return []

    def _index(self, tokens: "array[int]", most: int) -> None:
        if len(self._after) > 2 * _SEARCH_WINDOW * len(_MATCH_LENGTHS):
            self._after, self._indexed = {}, 0
        done = max(self._indexed, len(tokens) - _SEARCH_WINDOW)
        self._indexed = min(done + most, len(tokens) - 1)
        for length in _MATCH_LENGTHS:
            first = max(done + 1, length)
            text = tokens[first - length : self._indexed]
            runs = zip(*(text[shift:] for shift in range(length)), strict=False)
            self._after.update(zip(map(hash, runs), count(first)))
