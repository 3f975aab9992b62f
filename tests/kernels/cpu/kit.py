"""The C++ kernels under test, and made-up steps to run on them."""

import os
from contextlib import contextmanager
from functools import cache
from itertools import accumulate
from pathlib import Path

import pytest
import torch

from kserve_llm.kernels import select
from kserve_llm.kernels.base import Layout, Segments
from kserve_llm.kernels.cpu.backend import CpuKernels
from kserve_llm.kernels.cpu.native import Library
from kserve_llm.types import BLOCK_SIZE
from tests.kernels.cpu.emulator import EmulatedLibrary

# The slow tests run the others again on special builds, which they name here as `name=path`.
# The path is that of a library, or of a script that emulates one.
BUILDS_VARIABLE = "KSERVE_LLM_TEST_BUILDS"
BUILDS = dict(entry.split("=") for entry in os.environ.get(BUILDS_VARIABLE, "").split())
EMULATED = any(not path.endswith(".so") for path in BUILDS.values())
NATIVE = [name for name in select._NEEDS if not select._missing_features(name)]
DTYPES = [torch.bfloat16, torch.float16, torch.float32]

each_backend = pytest.mark.parametrize("name", list(BUILDS) or NATIVE)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))


@cache
def _library(path):
    return Library(path) if path.suffix == ".so" else EmulatedLibrary(path)


@cache
def load(name, dtype):
    if name not in BUILDS:
        return select.select_kernels(name, torch.device("cpu"), dtype)
    kernels = CpuKernels(name, _library(Path(BUILDS[name])), dtype)
    kernels._arena.take = lambda size: torch.empty(size, dtype=torch.uint8)  # the sanitizer guards only the heap
    return kernels


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def segments(counts, slots=None):
    return Segments(ints([0, *accumulate(counts)]), ints(slots or [-1] * len(counts)), max(counts))


def layout(tables, spans, padding=0):
    """Sequence i computes its positions `spans[i]`, in the blocks `tables[i]`."""
    slots = [
        table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE
        for table, span in zip(tables, spans, strict=True)
        for position in span
    ]
    width = max(map(len, tables)) + 1
    return Layout(
        segments([len(span) for span in spans]),
        ints(slots + [-1] * padding),
        ints([span.stop if span else 0 for span in spans]),
        ints([table + [-(2**31)] * (width - len(table)) for table in tables]),
    )


def poisoned_cache(kernels, *sizes):
    cache = kernels.new_cache(*sizes)
    cache.keys.fill_(torch.nan)
    cache.values.fill_(torch.nan)
    return cache


def strided(tensor):
    """The same values, as a slice of wider rows of NaN."""
    width = tensor.shape[1:].numel()
    wide = torch.full((len(tensor), width + 3), torch.nan, dtype=tensor.dtype)
    return wide[:, 3:].unflatten(1, tensor.shape[1:]).copy_(tensor)


def gaps_are_untouched(tensor):
    return tensor._base[:, :3].isnan().all()


def same_bits(left, right):
    return torch.equal(left.contiguous().view(torch.uint8), right.contiguous().view(torch.uint8))
