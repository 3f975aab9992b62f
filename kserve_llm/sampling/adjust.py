"""What a request changes in the logits before the draw: penalties, biases, processors, then masks."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kserve_llm.errors import GenerationFailed
from kserve_llm.sampling.rows import Row, upload

_Entries = list[tuple[int, Any, Any]]  # a row, its tokens, and a value for all of them or for each


def adjust(logits: Tensor, rows: Sequence[Row], eos_token_ids: frozenset[int]) -> None:
    """In place. Masks come last, so that nothing can bring back a token that a grammar forbids."""
    factors: _Entries = []
    penalties: _Entries = []
    biases: _Entries = []
    bans: _Entries = []
    masks: dict[int, NDArray[np.int32]] = {}
    for index, row in enumerate(rows):
        sampling = row.sampling
        if row.history is not None:
            reply = row.history.reply + Counter(row.draft) if row.draft else row.history.reply
            tokens, counts = _array(reply), _array(reply.values())
            if sampling.repetition_penalty != 1:  # a token that is listed twice gets the same result twice
                factors.append((index, np.concatenate((row.history.prompt, tokens)), sampling.repetition_penalty))
            penalties.append((index, tokens, counts * sampling.frequency_penalty + sampling.presence_penalty))
        if sampling.logit_bias:
            biases.append((index, _array(sampling.logit_bias), list(sampling.logit_bias.values())))
        early = row.position < sampling.min_tokens
        banned = sampling.stop_token_ids if early else frozenset()
        if row.mask is not None:
            # Only EOS ends a grammar, so there `ignore_eos` can put the end off, but not pass it.
            masks[index] = _without(row.mask, banned | eos_token_ids) if early or sampling.ignore_eos else row.mask
        elif early:
            bans.append((index, _array(banned if sampling.ignore_eos else banned | eos_token_ids), -np.inf))

    flat = logits.view(-1)
    if factors:
        where, factor = _flatten(factors, logits)
        seen = flat[where]
        flat[where] = torch.where(seen > 0, seen / factor, seen * factor)
    if penalties:
        where, penalty = _flatten(penalties, logits)
        flat[where] -= penalty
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
    if masks:
        _mask(logits, masks)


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
