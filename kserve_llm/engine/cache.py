"""The cache as the scheduler sees it: what fits, and what is already there."""

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import chain, takewhile

from kserve_llm.engine.blocks import BlockPool
from kserve_llm.engine.sequence import Sequence
from kserve_llm.engine.states import SequenceStates
from kserve_llm.types import BLOCK_SIZE, CacheGroup, ModelInfo, blocks_for

_QUESTION_BLOCKS = 16  # how far before its end a prompt is marked, in case another question follows the same text
_NEAR_BLOCKS = 2  # a state that would save no more than this is not worth its row


@dataclass(slots=True)
class _Table:
    """A running sequence's blocks in one group. Those before `first` were given back, or never taken."""

    group: CacheGroup
    tag: bytes  # tells the group's blocks from the others' of the same tokens
    first: int
    blocks: "array[int]"


@dataclass(slots=True)
class _Progress:
    """What the manager remembers of a sequence, so that no step goes over its whole context again."""

    hashes: list[bytes] = field(default_factory=list)
    needed: int = 0  # while it waits: the free blocks that it would have taken when it was last refused
    tables: list[_Table] = field(default_factory=list)  # while it runs
    states: SequenceStates | None = None
    marks: set[int] = field(default_factory=set)  # counts of blocks after which another prompt is likely to go on
    settled: int = 0  # tokens that are computed and accepted. Others can find their full blocks
    room: int = 0  # blocks that every table reaches to
    reported: int = 0  # of those, the ones that the runner was told of


