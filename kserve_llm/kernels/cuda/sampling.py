# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The sampler's kernels, as `kernels/sampling.py` specifies them, and their check on the device.

The draw sorts nothing. A token's odds are its probability over the likeliest token's. They lie between 0 and 1, where
floats are in the order of their bits, so top-k and top-p each find their cut-off one bit at a time. That search reads
only the candidates: the tokens above a cheap lower bound, which are few unless the distribution is flat.
"""

import logging
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from kserve_llm.kernels import sampling
from kserve_llm.kernels.cuda.backend import find_fault
from kserve_llm.kernels.cuda.tiles import cdiv, padded
from kserve_llm.kernels.sampling import MAX_DRAFT, SamplingKernels

logger = logging.getLogger(__name__)

ONE = tl.constexpr(sampling.ONE)
INF = tl.constexpr(float("inf"))
_BLOCK = 4096  # tokens that a program holds at once


@triton.jit
def _penalize(logits, counts, penalties, drafts, out, vocabulary, draft_stride, BLOCK: tl.constexpr):
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = token < vocabulary
    values = tl.load(logits + row * vocabulary + token, inside, 0.0)
    slot = tl.load(penalties + row * 4).to(tl.int64)
    if slot >= 0:
        seen = tl.load(counts + slot * vocabulary + token, inside, 0)
        at = row * draft_stride
        drafted = tl.load(drafts + at)
        while drafted >= 0:
            seen += tl.where(token == drafted, 2, 0)
            at += 1
            drafted = tl.load(drafts + at)
        repetition = tl.load(penalties + row * 4 + 1)
        frequency, presence = tl.load(penalties + row * 4 + 2), tl.load(penalties + row * 4 + 3)
        values = tl.where(seen > 0, tl.where(values > 0, values / repetition, values * repetition), values)
        values = tl.where(seen > 1, values - ((seen >> 1).to(tl.float32) * frequency + presence), values)
    tl.store(out + row * vocabulary + token, values, inside)


def penalize(logits: Tensor, counts: Tensor, penalties: Tensor, drafts: Tensor, out: Tensor) -> None:
    rows, vocabulary = logits.shape
    block = min(_BLOCK, padded(vocabulary))
    _penalize[(rows, cdiv(vocabulary, block))](logits, counts, penalties, drafts, out, vocabulary, MAX_DRAFT + 1, block)


@triton.jit
def _mask(logits, masks, mask_rows, vocabulary, words, BLOCK: tl.constexpr):
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(mask_rows + row).to(tl.int64)
    if index >= 0:
        word = tl.load(masks + index * words + token // 32, token < vocabulary, -1)  # all 1s, so no store past the end
        tl.store(logits + row * vocabulary + token, -INF, (word >> (token % 32) & 1) == 0)


def mask(logits: Tensor, masks: Tensor, mask_rows: Tensor) -> None:
    rows, vocabulary = logits.shape
    block = min(_BLOCK, padded(vocabulary))
    _mask[(rows, cdiv(vocabulary, block))](logits, masks, mask_rows, vocabulary, masks.shape[1], block)


@triton.jit
def _odds(values, peak, temperature):
    """As the bits of float32. NaN has none."""
    return tl.where(values > -INF, tl.exp((values - peak) / temperature), 0.0).to(tl.int32, bitcast=True)


@triton.jit
def _weights(odds, cutoff):
    return tl.where(odds >= cutoff, odds.to(tl.float32, bitcast=True) * ONE, 0.0).to(tl.int64)


@triton.jit
def _row_total(row, vocabulary, peak, temperature, cutoff, BLOCK: tl.constexpr):
    """The weight of all the tokens that reach the cut-off."""
    totals = tl.zeros([BLOCK], tl.int64)
    for first in range(0, vocabulary, BLOCK):
        token = first + tl.arange(0, BLOCK)
        totals += _weights(_odds(tl.load(row + token, token < vocabulary, -INF), peak, temperature), cutoff)
    return tl.sum(totals)


@triton.jit
def _candidate_total(candidates, count, cutoff, WEIGHED: tl.constexpr, BLOCK: tl.constexpr):
    """The weight, or the number, of the candidates that reach the cut-off."""
    totals = tl.zeros([BLOCK], tl.int64)
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        odds = tl.load(candidates + at, at < count, -1)
        totals += _weights(odds, cutoff) if WEIGHED else (odds >= cutoff).to(tl.int64)
    return tl.sum(totals)


@triton.jit
def _find_cutoff(candidates, count, goal, WEIGHED: tl.constexpr, BLOCK: tl.constexpr):
    """The highest cut-off that leaves a total of at least `goal`, or 0."""
    cutoff = tl.zeros([], tl.int32)
    for done in range(30):  # 1.0 has 30 bits
        higher = cutoff | (1 << (29 - done))
        cutoff = tl.where(_candidate_total(candidates, count, higher, WEIGHED, BLOCK) >= goal, higher, cutoff)
    return cutoff


@triton.jit
def _gather_candidates(row, candidates, vocabulary, peak, temperature, bound, BLOCK: tl.constexpr):
    """Write the odds that reach `bound` side by side, and count them."""
    count, lowest = tl.zeros([], tl.int32), tl.maximum(bound.to(tl.int32, bitcast=True), 1)
    tl.debug_barrier()  # other warps may still be reading what this overwrites
    for first in range(0, vocabulary, BLOCK):
        token = first + tl.arange(0, BLOCK)
        odds = _odds(tl.load(row + token, token < vocabulary, -INF), peak, temperature)
        kept = (odds >= lowest).to(tl.int32)
        tl.store(candidates + count + tl.cumsum(kept, 0) - 1, odds, kept == 1)
        count += tl.sum(kept)
    tl.debug_barrier()
    return count


@triton.jit
def _nucleus_cutoff(row, candidates, vocabulary, peak, temperature, maxima, top_k, top_p, BLOCK: tl.constexpr):
    """The least odds that top-k, and then top-p, let through. `maxima` are the highest logits of disjoint parts."""
    cutoff, total = tl.zeros([], tl.int32), tl.zeros([], tl.int64)
    if top_k > 0:  # the k-th highest of the maxima is no higher than the k-th highest of all
        lane = tl.arange(0, BLOCK)
        tl.store(candidates + lane, _odds(maxima, peak, temperature), lane < vocabulary)
        tl.debug_barrier()
        bound = _find_cutoff(candidates, tl.minimum(vocabulary, BLOCK), top_k, False, BLOCK)
        least = bound.to(tl.float32, bitcast=True) * 0.99
    else:  # tokens below this hold, all together, at most half of what top-p leaves out
        total = _row_total(row, vocabulary, peak, temperature, cutoff, BLOCK)
        least = ((1 - top_p) * total.to(tl.float64)).to(tl.float32) * (0.5 / ONE) / vocabulary
    count = _gather_candidates(row, candidates, vocabulary, peak, temperature, least, BLOCK)
    if top_k > 0:
        cutoff = _find_cutoff(candidates, count, top_k, False, BLOCK)
        total = _candidate_total(candidates, count, cutoff, True, BLOCK)
    if top_p < 1:
        goal = tl.minimum(tl.ceil(top_p * total.to(tl.float64)).to(tl.int64), total)
        cutoff = _find_cutoff(candidates, count, goal, True, BLOCK)
    return cutoff


@triton.jit
def _draw(logits, settings, scratch, out, vocabulary, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64)
    row, own, lane = logits + index * vocabulary, settings + index * 5, tl.arange(0, BLOCK)
    maxima, places = tl.full([BLOCK], -INF, tl.float32), tl.zeros([BLOCK], tl.int32)
    for first in range(0, vocabulary, BLOCK):
        values = tl.load(row + first + lane, first + lane < vocabulary, -INF)
        places = tl.where(values > maxima, first + lane, places)
        maxima = tl.where(values > maxima, values, maxima)
    peak = tl.max(maxima)
    chosen = tl.min(tl.where(maxima == peak, places, vocabulary))

    temperature, top_k, top_p = tl.load(own).to(tl.float32), tl.load(own + 1).to(tl.int64), tl.load(own + 2)
    if (temperature > 0) & (tl.abs(peak) < INF):
        cutoff = tl.load(own + 3).to(tl.float32).to(tl.int32, bitcast=True)
        if (top_k > 0) | (top_p < 1):
            candidates = scratch + index * vocabulary
            nucleus = _nucleus_cutoff(row, candidates, vocabulary, peak, temperature, maxima, top_k, top_p, BLOCK)
            cutoff = tl.maximum(cutoff, nucleus)
        total = _row_total(row, vocabulary, peak, temperature, cutoff, BLOCK)
        target = tl.minimum((tl.load(own + 4) * total.to(tl.float64)).to(tl.int64), total - 1)
        start = 0
        while (target >= 0) & (start < vocabulary):
            odds = _odds(tl.load(row + start + lane, start + lane < vocabulary, -INF), peak, temperature)
            weights = _weights(odds, cutoff)
            held = tl.sum(weights)
            if target < held:
                chosen = start + tl.sum((tl.cumsum(weights, 0) <= target).to(tl.int32))
            target -= held
            start += BLOCK
    tl.store(out + index, chosen.to(tl.int64))


def draw(logits: Tensor, settings: Tensor, scratch: Tensor, out: Tensor) -> None:
    rows, vocabulary = logits.shape
    block = min(_BLOCK, padded(vocabulary))
    _draw[(rows,)](logits, settings, scratch, out, vocabulary, block, num_warps=max(1, block // 256))


def trial(kernels: SamplingKernels, device: torch.device, vocabulary: int, seed: int = 0) -> list[Tensor]:
    """Each kernel's result for seeded data, with every kind of row."""
    generator = torch.Generator().manual_seed(seed)
    kinds = [(0, 0, 1, 0), (1, 0, 1, 0), (2, 0, 1, 0.05), (1.5, 0, 0.8, 0), (3, 20, 1, 0), (2, 40, 0.7, 0.02)]
    rows = len(kinds)

    def integers(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=generator, dtype=torch.int32)

    drafts = integers(0, vocabulary, rows, MAX_DRAFT + 1)
    drafts[torch.arange(MAX_DRAFT + 1) >= torch.arange(rows)[:, None] * 3] = -1
    chances = torch.rand(rows, 1, generator=generator, dtype=torch.float64)
    data = [
        6 * torch.randn(rows, vocabulary, generator=generator),
        integers(-8, 8, 2, vocabulary).clamp(min=0),
        torch.tensor([[row % 3 - 1, 1.3, 0.2, -0.5] for row in range(rows)]),
        drafts,
        integers(-(2**31), 2**31 - 1, 2, cdiv(vocabulary, 32)),
        torch.arange(rows, dtype=torch.int32) % 3 - 1,
        torch.cat((torch.tensor(kinds, dtype=torch.float64), chances), dim=1),
    ]
    logits, counts, penalties, drafts, masks, mask_rows, settings = (tensor.to(device) for tensor in data)
    penalized, masked = torch.zeros_like(logits), logits.clone()
    tokens = logits.new_zeros(rows, dtype=torch.int64)
    kernels.penalize(logits, counts, penalties, drafts, penalized)
    kernels.mask(masked, masks, mask_rows)
    kernels.draw(logits, settings, torch.zeros_like(logits, dtype=torch.int32), tokens)
    return [penalized, masked, tokens]


def load_sampling_kernels(device: torch.device, vocabulary: int) -> SamplingKernels:
    """Each kernel that matches its twin on this device, at this vocabulary's size, and the twin of any other."""
    twins, passed = SamplingKernels(), {}
    wanted = trial(twins, device, vocabulary)

    def compare(kernels: SamplingKernels) -> None:
        torch.testing.assert_close(trial(kernels, device, vocabulary), wanted)

    for name, kernel in SamplingKernels(penalize, mask, draw)._asdict().items():
        if fault := find_fault(name, device, partial(compare, twins._replace(**{name: kernel}))):
            logger.warning("KERNEL CHECK FAILED: the slow reference replaces %s in sampling. %s", name, fault)
        else:
            passed[name] = kernel
    return twins._replace(**passed)
