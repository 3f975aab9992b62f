"""Choose among GGUF files, and read a header: the metadata, and where the tensors are. This imports no torch.

The `gguf` package has a reader too, but it maps the file and makes an array of every string, which for a large
vocabulary takes seconds and hundreds of megabytes.
"""

import math
import os
import re
import struct
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from kserve_llm.errors import StartupError, excerpt

SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)  # as in model-00001-of-00003.gguf
MAX_HEADER_BYTES = 256 * 2**20  # a vocabulary of 260,000 tokens takes less than 20 MB
MAX_ENTRIES = 65_536  # of metadata, and of tensors
MAX_ARRAY_LENGTH = 2**22
# Hidden files, vision projectors, and the statistics that llama-quantize is given.
_NOT_A_MODEL = re.compile(r"(^|/)(\.|[^/]*mmproj[^/]*$|([^/]*\.)?imatrix\.gguf$)", re.IGNORECASE)
_MOST_LISTED = 40
_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_MAX_DIMENSIONS = _MAX_NESTING = 4


class TensorInfo(NamedTuple):
    """Where a tensor's bytes are, and what they mean."""

    file: Path
    offset: int  # from the start of the file
    nbytes: int
    shape: tuple[int, ...]  # outermost first, as in torch
    type: str  # such as F16 or Q4_K


class Header(NamedTuple):
    """What a GGUF model says of itself. A split model has the metadata of its first file, and the tensors of all."""

    metadata: dict[str, Any]  # numbers, booleans, strings, and lists of them
    tensors: dict[str, TensorInfo]

    @property
    def main_type(self) -> str | None:
        """The type that holds the most values."""
        counts = Counter[str]()
        for tensor in self.tensors.values():
            counts[tensor.type] += math.prod(tensor.shape)
        return max(counts, key=counts.__getitem__, default=None)


def is_gguf(path: str | Path) -> bool:
    """Ollama, for one, stores its files without the suffix."""
    if not os.path.isfile(path):
        return False
    if Path(path).suffix.lower() == ".gguf":
        return True
    with open(path, "rb") as stream:
        return stream.read(len(_MAGIC)) == _MAGIC


def split_names(name: str) -> list[str]:
    """All the files of the model that this one belongs to, in order."""
    count = int(match[2]) if (match := SPLIT.search(name)) else 0
    return [SPLIT.sub(f"-{index + 1:05}-of-{count:05}", name) for index in range(count)] or [name]


def gguf_models(names: Iterable[str]) -> list[str]:
    """The models among the files of a folder or a repository. A split one is named by its first file."""
    files = (name for name in names if name.lower().endswith(".gguf") and not _NOT_A_MODEL.search(name))
    return sorted({split_names(name)[0] for name in files})


def choose_gguf(models: Sequence[str], wanted: str | None, source: str) -> str:
    """The one model that --gguf_file names: by its path, or by a whole part of that, such as its name or its type."""
    matches = list(models)
    if wanted:
        first = split_names(os.path.normpath(wanted))[0]
        part = re.compile(rf"(^|[-._/]){re.escape(first)}($|[-./])", re.IGNORECASE)  # so Q4_K is not Q4_K_M
        matches = [name for name in models if name == first] or list(filter(part.search, models))
    if len(matches) == 1:
        return matches[0]
    if not models:
        raise StartupError(f"--gguf_file is given, but {source} has no GGUF file")
    shown = matches or models
    listed = ", ".join(shown[:_MOST_LISTED]) + (", ..." if len(shown) > _MOST_LISTED else "")
    if not wanted:
        raise StartupError(f"{source} has several GGUF files, so give --gguf_file a name or a type: {listed}")
    raise StartupError(f"--gguf_file {wanted} matches {len(matches) or 'none'} of the files of {source}: {listed}")


def read_header(path: str | Path, vocabulary: bool = False) -> Header:
    """`path` is the model's file, or the first of them. The tokenizer's long lists are kept only with `vocabulary`."""
    path = Path(path)
    first, *others = (_read_file(path.with_name(name), vocabulary) for name in split_names(path.name))
    if (count := first.metadata.get("split.count") or 1) != 1 + len(others):
        raise StartupError(
            f"{path} belongs to a model of {excerpt(count)} files: keep their names, as in model-00001-of-00003.gguf"
        )
    for other in others:
        first.tensors.update(other.tensors)
    return first


def parse_header(path: Path, stream: BinaryIO, vocabulary: bool = False) -> Header:
    """One file's header. The stream is read no further."""
    try:
        return _Parser(path, stream).header(vocabulary)
    except ValueError as error:
        raise StartupError(f"{path} {error}") from None


