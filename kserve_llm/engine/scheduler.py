"""What a step computes. It spends one budget of tokens on the sequences' gaps, those that are decoding first."""

import math
from dataclasses import dataclass, field

from kserve_llm.engine.cache import CacheManager
from kserve_llm.engine.draft_model import DraftModel
from kserve_llm.engine.fairness.admission import Admission
from kserve_llm.engine.fairness.reading import share_reading, token_cost
from kserve_llm.engine.fairness.seats import Seats
from kserve_llm.engine.sequence import Sequence
from kserve_llm.kernels.sampling import MAX_DRAFT, MAX_DRAFT_ROWS
from kserve_llm.types import ModelInfo, Stats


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
        self._info, self._cache, self._draft_model = info, cache, draft_model
        self._seats = Seats(info, stats, cache)
        self.running, self.waiting = self._seats.running, self._seats.waiting
        on_cpu = info.device == "cpu"
        # A CPU is as efficient on a short chunk, and every running stream waits for it.
        self._chunk_beside_streams = max(1, info.max_num_batched_tokens // (4 if on_cpu else 1))
        # Up to about this many rows a step waits for memory, so that drafts are nearly free.
        self._cheap_rows = min(10 if on_cpu else MAX_DRAFT_ROWS, info.max_num_batched_tokens)

    def add(self, sequences: list[Sequence]) -> None:
        """One request's sequences, which have one share between them."""
        if sequences:
            self._seats.add(sequences)

    def remove(self, sequence: Sequence) -> None:
        sequence.done = True
        self._seats.remove(sequence)

    def preempt(self, sequence: Sequence) -> None:
        self._seats.preempt(sequence)

    def longest_draft(self, sequences: int) -> int:
        return min(MAX_DRAFT, self._cheap_rows // max(1, sequences) - 1)

    def schedule(self) -> list[ScheduledChunk]:
        for sequence in list(self.running):
            while sequence.slot is not None and self._cache.is_stuck(sequence):
                self._free_blocks()
        if self.waiting:
            Admission(self._seats, self._cache).run()
        chunks = self._decode()
        budget = self._info.max_num_batched_tokens - len(chunks)
        prefills = self._prefill(min(budget, self._chunk_beside_streams) if chunks else budget, chunks)
        if not prefills:
            self._draft(chunks)
        for chunk in (chunks := chunks + prefills):
            chunk.sequence.computed = chunk.end
        self._seats.end_step(sum(chunk.end - chunk.start for chunk in chunks))
        return chunks

    def _decode(self) -> list[ScheduledChunk]:
        chunks: list[ScheduledChunk] = []
        for sequence in list(self.running):
            length = sequence.length
            generated = length - sequence.prompt_length
            if sequence.computed != length - 1 or not 0 < generated < sequence.sampling.max_tokens:
                continue
            if sequence.awaits_mask:
                continue
            if sequence.needs_long_rope != sequence.long_rope:
                self.preempt(sequence)
            while sequence.slot is not None and not self._cache.grow(sequence, length + len(sequence.pending_draft)):
                self._free_blocks()
            chunks.append(ScheduledChunk(sequence, length - 1, length, True))
        return [chunk for chunk in chunks if chunk.sequence.slot is not None]

    def _free_blocks(self) -> None:
        self.preempt(Admission(self._seats, self._cache).last_in_line())

    def _prefill(self, budget: int, decoding: list[ScheduledChunk]) -> list[ScheduledChunk]:
        scheduled = {chunk.sequence for chunk in decoding}
        costs = {
            ticket: token_cost(sequence, self._info)
            for sequence, ticket in self.running.items()
            if sequence not in scheduled and sequence.computed < len(sequence.tokens) and not sequence.awaits_mask
        }
        gaps = {each: cost * (len(each.sequence.tokens) - each.sequence.computed) for each, cost in costs.items()}
        chunks = []
        for ticket, share in share_reading(budget, gaps, self._seats.tenants.values()).items() if gaps else ():
            one = ticket.sequence
            if (end := self._cache.fit(one, one.computed + math.ceil(share / costs[ticket]))) > one.computed:
                samples = end == len(one.tokens) and one.sampling.max_tokens > 0
                chunks.append(ScheduledChunk(one, one.computed, end, samples))
        return chunks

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
