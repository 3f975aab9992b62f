"""The engine's process. It lives exactly as long as its socket to the server."""

import contextlib
import gc
import logging
import os
import pickle
import queue
import signal
import socket
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, NoReturn

from kserve_llm.engine.process.channel import HEADER, HEARTBEAT, LogLine, frame
from kserve_llm.errors import InvalidRequest, StartupError
from kserve_llm.system.hardware import return_freed_memory
from kserve_llm.types import AdapterLoaded, Cancel, DropAdapter, LoadAdapter, Step, Submit

logger = logging.getLogger("kserve_llm.engine")
_GRAMMAR_POLL = 0.002  # seconds between looks, while every sequence waits for its grammar


class _Prepared(NamedTuple):
    key: str
    outcome: Future[tuple[Any, int]]


class Link(logging.Handler):
    """The socket. It carries the log too, so that one process writes it, in one format."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._sending = threading.Lock()
        self.inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def send(self, message: Any) -> None:
        with self._sending, contextlib.suppress(ConnectionError):
            self._socket.sendall(frame(message))

    def emit(self, record: logging.LogRecord) -> None:
        self.send(LogLine(record.name, record.levelno, self.format(record)))

    def _read(self) -> NoReturn:
        stream = self._socket.makefile("rb")
        try:
            while header := stream.read(HEADER.size):
                self.inbox.put(pickle.loads(stream.read(HEADER.unpack(header)[0])))
        finally:
            os._exit(0)  # even in the middle of a step that hangs


class Worker:
    def __init__(self, link: Link) -> None:
        # Imported here, after the link has begun to watch for the server's end.
        from kserve_llm.engine.loop import Engine
        from kserve_llm.runtime.start import load_runner

        self._link, config = link, link.inbox.get()
        self.engine = Engine(load_runner(config, logger.info), config)
        # Now, while no stream can be held up. A tokenizer that fails here fails each constrained request instead.
        with contextlib.suppress(Exception):
            self.engine.grammars.vocabulary()
        self._adapter_threads = ThreadPoolExecutor(2, "adapters")

    def serve(self) -> NoReturn:
        engine, inbox = self.engine, self._link.inbox
        return_freed_memory()
        gc.freeze()  # a full collection over torch's objects would pause every stream
        steps, wait = 0, HEARTBEAT
        while True:
            with contextlib.suppress(queue.Empty):
                self._handle(inbox.get(timeout=wait))
            for _ in range(inbox.qsize()):
                self._handle(inbox.get())
            outputs, stats = engine.step() if engine.busy else [], engine.stats()
            self._link.send(Step(outputs, stats))
            wait = HEARTBEAT if not engine.busy else 0 if outputs or stats.steps > steps else _GRAMMAR_POLL
            steps = stats.steps

    def _handle(self, message: Any) -> None:
        runner = self.engine.runner
        match message:
            case Submit(jobs):
                self.engine.submit(jobs)
            case Cancel(ids):
                self.engine.cancel(ids)
            case LoadAdapter(spec):
                preparing = self._adapter_threads.submit(runner.prepare_adapter, spec)
                preparing.add_done_callback(lambda outcome: self._link.inbox.put(_Prepared(spec.key, outcome)))
            case DropAdapter(key):
                runner.drop_adapter(key)
            case _Prepared(key, outcome):
                self._link.send(self._install(key, outcome))

    def _install(self, key: str, outcome: Future[tuple[Any, int]]) -> AdapterLoaded:
        try:
            prepared, nbytes = outcome.result()
            self.engine.runner.install_adapter(key, prepared)
        except InvalidRequest as error:
            return AdapterLoaded(key, 0, str(error))
        except Exception:
            logger.exception("An adapter could not be loaded")
            return AdapterLoaded(key, 0, "could not be loaded; the server's log has the cause")
        return AdapterLoaded(key, nbytes)


def main() -> NoReturn:
    for stop in (signal.SIGINT, signal.SIGTERM):  # they may go to the whole group, and the server drains first
        signal.signal(stop, signal.SIG_IGN)
    link = Link(int(sys.argv[1]))
    package = logging.getLogger("kserve_llm")
    package.addHandler(link)
    package.setLevel(logging.INFO)
    package.propagate = False
    try:
        worker = Worker(link)
    except StartupError as error:
        link.send(error)
    except Exception as error:
        logger.exception("Loading failed")
        link.send(StartupError(f"cannot load the model: {type(error).__name__}: {error}".splitlines()[0]))
    else:
        link.send(worker.engine.info)
        try:
            worker.serve()
        except Exception:
            logger.exception("The engine failed")
    os._exit(1)


if __name__ == "__main__":
    main()
