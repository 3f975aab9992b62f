"""Routes as data, and the one way that each is served: read, handle, answer, and stop when the client leaves."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import orjson
from pydantic import BaseModel
from starlette.datastructures import Headers, QueryParams
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kserve_llm.api.fields.base import Model, ResponseSchema, validated
from kserve_llm.api.fields.unknown import validated_leniently
from kserve_llm.api.http.body import parse_json
from kserve_llm.api.http.log import RequestRecord
from kserve_llm.api.http.sse import EventStream, event
from kserve_llm.errors import InvalidRequest, RequestError, RequestTimeout, TooLarge, Unavailable, is_out_of_descriptors
from kserve_llm.service.catalog import Catalog, Target
from kserve_llm.service.generate import Service
from kserve_llm.service.generation import Generation
from kserve_llm.service.request import Request
from kserve_llm.system.threads import Pool

logger = logging.getLogger(__name__)
T = TypeVar("T")
Handler = Callable[["Call"], Awaitable[Any]]  # gives an `EventStream`, a `Response`, or what `json_response` takes
_PARSERS = Pool("parse", inline=64 * 1024, huge=2**20)  # sizes in bytes
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}}


async def parsed(size: int, read: Callable[[], T]) -> T:
    return await _PARSERS.run(read, size=size)


class ErrorResponse(ResponseSchema):
    """Why a request was refused or failed, as V2 and TGI say it."""

    error: str
    """What went wrong, with the field and the limit."""
    error_type: str
    """Its kind, from which clients choose their exception: validation, not_found, overloaded, generation and so on."""


def _plain_error(error: RequestError) -> tuple[int, Any]:
    return error.status, {"error": str(error), "error_type": error.error_type}


@dataclass(frozen=True)
class Dialect:
    """An API that the server speaks: how it writes errors, and a maker of its routes."""

    name: str
    error_schema: type[BaseModel] = ErrorResponse
    render_error: Callable[[RequestError], tuple[int, Any]] = _plain_error  # the status and the body
    prefixes: Sequence[str] = ()  # an unknown path under one of these is refused in this dialect
    lenient: bool = False  # unknown fields are dropped and reported, unless --strict_fields is set

    def get(self, paths: Sequence[str], handler: Handler, response: Any = None) -> "Route":
        return Route(self, "GET", paths, handler, response=response)

    def post(self, paths: Sequence[str], handler: Handler, request: Any, response: Any = None, **more: Any) -> "Route":
        return Route(self, "POST", paths, handler, request, response, **more)


@dataclass
class Call:
    """One HTTP request, as a handler sees it."""

    catalog: Catalog
    scope: Scope
    record: RequestRecord
    path: Mapping[str, str] = field(default_factory=dict)  # the path's parameters
    raw: bytes = b""
    lenient: bool = False  # as its route's dialect
    other_models: Sequence[str] = ()  # in the same server, and not language models

    @property
    def headers(self) -> Headers:
        return Headers(scope=self.scope)

    async def read(self, receive: Receive) -> None:
        config, limit = self.catalog.config, self.catalog.max_body_size
        too_large = f"the body must be at most {limit} bytes (--max_body_size)"
        if int(self.headers.get("content-length") or 0) > limit:
            raise TooLarge(too_large)
        body, more = bytearray(), True
        try:
            async with asyncio.timeout(config.client_timeout):
                while more:
                    message = await receive()
                    body += message.get("body", b"")
                    self.record.size = len(body)
                    if len(body) > limit:
                        raise TooLarge(too_large)
                    more, self.record.abandoned = message.get("more_body", False), message["type"] == "http.disconnect"
        except TimeoutError:
            problem = f"the body must arrive within {config.client_timeout:g} s (--client_timeout)"
            raise RequestTimeout(problem) from None
        self.raw = bytes(body)

    async def parse(self, read: Callable[[], T]) -> T:
        return await parsed(len(self.raw), read)

    async def body(self, schema: type[Model]) -> Model:
        """The body as JSON, whatever its content type says."""

        def read() -> Model:
            value = parse_json(self.raw, self.catalog.config)
            if isinstance(value, dict) and isinstance(value.get("model"), str):
                self.record.model = self.record.model or value["model"]  # a refusal counts against it
            return self._validated(schema, value)

        return await self.parse(read)

    def query(self, schema: type[Model]) -> Model:
        return self._validated(schema, dict(QueryParams(self.scope["query_string"])))

    def _validated(self, schema: type[Model], value: Any) -> Model:
        if not self.lenient or self.catalog.config.strict_fields:
            return validated(schema, value)
        request, unknown = validated_leniently(schema, value)
        self.record.ignored += unknown
        return request

    def ignore(self, name: str) -> None:
        """Tell the client and the log of a part of the request that has no effect."""
        self.record.ignored.append(name)

    async def find(self, name: str | None, version: str | None = None) -> Target:
        """The model or adapter that the request is for."""
        target = await self.catalog.find(name, version)
        self.record.model = target.service.name
        return target

    async def generate(self, service: Service, request: Request) -> Generation:
        """Validate and queue. The work stops when this call ends, however it ends."""
        self.record.generation = await service.generate(request)
        return self.record.generation

    def refuse(self, dialect: Dialect, error: Exception) -> Response:
        """The response for an error, which the log and the metrics are told of."""
        self.record.error = public_error(error)
        status, body = dialect.render_error(self.record.error)
        return json_response(body, status, _ERROR_HEADERS.get(status))


@dataclass(frozen=True)
class Route:
    """A method on some paths. The first line of the handler's docstring is its summary in openapi/."""

    dialect: Dialect
    method: str
    paths: Sequence[str]  # as starlette writes them: /v2/models/{name:path}/ready
    handler: Handler
    request: Any = None  # types that pydantic can describe, for openapi/
    response: Any = None
    event: Any = None
    ends_with_done: bool = False  # its stream's last data is not JSON
    error: Any = None  # where it is more than the dialect's


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """A model is written with the fields that it was given, so None is null and a field left out is absent."""
    content = orjson.dumps(value, default=lambda model: model.model_dump(exclude_unset=True, by_alias=True))
    return Response(content, status, headers, "application/json")


