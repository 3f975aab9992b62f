"""Who runs next. A step spends one budget of tokens on the sequences' gaps, those that are decoding first."""

from bisect import insort
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice

from kserve_llm.engine.blocks import BlockPool
from kserve_llm.engine.sequence import Sequence
from kserve_llm.types import BLOCK_SIZE, ModelInfo, Stats


@dataclass(slots=True)
class Span:
    """The positions of one sequence that a step computes. Its draft follows `end`."""

    sequence: Sequence
    start: int
    end: int
    draws: bool  # it reaches the sequence's last token, so a new one is drawn
    draft: list[int] = field(default_factory=list)


class Scheduler:
    """It never needs the value of a sequence's last token, so a step can be planned while the one before runs."""

    def __init__(self, info: ModelInfo, stats: Stats, on_release: Callable[[int], None]) -> None:
        self.pool = BlockPool(info.num_blocks)
        self.running: list[Sequence] = []  # oldest first
        self.waiting: list[Sequence] = []  # by turn
        self._info, self._stats, self._on_release = info, stats, on_release
        self._turn = 0.0
        on_cpu = info.device == "cpu"
        # A CPU is as efficient on a short chunk, and every running stream waits for it.
        self._chunk_beside_streams = max(1, info.max_num_batched_tokens // (4 if on_cpu else 1))
        # Up to about this many rows a step waits for memory, so that drafts are nearly free.
        self.cheap_rows = min(10 if on_cpu else 64, info.max_num_batched_tokens)

    def add(self, sequences: list[Sequence]) -> None:
        """One request's sequences. They take turns with later requests, and do not hold the queue."""
        for rank, sequence in enumerate(sequences, 1):
            sequence.turn = self._turn + rank
            self._enqueue(sequence)

    def remove(self, sequence: Sequence) -> None:
        sequence.done = True
        if sequence.blocks:
            self._evict(sequence)
        else:
            self.waiting.remove(sequence)

    def schedule(self) -> list[Span]:
        preemptions = self._stats.preemptions
        spans = self._decode()
        if self._stats.preemptions == preemptions:
            self._admit()
        budget = self._info.max_num_batched_tokens - len(spans)
        prefills = self._prefill(min(budget, self._chunk_beside_streams) if spans else budget, spans)
        if not prefills:
            self._draft(spans)
        for span in spans + prefills:
            span.sequence.computed = span.end
        return spans + prefills

    def publish(self, sequence: Sequence, computed: int) -> None:
        """Offer the blocks whose tokens are all computed and accepted."""
        full = min(computed, sequence.computed) // BLOCK_SIZE
        if full > sequence.published and self._info.paged:
            hashes = sequence.hashes(full)
            for index in range(sequence.published, full):
                self.pool.publish(sequence.blocks[index], hashes[index])
            sequence.published = full

    def _decode(self) -> list[Span]:
        spans: list[Span] = []
        for sequence in list(self.running):
            if len(spans) == self._info.max_num_batched_tokens:
                break
            length = sequence.length
            generated = length - sequence.prompt_length
            if sequence.computed != length - 1 or not 0 < generated < sequence.sampling.max_tokens:
                continue
            if sequence.needs_long_rope and not sequence.long_rope:
                self._preempt(sequence)
            while sequence.blocks and not self._grow(sequence, length):
                self._preempt(self.running[-1])
            if sequence.blocks:
                spans.append(Span(sequence, length - 1, length, True))
        return spans

    def _admit(self) -> None:
        seats = self._info.max_num_seqs - len(self.running)
        if not (self.waiting and seats):
            return
        coming = {digest for sequence in self.running if (digest := self._next_hash(sequence))}
        for sequence in list(islice(filter(_is_ready, self.waiting), seats)):
            sequence.choose_rope()
            reusable = sequence.reusable_blocks if self._info.paged else 0
            hashes = sequence.hashes(reusable)
            cached = self.pool.find(islice(hashes, reusable))
            if len(cached) < reusable and hashes[len(cached)] in coming:
                continue  # a neighbour is computing this very prefix
            needed = _blocks_for(sequence.length) - len(cached) + self.pool.idle_among(cached)
            if needed + len(self.running) > self.pool.free:  # a block to spare for each, against thrashing
                return
            self.waiting.remove(sequence)
            self.running.append(sequence)
            self._turn = max(self._turn, sequence.turn)
            self.pool.share(cached)
            sequence.blocks.extend(cached)
            sequence.computed, sequence.published = len(cached) * BLOCK_SIZE, len(cached)
            self._grow(sequence, sequence.length)
            if sequence.note_start():
                self._stats.prefix_queried_tokens += sequence.prompt_length
                self._stats.prefix_hit_tokens += sequence.computed
            if digest := self._next_hash(sequence):
                coming.add(digest)

    def _next_hash(self, sequence: Sequence) -> bytes | None:
        """Of the first full block that the sequence has yet to publish."""
        index = sequence.published
        known = self._info.paged and index < len(sequence.tokens) // BLOCK_SIZE
        return sequence.hashes(index + 1)[index] if known else None

    def _prefill(self, budget: int, decoding: list[Span]) -> list[Span]:
        """The oldest is sure of half the budget. The rest goes to the shortest, so no long prompt holds them up."""
        scheduled = {span.sequence for span in decoding}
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
        return [
            Span(each, each.computed, each.computed + share, share == gaps[each] and each.sampling.max_tokens > 0)
            for each, share in shares.items()
            if share
        ]

    def _draft(self, spans: list[Span]) -> None:
        spare = self.cheap_rows // max(1, len(spans)) - 1
        for span in spans if spare > 0 else ():
            sequence = span.sequence
            if sequence.drafter is not None and sequence.unseen is None:
                draft = sequence.drafter.draft(min(spare, sequence.room_for_drafts))
                if draft and self._grow(sequence, span.end + len(draft)):
                    span.draft = draft

    def _grow(self, sequence: Sequence, tokens: int) -> bool:
        missing = _blocks_for(tokens) - len(sequence.blocks)
        if missing > self.pool.free:
            return False
        for _ in range(missing):
            sequence.blocks.append(self.pool.allocate())
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._stats.preemptions += 1
        self._evict(sequence)
        self._enqueue(sequence)

    def _evict(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.blocks)
        del sequence.blocks[:]
        sequence.computed = sequence.published = 0
        self._on_release(sequence.job.id)

    def _enqueue(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=lambda each: (each.turn, each.job.id))


def _is_ready(sequence: Sequence) -> bool:
    return sequence.unseen is None and (sequence.guide is None or sequence.guide.done())


def _blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)
