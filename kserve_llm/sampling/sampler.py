"""From logits to scored tokens. The work stays on the device, and one copy comes back."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kserve_llm.sampling.adjust import adjust
from kserve_llm.sampling.draw import draw, top
from kserve_llm.sampling.rows import Row, upload
from kserve_llm.types import LOGPROB_FLOOR, ScoredToken


class Scores:
    """Tokens with their logprobs, on their way to the host."""

    def __init__(self, logprobs: Tensor, tokens: Tensor, alternatives: Sequence[int], valid: Tensor | None) -> None:
        self.tokens = tokens
        self._alternatives = [min(count, logprobs.shape[1]) for count in alternatives]
        table = logprobs.new_zeros((len(tokens), 1 + max(self._alternatives), 2), dtype=torch.float64)
        own = logprobs.gather(1, tokens[:, None])[:, 0]
        table[:, 0, 0], table[:, 0, 1] = tokens, own if valid is None else own.where(valid, torch.nan)
        # Each count apart, or the order of ties would depend on what the neighbours asked for.
        for count in set(self._alternatives) - {0}:
            members = [index for index, each in enumerate(self._alternatives) if each == count]
            where = upload(members, np.int64, tokens.device)
            values, ids = top(logprobs[where], count)
            table[where, 1 : 1 + count] = torch.stack((ids.double(), values.double()), dim=-1)
        self._table = table.clamp_min_(LOGPROB_FLOOR).to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream(tokens.device).record_event() if tokens.is_cuda else None

    def result(self) -> list[ScoredToken | None]:
        """None where the logits held NaN, or left no token to draw."""
        if self._copied is not None:
            self._copied.synchronize()
        return [
            None
            if math.isnan(logprob)
            else ScoredToken(int(token), logprob, tuple([(int(other), value) for other, value in others[:count]]))
            for ((token, logprob), *others), count in zip(self._table.tolist(), self._alternatives, strict=True)
        ]


def sample(logits: Tensor, rows: Sequence[Row], eos_token_ids: frozenset[int]) -> Scores:
    """Overwrites `logits`. The logprobs are the model's own, before any adjustment."""
    logprobs = logits.log_softmax(-1)
    adjust(logits, rows, eos_token_ids)
    tokens = draw(logits, rows)
    valid = logits.gather(1, tokens[:, None])[:, 0].isfinite()
    return Scores(logprobs, tokens, [row.sampling.top_logprobs for row in rows], valid)


def score(logits: Tensor, tokens: Sequence[int], alternatives: int) -> Scores:
    """The logprobs of tokens that are already known."""
    return Scores(logits.log_softmax(-1), upload(tokens, np.int64, logits.device), [alternatives] * len(tokens), None)
