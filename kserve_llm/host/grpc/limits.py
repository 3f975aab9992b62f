"""Limits that gRPC lacks: on the calls that are open at once, and on a message's time and a probe's size."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from kserve_llm.api.http.access import ApiKeys
from kserve_llm.api.http.log import RequestLog, RequestRecord
from kserve_llm.config import Config
from kserve_llm.errors import InvalidRequest, RequestError, RequestTimeout, TooLarge, Unauthorized, Unavailable
from kserve_llm.host.grpc.calls import code_of, fail, new_record

_PROBE_BYTES = 4096  # a probe needs no key, and a watch keeps its message


class CallLimits(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    """One connection carries any number of calls, so they count as REST's busy connections do.

    It also answers and logs a `RequestError` that a method raises.
    """

    def __init__(self, config: Config, keys: ApiKeys, log: RequestLog) -> None:
        self._most, self._seconds = config.max_connections, config.client_timeout
        self._keys, self._log = keys, log
        self._open = Counter[str | None]()  # by tenant

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        if (handler := await continuation(details)) is None:
            return None
        service, _, method = details.method.removeprefix("/").partition("/")

        async def limited(messages: Any, context: Any) -> Any:
            record = new_record(method, context, service)
            try:
                with self._place(self._tenant_of(record)):
                    if handler.request_streaming:
                        return await handler.stream_stream(messages, context)
                    return await self._with_one_message(handler, record, context)
            except RequestError as error:
                record.error, record.status = error, code_of(error).name
                context.set_trailing_metadata([("x-request-id", record.id), *record.limit_headers().items()])
                fail(context, error)
                self._log.write(record)

        # On the wire, one message is a stream too. gRPC would wait for it without end before it calls a unary handler.
        if handler.response_streaming:
            return grpc.stream_stream_rpc_method_handler(limited, response_serializer=handler.response_serializer)
        return grpc.stream_unary_rpc_method_handler(limited, response_serializer=handler.response_serializer)

    def _tenant_of(self, record: RequestRecord) -> str | None:
        """None for probes and for calls with no valid key, which have one share together."""
        try:
            return None if record.probe else self._keys.check(record.headers).tenant.name
        except Unauthorized:
            return None

    @contextlib.contextmanager
    def _place(self, tenant: str | None) -> Iterator[None]:
        """Past the limit, a tenant is still let in up to an even share."""
        if self._open.total() >= self._most and self._open[tenant] >= max(1, self._most // len({*self._open, tenant})):
            raise Unavailable(f"at most {self._most} calls may be open at once (--max_connections); try again")
        self._open[tenant] += 1
        try:
            yield
        finally:
            self._open -= Counter([tenant])

    async def _with_one_message(self, handler: Any, record: RequestRecord, context: Any) -> Any:
        try:
            async with asyncio.timeout(self._seconds):
                raw = await context.read()
        except TimeoutError:
            raise RequestTimeout(f"the message must arrive within {self._seconds:g} s (--client_timeout)") from None
        if raw is grpc.aio.EOF:  # not logged, since a client that left, or that gRPC refused, looks the same
            return fail(context, InvalidRequest("the call must have a message"))
        record.size = len(raw)
        if record.probe and len(raw) > _PROBE_BYTES:
            raise TooLarge(f"a probe's message must be at most {_PROBE_BYTES} bytes, got {len(raw)}")
        try:
            message = handler.request_deserializer(raw) if handler.request_deserializer else raw
        except DecodeError:
            raise InvalidRequest(f"the message is not a valid request for {record.path}") from None
        return await (handler.unary_unary or handler.unary_stream)(message, context)