@dataclass
class Endpoint:
    """Serves one call of a route. Nothing that it raises reaches KServe, which would show it to the client."""

    route: Route
    call: Call

    async def __call__(self, receive: Receive, send: Send) -> None:
        call, record = self.call, self.call.record
        call.lenient = self.route.dialect.lenient
        try:
            await call.read(receive)
            if (encoding := call.headers.get("content-encoding", "")).lower() in ("gzip", "deflate", "br", "zstd"):
                raise InvalidRequest(f"the body must not be compressed, but its Content-Encoding is {encoding}")
        except RequestError as error:
            return await call.refuse(self.route.dialect, error)(call.scope, receive, send)
        if record.abandoned:
            return
        work = asyncio.create_task(self._answer(call, receive, send))
        leaving = asyncio.ensure_future(receive())  # after the body, only a disconnect can come
        try:
            await asyncio.wait((work, leaving), return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            record.abandoned = work.cancel() or work.cancelled()
            if record.generation is not None:
                record.generation.close()

    async def _answer(self, call: Call, receive: Receive, send: Send) -> None:
        try:
            answer = await self.route.handler(call)
            if not isinstance(answer, Response | EventStream):
                answer = json_response(answer)
        except Exception as error:
            answer = call.refuse(self.route.dialect, error)
        if isinstance(answer, EventStream):
            await self._stream(call, answer, send)
        else:
            await answer(call.scope, receive, send)

    async def _stream(self, call: Call, stream: EventStream, send: Send) -> None:
        headers = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}
        headers |= {"x-accel-buffering": "no", **stream.headers}
        await send({"type": "http.response.start", "status": 200, "headers": Headers(headers).raw})
        last = b""
        with _StallGuard(call.catalog.config.client_timeout) as guard:
            try:
                async for data in stream.writes:
                    if data:
                        guard.writing = True
                        await send({"type": "http.response.body", "body": data, "more_body": True})
                        guard.writing = guard.suspect = False
            except Exception as error:
                call.record.error = public_error(error)
                last = event(self.route.dialect.render_error(call.record.error)[1], "error")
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
    if is_out_of_descriptors(error):
        logger.error("A request failed, because no file descriptors are left: raise `ulimit -n`")
        return _in_place_of(error, Unavailable("the server has no file descriptors left; try again"))
    if isinstance(error, RequestError):
        return error
    logger.error("A request failed unexpectedly", exc_info=error)
    return _in_place_of(error, RequestError("internal error; the server's log has the cause"))


def _in_place_of(error: Exception, public: RequestError) -> RequestError:
    public.__context__ = error  # so that its traceback is freed with the request
    return public
