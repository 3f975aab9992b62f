"""Which rows of the recurrent layers' states each step reads and writes.

A state cannot be rewound, so a step stores one wherever the sequence may go on from: after its last token, after each
token of its draft, and at block boundaries, where it is saved under the prefix's hash. Nothing is ever copied.
"""

from collections import deque
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from kserve_llm.engine.blocks import BlockPool
from kserve_llm.types import BLOCK_SIZE


@dataclass(slots=True)
class _Step:
    """A step in flight. Behind a pending draft, its positions are as if no token of that draft was accepted."""

    start: int
    rows: dict[int, int] = field(default_factory=dict)  # by how many tokens the state has seen


class SequenceStates:
    """A running sequence's rows. It always has one that it may write, so it can always take a step."""

    def __init__(self, pool: BlockPool, hit: bytes | None) -> None:
        """It takes up to two free rows: the saved state that it starts from, and one of its own."""
        self._pool = pool
        self._borrowed = None if hit is None else pool.share(hit)  # a saved row, held until a step has read it
        self._latest = -1 if self._borrowed is None else self._borrowed  # after the last step that was settled
        self._writable = [pool.allocate()]
        self._steps = deque[_Step]()
        self._passing: bytes | None = None  # the name of a state that is saved only until the next boundary

    def reserve(self, drafts: int) -> bool:
        """Take rows for a step with so many draft tokens, if they are free."""
        missing = 1 + drafts - len(self._writable) - sum(len(step.rows) for step in self._steps)
        if missing > self._pool.free:
            return False
        self._writable += [self._pool.allocate() for _ in range(missing)]
        return True

    def plan(
        self, start: int, end: int, drafts: int, pending_drafts: int, marks: Iterable[int]
    ) -> tuple[list[int], list[tuple[int, int]]]:
        """A step's `state_reads` and `state_writes`. `marks` are counts of blocks after which a state is wanted."""
        pool, writable = self._pool, self._writable
        before = self._steps[-1].rows if self._steps else {}
        reads = [before[start + accepted] for accepted in range(1 + pending_drafts)] if before else [self._latest]
        # The step in flight's rows are written again, but for those on a boundary, which may yet be saved.
        writable += [before.pop(position) for position in list(before) if position % BLOCK_SIZE]
        while len(writable) <= drafts:
            writable.append(pool.allocate() if pool.free else before.popitem()[1])
        step = _Step(start, {end + ahead: writable.pop() for ahead in range(1 + drafts)})
        for mark in marks:
            if start < mark * BLOCK_SIZE < end and pool.free:
                step.rows[mark * BLOCK_SIZE] = pool.allocate()
        self._steps.append(step)
        return reads, [(position - start - 1, row) for position, row in step.rows.items()]

    def settle(self, tokens: int, hashes: list[bytes], marks: Container[int]) -> None:
        """The oldest step in flight is done, and the first `tokens` are accepted."""
        pool, rows, unused = self._pool, self._steps.popleft().rows, self._writable
        if self._borrowed is not None:
            pool.release(self._borrowed)
        self._borrowed, self._writable = None, []
        latest = None if self._steps else rows.pop(tokens)
        for position, row in sorted(rows.items()):
            if position <= tokens and position % BLOCK_SIZE == 0:
                self._save(row, position // BLOCK_SIZE, hashes, marks)
            pool.release(row)
        for row in unused:
            pool.release(row)
        if latest is None:
            step = self._steps[0]
            step.rows = {position + tokens - step.start: row for position, row in step.rows.items()}
            step.start = tokens
        elif tokens % BLOCK_SIZE == 0 and pool.free:
            self._save(latest, tokens // BLOCK_SIZE, hashes, marks)
            self._latest, self._borrowed, self._writable = latest, latest, [pool.allocate()]
        else:
            self._latest, self._writable = latest, [latest]

    def release(self) -> None:
        borrowed = [] if self._borrowed is None else [self._borrowed]
        for row in (*borrowed, *self._writable, *(row for step in self._steps for row in step.rows.values())):
            self._pool.release(row)

    def _save(self, row: int, blocks: int, hashes: list[bytes], marks: Container[int]) -> None:
        """Of the states that were not asked for, only the last stays: for a next turn, or after a preemption."""
        name = hashes[blocks - 1]
        if blocks not in marks and name not in self._pool:
            if self._passing is not None:
                self._pool.forget(self._passing)
            self._passing = name
        self._pool.register(row, name)
