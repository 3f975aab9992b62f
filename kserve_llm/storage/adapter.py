"""An adapter's files, and the table of contents of its weights. This imports no torch.

safetensors' own readers either map the file, which kills the process if someone overwrites it meanwhile, or copy it
while holding the interpreter's lock, which stalls the engine.
"""

import contextlib
import json
import math
import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from kserve_llm.errors import InvalidRequest, excerpt

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
TOKENIZER = "tokenizer.json"
# An adapter may have any of these too. Each may have this many bytes.
TOKENIZER_FILES = {
    TOKENIZER: 64 * 2**20,
    "tokenizer_config.json": 4 * 2**20,
    "special_tokens_map.json": 2**20,
    "generation_config.json": 2**20,
    "chat_template.jinja": 2**20,
    "chat_template.json": 2**20,
    "additional_chat_templates/tool_use.jinja": 2**20,
}
# The parts of a multimodal model that text never passes through, by their names in transformers.
_TOWER = re.compile(r"(base_model\.model\.)?(model\.)?[a-z_]*(vision|visual|image|audio|projector|connector)[a-z_]*\.")
_FLOATS = {"F16": ("float16", 2), "BF16": ("bfloat16", 2), "F32": ("float32", 4), "F64": ("float64", 8)}
_LARGEST_HEADER = 16 * 2**20


class TensorEntry(NamedTuple):
    """A tensor's type, shape and position in the file."""

    dtype: str  # torch's name for it
    shape: tuple[int, ...]
    offset: int  # from the start of the file


def size_limits(largest_weights: int) -> dict[str, int]:
    """Each file that is read, with its most bytes. The weights come last, so a download that has them is complete."""
    return {CONFIG: 2**20, **TOKENIZER_FILES, WEIGHTS: largest_weights}


def is_in_tower(tensor_name: str) -> bool:
    return _TOWER.match(tensor_name) is not None


@contextlib.contextmanager
def naming_file(name: str) -> Iterator[None]:
    """Turns a fault in reading one of an adapter's files into a refusal."""
    try:
        yield
    except OSError as error:
        raise InvalidRequest(f"{name} cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise InvalidRequest(f"{name} {error}") from None


def read_header(stream: BinaryIO, size: int) -> dict[str, TensorEntry]:
    """Checks that the tensors fill exactly the file's `size` bytes."""
    prefix = stream.read(8)
    length = int.from_bytes(prefix, "little")
    if prefix == b"version ":
        raise InvalidRequest(f"{WEIGHTS} is a Git LFS pointer: run git lfs pull")
    if length > _LARGEST_HEADER:
        raise InvalidRequest(f"{WEIGHTS} is damaged, or is not a safetensors file")
    end, tensors = 8 + length, {}
    if end > size:
        raise InvalidRequest(f"{WEIGHTS} is damaged or half-copied: it ends within its header, after {size} bytes")
    try:
        listed = json.loads(stream.read(length))
        listed.pop("__metadata__", None)
        for name, entry in sorted(listed.items(), key=lambda item: item[1]["data_offsets"]):
            if entry["dtype"] not in _FLOATS:
                raise InvalidRequest(f"the tensor {excerpt(name, 200)} is {excerpt(entry['dtype'])}, not a plain float")
            (dtype, width), shape = _FLOATS[entry["dtype"]], tuple(entry["shape"])
            if not all(type(extent) is int and extent > 0 for extent in shape):
                raise InvalidRequest(f"the tensor {excerpt(name, 200)} is empty: gather sharded weights before saving")
            tensors[name] = TensorEntry(dtype, shape, end)
            end += math.prod(shape) * width
            if [8 + length + offset for offset in entry["data_offsets"]] != [tensors[name].offset, end]:
                raise ValueError(name)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise InvalidRequest(f"{WEIGHTS} is damaged: its header cannot be read") from None
    if end != size:
        raise InvalidRequest(f"{WEIGHTS} is damaged or half-copied: it has {size} bytes, and its header says {end}")
    if not tensors:
        raise InvalidRequest(f"{WEIGHTS} holds no tensors")
    return tensors
