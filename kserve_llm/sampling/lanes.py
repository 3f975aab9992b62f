"""Threads for grammars' work, on which a slow grammar holds up no quick one."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
SLOW_SECONDS = 0.005  # of CPU time for one token
_FORGETTING = 0.8  # how much of a slow piece of work still counts after the next piece


def when_done(future: Future[T], callback: Callable[[Future[T]], None]) -> None:
    """Call back, and then let go. A future itself keeps its callbacks, and every lexer that they lead to."""
    waiting = [callback]
    future.add_done_callback(lambda done: waiting.pop()(done))


class Workers:
    """One tenant's threads. Its slow grammars take turns on one, so that they use one core at most."""

    def __init__(self, threads: int) -> None:
        self.quick, self.slow = ThreadPoolExecutor(threads, "masks"), ThreadPoolExecutor(1, "slow-masks")


class Lane:
    """Does one grammar's work in order.

    Its matchers share a lock inside llguidance, and some calls would wait for that lock while they hold the GIL.
    """

    def __init__(self) -> None:
        self._work = deque[tuple[Callable[[], Any], Future[Any]]]()  # the first is being done
        self._lock = threading.Lock()
        self._seconds = 0.0

    @property
    def is_slow(self) -> bool:
        return self._seconds > SLOW_SECONDS

    def submit(self, workers: Workers, work: Callable[[], T], future: Future[T]) -> None:
        with self._lock:
            self._work.append((work, future))
            if len(self._work) == 1:
                self._hand_over(workers)

    def _hand_over(self, workers: Workers) -> None:
        (workers.slow if self.is_slow else workers.quick).submit(self._drain, workers, self.is_slow)

    def _drain(self, workers: Workers, on_slow_thread: bool) -> None:
        while True:
            self._do(*self._work[0])
            with self._lock:
                self._work.popleft()
                if not self._work:
                    return
                if on_slow_thread or self.is_slow:
                    return self._hand_over(workers)

    def _do(self, work: Callable[[], T], future: Future[T]) -> None:
        if not future.set_running_or_notify_cancel():
            return
        began = time.thread_time()
        try:
            result = work()
        except Exception as error:
            future.set_exception(error)
            del future  # the error's traceback has this frame, and a cycle would keep the grammar
            return
        self._seconds = max(time.thread_time() - began, self._seconds * _FORGETTING)
        future.set_result(result)
