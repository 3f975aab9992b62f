"""A job in progress. It has tokens that are known and tokens that are computed, and steps close the gap."""

import time
from array import array
from concurrent.futures import Future
from hashlib import sha256

from kserve_llm.engine.speculate import Drafter
from kserve_llm.sampling.grammar import Guide
from kserve_llm.sampling.processors import Chain
from kserve_llm.sampling.rows import History
from kserve_llm.types import BLOCK_SIZE, FinishReason, Job, ScoredToken, Start


class Sequence:
    def __init__(self, job: Job, rope_switch: int | None) -> None:
        self.job, self.sampling = job, job.sampling
        self.tokens = array("i", job.prompt)
        self.prompt_length = len(job.prompt)
        self.unseen: int | None = None  # where its latest draw is among those that the host has yet to read
        self.computed = 0
        self.blocks = array("i")
        self.published = 0  # blocks
        self.turn = 0.0  # its place in the queue
        self.long_rope = False
        self.done = False

        sampling = job.sampling
        penalized = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
        self.history = History(job.prompt) if penalized else None
        self.guide: Future[Guide] | None = None
        self.chain: Chain | None = None
        self.drafter: Drafter | None = None
        self.prompt_scores: list[ScoredToken] | None = None if sampling.prompt_logprobs is None else []

        self._rope_switch = rope_switch
        self._hashes: list[bytes] = []
        self._submitted = time.monotonic()
        self._start: Start | None = None

    @property
    def length(self) -> int:
        return len(self.tokens) + (self.unseen is not None)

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
    def reusable_blocks(self) -> int:
        """How many may come from the cache: not those whose logits are still wanted."""
        if self.prompt_scores is not None and len(self.prompt_scores) < self.prompt_length - 1:
            return len(self.prompt_scores) // BLOCK_SIZE
        return (len(self.tokens) - 1) // BLOCK_SIZE

    def choose_rope(self) -> None:
        if self.needs_long_rope and not self.long_rope:
            self.long_rope, self._hashes = True, []

    def hashes(self, count: int) -> list[bytes]:
        """At least `count` blocks' hashes. Each covers all that the block's keys and values depend on."""
        hashes, job = self._hashes, self.job
        for index in range(len(hashes), count):
            parent = (
                hashes[-1] if hashes else sha256(ascii((job.cache_salt, job.adapter, self.long_rope)).encode()).digest()
            )
            hashes.append(sha256(parent + self.tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE]).digest())
        return hashes

    def note_start(self) -> bool:
        """Whether this is its first time in the batch."""
        first = self._start is None
        if first:
            self._start = Start(time.monotonic() - self._submitted, self.computed, self.prompt_scores)
        return first

    def start(self) -> Start | None:
        return None if self.generated else self._start

    def accept(self, token: int, eos_token_ids: frozenset[int]) -> FinishReason | None:
        """Take a drawn token, and say whether it ends the reply."""
        sampling = self.sampling
        self.tokens.append(token)
        if self.chain is not None:
            self.chain.accept(token)
        if token in eos_token_ids and (self.guide is not None or not sampling.ignore_eos):
            return FinishReason.EOS_TOKEN
        if token in sampling.stop_token_ids:
            return FinishReason.STOP_SEQUENCE
        if self.generated >= sampling.max_tokens:
            return FinishReason.LENGTH
        if self.guide is not None:
            self.guide.result().accept(token)
        if self.history is not None:
            self.history.reply[token] += 1
        if self.drafter is not None:
            self.drafter.observe(token)
        return None
