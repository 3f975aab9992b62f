# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Paged attention for any mix of prompts and decoding sequences, with an online softmax.

A program takes one KV head and a tile of rows, each row a token and one of the query heads that share that KV head.
Sequences with few new tokens get a small tile, and where they are too few to fill the device their keys are shared
out among splits, in runs of a fixed size. The others get a large tile.

For batch invariance there is one tile shape and no split. Key blocks begin at fixed positions, and a block that a
row cannot see changes none of its bits, so a row's result is the same in whichever tile it falls.
"""

from math import e, log2

import torch
import triton
import triton.language as tl
from torch import Tensor

from kserve_llm.kernels.base import AttentionSpec, LayerCache, Layout
from kserve_llm.kernels.cuda.tiles import cdiv, count_tiles, find_tile, padded
from kserve_llm.types import BLOCK_SIZE

PAGE = tl.constexpr(BLOCK_SIZE)
RUN = tl.constexpr(128)  # keys
MAX_SPLITS = tl.constexpr(32)
LOG2_E = tl.constexpr(log2(e))
BUSY_PROGRAMS = 512  # about four for each multiprocessor of a large GPU
_NO_WINDOW = 2**30
_PER_STEP = ["starts", "lengths", "tables", "table_stride", "sequences", "fewest", "window", "splits"]


@triton.jit(do_not_specialize=_PER_STEP)
def _attend(
    queries, key_pages, value_pages, out, partial, totals, sinks, starts, lengths, tables,
    query_stride, out_stride, table_stride, sequences, fewest, window, splits, scale, cap,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SHORT: tl.constexpr,
):  # fmt: skip
    TOKENS: tl.constexpr = BLOCK_M // GROUP
    kv_head, split = tl.program_id(1), tl.program_id(2)
    if SHORT:
        sequence, first = tl.program_id(0), 0
    else:  # backwards, so that the tiles with the most keys start first
        sequence, first = find_tile(starts, sequences, tl.num_programs(0) - 1 - tl.program_id(0), TOKENS)
    start = tl.load(starts + sequence)
    count = tl.load(starts + sequence + 1) - start
    if (first >= count) | (count > TOKENS if SHORT else count < fewest):
        return
    past = tl.load(lengths + sequence) - count

    row = tl.arange(0, BLOCK_M)
    token, head = first + row // GROUP, kv_head * GROUP + row % GROUP
    real = (row < TOKENS * GROUP) & (token < count)
    flat = (start + token).to(tl.int64)
    key_at, value_at = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_V)[None, :]
    query_rows = queries + flat * query_stride + head * KEY_DIM
    query = tl.load(query_rows[:, None] + key_at, real[:, None] & (key_at < KEY_DIM), 0.0)
    query = query.to(key_pages.dtype.element_ty)

    # Scores are in base 2. The floor is finite, so that a row which has seen no key yet makes no NaN.
    peak = tl.full([BLOCK_M], -1e30, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    result = tl.zeros([BLOCK_M, BLOCK_V], tl.float32)
    if sinks is not None:
        peak = tl.where(split == 0, tl.load(sinks + head) * LOG2_E, peak)
        total = tl.where(split == 0, total + 1.0, total)

    oldest = tl.maximum(past + first - window + 1, 0)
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
        # Unwritten slots may hold NaN, which a weight of zero would not cancel: they are never loaded.
        written = position < high
        slot = ((page.to(tl.int64) * PAGE + position % PAGE) * KV_HEADS + kv_head)[:, None]
        # A turn early, so that the compiler can fetch the next keys while these are multiplied.
        page = tl.load(table + (position + BLOCK_N) // PAGE, position + BLOCK_N < high, 0)
        key = tl.load(key_pages + slot * KEY_DIM + key_at, written[:, None] & (key_at < KEY_DIM), 0.0)
        value = tl.load(value_pages + slot * VALUE_DIM + value_at, written[:, None] & (value_at < VALUE_DIM), 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if cap is not None:
            decay = tl.exp2(tl.abs(scores) * (-2 * LOG2_E * scale / cap))
            scores = tl.where(scores < 0, -cap, cap) * LOG2_E * (1 - decay) / (1 + decay)
        else:
            scores *= scale * LOG2_E
        distance = (past + token)[:, None] - position[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, kept = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * kept + tl.sum(weights, 1)
        result = tl.dot(weights.to(value.dtype), value, result * kept[:, None], input_precision="ieee")
        peak = new_peak

    stored = real[:, None] & (value_at < VALUE_DIM)
    if partial is not None:
        entry = ((sequence * TOKENS + token) * (KV_HEADS * GROUP) + head) * splits + split
        tl.store(partial + entry[:, None] * VALUE_DIM + value_at, result, stored)
        tl.store(totals + entry * 2, peak, real)
        tl.store(totals + entry * 2 + 1, total, real)
    else:
        out_rows = out + flat * out_stride + head * VALUE_DIM
        tl.store(out_rows[:, None] + value_at, result / tl.maximum(total, 1e-30)[:, None], stored)


@triton.jit(do_not_specialize=["starts", "splits"])
def _merge(
    partial, totals, out, starts, out_stride, splits,
    HEADS: tl.constexpr, TOKENS: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    sequence, head, token = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    start = tl.load(starts + sequence)
    count = tl.load(starts + sequence + 1) - start
    if (token < count) & (count <= TOKENS):
        split, at = tl.arange(0, MAX_SPLITS), tl.arange(0, BLOCK_V)
        entry, used = ((sequence * TOKENS + token) * HEADS + head) * splits + split, split < splits
        peaks = tl.load(totals + entry * 2, used, -1e30)
        weights = tl.exp2(peaks - tl.max(peaks))
        total = tl.sum(tl.load(totals + entry * 2 + 1, used, 0.0) * weights)
        parts = tl.load(partial + entry[:, None] * VALUE_DIM + at[None, :], used[:, None] & (at < VALUE_DIM), 0.0)
        result = tl.sum(parts * weights[:, None], 0) / total
        tl.store(out + (start + token).to(tl.int64) * out_stride + head * VALUE_DIM + at, result, at < VALUE_DIM)


def attention(
    queries: Tensor, cache: LayerCache, layout: Layout, spec: AttentionSpec, out: Tensor, batch_invariant: bool
) -> None:
    (tokens, heads, _), segments, tables = queries.shape, layout.segments, layout.block_tables
    sequences, group = len(layout.context_lens), heads // cache.kv_heads
    block_k, block_v = padded(cache.key_dim, 16), padded(cache.value_dim, 16)
    # Tiles shrink as heads widen, to stay within the 99 KiB of shared memory that the smallest devices have.
    bulk = max(block_k, block_v, 128) * cache.keys.element_size() // 256
    block_n = max(16, 64 // bulk)
    window = min(spec.window or _NO_WINDOW, _NO_WINDOW)
    scale, cap = float(spec.scale), None if spec.soft_cap is None else float(spec.soft_cap)

    def launch(tiles: int, block_m: int, *, short: bool, fewest: int = 0, splits: int = 1) -> None:
        partial = totals = None
        if splits > 1:
            entries = sequences * (block_m // group) * heads * splits
            partial, totals = (out.new_empty(entries, width, dtype=torch.float32) for width in (cache.value_dim, 2))
        _attend[(tiles, cache.kv_heads, splits)](
            queries, cache.keys, cache.values, out, partial, totals, spec.sinks, segments.starts, layout.context_lens,
            tables, queries.stride(0), out.stride(0), tables.stride(0), sequences, fewest, window, splits, scale, cap,
            cache.kv_heads, group, cache.key_dim, cache.value_dim, block_k, block_v, block_m, block_n, short,
            num_warps=8 if block_m > 64 else 4, num_stages=3 if bulk == 1 else 2,
        )  # fmt: skip
        if splits > 1:
            _merge[(sequences, heads, min(segments.max_rows, block_m // group))](
                partial, totals, out, segments.starts, out.stride(0), splits,
                heads, block_m // group, cache.value_dim, block_v,
            )  # fmt: skip

    short_rows = 0
    if not batch_invariant:
        runs = cdiv(min(tables.shape[1] * BLOCK_SIZE, window), RUN.value)
        splits = max(1, min(BUSY_PROGRAMS // (sequences * cache.kv_heads), runs, MAX_SPLITS.value))
        launch(sequences, padded(group, 16), short=True, splits=splits)
        short_rows = padded(group, 16) // group
    if segments.max_rows > short_rows:
        block_m = padded(group, max(16, (64 if batch_invariant else 128) // bulk))
        launch(count_tiles(tokens, sequences, block_m // group), block_m, short=False, fewest=short_rows + 1)
