"""Gives a request's grammar, or refuses it, without compiling anything in the server's own process."""

import asyncio
import hashlib
import json
import os
import pickle
import socket
import subprocess
import sys
import time
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from kserve_llm.config import Config
from kserve_llm.errors import InvalidRequest, Overloaded, Unavailable
from kserve_llm.service.request import Constraint
from kserve_llm.service.text.reply import Reasoning
from kserve_llm.service.text.tools import ToolPlan
from kserve_llm.types import GrammarSpec, ModelInfo

_CACHED_GRAMMARS = 1024
_CACHED_CHARACTERS = 32 * 2**20
# A compile gets a short try first, and only then a long one, so that slow constraints wait only for each other.
_SHORT_TRY = 0.5  # seconds
_SHORT_TRIES, _LONG_TRIES = 4, 2  # at once
_PENDING = 256  # distinct constraints that are compiling, or waiting to


@dataclass(slots=True)
class _Pending:
    task: asyncio.Task[GrammarSpec | InvalidRequest]
    waiters: int = 0


class Constraints:
    """The compiler's process starts with the first constraint, and ends with this one."""

    def __init__(self, config: Config, info: ModelInfo, tokenizer: Any) -> None:
        self._config, self._info, self._tokenizer = config, info, tokenizer
        self._cache: OrderedDict[bytes, GrammarSpec] = OrderedDict()
        self._pending: dict[bytes, _Pending] = {}
        self._short_tries, self._long_tries = asyncio.Semaphore(_SHORT_TRIES), asyncio.Semaphore(_LONG_TRIES)
        self._starting = asyncio.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._control: socket.socket | None = None

    async def grammar(
        self, constraint: Constraint | None, plan: ToolPlan | None, reasoning: Reasoning
    ) -> GrammarSpec | None:
        if constraint is None and plan is None:
            return None
        key = self._key(constraint, plan, reasoning)
        if key in self._cache:
            self._cache.move_to_end(key)
            return self._cache[key]
        if key not in self._pending:
            if len(self._pending) >= _PENDING:
                raise Overloaded(f"{_PENDING} constraints are waiting to compile")
            self._pending[key] = _Pending(asyncio.create_task(self._compile(key, constraint, plan, reasoning)))
        pending = self._pending[key]
        pending.waiters += 1
        try:
            result = await asyncio.shield(pending.task)  # other requests may wait for it too
        finally:
            pending.waiters -= 1
        if isinstance(result, InvalidRequest):
            raise InvalidRequest(result.message, field=result.field)
        return result

    def close(self) -> None:
        if self._process and self._control:
            self._control.close()
            self._process.kill()
            self._process.wait()

    def _key(self, constraint: Constraint | None, plan: ToolPlan | None, reasoning: Reasoning) -> bytes:
        parts = [reasoning.value]
        if constraint:
            parts += [constraint.kind, constraint.field, self._sized(constraint.value, constraint.field)]
        if plan:
            tools = [(index, tool.name, tool.parameters) for index, tool in plan.tools.items()]
            parts += [repr((plan.format, plan.required, plan.parallel)), self._sized(tools, "tools")]
        return hashlib.sha256("\0".join(parts).encode(errors="surrogatepass")).digest()

    def _sized(self, value: Any, field: str) -> str:
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        size, limit = len(text.encode(errors="surrogatepass")), self._config.max_schema_size
        if size > limit:
            raise InvalidRequest(f"must be at most {limit} bytes as JSON, got {size}", field=field)
        return text

    async def _compile(
        self, key: bytes, constraint: Constraint | None, plan: ToolPlan | None, reasoning: Reasoning
    ) -> GrammarSpec | InvalidRequest:
        field = constraint.field if constraint else "tools"
        order, seconds = (constraint, plan, reasoning), self._config.constraint_timeout
        try:
            try:
                answer = await self._try(key, order, self._short_tries, min(seconds, _SHORT_TRY))
            except TimeoutError:
                answer = await self._try(key, order, self._long_tries, seconds)
        except TimeoutError:
            return InvalidRequest(f"takes more than {seconds:g} s to compile", field=field)
        finally:
            del self._pending[key]
        if not answer:
            return InvalidRequest("is too large or too deeply nested to compile", field=field)
        if isinstance(result := pickle.loads(answer), InvalidRequest):
            return result
        self._cache[key] = spec = GrammarSpec(result)
        characters = sum(len(cached.source) for cached in self._cache.values())
        while len(self._cache) > _CACHED_GRAMMARS or characters > _CACHED_CHARACTERS:
            characters -= len(self._cache.popitem(last=False)[1].source)
        return spec

    async def _try(self, key: bytes, order: object, lane: asyncio.Semaphore, seconds: float) -> bytes:
        async with lane:
            # Nothing is compiled for clients that have all left.
            return await self._ask(order, seconds) if self._pending[key].waiters else b""

    async def _ask(self, order: object, seconds: float) -> bytes:
        """The fork's answer, which is empty if it crashed. It ends itself after `seconds`."""
        loop = asyncio.get_running_loop()
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.setblocking(False)
            try:
                socket.send_fds(await self._started(), [b"."], [theirs.fileno()])
                theirs.close()
                began = await loop.sock_recv(ours, 1)
            except OSError:
                began = b""
            if not began:
                raise Unavailable("the compiler of constraints has stopped; try again")
            pieces, deadline = [], time.monotonic() + seconds
            try:
                await loop.sock_sendall(ours, pickle.dumps((seconds, order)))
                while piece := await loop.sock_recv(ours, 2**20):
                    pieces.append(piece)
            except ConnectionError:
                return b""
            if not pieces and time.monotonic() >= deadline:
                raise TimeoutError
            return b"".join(pieces)

    async def _started(self) -> socket.socket:
        async with self._starting:
            if self._control is None or self._process is None or self._process.poll() is not None:
                self.close()
                self._process, self._control = await asyncio.to_thread(self._start)
            return self._control

    def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        ours, theirs = socket.socketpair()
        # A process that forks must have no threads.
        quiet = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "kserve_llm.service.constraints.worker", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | quiet | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )
        assert process.stdin
        layout = self._tokenizer.backend_tokenizer.to_str() if self._tokenizer.is_fast else ""
        with process.stdin:
            pickle.dump((layout, self._info.vocab_size, self._info.eos_token_ids), process.stdin)
        return process, ours
