"""Tensor parallelism: this process is rank 0, and repeats each of its calls to one worker for every other rank.

Every rank holds the embedding and the head, so only rank 0 computes logits.
"""

import dataclasses
import logging
import os
import tempfile
import threading
from typing import Any

import torch.distributed as dist
from torch import Tensor

from kserve_llm.config import EngineConfig
from kserve_llm.errors import StartupError
from kserve_llm.models.batch import Batch
from kserve_llm.models.ranks import Rank
from kserve_llm.runtime.loader import Loader
from kserve_llm.system.process import Channel, Child
from kserve_llm.types import AdapterSpec

logger = logging.getLogger(__name__)


class _Worker(Child):
    """Another rank's process. Adapters have a channel of their own, so that reading one holds up no step."""

    def __init__(self, config: EngineConfig, rank: Rank, rendezvous: str) -> None:
        super().__init__("kserve_llm.runtime.parallel.worker", channels=2)
        self.rank, (self.steps, self.adapters) = rank, self.channels
        self.steps.send((config, rank, rendezvous))

    def receive(self, channel: Channel) -> Any:
        for answer in channel:
            return answer
        return StartupError(self.exit_reason())

    def exit_reason(self) -> str:
        code = self.wait()
        return f"rank {self.rank.index} {'was killed by signal' if code < 0 else 'exited with code'} {abs(code)}"


class ParallelRunner:
    """A `Runner` for a model that is split over several processes."""

    def __init__(self, loader: Loader) -> None:
        self._workers: list[_Worker] = []
        self._closed = False
        self._preparing = threading.Lock()
        try:
            self._start(loader)
        except BaseException:
            self.close()
            raise
        self.info = self.local.info

    def _start(self, loader: Loader) -> None:
        config = dataclasses.replace(loader.config, model_id=str(loader.folder))
        with tempfile.TemporaryDirectory(prefix="kserve-llm-") as folder:
            rendezvous = f"{folder}/ranks"
            for index in range(1, loader.rank.count):
                self._workers.append(_Worker(config, Rank(index, loader.rank.count), rendezvous))
            network = loader.read_network()
            for worker in self._workers:
                if error := worker.receive(worker.steps):
                    raise error
            for worker in self._workers:
                threading.Thread(target=self._watch, args=(worker,), name="rank watch", daemon=True).start()
            loader.rank.join(rendezvous, loader.device)
            self.local = loader.make_runner(network)
            loader.rank.barrier(loader.device)  # no rank needs the rendezvous any more

    def _watch(self, worker: _Worker) -> None:
        reason = worker.exit_reason()
        if not self._closed:
            # The engine's thread may be stuck in an all-reduce, which nothing can interrupt. The server sees the exit.
            logger.critical("The engine stops, because %s", reason)
            os._exit(1)

    def _broadcast(self, *call: Any) -> None:
        for worker in self._workers:
            worker.steps.send(call)

    def forward(self, batch: Batch) -> Tensor:
        self._broadcast("forward", batch)
        if batch.has_pending_tokens:
            dist.broadcast(self.local.sampled, src=0)
        return self.local.forward(batch)

    def logits(self, states: Tensor, adapters: list[str | None]) -> Tensor:
        return self.local.logits(states, adapters)

    def release(self, sequence_id: int) -> None:
        """The fused decoder keeps nothing for a sequence but its blocks."""

    def prepare_adapter(self, spec: AdapterSpec) -> tuple[Any, int]:
        with self._preparing:
            share, nbytes = self.local.prepare_adapter(spec)
            for worker in self._workers:
                worker.adapters.send(spec)
            if errors := [error for worker in self._workers if (error := worker.receive(worker.adapters))]:
                for worker in self._workers:
                    worker.adapters.send(spec.key)  # so that no rank keeps its share
                raise errors[0]
        return share, nbytes

    def install_adapter(self, key: str, prepared: Any) -> None:
        self.local.install_adapter(key, prepared)
        self._broadcast("install", key)
        for worker in self._workers:  # until it has taken its share, a later `prepare_adapter` could replace that
            worker.receive(worker.steps)

    def drop_adapter(self, key: str) -> None:
        self.local.drop_adapter(key)
        self._broadcast("drop", key)

    def close(self) -> None:
        self._closed = True
        # NCCL's orderly shutdown would wait for the other ranks, so there the group goes with the process.
        if dist.is_initialized() and dist.get_backend() == "gloo":
            dist.destroy_process_group()
        for worker in self._workers:
            worker.kill()
            worker.wait()
