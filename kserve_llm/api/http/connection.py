"""Limits on an HTTP connection that uvicorn lacks: the size and time of a request's head, and a peer that is stuck."""

import asyncio
import logging
import socket
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 * 1024
_REFUSAL = b'{"error":"the request line and headers must be at most %d bytes","error_type":"validation"}'


def guard_connections(config: uvicorn.Config, seconds: float) -> None:
    class LimitedProtocol(HttpToolsProtocol):
        """uvicorn's HTTP/1.1, with those limits."""

        head_bytes: int | None = 0  # None while a body or a reply is under way
        framing_bytes = 0  # since a body's last data. A chunked body's trailers are kept, as headers are
        timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._start_timer()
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
            body = _REFUSAL % MAX_HEAD_BYTES
            head = b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: application/json\r\n"
            self.transport.write(head + b"connection: close\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body))
            self.transport.close()

        def on_headers_complete(self) -> None:
            self.head_bytes = None
            self._stop_timer()
            super().on_headers_complete()

        def on_body(self, body: bytes) -> None:
            self.framing_bytes = 0
            super().on_body(body)

        def on_message_complete(self) -> None:
            self.head_bytes = self.framing_bytes = 0
            super().on_message_complete()

        def connection_lost(self, exc: Exception | None) -> None:
            self._stop_timer()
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
