"""A rank other than 0, as a process of its own. It does what `ParallelRunner` tells it, and dies with it."""

import contextlib
import dataclasses
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

from kserve_llm.errors import InvalidRequest, StartupError
from kserve_llm.storage.model import one_line

_LAST_WORD_SECONDS = 10


def main() -> None:
    threading.Thread(target=_end_with_rank_0, daemon=True).start()
    steps, adapters = (Connection(int(pipe)) for pipe in sys.argv[1:])
    config, rank, rendezvous = steps.recv()
    logging.basicConfig(level=logging.WARNING, format=f"%(levelname)s rank {rank.index}: %(message)s")

    # These take seconds, so they come after the lifeline is watched.
    import torch
    import torch.distributed as dist

    from kserve_llm.runtime.loader import Loader

    try:
        loader = Loader(config, rank, lambda message: None)
        network = loader.read_network()
    except StartupError as error:
        steps.send(StartupError(f"rank {rank.index}: {error}"))
        return
    steps.send(None)
    rank.join(rendezvous, loader.device)
    try:
        runner = loader.make_runner(network)
    except StartupError as error:
        # The ranks size the cache alike, so rank 0 is most likely about to report the same, and to end this process.
        time.sleep(_LAST_WORD_SECONDS)
        logging.error("%s", error)
        return
    rank.barrier(loader.device)

    prepared: dict[int, Any] = {}

    def prepare_adapters() -> None:
        for spec, ticket, wanted in _messages(adapters):
            for abandoned in set(prepared) - wanted:
                prepared.pop(abandoned, None)
            try:
                prepared[ticket], _ = runner.prepare_adapter(spec)
                adapters.send(None)
            except Exception as error:  # rank 0 read the same adapter, so this is no fault that a client can mend
                logging.error("An adapter failed to load: %s", one_line(error))
                adapters.send(InvalidRequest(f"the adapter failed to load on rank {rank.index}"))

    threading.Thread(target=prepare_adapters, daemon=True).start()
    for call in _messages(steps):
        match call:
            case "forward", batch, draws:
                if draws:
                    batch = dataclasses.replace(
                        batch, drawn=torch.empty(draws, dtype=torch.int64, device=loader.device)
                    )
                    dist.broadcast(batch.drawn, src=0)
                runner.forward(batch)
            case "install", key, ticket:
                runner.install_adapter(key, prepared.pop(ticket))
                steps.send(None)
            case "drop", key:
                runner.drop_adapter(key)


def _messages(pipe: Connection) -> Iterator[Any]:
    with contextlib.suppress(EOFError, ConnectionError):  # rank 0 is gone
        while True:
            yield pipe.recv()


def _end_with_rank_0() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    try:
        main()
    except Exception:
        logging.exception("The rank failed")
    os._exit(1)  # an orderly exit would wait in NCCL for rank 0, which waits for this rank
