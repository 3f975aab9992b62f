# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Choose each token's experts, and sort the pairs by expert, all on the device."""

import triton
import triton.language as tl
from torch import Tensor

from kserve_llm.kernels.cuda.tiles import cdiv, padded
from kserve_llm.kernels.experts import LOWEST, ExpertsSpec, Scratch

_TOKENS = tl.constexpr(4)  # that one program routes, a warp each
_PAIRS = tl.constexpr(2048)  # that the sort reads at once
_LOWEST, _BARRED = tl.constexpr(LOWEST), tl.constexpr(float("-inf"))


@triton.jit
def _best(keys, expert):
    """Where each row's largest key is, or the first of them."""
    first = tl.min(tl.where(keys == tl.max(keys, 1)[:, None], expert, 1 << 30), 1)
    return first[:, None]


@triton.jit
def _bar_groups(keys, expert, SIZE: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr):
    group, ranks = expert // SIZE, tl.full(keys.shape, _BARRED, tl.float32)  # each expert holds its group's rank
    for index in range(GROUPS):
        own = tl.where(group == index, keys, _BARRED)
        second = tl.max(tl.where(expert == _best(own, expert), _BARRED, own), 1)
        ranks = tl.where(group == index, (tl.max(own, 1) * 0.5 + second * 0.5)[:, None], ranks)
    for _ in range(KEPT):
        ranks = tl.where(group == _best(ranks, expert) // SIZE, _BARRED, ranks)
    return tl.where(ranks == _BARRED, keys, _BARRED)


@triton.jit(do_not_specialize=["tokens"])
def _route(
    logits, bias, scales, choices, shares, tokens, logits_stride,
    COUNT: tl.constexpr, CHOSEN: tl.constexpr, SIGMOID: tl.constexpr, NORMALIZES: tl.constexpr,
    GROUPS: tl.constexpr, KEPT: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    token, expert = tl.program_id(0) * _TOKENS + tl.arange(0, _TOKENS)[:, None], tl.arange(0, BLOCK_E)[None, :]
    keys = tl.load(logits + tl.minimum(token, tokens - 1) * logits_stride + expert, expert < COUNT, _BARRED)
    if SIGMOID:
        scores = tl.sigmoid(keys)
    else:
        scores = tl.exp(keys - tl.max(keys, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    if bias is not None:
        keys = scores + tl.load(bias + expert, expert < COUNT, 0.0)
    keys = tl.where(expert < COUNT, tl.where(keys > _LOWEST, tl.minimum(keys, -_LOWEST), _LOWEST), _BARRED)
    if KEPT < GROUPS:
        keys = _bar_groups(keys, expert, COUNT // GROUPS, GROUPS, KEPT)
    turn = tl.arange(0, BLOCK_C)[None, :]
    choice, share = tl.zeros([_TOKENS, BLOCK_C], tl.int32), tl.zeros([_TOKENS, BLOCK_C], tl.float32)
    for index in range(CHOSEN):
        best = _best(keys, expert)
        choice = tl.where(turn == index, best, choice)
        share = tl.where(turn == index, tl.sum(tl.where(expert == best, scores, 0.0), 1)[:, None], share)
        keys = tl.where(expert == best, _BARRED, keys)
    if NORMALIZES:
        share /= tl.sum(share, 1)[:, None] + 1e-20
    if scales is not None:
        share *= tl.load(scales + choice)
    inside = (token < tokens) & (turn < CHOSEN)
    tl.store(choices + token * CHOSEN + turn, choice, inside)
    tl.store(shares + token * CHOSEN + turn, share, inside)


@triton.jit(do_not_specialize=["pairs"])
def _sort(choices, order, places, starts, pairs):
    """Each program places one expert's pairs. The last has none, and so marks the end."""
    expert, place = tl.program_id(0), 0
    for first in range(0, pairs, _PAIRS):
        pair = first + tl.arange(0, _PAIRS)
        place += tl.sum((tl.load(choices + pair, pair < pairs, expert) < expert).to(tl.int32))
    tl.store(starts + expert, place)
    for first in range(0, pairs, _PAIRS):
        pair = first + tl.arange(0, _PAIRS)
        own = tl.load(choices + pair, pair < pairs, -1) == expert
        at = place + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(order + at, pair, own)
        tl.store(places + pair, at, own)
        place += tl.sum(own.to(tl.int32))


def route(logits: Tensor, spec: ExpertsSpec, scratch: Scratch, starts: Tensor) -> None:
    """Fill the scratch's choices, shares, order and places, and `starts` with where each expert's pairs start."""
    tokens = len(logits)
    _route[(cdiv(tokens, _TOKENS.value),)](
        logits, spec.choice_bias, spec.scales, scratch.choices, scratch.shares, tokens, logits.stride(0), spec.count,
        spec.chosen, spec.sigmoid, spec.normalizes, spec.groups, spec.kept_groups, padded(spec.count),
        padded(spec.chosen),
    )  # fmt: skip
    _sort[(spec.count + 1,)](scratch.choices, scratch.order, scratch.places, starts, tokens * spec.chosen, num_warps=8)
