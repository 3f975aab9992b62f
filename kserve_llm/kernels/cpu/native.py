"""Load a kernel library, and turn calls into the tapes that it runs. A tape is a list of calls, as integers.

The library trusts every address and size on a tape, so they all pass through the checks here. Indices inside
tensors can change between replays, so the library checks those itself.
"""

import ctypes
import functools
import logging
import struct
import threading
from array import array
from collections.abc import Callable, Sequence
from enum import IntEnum
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from kserve_llm.kernels.base import Segments

_warn_once = functools.cache(logging.getLogger(__name__).warning)

TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
FLOAT32 = (torch.float32,)
INT32 = (torch.int32,)
# In the order of `Tape` in csrc/tape.h. An operation's words are the fields of its C++ struct.
Op = IntEnum(
    "Op",
    "PACK UNPACK LINEAR LOW_RANK RMS_NORM ROPE GATED_ACTIVATION WRITE_CACHE ATTENTION GROUPED_LINEAR GROUPED_UNPACK "
    "CONVOLVE SCAN ROUTE EXPERTS LAYER_NORM GELU TEXT_ATTENTION ADD",
    start=0,
)


class _Recording(threading.local):
    """The tape that this thread is capturing, if any, and what keeps its memory alive."""

    tape: "array[int] | None" = None
    owners: list[Any]


class _OnlyViews(TorchDispatchMode):
    """Stops a capture at a torch operation that computes: a tape holds only C++ calls, so a replay would skip it."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call imports torch's compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {}) if func.is_view else None
        # `reshape`, `to` and their like count as views, but may copy.
        if result is None or (isinstance(result, Tensor) and result.untyped_storage() is not args[0].untyped_storage()):
            raise NotImplementedError(str(func))
        return result


class Library:
    """One instruction set's compiled kernels."""

    def __init__(self, path: Path) -> None:
        # ctypes releases the GIL. torch is loaded already, so the library binds to torch's own libgomp.
        library = ctypes.CDLL(str(path))
        self._run_tape, self.packed_bytes = library.run_tape, library.packed_bytes
        self._run_tape.argtypes = (ctypes.c_void_p, ctypes.c_int64, ctypes.c_int)
        self._run_tape.restype = ctypes.c_char_p
        self.packed_bytes.argtypes, self.packed_bytes.restype = (ctypes.c_int64,) * 3, ctypes.c_int64
        self._recording = _Recording()

    def run(self, op: Op, words: Sequence[int], threads: int | None = None) -> None:
        """Run one operation now, even during a capture."""
        self._play(array("q", (op, len(words), *words)), threads)

    def call(self, op: Op, words: Sequence[int], *owners: Any) -> None:
        """Run one operation, or record it. `owners` keep alive the memory that `words` point at."""
        if self._recording.tape is None:
            self.run(op, words)
        else:
            self._recording.tape.extend((op, len(words), *words))
            self._recording.owners.append(owners)

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        tape = self._recording.tape = array("q")
        owners = self._recording.owners = []
        try:
            with _OnlyViews():  # type: ignore[no-untyped-call]
                run()
        except NotImplementedError as error:
            _warn_once("CPU STEPS ARE NOT CAPTURED, so they are slower: %s has no C++ kernel", str(error))
            return run
        finally:
            self._recording.tape, self._recording.owners = None, []

        def replay(_owners: object = owners) -> None:
            self._play(tape, None)

        return replay

    def _play(self, tape: "array[int]", threads: int | None) -> None:
        if fault := self._run_tape(*tape.buffer_info(), threads or torch.get_num_threads()):
            raise RuntimeError(f"the CPU kernels failed: {fault.decode()}")


def address(name: str, tensor: Tensor | None, shape: tuple[int, ...], types: Any, *, strided: bool = False) -> int:
    """Where a tensor starts, once it is known to be as expected. With `strided`, its first axis may have gaps."""
    if tensor is None:
        return 0
    if tensor.shape != shape or tensor.dtype not in types or not tensor.is_cpu:
        raise ValueError(
            f"{name} must be {list(shape)} of {' or '.join(map(str, types))} on the CPU, "
            f"got {list(tensor.shape)} of {tensor.dtype} on {tensor.device}"
        )
    if not (tensor.is_contiguous() or (strided and _has_contiguous_rows(shape, tensor.stride()))):
        what = "each row of " if strided else ""
        raise ValueError(f"{what}{name} must be contiguous, got strides {list(tensor.stride())}")
    return tensor.data_ptr()


def _has_contiguous_rows(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    size = 1
    for axis in range(len(shape) - 1, 0, -1):
        if shape[axis] > 1 and strides[axis] != size:
            return False
        size *= shape[axis]
    return True


def rows(name: str, tensor: Tensor, shape: tuple[int, ...], types: Any = TYPES) -> tuple[int, int, int]:
    return address(name, tensor, shape, types, strided=True), tensor.stride(0), TYPES[tensor.dtype]


def segment_words(segments: Segments, sequences: int, tokens: int) -> tuple[int, int, int]:
    return address("starts", segments.starts, (sequences + 1,), INT32), sequences, tokens


def double(value: float) -> int:
    """A number's bits, as a word."""
    return int(struct.unpack("q", struct.pack("d", value))[0])
