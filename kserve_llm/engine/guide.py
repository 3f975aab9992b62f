"""A constrained sequence's masks. They are computed beside the steps, and no step waits long for one."""

from collections.abc import Collection
from concurrent import futures
from concurrent.futures import Future
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kserve_llm.sampling.grammar import GrammarMatcher
from kserve_llm.sampling.lanes import Workers, when_done

Masks = NDArray[np.int32]
_WARY_TOKENS = 32  # after a mask came too late, so many are not counted on


class Guide:
    """Follows one sequence through its grammar. Only its lane's thread touches the matcher."""

    def __init__(self, compiled: Future[GrammarMatcher], workers: Workers) -> None:
        self._compiled, self._workers = compiled, workers
        self.mask: Masks | None = None  # for the next token, once the engine has taken it
        self.coming: Future[tuple[Masks, list[int]]] = Future()  # that mask, and the tokens that are forced
        self.is_awaited = False  # whether a step should still wait a moment for `coming`
        self._drafted: Future[Masks] | None = None
        self._wary = 0
        when_done(compiled, self._begin)

    @property
    def is_quick(self) -> bool:
        """Whether its next masks can be counted on, for a draft or for running ahead."""
        return not self._wary and not self._compiled.result().lane.is_slow

    def advance(self, tokens: list[int], with_forced: bool) -> None:
        """Take sampled tokens, and start on the mask after them."""
        self.mask, self.coming, self._wary = None, Future(), max(0, self._wary - 1)
        self.is_awaited = not self._compiled.result().lane.is_slow
        self._start(tokens, with_forced and self.is_awaited)

    def take(self) -> list[int]:
        """Once `coming` is done. Returns the forced tokens, or raises if the grammar failed."""
        self.mask, forced = self.coming.result()
        return forced

    def missed(self) -> None:
        self._wary = _WARY_TOKENS

    def start_draft(self, draft: list[int]) -> Future[Masks]:
        matcher, self._drafted = self._compiled.result(), Future()
        matcher.lane.submit(self._workers, lambda: matcher.masks(draft), self._drafted)
        return self._drafted

    def masks(self) -> Masks | None:
        """A step's, without those of a draft that are late. None if even the first is late."""
        drafted, self._drafted = self._drafted, None
        if drafted is None or drafted.cancel() or not drafted.done() or self.mask is None:
            return self.mask
        return drafted.result()

    def close(self) -> None:
        self.coming.cancel()

    def _begin(self, compiled: Future[GrammarMatcher]) -> None:
        if (error := compiled.exception()) is None:
            self._start([], with_forced=False)
        elif self.coming.set_running_or_notify_cancel():
            self.coming.set_exception(error)

    def _start(self, tokens: list[int], with_forced: bool) -> None:
        matcher = self._compiled.result()

        def work() -> tuple[Masks, list[int]]:
            for token in tokens:
                matcher.accept(token)
            return matcher.masks([]), matcher.forced() if with_forced else []

        matcher.lane.submit(self._workers, work, self.coming)


def await_masks(guides: Collection[Guide], drafts: Collection[Future[Masks]], patience: float) -> None:
    """Wait for the masks that should be quick, once each. Every 40 of them add as much `patience` again."""
    awaited = [guide for guide in guides if guide.is_awaited]
    for guide in awaited:
        guide.is_awaited = False
    coming: list[Future[Any]] = [*(guide.coming for guide in awaited), *drafts]
    if coming:
        futures.wait(coming, patience * (1 + len(coming) / 40))
