"""Gives a request's grammar, or refuses it, without compiling anything in the server's own process."""

import asyncio
import contextlib
import hashlib
import json
import logging
import os
import signal
import socket
import sys
import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cachetools import LRUCache

from kserve_llm.config import Config
from kserve_llm.errors import GenerationFailed, InvalidRequest, Unavailable
from kserve_llm.service.request import Constraint, Tool
from kserve_llm.service.text.formats.plan import Enforcement, ReplyPlan
from kserve_llm.system.hardware import return_freed_memory
from kserve_llm.system.process import NO_THREADS, Child, frame, receive
from kserve_llm.system.threads import SHARED, SingleFlight, Turns
from kserve_llm.types import ModelInfo

logger = logging.getLogger(__name__)
_CACHED_BYTES = 32 * 2**20
_SMALLEST_ENTRY = _CACHED_BYTES // 1024  # which bounds the number of grammars too
# A compile gets a short try first, and only then a long one, so that slow constraints wait only for each other.
_SHORT_TRY = 0.5  # seconds
_SHORT_TRIES, _LONG_TRIES = 4, 2  # at once
# Before both comes a try that takes only idle cores, so that a flood of new constraints leaves the others to the model.
_IDLE_TRY, _IDLE_NICENESS = 0.25, 19
_SILENCE, _START = 5.0, 60.0  # seconds without an answer after which a compiler is replaced: later, and at first
_PENDING = 256  # distinct constraints that are compiling, or waiting to, for each tenant


