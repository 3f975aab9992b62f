"""Safetensors that hold codes and scales: AWQ, GPTQ, compressed-tensors and FP8.

A module is quantized if the files hold codes for it, so the configs' lists of modules to leave out need no reading.
The scales of activations and of the KV cache are not read either: those are held as for any other model.
"""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kserve_llm.errors import StartupError
from kserve_llm.kernels.base import FP8
from kserve_llm.kernels.groups import RUN, GroupedWeight
from kserve_llm.kernels.weight import Matrix
from kserve_llm.models.weights.checkpoint import FLOATS, Checkpoint
from kserve_llm.models.weights.schemes import Scheme

_AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # where each of eight outputs is in its word
_WORDS, _SCALES = (torch.int32,), (*FLOATS, torch.float8_e8m0fnu)


class _Module(NamedTuple):
    """One quantized matrix, as the files' headers describe it. The strings name tensors."""

    codes: str
    scales: str
    zeros: str | None
    groups: str | None  # each input's group
    shape: tuple[int, int]
    bits: int
    block: tuple[int, int]  # the outputs and inputs that share a scale

    @property
    def grid(self) -> tuple[int, int]:
        """How many scales there are, down and across."""
        return _grid(self.shape, self.block)

    def words(self, count: int) -> int:
        return -(-count * self.bits // 32)


class QuantizedCheckpoint(Checkpoint):
    """A checkpoint with a `quantization_config`. Its matrices can be read only if the scheme has a layout."""

    def __init__(self, files: Sequence[Path], scheme: Scheme) -> None:
        super().__init__(files)
        self.quantization, self._scheme = scheme.name, scheme
        if scheme.reordered:
            self.spill = max(RUN / width for _, width in scheme.blocks)

    def __contains__(self, name: str) -> bool:
        return name in self._entries or self._codes_name(name) is not None

    def quantized_bytes(self, name: str, out_features: int, in_features: int) -> int | None:
        if (module := self._module(name, (out_features, in_features))) is None:
            return None
        scale_type = self._entries[module.scales].dtype
        group_bytes = 2 if scale_type in (torch.float16, torch.bfloat16) else 4
        group_bytes += not self._scheme.symmetric
        return out_features * (-(-in_features // RUN) * RUN * module.bits // 8 + module.grid[1] * group_bytes)

    def matrix(self, name: str, out_features: int, in_features: int) -> Matrix:
        if (module := self._module(name, (out_features, in_features))) is None:
            return super().matrix(name, out_features, in_features)
        codes, scales, zeros = (self._scaled if self._scheme.layout == "scaled" else self._awq_or_gptq)(module)
        scales = scales if scales.dtype in (torch.float16, torch.bfloat16) else scales.float()
        if not scales.isfinite().all():
            raise self._damaged(module.scales, "holds NaN or infinity")
        (height, group), parts = module.block, dict[str, Any]()
        if height > 1:
            rows = torch.arange(out_features) // height
            scales, zeros = scales[rows], None if zeros is None else zeros[rows]
        middle = 0 if codes.dtype == FP8 else 2 ** (module.bits - 1)
        if zeros is None or (self._scheme.symmetric and (zeros == middle).all()):
            parts["zero"] = middle
        else:
            parts["zeros"] = zeros
        if (order := self._order(module)) is not None:
            codes, parts["order"] = codes.view(torch.uint8).index_select(1, order).view(codes.dtype), order.int()
        return GroupedWeight.pack(codes, module.bits, group, scales, **parts)

    def _codes_name(self, name: str) -> str | None:
        if not name.endswith(".weight"):
            return None
        packed = f"{name}_packed" if self._scheme.layout == "scaled" else name.removesuffix("weight") + "qweight"
        if packed in self._entries:
            return packed
        narrow = name in self._entries and self._entries[name].dtype not in FLOATS
        return name if narrow and self._scheme.layout == "scaled" else None

    def _module(self, name: str, shape: tuple[int, int]) -> _Module | None:
        if (codes := self._codes_name(name)) is None:
            return None
        scheme, stem = self._scheme, name.removesuffix("weight")
        stored = self._entries[codes].shape
        if scheme.layout == "scaled":
            scales = f"{name}_scale_inv" if f"{name}_scale_inv" in self._entries else f"{name}_scale"
            zeros, groups = (
                each if each in self._entries else None for each in (f"{name}_zero_point", f"{name}_g_idx")
            )
            if len(scheme.bits) == len(scheme.blocks) == 1 and not scheme.symmetric:
                zeros = f"{name}_zero_point"
            if len(scheme.bits) == len(scheme.blocks) == 1 and scheme.reordered:
                groups = f"{name}_g_idx"
            found = (*self._entry(scales).shape, 1, 1)[:2]
        else:
            scales, zeros, groups = f"{stem}scales", f"{stem}qzeros", f"{stem}g_idx"
            groups = groups if scheme.reordered or groups in self._entries else None
            found = self._entry(scales).shape[::-1]
        # Where no choice fits, any will do: reading the tensor then names the shape that it should have.
        module = _Module(codes, scales, zeros, groups, shape, 8, shape)
        if codes != name:
            choices = [module._replace(bits=bits) for bits in sorted(scheme.bits or [4])]
            module = next((each for each in choices if self._packed_shape(each) == stored), choices[0])
        blocks = sorted({(min(height, shape[0]), min(width, shape[1])) for height, width in scheme.blocks}) or [shape]
        fitting = [block for block in blocks if _grid(shape, block) == found] or blocks[:1]
        if len(fitting) > 1:
            raise StartupError(f"{scales} fits several of the group sizes in the quantization_config")
        return module._replace(block=fitting[0])

    def _packed_shape(self, module: _Module) -> tuple[int, int]:
        rows, columns = module.shape
        if self._scheme.layout == "scaled":
            return rows, module.words(columns)
        return (columns, module.words(rows)) if self._scheme.layout == "awq" else (module.words(columns), rows)

    def _awq_or_gptq(self, module: _Module) -> tuple[Tensor, Tensor, Tensor | None]:
        """The codes, scales and zeros, each with a row for each output. These formats store them the other way."""
        (rows, columns), bits, layout = module.shape, module.bits, self._scheme.layout
        shifts = _AWQ_SHIFTS if layout == "awq" else range(0, 32, bits)
        words = self._read(module.codes, self._packed_shape(module), _WORDS).T.contiguous()
        codes = _unpack_down(words, bits, shifts) if layout == "awq" else _unpack_across(words, bits)
        scales = self._read(module.scales, module.grid[::-1], _SCALES).T
        words = self._read(str(module.zeros), (module.grid[1], module.words(rows)), _WORDS).T
        zeros = _unpack_down(words, bits, shifts)[:rows]
        if layout == "gptq":  # its first version stores one less
            zeros = zeros + 1 & 2**bits - 1
        return codes[:rows, :columns], scales, zeros

    def _scaled(self, module: _Module) -> tuple[Tensor, Tensor, Tensor | None]:
        """The same for compressed-tensors and FP8, whose integers are signed. Packed ones are stored made unsigned."""
        (rows, columns), bits, grid, zeros = module.shape, module.bits, module.grid, None
        if module.codes.endswith("_packed"):
            codes = _unpack_across(self._read(module.codes, self._packed_shape(module), _WORDS), bits)[:, :columns]
        elif (codes := self._read(module.codes, (rows, columns), (torch.int8, FP8))).dtype != FP8:
            codes = codes.view(torch.uint8) ^ 128
        elif (codes.view(torch.uint8) | 128).max() == 255:
            raise self._damaged(module.codes, "holds NaN")
        if module.zeros and codes.dtype != FP8:
            if self._entry(module.zeros).dtype in _WORDS:
                words = self._read(module.zeros, (module.words(grid[0]), grid[1]), _WORDS)
                zeros = _unpack_down(words, bits, range(0, 32, bits))[: grid[0]]
            else:
                zeros = self._by_block(module.zeros, grid, (torch.int8,)).view(torch.uint8) + 2 ** (bits - 1)
        return codes, self._by_block(module.scales, grid, _SCALES), zeros

    def _by_block(self, name: str, grid: tuple[int, int], types: Sequence[torch.dtype]) -> Tensor:
        """One value for a whole tensor or row may be stored with fewer axes."""
        stored = self._entry(name).shape
        return self._read(name, stored if (*stored, 1, 1)[:2] == grid and len(stored) < 2 else grid, types).view(grid)

    def _order(self, module: _Module) -> Tensor | None:
        """The inputs, sorted by their groups. None if they are in that order already."""
        if module.groups is None:
            return None
        columns = module.shape[1]
        groups, order = self._read(module.groups, (columns,), (torch.int32, torch.int64)).sort(stable=True)
        if (groups == -1).all():  # compressed-tensors' way to say that there is no order
            return None
        if not (groups == torch.arange(columns) // module.block[1]).all():
            raise self._damaged(module.groups, f"does not make groups of {module.block[1]} inputs")
        return None if torch.equal(order, torch.arange(columns)) else order

    def _damaged(self, name: str, reason: str) -> StartupError:
        source = self._entries[name].source
        return StartupError(
            f"the weights{f' in {source}' if isinstance(source, Path) else ''} are damaged: {name} {reason}"
        )


def _grid(shape: tuple[int, int], block: tuple[int, int]) -> tuple[int, int]:
    return math.ceil(shape[0] / block[0]), math.ceil(shape[1] / block[1])


def _unpack_across(words: Tensor, bits: int) -> Tensor:
    """Each int32 holds neighbouring columns, lowest first."""
    octets = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    return octets if bits == 8 else torch.stack((octets & 15, octets >> 4), dim=2).flatten(1)


def _unpack_down(words: Tensor, bits: int, shifts: Iterable[int]) -> Tensor:
    """Each int32 holds neighbouring rows."""
    return torch.stack([(words >> shift).byte() & 2**bits - 1 for shift in shifts], dim=1).flatten(0, 1)
