"""The KV cache as the scheduler sees it: what fits, and what is already there."""

from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import takewhile

from kserve_llm.engine.sequence import Sequence
from kserve_llm.types import BLOCK_SIZE, ModelInfo


class BlockPool:
    """One group's blocks: which are free, which a sequence holds, and which are kept for a prefix to come again."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.tables: dict[Sequence, array[int]] = {}
        self.drafted: set[int] = set()  # blocks whose tokens are all in the draft model's cache too
        self._untouched = 0  # blocks from here on were never used, and cost no memory on a CPU
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # free but still findable, oldest first
        self._holders: dict[int, int] = {}
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.size - len(self._holders)

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._block_of

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest prefix that is cached."""
        return [self._block_of[digest] for digest in takewhile(self._block_of.__contains__, hashes)]

    def idle_among(self, blocks: list[int]) -> int:
        return sum(block in self._idle for block in blocks)

    def share(self, sequence: Sequence, blocks: list[int]) -> None:
        self.tables[sequence] = array("i", blocks)
        for block in blocks:
            self._idle.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1

    def allocate(self, sequence: Sequence) -> None:
        if self._blank:
            block = self._blank.pop()
        elif self._untouched < self.size:
            block, self._untouched = self._untouched, self._untouched + 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._block_of[self._hash_of.pop(block)]
        self._holders[block] = 1
        self.drafted.discard(block)
        self.tables[sequence].append(block)

    def register(self, block: int, digest: bytes) -> None:
        """The block is full and final, so others may share it."""
        if digest not in self._block_of:
            self._block_of[digest], self._hash_of[block] = block, digest

    def release(self, sequence: Sequence) -> None:
        for block in reversed(self.tables.pop(sequence)):  # a prefix's end is evicted before its start
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._hash_of:
                    self._idle[block] = None
                else:
                    self._blank.append(block)


@dataclass(slots=True)
class _Progress:
    """What the manager remembers of a sequence, so that no step goes over its whole context again."""

    hashes: list[bytes] = field(default_factory=list)
    known: int = 0  # leading blocks that others can find; while it waits, that it found when it last looked
    reported: int = 0  # blocks that the runner was told of
    needed: int = 0  # while it waits: the free blocks that it would have taken when it was last refused


class CacheManager:
    """Gives each group of layers a pool of blocks, and each running sequence a block table in every group."""

    def __init__(self, info: ModelInfo, on_release: Callable[[int], None]) -> None:
        # Where a group's blocks only count memory, no prefix can be shared and no token taken back.
        self.paged = all(group.paged for group in info.cache_groups)
        self._pools = [BlockPool(info.num_blocks) for _ in info.cache_groups]
        self._tables = self._pools[0].tables  # every group's are as long, and today's networks have one group
        self._on_release = on_release
        self._progress = defaultdict[Sequence, _Progress](_Progress)

    @property
    def used_blocks(self) -> int:
        return max(pool.size - pool.free for pool in self._pools)

    def report_blocks(self, sequence: Sequence) -> tuple[int, "array[int]"]:
        """How many of a running sequence's blocks were reported before, and the others."""
        progress, table = self._progress[sequence], self._tables[sequence]
        old, progress.reported = progress.reported, len(table)
        return old, table[old:]

    def table(self, sequence: Sequence) -> "array[int]":
        return self._tables[sequence]

    def drafted_blocks(self, sequence: Sequence, known: int) -> int:
        """How many leading blocks the draft model has read, at least `known`. Never that of the last token."""
        blocks = self._tables[sequence][known : (len(sequence.tokens) - 1) // BLOCK_SIZE]
        return known + sum(1 for _ in takewhile(self._pools[0].drafted.__contains__, blocks))

    def mark_drafted(self, sequence: Sequence, first: int, stop: int) -> None:
        self._pools[0].drafted.update(self._tables[sequence][first:stop])

    def next_block(self, sequence: Sequence) -> bytes | None:
        """What a running sequence will add to the cache next, as a name that `waits_for` knows."""
        index = self._progress[sequence].known
        full = self.paged and index < len(sequence.tokens) // BLOCK_SIZE
        return self._block_hashes(sequence, index + 1)[index] if full else None

    def waits_for(self, sequence: Sequence, coming: set[bytes | None]) -> bool:
        """Whether the first block that a waiting sequence misses is among those that others are computing."""
        progress, most = self._progress[sequence], self._reusable(sequence)
        hashes = self._block_hashes(sequence, most)
        while progress.known < most and all(hashes[progress.known] in pool for pool in self._pools):
            progress.known += 1
        return progress.known < most and hashes[progress.known] in coming

    def admit(self, sequence: Sequence, spare: int) -> int | None:
        """Make room for all its tokens, and say how many are cached. None unless `spare` blocks would be left."""
        progress, most = self._progress[sequence], self._reusable(sequence)
        free = min(pool.free for pool in self._pools)
        if progress.needed + spare > free:
            return None
        hits = {pool: pool.find(self._block_hashes(sequence, most)[:most]) for pool in self._pools}
        progress.known = count = min(map(len, hits.values()))
        idle = max(pool.idle_among(hit[:count]) for pool, hit in hits.items())
        progress.needed = _blocks_for(sequence.length) - count + idle
        if progress.needed + spare > free:
            return None
        for pool, hit in hits.items():
            pool.share(sequence, hit[:count])
        self.grow(sequence, sequence.length)
        return count * BLOCK_SIZE

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Make room for this many tokens of a running sequence, if they fit."""
        missing = _blocks_for(tokens) - len(self._tables[sequence])
        if missing <= 0:
            return True
        if any(missing > pool.free for pool in self._pools):
            return False
        for pool in self._pools:
            for _ in range(missing):
                pool.allocate(sequence)
        return True

    def register(self, sequence: Sequence, tokens: int) -> None:
        """Let others find the full blocks among its first `tokens`, which are computed and accepted."""
        progress, full = self._progress[sequence], min(tokens, sequence.computed) // BLOCK_SIZE
        if full > progress.known and self.paged:
            hashes = self._block_hashes(sequence, full)
            for pool in self._pools:
                for index in range(progress.known, full):
                    pool.register(pool.tables[sequence][index], hashes[index])
            progress.known = full

    def release(self, sequence: Sequence) -> None:
        """The sequence ended, running or waiting, or was preempted."""
        self._progress.pop(sequence, None)
        if sequence in self._tables:
            for pool in self._pools:
                pool.release(sequence)
            self._on_release(sequence.job.id)

    def _reusable(self, sequence: Sequence) -> int:
        return sequence.skippable_tokens // BLOCK_SIZE if self.paged else 0

    def _block_hashes(self, sequence: Sequence, count: int) -> list[bytes]:
        """At least `count` blocks' hashes. Each covers all that the block's keys and values depend on."""
        hashes, job = self._progress[sequence].hashes, sequence.job
        for index in range(len(hashes), count):
            root = (job.cache_salt, job.adapter, sequence.long_rope)
            parent = hashes[-1] if hashes else sha256(ascii(root).encode()).digest()
            hashes.append(sha256(parent + sequence.block_content(index)).digest())
        return hashes


def _blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)
