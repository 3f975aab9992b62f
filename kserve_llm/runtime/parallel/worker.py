"""A rank other than 0, as a process of its own. It does what `ParallelRunner` tells it, and dies with it."""

import logging
import os
import threading
import time
from typing import Any

from kserve_llm.errors import InvalidRequest, StartupError
from kserve_llm.storage.model import one_line
from kserve_llm.system.process import attach


def main() -> None:
    steps, adapters = attach()
    config, rank, rendezvous = steps.receive()
    logging.basicConfig(level=logging.WARNING, format=f"%(levelname)s rank {rank.index}: %(message)s")

    # These take seconds, so they come after `attach`.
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
        time.sleep(10)
        logging.error("%s", error)
        return
    rank.barrier(loader.device)

    prepared: dict[str, Any] = {}  # this rank's shares of adapters, until they are installed

    def prepare_adapters() -> None:
        for spec in adapters:
            if isinstance(spec, str):  # the key of one that failed on some rank
                prepared.pop(spec, None)
                continue
            try:
                prepared[spec.key], _ = runner.prepare_adapter(spec)
                adapters.send(None)
            except Exception as error:  # rank 0 read the same adapter, so this is no fault that a client can mend
                logging.error("An adapter failed to load: %s", one_line(error))
                adapters.send(InvalidRequest(f"the adapter failed to load on rank {rank.index}"))

    threading.Thread(target=prepare_adapters, daemon=True).start()
    for call in steps:
        match call:
            case "forward", batch:
                if batch.has_pending_tokens:
                    dist.broadcast(runner.sampled, src=0)
                runner.forward(batch)
            case "install", key:
                runner.install_adapter(key, prepared.pop(key))
                steps.send(None)
            case "drop", key:
                runner.drop_adapter(key)


if __name__ == "__main__":
    try:
        main()
    except Exception:
        logging.exception("The rank failed")
    os._exit(1)  # an orderly exit would wait in NCCL for rank 0, which waits for this rank
