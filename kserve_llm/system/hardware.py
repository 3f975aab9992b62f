"""The cores and memory that this process may use, by cgroup v1 or v2. This imports no torch."""

import asyncio
import contextlib
import ctypes
import gc
import os
import resource
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

_ROOT = Path("/")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # glibc's malloc.h
_LARGE = 2**20  # bytes
REST = 2.0  # seconds without work, after which a process gives back what it has freed


def cpu_count(root: Path = _ROOT) -> int:
    """A fractional quota is rounded down: a throttled thread would hold up all the others."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _cgroups(root, "cpu"):
        quota = _text(group / "cpu.max") or f"{_text(group / 'cpu.cfs_quota_us')} {_text(group / 'cpu.cfs_period_us')}"
        if len(words := quota.split()) == 2 and words[0].isdigit():
            counts.append(int(words[0]) // int(words[1]))
    return max(1, min(counts))


def free_memory(root: Path = _ROOT) -> int:
    """Bytes that can still be used. Cached files count as free, since the kernel gives them up."""
    available = _table(root / "proc/meminfo").get("MemAvailable")
    amounts = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if available is None else available * 1024]
    for group in _cgroups(root, "memory"):
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            if (limit := _number(group / limit_file)) is not None:
                stat = _table(group / "memory.stat")
                cached = stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)
                amounts.append(limit - max(0, (_number(group / usage_file) or 0) - cached))
    return max(0, min(amounts))


def format_size(size: float) -> str:
    scale, unit = (2**30, "GiB") if size >= 2**30 else (2**20, "MiB") if size >= 2**20 else (2**10, "KiB")
    return f"{size / scale:.1f} {unit}"


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and those above it, any of which may set the limit. A container sees only the top."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / level for level in (group, *group.parents))


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""


def _number(file: Path) -> int | None:
    text = _text(file).strip()
    return int(text) if text.isdigit() else None


def _table(file: Path) -> dict[str, int]:
    rows = (line.split() for line in _text(file).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def heap_count() -> int:
    """glibc would make up to eight for each of the host's cores, and each grows to the most that it ever held."""
    return max(2, cpu_count())


def return_freed_memory() -> None:
    """glibc keeps what loading freed, which is hundreds of MB."""
    gc.collect()
    _glibc("malloc_trim", 0)


class FreedMemory:
    """Gives back to the system what requests have freed. glibc would keep the most that they ever took together."""

    def __init__(self) -> None:
        self._bytes = 0
        self._resting: asyncio.TimerHandle | None = None
        # Left alone, both rise with the largest block that was freed, and each thread then keeps up to 64 MiB.
        _glibc("mallopt", _M_MMAP_THRESHOLD, 4 * _LARGE)
        _glibc("mallopt", _M_TRIM_THRESHOLD, 4 * _LARGE)
        if "MALLOC_ARENA_MAX" not in os.environ:
            _glibc("mallopt", _M_ARENA_MAX, heap_count())

    def add(self, body_bytes: int) -> None:
        """Call it on the event loop, as a request ends."""
        if self._bytes < _LARGE <= self._bytes + body_bytes:
            asyncio.get_running_loop().call_later(0.25, self._trim)
        self._bytes += body_bytes

    def when_at_rest(self, busy: Callable[[], bool]) -> None:
        """A collection would hold up streams, so it waits until no request has ended for a while, and none runs."""
        if self._resting:
            self._resting.cancel()
        loop = asyncio.get_running_loop()
        self._resting = loop.call_later(REST, lambda: None if busy() else return_freed_memory())

    def _trim(self) -> None:
        self._bytes = 0
        threading.Thread(target=_glibc, args=("malloc_trim", 0), daemon=True).start()


def _glibc(function: str, *arguments: int) -> None:
    with contextlib.suppress(AttributeError):  # another C library
        getattr(ctypes.CDLL(None), function)(*arguments)


def raise_descriptor_limit() -> int:
    """The most files that this process may have open. The usual soft limit, 1024, is only for select()'s sake."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS allows less than it says
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        soft = hard
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft
