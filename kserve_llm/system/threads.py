"""The one way to keep blocking work off the event loop."""

import asyncio
import copy
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar, TypeVarTuple

from kserve_llm.errors import Overloaded, RequestError

T = TypeVar("T")
Args = TypeVarTuple("Args")


class Pool:
    """Threads for one kind of work, so that a flood of it holds up no other kind.

    Work up to the size `inline` is cheaper to do on the spot. Work above the size `huge` has one thread of its own, so
    it never waits in front of ordinary work, and does not multiply in memory.
    """

    def __init__(self, name: str, threads: int | None = 1, *, inline: int = -1, huge: float = math.inf) -> None:
        self._inline, self._huge = inline, huge
        self._executors = ThreadPoolExecutor(threads, name) if threads else None, ThreadPoolExecutor(1, f"{name}-huge")

    async def run(self, work: Callable[[*Args], T], *args: *Args, size: int = 0) -> T:
        if size <= self._inline:
            return work(*args)
        return await asyncio.get_running_loop().run_in_executor(self._executors[size > self._huge], work, *args)


SHARED = Pool("shared", None)  # the loop's own threads (--max_asyncio_workers), for files and other short work


class SingleFlight(Generic[T]):
    """Does slow work once for all who ask for it at the same time. The work goes on if they leave."""

    def __init__(self, limit: float = math.inf, when_full: str = "") -> None:
        self.limit, self._when_full = limit, when_full
        self.tasks: dict[Hashable, asyncio.Future[T]] = {}
        self.waiters = Counter[Hashable]()

    async def run(self, key: Hashable, work: Callable[[], Awaitable[T]]) -> T:
        if key not in self.tasks:
            if len(self.tasks) >= self.limit:
                raise Overloaded(f"at most {self.limit} {self._when_full}; try again")
            self.tasks[key] = asyncio.ensure_future(self._do(key, work))
            # asyncio logs an error that nobody has looked at.
            self.tasks[key].add_done_callback(lambda task: task.cancelled() or task.exception())
        self.waiters[key] += 1
        try:
            return await asyncio.shield(self.tasks[key])
        except RequestError as error:
            raise copy.copy(error) from None  # each request may respell the field in its own copy
        finally:
            self.waiters -= Counter([key])

    async def _do(self, key: Hashable, work: Callable[[], Awaitable[T]]) -> T:
        try:
            return await work()
        finally:
            del self.tasks[key]  # a callback would run later, and leave time to join work that has ended
