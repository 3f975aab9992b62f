"""Limits on HTTP connections that uvicorn lacks: their number, the size and time of a head, and a stuck peer."""

import asyncio
import logging
import socket
from collections import OrderedDict
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, NamedTuple

import orjson
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from kserve_llm.system.hardware import raise_descriptor_limit

logger = logging.getLogger(__name__)
MAX_HEAD_BYTES = 64 * 1024
SURPLUS = "kserve_llm.surplus"  # where the ASGI scope of a request that came past the limit holds its `Surplus`
_OWN_DESCRIPTORS = 128  # for files, children and downloads
_MOST_PIPELINED = 128


class Surplus(NamedTuple):
    """A request that came past the limit on connections. Only its key tells whether it is refused."""

    reason: str
    keep: Callable[[], None]  # for one that is let in, whose connection must then not be closed to make room


def connection_limit(wanted: int) -> int:
    """The descriptors must do for so many connections of each kind: busy, idle and gRPC's."""
    descriptors = raise_descriptor_limit()
    if (most := max(1, (descriptors - _OWN_DESCRIPTORS) // 3)) < wanted:
        logger.warning("--max_connections is lowered to %d, as `ulimit -n` allows %d descriptors", most, descriptors)
    return min(most, wanted)


def _refusal(status: HTTPStatus, problem: str, error_type: str) -> bytes:
    body = orjson.dumps({"error": problem, "error_type": error_type})
    head = f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-type: application/json\r\nconnection: close\r\n"
    head += "retry-after: 1\r\n" if status >= 500 else ""
    return f"{head}content-length: {len(body)}\r\n\r\n".encode() + body


def guard_connections(config: uvicorn.Config, seconds: float, most: int) -> None:
    """At most `most` connections are busy with a request. As many more may be open, and the oldest makes room."""
    busy, idle = set["LimitedProtocol"](), OrderedDict["LimitedProtocol", None]()
    full = f"the server is serving {most} connections, which is its limit (--max_connections); try again"
    too_long = f"the request line and headers must be at most {MAX_HEAD_BYTES} bytes"

    class LimitedProtocol(HttpToolsProtocol):
        """uvicorn's HTTP/1.1, with those limits."""

        head_bytes: int | None = 0  # None while a body or a reply is under way
        framing_bytes = 0  # since a body's last data. A chunked body's trailers are kept, as headers are
        timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._start_timer()
            idle[self] = None
            if len(busy) + len(idle) > 2 * most:
                idle.popitem(last=False)[0].make_room()
            # Closing waits until all is sent, which is forever if the client never reads.
            if hasattr(socket, "TCP_USER_TIMEOUT") and (peer := transport.get_extra_info("socket")):
                peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(min(2 * seconds, 86400) * 1000))

        def data_received(self, data: bytes) -> None:
            if self.cycle is None or self.cycle.response_complete:  # a head, or the rest of a refused body
                self._start_timer()
            if self.head_bytes is None:
                self.framing_bytes += len(data)
                super().data_received(data)
                if self.framing_bytes > MAX_HEAD_BYTES:
                    self.transport.close()
                return
            room = MAX_HEAD_BYTES - self.head_bytes
            self.head_bytes += len(data)
            cycle = self.cycle
            super().data_received(data[:room])
            if len(data) <= room or self.transport.is_closing():
                return
            if self.cycle is not cycle:  # the head ended in time, and the rest is its body
                return super().data_received(data[room:])
            self.transport.write(_refusal(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, too_long, "validation"))
            self.transport.close()

        def on_headers_complete(self) -> None:
            self.head_bytes = None
            self._stop_timer()
            if len(self.pipeline) >= _MOST_PIPELINED:
                raise ValueError("too many pipelined requests")  # uvicorn answers 400, and closes
            if self in busy or len(busy) < most:
                self.keep()
            else:
                self.scope[SURPLUS] = Surplus(full, self.keep)  # type: ignore[literal-required]
            super().on_headers_complete()

        def keep(self) -> None:
            if self in idle:  # or else it is busy already, or closed
                del idle[self]
                busy.add(self)

        def on_response_complete(self) -> None:
            if self in busy and not self.pipeline:
                busy.remove(self)
                idle[self] = None
            super().on_response_complete()

        def make_room(self) -> None:
            if self.transport.get_write_buffer_size():  # closing would wait for its reader
                return self.transport.abort()
            if not self.transport.is_closing() and not (self.cycle and self.cycle.response_started):
                self.transport.write(_refusal(HTTPStatus.SERVICE_UNAVAILABLE, full, "unavailable"))
            self.transport.close()

        def on_body(self, body: bytes) -> None:
            self.framing_bytes = 0
            super().on_body(body)

        def on_message_complete(self) -> None:
            self.head_bytes = self.framing_bytes = 0
            super().on_message_complete()

        def connection_lost(self, exc: Exception | None) -> None:
            self._stop_timer()
            busy.discard(self)
            idle.pop(self, None)
            super().connection_lost(exc)

        def _start_timer(self) -> None:
            self.timer = self.timer or self.loop.call_later(seconds, self.transport.close)

        def _stop_timer(self) -> None:
            if self.timer:
                self.timer.cancel()
                self.timer = None

    config.http, config.ws = LimitedProtocol, "none"
    # The request log replaces the access log, and tells of a stream that was cut on purpose.
    access = logging.getLogger("uvicorn.access")
    access.handlers, access.propagate = [], False
    logging.getLogger("uvicorn.error").addFilter(lambda record: "without completing response" not in str(record.msg))
