"""The server's handle on the engine's process. A thread would not do: each torch call would wait for the GIL."""

import asyncio
import logging
import os
import pickle
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kserve_llm.config import EngineConfig
from kserve_llm.engine.process.channel import HEADER, HEARTBEAT, LogLine, frame
from kserve_llm.errors import StartupError
from kserve_llm.types import Command, Event, ModelInfo


class EngineProcess(asyncio.Protocol):
    def __init__(
        self,
        config: EngineConfig,
        step_timeout: float,
        on_event: Callable[[Event], None],
        on_death: Callable[[str], None],
    ) -> None:
        self._config, self._step_timeout = config, step_timeout
        self._on_event, self._on_death = on_event, on_death
        self._process: subprocess.Popen[bytes] | None = None
        self._buffer = bytearray()
        self._heard = 0.0
        self.running = False

    async def spawn(self) -> None:
        loop = asyncio.get_running_loop()
        ours, theirs = socket.socketpair()
        with theirs:
            # Not multiprocessing, which would run the user's main script, and kserve with it, a second time.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "kserve_llm.engine.process.worker", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )
        self._loaded: asyncio.Future[ModelInfo | StartupError] = loop.create_future()
        self._transport, _ = await loop.create_unix_connection(lambda: self, sock=ours)
        self.running = True

    async def load(self, folder: str) -> ModelInfo:
        self.send(replace(self._config, model_id=folder))
        outcome = await self._loaded
        if isinstance(outcome, StartupError):
            raise outcome
        self._watch()
        return outcome

    def send(self, command: Command | EngineConfig) -> None:
        if self.running:
            self._transport.write(frame(command))

    def kill(self) -> None:
        """It holds nothing that needs saving."""
        if self.running:
            self.running = False
            self._transport.abort()
            self._settle(StartupError("the server was stopped while the model loaded"))
        if self._process is not None:
            self._process.kill()

    def data_received(self, data: bytes) -> None:
        self._heard = time.monotonic()
        self._buffer += data
        while len(self._buffer) >= HEADER.size:
            end = HEADER.size + HEADER.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                return
            message: Any = pickle.loads(self._buffer[HEADER.size : end])
            del self._buffer[:end]
            if isinstance(message, LogLine):
                logging.getLogger(message.logger).log(message.level, "%s", message.message)
            elif isinstance(message, ModelInfo | StartupError):
                self._settle(message)
            else:
                self._on_event(message)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.running:
            return
        if self._loaded.done():
            return self._died("died")
        self._settle(StartupError("the engine died while loading, as it does when the system runs out of memory"))
        self.kill()

    def _settle(self, outcome: ModelInfo | StartupError) -> None:
        if not self._loaded.done():
            self._loaded.set_result(outcome)

    def _watch(self, silent: float = 0.0, heard: float = 0.0) -> None:
        """Counts its own ticks, so that a pause of this process is not blamed on the engine."""
        silent = silent + HEARTBEAT if heard == self._heard else 0.0
        if self.running and silent > self._step_timeout + HEARTBEAT:
            self._died(f"hung for more than {self._step_timeout:g} s (--step_timeout)")
        elif self.running:
            asyncio.get_running_loop().call_later(HEARTBEAT, self._watch, silent, self._heard)

    def _died(self, reason: str) -> None:
        self.kill()
        self._on_death(reason)
