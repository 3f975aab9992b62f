"""The engine: schedule, run, deliver."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kserve_llm.config import EngineConfig
from kserve_llm.engine.cache import CacheManager
from kserve_llm.engine.scheduler import ScheduledChunk, Scheduler
from kserve_llm.engine.sequence import Sequence
from kserve_llm.engine.speculate import Drafter
from kserve_llm.errors import GenerationFailed, is_out_of_memory
from kserve_llm.models.batch import Batch, BatchEntry
from kserve_llm.runtime.base import Runner
from kserve_llm.sampling.grammar import Grammars
from kserve_llm.sampling.processors import Processors
from kserve_llm.sampling.rows import Row, upload
from kserve_llm.sampling.sampler import Scores, sample, score
from kserve_llm.types import FinishReason, Job, Output, ScoredToken, Stats

logger = logging.getLogger(__name__)
_SCORED_AT_ONCE = 64  # rows of prompt logits, which bounds their memory
_NO_TOKEN = "no token could be drawn: the logits held NaN, or every token was ruled out"
_Masks = dict[Sequence, Future[NDArray[np.int32]]]


@dataclass
class _InFlightStep:
    """A step whose tokens the host has yet to read."""

    chunks: list[ScheduledChunk]
    rows: dict[Sequence, list[Row]] = field(default_factory=dict)
    scores: Scores | None = None


class Engine:
    """Takes jobs, and turns them into tokens a step at a time. It is the same in its own process and in a test."""

    def __init__(self, runner: Runner, config: EngineConfig, run_ahead: bool | None = None) -> None:
        """With `run_ahead`, the default on CUDA, a forward pass starts before the last step's tokens are read."""
        self.runner = runner
        self.info = info = runner.info
        self._stats = Stats()
        self._cache = CacheManager(info, runner.release)
        self.scheduler = Scheduler(info, self._stats, self._cache)
        self.config = config
        self._run_ahead = self._cache.paged and (info.device != "cpu" if run_ahead is None else run_ahead)
        self.grammars = Grammars(info.folder, info.vocab_size, info.eos_token_ids, config.trust_remote_code)
        self._processors = Processors(config.logits_processors, info.folder, config.trust_remote_code)
        self._mask_threads = ThreadPoolExecutor(min(info.threads, 8), "masks")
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
        sequences = [Sequence(job, self.info.rope_switch) for job in jobs]
        self.scheduler.add(sequences)
        for sequence in sequences:
            job = sequence.job
            self._sequences[job.id] = sequence
            try:
                if job.grammar is not None:
                    sequence.matcher = self.grammars.compile(job.grammar)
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
        chunks = self.scheduler.schedule()
        try:
            if chunks:
                self._run(chunks)
            if not (chunks and self._run_ahead) or any(map(self._needs_last_token, self.scheduler.running)):
                self._collect()
        except Exception as error:
            self._abandon(chunks, error)
        outputs, self._outputs = self._outputs, []
        return outputs

    def _needs_last_token(self, sequence: Sequence) -> bool:
        return sequence.processors is not None or (sequence.drafter is not None and bool(sequence.drafter.draft(1)))

    def _run(self, chunks: list[ScheduledChunk]) -> None:
        self._stats.steps += 1
        before = self._in_flight
        batch = Batch.build([*map(self._entry, chunks)], before.scores.tokens if before and before.scores else None)
        masks = {} if before else self._start_masks(chunks)
        states = self.runner.forward(batch)
        if before:  # the device is busy now, so this is the time for the host's work
            self._collect()
            masks = self._start_masks(chunks)
        self._sample(chunks, states, masks)

    def _entry(self, chunk: ScheduledChunk) -> BatchEntry:
        """Its scored rows are its unscored prompt positions, then its last token and its draft."""
        sequence, job, row = chunk.sequence, chunk.sequence.job, chunk.sequence.pending_row
        tokens = [*sequence.tokens[chunk.start : chunk.end], *chunk.draft] if row is None else [-1 - row]
        scored = [position - chunk.start for position in chunk.unscored]
        scored += range(len(tokens) - len(chunk.draft) - chunk.samples, len(tokens))
        blocks = self._cache.block_table(sequence)
        return BatchEntry(job.id, tokens, chunk.start, blocks, scored, job.adapter, sequence.long_rope)

    def _start_masks(self, chunks: list[ScheduledChunk]) -> _Masks:
        return {
            chunk.sequence: self._mask_threads.submit(lambda m, draft: m.result().masks(draft), matcher, chunk.draft)
            for chunk in chunks
            if (matcher := chunk.sequence.matcher) is not None and chunk.samples and not chunk.sequence.done
        }

    def _sample(self, chunks: list[ScheduledChunk], states: Tensor, masks: _Masks) -> None:
        step, picked, adapters, offset = _InFlightStep(chunks), list[int](), list[str | None](), 0
        for chunk in chunks:
            sequence = chunk.sequence
            if positions := chunk.unscored:
                self._score_prompt(sequence, positions, states[offset : offset + len(positions)])
                offset += len(positions)
            if chunk.samples and (rows := self._rows(chunk, masks)):
                step.rows[sequence], sequence.pending_row = rows, len(picked)
                picked += range(offset, offset + len(rows))
                adapters += [sequence.job.adapter] * len(rows)
            offset += chunk.samples + len(chunk.draft)
        self._in_flight = step
        if picked:
            states = states if len(picked) == len(states) else states[upload(picked, np.int64, states.device)]
            every_row = [row for rows in step.rows.values() for row in rows]
            step.scores = sample(self.runner.logits(states, adapters), every_row, self.info.eos_token_ids)

    def _rows(self, chunk: ScheduledChunk, masks: _Masks) -> list[Row]:
        """One for the next token, and one after each draft token that the grammar allows."""
        sequence = chunk.sequence
        if sequence.done:
            return []
        try:
            allowed = masks[sequence].result() if sequence.matcher is not None else [None] * (1 + len(chunk.draft))
        except Exception as error:
            self._fail(sequence, error)
            return []
        job, position, processors = sequence.job, sequence.generated, sequence.processors
        return [
            Row(job.sampling, job.choice, position + ahead, sequence.history, chunk.draft[:ahead], mask, processors)
            for ahead, mask in enumerate(allowed)
        ]

    def _score_prompt(self, sequence: Sequence, positions: range, states: Tensor) -> None:
        assert sequence.prompt_scores is not None
        for first in range(0, len(positions), _SCORED_AT_ONCE):
            part = states[first : first + _SCORED_AT_ONCE]
            logits = self.runner.logits(part, [sequence.job.adapter] * len(part))
            following = sequence.tokens[positions[first] + 1 : positions[first] + 1 + len(part)]
            for scored in score(logits, following, sequence.sampling.prompt_logprobs or 0).result():
                if scored is None:
                    return self._fail(sequence, GenerationFailed(_NO_TOKEN))
                sequence.prompt_scores.append(scored)

    def _collect(self) -> None:
        step = self._in_flight
        if step is None:
            return
        results = step.scores.result() if step.scores else []
        self._in_flight = None
        for chunk in step.chunks:
            sequence = chunk.sequence
            if sequence.done:
                continue
            if not chunk.samples:
                self._cache.register(sequence, chunk.end)
                if chunk.end == sequence.prompt_length and not sequence.sampling.max_tokens:
                    self._end(sequence, Output(sequence.job.id, [], FinishReason.LENGTH, start=sequence.start))
                continue
            assert sequence.pending_row is not None
            rows, first, sequence.pending_row = step.rows[sequence], sequence.pending_row, None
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
            finish = sequence.accept(scored.id, self.info.eos_token_ids)
            if finish is not None or chunk.draft[ahead : ahead + 1] != [scored.id]:
                break
        if chunk.draft:
            self._stats.drafted_tokens += len(chunk.draft)
            self._stats.accepted_draft_tokens += len(accepted) - 1
            sequence.computed += len(accepted) - 1
        self._cache.register(sequence, len(sequence.tokens) - 1)
        output = Output(sequence.job.id, accepted, finish, start=start)
        if finish is not None:
            return self._end(sequence, output)
        self._outputs.append(output)
        if sequence.drafter is not None:
            spare = self.scheduler.cheap_rows // max(1, len(self.scheduler.running)) - 1
            forced = sequence.matcher.result().forced() if spare > 0 and sequence.matcher is not None else []
            sequence.drafter.look_ahead(sequence.tokens, forced, spare)

    def _end(self, sequence: Sequence, output: Output) -> None:
        if not sequence.done:
            self._outputs.append(output)
            self.cancel([output.id])

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        message = str(error)
        if not isinstance(error, GenerationFailed):
            logger.error("A sequence failed", exc_info=error)
            message = "generation failed; the server's log has the cause"
        self._end(sequence, Output(sequence.job.id, [], error=message))

    def _abandon(self, chunks: list[ScheduledChunk], error: Exception) -> None:
        """A failed step costs the sequences in it, unless the device is lost, which raises."""
        if self.config.tensor_parallel_size > 1:  # the ranks are out of step
            raise error
        if self.info.device != "cpu":
            torch.cuda.synchronize(self.info.device)  # a sticky error comes again here
        logger.error("A step failed", exc_info=error)
        no_memory = is_out_of_memory(error)
        reason = "the server ran out of memory" if no_memory else "a step failed; the server's log has the cause"
        step, self._in_flight = self._in_flight, None
        for chunk in chunks + (step.chunks if step else []):
            self._fail(chunk.sequence, GenerationFailed(reason))
