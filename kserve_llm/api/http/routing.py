"""Routes as data, and the one way that each is served: read, handle, answer, and stop when the client leaves."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import orjson
from pydantic import BaseModel
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kserve_llm.api.fields.base import Model, validated
from kserve_llm.api.http.body import parse_json
from kserve_llm.api.http.sse import EventStream, event
from kserve_llm.errors import DeadlineExceeded, InvalidRequest, RequestError, TooLarge
from kserve_llm.service.catalog import Catalog
from kserve_llm.service.generate import Service
from kserve_llm.service.generation import Generation
from kserve_llm.service.request import Request
from kserve_llm.system.threads import Pool

logger = logging.getLogger(__name__)
CALL = "kserve_llm.call"  # where the ASGI scope holds the `Call`, for the request log
T = TypeVar("T")
_PARSERS = Pool("parse", inline=64 * 1024, huge=2**20)  # sizes in bytes
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


async def parsed(size: int, read: Callable[[], T]) -> T:
    return await _PARSERS.run(read, size=size)


@dataclass(frozen=True)
class Dialect:
    name: str
    error_schema: type[BaseModel]
    render_error: Callable[[RequestError], tuple[int, Any]]  # the status and the body


@dataclass
class Call:
    """One HTTP request."""

    catalog: Catalog
    scope: Scope
    raw: bytes = b""
    generation: Generation | None = None
    error: RequestError | None = None
    abandoned: bool = False  # the client left, or stopped reading
    template: str | None = None  # of the route's path
    other_models: Sequence[str] = ()  # in the same server, and not language models

    @property
    def path(self) -> Mapping[str, str]:
        return dict(self.scope["path_params"])

    @property
    def headers(self) -> Headers:
        return Headers(scope=self.scope)

    async def read(self, receive: Receive) -> None:
        config = self.catalog.config
        too_large = TooLarge(f"the body must be at most {config.max_body_size} bytes (--max_body_size)")
        if int(self.headers.get("content-length") or 0) > config.max_body_size:
            raise too_large
        body, more = bytearray(), True
        try:
            async with asyncio.timeout(config.client_timeout):
                while more:
                    message = await receive()
                    body += message.get("body", b"")
                    if len(body) > config.max_body_size:
                        raise too_large
                    more, self.abandoned = message.get("more_body", False), message["type"] == "http.disconnect"
        except TimeoutError:
            problem = f"the body must arrive within {config.client_timeout:g} s (--client_timeout)"
            raise DeadlineExceeded(problem) from None
        self.raw = bytes(body)

    async def parse(self, read: Callable[[], T]) -> T:
        return await parsed(len(self.raw), read)

    async def body(self, schema: type[Model], reshape: Callable[[Any], Any] = lambda value: value) -> Model:
        """The body as JSON, whatever its content type says."""
        return await self.parse(lambda: validated(schema, reshape(parse_json(self.raw, self.catalog.config))))

    async def generate(self, service: Service, request: Request) -> Generation:
        """Validate and queue. The work stops when this call ends, however it ends."""
        self.generation = await service.generate(request)
        return self.generation


@dataclass(frozen=True, kw_only=True)
class Route:
    """A handler returns an `EventStream`, a starlette `Response`, or what `json_response` takes."""

    method: str
    paths: Sequence[str]  # as starlette writes them: /v2/models/{name:path}/ready
    handler: Callable[[Call], Awaitable[Any]]
    dialect: Dialect
    summary: str
    request: Any = None  # types that pydantic can describe, for openapi/
    response: Any = None
    event: Any = None
    ends_with_done: bool = False  # its stream's last data is not JSON
    error: Any = None  # where it is more than the dialect's
    other_statuses: Mapping[int, Any] = field(default_factory=dict)  # where they do not carry the dialect's error


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """A model is written with the fields that it was given, so None is null and a field left out is absent."""
    content = orjson.dumps(value, default=lambda model: model.model_dump(exclude_unset=True, by_alias=True))
    return Response(content, status, headers, "application/json")


def error_response(dialect: Dialect, error: RequestError) -> Response:
    status, body = dialect.render_error(error)
    return json_response(body, status, _ERROR_HEADERS.get(status))


class Endpoint:
    """A route as an ASGI app. Nothing that it raises reaches KServe, which would show it to the client."""

    def __init__(self, route: Route, catalog: Catalog) -> None:
        self.route, self.catalog = route, catalog

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call: Call = scope.setdefault(CALL, Call(self.catalog, scope))
        try:
            await call.read(receive)
            if (encoding := call.headers.get("content-encoding", "")).lower() in ("gzip", "deflate", "br", "zstd"):
                raise InvalidRequest(f"the body must not be compressed, but its Content-Encoding is {encoding}")
        except RequestError as error:
            call.error = error
            return await error_response(self.route.dialect, error)(scope, receive, send)
        if call.abandoned:
            return
        work = asyncio.create_task(self._answer(call, receive, send))
        leaving = asyncio.ensure_future(receive())  # after the body, only a disconnect can come
        try:
            await asyncio.wait((work, leaving), return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            call.abandoned = work.cancel() or work.cancelled()
            if call.generation is not None:
                call.generation.close()

    async def _answer(self, call: Call, receive: Receive, send: Send) -> None:
        try:
            answer = await self.route.handler(call)
            if not isinstance(answer, Response | EventStream):
                answer = json_response(answer)
        except Exception as error:
            call.error = public_error(error)
            answer = error_response(self.route.dialect, call.error)
        if isinstance(answer, EventStream):
            await self._stream(call, answer, send)
        else:
            await answer(call.scope, receive, send)

    async def _stream(self, call: Call, stream: EventStream, send: Send) -> None:
        headers = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}
        headers |= {"x-accel-buffering": "no", **stream.headers}
        await send({"type": "http.response.start", "status": 200, "headers": Headers(headers).raw})
        last = b""
        with _StallGuard(self.catalog.config.client_timeout) as guard:
            try:
                async for data in stream.writes:
                    if data:
                        guard.writing = True
                        await send({"type": "http.response.body", "body": data, "more_body": True})
                        guard.writing = guard.suspect = False
            except Exception as error:
                call.error = public_error(error)
                last = event(self.route.dialect.render_error(call.error)[1], "error")
            guard.writing = True
            await send({"type": "http.response.body", "body": last, "more_body": bool(last) and stream.cut_on_error})


class _StallGuard:
    """Cancels the task whose write has blocked for `seconds`. A timeout on each write would cost more than it."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.writing, self.suspect = seconds, False, False
        self.task = asyncio.current_task()

    def __enter__(self) -> "_StallGuard":
        self._check()
        return self

    def __exit__(self, *_: object) -> None:
        self.timer.cancel()

    def _check(self) -> None:
        if self.suspect and self.task is not None:
            self.task.cancel()
        self.suspect = self.writing
        self.timer: asyncio.TimerHandle = asyncio.get_running_loop().call_later(self.seconds, self._check)


def public_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    logger.error("A request failed unexpectedly", exc_info=error)
    return RequestError("internal error; the server's log has the cause")
