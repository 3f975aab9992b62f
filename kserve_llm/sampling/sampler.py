"""From a forward pass's states to scored tokens. The work stays on the device, and one copy comes back."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from kserve_llm.runtime.runner import LocalRunner
from kserve_llm.runtime.upload import upload
from kserve_llm.sampling.adjust import adjust
from kserve_llm.sampling.draw import draw, top
from kserve_llm.sampling.rows import Row
from kserve_llm.types import LOGPROB_FLOOR, ScoredToken

SCORED_AT_ONCE = 32  # rows whose logprobs are all in memory, for a prompt or for alternatives


class Scores:
    """Tokens with their logprobs, on their way to the host."""

    def __init__(self, chosen: Tensor, alternatives: Sequence[int], logprobs_of: Callable[[Tensor], Tensor]) -> None:
        """`chosen` is float64 `[rows, 2]`: each token and its logprob. `logprobs_of` gives whole rows, by index."""
        self.chosen, self._alternatives = chosen, list(alternatives)
        table = chosen[:, None]
        if most := max(alternatives):
            table = torch.cat((table, table.new_zeros(len(table), most, 2)), dim=1)
        # Each count apart, or the order of ties would depend on what the neighbours asked for.
        for count in set(alternatives) - {0}:
            members = [index for index, each in enumerate(alternatives) if each == count]
            for where in upload(members, np.int64, chosen.device).split(SCORED_AT_ONCE):
                values, ids = top(logprobs_of(where), count)
                table[where, 1 : 1 + ids.shape[1]] = torch.stack((ids.double(), values.double()), dim=-1)
            for index in members:
                self._alternatives[index] = ids.shape[1]  # a vocabulary may have fewer
        self._table = table.to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream(chosen.device).record_event() if chosen.is_cuda else None

    def result(self) -> list[ScoredToken | None]:
        """None where the logits held NaN, or left no token to draw."""
        if self._copied is not None:
            self._copied.synchronize()
        table = np.maximum(self._table.numpy(), LOGPROB_FLOOR)
        results: list[ScoredToken | None] = []
        for index, ((token, logprob), count) in enumerate(zip(table[:, 0].tolist(), self._alternatives, strict=True)):
            others = [(int(other), value) for other, value in table[index, 1 : 1 + count].tolist()] if count else ()
            results.append(None if math.isnan(logprob) else ScoredToken(int(token), logprob, tuple(others)))
        return results


class Sampler:
    """Samples on a CPU, where it pays to touch only the tokens that a row's settings name."""

    def __init__(self, runner: LocalRunner, run_ahead: bool) -> None:
        self._runner, self._run_ahead = runner, run_ahead

    def sample(self, states: Tensor, rows: Sequence[Row]) -> Scores:
        states = states if len(rows) == len(states) else states[[row.state for row in rows]]
        scores = sample(self._runner.logits(states, [row.adapter for row in rows]), rows)
        if self._run_ahead:
            accept_drafts(scores.chosen[:, 0].long(), torch.tensor(next_draft_tokens(rows)), self._runner.sampled)
        return scores


def sample(logits: Tensor, rows: Sequence[Row]) -> Scores:
    """Overwrites `logits`. The logprobs are the model's own, before any adjustment."""
    logprobs = logits.log_softmax(-1)
    adjust(logits, rows)
    chosen = score_draws(draw(logits, rows), logprobs, logits)
    return Scores(chosen, [row.sampling.top_logprobs for row in rows], logprobs.__getitem__)


def score(logits: Tensor, tokens: Sequence[int], alternatives: int) -> Scores:
    """The logprobs of tokens that are already known."""
    logprobs, ids = logits.log_softmax(-1), upload(tokens, np.int64, logits.device)[:, None]
    chosen = torch.cat((ids.double(), logprobs.gather(1, ids).double()), dim=1)
    return Scores(chosen, [alternatives] * len(tokens), logprobs.__getitem__)


def score_draws(tokens: Tensor, logprobs: Tensor, adjusted: Tensor) -> Tensor:
    """Each token beside its logprob, or beside NaN where its adjusted logit shows that nothing could be drawn."""
    ids = tokens[:, None]
    own = logprobs.gather(1, ids).where(adjusted.gather(1, ids).abs_() < torch.inf, torch.nan)
    return torch.cat((ids.double(), own), dim=1)


def next_draft_tokens(rows: Sequence[Row]) -> list[int]:
    """What each row must draw for the row after it to count. It is -1 in a sequence's last row."""
    return [row.draft[-1] if row.draft else -1 for row in rows[1:]] + [-1]


def accept_drafts(tokens: Tensor, expected: Tensor, sampled: Tensor) -> Tensor:
    """Fill a runner's `sampled`. Returns for each row the first one from there on that did not draw as expected."""
    rows = torch.arange(len(tokens), device=tokens.device)
    stops = rows.masked_fill(tokens == expected, len(rows)).flip(0).cummin(0).values.flip(0)
    sampled[: len(rows)] = torch.stack((tokens[stops], stops - rows), dim=1)
    return stops
