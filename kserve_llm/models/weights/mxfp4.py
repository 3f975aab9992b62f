"""MXFP4, as gpt-oss is published: floats of 4 bits, with a power of two for each 32 of them."""

import torch
from torch import Tensor

from kserve_llm.errors import StartupError
from kserve_llm.kernels.groups import RUN, GroupedWeight
from kserve_llm.kernels.weight import Matrix
from kserve_llm.models.weights.checkpoint import Checkpoint


def from_mxfp4(nibbles: Tensor, exponents: Tensor) -> GroupedWeight:
    """From a byte for each weight. Doubled, the levels 0, 0.5, 1, 1.5, 2, 3, 4 and 6 are integers of 5 bits."""
    size = nibbles & 7
    doubled = torch.maximum(size, (2 * size).clamp_(min=4) - 4) + 2 * (size == 7).byte()
    codes = torch.where(nibbles > 7, 16 - doubled, 16 + doubled)
    scales = exponents.view(torch.float8_e8m0fnu).float() / 2
    return GroupedWeight.pack(codes, 5, RUN, scales.bfloat16(), zero=16, precision=4)


class Mxfp4Checkpoint(Checkpoint):
    """Only the experts are quantized."""

    quantization = "mxfp4"

    def quantized_bytes(self, name: str, out_features: int, in_features: int) -> int | None:
        return out_features * in_features // RUN * (RUN * 5 // 8 + 2) if f"{name}_blocks" in self else None

    def matrix(self, name: str, out_features: int, in_features: int) -> Matrix:
        if f"{name}_blocks" not in self:
            return super().matrix(name, out_features, in_features)
        grid = out_features, -(-in_features // RUN)
        blocks = self._read(f"{name}_blocks", (*grid, RUN // 2), (torch.uint8,))
        exponents = self._read(f"{name}_scales", grid, (torch.uint8,))
        if exponents.max() == 255:
            raise StartupError(f"the weights are damaged: {name}_scales holds NaN")
        return from_mxfp4(torch.stack((blocks & 15, blocks >> 4), dim=3).flatten(1)[:, :in_features], exponents)
