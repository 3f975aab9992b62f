"""Gives a request's grammar, or refuses it, without compiling anything in the server's own process."""

import asyncio
import hashlib
import json
import socket
import time
from typing import Any

from cachetools import LRUCache

from kserve_llm.config import Config
from kserve_llm.errors import InvalidRequest, Unavailable
from kserve_llm.service.request import Constraint
from kserve_llm.service.text.reply import Reasoning
from kserve_llm.service.text.tools import ToolPlan
from kserve_llm.system.process import Child, frame, receive
from kserve_llm.system.threads import SHARED, SingleFlight
from kserve_llm.types import GrammarSpec, ModelInfo

_CACHED_CHARACTERS = 32 * 2**20
_SMALLEST_ENTRY = _CACHED_CHARACTERS // 1024  # which bounds the number of grammars too
# A compile gets a short try first, and only then a long one, so that slow constraints wait only for each other.
_SHORT_TRY = 0.5  # seconds
_SHORT_TRIES, _LONG_TRIES = 4, 2  # at once
_PENDING = 256  # distinct constraints that are compiling, or waiting to
_NO_THREADS = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}  # as it forks


class Constraints:
    """A cache of grammars for one tokenizer, and the process that compiles them, which starts when first needed."""

    def __init__(self, config: Config, info: ModelInfo, tokenizer: Any) -> None:
        self._config, self._info, self._tokenizer = config, info, tokenizer
        self._cache = LRUCache[bytes, GrammarSpec](_CACHED_CHARACTERS, _size_in_cache)
        self._pending = SingleFlight[GrammarSpec](_PENDING, "constraints may wait to compile")
        self._short_tries, self._long_tries = asyncio.Semaphore(_SHORT_TRIES), asyncio.Semaphore(_LONG_TRIES)
        self._starting = asyncio.Lock()
        self._process: Child | None = None

    async def grammar(
        self, constraint: Constraint | None, plan: ToolPlan | None, reasoning: Reasoning
    ) -> GrammarSpec | None:
        if constraint is None and plan is None:
            return None
        key = self._key(constraint, plan, reasoning)
        field, arguments = constraint.field if constraint else "tools", (constraint, plan, reasoning)
        return self._cache.get(key) or await self._pending.run(key, lambda: self._compile(key, arguments, field))

    def close(self) -> None:
        if self._process:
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

    async def _compile(self, key: bytes, arguments: object, field: str) -> GrammarSpec:
        longest = self._config.constraint_timeout
        for slots, seconds in ((self._short_tries, min(longest, _SHORT_TRY)), (self._long_tries, longest)):
            async with slots:
                if not self._pending.waiters[key]:  # its clients have all left
                    break
                try:
                    answer = await self._ask(arguments, seconds)
                except TimeoutError:
                    continue
            if not isinstance(answer, str):
                raise answer or InvalidRequest("is too large or too deeply nested to compile", field=field)
            self._cache[key] = spec = GrammarSpec(answer)
            return spec
        raise InvalidRequest(f"takes more than {longest:g} s to compile", field=field)

    async def _ask(self, arguments: object, seconds: float) -> Any:
        """The answer of a fork, or None if it crashed. It ends itself after `seconds`."""
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_unix_connection(sock=ours)
        deadline = None
        try:
            with theirs:
                socket.send_fds((await self._started()).channels[1].socket, [b"."], [theirs.fileno()])
            await receive(reader)
            deadline = time.monotonic() + seconds
            writer.write(frame((seconds, arguments)))
            return await receive(reader)
        except (EOFError, OSError):
            if deadline is None:
                raise Unavailable("the compiler of constraints has stopped; try again") from None
            if time.monotonic() >= deadline:
                raise TimeoutError from None
        finally:
            writer.close()

    async def _started(self) -> Child:
        async with self._starting:
            if self._process is None or self._process.poll() is not None:
                self._process = await SHARED.run(self._start)
            return self._process

    def _start(self) -> Child:
        process = Child("kserve_llm.service.constraints.worker", 2, **_NO_THREADS)
        layout = self._tokenizer.backend_tokenizer.to_str() if self._tokenizer.is_fast else ""
        process.channels[0].send((layout, self._info.vocab_size, self._info.eos_token_ids))
        return process


def _size_in_cache(spec: GrammarSpec) -> int:
    return min(max(len(spec.source), _SMALLEST_ENTRY), _CACHED_CHARACTERS)
