"""Take over a KServe `ModelServer`'s run: open its ports, load, serve, drain and stop."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket
import time
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, NoReturn
from weakref import WeakSet

import kserve
from kserve.model_server import app, args

from kserve_llm.api.http.access import ApiKeys
from kserve_llm.api.http.connection import connection_limit, guard_connections
from kserve_llm.api.http.log import RequestLog
from kserve_llm.errors import StartupError
from kserve_llm.host.app import OtherModels, install
from kserve_llm.host.grpc.server import grpc_server
from kserve_llm.host.logs import configure_logging
from kserve_llm.service.catalog import Catalog, guards_of
from kserve_llm.service.generate import Service
from kserve_llm.system.hardware import format_size, return_freed_memory
from kserve_llm.system.output import relay_pipes, relay_terminal

logger = logging.getLogger(__name__)
_MOUNTED = WeakSet[Service]()  # the models that have our keys and limits in front of them
_LAST_WRITES = 2.0  # seconds for the last events to reach their clients


def mount(server: kserve.ModelServer, *, host: str | None = None) -> None:
    """Give `server` the routes, probes, limits and draining of its `LLMModel`s. Call it before `server.start`.

    An `LLMModel` does this itself when it is registered, so the call is needed only to choose `host`.
    """
    if server.workers != 1:
        reason = "each worker would load the model again, and one engine already batches all requests"
        fail(StartupError(f"--workers must be 1: {reason}; add replicas to scale"))
    if host is not None or "_serve" not in vars(server):
        server._serve = _ServerRunner(server, host)


def require_guards(service: Service) -> None:
    """A model that no mounted server has would be reached through KServe's bare routes, with no keys or limits."""
    if service not in _MOUNTED and (ApiKeys(Catalog([service])).required or guards_of(service.config)):
        advice = "give it to `ModelServer.start`, or call `kserve_llm.mount` on the server that has it"
        raise StartupError(f"{service.name} has API keys or limits, but no server that enforces them: {advice}")


def fail(error: StartupError) -> NoReturn:
    logger.error("Cannot start: %s", error)
    raise SystemExit(1)


class _ServerRunner:
    """Stands in for `ModelServer._serve`, whose hosts are fixed and which closes the port as soon as it is stopped."""

    def __init__(self, server: kserve.ModelServer, host: str | None) -> None:
        self.server, self.host = server, host and host.strip("[]")
        self.stopping = asyncio.Event()

    def __call__(self) -> Coroutine[Any, Any, None]:
        """Serve on a loop of our own, as KServe's is never uvloop, and leave KServe nothing to run."""
        server = self.server
        # KServe has queued each model's `start_engine`, and then its REST and gRPC servers, which ours replace.
        for _ in range(2 if server.enable_grpc else 1):
            server.servers.pop().close()
        loop = _new_loop(server.event_loop)
        try:
            loop.run_until_complete(self._serve())
        except StartupError as error:
            fail(error)
        finally:
            for engine in server.servers:
                with contextlib.suppress(RuntimeError):
                    engine.close()
        return asyncio.sleep(0)

    async def _serve(self) -> None:
        server, rest, loop = self.server, self.server._rest_server, asyncio.get_running_loop()
        models = server.registered_models.get_models().values()
        services = list(dict.fromkeys(filter(None, map(OtherModels.service_of, models))))
        if not services:
            raise StartupError("`mount` needs an LLMModel among the models given to `start`")
        catalog = Catalog(services)
        _MOUNTED.update(services)
        if args.configure_logging:
            configure_logging(catalog.config.log_json)
        relay_pipes()
        loop.set_exception_handler(server._custom_exception_handler)
        loop.set_default_executor(ThreadPoolExecutor(server.max_asyncio_workers))
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT):
            loop.add_signal_handler(number, self._on_signal, number)

        keys, others = ApiKeys(catalog), OtherModels(server.registered_models, catalog)
        for service in services:
            service.metrics.keys_are_stale = lambda: keys.stale
        log = RequestLog(catalog, server.enable_latency_logging)
        if server.access_log_format and not find_spec("asgi_logger"):
            raise StartupError("--access_log_format needs: pip install 'kserve[logging]'")
        rest.create_application()
        install(app, catalog, others, keys, log)
        catalog.config = replace(catalog.config, max_connections=connection_limit(catalog.config.max_connections))
        guard_connections(rest.config, catalog.config.client_timeout, catalog.config.max_connections)
        try:
            rest.config.load()
        except OSError as error:
            raise StartupError(f"cannot use --ssl_certfile and --ssl_keyfile: {error}") from None
        listener = _listen(self.host or rest.config.host, server.http_port, "--http_port")
        url = _url(listener, "https" if rest.config.is_ssl else "http")
        grpc = None
        if server.enable_grpc:
            host = self.host or ("::" if socket.has_dualstack_ipv6() else "0.0.0.0")
            with _listen(host, server.grpc_port, "--grpc_port") as probe:  # gRPC's own error names no cause
                address = _address(*probe.getsockname()[:2])
            grpc = grpc_server(server, catalog, others, keys, log)
            grpc.add_insecure_port(address)
            await grpc.start()
        logger.info("Listening on %s%s", url, f", and for gRPC on {address}" if grpc else "")

        rest._server.capture_signals = contextlib.nullcontext
        http = asyncio.create_task(rest._server.serve([listener]))
        engines = [asyncio.create_task(engine) for engine in server.servers]
        watching = asyncio.create_task(keys.watch())
        try:
            await self._until_stopped(http, engines, services, url, keys)
        finally:
            deadline = time.monotonic() + max(server.grace_period, catalog.config.grace_period)
            if not all(service.ready for service in services):
                for engine in engines:
                    engine.cancel()
            await asyncio.gather(*(service.drain() for service in services))
            left = rest.config.timeout_graceful_shutdown = max(_LAST_WRITES, deadline - time.monotonic())
            rest._server.should_exit = True
            # Triton's clients keep an idle stream open, which would use up whatever time it is given.
            left = left if others.names() else _LAST_WRITES
            await asyncio.gather(http, grpc.stop(left) if grpc else asyncio.sleep(0))
            server.stop(signal.SIGTERM)  # runs the models' stop hooks
            await asyncio.sleep(0.01)
            for engine in engines:
                engine.cancel()
            await asyncio.gather(*engines, return_exceptions=True)
            watching.cancel()
            log.close()
        logger.info("Stopped")

    async def _until_stopped(
        self, http: asyncio.Task[Any], engines: list[asyncio.Task[Any]], loading: list[Service], url: str, keys: ApiKeys
    ) -> None:
        """Announce each model as it becomes ready, and raise what any task raises."""
        pending = {http, asyncio.create_task(self.stopping.wait()), *engines}
        while not self.stopping.is_set() and not http.done():
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
            for service in loading:
                if service.ready:
                    relay_terminal()
                    return_freed_memory()
                    gc.freeze()  # a full collection would otherwise walk all of transformers while streams wait
                    logger.info("%s", _summary(service, url, keys.required))
            loading = [service for service in loading if not service.ready]

    def _on_signal(self, number: int) -> None:
        if not self.stopping.is_set():
            logger.info("Draining: new requests are refused, and running ones may finish")
            self.stopping.set()
        elif number == signal.SIGINT:
            os._exit(130)  # a second Ctrl-C


