"""The one way to keep blocking work off the event loop."""

import asyncio
import contextlib
import copy
import math
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar, TypeVarTuple
from weakref import WeakValueDictionary

from kserve_llm.errors import Overloaded, RequestError
from kserve_llm.tenant import CALLER

T = TypeVar("T")
Args = TypeVarTuple("Args")
_SHARED_WIDTH = 32  # the most threads that a loop has by default


class Turns:
    """A semaphore at which tenants take turns: each has at most `width` in the line, however many it sends."""

    def __init__(self, width: int) -> None:
        self._width, self._all = width, asyncio.Semaphore(width)
        self._own = WeakValueDictionary[str, asyncio.Semaphore]()

    def in_line(self) -> asyncio.Semaphore:
        """For work that has a line of its own, as an executor's."""
        return self._own.setdefault(CALLER.get().name, asyncio.Semaphore(self._width))

    @contextlib.asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        async with self.in_line(), self._all:
            yield


class Pool:
    """Threads for one kind of work, so that a flood of it holds up no other kind.

    Work up to the size `inline` is cheaper to do on the spot. Work above the size `huge` has one thread of its own, so
    it never waits in front of ordinary work, and does not multiply in memory. Tenants take turns.
    """

    def __init__(self, name: str, threads: int | None = 1, *, inline: int = -1, huge: float = math.inf) -> None:
        self._inline, self._huge = inline, huge
        self._executors = ThreadPoolExecutor(threads, name) if threads else None, ThreadPoolExecutor(1, f"{name}-huge")
        self._turns = Turns(threads or _SHARED_WIDTH), Turns(1)

    async def run(self, work: Callable[[*Args], T], *args: *Args, size: int = 0) -> T:
        if size <= self._inline:
            return work(*args)
        huge = size > self._huge
        async with self._turns[huge].in_line():
            return await asyncio.get_running_loop().run_in_executor(self._executors[huge], work, *args)


SHARED = Pool("shared", None)  # the loop's own threads (--max_asyncio_workers), for files and other short work


class SingleFlight(Generic[T]):
    """Does slow work once for all who ask for it at the same time. The work goes on if they leave.

    Each tenant may have started `limit` pieces of work.
    """

    def __init__(self, limit: float = math.inf, when_full: str = "") -> None:
        self.limit, self._when_full = limit, when_full
        self.tasks: dict[Hashable, asyncio.Future[T]] = {}
        self.waiters, self._started = Counter[Hashable](), Counter[str]()

    async def run(self, key: Hashable, work: Callable[[], Awaitable[T]]) -> T:
        if key not in self.tasks:
            if self._started[CALLER.get().name] >= self.limit:
                raise Overloaded(f"at most {self.limit} {self._when_full}; try again")
            self._started[CALLER.get().name] += 1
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
            self._started[CALLER.get().name] -= 1
            del self.tasks[key]  # a callback would run later, and leave time to join work that has ended
