"""gRPC's standard health service. Like the HTTP probes, it needs no key."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kserve_llm.errors import NotFound, Overloaded

_Response = health_pb2.HealthCheckResponse
_MAX_WATCHERS = 1024
_LOOK_EVERY = 0.5  # seconds


class Health(health_pb2_grpc.HealthServicer):  # type: ignore[misc]
    """Asks the probes at each call. The library's own servicer would have to be told of every change."""

    def __init__(self, probes: Mapping[str, Callable[[], Awaitable[bool]]]) -> None:
        self._probes, self._watchers = probes, asyncio.Semaphore(_MAX_WATCHERS)

    def add_to(self, server: grpc.aio.Server) -> None:
        health_pb2_grpc.add_HealthServicer_to_server(self, server)

    async def _status(self, name: str) -> Any:
        if name not in self._probes:
            return _Response.SERVICE_UNKNOWN
        return _Response.SERVING if await self._probes[name]() else _Response.NOT_SERVING

    async def Check(self, request: Any, context: Any) -> Any:
        if request.service not in self._probes:
            raise NotFound(f"service must be one of {list(self._probes)}")
        return _Response(status=await self._status(request.service))

    async def Watch(self, request: Any, context: Any) -> None:
        if self._watchers.locked():
            raise Overloaded(f"at most {_MAX_WATCHERS} clients may watch")
        async with self._watchers:
            last = None
            while True:  # until the client leaves, which cancels this
                if (status := await self._status(request.service)) != last:
                    await context.write(_Response(status=(last := status)))
                await asyncio.sleep(_LOOK_EVERY)
