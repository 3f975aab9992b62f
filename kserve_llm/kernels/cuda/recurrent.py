# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The kernels of recurrent layers. A program owns part of one sequence's state, so it can write the state that it read.

The scan has two forms. One takes a token at a time, and its bits do not depend on where a prompt was cut. The other
takes a chunk of tokens as matrix products, and serves long sequences in 16-bit models, unless the bits must hold.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kserve_llm.kernels.cuda.tiles import cdiv, padded
from kserve_llm.kernels.recurrent import UNIT_EPS, Convolution, Scan, StateLayout

_EPS = tl.constexpr(UNIT_EPS)
_FEW_ROWS = tl.constexpr(4)  # that a convolution takes in a small tile
_SHORT_ROWS = 16  # that a scan takes one at a time; more than any draft has
_CHUNK_LEVELS = 6  # a chunk has two to the power of this many tokens
_BAND = 32  # value features in one program
_LAYOUT = ["starts", "reads", "writes"]


@triton.jit
def _input(x, x_stride, before, oldest, token, channel, real, TAPS: tl.constexpr, CHANNELS: tl.constexpr):
    """A sequence's inputs. Those before its first token of this step are in its state, back to `oldest`."""
    new = tl.load(x + token.to(tl.int64) * x_stride + channel, real & (token >= 0), 0.0)
    old = tl.load(before + (token + TAPS - 1) * CHANNELS + channel, real & (token < 0) & (token >= oldest), 0.0)
    return tl.where(token < 0, old, new)


