"""Tensor parallelism: this process is rank 0, and repeats each of its calls to one worker for every other rank.

Every rank holds the embedding and the head, so only rank 0 computes logits.
"""

import dataclasses
import itertools
import logging
import os
import subprocess
import sys
import tempfile
import threading
import weakref
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import torch.distributed as dist
from torch import Tensor

from kserve_llm.config import EngineConfig
from kserve_llm.errors import StartupError
from kserve_llm.models.batch import Batch
from kserve_llm.models.ranks import Rank
from kserve_llm.runtime.loader import Loader
from kserve_llm.types import AdapterSpec

logger = logging.getLogger(__name__)


class _Worker:
    """Steps go over one pipe and adapters over another, so that reading an adapter holds up no step."""

    def __init__(self, config: EngineConfig, rank: Rank, rendezvous: str) -> None:
        self.rank = rank
        (self.steps, their_steps), (self.adapters, their_adapters) = Pipe(), Pipe()
        pipes = their_steps.fileno(), their_adapters.fileno()
        # Its stdin is a lifeline: however this process ends, the worker sees it close. In a session of its own, it is
        # spared the signals that ask the server to drain.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "kserve_llm.runtime.parallel.worker", *map(str, pipes)],
            stdin=subprocess.PIPE,
            pass_fds=pipes,
            start_new_session=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
        their_steps.close()
        their_adapters.close()
        self.steps.send((config, rank, rendezvous))

    def receive(self, pipe: Connection) -> Any:
        try:
            return pipe.recv()
        except (EOFError, OSError):
            return StartupError(self.obituary())

    def obituary(self) -> str:
        code = self.process.wait()
        return f"rank {self.rank.index} " + (
            f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        )

    def stop(self) -> None:
        self.process.kill()
        self.process.communicate()


@dataclasses.dataclass(eq=False)
class _Prepared:
    """Rank 0's share of an adapter. The workers keep theirs, under the ticket, for as long as this lives."""

    ticket: int
    share: Any


class ParallelRunner:
    def __init__(self, loader: Loader) -> None:
        self._workers: list[_Worker] = []
        self._closed = False
        self._tickets = itertools.count()
        self._prepared = weakref.WeakSet[_Prepared]()
        self._preparing = threading.Lock()
        try:
            self._start(loader)
        except BaseException:
            self.close()
            raise
        self.info = self._local.info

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
            self._local = loader.make_runner(network)
            loader.rank.barrier(loader.device)  # no rank needs the rendezvous any more

    def _watch(self, worker: _Worker) -> None:
        obituary = worker.obituary()
        if not self._closed:
            # The engine's thread may be stuck in an all-reduce, which nothing can interrupt. The server sees the exit.
            logger.critical("The engine stops, because %s", obituary)
            os._exit(1)

    def _tell(self, *call: Any) -> None:
        for worker in self._workers:
            worker.steps.send(call)

    def forward(self, batch: Batch) -> Tensor:
        drawn = batch.drawn if batch.tokens.min() < 0 else None
        self._tell("forward", dataclasses.replace(batch, drawn=None), 0 if drawn is None else len(drawn))
        if drawn is not None:
            dist.broadcast(drawn.contiguous(), src=0)
        return self._local.forward(batch)

    def logits(self, states: Tensor, adapters: list[str | None]) -> Tensor:
        return self._local.logits(states, adapters)

    def release(self, sequence_id: int) -> None:
        """The fused decoder keeps nothing for a sequence but its blocks."""

    def prepare_adapter(self, spec: AdapterSpec) -> tuple[Any, int]:
        with self._preparing:
            share, nbytes = self._local.prepare_adapter(spec)
            prepared = _Prepared(next(self._tickets), share)
            self._prepared.add(prepared)
            for worker in self._workers:
                worker.adapters.send((spec, prepared.ticket, {each.ticket for each in self._prepared}))
            for error in [worker.receive(worker.adapters) for worker in self._workers]:
                if error:
                    raise error
        return prepared, nbytes

    def install_adapter(self, key: str, prepared: _Prepared) -> None:
        self._local.install_adapter(key, prepared.share)
        self._tell("install", key, prepared.ticket)
        for worker in self._workers:  # until it has taken its share, a later `prepare_adapter` could discard that
            worker.receive(worker.steps)

    def drop_adapter(self, key: str) -> None:
        self._local.drop_adapter(key)
        self._tell("drop", key)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        # NCCL's orderly shutdown would wait for the other ranks, so there the group goes with the process.
        if dist.is_initialized() and dist.get_backend() == "gloo":
            dist.destroy_process_group()
        for worker in self._workers:
            worker.stop()
