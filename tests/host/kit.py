"""Small helpers for gRPC calls, bare connections and the JSON log."""

import contextlib
import json
import socket
import threading

import grpc
import httpx
import pytest

from tests.support.server import wait_for


def infer_request(text="hello", **parameters):
    from kserve.protocol.grpc.grpc_predict_v2_pb2 import ModelInferRequest

    values = {"text_input": text, "sampling_parameters": json.dumps(parameters)}
    inputs = [
        {"name": name, "datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": [value.encode()]}}
        for name, value in values.items()
    ]
    return ModelInferRequest(model_name="tiny", inputs=inputs)


def refusal(call):
    with pytest.raises(grpc.RpcError) as caught:
        call()
    return caught.value.code().name, caught.value.details()


@contextlib.contextmanager
def silence():
    """For gRPC calls that send no message until the block ends."""
    ended = threading.Event()
    try:
        yield iter(ended.wait, True)
    finally:
        ended.set()


def logged(server, request_id):
    def lines():
        return [line for line in map(json.loads, server.log().split("\n")[:-1]) if line.get("request_id") == request_id]

    (line,) = wait_for(lines, "the request's log line")
    return line


def raw_connection(server):
    return socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=120)
