"""V2's protobuf messages: KServe's, and the few that only Triton has.

Triton's own module cannot be imported beside KServe's, as both define the same names.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from kserve.protocol.grpc import grpc_predict_v2_pb2 as pb

from kserve_llm.api.v2 import tensors
from kserve_llm.api.v2.dialect import V2Request, infer_request
from kserve_llm.api.v2.predict import PredictRequest
from kserve_llm.config import Config
from kserve_llm.errors import InvalidRequest
from kserve_llm.service.generate import Service

# Each field is (number, name, type). A list around the type repeats it.
_TRITON: dict[str, list[tuple[int, str, Any]]] = {
    "Parameter": [(1, "b", "bool"), (2, "i", "int64"), (3, "s", "string"), (4, "d", "double"), (5, "u", "uint64")],
    "StreamResponse": [(1, "error_message", "string"), (2, "infer_response", "inference.ModelInferResponse")],
    "IndexRequest": [(2, "ready", "bool")],
    "IndexEntry": [(1, "name", "string"), (2, "version", "string"), (3, "state", "string"), (4, "reason", "string")],
    "IndexResponse": [(1, "models", ["IndexEntry"])],
    "Tensor": [(1, "name", "string"), (2, "data_type", "int32"), (4, "dims", ["int64"]), (8, "optional", "bool")],
    "Output": [(1, "name", "string"), (2, "data_type", "int32"), (3, "dims", ["int64"])],
    "Policy": [(1, "decoupled", "bool")],
    "Config": [
        (1, "name", "string"),
        (4, "max_batch_size", "int32"),
        (5, "input", ["Tensor"]),
        (6, "output", ["Output"]),
        (17, "backend", "string"),
        (19, "model_transaction_policy", "Policy"),
    ],
    "ConfigResponse": [(1, "config", "Config")],
    # KServe has the model's name where Triton has the repository's.
    "LoadRequest": [(1, "kserve_name", "string"), (2, "triton_name", "string"), (3, "parameters", ["bytes"])],
}
_CONTENTS = {"BOOL": "bool", "BYTES": "bytes", "INT64": "int64", "UINT64": "uint64", "FP32": "fp32", "FP64": "fp64"}
_DATA_TYPES = {"TYPE_BOOL": 1, "TYPE_UINT32": 4, "TYPE_INT64": 9, "TYPE_FP32": 11, "TYPE_FP64": 12, "TYPE_STRING": 13}
_MAX_ENTRIES = 256


def _messages() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="kserve_llm.proto", package="kserve_llm")
    file.dependency.append(pb.DESCRIPTOR.name)
    for name, members in _TRITON.items():
        message = file.message_type.add(name=name)
        for number, member, kind in members:
            label, kind = ("LABEL_REPEATED", kind[0]) if isinstance(kind, list) else ("LABEL_OPTIONAL", kind)
            typed = {"type": f"TYPE_{kind.upper()}"} if kind.islower() else {"type": "TYPE_MESSAGE", "type_name": kind}
            message.field.add(name=member, number=number, label=label, **typed)
    added = descriptor_pool.Default().AddSerializedFile(file.SerializeToString())
    return {name: message_factory.GetMessageClass(each) for name, each in added.message_types_by_name.items()}


TRITON = _messages()


def read_infer(request: Any, service: Service, config: Config) -> V2Request | PredictRequest:
    raws = request.raw_input_contents
    for field in ("inputs", "outputs", "parameters", "id"):
        if (count := len(getattr(request, field))) > _MAX_ENTRIES:
            raise InvalidRequest(f"must have a length of at most {_MAX_ENTRIES}, got {count}", field=field)
    if raws and len(raws) != len(request.inputs):
        problem = f"must have one entry for each of the {len(request.inputs)} inputs, got {len(raws)}"
        raise InvalidRequest(problem, field="raw_input_contents")
    inputs = []
    for index, tensor in enumerate(request.inputs):
        kind = _CONTENTS.get(tensor.datatype, "uint" if tensor.datatype.startswith("UINT") else "int")
        data = raws[index] if raws else getattr(tensor.contents, f"{kind}_contents")[: config.max_json_values]
        inputs.append((tensor.name, tensors.elements(tensor.name, tensor.datatype, tensor.shape, data, config)))
    parameters = plain_parameters(request.parameters)
    return infer_request(service, inputs, parameters, [output.name for output in request.outputs], config)


def plain_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _value(each) if isinstance(each, pb.InferParameter) else each for name, each in parameters.items()}


def _value(parameter: Any) -> Any:
    """KServe's message has no floats, but keeps them as unknown fields."""
    given = TRITON["Parameter"].FromString(parameter.SerializeToString()).ListFields()
    return given[0][1] if given else None


def config_response(config: Mapping[str, Any]) -> Any:
    numbered = {
        side: [tensor | {"data_type": _DATA_TYPES[tensor["data_type"]]} for tensor in config[side]]
        for side in ("input", "output")
    }
    return TRITON["ConfigResponse"](config={**config, **numbered})


def infer_response(head: Mapping[str, Any], outputs: Sequence[tensors.Tensor]) -> Any:
    return pb.ModelInferResponse(
        **head,
        outputs=[each.metadata for each in outputs],
        raw_output_contents=[tensors.packed(each.datatype, each.data) for each in outputs],
    )
