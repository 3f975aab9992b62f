"""A start-up check of a library against the reference, since its compiler and processor may be new to it."""

import torch
from torch import Tensor

from kserve_llm.kernels.base import AttentionSpec, Layout, LowRankWeights, Segments
from kserve_llm.kernels.reference import Kernels

_TOLERANCE = 0.03  # of a result's norm: well above rounding to bfloat16 or int8, and far below a wrong kernel


def differing_kernels(kernels: Kernels) -> list[str]:
    expected = _results(Kernels(kernels.device, torch.float32))
    return [
        name
        for name, result in _results(kernels).items()
        if not (result - expected[name]).norm() <= _TOLERANCE * expected[name].norm()
    ]


def _results(kernels: Kernels) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    def ints(*values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32)

    tokens, width = 19, 70
    positions = ints(*range(tokens))
    segments = Segments(ints(0, tokens), ints(0), tokens)
    layout = Layout(segments, positions, ints(tokens), ints(0, 1)[None])
    x, weight, bias = random(tokens, width), random(width, width), random(width)
    results = {name: random(tokens, width) for name in ("linear", "int8", "rows", "low_rank", "rms_norm", "activation")}
    results |= {name: random(tokens, 2, 24) for name in ("rope", "attention")}

    linear = kernels.linear(weight, bias)
    linear(x, results["linear"])
    linear.rows(positions, results["rows"])
    kernels.linear(weight, bias, int8=True)(x, results["int8"])
    low_rank = kernels.low_rank(width, width, 1, 4)
    low_rank.put(0, low_rank.pack([LowRankWeights(0, random(4, width), random(width, 4), 0.5)]))
    low_rank(x, results["low_rank"], segments)
    kernels.rms_norm(x, bias, 1e-6, results["rms_norm"])
    kernels.gated_activation(random(tokens, 2 * width), "silu", results["activation"])
    keys, cache = random(tokens, 1, 24), kernels.new_cache(2, 1, 24, 24)
    kernels.write_cache(keys, random(tokens, 1, 24), cache, layout)
    kernels.attention(random(tokens, 2, 24), cache, layout, AttentionSpec(0.2), results["attention"])
    kernels.rope(results["rope"], keys, random(tokens, 24), positions)
    return results