@triton.jit
def _convolve_rows(
    x, out, weight, bias, states, writes, read, count, x_stride, out_stride,
    TAPS: tl.constexpr, CHANNELS: tl.constexpr, SILU: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    channel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside, before = channel < CHANNELS, states + read * ((TAPS - 1) * CHANNELS)
    oldest = tl.where(read >= 0, 1 - TAPS, 0)
    for first in range(0, count, ROWS):
        token = first + tl.arange(0, ROWS)[:, None]
        real, write = inside & (token < count), tl.load(writes + token, token < count, -1).to(tl.int64)
        total = tl.zeros([ROWS, BLOCK], tl.float32)
        if bias is not None:
            total += tl.load(bias + channel, inside, 0.0)
        for tap in tl.static_range(TAPS):
            seen = _input(x, x_stride, before, oldest, token + (tap + 1 - TAPS), channel, real, TAPS, CHANNELS)
            factor = tl.broadcast_to(tl.load(weight + tap * CHANNELS + channel, inside, 0.0), [ROWS, BLOCK])
            total = tl.fma(seen.to(tl.float32), factor, total)
        if SILU:
            total *= tl.sigmoid(total)
        tl.store(out + token.to(tl.int64) * out_stride + channel, total, real)
        if tl.max(write) >= 0:
            # A state's row comes from later rows alone, so in this order it may overwrite the state that was read.
            for row in tl.static_range(TAPS - 1):
                saved = real & (write >= 0)
                seen = _input(x, x_stride, before, oldest, token + (row + 2 - TAPS), channel, saved, TAPS, CHANNELS)
                tl.debug_barrier()
                tl.store(states + (write * (TAPS - 1) + row) * CHANNELS + channel, seen, saved)


@triton.jit(do_not_specialize=_LAYOUT)
def _convolve(
    x, out, weight, bias, states, starts, reads, writes, x_stride, out_stride,
    TAPS: tl.constexpr, CHANNELS: tl.constexpr, SILU: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    sequence = tl.program_id(1)
    start, read = tl.load(starts + sequence), tl.load(reads + sequence).to(tl.int64)
    count = tl.load(starts + sequence + 1) - start
    x, out, writes = x + start.to(tl.int64) * x_stride, out + start.to(tl.int64) * out_stride, writes + start
    # The tokens that need the old state share one tile, since the first of them may overwrite it.
    SMALL: tl.constexpr = 1 if ROWS == 1 else _FEW_ROWS
    if count <= _FEW_ROWS:
        _convolve_rows(
            x, out, weight, bias, states, writes, read, count, x_stride, out_stride, TAPS, CHANNELS, SILU, SMALL, BLOCK
        )
    else:
        _convolve_rows(
            x, out, weight, bias, states, writes, read, count, x_stride, out_stride, TAPS, CHANNELS, SILU, ROWS, BLOCK
        )


def convolve(x: Tensor, spec: Convolution, states: Tensor, layout: StateLayout, out: Tensor) -> None:
    taps, channels = spec.weight.shape
    rows, block = (1, 512) if layout.segments.max_rows == 1 else (64, 64)
    _convolve[(cdiv(channels, block), len(layout.reads))](
        x, out, spec.weight, spec.bias, states, layout.segments.starts, layout.reads, layout.writes, x.stride(0),
        out.stride(0), taps, channels, spec.silu, rows, block,
    )  # fmt: skip


@triton.jit
def _load_tokens(
    x, gates, x_stride, gate_stride, token, head, key_at, value_at,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, DELTA: tl.constexpr,
):  # fmt: skip
    """One head's queries, keys, values and two gates. Mamba-2 has one gate, which is given twice."""
    row, gate_at = x + token.to(tl.int64) * x_stride, gates + token.to(tl.int64) * gate_stride + head
    query_at, has_key = row + head // (HEADS // KEY_HEADS) * KEY_DIM + key_at, key_at < KEY_DIM
    return (
        tl.load(query_at, has_key, 0.0),
        tl.load(query_at + KEY_HEADS * KEY_DIM, has_key, 0.0),
        tl.load(row + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + value_at, value_at < VALUE_DIM, 0.0),
        tl.load(gate_at),
        tl.load(gate_at + (HEADS if DELTA else 0)),
    )


@triton.jit
def _step(gate, bias):
    opened = gate.to(tl.float32) + bias
    return tl.maximum(opened, 0.0) + tl.log(1 + tl.exp(-tl.abs(opened)))


@triton.jit
def _inverse_length(rows):
    wide = rows.to(tl.float32)
    return tl.rsqrt(tl.sum(wide * wide, 1, keep_dims=True) + _EPS)


@triton.jit(do_not_specialize=[*_LAYOUT, "short_rows"])
def _scan_tokens(
    x, gates, out, states, rates, step_bias, skip, starts, reads, writes, x_stride, gate_stride, out_stride, short_rows,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    DELTA: tl.constexpr = skip is None
    head, sequence = tl.program_id(1), tl.program_id(2)
    start, end, read = tl.load(starts + sequence), tl.load(starts + sequence + 1), tl.load(reads + sequence)
    if (start >= end) | (end - start > short_rows):
        return
    key_at, value_at = tl.arange(0, BLOCK_K)[None, :], tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[:, None]
    own, inside = states + (head * VALUE_DIM + value_at) * KEY_DIM + key_at, (key_at < KEY_DIM) & (value_at < VALUE_DIM)
    stored = tl.where(read >= 0, VALUE_DIM, 0)
    state = tl.load(own + read.to(tl.int64) * (HEADS * VALUE_DIM * KEY_DIM), inside & (value_at < stored), 0.0)
    rate, bias, next_write = tl.load(rates + head), tl.load(step_bias + head), tl.load(writes + start)
    next_query, next_key, next_value, next_gate, next_second = _load_tokens(
        x, gates, x_stride, gate_stride, start, head, key_at, value_at,
        HEADS, KEY_HEADS, KEY_DIM, VALUE_DIM, DELTA,
    )  # fmt: skip
    tl.debug_barrier()  # in place, and several warps may read one value
    for token in range(start, end):
        query, key, value = next_query.to(tl.float32), next_key.to(tl.float32), next_value.to(tl.float32)
        step, second, write = _step(next_gate, bias), next_second.to(tl.float32), next_write
        # A turn early, so that the wait for memory overlaps this token's sums.
        following = tl.minimum(token + 1, end - 1)
        next_write = tl.load(writes + following)
        next_query, next_key, next_value, next_gate, next_second = _load_tokens(
            x, gates, x_stride, gate_stride, following, head, key_at, value_at,
            HEADS, KEY_HEADS, KEY_DIM, VALUE_DIM, DELTA,
        )  # fmt: skip
        state *= tl.exp(step * rate)
        if DELTA:
            key *= _inverse_length(key)
            state += tl.sigmoid(second) * (value - tl.sum(state * key, 1, keep_dims=True)) * key
            result = tl.sum(state * query, 1, keep_dims=True) * (_inverse_length(query) * KEY_DIM**-0.5)
        else:
            state += step * value * key
            result = tl.sum(state * query, 1, keep_dims=True) + tl.load(skip + head) * value
        tl.store(
            out + tl.cast(token, tl.int64) * out_stride + head * VALUE_DIM + value_at, result, value_at < VALUE_DIM
        )
        if write >= 0:
            tl.store(own + write.to(tl.int64) * (HEADS * VALUE_DIM * KEY_DIM), state, inside)


@triton.jit
def _find_long(starts, sequences, short_rows, rank):
    """The long sequence that has `rank` long ones before it, or `sequences` if there is none."""
    found, seen, first = 0, 0, 0
    while first < sequences:
        index = first + tl.arange(0, 256)
        inside = index < sequences
        long = (tl.load(starts + index + 1, inside, 0) - tl.load(starts + index, inside, 0) > short_rows).to(tl.int32)
        found += tl.sum((inside & (seen + tl.cumsum(long, 0) <= rank)).to(tl.int32))
        seen += tl.sum(long)
        first += 256
    return found


@triton.jit
def _invert(lower, row, column, LEVELS: tl.constexpr):
    """The inverse of `identity + lower`, from diagonal blocks that double. A series of powers would be unstable."""
    apart = row ^ column
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in range(1, LEVELS):
        corners = tl.where(apart >> level == 1, lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners), inverse)
    return inverse


@triton.jit(do_not_specialize=[*_LAYOUT, "short_rows", "sequences"])
def _scan_chunks(
    x, gates, out, states, rates, step_bias, skip, starts, reads, writes, x_stride, gate_stride, out_stride, short_rows,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, sequences, DTYPE: tl.constexpr, LEVELS: tl.constexpr,
):  # fmt: skip
    DELTA: tl.constexpr = skip is None
    ROWS: tl.constexpr = 2**LEVELS
    head, sequence = tl.program_id(1), _find_long(starts, sequences, short_rows, tl.program_id(2))
    if sequence >= sequences:
        return
    first, end, read = tl.load(starts + sequence), tl.load(starts + sequence + 1), tl.load(reads + sequence)
    key_at, value_at = tl.arange(0, BLOCK_K), tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    own = states + (head * VALUE_DIM + value_at) * KEY_DIM + key_at[:, None]
    inside = (key_at[:, None] < KEY_DIM) & (value_at < VALUE_DIM)
    stored = tl.where(read >= 0, VALUE_DIM, 0)
    state = tl.load(own + read.to(tl.int64) * (HEADS * VALUE_DIM * KEY_DIM), inside & (value_at < stored), 0.0)
    rate, bias, place = tl.load(rates + head), tl.load(step_bias + head), tl.arange(0, ROWS)
    row, column = place[:, None], place[None, :]
    tl.debug_barrier()  # in place, and several warps may read one value
    while first < end:
        # A chunk ends where a state is to be stored.
        wanted = tl.load(writes + first + place, first + place < end, -1)
        count = tl.minimum(tl.min(tl.where(wanted >= 0, place + 1, ROWS)), end - first)
        write, real = tl.load(writes + first + count - 1), row < count  # the other rows repeat one, and add nothing
        query, key, value, gate, second = _load_tokens(
            x, gates, x_stride, gate_stride, first + tl.minimum(row, count - 1), head, key_at[None, :], value_at,
            HEADS, KEY_HEADS, KEY_DIM, VALUE_DIM, DELTA,
        )  # fmt: skip
        query, key, value = query.to(DTYPE), key.to(DTYPE), value.to(tl.float32)
        step = tl.where(real, _step(gate, bias), 0.0)
        # The logarithms of the decay from the chunk's start to each token, and to its end.
        fallen, fall = tl.cumsum(step, 0) * rate, tl.sum(step) * rate
        between = tl.where(row >= column, tl.exp(tl.minimum(fallen - tl.trans(fallen), 0.0)), 0.0)
        before = state.to(DTYPE)
        if DELTA:
            # Each update depends on the earlier ones, which makes a triangular system. Keys stay unscaled and exact.
            scale = _inverse_length(key)
            strength = tl.where(real, tl.sigmoid(second.to(tl.float32)), 0.0) * scale
            lower = tl.where(row > column, tl.dot(key, tl.trans(key)) * between * (strength * scale), 0.0)
            missing = strength * (value - tl.dot(key, before) * (tl.exp(fallen) * scale))
            update = tl.dot(_invert(lower, row, column, LEVELS), missing)
        else:
            update = step * value
        scores = tl.dot(query, tl.trans(key)) * between
        result = tl.dot(scores.to(DTYPE), update.to(DTYPE), tl.dot(query, before) * tl.exp(fallen))
        if DELTA:
            result *= _inverse_length(query) * KEY_DIM**-0.5
        else:
            result += tl.load(skip + head) * value
        out_at = out + (first + row).to(tl.int64) * out_stride + head * VALUE_DIM + value_at
        tl.store(out_at, result, real & (value_at < VALUE_DIM))
        kept = update * tl.exp(tl.minimum(fall - fallen, 0.0))
        state = tl.dot(tl.trans(key), kept.to(DTYPE), state * tl.exp(fall))
        if write >= 0:
            tl.store(own + write.to(tl.int64) * (HEADS * VALUE_DIM * KEY_DIM), state, inside)
        first += count


def scan(
    x: Tensor, gates: Tensor, spec: Scan, states: Tensor, layout: StateLayout, out: Tensor,
    *, may_chunk: bool,
) -> None:  # fmt: skip
    tokens, sequences, heads = len(x), len(layout.reads), len(spec.rates)
    chunked = may_chunk and x.dtype != torch.float32 and layout.segments.max_rows > _SHORT_ROWS
    band = min(_BAND, padded(spec.value_dim, 16))
    arguments = (
        x, gates, out, states, spec.rates, spec.step_bias, spec.skip, layout.segments.starts, layout.reads,
        layout.writes, x.stride(0), gates.stride(0), out.stride(0), _SHORT_ROWS if chunked else tokens,
        heads, spec.key_heads, spec.key_dim, spec.value_dim, padded(spec.key_dim, 16), band,
    )  # fmt: skip
    bands = cdiv(spec.value_dim, band)
    _scan_tokens[(bands, heads, sequences)](*arguments, num_warps=8)
    if chunked:
        # A state may exceed float16's range, so such a model's products are made in TF32, on half as many tokens.
        narrow = x.dtype == torch.bfloat16
        _scan_chunks[(bands, heads, min(sequences, cdiv(tokens, _SHORT_ROWS + 1)))](
            *arguments, sequences, tl.bfloat16 if narrow else tl.float32, _CHUNK_LEVELS - (not narrow), num_stages=1
        )
