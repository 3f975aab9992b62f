"""The middleware that puts our routes in front of KServe's own routes."""

import re
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, field
from typing import Any

import kserve
from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from timing_asgi import TimingMiddleware  # type: ignore[import-untyped]

from kserve_llm.api.http.access import ApiKeys
from kserve_llm.api.http.body import check_depth
from kserve_llm.api.http.connection import SURPLUS
from kserve_llm.api.http.log import HEADERS, RequestLog, RequestRecord
from kserve_llm.api.http.routing import Call, Dialect, Endpoint, Route
from kserve_llm.api.routes import ROUTES
from kserve_llm.api.v2 import routes as v2
from kserve_llm.errors import InvalidRequest, NotFound, RequestError, Unavailable, excerpt
from kserve_llm.service.catalog import Catalog
from kserve_llm.service.generate import Service
from kserve_llm.service.tenants import limits
from kserve_llm.tenant import CALLER

_CALL = "kserve_llm.call"  # where the ASGI scope holds the `Call`
_PROBES = ("/", "/health", "/ping", "/metrics", "/v2/health/live", "/v2/health/ready")
_MODEL_PROBE = re.compile(r"/v2/models/(.+?)(?:/versions/([^/]+))?/ready")


class MethodNotAllowed(InvalidRequest):
    """The path does not take this method."""

    status = 405


@dataclass
class _Resource:
    """A path, and the route of each method that it takes."""

    template: str
    pattern: re.Pattern[str]
    routes: dict[str, Route] = field(default_factory=dict)  # by method


def _resources() -> list[_Resource]:
    found: dict[str, _Resource] = {}
    for route in ROUTES:
        for path in route.paths:
            pattern, template, _ = compile_path(path)
            resource = found.setdefault(path, _Resource(template, re.compile(pattern.pattern, re.DOTALL)))
            resource.routes[route.method] = route
    # A name may hold slashes, so the path with the most fixed text is tried first.
    return sorted(found.values(), key=lambda resource: -len(re.sub(r"{.*?}", "", resource.template)))


_RESOURCES = _resources()


def _match(scope: Scope) -> tuple[_Resource | None, dict[str, str]]:
    path = scope["path"].rstrip("/") or "/"
    for resource in _RESOURCES:
        if match := resource.pattern.fullmatch(path):
            return resource, match.groupdict()
    return None, {}


def _dialect(scope: Scope) -> Dialect:
    """Whose shape an error takes, where no route of ours answers."""
    resource, _ = _match(scope)
    if resource is None:
        owners = {prefix: route.dialect for route in ROUTES for prefix in route.dialect.prefixes}
        return owners.get(max(filter(scope["path"].startswith, owners), key=len, default=""), v2.V2)
    if scope["path"].endswith((":predict", ":explain")):
        return v2.V2
    return resource.routes.get(scope["method"], next(iter(resource.routes.values()))).dialect


class OtherModels:
    """The server's other models, which KServe's own routes go on serving."""

    def __init__(self, registry: kserve.ModelRepository, catalog: Catalog) -> None:
        self._registry, self._catalog = registry, catalog

    @staticmethod
    def service_of(model: object) -> Service | None:
        service = getattr(model, "_service", None)
        return service if isinstance(service, Service) else None

    def names(self) -> list[str]:
        return [name for name in self._registry.get_models() if name in self]

    def __contains__(self, name: str) -> bool:
        model = self._registry.get_model(name)
        return model is not None and self.service_of(model) is None

    def may_load(self, name: str) -> bool:
        """A repository that loads models by name keeps the names that cannot be an adapter's."""
        loads = type(self._registry).load is not kserve.ModelRepository.load
        return loads and not self._catalog.base(name) and not self._catalog.config.enable_adapter_routes


def install(app: FastAPI, catalog: Catalog, others: OtherModels, keys: ApiKeys, log: RequestLog) -> None:
    """The program's own middleware stays, between the key check and the routes, so it covers ours too."""
    outer = [Middleware(_LoggingMiddleware, catalog, log)]
    if origins := [origin.rstrip("/") for service in catalog.services for origin in service.config.cors_origins]:
        methods, exposed = sorted({route.method for route in ROUTES}), [*HEADERS, *limits.HEADERS, "Retry-After"]
        outer.append(Middleware(CORSMiddleware, origins, methods, ["*"], expose_headers=exposed))
    outer.append(Middleware(_AdmissionMiddleware, keys))
    theirs = [each for each in app.user_middleware if each.cls is not TimingMiddleware]
    app.user_middleware = [*outer, *theirs, Middleware(_RoutingMiddleware, catalog, others)]
    app.add_exception_handler(HTTPException, _stock_refusal)
    app.add_exception_handler(RequestValidationError, _stock_refusal)


def _is_probe(scope: Scope, catalog: Catalog) -> bool:
    if scope["method"] not in ("GET", "HEAD"):
        return False
    model = _MODEL_PROBE.fullmatch(scope["path"])
    return scope["path"] in _PROBES or bool(model and any(model[1] == each.name for each in catalog.services))


