"""Memory for weights and the cache."""

import contextlib
import mmap
import threading
import weakref

import numpy as np
import torch
from torch import Tensor

_REGION_BYTES = 128 * 2**20


class Arena:
    """Memory on huge pages, which are quicker to read. Tensors share regions, since many are about a page in size."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._region: mmap.mmap | None = None
        self._used = 0

    def take(self, size: int) -> Tensor:
        """Bytes that cost nothing until their page is written, and go back to the system with the tensor."""
        whole = -(-max(size, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
        with self._lock:
            if self._region is None or self._used + whole > len(self._region):
                self._region, self._used = _map(max(whole, _REGION_BYTES)), 0
            block = np.frombuffer(self._region, np.uint8, size, self._used)
            weakref.finalize(block, self._region.madvise, mmap.MADV_DONTNEED, self._used, whole).atexit = False
            self._used += whole
        return torch.from_numpy(block)


def _map(size: int) -> mmap.mmap:
    try:
        region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size} bytes: {error.strerror}") from None
    with contextlib.suppress(OSError):  # a kernel without huge pages
        region.madvise(mmap.MADV_HUGEPAGE)
    return region
