"""A job in progress."""

import time
from array import array
from collections.abc import Iterable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from kserve_llm.engine.guide import Guide
from kserve_llm.engine.images.prompt import PromptImages
from kserve_llm.engine.speculate import Drafter
from kserve_llm.sampling.processors import ProcessorList
from kserve_llm.sampling.rows import BadWords, History, Row
from kserve_llm.types import BLOCK_SIZE, FinishReason, Job, ModelInfo, ScoredToken, Start


class Prompt:
    """What the choices of one prompt have in common, so that work in proportion to its length is done once."""

    def __init__(self, job: Job) -> None:
        self.tokens = array("i", job.prompt)
        self.hashes: dict[object, list[bytes]] = {}  # of its full blocks, for the cache
        self.looked_up = False
        self.bad_words = BadWords(job.bad_words) if job.bad_words else None

    @cached_property
    def distinct(self) -> NDArray[np.int32]:
        return np.unique(self.tokens)


class Sequence:
    """A job's tokens and state. Some tokens are known and fewer are computed, and steps close the gap."""

    def __init__(self, job: Job, info: ModelInfo, prompt: Prompt) -> None:
        self.job, self.sampling, self.prompt = job, job.sampling, prompt
        self.tokens = prompt.tokens  # copied when it first grows
        self.prompt_length = len(job.prompt)
        self.images = PromptImages(job.images) if job.images else None
        # A step in flight may have sampled for it: from this row on, one token and up to all of that step's draft.
        self.pending_row: int | None = None
        self.pending_draft: list[int] = []
        self.computed = 0  # without the pending draft
        self.slot: int | None = None  # while it runs: its row in the device's tables
        self.done = False
        self._rope_switch = info.rope_switch
        self.long_rope = self.needs_long_rope

        sampling = job.sampling
        penalized = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
        self.history = History([] if info.encoder_len else prompt.distinct) if penalized else None
        self._eos_token_ids = info.eos_token_ids if job.eos_token_ids is None else job.eos_token_ids
        self._bad_words = prompt.bad_words
        self.guide: Guide | None = None
        self.processors: ProcessorList | None = None
        self.drafter: Drafter | None = None
        self.prompt_scores: list[ScoredToken] | None = None if sampling.prompt_logprobs is None else []

        self.submitted = time.monotonic()
        self.start: Start | None = None

    @property
    def length(self) -> int:
        """The least that it can be, once the step in flight is read."""
        return len(self.tokens) + (self.pending_row is not None)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def awaits_images(self) -> bool:
        return self.images is not None and bool(self.images.missing)

    @property
    def is_ready(self) -> bool:
        """For a slot."""
        return self.pending_row is None and not self.awaits_mask and not self.awaits_images

    @property
    def awaits_mask(self) -> bool:
        """Behind a step in flight, the mask is yet to be computed, and only a quick one will be there in time."""
        if (guide := self.guide) is None:
            return False
        return guide.mask is None if self.pending_row is None else not guide.is_quick

    @property
    def needs_long_rope(self) -> bool:
        return self._rope_switch is not None and self.length > self._rope_switch

    @property
    def room_for_drafts(self) -> int:
        """It stops short of LongRoPE's switch, so that `needs_long_rope` never depends on a pending draft."""
        if self.guide is not None and not self.guide.is_quick:
            return 0
        limit = self.prompt_length + self.sampling.max_tokens
        if self._rope_switch is not None and not self.long_rope:
            limit = min(limit, self._rope_switch)
        return limit - self.length - len(self.pending_draft) - 1

    @property
    def skippable_tokens(self) -> int:
        """How many may come from the cache: not those whose logits are still wanted."""
        if self.prompt_scores is not None and len(self.prompt_scores) < self.prompt_length - 1:
            return len(self.prompt_scores)
        return len(self.tokens) - 1

    def block_content(self, index: int) -> bytes:
        """What a block adds to a prefix's hash: its tokens, and the pixels of the images that begin in it."""
        tokens = self.tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE].tobytes()
        return tokens + self.images.block_digests.get(index, b"") if self.images else tokens

    def rows(self, draft: list[int], masks: Iterable[NDArray[np.int32] | None], first_state: int) -> list[Row]:
        """A row for each mask: for the next token, and then for the one after each draft token."""
        assert self.slot is not None
        job, position, rows = self.job, len(self.tokens) - self.prompt_length, []
        for ahead, mask in enumerate(masks):
            row = Row(self.sampling, job.choice, position + ahead, self._eos_token_ids, self.history, draft[:ahead])
            row.mask, row.processors, row.adapter = mask, self.processors, job.adapter
            row.slot, row.state = self.slot, first_state + ahead
            if self._bad_words is not None:
                reply = self.tokens[max(self.prompt_length, len(self.tokens) - self._bad_words.reach) :]
                row.banned = self._bad_words.banned_after((*reply, *row.draft))
            rows.append(row)
        return rows

    def accept(self, token: int) -> FinishReason | None:
        """Take a sampled token, and say whether it ends the reply."""
        sampling = self.sampling
        if self.tokens is self.prompt.tokens:
            self.tokens = self.tokens[:]
        self.tokens.append(token)
        if self.processors is not None:
            self.processors.accept(token)
        if token in self._eos_token_ids and (self.guide is not None or not sampling.ignore_eos):
            return FinishReason.EOS_TOKEN
        if token in sampling.stop_token_ids:
            return FinishReason.STOP_SEQUENCE
        if self.generated >= sampling.max_tokens:
            return FinishReason.LENGTH
        if self.history is not None:
            self.history.reply[token] += 1
        if self.drafter is not None:
            self.drafter.observe(token)
        return None


def sequences_of(jobs: list[Job], info: ModelInfo) -> list[Sequence]:
    """One request's. The choices of a prompt follow each other, and their jobs hold the very same list."""
    sequences: list[Sequence] = []
    for job in jobs:
        last = sequences[-1].job if sequences else None
        same = last and last.prompt is job.prompt and last.images is job.images and last.bad_words is job.bad_words
        sequences.append(Sequence(job, info, sequences[-1].prompt if same else Prompt(job)))
    return sequences
