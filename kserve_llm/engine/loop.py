"""The engine: schedule, run, deliver."""

import logging
from collections import defaultdict
from concurrent import futures
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from kserve_llm.config import EngineConfig
from kserve_llm.engine.cache import CacheManager
from kserve_llm.engine.draft_model import DraftModel
from kserve_llm.engine.guide import Guide, Masks, await_masks
from kserve_llm.engine.images.queue import ImageQueue
from kserve_llm.engine.scheduler import ScheduledChunk, Scheduler
from kserve_llm.engine.sequence import Sequence, sequences_of
from kserve_llm.engine.speculate import Drafter
from kserve_llm.errors import GenerationFailed, is_out_of_memory
from kserve_llm.models.batch import Batch, BatchEntry
from kserve_llm.runtime.base import Runner
from kserve_llm.sampling.gpu import GpuSampler
from kserve_llm.sampling.grammar import Grammars
from kserve_llm.sampling.lanes import Workers
from kserve_llm.sampling.processors import Processors
from kserve_llm.sampling.rows import Row
from kserve_llm.sampling.sampler import SCORED_AT_ONCE, Sampler, Scores, score
from kserve_llm.types import FinishReason, Job, Output, ScoredToken, Stats

logger = logging.getLogger(__name__)
_NO_TOKEN = "no token could be drawn: the logits held NaN, or every token was ruled out"
_IDLE_WAIT = 0.005  # seconds that an engine with nothing else to do waits for a mask, before it looks for commands


@dataclass
class _InFlightStep:
    """A step whose tokens the host has yet to read."""

    chunks: list[ScheduledChunk]
    rows: dict[Sequence, list[Row]] = field(default_factory=dict)
    scores: Scores | None = None
    prompt_scores: dict[Sequence, list[Scores]] = field(default_factory=dict)


