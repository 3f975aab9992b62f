"""The one way to keep blocking work off the event loop."""

import asyncio
import copy
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar, TypeVarTuple
from weakref import WeakValueDictionary

from kserve_llm.errors import Overloaded, RequestError
from kserve_llm.tenant import CALLER

T = TypeVar("T")
Args = TypeVarTuple("Args")
_SHARED_WIDTH = 32  # the most threads that a loop has by default


class Pool:
    """Threads for one kind of work, so that a flood of it holds up no other kind.

    Work up to the size `inline` is cheaper to do on the spot. Work above the size `huge` has one thread of its own, so
    it never waits in front of ordinary work, and does not multiply in memory. A tenant has at most one piece of
    work for each thread in the line, so tenants take turns.
    """

    def __init__(self, name: str, threads: int | None = 1, *, inline: int = -1, huge: float = math.inf) -> None:
        self._inline, self._huge = inline, huge
        self._executors = ThreadPoolExecutor(threads, name) if threads else None, ThreadPoolExecutor(1, f"{name}-huge")
        self._widths = threads or _SHARED_WIDTH, 1
        self._turns = WeakValueDictionary[tuple[str, bool], asyncio.Semaphore]()

    async def run(self, work: Callable[[*Args], T], *args: *Args, size: int = 0) -> T:
        if size <= self._inline:
            return work(*args)
        huge = size > self._huge
        async with self._turns.setdefault((CALLER.get().name, huge), asyncio.Semaphore(self._widths[huge])):
            return await asyncio.get_running_loop().run_in_executor(self._executors[huge], work, *args)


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
