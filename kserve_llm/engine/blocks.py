"""Which pages of the KV cache are free, held, or kept for a prefix that may come again."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._untouched = 0  # blocks from here on were never used, and cost no memory on a CPU
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # free but still findable, oldest first
        self._holders: dict[int, int] = {}
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.size - len(self._holders)

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest prefix that is cached."""
        found = []
        for digest in hashes:
            if (block := self._block_of.get(digest)) is None:
                break
            found.append(block)
        return found

    def idle_among(self, blocks: Iterable[int]) -> int:
        return sum(block in self._idle for block in blocks)

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1

    def allocate(self) -> int:
        if self._blank:
            block = self._blank.pop()
        elif self._untouched < self.size:
            block, self._untouched = self._untouched, self._untouched + 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._block_of[self._hash_of.pop(block)]
        self._holders[block] = 1
        return block

    def publish(self, block: int, digest: bytes) -> None:
        """The block is full and final, so others may share it."""
        if digest not in self._block_of:
            self._block_of[digest], self._hash_of[block] = block, digest

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # a prefix's end is evicted before its start, without which it is useless
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._hash_of:
                    self._idle[block] = None
                else:
                    self._blank.append(block)
