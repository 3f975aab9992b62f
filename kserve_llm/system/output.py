"""Standard error and output that never block, for this process and its children."""

import atexit
import contextlib
import functools
import logging
import os
import stat
import sys
import threading

logger = logging.getLogger(__name__)
_BACKLOG = 4 * 2**20  # bytes that may wait for a reader
_LONGEST_LINE = 2**26
_LAST_WRITES = 1.0  # seconds that an exit waits for a reader
_FLUSH = b"\0flush\n"


class Relay:
    """Puts a pipe that is always emptied in place of some descriptors, and passes on the lines that their reader takes.

    A logging handler would not do: warnings, `print`, C libraries and children all write to the descriptor itself.
    """

    def __init__(self, descriptors: list[int]) -> None:
        self.dropped = 0  # lines
        self._lines, self._bytes = list[bytes](), 0
        self._news, self._flushed = threading.Condition(), threading.Event()
        self._target, (self._source, self._entry) = os.dup(descriptors[0]), os.pipe()
        for work in (self._read, self._write):
            threading.Thread(target=work, name="relay", daemon=True).start()
        for descriptor in descriptors:
            os.dup2(self._entry, descriptor)
        atexit.register(self._flush)

    def _read(self) -> None:
        with open(self._source, "rb", buffering=2**16) as pipe:
            while line := pipe.readline(_LONGEST_LINE):
                with self._news:
                    if self._bytes > _BACKLOG:
                        self.dropped += 1
                    else:
                        self._lines.append(line)
                        self._bytes += len(line)
                        self._news.notify()

    def _write(self) -> None:
        reported = 0
        while True:
            with self._news:
                self._news.wait_for(lambda: self._lines)
                lines, self._lines, self._bytes = b"".join(self._lines), [], 0
            rest = lines.replace(_FLUSH, b"")
            with contextlib.suppress(OSError):  # the reader has gone
                while rest:
                    rest = rest[os.write(self._target, rest) :]
            with self._news:
                dropped = self.dropped = self.dropped + rest.count(b"\n")
                caught_up = not rest and self._bytes <= _BACKLOG  # or the warning would be dropped too
            if _FLUSH in lines:
                self._flushed.set()
            elif dropped > reported and caught_up:
                logger.warning("The log was not read in time; lines dropped: %d", dropped - reported)
                reported = dropped

    def _flush(self) -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os.write(self._entry, _FLUSH)
        self._flushed.wait(_LAST_WRITES)


RELAYS: list[Relay] = []


@functools.cache
def relay_pipes() -> None:
    """Call it before any child starts. A file needs no reader."""
    by_target: dict[int, list[int]] = {}
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):  # it is closed
            status = os.fstat(descriptor)
            if stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
                by_target.setdefault(status.st_ino, []).append(descriptor)
    RELAYS.extend(map(Relay, by_target.values()))


def relay_terminal() -> None:
    """A terminal blocks too, after Ctrl-S or over a dead connection. Call it once no progress bar needs to see it."""
    if os.isatty(2):
        RELAYS.append(Relay([2]))