class CacheManager:
    """Gives each running sequence a block table in every group of layers, and its rows of recurrent state.

    The groups' blocks are of one size and come from one pool, so what a window gives back serves any layer.
    """

    def __init__(self, info: ModelInfo, on_release: Callable[[int], None]) -> None:
        # Where a group's blocks only count memory, no prefix can be shared and no token taken back.
        self.paged = all(group.paged for group in info.cache_groups)
        self._groups = {bytes([index]): group for index, group in enumerate(info.cache_groups)}
        self._whole = [tag for tag, group in self._groups.items() if group.window is None]
        self._step_tokens = info.max_num_batched_tokens
        self._pool = BlockPool(info.num_blocks)
        self._states = BlockPool(info.state_rows) if info.state_rows else None
        self.blocks = info.num_blocks
        self._on_release = on_release
        self._progress = defaultdict[Sequence, _Progress](_Progress)
        self._running = 0

    @property
    def used_blocks(self) -> int:
        """Or as large a share of them as the states in use are of theirs."""
        pool, states = self._pool, self._states
        return pool.used if states is None else max(pool.used, -(-states.used * pool.size // states.size))

    @property
    def free_blocks(self) -> int:
        return self._pool.free

    def blocks_for(self, tokens: int) -> int:
        """How many a sequence of this length holds."""
        return sum(group.held_blocks(tokens, self._step_tokens) for group in self._groups.values())

    def report_blocks(self, sequence: Sequence) -> tuple[int, "array[int]"]:
        """A running sequence's `old_blocks` and `new_blocks`, for its entry in a batch."""
        progress = self._progress[sequence]
        old, progress.reported, tables = progress.reported, progress.room, progress.tables
        new = zip(*(table.blocks[old : progress.room] for table in tables), strict=True) if old < progress.room else ()
        return old * len(tables), array("i", chain.from_iterable(new))

    def plan_states(
        self, sequence: Sequence, start: int, end: int, drafts: int
    ) -> tuple[list[int], list[tuple[int, int]]]:
        """Its entry's `state_reads` and `state_writes`. Each call is followed by one of `register`, or by `release`."""
        progress = self._progress[sequence]
        if progress.states is None:
            return [], []
        # A prompt's chunk saves its last boundary too, or a preemption would send the prompt back to its start.
        marks = progress.marks | {end // BLOCK_SIZE} if end < len(sequence.tokens) else progress.marks
        return progress.states.plan(start, end, drafts, len(sequence.pending_draft), marks)

    def table(self, sequence: Sequence) -> "array[int]":
        """For a draft model, beside which there is only one group."""
        return self._progress[sequence].tables[0].blocks

    def drafted_blocks(self, sequence: Sequence, known: int) -> int:
        """How many leading blocks the draft model has read, at least `known`. Never that of the last token."""
        blocks = self.table(sequence)[known : (len(sequence.tokens) - 1) // BLOCK_SIZE]
        return known + sum(1 for _ in takewhile(self._pool.drafted.__contains__, blocks))

    def mark_drafted(self, sequence: Sequence, first: int, stop: int) -> None:
        self._pool.drafted.update(self.table(sequence)[first:stop])

    def next_block(self, sequence: Sequence) -> tuple[Sequence, int] | None:
        """What a running sequence will add to the cache next, for `waits_for`."""
        index = self._progress[sequence].settled // BLOCK_SIZE
        return (sequence, index) if self.paged and index < len(sequence.tokens) // BLOCK_SIZE else None

    def waits_for(self, sequence: Sequence, coming: Iterable[tuple[Sequence, int] | None]) -> bool:
        """Whether a neighbour is computing a prefix that a waiting sequence misses. It then marks that prefix's end."""
        most = self._reusable(sequence)
        hashes = self._block_hashes(sequence, most)
        for other, index in filter(None, coming):
            if index < most and hashes[index] == self._block_hashes(other, index + 1)[index]:
                stop = min(most, len(other.tokens) // BLOCK_SIZE)
                common = _common_length(hashes, self._block_hashes(other, stop), stop)
                if self._fall_back(hashes, common) < common:
                    self._progress[other].marks.add(common)
                    return True
        return False

    def admit(self, sequence: Sequence, spare: int) -> int | None:
        """Make room for its tokens, and say how many are cached. None unless each group could gain `spare` blocks.

        A group with a window gets room for the first of them only, and moves on as they are computed.
        """
        progress, pool, most = self._progress[sequence], self._pool, self._reusable(sequence)
        spare *= len(self._groups)
        if progress.needed + spare > pool.free or (self._states is not None and self._states.free < 2):
            return None
        hashes = self._block_hashes(sequence, most)
        branch, hit = self._look_up(hashes, most)
        firsts = {tag: group.first_block(hit) for tag, group in self._groups.items()}
        names = {tag: [digest + tag for digest in hashes[first:hit]] for tag, first in firsts.items()}
        stops = [self._reach(sequence, self._groups[tag], first) for tag, first in firsts.items()]
        progress.needed = sum(stop - hit for stop in stops) + sum(map(pool.is_idle, chain(*names.values())))
        if progress.needed + spare > pool.free:
            return None
        for tag, first in firsts.items():
            blocks = array("i", [*[-1] * first, *map(pool.share, names[tag])])
            progress.tables.append(_Table(self._groups[tag], tag, first, blocks))
        self._extend(progress, stops)
        if self._states is not None:
            progress.states = SequenceStates(self._states, hashes[hit - 1] if hit else None)
        progress.marks, progress.settled = _marks(sequence.prompt_length, branch, hit), hit * BLOCK_SIZE
        self._running += 1
        return progress.settled

    def fit(self, sequence: Sequence, end: int) -> int:
        """How far a chunk of a prompt can go towards `end`, on blocks that the others' next tokens do not need."""
        progress, groups = self._progress[sequence], len(self._groups)
        while progress.room * BLOCK_SIZE < end and self._pool.free >= (1 + self._running) * groups:
            self._extend(progress, [progress.room + 1] * groups)
        return min(end, progress.room * BLOCK_SIZE)

    def is_stuck(self, sequence: Sequence) -> bool:
        """Whether a prompt has no room for its next token, as when others hold the blocks that its window passed."""
        progress = self._progress[sequence]
        waits = progress.room * BLOCK_SIZE == progress.settled < len(sequence.tokens)
        return waits and not self._extend(progress, [progress.room + 1] * len(self._groups))

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Make room for this many tokens of a running sequence, if they fit. Those past its own are a draft."""
        progress, blocks = self._progress[sequence], blocks_for(tokens)
        if blocks > progress.room and not self._extend(progress, [blocks] * len(self._groups)):
            return False
        states = progress.states
        return states is None or states.reserve(tokens - sequence.length - len(sequence.pending_draft))

    def register(self, sequence: Sequence, tokens: int) -> None:
        """A step is done, and its first `tokens` are accepted. Others may now find their full blocks."""
        if not self.paged or (progress := self._progress.get(sequence)) is None or not progress.tables:
            return  # it was preempted while the step ran
        known, full, progress.settled = progress.settled // BLOCK_SIZE, tokens // BLOCK_SIZE, tokens
        hashes = self._block_hashes(sequence, full) if full > known else progress.hashes
        if progress.states is not None:
            progress.states.settle(tokens, hashes, progress.marks)
        if full > known:
            for table in progress.tables:
                for index in range(known, full):
                    self._pool.register(table.blocks[index], hashes[index] + table.tag)
                self._slide(table, full, progress.marks)
            if progress.room * BLOCK_SIZE < len(sequence.tokens) - 1:
                self._extend(progress, [self._reach(sequence, table.group, table.first) for table in progress.tables])

    def release(self, sequence: Sequence) -> None:
        """The sequence ended, running or waiting, or was preempted."""
        progress = self._progress.pop(sequence, None)
        if progress is None or not progress.tables:
            return
        tables = progress.tables
        # A prefix's end is evicted before its start.
        for index in reversed(range(min(table.first for table in tables), max(len(table.blocks) for table in tables))):
            for table in tables:
                if table.first <= index < len(table.blocks):
                    self._pool.release(table.blocks[index])
        if progress.states is not None:
            progress.states.release()
        self._running -= 1
        self._on_release(sequence.job.id)

    def _look_up(self, hashes: list[bytes], most: int) -> tuple[int, int]:
        """In blocks: where a prompt leaves those before it, and the longest prefix that every layer can go on from."""
        branch = most
        for tag in self._whole:
            branch = next((index for index in range(branch) if hashes[index] + tag not in self._pool), branch)
        hit = branch
        while (shorter := self._fall_back(hashes, hit)) < hit:
            hit = shorter
        return branch if self._whole else hit, hit

    def _fall_back(self, hashes: list[bytes], count: int) -> int:
        """`count` if every layer has the end of a prefix of so many blocks, or else the next count to try."""
        if count and self._states is not None and hashes[count - 1] not in self._states:
            return count - 1
        for tag, group in self._groups.items():
            first = max(0, count - 1) if group.window is None else group.first_block(count)
            for index in reversed(range(first, count)):
                if hashes[index] + tag not in self._pool:
                    return index
        return count

    def _reach(self, sequence: Sequence, group: CacheGroup, first: int) -> int:
        """How far a table that starts at `first` should reach, for the tokens that are known."""
        return first + group.held_blocks(len(sequence.tokens) - first * BLOCK_SIZE, self._step_tokens)

    def _extend(self, progress: _Progress, stops: list[int]) -> bool:
        """Lengthen each table to its stop, if there are blocks for all."""
        missing = [max(0, stop - len(table.blocks)) for table, stop in zip(progress.tables, stops, strict=True)]
        if sum(missing) > self._pool.free:
            return False
        for table, count in zip(progress.tables, missing, strict=True):
            table.blocks.extend(self._pool.allocate() for _ in range(count))
        progress.room = min(len(table.blocks) for table in progress.tables)
        return True

    def _slide(self, table: _Table, full: int, marks: set[int]) -> None:
        """Give back what a window has passed. Far from any mark, it must not push other prefixes out of the cache."""
        first, near = table.group.first_block(full), 2 * blocks_for(table.group.window or 0)
        for index in range(table.first, first):
            # Only a group that keeps everything shows where prompts branch, so without one any block may be needed.
            wanted = not self._whole or index >= max(marks) or any(0 < mark - index <= near for mark in marks)
            self._pool.release(table.blocks[index], evict_first=not wanted)
        table.first = first

    def _reusable(self, sequence: Sequence) -> int:
        return sequence.skippable_tokens // BLOCK_SIZE if self.paged else 0

    def _block_hashes(self, sequence: Sequence, count: int) -> list[bytes]:
        """At least `count` blocks' hashes. Each covers all that the block's keys and values depend on."""
        hashes, job = self._progress[sequence].hashes, sequence.job
        if len(hashes) < count:
            root = (job.cache_salt, job.adapter, sequence.long_rope)
            shared = sequence.prompt.hashes.setdefault(root, [])
            hashes += shared[len(hashes) : count]
            for index in range(len(hashes), count):
                parent = hashes[-1] if hashes else sha256(ascii(root).encode()).digest()
                hashes.append(sha256(parent + sequence.block_content(index)).digest())
            shared += hashes[len(shared) : sequence.prompt_length // BLOCK_SIZE]
        return hashes


def _common_length(ours: list[bytes], theirs: list[bytes], stop: int) -> int:
    return bisect_left(range(stop), True, key=lambda index: ours[index] != theirs[index])


def _marks(prompt_length: int, branch: int, hit: int) -> set[int]:
    """Where later prompts are likely to leave this one, in blocks.

    A chat's next turn may write this one's generation prompt in another way, so the last mark is a block's length or
    more before the end.
    """
    last = max(1, prompt_length // BLOCK_SIZE - 1)
    return {last, *(mark for mark in (branch, last - _QUESTION_BLOCKS) if mark > hit + _NEAR_BLOCKS)}