def _new_loop(kind: str) -> asyncio.AbstractEventLoop:
    if kind != "asyncio":
        with contextlib.suppress(ImportError):
            import uvloop

            return uvloop.new_event_loop()
    return asyncio.new_event_loop()


def _listen(host: str, port: int, flag: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048, dualstack_ipv6=host == "::")
    except (OSError, OverflowError, ValueError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise StartupError(f"cannot listen on {_address(host, port)}: {reason}; change {flag} or --host") from None


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _url(listener: socket.socket, scheme: str) -> str:
    host, port = listener.getsockname()[:2]
    return f"{scheme}://{_address('localhost' if host in ('0.0.0.0', '::') else host, port)}"


def _summary(service: Service, url: str, needs_key: bool) -> str:
    info = service.info
    promise = "the same bits under any load" if info.batch_invariant else "equal within rounding under any load"
    threads = f", {info.threads} threads" if info.device == "cpu" else ""
    draft = f"; its draft model has {format_size(info.draft.weight_bytes)}" if info.draft else ""
    quantized = f" in {info.quantization}" if info.quantization else ""
    images = f"  images   {service.config.max_images} in a request, of up to {info.image_tokens:,} tokens each\n"
    images = images if info.image_tokens else ""
    key = ' -H "Authorization: Bearer $KEY"' if needs_key else ""
    head = (
        f"{service.name} is ready\n"
        f"  model    {info.architecture}, {info.dtype}, {format_size(info.weight_bytes)} of weights{quantized}{draft}\n"
        f"  device   {info.device}{threads}, {info.kernels} kernels, {info.path} path\n"
        f"  replies  {promise}\n"
    )
    if service.pools:
        return (
            f"{head}  task     {info.task}, {info.vector_size} values from up to {info.max_model_len:,} tokens\n"
            f"""  try      curl {url}/v1/models/{service.name}:predict{key} -d '{{"instances": ["Hello"]}}'"""
        )
    sequences = min(info.max_num_seqs, info.state_rows - 1) if info.state_rows else info.max_num_seqs
    body = '{"text_input": "The capital of France is", "parameters": {"temperature": 0}}'
    return (
        f"{head}  format   {service.prompts.format.summary}\n{images}"
        f"  cache    {info.cache_tokens:,} tokens in {format_size(info.cache_bytes)}; "
        f"{sequences} sequences at once, of up to {info.max_model_len:,} tokens\n"
        f"  try      curl {url}/v2/models/{service.name}/generate{key} -d '{body}'"
    )
