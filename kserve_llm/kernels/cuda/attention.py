# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Paged attention for any mix of prompts and decoding sequences, with an online softmax.

A program takes one KV head and a tile of rows, each row a token and one of the query heads that share that KV head.
Sequences with few new tokens get a small tile, and their keys may be split among several programs, as `plan.py`
decides. The others get a large tile. An FP8 cache is widened as it is read.

A latent cache's one head counts as several, each for a run of query heads. Its keys are read in two parts, of which
the second is also the value.

For batch invariance there is one tile shape and no split. Key blocks begin at fixed positions, and a block that a
row cannot see changes none of its bits, so a row's result is the same in whichever tile it falls.
"""

from math import e, log2

import torch
import triton
import triton.language as tl
from torch import Tensor

from kserve_llm.kernels.base import AttentionSpec, LayerCache, Layout, heads_at_once
from kserve_llm.kernels.cuda.plan import FIELDS, MAX_SPLITS, RUN, Tiling, make_plan
from kserve_llm.kernels.cuda.tiles import padded, triton_type
from kserve_llm.types import BLOCK_SIZE

PAGE = tl.constexpr(BLOCK_SIZE)
LOG2_E = tl.constexpr(log2(e))
_NO_WINDOW = 2**30
_SHORT_ROWS = 32  # more than any draft has


@triton.jit
def _locate(entry, starts, sequence, TOKENS: tl.constexpr):
    """An item's sequence's first row and its rows, the item's first token and split, and the tiles and splits."""
    start, place = tl.load(starts + sequence), tl.load(entry + 1)
    count = tl.load(starts + sequence + 1) - start
    tiles = tl.cdiv(count, TOKENS)
    # Backwards, so that the tiles with the most keys start first.
    return start, count, (tiles - 1 - place % tiles) * TOKENS, place // tiles, tiles, tl.load(entry + 2)


