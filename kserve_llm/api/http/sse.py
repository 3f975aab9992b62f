"""Server-sent events, framed so that every known client reads them."""

from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import orjson

DONE = b"data: [DONE]\n\n"
# Some clients split lines wherever `str.splitlines` does.
_LINE_BREAKS = [(character.encode(), b"\\u%04x" % ord(character)) for character in "\x85\u2028\u2029"]


def event(payload: Any, name: str | None = None) -> bytes:
    data = orjson.dumps(payload)
    if not data.isascii():
        for character, escape in _LINE_BREAKS:
            data = data.replace(character, escape)
    return b"event: %s\ndata: %s\n\n" % (name.encode(), data) if name else b"data: %s\n\n" % data


@dataclass(frozen=True)
class EventStream:
    """A streamed reply. Each item is one write: join the events of the chunks that arrived together."""

    writes: AsyncIterator[bytes]
    headers: Mapping[str, str] = field(default_factory=dict)
    # After an error event, leave the body unfinished, for clients that notice nothing else.
    cut_on_error: bool = False
