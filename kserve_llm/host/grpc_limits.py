"""Limits that gRPC lacks: on the calls that are open at once, and on the time that a call's message takes."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from kserve_llm.api.http.access import ApiKeys
from kserve_llm.config import Config
from kserve_llm.errors import DeadlineExceeded, InvalidRequest, RequestError, Unauthorized, Unavailable

Refuse = Callable[[str, Any, RequestError], None]  # takes a method's name, the call's context, and why
_PROBES = ("ServerLive", "ServerReady", "Check", "Watch")


class CallLimits(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    """One connection carries any number of calls, so they count as REST's busy connections do."""

    def __init__(self, config: Config, keys: ApiKeys, refuse: Refuse) -> None:
        self._most, self._seconds = config.max_connections, config.client_timeout
        self._keys, self._refuse = keys, refuse
        self._open = Counter[str | None]()  # by tenant

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        if (handler := await continuation(details)) is None:
            return None
        method, serve = details.method.rpartition("/")[2], handler.unary_unary or handler.unary_stream
        tenant = self._tenant_of(method, dict(details.invocation_metadata or ()))

        async def limited(messages: Any, context: Any) -> Any:
            try:
                self._enter(tenant)
                try:
                    if serve is None:
                        return await handler.stream_stream(messages, context)
                    return await serve(await self._message(context, handler.request_deserializer or bytes), context)
                finally:
                    self._open -= Counter([tenant])
            except RequestError as error:
                return self._refuse(method, context, error)

        # On the wire, one message is a stream too. gRPC would wait for it without end before it calls a unary handler.
        kind = (
            grpc.stream_stream_rpc_method_handler
            if handler.response_streaming
            else grpc.stream_unary_rpc_method_handler
        )
        return kind(limited, response_serializer=handler.response_serializer)

    def _tenant_of(self, method: str, headers: dict[str, Any]) -> str | None:
        """None for probes and for calls with no valid key, which have one share together."""
        try:
            return None if method in _PROBES else self._keys.check(headers).tenant.name
        except Unauthorized:
            return None

    def _enter(self, tenant: str | None) -> None:
        """Past the limit, a tenant is still let in up to an even share."""
        if self._open.total() >= self._most and self._open[tenant] >= max(1, self._most // len({*self._open, tenant})):
            raise Unavailable(f"at most {self._most} calls may be open at once (--max_connections); try again")
        self._open[tenant] += 1

    async def _message(self, context: Any, decode: Callable[[bytes], Any]) -> Any:
        try:
            async with asyncio.timeout(self._seconds):
                raw = await context.read()
            if raw is grpc.aio.EOF:
                raise InvalidRequest("the message is missing, or larger than --max_body_size")
            return decode(raw)
        except DecodeError:
            raise InvalidRequest("the message is not valid") from None
        except TimeoutError:
            raise DeadlineExceeded(f"the message must arrive within {self._seconds:g} s (--client_timeout)") from None
