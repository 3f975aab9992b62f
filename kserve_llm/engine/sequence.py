"""A job in progress."""

import time
from array import array
from concurrent.futures import Future

from kserve_llm.engine.speculate import Drafter
from kserve_llm.sampling.grammar import GrammarMatcher
from kserve_llm.sampling.processors import ProcessorList
from kserve_llm.sampling.rows import History
from kserve_llm.types import FinishReason, Job, ScoredToken, Start


class Sequence:
    """A job's tokens and state. Some tokens are known and fewer are computed, and steps close the gap."""

    def __init__(self, job: Job, rope_switch: int | None) -> None:
        self.job, self.sampling = job, job.sampling
        self.tokens = array("i", job.prompt)
        self.prompt_length = len(job.prompt)
        self.pending_row: int | None = None  # its latest token's place among those that the host has yet to read
        self.computed = 0
        self.priority = 0  # its place in the queue, lowest first
        self.running = self.done = False
        self.long_rope = rope_switch is not None and self.prompt_length > rope_switch

        sampling = job.sampling
        penalized = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
        self.history = History(job.prompt) if penalized else None
        self.matcher: Future[GrammarMatcher] | None = None
        self.processors: ProcessorList | None = None
        self.drafter: Drafter | None = None
        self.prompt_scores: list[ScoredToken] | None = None if sampling.prompt_logprobs is None else []

        self._rope_switch = rope_switch
        self.submitted = time.monotonic()
        self.start: Start | None = None

    @property
    def length(self) -> int:
        return len(self.tokens) + (self.pending_row is not None)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def needs_long_rope(self) -> bool:
        return self._rope_switch is not None and self.length > self._rope_switch

    @property
    def room_for_drafts(self) -> int:
        room = self.sampling.max_tokens - self.generated - 1
        if self._rope_switch is not None and not self.long_rope:
            room = min(room, self._rope_switch - self.length)
        return room

    @property
    def skippable_tokens(self) -> int:
        """How many may come from the cache: not those whose logits are still wanted."""
        if self.prompt_scores is not None and len(self.prompt_scores) < self.prompt_length - 1:
            return len(self.prompt_scores)
        return len(self.tokens) - 1

    def accept(self, token: int, eos_token_ids: frozenset[int]) -> FinishReason | None:
        """Take a sampled token, and say whether it ends the reply."""
        sampling = self.sampling
        self.tokens.append(token)
        if self.processors is not None:
            self.processors.accept(token)
        if token in eos_token_ids and (self.matcher is not None or not sampling.ignore_eos):
            return FinishReason.EOS_TOKEN
        if token in sampling.stop_token_ids:
            return FinishReason.STOP_SEQUENCE
        if self.generated >= sampling.max_tokens:
            return FinishReason.LENGTH
        if self.matcher is not None:
            self.matcher.result().accept(token)
        if self.history is not None:
            self.history.reply[token] += 1
        if self.drafter is not None:
            self.drafter.observe(token)
        return None
