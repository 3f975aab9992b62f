"""Drafts: guesses at a sequence's next tokens, from its own earlier text and from its grammar.

A draft never changes a reply. Each position is drawn as usual, and a step goes on while the draws match the draft.
"""

from array import array

_MATCH_LENGTHS = (8, 3, 2)
_SEARCH_WINDOW = 16384  # tokens
_WORTH_A_ROW = 0.25  # the least chance of being accepted that pays for one more row


class Drafter:
    """One sequence's guesses. It judges them even if they were not run, so it backs off and comes back at no cost."""

    def __init__(self) -> None:
        self._hit_rate = 0.3
        self._guess: list[int] = []
        self._forced: list[int] = []

    def observe(self, token: int) -> None:
        if self._forced:
            self._forced = self._forced[1:] if token == self._forced[0] else []
        elif self._guess:
            hit = token == self._guess[0]
            self._hit_rate += (hit - self._hit_rate) * 0.15
            self._guess = self._guess[1:] if hit else []

    def look_ahead(self, tokens: "array[int]", forced: list[int], most: int) -> None:
        self._forced = forced[:most]
        self._guess = [] if forced or most < 1 else _continuation(tokens[-_SEARCH_WINDOW:], most)

    def draft(self, most: int) -> list[int]:
        worthwhile = sum(self._hit_rate**length >= _WORTH_A_ROW for length in range(1, len(self._guess) + 1))
        return (self._forced or self._guess[:worthwhile])[:most]


def _continuation(tokens: "array[int]", most: int) -> list[int]:
    """What followed the latest earlier occurrence of the last few tokens."""
    text, width = tokens.tobytes(), tokens.itemsize
    for length in _MATCH_LENGTHS:
        ending = text[-length * width :]
        found = text.rfind(ending, 0, len(text) - width)
        if found >= 0 and found % width == 0:
            following = tokens[found // width + length :][:most].tolist()
            return (following * most)[:most]  # a match near the end is a loop
    return []
