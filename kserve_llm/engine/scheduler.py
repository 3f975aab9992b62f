"""Who runs next. A step spends one budget of tokens on the sequences' gaps, those that are decoding first."""

import time
from bisect import insort
from dataclasses import dataclass, field
from itertools import islice

from kserve_llm.engine.cache import CacheManager
from kserve_llm.engine.draft_model import DraftModel
from kserve_llm.engine.sequence import Sequence
from kserve_llm.kernels.sampling import MAX_DRAFT, MAX_DRAFT_ROWS
from kserve_llm.types import ModelInfo, Start, Stats


@dataclass(slots=True)
class ScheduledChunk:
    """The positions of one sequence that a step computes. Its draft follows `end`.

    Behind a pending draft, the device moves them on by as many of its tokens as were accepted.
    """

    sequence: Sequence
    start: int
    end: int
    samples: bool  # it reaches the sequence's last token, so a new one is sampled
    draft: list[int] = field(default_factory=list)

    @property
    def unscored(self) -> range:
        """The positions whose logits give a prompt logprob that is still wanted."""
        if (scores := self.sequence.prompt_scores) is None:
            return range(0)
        return range(max(self.start, len(scores)), min(self.end, self.sequence.prompt_length - 1))


class Scheduler:
    """Plans steps. It never needs the value of a sequence's last token, so it can plan while the step before runs."""

    def __init__(
        self, info: ModelInfo, stats: Stats, cache: CacheManager, draft_model: DraftModel | None = None
    ) -> None:
        self.running: list[Sequence] = []  # oldest first
        self.waiting: list[Sequence] = []  # by priority
        self._info, self._stats, self._cache, self._draft_model = info, stats, cache, draft_model
        self._priority = 0  # the highest value that was admitted
        self._free_slots = list(reversed(range(info.max_num_seqs)))
        on_cpu = info.device == "cpu"
        # A CPU is as efficient on a short chunk, and every running stream waits for it.
        self._chunk_beside_streams = max(1, info.max_num_batched_tokens // (4 if on_cpu else 1))
        # Up to about this many rows a step waits for memory, so that drafts are nearly free.
        self._cheap_rows = min(10 if on_cpu else MAX_DRAFT_ROWS, info.max_num_batched_tokens)

    def add(self, sequences: list[Sequence]) -> None:
        """One request's sequences. They take turns with later requests, and do not hold the queue."""
        for rank, sequence in enumerate(sequences, 1):
            sequence.priority = self._priority + rank
            self._enqueue(sequence)

    def remove(self, sequence: Sequence) -> None:
        sequence.done = True
        if sequence.slot is None:
            self.waiting.remove(sequence)
            self._cache.release(sequence)
        else:
            self._evict(sequence)

    def longest_draft(self, sequences: int) -> int:
        return min(MAX_DRAFT, self._cheap_rows // max(1, sequences) - 1)

    def schedule(self) -> list[ScheduledChunk]:
        preemptions = self._stats.preemptions
        for sequence in list(self.running):
            while sequence.slot is not None and self._cache.is_stuck(sequence):
                self._preempt(self.running[-1])
        chunks = self._decode()
        if self._stats.preemptions == preemptions:
            self._admit()
        budget = self._info.max_num_batched_tokens - len(chunks)
        prefills = self._prefill(min(budget, self._chunk_beside_streams) if chunks else budget, chunks)
        if not prefills:
            self._draft(chunks)
        for chunk in chunks + prefills:
            chunk.sequence.computed = chunk.end
        return chunks + prefills

    def _decode(self) -> list[ScheduledChunk]:
        chunks: list[ScheduledChunk] = []
        for sequence in list(self.running):
            if len(chunks) == self._info.max_num_batched_tokens:
                break
            length = sequence.length
            generated = length - sequence.prompt_length
            if sequence.computed != length - 1 or not 0 < generated < sequence.sampling.max_tokens:
                continue
            if sequence.needs_long_rope != sequence.long_rope:
                self._preempt(sequence)
            while sequence.slot is not None and not self._cache.grow(sequence, length + len(sequence.pending_draft)):
                self._preempt(self.running[-1])
            if sequence.slot is not None:
                chunks.append(ScheduledChunk(sequence, length - 1, length, True))
        return chunks

    def _admit(self) -> None:
        seats = len(self._free_slots)
        if not (self.waiting and seats):
            return
        coming = set(map(self._cache.next_block, self.running))
        for sequence in list(islice(filter(_is_ready, self.waiting), seats)):
            if self._cache.waits_for(sequence, coming):
                continue
            cached = self._cache.admit(sequence, spare=len(self.running))  # a block for each, against thrashing
            if cached is None:
                return
            self.waiting.remove(sequence)
            self.running.append(sequence)
            self._priority = max(self._priority, sequence.priority)
            sequence.slot, sequence.computed = self._free_slots.pop(), cached
            if sequence.start is None:  # not after a preemption
                sequence.start = Start(time.monotonic() - sequence.submitted, cached, sequence.prompt_scores)
                self._stats.prefix_queried_tokens += sequence.prompt_length
                self._stats.prefix_hit_tokens += cached
            coming.add(self._cache.next_block(sequence))

    def _prefill(self, budget: int, decoding: list[ScheduledChunk]) -> list[ScheduledChunk]:
        """The oldest is sure of half the budget. The rest goes to the shortest, so no long prompt holds them up."""
        scheduled = {chunk.sequence for chunk in decoding}
        gaps = {
            sequence: len(sequence.tokens) - sequence.computed
            for sequence in self.running
            if sequence not in scheduled and sequence.computed < len(sequence.tokens)
        }
        if not gaps:
            return []
        oldest = next(iter(gaps))
        shares = {oldest: min(gaps[oldest], (budget + 1) // 2)}
        budget -= shares[oldest]
        for sequence in sorted(gaps, key=gaps.__getitem__):
            more = min(budget, gaps[sequence] - shares.get(sequence, 0))
            shares[sequence] = shares.get(sequence, 0) + more
            budget -= more
        shares = {one: self._cache.fit(one, one.computed + share) - one.computed for one, share in shares.items()}
        return [
            ScheduledChunk(one, one.computed, one.computed + share, share == gaps[one] and one.sampling.max_tokens > 0)
            for one, share in shares.items()
            if share
        ]

    def _draft(self, chunks: list[ScheduledChunk]) -> None:
        most, rooms = self.longest_draft(len(chunks)), dict[Sequence, int]()
        for chunk in chunks if most > 0 else ():
            sequence = chunk.sequence
            if sequence.drafter is not None:
                in_flight = None if sequence.pending_row is None else sequence.pending_draft
                room = min(most, sequence.room_for_drafts)
                draft = sequence.drafter.draft(room, in_flight)
                if draft and self._cache.grow(sequence, chunk.end + len(sequence.pending_draft) + len(draft)):
                    chunk.draft = draft
                if not sequence.drafter.is_sure:
                    rooms[sequence] = room
        if self._draft_model is not None and rooms:
            drafts = self._draft_model.drafts(rooms, len(chunks), self._cheap_rows)
            for chunk in chunks:
                chunk.draft = drafts.get(chunk.sequence, chunk.draft)

    def _preempt(self, sequence: Sequence) -> None:
        self._stats.preemptions += 1
        self._evict(sequence)
        sequence.computed, sequence.long_rope = 0, sequence.needs_long_rope
        if sequence.history is not None:
            sequence.history.on_device = False
        self._enqueue(sequence)

    def _evict(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self.running.remove(sequence)
        self._cache.release(sequence)
        self._free_slots.append(sequence.slot)
        sequence.slot = None

    def _enqueue(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=lambda each: (each.priority, each.job.id))


def _is_ready(sequence: Sequence) -> bool:
    compiled = sequence.matcher is None or sequence.matcher.done()
    return sequence.pending_row is None and compiled and not sequence.awaits_images
