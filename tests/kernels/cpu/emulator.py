"""A kernel library for Arm, called from this process. Only the library runs under qemu, as torch would take minutes.

Before each tape, the tensors that it points at are copied into shared memory, and its addresses are moved to match.
"""

import mmap
import os
import struct
import subprocess
import weakref
from ctypes import memmove, string_at

import numpy as np
import torch

from kserve_llm.kernels.cpu import experts, native, weights

_SHARED_BYTES = 2**28
_storages = weakref.WeakSet()


def _noted_data_ptr(tensor):
    _storages.add(tensor.untyped_storage())
    return torch._C.TensorBase.data_ptr(tensor)


def _tables(tape):
    """The one kind of memory that is no tensor, and that holds addresses itself."""
    at = 0
    while at < len(tape):
        op, count, start, slots = tape[at : at + 4]
        if op == native.Op.LOW_RANK:
            yield start, slots * weights._PARTS * weights._PART_WORDS * 8
        if op == native.Op.EXPERTS:
            yield start, 2 * slots * experts._PARTS * experts._PART_WORDS * 8
        at += 2 + count


class EmulatedLibrary(native.Library):
    def __init__(self, script):
        """`script` starts tests/kernels/cpu/emulated/player.cpp."""
        torch.Tensor.data_ptr = _noted_data_ptr
        self._recording = native._Recording()
        file = os.memfd_create("kernels")
        os.ftruncate(file, _SHARED_BYTES)
        self._shared = np.frombuffer(mmap.mmap(file, _SHARED_BYTES), np.int64)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._player = subprocess.Popen(["sh", script, str(file)], pass_fds=[file], **pipes)
        self._base = int(self._player.stdout.readline())

    def _ask(self, *words):
        os.write(self._player.stdin.fileno(), struct.pack("4q", *words))
        reply = self._player.stdout.readline()
        assert reply, f"the library crashed, with status {self._player.wait()}"
        return reply.strip()

    def packed_bytes(self, *arguments):
        return int(self._ask(0, *arguments))

    def _play(self, tape, threads):
        tables = {tape.buffer_info()[0]: len(tape) * 8, **dict(_tables(tape))}
        original = np.concatenate([np.frombuffer(string_at(*table), np.int64) for table in tables.items()])
        words = self._shared[: len(original)]
        words[:] = original
        here, offset, copies = self._shared.ctypes.data, 0, []
        for start, size in [*tables.items(), *((each.data_ptr(), each.nbytes()) for each in _storages)]:
            inside = (original >= start) & (original < start + size)
            words[inside] += self._base + offset - start
            if start in tables:
                offset += size
            elif inside.any():
                assert offset + size <= _SHARED_BYTES
                memmove(here + offset, start, size)
                copies.append((start, size, offset))
                offset += size + -size % 8

        fault = self._ask(1, self._base, len(tape), threads or torch.get_num_threads())
        for start, size, offset in copies:
            memmove(start, here + offset, size)
        if fault:
            raise RuntimeError(f"the CPU kernels failed: {fault.decode()}")
