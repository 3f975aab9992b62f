"""The start-up check of the fused encoder's kernels, which only the CPU's backend overrides."""

from torch import Tensor

from kserve_llm.kernels.check import Trial, _Data
from kserve_llm.kernels.reference import Kernels


def layer_norm(kernels: Kernels) -> list[Tensor]:
    data = _Data(kernels)
    buffer, x = data.strided(3, 70)
    kernels.layer_norm(x, data.normal(3, 70) + 2, data.normal(70), data.normal(70), 0.1)
    return [buffer]


def gelu(kernels: Kernels) -> list[Tensor]:
    buffer, x = _Data(kernels).strided(2, 70)
    kernels.gelu(x)
    return [buffer]


def text_attention(kernels: Kernels) -> list[Tensor]:
    data = _Data(kernels)
    buffer, out = data.strided(75, 2, 24)
    kernels.text_attention(data.strided(75, 3, 2, 24)[1], [0, 1, 70, 75], out)
    return [buffer]


TRIALS: dict[str, Trial] = {trial.__name__: trial for trial in (layer_norm, gelu, text_attention)}
