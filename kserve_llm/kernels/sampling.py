"""The GPU sampler's kernels in plain torch: their specification, their test oracle, and their fallback.

None of them waits for the device. Probabilities are summed as integers, which add up alike in any order, so a row's
result does not depend on the other rows.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

ONE = 2.0**40  # the integer weight of a row's likeliest token
MAX_DRAFT = 15  # tokens in one sequence's draft
MAX_DRAFT_ROWS = 64  # rows in a step that has drafts
KERNEL_ROWS = 128  # rows that the kernels are given at once: about one for each multiprocessor
SORTED_ROWS = 8  # rows that are sorted at once, since a sort holds many copies of them
_SORT_COPIES = 21  # typical_p sorts twice, and holds this many copies at its peak


def max_sampled_rows(max_num_seqs: int) -> int:
    return max(max_num_seqs, MAX_DRAFT_ROWS)


def sampler_bytes(max_num_seqs: int, vocab_size: int) -> int:
    """The most that sampling holds on a GPU, with the logits and the penalties' counts."""
    rows = max_sampled_rows(max_num_seqs)
    lasting = rows + max_num_seqs + 2 * min(rows, KERNEL_ROWS) + rows // 32  # logits, counts, two slices and the masks
    temporary = KERNEL_ROWS + SORTED_ROWS * _SORT_COPIES  # a slice's logprobs in the graphs' pool, and sorts outside it
    return 4 * vocab_size * (lasting + temporary)


def penalize(logits: Tensor, counts: Tensor, penalties: Tensor, drafts: Tensor, out: Tensor) -> None:
    """Copy float32 `[rows, vocabulary]` to `out`, less each row's penalties.

    `counts` is int32 `[sequences, vocabulary]`: twice a token's count in the reply, plus 1 if the prompt has it.
    `penalties` is float32 `[rows, 4]`: a row of `counts` or -1, then the repetition, frequency and presence penalties.
    `drafts` is int32 `[rows, MAX_DRAFT + 1]`: tokens that count as part of the reply, and then -1.
    """
    for own, settings, draft, result in _slices(logits, penalties, drafts, out):
        slot, repetition, frequency, presence = settings.T[:, :, None]
        seen = counts.index_select(0, slot[:, 0].clamp(min=0).long())
        seen.scatter_add_(1, draft.clamp(min=0).long(), 2 * (draft >= 0).int())
        changed = torch.where(seen > 0, torch.where(own > 0, own / repetition, own * repetition), own)
        changed = torch.where(seen > 1, changed - ((seen >> 1) * frequency + presence), changed)
        result.copy_(torch.where(slot >= 0, changed, own))


def mask(logits: Tensor, masks: Tensor, mask_rows: Tensor) -> None:
    """Set the tokens whose bit is 0 to -inf. `masks` is int32 `[masks, words]`. A row names one of them, or -1."""
    shifts = torch.arange(32, dtype=torch.int32, device=logits.device)
    for own, index in _slices(logits, mask_rows):
        bits = (masks.index_select(0, index.clamp(min=0))[:, :, None] >> shifts & 1).flatten(1)[:, : own.shape[1]]
        own.masked_fill_((bits == 0) & (index[:, None] >= 0), -torch.inf)


def draw(logits: Tensor, settings: Tensor, scratch: Tensor, out: Tensor) -> None:
    """Write each row's token to the int64 `out`. A row that has no finite logit gets some token all the same.

    `settings` is float64 `[rows, 5]`: the temperature (0 is greedy), top_k (0 is off), top_p, min_p, and a uniform
    number that picks among the tokens which are left, in the order of their ids. Tokens that tie at a cut-off all stay.
    `scratch` is int32, of the logits' shape, and may be overwritten.
    """
    for own, values, result in _slices(logits, settings, out):
        temperature, top_k, top_p, min_p, uniform = values.T[:, :, None]
        own = own.nan_to_num(-torch.inf, torch.inf, -torch.inf)
        peak, best = own.amax(-1, keepdim=True), own.argmax(-1, keepdim=True)
        odds = ((own - peak) / temperature.float()).exp_().nan_to_num_(0.0)
        ordered = odds.sort(descending=True).values
        last = torch.where(top_k > 0, top_k.long(), own.shape[1]).clamp(max=own.shape[1]) - 1
        sums = _sums(ordered, ordered.gather(1, last))
        goal = (top_p * sums[:, -1:]).ceil().long().minimum(sums[:, -1:])
        sums = _sums(odds, ordered.gather(1, torch.searchsorted(sums, goal)).maximum(min_p.float()))
        target = (uniform * sums[:, -1:]).long().minimum(sums[:, -1:] - 1)
        picked = torch.searchsorted(sums, target, right=True)
        result.copy_(torch.where((temperature > 0) & peak.isfinite(), picked, best)[:, 0])


def _sums(odds: Tensor, cutoff: Tensor) -> Tensor:
    """Running sums of the weights of the tokens that reach the cut-off."""
    return torch.where(odds >= cutoff, odds * ONE, 0.0).long().cumsum(-1)


def _slices(*tensors: Tensor) -> "zip[tuple[Tensor, ...]]":
    return zip(*(tensor.split(SORTED_ROWS) for tensor in tensors), strict=True)


class SamplingKernels(NamedTuple):
    """One implementation of each of the sampler's kernels."""

    penalize: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], None] = penalize
    mask: Callable[[Tensor, Tensor, Tensor], None] = mask
    draw: Callable[[Tensor, Tensor, Tensor, Tensor], None] = draw
