"""Numbered pieces of the cache's memory: blocks of keys and values, or rows of recurrent state."""

from collections import OrderedDict


class BlockPool:
    """Which blocks are free, which are held by sequences, and which are kept for a prefix to come again."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.drafted: set[int] = set()  # blocks whose tokens are all in the draft model's cache too
        self._untouched = 0  # blocks from here on were never used, and cost no memory on a CPU
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # free but still findable, the next to be evicted first
        self._holders: dict[int, int] = {}
        self._block_of: dict[bytes, int] = {}
        self._name_of: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._holders)

    @property
    def free(self) -> int:
        return self.size - len(self._holders)

    def __contains__(self, name: bytes) -> bool:
        return name in self._block_of

    def is_idle(self, name: bytes) -> bool:
        return self._block_of.get(name) in self._idle

    def share(self, name: bytes) -> int:
        block = self._block_of[name]
        self._idle.pop(block, None)
        self._holders[block] = self._holders.get(block, 0) + 1
        return block

    def allocate(self) -> int:
        if not self._blank and self._untouched < self.size:
            block, self._untouched = self._untouched, self._untouched + 1
        else:
            if not self._blank:
                self.forget(self._name_of[next(iter(self._idle))])
            block = self._blank.pop()
        self._holders[block] = 1
        self.drafted.discard(block)
        return block

    def register(self, block: int, name: bytes) -> None:
        """The block is final, so others may share it. It replaces an idle twin, which is nearer to its eviction."""
        self.forget(name)
        if name not in self._block_of:
            self._block_of[name], self._name_of[block] = block, name

    def forget(self, name: bytes) -> None:
        """Evict the block of this name, if it is idle."""
        if self.is_idle(name):
            block = self._block_of.pop(name)
            del self._idle[block], self._name_of[block]
            self._blank.append(block)

    def release(self, block: int, evict_first: bool = False) -> None:
        self._holders[block] -= 1
        if self._holders[block]:
            return
        del self._holders[block]
        if block in self._name_of:
            self._idle[block] = None
            self._idle.move_to_end(block, last=not evict_first)
        else:
            self._blank.append(block)
