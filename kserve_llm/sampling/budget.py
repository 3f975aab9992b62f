"""Ends a thought that has used up its tokens, by allowing nothing but the marker that closes it."""

from collections.abc import Callable, Sequence

from kserve_llm.types import ThinkingBudget

_MAX_PADDING = 2  # newlines before the marker that opens a thought


class ThoughtCounter:
    """Follows one sequence's tokens, and counts those of its thoughts. `decode` gives the bytes of tokens."""

    def __init__(self, budget: ThinkingBudget, decode: Callable[[list[int]], bytes]) -> None:
        self._budget, self._decode = budget, decode
        self._opener, self._closer = decode(list(budget.opener)), decode(list(budget.closer))
        self._left = budget.tokens
        self._thinking = budget.open
        self._may_open = not budget.open or budget.repeats
        self._text = b""  # the latest, since the last marker
        self._latest: list[int] = []

    def accept(self, token: int) -> None:
        if not (self._thinking or self._may_open):
            return
        text = self._text + self._decode([token])
        self._latest = [*self._latest[-len(self._budget.closer) :], token]
        if self._thinking:
            self._left -= 1
        if (self._closer if self._thinking else self._opener) in text:
            self._thinking, self._may_open, text = not self._thinking, self._budget.repeats, b""
        elif not self._thinking and not self._budget.repeats:  # a thought comes first or not at all
            self._may_open = self._opener.startswith(text.replace(b"\n", b"", _MAX_PADDING))
        self._text = text[-len(self._opener + self._closer) - _MAX_PADDING :]

    def allowed_draft(self, draft: list[int]) -> list[int]:
        """The part of a draft after which the budget cannot have run out."""
        if self._thinking:
            return draft[: max(self._left - 1, 0)]
        return draft[: max(self._left, 0)] if self._may_open else draft

    def due(self) -> Sequence[int]:
        """The rest of the closing marker, once the budget is spent."""
        if not self._thinking or self._left > 0:
            return ()
        closer = list(self._budget.closer)
        begun = max(count for count in range(len(closer)) if not count or self._latest[-count:] == closer[:count])
        return closer[begun:]
