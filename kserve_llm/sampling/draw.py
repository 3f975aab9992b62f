"""The draw. A row's token depends on its logits, its settings and (seed, choice, position), and on nothing else.

Probabilities are summed as integers, whose sums come out the same in any order and so in any batch. A GPU
comes here only for typical_p: `kernels/sampling.py` has its draw.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kserve_llm.parameters import Sampling
from kserve_llm.runtime.upload import upload
from kserve_llm.sampling.rows import Row

_ONE = 2.0**40
_GREEDY_BELOW = 1e-5
_GREEDY, _UNSORTED = -1, 0
_WIDTHS = (64, 1024)  # how many of the likeliest tokens to sort, where that is enough
_RUN = 64  # tokens that one maximum stands for


def uniforms(rows: Sequence[Row]) -> NDArray[np.float64]:
    """SplitMix64's mixer over each row's key."""
    state = np.zeros(len(rows), np.uint64)
    for part in np.array([(row.sampling.seed % 2**64, row.choice, row.position) for row in rows], np.uint64).T:
        state = (state ^ part) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return (state >> np.uint64(11)) * 2.0**-53


def top(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk`, several times quicker on a CPU: the highest values lie in the runs with the highest maxima."""
    rows, width = logits.shape
    if logits.is_cuda or width % _RUN or width < 4 * count * _RUN:
        values, ids = logits.topk(min(count, width))
        return values, ids
    runs = logits.view(rows, -1, _RUN).amax(-1).topk(count).indices
    ids = (runs[:, :, None] * _RUN + torch.arange(_RUN)).flatten(1)
    values, places = logits.gather(1, ids).topk(count)
    return values, ids.gather(1, places)


def draw(logits: Tensor, rows: Sequence[Row]) -> Tensor:
    groups: defaultdict[int, list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        groups[_width(row.sampling, logits)].append(index)
    if len(groups) == 1:
        return _draw_alike(logits, rows, *groups)
    tokens = logits.new_empty(len(rows), dtype=torch.int64)
    for width, members in groups.items():
        where = upload(members, np.int64, logits.device)
        tokens[where] = _draw_alike(logits[where], [rows[index] for index in members], width)
    return tokens


def is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < _GREEDY_BELOW or sampling.top_k == 1 or sampling.top_p == 0


def _width(sampling: Sampling, logits: Tensor) -> int:
    if is_greedy(sampling):
        return _GREEDY
    if sampling.top_k:
        return next((width for width in _WIDTHS if sampling.top_k <= width), logits.shape[1])
    if sampling.top_p == 1:
        return _UNSORTED if sampling.typical_p == 1 else logits.shape[1]
    # Learning that a nucleus needs more would make a GPU wait, and it sorts quickly.
    return logits.shape[1] if logits.is_cuda else _WIDTHS[-1]


def _draw_alike(logits: Tensor, rows: Sequence[Row], width: int) -> Tensor:
    if width == _GREEDY:
        return torch.from_numpy(logits.numpy().argmax(-1))
    vocabulary, settings = logits.shape[1], [row.sampling for row in rows]
    table = [(each.temperature, each.top_k or vocabulary, each.top_p, each.min_p, each.typical_p) for each in settings]
    columns = upload(np.column_stack((table, uniforms(rows))), np.float64, logits.device).T[:, :, None]
    temperature, top_k, top_p, min_p, typical_p, uniform = columns
    temperature = temperature.float()
    if width == _UNSORTED:
        weights = _weights(logits, temperature)
        if any(each.min_p for each in settings):
            weights *= weights >= min_p * weights.amax(-1, keepdim=True)
        return _pick(weights, uniform)[:, 0]

    values, ids = top(logits, width)
    ranks = torch.arange(values.shape[1], device=logits.device)
    weights = _weights(values.masked_fill(ranks >= top_k, -torch.inf), temperature)
    total, short = weights.sum(-1, keepdim=True), []
    if width < vocabulary and (whole := [index for index, each in enumerate(settings) if not each.top_k]):
        everything = _weights(logits[whole], temperature[whole])
        weights[whole], total[whole] = everything.gather(1, ids[whole]), everything.sum(-1, keepdim=True)
        short = (weights.sum(-1, keepdim=True) < top_p * total)[:, 0].nonzero()[:, 0].tolist()
    weights *= (weights.cumsum(-1) - weights < top_p * total) & (weights >= min_p * weights[:, :1])
    if any(each.typical_p < 1 for each in settings):
        weights *= _typical(weights, typical_p)
    tokens = ids.gather(1, _pick(weights, uniform))[:, 0]
    if short:
        tokens[short] = _draw_alike(logits[short], [rows[index] for index in short], vocabulary)
    return tokens


def _weights(logits: Tensor, temperature: Tensor) -> Tensor:
    return (logits / temperature).softmax(-1).mul_(_ONE).nan_to_num_().long()


def _pick(weights: Tensor, uniform: Tensor) -> Tensor:
    sums = weights.cumsum(-1)
    targets = (uniform * sums[:, -1:]).long().minimum(sums[:, -1:] - 1)
    return torch.searchsorted(sums, targets, right=True)


def _typical(weights: Tensor, mass: Tensor) -> Tensor:
    """Whether each token is among those whose surprise is nearest the entropy, and which together hold `mass`."""
    total = weights.sum(-1, keepdim=True)
    surprise = -weights.float().log().log_softmax(-1)
    entropy = (weights * surprise.nan_to_num(posinf=0)).long().sum(-1, keepdim=True) / total
    order = (surprise - entropy).abs().argsort(dim=-1, stable=True)
    ordered = weights.gather(1, order)
    kept = ordered.cumsum(-1) - ordered < (mass * total).clamp_min(1)
    return torch.empty_like(kept).scatter_(1, order, kept)
