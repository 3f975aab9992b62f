"""V2's tensors: the ones that a model has, and their binary form, which REST and gRPC share."""

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kserve_llm.config import Config
from kserve_llm.errors import InvalidRequest, excerpt

OUTPUTS = {
    "text_output": "BYTES",
    "finish_reason": "BYTES",
    "cumulative_logprob": "FP32",
    "logprobs": "BYTES",
    "num_input_tokens": "UINT32",
    "num_output_tokens": "UINT32",
}
INPUTS = {"text_input": "BYTES", "sampling_parameters": "BYTES", "stream": "BOOL", "exclude_input_in_output": "BOOL"}
INPUTS |= {f"return_{name}": "BOOL" for name in OUTPUTS if name != "text_output"}
_FORMATS = {"BOOL": "?", "INT8": "b", "INT16": "h", "INT32": "i", "INT64": "q", "UINT8": "B", "UINT16": "H"}
_FORMATS |= {"UINT32": "I", "UINT64": "Q", "FP16": "e", "FP32": "f", "FP64": "d"}
_MAX_DIMENSIONS = 8
FOR_THE_TRANSPORT = ("binary_data_output", "triton_enable_empty_final_response")  # of a request's parameters


class Tensor(NamedTuple):
    """An output."""

    name: str
    datatype: str
    shape: list[int]
    data: Any  # flat: a list, or a numpy array of the datatype

    @property
    def metadata(self) -> dict[str, Any]:
        return {"name": self.name, "datatype": self.datatype, "shape": self.shape}


def of_choices(values: Mapping[str, list[Any]]) -> list[Tensor]:
    return [Tensor(name, OUTPUTS[name], [len(data)], data) for name, data in values.items()]


def decoded(name: str, elements: list[Any]) -> list[Any]:
    try:
        return [each.decode() if isinstance(each, bytes) else each for each in elements]
    except UnicodeError:
        raise InvalidRequest("must be UTF-8 text", field=name[:200]) from None


def elements(name: str, datatype: str, shape: Sequence[int], data: Any, config: Config) -> list[Any]:
    """A tensor's elements, from its binary form, or from a list that may be nested."""
    field = name[:200]
    if datatype != "BYTES" and datatype not in _FORMATS:
        raise InvalidRequest(f"has the unknown datatype {excerpt(datatype)}", field=field)
    if datatype != INPUTS.get(name, datatype):
        raise InvalidRequest(f"must have the datatype {INPUTS[name]}, got {datatype}", field=field)
    most = max(config.max_choices, config.max_inputs, config.max_logit_bias, config.max_stop_sequences)
    if len(shape) > _MAX_DIMENSIONS or min(shape, default=0) < 0 or (count := math.prod(shape)) > most:
        problem = f"must have a shape of at most {_MAX_DIMENSIONS} dimensions and {most} elements"
        raise InvalidRequest(f"{problem}, got {excerpt(list(shape[:9]))}", field=field)
    try:
        values = _unpacked(datatype, count, data) if isinstance(data, bytes) else _flat(data)
    except struct.error:
        values = None
    if values is None or len(values) != count:
        raise InvalidRequest(f"must hold the {count} {datatype} elements of its shape {list(shape)}", field=field)
    return values


def _flat(data: Any) -> list[Any]:
    values = data if isinstance(data, list) else [data]
    while values and all(isinstance(value, list) for value in values):
        values = [item for value in values for item in value]
    return values


def _unpacked(datatype: str, count: int, raw: bytes) -> list[Any] | None:
    if datatype != "BYTES":
        return list(struct.unpack(f"<{count}{_FORMATS[datatype]}", raw))
    values, end = [], 0
    for _ in range(count):
        start = end + 4
        end = start + struct.unpack_from("<I", raw, end)[0]
        values.append(raw[start:end])
    return values if end == len(raw) else None


def packed(datatype: str, values: Any) -> bytes:
    if isinstance(values, np.ndarray):
        return values.tobytes()
    if datatype != "BYTES":
        return struct.pack(f"<{len(values)}{_FORMATS[datatype]}", *values)
    return b"".join(struct.pack("<I", len(raw)) + raw for raw in map(str.encode, values))
