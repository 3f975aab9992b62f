"""One tensor of a GGUF file. Nothing is mapped, so a tensor's bytes are in memory only while it is being read."""

import math
from functools import cache

import gguf
import torch
from torch import Tensor

from kserve_llm.errors import StartupError, excerpt
from kserve_llm.kernels.groups import GroupedWeight
from kserve_llm.models.weights.gguf.blocks import READERS, read_blocks
from kserve_llm.storage.gguf import TensorInfo

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def check_type(name: str, info: TensorInfo) -> None:
    if info.type not in FLOATS and info.type not in READERS:
        raise StartupError(f"{info.file} holds {excerpt(name)} in the type {info.type}, which cannot be read")


def held_bytes(info: TensorInfo) -> int:
    """What a quantized matrix takes in memory."""
    return math.prod(info.shape) * _bytes_of_256(info.type) // 256


def some_rows(info: TensorInfo, first: int, count: int) -> TensorInfo:
    """A range along the first axis."""
    row = info.nbytes // info.shape[0]
    return info._replace(offset=info.offset + first * row, nbytes=count * row, shape=(count, *info.shape[1:]))


def read_tensor(name: str, info: TensorInfo) -> Tensor | GroupedWeight:
    """As a matrix, which for a vector has one row."""
    check_type(name, info)
    rows = torch.empty(info.nbytes, dtype=torch.uint8).view(math.prod(info.shape[:-1]), -1)
    try:
        with info.file.open("rb") as stream:
            stream.seek(info.offset)
            if stream.readinto(rows.numpy().data) != info.nbytes:
                raise StartupError(f"{info.file} is cut short: it ends within {name}")
    except OSError as error:
        raise StartupError(f"cannot read {info.file}: {error.strerror}") from None
    tensor = rows.view(FLOATS[info.type]) if info.type in FLOATS else read_blocks(rows, info.type)
    floats = [tensor] if isinstance(tensor, Tensor) else [tensor.scales, tensor.mins]
    if not all(math.isfinite(bound) for part in floats if part is not None for bound in part.aminmax()):
        raise StartupError(f"{info.file} is damaged: {name} holds values that are not finite")
    return tensor


def read_floats(name: str, info: TensorInfo) -> Tensor:
    tensor = read_tensor(name, info)
    return (tensor if isinstance(tensor, Tensor) else tensor.widen()).reshape(info.shape)


@cache
def _bytes_of_256(type: str) -> int:
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]]
    return read_blocks(torch.zeros(1, 256 // weights * size, dtype=torch.uint8), type).nbytes
