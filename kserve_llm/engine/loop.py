"""The engine: schedule, run, deliver. It is the same in a process of its own and inside a test."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kserve_llm.config import EngineConfig
from kserve_llm.engine.batch import build_batch, unscored_positions
from kserve_llm.engine.scheduler import Scheduler, Span
from kserve_llm.engine.sequence import Sequence
from kserve_llm.engine.speculate import Drafter
from kserve_llm.errors import GenerationFailed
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
class _Launched:
    """A step whose draws the host has yet to read."""

    spans: list[Span]
    rows: dict[Sequence, list[Row]] = field(default_factory=dict)
    scores: Scores | None = None


class Engine:
    def __init__(self, runner: Runner, config: EngineConfig, run_ahead: bool | None = None) -> None:
        """With `run_ahead`, the default on CUDA, a forward pass starts before the last step's tokens are read."""
        self.runner = runner
        self.info = info = runner.info
        self._stats = Stats()
        self.scheduler = Scheduler(info, self._stats, runner.release)
        self.config = config
        self._run_ahead = info.paged and (info.device != "cpu" if run_ahead is None else run_ahead)
        self.grammars = Grammars(info.folder, info.vocab_size, info.eos_token_ids, config.trust_remote_code)
        self._processors = Processors(config.logits_processors, info.folder, config.trust_remote_code)
        self._mask_threads = ThreadPoolExecutor(min(info.threads, 8), "masks")
        self._sequences: dict[int, Sequence] = {}
        self._launched: _Launched | None = None
        self._outputs: list[Output] = []

    @property
    def busy(self) -> bool:
        return bool(self._sequences or self._launched or self._outputs)

    def stats(self) -> Stats:
        running, waiting, pool = self.scheduler.running, self.scheduler.waiting, self.scheduler.pool
        stats = replace(self._stats, running=len(running), waiting=len(waiting), used_blocks=pool.size - pool.free)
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
                    sequence.guide = self.grammars.compile(job.grammar)
                if job.processors:
                    sequence.chain = self._processors.start(job.processors, job.prompt)
                elif self.config.speculation and self.info.paged:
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
        spans = self.scheduler.schedule()
        try:
            if spans:
                self._run(spans)
            if not (spans and self._run_ahead) or any(map(self._needs_last_token, self.scheduler.running)):
                self._collect()
        except Exception as error:
            self._abandon(spans, error)
        outputs, self._outputs = self._outputs, []
        return outputs

    def _needs_last_token(self, sequence: Sequence) -> bool:
        return sequence.chain is not None or (sequence.drafter is not None and bool(sequence.drafter.draft(1)))

    def _run(self, spans: list[Span]) -> None:
        self._stats.steps += 1
        before = self._launched
        batch = build_batch(spans, before.scores.tokens if before and before.scores else None)
        masks = {} if before else self._start_masks(spans)
        states = self.runner.forward(batch)
        if before:  # the device is busy now, so this is the time for the host's work
            self._collect()
            masks = self._start_masks(spans)
        self._launch_draws(spans, states, masks)

    def _start_masks(self, spans: list[Span]) -> _Masks:
        def compute(guide: Future[Any], draft: list[int]) -> Any:
            return guide.result().masks(draft)

        return {
            span.sequence: self._mask_threads.submit(compute, span.sequence.guide, span.draft)
            for span in spans
            if span.sequence.guide is not None and span.draws and not span.sequence.done
        }

    def _launch_draws(self, spans: list[Span], states: Tensor, masks: _Masks) -> None:
        launched, picked, adapters, offset = _Launched(spans), list[int](), list[str | None](), 0
        for span in spans:
            sequence = span.sequence
            if positions := unscored_positions(span):
                self._score_prompt(sequence, positions, states[offset : offset + len(positions)])
                offset += len(positions)
            if span.draws and (rows := self._rows(span, masks)):
                launched.rows[sequence], sequence.unseen = rows, len(picked)
                picked += range(offset, offset + len(rows))
                adapters += [sequence.job.adapter] * len(rows)
            offset += span.draws + len(span.draft)
        self._launched = launched
        if picked:
            states = states if len(picked) == len(states) else states[upload(picked, np.int64, states.device)]
            every_row = [row for rows in launched.rows.values() for row in rows]
            launched.scores = sample(self.runner.logits(states, adapters), every_row, self.info.eos_token_ids)

    def _rows(self, span: Span, masks: _Masks) -> list[Row]:
        """One for the next token, and one after each draft token that the grammar allows."""
        sequence = span.sequence
        if sequence.done:
            return []
        try:
            allowed = masks[sequence].result() if sequence.guide is not None else [None] * (1 + len(span.draft))
        except Exception as error:
            self._fail(sequence, error)
            return []
        job, position = sequence.job, sequence.generated
        return [
            Row(job.sampling, job.choice, position + ahead, sequence.history, span.draft[:ahead], mask, sequence.chain)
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
        launched = self._launched
        if launched is None:
            return
        results = launched.scores.result() if launched.scores else []
        self._launched = None
        for span in launched.spans:
            sequence = span.sequence
            if sequence.done:
                continue
            if not span.draws:
                self.scheduler.publish(sequence, span.end)
                if span.end == sequence.prompt_length and not sequence.sampling.max_tokens:
                    self._end(sequence, Output(sequence.job.id, [], FinishReason.LENGTH, start=sequence.start()))
                continue
            assert sequence.unseen is not None
            rows, first, sequence.unseen = launched.rows[sequence], sequence.unseen, None
            try:
                self._accept(span, rows, results[first : first + len(rows)])
            except Exception as error:
                self._fail(sequence, error)

    def _accept(self, span: Span, rows: list[Row], results: list[ScoredToken | None]) -> None:
        sequence, accepted, finish = span.sequence, list[ScoredToken](), None
        start = sequence.start()
        for ahead, (row, scored) in enumerate(zip(rows, results, strict=True)):
            if row.error is not None or scored is None:
                raise GenerationFailed(row.error or _NO_TOKEN)
            accepted.append(scored)
            finish = sequence.accept(scored.id, self.info.eos_token_ids)
            if finish is not None or span.draft[ahead : ahead + 1] != [scored.id]:
                break
        if span.draft:
            self._stats.drafted_tokens += len(span.draft)
            self._stats.accepted_draft_tokens += len(accepted) - 1
            sequence.computed += len(accepted) - 1
        self.scheduler.publish(sequence, len(sequence.tokens) - 1)
        output = Output(sequence.job.id, accepted, finish, start=start)
        if finish is not None:
            return self._end(sequence, output)
        self._outputs.append(output)
        if sequence.drafter is not None:
            if (spare := self.scheduler.cheap_rows // max(1, len(self.scheduler.running)) - 1) > 0:
                forced = sequence.guide.result().forced() if sequence.guide is not None else []
                sequence.drafter.look_ahead(sequence.tokens, forced, spare)
            else:
                sequence.drafter.forget()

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

    def _abandon(self, spans: list[Span], error: Exception) -> None:
        """A failed step costs the sequences in it, unless the device is lost, which raises."""
        if self.config.tensor_parallel_size > 1:  # the ranks are out of step
            raise error
        if self.info.device != "cpu":
            torch.cuda.synchronize(self.info.device)  # a sticky error comes again here
        logger.error("A step failed", exc_info=error)
        no_memory = isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)
        reason = "the server ran out of memory" if no_memory else "a step failed; the server's log has the cause"
        launched, self._launched = self._launched, None
        for span in spans + (launched.spans if launched else []):
            self._fail(span.sequence, GenerationFailed(reason))
