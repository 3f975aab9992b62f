"""Stored responses: in this process's memory, bounded in bytes and in age, and private to whoever wrote them."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakValueDictionary

import orjson
from cachetools import TTLCache

from kserve_llm.config import Config

logger = logging.getLogger(__name__)
_ITEM_OVERHEAD = 600  # bytes of Python objects around an item or a response
_SWEEP_SECONDS = 60.0


def stored_json(value: object) -> bytes:
    """A copy, since orjson's own result keeps its whole buffer: at least 4 KiB, and often ten times its length."""
    return bytes(memoryview(orjson.dumps(value)))


@dataclass(frozen=True)
class StoredItem:
    """An item of a conversation, as JSON."""

    id: str
    data: bytes
    findable: bool  # by its id alone. Never where a client chose the id, as another could guess it


class StoredResponse(NamedTuple):
    """A response with its whole conversation, so that it outlives the responses before it."""

    body: bytes
    input: Sequence[StoredItem]
    output: Sequence[StoredItem]

    def size(self) -> int:
        """Items that several responses share count for each, so the store never takes more than its limit."""
        items = (*self.input, *self.output)
        return len(self.body) + sum(len(item.data) for item in items) + _ITEM_OVERHEAD * (1 + len(items))


class ResponseStore:
    """Responses and their items, by owner and id. Only the event loop's thread may use it."""

    def __init__(self, config: Config) -> None:
        self._size, self._ttl = config.response_store_size, config.response_store_ttl
        self._responses: dict[bytes, TTLCache[str, StoredResponse]] = {}
        # An item stays for as long as any stored response has it.
        self._items = WeakValueDictionary[tuple[bytes, str], StoredItem]()
        self._sweep: asyncio.TimerHandle | None = None

    def put(self, owner: bytes, response_id: str, response: StoredResponse) -> None:
        if (size := response.size()) > self._size:
            logger.warning("A response of %d bytes is larger than --response_store_size, and was not stored", size)
            return
        if owner not in self._responses:
            self._responses[owner] = TTLCache(self._size, self._ttl, getsizeof=StoredResponse.size)
        # Whoever holds the most makes room, so a busy owner pushes out its own responses.
        while sum(each.currsize for each in self._responses.values()) + size > self._size:
            with contextlib.suppress(KeyError):  # they have just expired
                max(self._responses.values(), key=lambda each: each.currsize).popitem()
        self._responses[owner][response_id] = response
        self._items.update({(owner, item.id): item for item in (*response.input, *response.output) if item.findable})
        if self._sweep is None:
            self._expire()

    def get(self, owner: bytes, response_id: str) -> StoredResponse | None:
        return self._responses[owner].get(response_id) if owner in self._responses else None

    def item(self, owner: bytes, item_id: str) -> StoredItem | None:
        if owner in self._responses:
            self._responses[owner].expire()
        return self._items.get((owner, item_id))

    def delete(self, owner: bytes, response_id: str) -> None:
        if owner in self._responses:
            self._responses[owner].pop(response_id, None)

    def _expire(self) -> None:
        """The cache drops old entries only when it is written to, but an idle server must forget too."""
        for responses in self._responses.values():
            responses.expire()
        self._responses = {owner: responses for owner, responses in self._responses.items() if responses}
        self._sweep = asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._expire) if self._responses else None