@dataclass
class _LoggingMiddleware:
    """Gives each request its `Call` and its id, and logs it when it ends."""

    app: ASGIApp
    catalog: Catalog
    log: RequestLog

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        record = RequestRecord(scope["method"], scope["path"], Headers(scope=scope), _is_probe(scope, self.catalog))
        call = scope[_CALL] = Call(self.catalog, scope, record)

        def sending(message: Message) -> Awaitable[None]:  # not a coroutine, as every token passes through
            if message["type"] == "http.response.start":
                record.status = message["status"]
                message.setdefault("headers", [])
                MutableHeaders(scope=message).update(record.response_headers())
            elif not message.get("more_body"):
                record.answered()
            return send(message)

        try:
            await self.app(scope, receive, sending)
        finally:
            self.log.write(record)
            call.raw, call.scope = b"", {}  # an idle connection keeps its last scope, and that the call
            del scope[_CALL]


@dataclass
class _AdmissionMiddleware:
    """Lets in a probe, or a request that has a valid API key and is within the server's and its tenant's limits."""

    app: ASGIApp
    keys: ApiKeys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call: Call | None = scope.get(_CALL)
        # A browser cannot send a key when it opens a page. The page is static, and asks for one.
        if call is None or call.record.probe or scope["path"] == "/playground":
            return await self.app(scope, receive, send)
        try:
            caller = self.keys.check(call.headers)
            refused = SURPLUS in scope and limits.holds_its_share(caller.tenant, call.catalog.config.max_connections)
            call.record.admit(caller, counted=scope["method"] == "POST" and not refused)
            if refused:
                raise Unavailable(scope[SURPLUS].reason)
            if SURPLUS in scope:
                scope[SURPLUS].keep()
        except RequestError as error:
            call.record.model = _match(scope)[1].get("name")
            return await call.refuse(_dialect(scope), error)(scope, receive, send)
        await self.app(scope, receive, send)


@dataclass
class _RoutingMiddleware:
    """Serves our routes, and passes every other request on to KServe's."""

    app: ASGIApp
    catalog: Catalog
    others: OtherModels

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        call, (resource, parameters) = scope[_CALL], _match(scope)
        call.scope, call.record.model = scope, parameters.get("name")  # the program's middleware may have a new scope
        route = resource.routes.get("GET" if scope["method"] == "HEAD" else scope["method"]) if resource else None
        if resource is None or route is None or self._is_theirs(resource.template, parameters):
            return await self._stock(scope, receive, send)
        call.path, call.record.route, call.other_models = parameters, resource.template, self.others.names()
        await Endpoint(route, call)(receive, send)

    def _is_theirs(self, template: str, parameters: Mapping[str, str]) -> bool:
        if template == "/v2/health/ready":  # a transformer among them also asks its predictor
            return bool(self.others.names()) and all(service.ready for service in self.catalog.services)
        name = parameters.get("name")
        if template.endswith(":predict"):  # a subclass of a language model may have its own
            return name in self.others.names() or not ((service := self.catalog.base(name)) and service.pools)
        return name is not None and (name in self.others or (template.endswith("/load") and self.others.may_load(name)))

    async def _stock(self, scope: Scope, receive: Receive, send: Send) -> None:
        """KServe's own routes, behind our limits, and without its habit of showing exceptions to the client."""
        call: Call = scope[_CALL]
        unread, started = True, False

        async def replay() -> Message:
            nonlocal unread
            first, unread = unread, False
            return {"type": "http.request", "body": call.raw} if first else await receive()

        def sending(message: Message) -> Awaitable[None]:
            nonlocal started
            started = True
            return send(message)

        try:
            if scope["path"].startswith("/v2/repository/models/"):  # loading and unloading
                CALLER.get().require_manager()
            await call.read(receive)
            if not call.record.abandoned:
                length = call.headers.get("inference-header-content-length", "")
                text = call.raw[: int(length[:12])] if length.isdecimal() else call.raw
                await call.parse(lambda: check_depth(text, self.catalog.config))
                await self.app(scope, replay, sending)
        except Exception as error:
            if started:
                raise
            await call.refuse(_dialect(scope), error)(scope, receive, send)


async def _stock_refusal(request: Request, failure: Any) -> Response:
    """In place of FastAPI's {"detail": ...}, which makes several clients raise KeyError."""
    scope, error, headers = request.scope, RequestError(""), dict(getattr(failure, "headers", None) or {})
    resource, _ = _match(scope)
    unrouted = "endpoint" not in scope
    if isinstance(failure, RequestValidationError):
        first = failure.errors()[0]
        error = InvalidRequest(f"is invalid: {first['msg']}", field=".".join(map(str, first["loc"]))[:200])
    elif failure.status_code == 405 or (unrouted and resource and request.method not in resource.routes):
        allowed = {*(resource.routes if resource else ()), *filter(None, headers.get("Allow", "").split(", "))}
        headers["Allow"] = ", ".join(sorted(allowed))
        error = MethodNotAllowed(f"{excerpt(scope['path'])} takes {headers['Allow']}, not {request.method}")
    elif unrouted:
        error = NotFound(f"there is no route {excerpt(scope['path'])}")
    else:
        error = (InvalidRequest if failure.status_code < 500 else RequestError)(str(failure.detail))
        error.status = failure.status_code
    response: Response = scope[_CALL].refuse(_dialect(scope), error)
    response.status_code = error.status
    response.headers.update(headers)
    return response
