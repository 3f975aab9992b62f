"""The pretend device's state: its memory, its one queue of work, and the rules that were broken."""

import contextlib
import threading
import traceback
import weakref
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

HOST, PINNED, DEVICE = "host", "pinned", "device"


class Breach(AssertionError):
    """Code did what would fail, stall or race on a GPU."""


class Work(list):
    """What the host asked of the device, in order, as (kind, name) pairs.

    The kinds are `launch` (outside a graph), `graph`, `up` and `down` (copies), `event` (a wait on one) and `wait`.
    """

    def count(self, kind):
        return self.kinds().count(kind)

    def kinds(self):
        return [kind for kind, _ in self]


class _Copy(NamedTuple):
    """A copy that is queued, and that the host does not yet know to be done."""

    position: int
    pinned: torch.Tensor
    values: torch.Tensor
    upload: bool
    caller: str


class _ThreadState(threading.local):
    """What one thread is in the middle of."""

    graph = None  # the one being captured
    work = None
    may_wait_on = None  # while watched: the kinds of wait that break no rule
    place = HOST  # where a new tensor goes that is made from no other
    forced = False  # whether the call named that place, which then holds for every new tensor


@contextlib.contextmanager
def unseen():
    """Leave the pretence, for the device's own work."""
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.inference_mode():
        yield


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def place_of(tensor):
    """Every tensor is really on the CPU. A tag on its storage says where it is meant to be."""
    return getattr(storage_of(tensor), "place", HOST)


def _caller():
    """The innermost lines of the code under test."""
    frames = [frame for frame in traceback.extract_stack() if "/pretend/" not in frame.filename]
    ours = [frame for frame in frames if "site-packages" not in frame.filename and "/lib/" not in frame.filename]
    return " < ".join(f"{frame.filename.rpartition('/')[2]}:{frame.lineno}" for frame in ours[:-4:-1])


class Device:
    """One GPU with one stream. Without `runs_kernels`, Triton's launches are checked and counted, but do nothing."""

    def __init__(self, memory=2**32, context=0, capability=(9, 0), name="Pretend GPU", runs_kernels=True):
        self.memory, self.context, self.capability, self.name = memory, context, capability, name
        self.runs_kernels = runs_kernels
        self.allocated = self.peak = 0
        self.pools = {}  # the bytes that each pool of graphs keeps for its temporaries
        self.position = 0  # how much work was ever queued
        self.last_launch = self.known_done = 0  # positions
        self.thread = _ThreadState()
        self._copies = []
        self._breaches = []

    @contextlib.contextmanager
    def watch(self, may_wait_on=()):
        """Yields this thread's `Work`, and holds it to the rule on waits, which loading is free to break.

        `may_wait_on` may hold `event`, for an event with no work behind it, and `wait`, for any other wait.
        """
        self.thread.work, self.thread.may_wait_on = Work(), may_wait_on
        try:
            yield self.thread.work
        finally:
            self.thread.work = self.thread.may_wait_on = None
        self.raise_breaches()

    def breach(self, message, caller=None):
        """It is kept, and raised later, since the engine would catch it and go on."""
        self._breaches.append(f"{message}, at {caller or _caller()}")

    def raise_breaches(self):
        breaches, self._breaches = self._breaches, []
        if breaches:
            raise Breach("\n".join(dict.fromkeys(breaches)))

    def put(self, tensor, place):
        """Tag a new tensor, and count its memory for as long as it lives."""
        storage = storage_of(tensor)
        if place == HOST or hasattr(storage, "place"):
            return tensor
        storage.place = place
        if place == DEVICE:
            size = -(-storage.nbytes() // 512) * 512  # as torch's allocator rounds
            if size > self.free:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
            self._count(size)
            weakref.finalize(storage, self._count, -size).atexit = False
            if self.thread.graph is not None:
                self.thread.graph.adopt(storage)
        return tensor

    @property
    def free(self):
        return self.memory - self.context - self.allocated - sum(self.pools.values())

    def _count(self, size):
        self.allocated += size
        self.peak = max(self.peak, self.allocated)

    def queue(self, kind, name):
        self.position += 1
        if kind in ("launch", "graph"):
            self.last_launch = self.position
        self._note(kind, name)

    def _note(self, kind, name):
        if self.thread.work is not None:
            self.thread.work.append((kind, name))

    def wait(self, name):
        """The host waits for all that is queued."""
        self._wait("wait", name, self.position, harmless=False)

    def wait_for_event(self, position):
        if position > self.known_done:
            self._wait("event", "an event with no work behind it", position, harmless=self.last_launch > position)

    def _wait(self, kind, name, position, harmless):
        if self.thread.graph is not None:
            self.breach(f"a capture waits for the device in {name}")
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        self._note(kind, name if not harmless else "an earlier event")
        if not harmless and self.thread.may_wait_on is not None and kind not in self.thread.may_wait_on:
            self.breach(f"the host waits for the device in {name}")
        self.finish_copies(position)

    def copy(self, target, source, non_blocking):
        """Between the host and the device. It leaves the host free only if the host's side is pinned."""
        upload = place_of(target) == DEVICE
        on_host = source if upload else target
        waits = not non_blocking or place_of(on_host) != PINNED
        if self.thread.graph is not None and not waits:
            return self.thread.graph.record_copy(target, source)
        self.queue("up" if upload else "down", f"{on_host.numel() * on_host.element_size()} bytes")
        if waits:
            self.wait("a blocking copy" if not non_blocking else "a copy whose host memory is not pinned")
        with unseen():
            if upload or waits:
                target.copy_(source)
            else:  # the host reads rubbish until it has waited
                target.fill_(torch.nan if target.is_floating_point() else 99)
            if not waits:
                self._copies.append(_Copy(self.position, on_host, source.clone(), upload, _caller()))

    def finish_copies(self, position):
        """numpy's writes cannot be seen as they happen, so a source is compared with what it held at first."""
        self.known_done = max(self.known_done, position)
        with unseen():
            while self._copies and self._copies[0].position <= position:
                copy = self._copies.pop(0)
                if not copy.upload:
                    copy.pinned.copy_(copy.values)
                elif not ((copy.pinned == copy.values) | (copy.values != copy.values)).all():
                    self.breach("a pinned buffer is written again before its copy is done", copy.caller)