class Constraints:
    """A cache of grammars for one tokenizer, and the process that compiles them, which starts when first needed."""

    def __init__(self, config: Config, info: ModelInfo, tokenizer: Any, tokenizer_file: str | None = None) -> None:
        """The engine reads `tokenizer_file`, where the tokenizer is not the model's."""
        self._config, self._info, self._tokenizer, self._tokenizer_file = config, info, tokenizer, tokenizer_file
        self._cache = LRUCache[bytes, Enforcement](_CACHED_BYTES, _size_in_cache)
        self._pending = SingleFlight[Enforcement](_PENDING, "constraints may wait to compile")
        self._short_tries, self._long_tries = Turns(_SHORT_TRIES), Turns(_LONG_TRIES)
        self._starting = asyncio.Lock()
        self._process: Child | None = None
        self._proven: Child | None = None  # the last that has answered, and so has loaded
        self._end_last: Callable[[], object] = lambda: None

    async def enforcement(self, constraint: Constraint | None, plan: ReplyPlan | None) -> Enforcement:
        if constraint is None and (plan is None or (plan.calls is None and plan.budget is None)):
            return Enforcement.without_calls(None, plan)
        key = self._key(constraint, plan)
        field, arguments = constraint.field if constraint else "tools", ("compile", constraint, plan)
        return self._cache.get(key) or await self._pending.run(key, lambda: self._compile(key, arguments, field))

    async def check_call(self, tool: Tool, arguments: str) -> None:
        """Raise unless a finished call fits the whole of its tool's schema."""
        try:
            reason = await self._try(("check", tool, arguments), lambda: True, idle_first=False)
        except TimeoutError:
            reason = f"checking it takes more than {self._config.constraint_timeout:g} s (--constraint_timeout)"
        if reason != "":
            reason = reason or "it could not be checked"
            raise GenerationFailed(f"the model's call of the strict tool {tool.name} does not fit its schema: {reason}")

    def _key(self, constraint: Constraint | None, plan: ReplyPlan | None) -> bytes:
        parts = [repr((plan.format, plan.stage, plan.budget))] if plan else []
        if constraint:
            parts += [constraint.kind, constraint.field, self._sized(constraint.value, constraint.field)]
        if plan and plan.tools:
            tools = [
                (index, tool.name, tool.parameters, tool.grammar and (tool.grammar.kind, tool.grammar.value))
                for index, tool in plan.tools.tools.items()
            ]
            parts += [repr((plan.tools.required, plan.tools.parallel)), self._sized(tools, "tools")]
        return hashlib.sha256("\0".join(parts).encode(errors="surrogatepass")).digest()

    def _sized(self, value: Any, field: str) -> str:
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        size, limit = len(text.encode(errors="surrogatepass")), self._config.max_schema_size
        if size > limit:
            raise InvalidRequest(f"must be at most {limit} bytes as JSON (--max_schema_size), got {size}", field=field)
        return text

    async def _compile(self, key: bytes, arguments: object, field: str) -> Enforcement:
        try:
            answer = await self._try(arguments, lambda: bool(self._pending.waiters[key]))
        except TimeoutError:
            message = f"takes more than {self._config.constraint_timeout:g} s to compile (--constraint_timeout)"
            raise InvalidRequest(message, field=field) from None
        if not isinstance(answer, Enforcement):
            raise answer or InvalidRequest("is too large or too deeply nested to compile", field=field)
        if answer.grammar:
            file, ends = self._tokenizer_file, self._info.eos_token_ids
            answer = replace(answer, grammar=replace(answer.grammar, tokenizer_file=file, eos_token_ids=ends))
        self._cache[key] = answer
        return answer

    async def _try(self, arguments: object, wanted: Callable[[], bool], idle_first: bool = True) -> Any:
        longest = self._config.constraint_timeout
        tries = [(self._short_tries, min(longest, _SHORT_TRY), 0), (self._long_tries, longest, 0)]
        if idle_first:  # not for a finished call, whose reply would wait while the model keeps the cores busy
            tries.insert(0, (self._short_tries, min(longest, _IDLE_TRY), _IDLE_NICENESS))
        for slots, seconds, niceness in tries:
            async with slots.take():
                if not wanted():  # its clients have all left
                    break
                with contextlib.suppress(TimeoutError):
                    return await self._ask(arguments, seconds, niceness)
        raise TimeoutError

    async def _ask(self, arguments: object, seconds: float, niceness: int = 0) -> Any:
        """The answer of a fork, or None if it crashed. A compiler that gives no fork is replaced, and asked again."""
        for is_last in (False, True):
            try:
                process = await self._started()
            except OSError as error:
                raise Unavailable("the compiler of constraints could not start; try again") from error
            ours, theirs = socket.socketpair()
            reader, writer = await asyncio.open_unix_connection(sock=ours)
            try:
                try:
                    with theirs:
                        socket.send_fds(process.channels[1].socket, [b"."], [theirs.fileno()])
                    fork = await asyncio.wait_for(receive(reader), _SILENCE if process is self._proven else _START)
                except (EOFError, OSError):  # a timeout too
                    self._discard(process)
                    if is_last:
                        raise Unavailable("the compiler of constraints has stopped; try again") from None
                else:
                    self._proven = process
                    return await _answer_of(fork, reader, writer, frame((seconds, niceness, arguments)), seconds)
            finally:
                writer.close()

    def _discard(self, process: Child) -> None:
        if process is self._process:
            logger.warning("The compiler of constraints has stopped answering, and is replaced")
            self._process = None
            process.kill()

    async def _started(self) -> Child:
        async with self._starting:
            if self._process is None or self._process.poll() is not None:
                self._process = await SHARED.run(self._start)
            return self._process

    def _start(self) -> Child:
        process = Child("kserve_llm.service.constraints.worker", 2, **NO_THREADS)  # since it forks
        self._end_last()  # or its finalizer would keep the one that is replaced as a zombie, with its descriptors
        self._end_last = weakref.finalize(self, process.kill)
        layout = self._tokenizer.backend_tokenizer.to_str() if self._tokenizer.is_fast else ""
        setup = process.channels[0]
        setup.socket.settimeout(_START)
        with contextlib.suppress(TimeoutError):  # it will give no fork either
            setup.send((layout, self._info.vocab_size, self._info.eos_token_ids))
        return_freed_memory()
        return process


async def _answer_of(
    fork: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, question: bytes, seconds: float
) -> Any:
    """A fork ends itself after `seconds`, unless it is stopped."""
    deadline = time.monotonic() + seconds  # before the fork starts its own clock, or its end could pass for a crash
    writer.write(question)
    try:
        return await asyncio.wait_for(receive(reader), seconds + _SILENCE)
    except TimeoutError:  # its end of the socket is still open, so the id is still its own
        with contextlib.suppress(ProcessLookupError):
            os.kill(fork, signal.SIGKILL)
        raise
    except (EOFError, OSError):
        if time.monotonic() >= deadline:
            raise TimeoutError from None


def _size_in_cache(entry: Enforcement) -> int:
    return min(max(sys.getsizeof(entry.grammar.source) if entry.grammar else 0, _SMALLEST_ENTRY), _CACHED_BYTES)