class Engine:
    """Takes jobs, and turns them into tokens a step at a time. It is the same in its own process and in a test."""

    def __init__(self, runner: Runner, config: EngineConfig, run_ahead: bool | None = None) -> None:
        """With `run_ahead`, the default on CUDA, a forward pass starts before the last step's tokens are read."""
        self.runner = runner
        self.info = info = runner.info
        self._stats = Stats()
        self._cache = CacheManager(info, self._release)
        self._draft_model = DraftModel(runner.local.draft, info, self._cache) if runner.local.draft else None
        self.scheduler = Scheduler(info, self._stats, self._cache, self._draft_model)
        self.config = config
        self._run_ahead = self._cache.paged and (info.device != "cpu" if run_ahead is None else run_ahead)
        self._sampler = Sampler(runner.local, self._run_ahead) if info.device == "cpu" else GpuSampler(runner.local)
        self.grammars = Grammars(
            info.folder, info.vocab_size, info.eos_token_ids, config.trust_remote_code, config.max_adapter_tokenizers
        )
        self._processors = Processors(config.logits_processors, info.folder, config.trust_remote_code)
        self._mask_threads = defaultdict[str, Workers](lambda: Workers(min(info.threads, 8) + 1))  # by tenant
        self._unmasked: dict[Sequence, Guide] = {}  # those whose next masks have yet to be taken
        self.mask_patience = 0.01  # seconds that a step waits for masks that should be quick
        tower = runner.local.tower
        self._images = ImageQueue(tower, config.image_cache_size, self._stats, self._fail) if tower else None
        self._sequences: dict[int, Sequence] = {}
        self._in_flight: _InFlightStep | None = None
        self._outputs: list[Output] = []

    @property
    def busy(self) -> bool:
        return bool(self._sequences or self._in_flight or self._outputs)

    def stats(self) -> Stats:
        running, waiting = self.scheduler.running, self.scheduler.waiting
        stats = replace(self._stats, running=len(running), waiting=len(waiting), used_blocks=self._cache.used_blocks)
        if self.config.serves_adapters:
            stats.running_adapters, stats.waiting_adapters = (
                frozenset(each.job.adapter for each in group if each.job.adapter) for group in (running, waiting)
            )
        return stats

    def submit(self, jobs: list[Job]) -> None:
        sequences = sequences_of(jobs, self.info)
        self.scheduler.add(sequences)
        for sequence in sequences:
            job = sequence.job
            self._sequences[job.id] = sequence
            try:
                if self._images is not None and job.images:
                    self._images.add(sequence)
                if job.grammar is not None:
                    compiled = self.grammars.compile(job.grammar, job.share.tenant)
                    sequence.guide = self._unmasked[sequence] = Guide(compiled, self._mask_threads[job.share.tenant])
                if job.processors:
                    sequence.processors = self._processors.start(job.processors, job.prompt)
                elif self.config.speculation and self._cache.paged:
                    sequence.drafter = Drafter()
            except Exception as error:
                self._fail(sequence, error)

    def cancel(self, ids: list[int]) -> None:
        for job_id in ids:
            if (sequence := self._sequences.pop(job_id, None)) is not None:
                self.scheduler.remove(sequence)
                if (guide := self._unmasked.pop(sequence, None)) is not None:
                    guide.close()

    def generate(self, jobs: list[Job]) -> list[list[ScoredToken]]:
        """Run jobs to their ends, for benchmarks and tests."""
        replies: dict[int, list[ScoredToken]] = {job.id: [] for job in jobs}
        for job in jobs:
            self.submit([job])
        while self.busy:
            for output in self.step():
                if output.error is not None:
                    self.cancel(list(replies))
                    raise GenerationFailed(output.error)
                replies[output.id] += output.tokens
        return list(replies.values())

    @torch.inference_mode()
    def step(self) -> list[Output]:
        if self._images is not None:
            self._images.poll(len(self._sequences))
        self._take_masks([])
        chunks = self.scheduler.schedule()
        if self._unmasked and not (chunks or self._in_flight or self._outputs):
            futures.wait([guide.coming for guide in self._unmasked.values()], _IDLE_WAIT, futures.FIRST_COMPLETED)
        try:
            if chunks:
                self._run(chunks)
            if not (chunks and self._run_ahead) or (self._draft_model and self._draft_model.wants_tokens):
                self._collect()
        except Exception as error:
            self._abandon(chunks, error)
        if self._draft_model is not None:
            self._draft_model.end_step()
        outputs, self._outputs = self._outputs, []
        return outputs

    def _run(self, chunks: list[ScheduledChunk]) -> None:
        self._stats.steps += 1
        before = self._in_flight
        batch = Batch.build([*map(self._entry, chunks)])
        drafts = [] if before else self._start_draft_masks(chunks)
        states = self.runner.forward(batch)
        if before:  # the device is busy now, so this is the time for the host's work
            self._collect()
            drafts = self._start_draft_masks(chunks)
        self._take_masks(drafts)
        self._sample(chunks, states)

    def _entry(self, chunk: ScheduledChunk) -> BatchEntry:
        """Its scored rows are its unscored prompt positions, then its last token and its draft."""
        sequence, job, row = chunk.sequence, chunk.sequence.job, chunk.sequence.pending_row
        tokens = (sequence.tokens[chunk.start : chunk.end].tolist() if row is None else [-1 - row]) + chunk.draft
        scored = [position - chunk.start for position in chunk.unscored] if sequence.prompt_scores is not None else []
        scored += range(len(tokens) - len(chunk.draft) - chunk.samples, len(tokens))
        old, new = self._cache.report_blocks(sequence)
        states = self._cache.plan_states(sequence, chunk.start, chunk.end, len(chunk.draft))
        place = sequence.long_rope, sequence.slot, old, len(job.prompt), *states
        entry = BatchEntry(job.id, tokens, chunk.start, new, scored, job.adapter, *place)
        return sequence.images.added_to(entry) if sequence.images else entry

    def _start_draft_masks(self, chunks: list[ScheduledChunk]) -> list[futures.Future[Masks]]:
        drafting = (chunk for chunk in chunks if chunk.draft and not chunk.sequence.done)
        return [guide.start_draft(chunk.draft) for chunk in drafting if (guide := chunk.sequence.guide)]

    def _take_masks(self, drafts: list[futures.Future[Masks]]) -> None:
        """A sequence whose mask is late sits out steps until it is there."""
        await_masks(self._unmasked.values(), drafts, self.mask_patience)
        for sequence in [sequence for sequence, guide in self._unmasked.items() if guide.coming.done()]:
            try:
                forced = self._unmasked.pop(sequence).take()
            except Exception as error:
                self._fail(sequence, error)
            else:
                if sequence.generated:
                    self._look_ahead(sequence, forced)

    def _look_ahead(self, sequence: Sequence, forced: list[int]) -> None:
        if sequence.drafter is not None:
            sequence.drafter.look_ahead(sequence.tokens, forced, self._longest_draft())

    def _longest_draft(self) -> int:
        return self.scheduler.longest_draft(len(self.scheduler.running))

    def _sample(self, chunks: list[ScheduledChunk], states: Tensor) -> None:
        step, every_row, offset = _InFlightStep(chunks), list[Row](), 0
        self._in_flight = step
        for chunk in chunks:
            sequence = chunk.sequence
            if sequence.prompt_scores is not None and (positions := chunk.unscored):
                step.prompt_scores[sequence] = self._score_prompt(sequence, positions, states[offset:])
                offset += len(positions)
            if chunk.samples and (rows := self._rows(chunk, offset)):
                step.rows[sequence] = rows
                sequence.pending_row, sequence.pending_draft = len(every_row), chunk.draft[: len(rows) - 1]
                every_row += rows
            offset += chunk.samples + len(chunk.draft)
        if every_row:
            step.scores = self._sampler.sample(states, every_row)

    def _rows(self, chunk: ScheduledChunk, first_state: int) -> list[Row]:
        """One for the next token, and one after each draft token that the grammar allows."""
        sequence, guide = chunk.sequence, chunk.sequence.guide
        if sequence.done:
            return []
        try:
            allowed = [None] * (1 + len(chunk.draft)) if guide is None else guide.masks()
        except Exception as error:
            self._fail(sequence, error)
            return []
        if allowed is None:  # the pass cannot be taken back, so it starts again from the cache once its mask is there
            assert guide is not None
            guide.missed()
            self.scheduler.preempt(sequence)
            return []
        return sequence.rows(chunk.draft, allowed, first_state)

    def _score_prompt(self, sequence: Sequence, positions: range, states: Tensor) -> list[Scores]:
        parts = []
        for first in range(0, len(positions), SCORED_AT_ONCE):
            own = positions[first : first + SCORED_AT_ONCE]
            logits = self.runner.logits(states[first : first + len(own)], [sequence.job.adapter] * len(own))
            following = sequence.tokens[own.start + 1 : own.stop + 1]
            parts.append(score(logits, following, sequence.sampling.prompt_logprobs or 0))
        return parts

    def _collect(self) -> None:
        """Wait for the step in flight, and take in its results."""
        step = self._in_flight
        if step is None:
            return
        results = step.scores.result() if step.scores else []
        prompts = {one: [each for part in parts for each in part.result()] for one, parts in step.prompt_scores.items()}
        self._in_flight = None
        for sequence, scores in prompts.items():
            if None in scores:
                self._fail(sequence, GenerationFailed(_NO_TOKEN))
            elif sequence.prompt_scores is not None:
                sequence.prompt_scores += filter(None, scores)
        for chunk in step.chunks:
            sequence = chunk.sequence
            if sequence.done or (chunk.samples and sequence not in step.rows):
                continue
            if not chunk.samples:
                self._cache.register(sequence, chunk.end)
                if chunk.end == sequence.prompt_length and not sequence.sampling.max_tokens:
                    self._end(sequence, Output(sequence.job.id, [], FinishReason.LENGTH, start=sequence.start))
                continue
            assert sequence.pending_row is not None
            rows, first = step.rows[sequence], sequence.pending_row
            sequence.pending_row, sequence.pending_draft = None, []
            try:
                self._accept(chunk, rows, results[first : first + len(rows)])
            except Exception as error:
                self._fail(sequence, error)

    def _accept(self, chunk: ScheduledChunk, rows: list[Row], results: list[ScoredToken | None]) -> None:
        sequence, accepted, finish = chunk.sequence, list[ScoredToken](), None
        start = None if sequence.generated else sequence.start
        for ahead, (row, scored) in enumerate(zip(rows, results, strict=True)):
            if row.error is not None or scored is None:
                raise GenerationFailed(row.error or _NO_TOKEN)
            accepted.append(scored)
            finish = sequence.accept(scored.id)
            if finish is not None or chunk.draft[ahead : ahead + 1] != [scored.id]:
                break
        if chunk.draft:
            self._stats.drafted_tokens += len(chunk.draft)
            self._stats.accepted_draft_tokens += len(accepted) - 1
            if sequence.slot is not None:  # else it was preempted while the step ran
                sequence.computed += len(accepted) - 1
        self._cache.register(sequence, len(sequence.tokens) - 1)
        output = Output(sequence.job.id, accepted, finish, start=start)
        if finish is not None:
            return self._end(sequence, output)
        self._outputs.append(output)
        if (guide := sequence.guide) is None:
            return self._look_ahead(sequence, [])
        guide.advance([each.id for each in accepted], sequence.drafter is not None and self._longest_draft() > 0)
        self._unmasked[sequence] = guide

    def _release(self, sequence_id: int) -> None:
        self.runner.release(sequence_id)
        if self._draft_model is not None:
            self._draft_model.release(sequence_id)

    def _end(self, sequence: Sequence, output: Output) -> None:
        if not sequence.done:
            self._outputs.append(output)
            self.cancel([output.id])

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        message = str(error)
        if not isinstance(error, GenerationFailed):
            logger.error("A sequence failed", exc_info=error)
            message = "generation failed; the server's log has the cause"
        error.__traceback__ = None  # its frames lead back to it, so the sequence would wait for a full collection
        self._end(sequence, Output(sequence.job.id, [], error=message))

    def _abandon(self, chunks: list[ScheduledChunk], error: Exception) -> None:
        """A failed step costs the sequences in it, unless the device is lost, which raises."""
        if self.info.ranks > 1:  # the ranks are out of step
            raise error
        if self.info.device != "cpu":
            torch.cuda.synchronize(self.info.device)  # a sticky error comes again here
        logger.error("A step failed", exc_info=error)
        no_memory = is_out_of_memory(error)
        reason = "the server ran out of memory" if no_memory else "a step failed; the server's log has the cause"
        step, self._in_flight = self._in_flight, None
        for chunk in chunks + (step.chunks if step else []):
            self._fail(chunk.sequence, GenerationFailed(reason))
