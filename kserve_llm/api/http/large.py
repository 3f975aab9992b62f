"""Replies that are too large to write on the event loop, or to hold at all."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
import orjson

from kserve_llm.config import Config
from kserve_llm.errors import InvalidRequest
from kserve_llm.service.generation import Generation
from kserve_llm.service.request import Chunk
from kserve_llm.system.threads import Pool

T = TypeVar("T")
WRITERS = Pool("write", inline=512, huge=64 * 1024)  # sizes in tokens
VALUES_A_TOKEN = 64  # of a vector, which are as quick to write as one token
_VALUES_AT_ONCE = 2**16


def in_pieces(values: Any) -> Any:
    """What orjson is to write for an array. One call for a large one would hold the GIL, and so every stream."""
    if not isinstance(values, np.ndarray):
        return values
    step = max(1, _VALUES_AT_ONCE // values[0].size)
    pieces = (values[at : at + step] for at in range(0, len(values), step))
    texts = [orjson.dumps(piece, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1] for piece in pieces]
    return orjson.Fragment(b"[%b]" % b",".join(texts))


def size_of(chunks: Iterable[Chunk]) -> int:
    """Tokens, with their alternatives and the prompts that come with them."""
    size = 0
    for chunk in chunks:
        size += 1 + len(chunk.token.top) if chunk.token else 1
        if chunk.prompt:
            size += len(chunk.prompt.tokens) * (1 + len(chunk.prompt.tokens[-1].top))
    return size


async def collect(generation: Generation, config: Config, write: Callable[[list[list[Chunk]]], T]) -> T:
    """What `write` makes of each choice's chunks, once all have come."""
    choices: list[list[Chunk]] = [[] for _ in generation.choices]
    size = 0
    async for chunks in generation:
        if (size := size + size_of(chunks)) > config.max_reply_tokens:
            problem = f"must hold at most {config.max_reply_tokens} tokens and alternatives (--max_reply_tokens)"
            raise InvalidRequest(f"a reply that is not streamed {problem}; ask for fewer choices or logprobs")
        for chunk in chunks:
            choices[chunk.index].append(chunk)
    return await WRITERS.run(write, choices, size=size)


def check_echo(characters: int, copies: int, config: Config, field: str) -> None:
    """A prompt that is truncated may be of any length, and is repeated whole."""
    if characters * copies > config.max_body_size:
        problem = f"must repeat at most {config.max_body_size} characters (--max_body_size)"
        raise InvalidRequest(f"{problem}, got {characters} for each of {copies} choices", field=field)
