"""Weights by name, read one at a time, so that a model is never whole in host memory."""

import json
import math
import zipfile
import zlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from kserve_llm.errors import StartupError
from kserve_llm.kernels.weight import FLOAT, Format, Matrix, Weight
from kserve_llm.storage.model import one_line

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_TYPES = dict(zip(("BF16", "F16", "F32", "F64"), FLOATS, strict=True))  # by safetensors' names
_TYPES |= {"I8": torch.int8, "U8": torch.uint8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64}
_TYPES |= {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu}
_STACK_ENDINGS = {"_bias": "bias"} | {end: f"weight{end}" for end in ("", "_scale", "_scale_inv", "_blocks", "_scales")}


class _Entry(NamedTuple):
    """Where a tensor is stored, and what the file says of it."""

    source: Path | Tensor
    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None for a type that nothing here reads
    offset: int = 0  # in the file
    turned: bool = False  # it is stored transposed


class Checkpoint:
    """The tensors in a model's files. Its matrices are to be held in `format`, unless they are already quantized."""

    quantization: str | None = None  # what to call the way that it is already quantized
    spill = 0.0  # a rank that takes some of a matrix's inputs holds this share of the matrix, beyond its own

    def __init__(self, files: Sequence[Path], format: Format = FLOAT) -> None:
        self.format = format
        self._entries: dict[str, _Entry] = {}
        self.file_bytes = sum(file.stat().st_size for file in files)
        for file in files:
            try:
                self._entries |= _list_safetensors(file) if file.suffix == ".safetensors" else _list_pickle(file)
            except Exception as error:  # unpickling raises nearly anything
                with file.open("rb") as stream:
                    pointer = stream.read(64).startswith(b"version https://git-lfs")
                reason = "it is a Git LFS pointer, so run git lfs pull" if pointer else one_line(error, 120)
                raise StartupError(f"the weights in {file} are damaged: {reason}") from None

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    @property
    def dtype(self) -> torch.dtype | None:
        """The float type that holds the most values."""
        counts = Counter[torch.dtype]()
        for entry in self._entries.values():
            if entry.dtype is not None and entry.dtype in FLOATS:
                counts[entry.dtype] += math.prod(entry.shape)
        return counts.most_common(1)[0][0] if counts else None

    def stored_shape(self, name: str) -> tuple[int, ...] | None:
        return self._entries[name].shape if name in self._entries else None

    def refuse_codes(self) -> None:
        """With no quantization_config, transformers would take 8-bit codes for weights, and drop their scales."""
        for name, entry in self._entries.items():
            if entry.dtype not in FLOATS and (f"{name}_scale" in self or f"{name}_scale_inv" in self):
                raise _not_declared(name)

    def unstack(self, stack: str, count: int, transposed: bool) -> bool:
        """Show the experts of a stack as the modules `stack.0` and so on. False if there is no such stack."""
        found = {stack + ending: part for ending, part in _STACK_ENDINGS.items() if stack + ending in self._entries}
        for name, part in found.items():
            entry = self._entries[name]
            if entry.shape[:1] != (count,):
                raise StartupError(f"{name} has the shape {list(entry.shape)}, but config.json implies {count} experts")
            shape = entry.shape[1:]
            # A scale for each output is stored as a row or as a column, whichever way the weights lie.
            turned = transposed and len(shape) == 2 and shape[1] > 1
            nbytes = math.prod(shape) * (entry.dtype.itemsize if entry.dtype else 0)
            for index in range(count):
                source = entry.source[index] if isinstance(entry.source, Tensor) else entry.source
                slab = _Entry(
                    source, shape[::-1] if turned else shape, entry.dtype, entry.offset + index * nbytes, turned
                )
                self._entries[f"{stack}.{index}.{part}"] = slab
        return bool(found)

    def matrix(self, name: str, out_features: int, in_features: int) -> Matrix:
        return Weight(self.read(name, out_features, in_features), self.format)

    def pieces(
        self, name: str, out_features: int, in_features: int, outputs: Sequence[slice], inputs: slice
    ) -> list[Matrix]:
        """These rows of a matrix, in order, cut to these inputs. The pieces may differ in their formats."""
        matrix = self.matrix(name, out_features, in_features)
        return [matrix.split(rows, inputs) for rows in outputs]

    def quantized_bytes(self, name: str, out_features: int, in_features: int) -> int | None:
        """What a matrix that is already quantized will take, without reading it. None for one of floats."""
        return None

    def read(self, name: str, *shape: int) -> Tensor:
        """The result may map its file for as long as it lives: copy what is to be kept."""
        return self._read(name, shape, FLOATS)

    def _entry(self, name: str) -> _Entry:
        if name in self._entries:
            return self._entries[name]
        if not self.quantization and {name.removesuffix("weight") + "qweight", f"{name}_packed"} & self._entries.keys():
            raise _not_declared(name)
        raise StartupError(f"the weights are incomplete: {name} is missing")

    def _read(self, name: str, shape: tuple[int, ...], types: Sequence[torch.dtype]) -> Tensor:
        entry = self._entry(name)
        if entry.shape != shape:
            raise StartupError(f"{name} has the shape {list(entry.shape)}, but config.json implies {list(shape)}")
        if entry.dtype is None or entry.dtype not in types:
            if not self.quantization:
                raise _not_declared(name)
            found = str(entry.dtype or "an unknown type").removeprefix("torch.")
            raise StartupError(f"{name} is stored as {found}, which is not read for {self.quantization}")
        if isinstance(entry.source, Tensor):
            tensor = entry.source
        else:
            tensor = _map(entry.source, entry.offset, shape[::-1] if entry.turned else shape, entry.dtype)
        return tensor.T if entry.turned else tensor


class RandomWeights(Checkpoint):
    """Made up on the device. A tensor depends on its name alone, so every rank makes the same."""

    def __init__(self, format: Format, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__([], format)
        self._device, self._dtype = device, dtype

    def read(self, name: str, *shape: int) -> Tensor:
        tensor = torch.empty(shape, device=self._device, dtype=self._dtype)
        if name.endswith("norm.weight"):
            return tensor.fill_(1)
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        return tensor.uniform_(-0.035, 0.035, generator=generator)


class Shapes(Checkpoint):
    """Tensors that have no values, and take no memory."""

    def read(self, name: str, *shape: int) -> Tensor:
        return torch.empty(shape, device="meta")


def _not_declared(name: str) -> StartupError:
    return StartupError(f"{name} is quantized, but config.json has no quantization_config")


def _list_safetensors(path: Path) -> dict[str, _Entry]:
    """The library checks the header, but keeps the offsets to itself, and would parse it again for each tensor."""
    with safe_open(path, "pt"), path.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        start = stream.tell()
    header.pop("__metadata__", None)
    return {
        name: _Entry(path, tuple(each["shape"]), _TYPES.get(each["dtype"]), start + each["data_offsets"][0])
        for name, each in header.items()
    }


def _map(path: Path, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """One tensor alone: a file that stayed mapped would count against the process's memory."""
    octets = torch.from_numpy(np.memmap(path, np.uint8, "c", offset, math.prod(shape) * dtype.itemsize))
    return (octets.clone() if offset % dtype.itemsize else octets).view(dtype).view(shape)


def _list_pickle(path: Path) -> dict[str, _Entry]:
    tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return {name: _Entry(tensor.detach(), tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}
