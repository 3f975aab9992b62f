# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Share a step's attention out among programs, on the device, so that a replayed graph follows the new lengths.

An item of work is one tile of a sequence's rows, over all of its keys or over one split of them. A sequence with few
rows is split by its own share of the step's keys: one long context among short ones gets many programs, and the short
ones get one each. The plan lists the items of three kinds in turn: split, short but whole, and long.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kserve_llm.kernels.base import Layout
from kserve_llm.kernels.cuda.tiles import cdiv
from kserve_llm.types import BLOCK_SIZE

RUN = tl.constexpr(128)  # keys: a split is a whole number of runs
MAX_SPLITS = tl.constexpr(64)
FIELDS = tl.constexpr(3)  # of an item: its sequence or -1, its place among that one's items, and that one's splits
_ITEMS = tl.constexpr(16)  # that one program plans
_SEQUENCES = tl.constexpr(256)  # that it reads at once
_BUSY_PROGRAMS = 1024  # about eight for each multiprocessor of a large GPU
_SIZES = ["sequences", "split_end", "short_end", "end", "short_rows", "short_tile", "long_tile", "window", "budget"]


class Tiling(NamedTuple):
    """Which sequences count as short, and how many tokens a tile of each size takes."""

    short_rows: int
    short_tile: int
    long_tile: int


class Plan(NamedTuple):
    """A step's items, and where each kind of them ends. There are enough for any lengths, so some are idle."""

    items: Tensor  # [end, FIELDS] int32
    split_end: int
    short_end: int
    end: int


@triton.jit
def _measure(starts, lengths, index, sequences, window):
    """These sequences' rows, and the runs of keys that they see."""
    inside = index < sequences
    count = tl.load(starts + index + 1, inside, 0) - tl.load(starts + index, inside, 0)
    return count, tl.cdiv(tl.minimum(tl.load(lengths + index, inside, 0), window), RUN)


@triton.jit
def _count_splits(count, runs, short_rows, share):
    return tl.where(count <= short_rows, tl.minimum(tl.maximum(tl.cdiv(runs, share), 1), MAX_SPLITS), 1)


@triton.jit(do_not_specialize=["starts", "lengths", *_SIZES])
def _plan(
    items, starts, lengths, sequences, split_end, short_end, end, short_rows, short_tile, long_tile, window, budget
):
    kind, item = tl.program_id(1), tl.program_id(0) * _ITEMS + tl.arange(0, _ITEMS)
    low = tl.where(kind == 0, 0, tl.where(kind == 1, split_end, short_end))
    high = tl.where(kind == 0, split_end, tl.where(kind == 1, short_end, end))
    if low + tl.program_id(0) * _ITEMS >= high:
        return
    total, first = 0, 0
    while first < sequences:
        count, runs = _measure(starts, lengths, first + tl.arange(0, _SEQUENCES), sequences, window)
        total += tl.sum(tl.where(count <= short_rows, tl.cdiv(count, short_tile) * runs, 0))
        first += _SEQUENCES
    share = tl.where(split_end > 0, tl.maximum(tl.cdiv(total, budget), 1), total + 1)  # runs for one item

    # An item belongs to the first sequence whose items, with those before it, outnumber its index.
    owner, place, listed, first = tl.zeros([_ITEMS], tl.int32), item, 0, 0
    while first < sequences:
        count, runs = _measure(starts, lengths, first + tl.arange(0, _SEQUENCES), sequences, window)
        splits, short = _count_splits(count, runs, short_rows, share), count <= short_rows
        own = tl.cdiv(count, tl.where(short, short_tile, long_tile)) * splits
        own = tl.where(tl.where(splits > 1, 0, tl.where(short, 1, 2)) == kind, own, 0)
        passed = (listed + tl.cumsum(own, 0))[None, :] <= item[:, None]
        owner += tl.sum(passed.to(tl.int32), 1)
        place -= tl.sum(tl.where(passed, own[None, :], 0), 1)
        listed += tl.sum(own)
        first += _SEQUENCES
    owner_count, owner_runs = _measure(starts, lengths, owner, sequences, window)
    entry, inside = items + (low + item) * FIELDS, low + item < high
    tl.store(entry, tl.where(item < listed, owner, -1), inside)
    tl.store(entry + 1, place, inside)
    tl.store(entry + 2, _count_splits(owner_count, owner_runs, short_rows, share), inside)


def make_plan(layout: Layout, tokens: int, kv_heads: int, window: int, tiling: Tiling, may_split: bool) -> Plan:
    sequences, max_rows = len(layout.context_lens), layout.segments.max_rows

    def most_tiles(owners: int, rows: int, tile: int) -> int:
        return min(owners * cdiv(rows, tile), tokens // tile + owners)

    short = most_tiles(sequences, min(max_rows, tiling.short_rows), tiling.short_tile)
    long_owners = min(sequences, tokens // (tiling.short_rows + 1)) if max_rows > tiling.short_rows else 0
    runs = cdiv(min(layout.block_tables.shape[1] * BLOCK_SIZE, window), RUN.value)
    budget = cdiv(_BUSY_PROGRAMS, kv_heads)
    # The shares add up to the budget, and rounding a count of splits up at most doubles it.
    split = min(2 * budget, short * min(runs, MAX_SPLITS.value)) if may_split and runs > 1 else 0
    long = most_tiles(long_owners, max_rows, tiling.long_tile)
    ends = split, split + short, split + short + long
    items = torch.empty(ends[-1], FIELDS.value, dtype=torch.int32, device=layout.context_lens.device)
    _plan[(cdiv(max(split, short, long), _ITEMS.value), 3)](
        items, layout.segments.starts, layout.context_lens, sequences, *ends, *tiling, window, budget
    )
    return Plan(items, *ends)
