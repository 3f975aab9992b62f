"""Drafts from a small model, for as long as they are likely to gain more time than they take."""

import logging
import math
from collections import defaultdict, deque
from dataclasses import dataclass, field
from time import perf_counter

import torch

from kserve_llm.engine.cache import CacheManager
from kserve_llm.engine.sequence import Sequence
from kserve_llm.models.batch import Batch, BatchEntry
from kserve_llm.runtime.runner import LocalRunner
from kserve_llm.sampling.sampler import Scores
from kserve_llm.types import BLOCK_SIZE, ModelInfo, ScoredToken

logger = logging.getLogger(__name__)

_ROW_PRICE = 0.1  # the tokens that must be expected of one more row in the model's step
_STEP_PRICE = 1.4  # and those that must be expected of as much time as that step takes
_READING_SHARE = 0.5  # of a step's time, that the draft model may spend on text that it has not read yet
_READING_PAYS = 4  # tokens that a reply must have left for each step's time that this reading takes
_MEMORY = 0.08  # the weight of the latest guess in a sequence's averages
_RECOVERY = 0.002  # how much of its doubt a sequence loses with a token that was not guessed, so that it tries again
_TIMINGS = 16  # the latest passes and steps, whose times give a pass's cost
_STALE_AFTER = 512  # steps without a pass, after which those times are taken again
_HOPEFUL_COST = 0.2  # until then it is taken to be at most this, so that every draft model is tried


@dataclass(slots=True)
class _Reader:
    """How far the draft model has followed a sequence, and how well."""

    read: int = 0  # positions in its cache that hold the sequence's own tokens
    reported: int = 0  # blocks that its runner was told of
    marked: int = 0  # leading blocks that others know it has read
    judged: int = 0  # the position of the first of `guesses`
    guesses: list[tuple[int, float]] = field(default_factory=list)  # each with the probability that it was given
    hit_rate: float = 0.7
    confidence: float = 0.7  # their mean probability. Sampling, grammars and adapters set it apart from the hit rate

    def judge(self, sequence: Sequence) -> None:
        """Learn from the tokens that came, and keep the cache of the guesses that were right. The last has none."""
        came, hits = sequence.tokens[self.judged :], 0
        for token, (guess, probability) in zip(came, self.guesses, strict=False):
            self.hit_rate += ((token == guess) - self.hit_rate) * _MEMORY
            self.confidence += (probability - self.confidence) * _MEMORY
            if token != guess:
                break
            hits += 1
        if self.guesses:
            self.read = min(self.judged + min(hits, len(self.guesses) - 1), len(sequence.tokens) - 1)
        elif self.judged:
            self.hit_rate = 1 - (1 - self.hit_rate) * (1 - _RECOVERY) ** len(came)
        self.judged, self.guesses = len(sequence.tokens), []