@triton.jit(do_not_specialize=["starts", "lengths", "tables", "table_stride", "first_item", "window", "partial_rows"])
def _attend(
    queries, key_pages, value_pages, out, partial, totals, sinks, items, starts, lengths, tables,
    query_stride, out_stride, table_stride, first_item, window, partial_rows, scale, cap,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, DTYPE: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    CHUNKED: tl.constexpr, LATENT: tl.constexpr,
):  # fmt: skip
    TOKENS: tl.constexpr = BLOCK_M // GROUP
    FIRST_PART: tl.constexpr = KEY_DIM - VALUE_DIM if LATENT else KEY_DIM
    item, kv_head = first_item + tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    sequence = tl.load(items + item * FIELDS)
    if sequence < 0:
        return
    start, count, first, split, _, splits = _locate(items + item * FIELDS, starts, sequence, TOKENS)
    past = tl.load(lengths + sequence) - count

    row = tl.arange(0, BLOCK_M)
    token, head = first + row // GROUP, kv_head * GROUP + row % GROUP
    real = (row < TOKENS * GROUP) & (token < count)
    flat = (start + token).to(tl.int64)
    key_at, value_at = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_V)[None, :]
    query_rows = queries + flat * query_stride + head * KEY_DIM
    query = tl.load(query_rows[:, None] + key_at, real[:, None] & (key_at < FIRST_PART), 0.0)
    query = query.to(DTYPE)
    if LATENT:
        rest = tl.load(query_rows[:, None] + FIRST_PART + value_at, real[:, None] & (value_at < VALUE_DIM), 0.0)
        rest = rest.to(DTYPE)

    # Scores are in base 2. The floor is finite, so that a row which has seen no key yet makes no NaN.
    peak = tl.full([BLOCK_M], -1e30, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    result = tl.zeros([BLOCK_M, BLOCK_V], tl.float32)
    if sinks is not None:
        peak = tl.where(split == 0, tl.load(sinks + head) * LOG2_E, peak)
        total = tl.where(split == 0, total + 1.0, total)

    if CHUNKED:
        oldest, reach = (past + first) // window * window, ((past + token) % window + 1)[:, None]
    else:
        oldest, reach = tl.maximum(past + first - window + 1, 0), window
    low, high = oldest // BLOCK_N * BLOCK_N, past + tl.minimum(first + TOKENS, count)
    if partial is not None:
        share = tl.cdiv(tl.cdiv(high - low, RUN), splits) * RUN
        low += split * share
        high = tl.minimum(high, low + share)
    table = tables + sequence.to(tl.int64) * table_stride
    first_keys = low + tl.arange(0, BLOCK_N)
    page = tl.load(table + first_keys // PAGE, first_keys < high, 0)
    for block in range(low, high, BLOCK_N):
        position = block + tl.arange(0, BLOCK_N)
        # Unwritten slots, and those before a window, may hold NaN, which a weight of zero would not cancel.
        written = (position >= oldest) & (position < high)
        slot = (page.to(tl.int64) * PAGE + position % PAGE)[:, None]
        if LATENT:
            value_rows = key_pages + slot * KEY_DIM + FIRST_PART
        else:
            slot = slot * KV_HEADS + kv_head
            value_rows = value_pages + slot * VALUE_DIM
        # A turn early, so that the compiler can fetch the next keys while these are multiplied.
        page = tl.load(table + (position + BLOCK_N) // PAGE, position + BLOCK_N < high, 0)
        key = tl.load(key_pages + slot * KEY_DIM + key_at, written[:, None] & (key_at < FIRST_PART), 0.0)
        value = tl.load(value_rows + value_at, written[:, None] & (value_at < VALUE_DIM), 0.0)
        scores = tl.dot(query, tl.trans(key.to(DTYPE)), input_precision="ieee")
        if LATENT:
            scores = tl.dot(rest, tl.trans(value.to(DTYPE)), scores, input_precision="ieee")
        if cap is not None:
            decay = tl.exp2(tl.abs(scores) * (-2 * LOG2_E * scale / cap))
            scores = tl.where(scores < 0, -cap, cap) * LOG2_E * (1 - decay) / (1 + decay)
        else:
            scores *= scale * LOG2_E
        distance = (past + token)[:, None] - position[None, :]
        scores = tl.where((distance >= 0) & (distance < reach), scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, kept = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * kept + tl.sum(weights, 1)
        result = tl.dot(weights.to(DTYPE), value.to(DTYPE), result * kept[:, None], input_precision="ieee")
        peak = new_peak

    stored = real[:, None] & (value_at < VALUE_DIM)
    if partial is not None:  # noqa: SIM102 (this test is made while compiling, and the next on the device)
        if splits > 1:
            entry = tl.program_id(0) * partial_rows + row
            tl.store(partial + entry[:, None] * VALUE_DIM + value_at, result, stored)
            tl.store(totals + entry * 2, peak, real)
            tl.store(totals + entry * 2 + 1, total, real)
            return
    out_rows = out + flat * out_stride + head * VALUE_DIM
    tl.store(out_rows[:, None] + value_at, result / tl.maximum(total, 1e-30)[:, None], stored)


@triton.jit(do_not_specialize=["starts", "partial_rows"])
def _merge(
    partial, totals, out, items, starts, out_stride, partial_rows,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, TOKENS: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """Add up a tile's splits. Their programs take its rows in turn."""
    item, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    sequence = tl.load(items + item * FIELDS)
    if sequence < 0:
        return
    start, count, first, split, tiles, splits = _locate(items + item * FIELDS, starts, sequence, TOKENS)
    every_split, at = tl.arange(0, MAX_SPLITS), tl.arange(0, BLOCK_V)
    programs, used = tl.program_id(0) + (every_split - split) * tiles * KV_HEADS, every_split < splits
    for row in range(split, tl.minimum(count - first, TOKENS) * GROUP, splits):
        entry = programs * partial_rows + row
        peaks = tl.load(totals + entry * 2, used, -1e30)
        weights = tl.exp2(peaks - tl.max(peaks))
        total = tl.sum(tl.load(totals + entry * 2 + 1, used, 0.0) * weights)
        parts = tl.load(partial + entry[:, None] * VALUE_DIM + at[None, :], used[:, None] & (at < VALUE_DIM), 0.0)
        token, head = (start + first + row // GROUP).to(tl.int64), kv_head * GROUP + row % GROUP
        result = tl.sum(parts * weights[:, None], 0) / total
        tl.store(out + token * out_stride + head * VALUE_DIM + at, result, at < VALUE_DIM)


def attention(
    queries: Tensor, cache: LayerCache, layout: Layout, spec: AttentionSpec, out: Tensor,
    *, dtype: torch.dtype, batch_invariant: bool, may_split: bool,
) -> None:  # fmt: skip
    """`dtype` is the type in which the products are made."""
    (tokens, heads, value_dim), segments, tables = out.shape, layout.segments, layout.block_tables
    latent, group = not cache.value_dim, heads_at_once(cache, heads)
    kv_heads = heads // group
    block_k, block_v = padded(cache.key_dim - latent * value_dim, 16), padded(value_dim, 16)
    # Tiles shrink as heads widen, to stay within the 99 KiB of shared memory that the smallest devices have.
    bulk = max(block_k, block_v, 128) * dtype.itemsize // 256
    small, large = padded(group, 16), padded(group, max(16, (64 if batch_invariant else 128) // bulk))
    tiling = Tiling(0 if batch_invariant else _SHORT_ROWS, small // group, large // group)
    window = min(spec.window or _NO_WINDOW, _NO_WINDOW)
    scale, cap = float(spec.scale), None if spec.soft_cap is None else float(spec.soft_cap)
    plan = make_plan(layout, tokens, kv_heads, window, tiling, may_split)
    partial_rows = min(segments.max_rows, tiling.short_tile) * group

    def launch(first_item: int, end: int, block_m: int, partial: Tensor | None, totals: Tensor | None) -> None:
        _attend[((end - first_item) * kv_heads,)](
            queries, cache.keys, cache.values, out, partial, totals, spec.sinks, plan.items, segments.starts,
            layout.context_lens, tables, queries.stride(0), out.stride(0), tables.stride(0), first_item, window,
            partial_rows, scale, cap, kv_heads, group, cache.key_dim, value_dim, triton_type(dtype),
            block_k, block_v, block_m, max(16, 64 // bulk), spec.chunked, latent,
            num_warps=8 if block_m > 64 else 4, num_stages=3 if bulk == 1 else 2,
        )  # fmt: skip

    if plan.split_end:
        entries = plan.split_end * kv_heads * partial_rows
        partial, totals = (out.new_empty(entries, width, dtype=torch.float32) for width in (value_dim, 2))
        launch(0, plan.short_end, small, partial, totals)
        _merge[(plan.split_end * kv_heads,)](
            partial, totals, out, plan.items, segments.starts, out.stride(0), partial_rows,
            kv_heads, group, tiling.short_tile, value_dim, block_v,
        )  # fmt: skip
    elif plan.short_end:
        launch(0, plan.short_end, small, None, None)
    if plan.end > plan.short_end:
        launch(plan.short_end, plan.end, large, None, None)
