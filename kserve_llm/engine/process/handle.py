"""The server's handle on the engine's process. A thread would not do: each torch call would wait for the GIL."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from kserve_llm.config import EngineConfig
from kserve_llm.engine.process import worker
from kserve_llm.errors import StartupError
from kserve_llm.sampling.grammar import STACK_BYTES
from kserve_llm.system.process import Child, frame, receive
from kserve_llm.types import Command, Event, ModelInfo


class EngineProcess:
    """Starts the engine, sends it commands, passes on its events, and notices when it dies or hangs."""

    def __init__(self, step_timeout: float, on_event: Callable[[Event], None], on_death: Callable[[str], None]) -> None:
        self._step_timeout, self._on_event, self._on_death = step_timeout, on_event, on_death
        self._silence = 0.0  # seconds since its last message
        self.running = False

    async def spawn(self) -> None:
        self._process = Child(worker.__name__, RUST_MIN_STACK=str(STACK_BYTES))  # for llguidance's own threads
        self._loaded: asyncio.Future[ModelInfo | StartupError] = asyncio.Future()
        reader, self._writer = await asyncio.open_unix_connection(sock=self._process.channels[0].socket)
        self._listening = asyncio.create_task(self._listen(reader))
        self.running = True

    async def load(self, config: EngineConfig) -> ModelInfo:
        self.send(config)
        if isinstance(outcome := await self._loaded, StartupError):
            raise outcome
        self._watch()
        return outcome

    def send(self, command: Command | EngineConfig) -> None:
        if self.running:
            self._writer.write(frame(command))

    def kill(self) -> None:
        """It holds nothing that needs saving."""
        if self.running:
            self.running = False
            self._writer.transport.abort()
            self._process.kill()
            self._end_loading(StartupError("the server was stopped while the model loaded"))

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        try:
            while self.running:
                message, self._silence = await receive(reader), 0.0
                if isinstance(message, logging.LogRecord):
                    logging.getLogger(message.name).log(message.levelno, "%s", message.msg)
                elif isinstance(message, ModelInfo | StartupError):
                    self._end_loading(message)
                else:
                    self._on_event(message)
        except Exception as error:
            if not isinstance(error, EOFError | ConnectionError):
                worker.logger.exception("A message of the engine could not be handled")
        if self.running and self._loaded.done():
            self._died("died")
        self._end_loading(StartupError("the engine died while loading, as it does when the system runs out of memory"))
        self.kill()

    def _end_loading(self, outcome: ModelInfo | StartupError) -> None:
        with contextlib.suppress(asyncio.InvalidStateError):  # only the first outcome counts
            self._loaded.set_result(outcome)

    def _watch(self) -> None:
        """Counts its own ticks, so that a pause of this process is not blamed on the engine."""
        if self.running and self._silence > self._step_timeout + 2 * worker.HEARTBEAT:
            self._died(f"hung for more than {self._step_timeout:g} s (--step_timeout)")
        elif self.running:
            self._silence += worker.HEARTBEAT
            asyncio.get_running_loop().call_later(worker.HEARTBEAT, self._watch)

    def _died(self, reason: str) -> None:
        self.kill()
        self._on_death(reason)
