"""What a request changes in the logits before the draw: penalties, biases, processors, then masks."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kserve_llm.errors import GenerationFailed
from kserve_llm.runtime.upload import upload
from kserve_llm.sampling.rows import Row

_Entries = list[tuple[int, Any, Any]]  # a row, its tokens, and a value for all of them or for each


def adjust(logits: Tensor, rows: Sequence[Row]) -> None:
    """In place, on a CPU. Masks come last, so that nothing can bring back a token that a grammar forbids."""
    _penalize(logits, rows)
    customize(logits, rows)
    if masks := grammar_masks(rows):
        _mask(logits, masks)


def _penalize(logits: Tensor, rows: Sequence[Row]) -> None:
    factors: _Entries = []
    penalties: _Entries = []
    for index, row in enumerate(rows):
        if row.history is not None:
            sampling = row.sampling
            reply = row.history.reply + Counter(row.draft) if row.draft else row.history.reply
            tokens, counts = _array(reply), _array(reply.values())
            if sampling.repetition_penalty != 1:  # a token that is listed twice gets the same result twice
                factors.append((index, np.concatenate((row.history.prompt, tokens)), sampling.repetition_penalty))
            penalties.append((index, tokens, counts * sampling.frequency_penalty + sampling.presence_penalty))
    flat = logits.view(-1)
    if factors:
        where, factor = _flatten(factors, logits)
        seen = flat[where]
        flat[where] = torch.where(seen > 0, seen / factor, seen * factor)
    if penalties:
        where, penalty = _flatten(penalties, logits)
        flat[where] -= penalty


def is_custom(row: Row) -> bool:
    """Whether `customize` may change the row."""
    return bool(row.sampling.logit_bias or row.processors or row.banned or row.position < row.sampling.min_tokens)


def customize(logits: Tensor, rows: Sequence[Row]) -> None:
    """What few requests ask for, on any device: biases, processors, then bans."""
    biases: _Entries = []
    bans: _Entries = []
    for index, row in enumerate(rows):
        sampling, banned = row.sampling, row.banned
        if sampling.logit_bias:
            biases.append((index, _array(sampling.logit_bias), list(sampling.logit_bias.values())))
        if row.position < sampling.min_tokens and row.mask is None:
            banned |= sampling.stop_token_ids | (frozenset() if sampling.ignore_eos else row.eos_token_ids)
        if banned:
            bans.append((index, _array(banned), -np.inf))
    flat = logits.view(-1)
    if biases:
        where, bias = _flatten(biases, logits)
        flat[where] += bias
    for index, row in enumerate(rows):
        if row.processors is not None:
            try:
                logits[index] = row.processors.apply(logits[index].clone())  # a view would expose the neighbours
            except GenerationFailed as error:
                row.error = str(error)
    if bans:
        where, ban = _flatten(bans, logits)
        flat[where] = ban


def grammar_masks(rows: Sequence[Row]) -> dict[int, NDArray[np.int32]]:
    """The masks by row, less the tokens that would end a reply too soon."""
    masks = {}
    for index, row in enumerate(rows):
        if row.mask is None:
            continue
        if row.position < row.sampling.min_tokens:
            masks[index] = _without(row.mask, row.sampling.stop_token_ids | row.eos_token_ids)
        else:  # only EOS ends a grammar, so there `ignore_eos` can put the end off, but not pass it
            masks[index] = _without(row.mask, row.eos_token_ids) if row.sampling.ignore_eos else row.mask
    return masks


def _array(values: Iterable[int]) -> NDArray[np.int64]:
    return np.fromiter(values, np.int64)


def _flatten(entries: _Entries, logits: Tensor) -> tuple[Tensor, Tensor]:
    where = np.concatenate([tokens + index * logits.shape[1] for index, tokens, _ in entries])
    values = np.concatenate([np.broadcast_to(value, len(tokens)) for _, tokens, value in entries])
    return upload(where, np.int64, logits.device), upload(values, np.float32, logits.device)


def _without(mask: NDArray[np.int32], tokens: frozenset[int]) -> NDArray[np.int32]:
    """The mask less these tokens, unless the grammar allows nothing else."""
    rest = mask.copy()
    for token in tokens:
        rest.view(np.uint8)[token >> 3] &= 0xFF ^ (1 << (token & 7))
    return rest if rest.any() else mask


def _mask(logits: Tensor, masks: dict[int, NDArray[np.int32]]) -> None:
    device, width = logits.device, logits.shape[1]
    octets = upload(np.stack(list(masks.values())).view(np.uint8), np.int32, device)
    bits = torch.arange(256, device=device)[:, None] >> torch.arange(8, device=device) & 1
    shifts = torch.embedding(torch.where(bits == 1, 0.0, -torch.inf), octets).flatten(1)[:, :width]
    logits.index_add_(0, upload(list(masks), np.int64, device), shifts)
