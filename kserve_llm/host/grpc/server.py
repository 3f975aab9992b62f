"""V2 over gRPC, with Triton's stream and repository index, under the same keys, limits and log as REST."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any

import grpc
import kserve
from google.protobuf.message import DecodeError
from kserve.model_server import args
from kserve.protocol.grpc import grpc_predict_v2_pb2 as pb
from kserve.protocol.grpc.interceptors import ExceptionToStatusInterceptor
from kserve.protocol.grpc.servicer import InferenceServicer

from kserve_llm.api import adapters
from kserve_llm.api.http.access import ApiKeys
from kserve_llm.api.http.log import RequestLog, RequestRecord
from kserve_llm.api.http.routing import parsed, public_error
from kserve_llm.api.v2.dialect import Outputs, V2Request
from kserve_llm.api.v2.predict import Predictions
from kserve_llm.api.v2.proto import TRITON, config_response, infer_response, read_infer
from kserve_llm.api.v2.routes import config_of, metadata_of
from kserve_llm.errors import DeadlineExceeded, InvalidRequest, NotFound, RequestError
from kserve_llm.host.app import OtherModels
from kserve_llm.host.grpc.calls import SERVICE, code_of, fail, new_record
from kserve_llm.host.grpc.health import Health
from kserve_llm.host.grpc.limits import CallLimits
from kserve_llm.service.catalog import Catalog
from kserve_llm.tenant import CALLER

_FINAL = {final: {"triton_final_response": pb.InferParameter(bool_param=final)} for final in (False, True)}


def grpc_server(
    server: kserve.ModelServer, catalog: Catalog, others: OtherModels, keys: ApiKeys, log: RequestLog
) -> grpc.aio.Server:
    stock = InferenceServicer(server.dataplane, server.model_repository_extension)
    ours = _Servicer(catalog, others, keys, log, stock)
    handlers = {
        "ServerLive": ours.unary("ServerLive", pb.ServerLiveRequest, ours.live),
        "ServerReady": ours.unary("ServerReady", pb.ServerReadyRequest, ours.ready),
        "ServerMetadata": ours.unary("ServerMetadata", pb.ServerMetadataRequest, stock.ServerMetadata),
        "ModelReady": ours.unary("ModelReady", pb.ModelReadyRequest, ours.model_ready),
        "ModelMetadata": ours.unary("ModelMetadata", pb.ModelMetadataRequest, ours.metadata),
        "ModelConfig": ours.unary("ModelConfig", pb.ModelMetadataRequest, ours.config),  # the same fields
        "ModelInfer": ours.unary("ModelInfer", pb.ModelInferRequest, ours.infer),
        "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(ours.stream),
        "RepositoryIndex": ours.unary("RepositoryIndex", TRITON["IndexRequest"], ours.index),
        "RepositoryModelLoad": ours.unary("RepositoryModelLoad", TRITON["LoadRequest"], ours.load),
        "RepositoryModelUnload": ours.unary("RepositoryModelUnload", TRITON["LoadRequest"], ours.unload),
    }
    pending = max(4096, 2 * catalog.config.max_connections)
    options = {
        "grpc.max_receive_message_length": min(catalog.config.max_body_size, args.grpc_max_receive_message_length),
        "grpc.max_send_message_length": args.grpc_max_send_message_length,
        "grpc.max_allowed_incoming_connections": catalog.config.max_connections,
        # In a burst, gRPC cancels the calls past these before any reaches us.
        "grpc.server.max_pending_requests": pending,
        "grpc.server.max_pending_requests_hard_limit": pending,
        # A connection that says nothing must not keep its place. An idle client connects again by itself.
        "grpc.server_handshake_timeout_ms": _milliseconds(catalog.config.client_timeout),
        "grpc.max_connection_idle_ms": _milliseconds(server._rest_server.config.timeout_keep_alive),
        "grpc.so_reuseport": 0,  # or a second server would silently take half of the calls
    }
    handler = grpc.method_handlers_generic_handler(SERVICE, handlers)
    limits = CallLimits(catalog.config, keys, log)
    listener = grpc.aio.server(handlers=[handler], interceptors=[limits], options=list(options.items()))
    Health({"": ours.is_ready, SERVICE: ours.is_ready, "liveness": ours.is_live}).add_to(listener)
    return listener


def _milliseconds(seconds: float) -> int:
    return int(1000 * min(max(seconds, 1), 86400))  # gRPC takes 32 bits


def _decoded(message: Any, raw: bytes) -> Any:
    try:
        return message.FromString(raw)
    except DecodeError:
        raise InvalidRequest(f"the message is not a valid {message.__name__}") from None


@dataclass
class _Servicer:
    """The gRPC methods. A request for one of the server's other models goes to KServe's own, `stock`."""

    catalog: Catalog
    others: OtherModels
    keys: ApiKeys
    log: RequestLog
    stock: InferenceServicer

    @contextlib.contextmanager
    def _logged(self, record: RequestRecord) -> Iterator[None]:
        """However the block ends, its work stops and it is logged. An error is left in `record`, not raised."""
        try:
            yield
        except asyncio.CancelledError:
            record.status, record.abandoned = "CANCELLED", True
            raise
        except grpc.aio.AbortError:  # by KServe, which logs why
            record.status = "FAILED"
            raise
        except Exception as error:
            record.error = public_error(error)
            record.status = code_of(record.error).name
        finally:
            if record.generation:
                record.generation.close()
            self.log.write(record)

    def unary(self, method: str, message: Any, answer: Callable[..., Awaitable[Any]]) -> Any:
        async def handle(raw: bytes, context: Any) -> Any:
            record = new_record(method, context)
            await context.send_initial_metadata([("x-request-id", record.id)])
            with self._logged(record):
                record.size = len(raw)
                request = _decoded(message, raw)
                record.model = getattr(request, "model_name", None) or getattr(request, "name", None)
                record.probe |= method == "ModelReady" and any(record.model == s.name for s in self.catalog.services)
                if not record.probe:
                    record.admit(self.keys.check(record.headers), counted=method == "ModelInfer")
                if isinstance(request, TRITON["LoadRequest"]):
                    CALLER.get().require_manager()
                theirs = self._for_other_model(method, request)
                reply = await (answer(request, record) if theirs is None else self._stock(method, theirs, context))
                context.set_trailing_metadata(tuple(record.limit_headers().items()))
                return reply.SerializeToString()
            assert record.error is not None
            fail(context, record.error)
            context.set_trailing_metadata(tuple(record.limit_headers().items()))
            return b""

        return grpc.unary_unary_rpc_method_handler(handle)

    def _for_other_model(self, method: str, request: Any) -> Any:
        """The request as KServe takes it, if it names one of the server's other models."""
        if not isinstance(request, TRITON["LoadRequest"]):
            name = getattr(request, "model_name", None) or getattr(request, "name", "")
            return request if name in self.others and hasattr(self.stock, method) else None
        name = request.triton_name or request.kserve_name
        theirs = name in self.others or (method == "RepositoryModelLoad" and self.others.may_load(name))
        return getattr(pb, f"{method}Request")(model_name=name) if theirs else None

    async def _stock(self, method: str, request: Any, context: Any) -> Any:
        try:
            if method.startswith("Repository"):  # KServe's own handlers fail on their result
                extension = self.stock._mode_repository_extension
                await (extension.load if method.endswith("Load") else extension.unload)(request.model_name)
                return _done(method, request.model_name)
            return await getattr(self.stock, method)(request, context)
        except Exception as error:
            await ExceptionToStatusInterceptor().handle_exception(error, request, context, method)

    async def is_live(self) -> bool:
        return all(service.live for service in self.catalog.services)

    async def is_ready(self) -> bool:
        ours = all(service.ready for service in self.catalog.services)
        return ours and bool((await self.stock.ServerReady(pb.ServerReadyRequest(), None)).ready)

    async def live(self, request: Any, record: RequestRecord) -> Any:
        return pb.ServerLiveResponse(live=await self.is_live())

    async def ready(self, request: Any, record: RequestRecord) -> Any:
        return pb.ServerReadyResponse(ready=await self.is_ready())

    async def model_ready(self, request: Any, record: RequestRecord) -> Any:
        try:
            target = await self.catalog.find(request.name, request.version or None)
        except NotFound:  # Triton's clients expect false, as its REST client gives for a 404
            return pb.ModelReadyResponse(ready=False)
        return pb.ModelReadyResponse(ready=target.service.ready)

    async def metadata(self, request: Any, record: RequestRecord) -> Any:
        return pb.ModelMetadataResponse(**metadata_of(await self.catalog.find(request.name, request.version or None)))

    async def config(self, request: Any, record: RequestRecord) -> Any:
        return config_response(config_of(await self.catalog.find(request.name, request.version or None)))

    async def index(self, request: Any, record: RequestRecord) -> Any:
        entries = await adapters.repository_index(self.catalog, request.ready)
        return TRITON["IndexResponse"](models=[each.model_dump() for each in entries])

    async def load(self, request: Any, record: RequestRecord) -> Any:
        if request.parameters:
            raise InvalidRequest("is not supported: an adapter is loaded by its name alone", field="parameters")
        await adapters.load_adapter(self.catalog, name := request.triton_name or request.kserve_name)
        return _done("RepositoryModelLoad", name)

    async def unload(self, request: Any, record: RequestRecord) -> Any:
        await adapters.unload_adapter(self.catalog, name := request.triton_name or request.kserve_name)
        return _done("RepositoryModelUnload", name)

    async def _start(self, request: Any, record: RequestRecord) -> tuple[dict[str, Any], Outputs | Predictions, bool]:
        """The fields of each response, the outputs, and whether the client wants each token."""
        target = await self.catalog.find(request.model_name, request.model_version or None)
        record.model, size = target.service.name, request.ByteSize()
        asked = await parsed(size, lambda: read_infer(request, target.service, self.catalog.config))
        outputs = await asked.start(target, size)
        record.generation = outputs.generation
        return {**outputs.model, "id": request.id}, outputs, isinstance(asked, V2Request) and asked.body.stream

    async def infer(self, request: Any, record: RequestRecord) -> Any:
        head, outputs, _ = await self._start(request, record)
        return infer_response(head, await outputs.collect())

    async def stream(self, messages: AsyncIterator[bytes], context: Any) -> None:
        """The stream's requests run side by side. As in Triton, one's error is a response, and the stream goes on."""
        opening = new_record("ModelStreamInfer", context)
        await context.send_initial_metadata([("x-request-id", opening.id)])
        writer = _Writer(context, self.catalog.config.client_timeout)
        try:
            self.keys.check(opening.headers)
            async with asyncio.TaskGroup() as requests:
                async for raw in messages:
                    admitted = asyncio.Event()
                    requests.create_task(self._streamed(raw, context, writer, admitted))
                    # A client that sends faster than it reads is made to wait, and holds no more memory.
                    await admitted.wait()
                    await writer.idle()
        except* RequestError as errors:
            opening.error = public_error(errors.exceptions[0])
        if opening.error:
            opening.status = code_of(opening.error).name
            self.log.write(opening)
            fail(context, opening.error)

    async def _streamed(self, raw: bytes, context: Any, writer: "_Writer", admitted: asyncio.Event) -> None:
        record, request = new_record("ModelStreamInfer", context), pb.ModelInferRequest()
        with self._logged(record), contextlib.ExitStack() as leaving:
            leaving.callback(admitted.set)  # a refused request lets the next one in too
            request = _decoded(pb.ModelInferRequest, raw)
            record.model, record.size = request.model_name, len(raw)
            record.admit(self.keys.check(record.headers), counted=True)  # the key may have been revoked meanwhile
            head, outputs, each_token = await self._start(request, record)
            admitted.set()
            if isinstance(outputs, Predictions) or not each_token:
                values = await outputs.collect()
                return await writer.write(infer_response(head | {"parameters": _FINAL[True]}, values), last_of=record)
            async for chunks in outputs.generation:
                # A response has an element for every choice, so those of several choices go together.
                for group in [[chunk] for chunk in chunks] if len(outputs.reasons) == 1 else [chunks]:
                    values = outputs.tensors(group)
                    response = infer_response(head | {"parameters": _FINAL[outputs.finished]}, values)
                    await writer.write(response, last_of=record if outputs.finished else None)
        if record.error:
            await writer.write(pb.ModelInferResponse(id=request.id[:256], parameters=_FINAL[True]), str(record.error))


def _done(method: str, name: str) -> Any:
    flag = "isLoaded" if method == "RepositoryModelLoad" else "isUnloaded"
    return getattr(pb, f"{method}Response")(model_name=name, **{flag: True})


class _Writer:
    """Writes a stream's responses one at a time, as gRPC requires. Once a write has stalled, all fail."""

    def __init__(self, context: Any, seconds: float) -> None:
        self._context, self._seconds, self._lock, self._stalled = context, seconds, asyncio.Lock(), False

    async def write(self, response: Any, error: str | None = None, last_of: RequestRecord | None = None) -> None:
        raw = TRITON["StreamResponse"](infer_response=response, error_message=error).SerializeToString()
        async with self._lock:
            if last_of:
                last_of.answered()
            if not self._stalled:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self._seconds):
                        try:
                            return await self._context.write(raw)  # type: ignore[no-any-return]
                        except grpc.aio.BaseError:  # the client has left
                            raise asyncio.CancelledError from None
                self._stalled = True
        raise DeadlineExceeded(f"the client read nothing for {self._seconds:g} s (--client_timeout)")

    async def idle(self) -> None:
        async with self._lock:
            pass