class DraftModel:
    """Guesses a token a pass, for all the sequences of a step at once, and stops where it grows unsure.

    It uses the sequences' own slots and block tables, over a cache of its own. It reads a prompt only once its reply is
    worth drafting for, and then a piece a step, so a busy server spends nothing on it.
    """

    def __init__(self, runner: LocalRunner, model: ModelInfo, cache: CacheManager) -> None:
        self._runner, self._cache, self._vocab_size = runner, cache, model.vocab_size
        self._size = runner.info.weight_bytes / model.weight_bytes
        self._readers = defaultdict[int, _Reader](_Reader)
        self._pass_seconds, self._step_seconds = deque[float](maxlen=_TIMINGS), deque[float](maxlen=_TIMINGS)
        self._step_began: float | None = None
        self._idle_steps = 0
        self._broken = False
        self.wants_tokens = False  # whether the step that was just planned should be read before the next is

    @property
    def cost(self) -> float:
        """A pass's time as a share of a step's. Sizes are a poor guide on a GPU, so they serve only at first."""
        if min(len(self._pass_seconds), len(self._step_seconds)) < _TIMINGS // 4:
            return min(self._size, _HOPEFUL_COST)
        return min(self._pass_seconds) / min(self._step_seconds)  # noise only ever adds time

    def drafts(self, rooms: dict[Sequence, int], sequences: int, cheap_rows: int) -> dict[Sequence, list[int]]:
        """For some of a step's `sequences`, each up to its room. `cheap_rows` take about as long as a step of one."""
        if self._broken:
            return {}
        try:
            return self._drafts(rooms, sequences, cheap_rows / self._size)
        except Exception:
            logger.exception("THE DRAFT MODEL IS OFF, which is slower, because a pass of it failed")
            self._broken = True
            return {}

    def end_step(self) -> None:
        self._idle_steps += 1
        if self._step_began is not None:
            self._step_seconds.append(perf_counter() - self._step_began)
            self._idle_steps = 0
        elif self._idle_steps == _STALE_AFTER:
            self._pass_seconds.clear()
        self._step_began, self.wants_tokens = None, False

    def release(self, sequence_id: int) -> None:
        self._readers.pop(sequence_id, None)

    def _drafts(self, rooms: dict[Sequence, int], sequences: int, read_in_a_step: float) -> dict[Sequence, list[int]]:
        limit = self._runner.info.max_model_len
        rooms = {one: min(room, limit - one.length) for one, room in rooms.items()}
        # Of each sequence that goes on, the chance that all of its draft so far is right.
        chances = {one: 1.0 for one, room in rooms.items() if room > 0 and self._follows(one, read_in_a_step)}
        drafts = defaultdict[Sequence, list[int]](list)
        while chances := self._worth_a_pass(chances, sequences):
            self.wants_tokens = True
            known = [one for one in chances if one.pending_row is None]
            fitting = [one for one in known if self._cache.grow(one, len(one.tokens) + len(drafts[one]) + 1)]
            before, chances = chances, {}
            for one, guess in self._pass(fitting, int(read_in_a_step * _READING_SHARE)).items():
                reader, probability = self._readers[one.job.id], math.exp(guess.logprob)
                reader.guesses.append((guess.id, probability))
                chance = before[one] * min(1, probability * reader.hit_rate / reader.confidence)
                if chance >= _ROW_PRICE:
                    drafts[one].append(guess.id)
                    if len(drafts[one]) < rooms[one]:
                        chances[one] = chance
        return {one: draft for one, draft in drafts.items() if draft}

    def _follows(self, sequence: Sequence, read_in_a_step: float) -> bool:
        """Take in its new tokens, and say whether enough of its reply is left to pay for reading them."""
        reader = self._readers[sequence.job.id]
        reader.judge(sequence)
        first = reader.read // BLOCK_SIZE
        reader.read = max(reader.read, self._cache.drafted_blocks(sequence, first) * BLOCK_SIZE)
        steps = (len(sequence.tokens) - reader.read) / read_in_a_step
        return steps * _READING_PAYS <= sequence.sampling.max_tokens - sequence.generated

    def _worth_a_pass(self, chances: dict[Sequence, float], sequences: int) -> dict[Sequence, float]:
        """Those that another token is likely to help, if together they pay for holding up the whole step."""
        gains = {one: chance * self._readers[one.job.id].hit_rate - _ROW_PRICE for one, chance in chances.items()}
        gains = {one: gain for one, gain in gains.items() if gain > 0}
        return (
            {one: chances[one] for one in gains} if sum(gains.values()) >= self.cost * _STEP_PRICE * sequences else {}
        )

    def _pass(self, sequences: list[Sequence], budget: int) -> dict[Sequence, ScoredToken]:
        """Read on, the nearest to its end first, and guess the next token of each that gets there."""
        began, info = perf_counter(), self._runner.info
        budget = min(info.max_num_batched_tokens, max(budget, 2 * len(sequences)))
        entries: dict[Sequence, BatchEntry] = {}
        for one in sorted(sequences, key=lambda one: len(one.tokens) - self._readers[one.job.id].read):
            if budget:
                entries[one] = entry = self._entry(one, budget)
                budget -= len(entry.tokens)
        if not entries:
            return {}
        states = self._runner.forward(Batch.build([*entries.values()]))
        guessing = [one for one, entry in entries.items() if entry.scored]
        if not guessing:
            return {}
        logprobs = self._runner.logits(states, [None] * len(guessing))[:, : self._vocab_size].log_softmax(-1)
        best, tokens = logprobs.max(-1)
        chosen = torch.stack((tokens.double(), best.double()), dim=1)
        guesses = Scores(chosen, [0] * len(guessing), logprobs.__getitem__).result()
        self._step_began = perf_counter()
        if all(len(entry.tokens) <= 2 for entry in entries.values()):
            self._pass_seconds.append(self._step_began - began)
        return {one: guess for one, guess in zip(guessing, guesses, strict=True) if guess is not None}

    def _entry(self, sequence: Sequence, budget: int) -> BatchEntry:
        reader, last_id = self._readers[sequence.job.id], self._runner.info.vocab_size - 1
        if reader.guesses:
            start, tokens = reader.read + len(reader.guesses) - 1, [reader.guesses[-1][0]]
        else:  # the model may have more ids, as padding or from an adapter
            start, tokens = reader.read, [min(each, last_id) for each in sequence.tokens[reader.read :][:budget]]
            reader.read += len(tokens)
        self._cache.mark_drafted(sequence, reader.marked, full := reader.read // BLOCK_SIZE)
        old, table = reader.reported, self._cache.table(sequence)
        reader.marked, reader.reported = full, len(table)
        scored = [len(tokens) - 1] if reader.read == len(sequence.tokens) else []
        return BatchEntry(sequence.job.id, tokens, start, table[old:], scored, slot=sequence.slot, old_blocks=old)
