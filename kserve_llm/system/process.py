"""Child processes: how one starts, exchanges messages with its parent, and ends with it."""

import asyncio
import contextlib
import os
import pickle
import resource
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import Any

from kserve_llm.system.hardware import heap_count

NO_THREADS = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
# An idle OpenMP thread spins for milliseconds by default. It thereby uses up its turn on a shared core, and the next
# step waits for it. This many spins still bridge the gaps between a step's operations.
_BRIEF_SPINS = {"GOMP_SPINCOUNT": "2000"}
_HEADER = 8  # bytes before each pickled message, which hold its length


def frame(message: Any) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(_HEADER) + data


async def receive(reader: asyncio.StreamReader) -> Any:
    """`Channel.receive`, for an event loop."""
    return pickle.loads(await reader.readexactly(int.from_bytes(await reader.readexactly(_HEADER))))


class Channel:
    """One end of a socket that carries messages. Iterating gives them until the other end closes."""

    def __init__(self, end: socket.socket) -> None:
        self.socket, self._read, self._sending = end, end.makefile("rb").read, threading.Lock()

    def send(self, message: Any) -> None:
        with self._sending, contextlib.suppress(ConnectionError):  # reading shows that too
            self.socket.sendall(frame(message))

    def receive(self) -> Any:
        return pickle.loads(self._read(int.from_bytes(self._read(_HEADER))))

    def __iter__(self) -> Iterator[Any]:
        with contextlib.suppress(EOFError, ConnectionError, pickle.UnpicklingError):
            while True:
                yield self.receive()


class Child(subprocess.Popen[bytes]):
    """A module that runs as a process, and calls `attach`. multiprocessing would run the user's main script again."""

    def __init__(self, module: str, channels: int = 1, **environment: str) -> None:
        ours, theirs = zip(*(socket.socketpair() for _ in range(channels)), strict=True)
        self.channels, descriptors = [*map(Channel, ours)], [end.fileno() for end in theirs]
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        command = [sys.executable, "-P", "-m", module, *map(str, descriptors)]
        defaults = {"MALLOC_ARENA_MAX": str(heap_count())} | ({} if "OMP_WAIT_POLICY" in os.environ else _BRIEF_SPINS)
        environment = defaults | os.environ | environment
        super().__init__(command, stdin=subprocess.PIPE, pass_fds=descriptors, env=environment)
        for end in theirs:
            end.close()


def limit_memory(nbytes: int) -> None:
    """For a child that works on what strangers wrote, and is expected to crash now and then."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a crash's message may quote the request
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # there is a lower limit already
        resource.setrlimit(resource.RLIMIT_DATA, (nbytes, nbytes))


def attach() -> list[Channel]:
    """A child's first call, which gives its channels. From then on it ends when its parent does, even if it hangs."""

    def end_with_parent() -> None:
        os.read(0, 1)  # nothing is ever written, so this returns when the parent's end closes
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    for number in (signal.SIGINT, signal.SIGTERM):  # they may go to the whole group, and the server drains first
        signal.signal(number, signal.SIG_IGN)
    return [Channel(socket.socket(fileno=int(descriptor))) for descriptor in sys.argv[1:]]