def _read_file(path: Path, vocabulary: bool) -> Header:
    try:
        with path.open("rb") as stream:
            return parse_header(path, stream, vocabulary)
    except FileNotFoundError:
        raise StartupError(f"the weights are incomplete: {path} is missing") from None
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None


class _Parser:
    """One walk over one file's header. It raises `ValueError`, with a message that continues the file's name."""

    def __init__(self, path: Path, stream: BinaryIO) -> None:
        self._path, self._stream, self._position = path, stream, 0
        self._size = os.fstat(stream.fileno()).st_size

    def header(self, vocabulary: bool) -> Header:
        self._check_version()
        tensor_count, key_count = self._count(MAX_ENTRIES, "tensors"), self._count(MAX_ENTRIES, "metadata keys")
        metadata = {}
        for _ in range(key_count):
            key, kind = self._string(), self._number("I")
            keep = vocabulary or kind != _ARRAY or not key.startswith("tokenizer.")
            value = self._value(kind, keep)
            if keep:
                metadata[key] = value
        tensors = dict(self._tensor() for _ in range(tensor_count))

        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError(f"is damaged: its general.alignment is {excerpt(alignment)}")
        start = self._position + -self._position % alignment
        tensors = {name: tensor._replace(offset=start + tensor.offset) for name, tensor in tensors.items()}
        end = 0
        for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
            if tensor.offset < end or tensor.offset % alignment or not tensor.nbytes:
                raise ValueError(f"is damaged: {excerpt(name)} is empty, misaligned or overlaps another tensor")
            end = tensor.offset + tensor.nbytes
        if end > self._size:
            raise ValueError(f"is cut short: it has {self._size:,} bytes, and its tensors end at {end:,}")
        return Header(metadata, tensors)

    def _check_version(self) -> None:
        if (magic := self._bytes(len(_MAGIC))) != _MAGIC:
            if (magic + self._stream.read(64)).startswith(b"version https://git-lfs"):
                raise ValueError("is a Git LFS pointer, so run git lfs pull")
            raise ValueError("is not a GGUF file: it does not start with GGUF")
        stated = self._bytes(4)
        if int.from_bytes(stated, "big") in _VERSIONS:
            raise ValueError("is big-endian, and only little-endian GGUF is read")
        if (version := int.from_bytes(stated, "little")) not in _VERSIONS:
            raise ValueError(f"is of GGUF version {version}, and only versions 2 and 3 are read")

    def _tensor(self) -> tuple[str, TensorInfo]:
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType  # only a server of GGUF pays for the import

        name, dimensions = self._string(), self._count(_MAX_DIMENSIONS, "dimensions in a tensor", "I")
        shape = tuple(reversed([self._number("Q") for _ in range(dimensions)])) or (1,)
        number, offset = self._number("I"), self._number("Q")
        if number not in GGML_QUANT_SIZES:
            raise ValueError(f"holds {excerpt(name)} in the type {number}, which the gguf package does not know")
        kind = GGMLQuantizationType(number)
        block, block_bytes = GGML_QUANT_SIZES[kind]
        if shape[-1] % block:
            raise ValueError(f"is damaged: the rows of {excerpt(name)} are not whole blocks of {kind.name}")
        return name, TensorInfo(self._path, offset, math.prod(shape) // block * block_bytes, shape, kind.name)

    def _value(self, kind: int, keep: bool, depth: int = 0) -> Any:
        if kind in _NUMBERS:
            return self._number(_NUMBERS[kind])
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY or depth == _MAX_NESTING:
            raise ValueError(f"is damaged: no value can be read at byte {self._position:,} of its metadata")
        kind, length = self._number("I"), self._count(MAX_ARRAY_LENGTH, "items in a list")
        if kind in _NUMBERS:
            layout = struct.Struct(f"<{length}{_NUMBERS[kind]}")
            raw = self._bytes(layout.size)
            return list(layout.unpack(raw)) if keep else None
        items = (self._value(kind, keep, depth + 1) for _ in range(length))
        return [item for item in items if keep]

    def _string(self) -> str:
        return self._bytes(int.from_bytes(self._bytes(8), "little")).decode(errors="replace")

    def _count(self, limit: int, what: str, code: str = "Q") -> int:
        count: int = self._number(code)
        if count > limit:
            raise ValueError(f"is damaged: it states {count:,} {what}, and the limit is {limit:,}")
        return count

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._bytes(struct.calcsize(f"<{code}")))[0]

    def _bytes(self, count: int) -> bytes:
        self._position += count
        if self._position > self._size:
            raise ValueError(f"is cut short or damaged: its header runs past its {self._size:,} bytes")
        if self._position > MAX_HEADER_BYTES:
            raise ValueError(f"is damaged: its header runs past the limit of {MAX_HEADER_BYTES >> 20} MiB")
        return self._stream.read(count)
