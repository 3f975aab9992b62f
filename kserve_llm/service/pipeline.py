"""The text side of a model, or of an adapter that brings its own tokenizer or chat template."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from typing import Any, TypeVar

from kserve_llm.errors import InvalidRequest
from kserve_llm.service.adapters.sandbox import OverLimit
from kserve_llm.service.constraints.cache import Constraints
from kserve_llm.service.images.placing import ReadImage
from kserve_llm.service.images.reader import ImageReader
from kserve_llm.service.request import Chat, Prompt
from kserve_llm.service.text.prompt import Prompts
from kserve_llm.system.threads import Pool
from kserve_llm.tenant import CALLER

T = TypeVar("T")
_LARGE_PROMPT = 32 * 1024  # characters
_FOR_MODELS, _FOR_ADAPTERS = Pool("tokenize", 2, huge=_LARGE_PROMPT), Pool("tokenize-adapter", 2, huge=_LARGE_PROMPT)


class TextPipeline:
    """Makes token ids and grammars with one tokenizer and chat template, off the event loop.

    Those of adapters have threads of their own, and each takes one at a time, so a slow template holds up few others.
    """

    def __init__(
        self, prompts: Prompts, constraints: Constraints, images: ImageReader, *, of_adapter: bool = False
    ) -> None:
        self.prompts, self.constraints, self.images = prompts, constraints, images
        self._threads = _FOR_ADAPTERS if of_adapter else _FOR_MODELS
        self._turns = [asyncio.Lock() if of_adapter else contextlib.nullcontext() for _ in ("ordinary", "large")]

    async def run(self, prompts: Sequence[Prompt], work: Callable[[], T], images: Sequence[ReadImage] = ()) -> T:
        """`prompts` and `images` are what `work` reads, and say how large it is."""
        size = _size_of([*prompts, *(each.layout.text for each in images)])
        try:
            async with self._turns[size > _LARGE_PROMPT]:
                return await self._threads.run(work, size=size)
        except OverLimit as limit:
            raise InvalidRequest(f"take the adapter's chat template too much {limit}", field="messages") from None

    async def tokenize(self, prompt: Prompt, add_special_tokens: bool | None = None) -> list[int]:
        (prompt,), images = await self.images.read([prompt], CALLER.get().salted(None))
        encoded = await self.run(
            [prompt], lambda: self.prompts.encode(prompt, add_special_tokens, None, images), images
        )
        return encoded.ids

    async def token_spans(self, text: str, add_special_tokens: bool | None = None) -> list[tuple[int, int, int]]:
        return await self.run([text], lambda: self.prompts.spans(text, add_special_tokens))

    async def detokenize(self, ids: Sequence[int]) -> str:
        return await self.run([ids], lambda: self.prompts.decode(ids))


def _size_of(prompts: Sequence[Prompt]) -> int:
    """Characters in all that a template may write: tools, calls, thoughts. Counting stops past `_LARGE_PROMPT`."""
    size = sum(len(prompt) for prompt in prompts if not isinstance(prompt, Chat))
    waiting: list[Any] = [prompt for prompt in prompts if isinstance(prompt, Chat)]
    while waiting and size <= _LARGE_PROMPT:
        value = waiting.pop()
        value = vars(value) if is_dataclass(value) else value
        if isinstance(value, str):
            size += len(value)
        elif isinstance(value, dict | list | tuple) and (size := size + 8 * len(value)) <= _LARGE_PROMPT:
            waiting += [*value, *value.values()] if isinstance(value, dict) else value
    return size
