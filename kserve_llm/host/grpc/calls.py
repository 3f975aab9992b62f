"""A gRPC call's record for the log, and its status when it fails."""

from typing import Any

import grpc

from kserve_llm.api.http.log import RequestRecord
from kserve_llm.errors import RequestError

SERVICE = "inference.GRPCInferenceService"
_PROBES = ("ServerLive", "ServerReady", "Check", "Watch")
_CODES = {
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    422: grpc.StatusCode.INVALID_ARGUMENT,
    424: grpc.StatusCode.ABORTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}


def new_record(method: str, context: Any, service: str = SERVICE) -> RequestRecord:
    headers = {key: value for key, value in context.invocation_metadata() or () if isinstance(value, str)}
    return RequestRecord("grpc", method, headers, method in _PROBES, f"{service}/{method}", "OK")


def code_of(error: RequestError) -> grpc.StatusCode:
    return _CODES.get(error.status, grpc.StatusCode.INTERNAL)


def fail(context: Any, error: RequestError) -> None:
    """`abort` would raise, and gRPC keeps that traceback, with its frames and the request in them."""
    context.set_code(code_of(error))
    context.set_details(str(error))
