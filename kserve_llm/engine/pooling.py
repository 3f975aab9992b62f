"""The engine of an embedder or a classifier. A text needs one pass and no cache, so a step is whole texts, packed."""

import logging
import threading
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import NamedTuple

from kserve_llm.errors import is_out_of_memory
from kserve_llm.models.pooling.model import PoolingModel, before_layer
from kserve_llm.types import FinishReason, Job, ModelInfo, Output, Start, Stats

logger = logging.getLogger(__name__)
_LONG_POLL = 0.01  # seconds that a step with nothing else to do waits for a long text
_TURNS = 8  # of so many of a tenant's texts, one is of the priority that has waited longest


@dataclass(slots=True)
class _Tenant:
    """One tenant's requests, by priority, and the tokens that it was served over its weight."""

    served: float
    requests: dict[int, deque[deque[Job]]] = field(default_factory=dict)  # the least recently served first
    texts: int = 0  # that it was served

    @property
    def next_priority(self) -> int:
        return min(self.requests) if (self.texts + 1) % _TURNS else next(iter(self.requests))


class TextQueue:
    """Tenants share tokens by weight. A tenant's most urgent requests take turns, a text each."""

    def __init__(self) -> None:
        self._tenants: dict[str, _Tenant] = {}
        self._clock = 0.0  # where a tenant starts that was idle, so that it saves up nothing
        self.submitted: dict[int, float] = {}  # the jobs that wait, and since when

    def add(self, jobs: list[Job]) -> None:
        if jobs:
            share = jobs[0].share
            tenant = self._tenants.setdefault(share.tenant, _Tenant(self._clock))
            tenant.requests.setdefault(share.priority, deque()).append(deque(jobs))
            self.submitted |= dict.fromkeys((job.id for job in jobs), time.monotonic())

    def take(self, most_tokens: float) -> tuple[Job, float] | None:
        """The next text and the seconds that it waited, unless it is longer. A cancelled one is dropped here."""
        while self._tenants:
            name, tenant = min(self._tenants.items(), key=lambda pair: pair[1].served)
            turns = tenant.requests[priority := tenant.next_priority]
            if turns[0][0].id in self.submitted and len(turns[0][0].prompt) > most_tokens:
                break
            job = (request := turns.popleft()).popleft()
            if request and self.submitted:
                turns.append(request)
            del tenant.requests[priority]
            if turns:
                tenant.requests[priority] = turns
            if not tenant.requests:
                del self._tenants[name]
            if job.id in self.submitted:
                tenant.served += len(job.prompt) / job.share.weight
                tenant.texts += 1
                self._clock = min(each.served for each in (self._tenants or {name: tenant}).values())
                return job, time.monotonic() - self.submitted.pop(job.id)
        return None


class _Cancelled(Exception):
    """Ends a long text's pass at its next layer."""


class _LongPass(NamedTuple):
    """A text that is longer than a step, while it runs."""

    id: int
    outputs: Future[list[Output]]
    cancelled: threading.Event


class PoolingEngine:
    """A text that is longer than a step cannot be split, so it runs on a second thread and holds up no other."""

    def __init__(self, model: PoolingModel, info: ModelInfo) -> None:
        self._model, self.info = model, info
        self._short, self._long = TextQueue(), TextQueue()
        self._long_thread = ThreadPoolExecutor(1, "long-texts")
        self._long_pass: _LongPass | None = None
        self._steps = self._last_step = 0

    @property
    def busy(self) -> bool:
        return bool(self._short.submitted or self._long.submitted or self._long_pass)

    def stats(self) -> Stats:
        running = self._last_step * bool(self._short.submitted) + (self._long_pass is not None)
        return Stats(running=running, waiting=len(self._short.submitted) + len(self._long.submitted), steps=self._steps)

    def submit(self, jobs: list[Job]) -> None:
        most = self.info.max_num_batched_tokens
        self._short.add([job for job in jobs if len(job.prompt) <= most])
        self._long.add([job for job in jobs if len(job.prompt) > most])

    def cancel(self, ids: list[int]) -> None:
        for job_id in ids:
            self._short.submitted.pop(job_id, None)
            self._long.submitted.pop(job_id, None)
        if self._long_pass is not None and self._long_pass.id in ids:
            self._long_pass.cancelled.set()

    def step(self) -> list[Output]:
        if self._long_pass is None and (long := self._long.take(self.info.max_model_len)):
            cancelled = threading.Event()
            self._long_pass = _LongPass(
                long[0].id, self._long_thread.submit(self._run_long, long, cancelled), cancelled
            )
        taken, room = list[tuple[Job, float]](), self.info.max_num_batched_tokens
        while len(taken) < self.info.max_num_seqs and (text := self._short.take(room)):
            taken.append(text)
            room -= len(text[0].prompt)
        self._steps, self._last_step = self._steps + bool(taken), len(taken)
        outputs = self._run(taken) if taken else []
        if (running := self._long_pass) and wait([running.outputs], 0 if taken else _LONG_POLL).done:
            self._steps, self._long_pass = self._steps + 1, None
            outputs += running.outputs.result()
        return outputs

    def _run_long(self, text: tuple[Job, float], cancelled: threading.Event) -> list[Output]:
        def check() -> None:
            if cancelled.is_set():
                raise _Cancelled

        before_layer.set(check)
        return self._run([text])

    def _run(self, texts: list[tuple[Job, float]]) -> list[Output]:
        try:
            vectors = self._model([job for job, _ in texts])
        except _Cancelled:
            return []
        except Exception as error:
            if "CUDA error" in str(error) and not is_out_of_memory(error):  # the device is lost, and so is the engine
                raise
            if len(texts) > 1:  # only the text that is at fault may fail
                return [output for text in texts for output in self._run([text])]
            logger.error("A text failed", exc_info=error)
            reason = "the server ran out of memory" if is_out_of_memory(error) else "the server's log has the cause"
            return [Output(texts[0][0].id, [], error=f"the model failed on an input: {reason}")]
        return [
            Output(job.id, [], FinishReason.EOS_TOKEN, start=Start(waited, 0, None), vector=vector.tobytes())
            if finite
            else Output(job.id, [], error="the model's result is not finite; a wider --dtype may help")
            for (job, waited), vector, finite in zip(
                texts, vectors.numpy(), vectors.isfinite().all(1).tolist(), strict=True
            )
        ]
