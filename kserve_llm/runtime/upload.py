"""Copies from the host to the device that do not make the host wait."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_ALIGNMENT = 64  # bytes: kernels are compiled for aligned pointers


def upload(values: Any, dtype: type[np.generic], device: torch.device) -> Tensor:
    return to_device(torch.from_numpy(np.asarray(values, dtype)), device)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """It goes through pinned memory, so that the copy does not wait for the work ahead of it."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class UploadBuffer:
    """Named tensors that stay where they are, as a graph needs, and that one copy fills.

    The host writes to pinned twins of them. It runs a step ahead of a GPU, so it fills one twin while the other may
    still be on its way. On a CPU it writes to the tensors themselves.
    """

    def __init__(self, device: torch.device, **parts: tuple[torch.dtype, tuple[int, ...]]) -> None:
        bounds, size = {}, 0
        for name, (dtype, shape) in parts.items():
            start = -(-size // _ALIGNMENT) * _ALIGNMENT
            size = start + math.prod(shape) * dtype.itemsize
            bounds[name] = slice(start, size)

        def split(memory: Tensor) -> dict[str, Tensor]:
            return {name: memory[bounds[name]].view(dtype).view(shape) for name, (dtype, shape) in parts.items()}

        self._memory = torch.zeros(size, dtype=torch.uint8, device=device)
        self.tensors = split(self._memory)
        on_gpu = device.type == "cuda"
        twins = [torch.zeros(size, dtype=torch.uint8, pin_memory=True) for _ in range(2)] if on_gpu else [self._memory]
        self._twins = [
            (twin, {name: part.numpy() for name, part in split(twin).items()}, torch.cuda.Event() if on_gpu else None)
            for twin in twins
        ]

    def begin(self) -> dict[str, NDArray[Any]]:
        """The arrays to write. They hold what was written to them two calls ago."""
        self._twins.reverse()
        _, arrays, copied = self._twins[0]
        if copied is not None:
            copied.synchronize()  # of two steps ago, so it is long done
        return arrays

    def send(self, unused_bytes: int = 0) -> None:
        """Queue the copy, without the unused end of the last tensor."""
        twin, _, copied = self._twins[0]
        if copied is not None:
            size = len(twin) - unused_bytes
            self._memory[:size].copy_(twin[:size], non_blocking=True)
            copied.record()
