"""The engine's process."""

import contextlib
import gc
import logging
import math
import os
import queue
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from logging.handlers import QueueHandler
from types import SimpleNamespace
from typing import Any, NoReturn

from kserve_llm.errors import InvalidRequest, StartupError
from kserve_llm.system.hardware import REST, return_freed_memory
from kserve_llm.system.process import Channel, attach
from kserve_llm.types import AdapterLoaded, Cancel, DropAdapter, LoadAdapter, Step, Submit

logger = logging.getLogger("kserve_llm.engine")
HEARTBEAT = 0.5  # seconds: an idle engine reports this often, so that silence means a hang
_GRAMMAR_POLL = 0.002  # seconds between looks, while every sequence waits for its grammar


class Worker:
    """Steps the engine, and between steps obeys the server's commands."""

    def __init__(self, channel: Channel) -> None:
        # These take seconds, and the server imports this module too.
        from kserve_llm.engine.loop import Engine
        from kserve_llm.engine.start import load_engine

        self._channel, config = channel, channel.receive()
        self._inbox = queue.SimpleQueue[Any]()
        self.engine = load_engine(config, logger.info)
        if isinstance(self.engine, Engine):
            self._runner = self.engine.runner  # no other engine is sent adapters
            # Now, while no stream can be held up. A tokenizer that fails here fails each constrained request instead.
            with contextlib.suppress(Exception):
                self.engine.grammars.vocabulary()
        self._adapter_threads = ThreadPoolExecutor(2, "adapters")

    def _listen(self) -> None:
        for command in self._channel:
            self._inbox.put(command)

    def serve(self) -> NoReturn:
        threading.Thread(target=self._listen, daemon=True).start()
        engine, inbox = self.engine, self._inbox
        return_freed_memory()
        gc.freeze()  # a full collection over torch's objects would pause every stream
        steps, wait, tidy_at = 0, HEARTBEAT, math.inf
        while True:
            with contextlib.suppress(queue.Empty):
                self._handle(inbox.get(timeout=wait))
            for _ in range(inbox.qsize()):
                self._handle(inbox.get())
            outputs, stats = engine.step() if engine.busy else [], engine.stats()
            self._channel.send(Step(outputs, stats))
            wait = HEARTBEAT if not engine.busy else 0 if outputs or stats.steps > steps else _GRAMMAR_POLL
            if stats.steps > steps or engine.busy:
                tidy_at = time.monotonic() + REST
            elif time.monotonic() > tidy_at:
                tidy_at = math.inf
                return_freed_memory()
            steps = stats.steps

    def _handle(self, message: Any) -> None:
        match message:
            case Submit(jobs):
                self.engine.submit(jobs)
            case Cancel(ids):
                self.engine.cancel(ids)
            case LoadAdapter(spec):
                preparing = self._adapter_threads.submit(self._runner.prepare_adapter, spec)
                preparing.add_done_callback(lambda outcome: self._inbox.put((spec.key, outcome)))
            case DropAdapter(key):
                self._runner.drop_adapter(key)
            case str(key), Future() as outcome:  # an adapter has been read
                self._channel.send(self._install(key, outcome))

    def _install(self, key: str, outcome: Future[tuple[Any, int]]) -> AdapterLoaded:
        try:
            prepared, nbytes = outcome.result()
            self._runner.install_adapter(key, prepared)
        except InvalidRequest as error:
            return AdapterLoaded(key, 0, str(error))
        except Exception:
            logger.exception("An adapter could not be loaded")
            return AdapterLoaded(key, 0, "could not be loaded; the server's log has the cause")
        return AdapterLoaded(key, nbytes)


def main() -> NoReturn:
    (channel,) = attach()
    package = logging.getLogger("kserve_llm")
    package.addHandler(QueueHandler(SimpleNamespace(put_nowait=channel.send)))  # the server writes the whole log
    package.setLevel(logging.INFO)
    package.propagate = False
    try:
        worker = Worker(channel)
    except StartupError as error:
        channel.send(error)
    except Exception as error:
        logger.exception("Loading failed")
        channel.send(StartupError(f"cannot load the model: {type(error).__name__}: {error}".splitlines()[0]))
    else:
        channel.send(worker.engine.info)
        try:
            worker.serve()
        except Exception:
            logger.exception("The engine failed")
    os._exit(1)


if __name__ == "__main__":
    main()
