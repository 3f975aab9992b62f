"""The start-up check's trials for a mixture of experts."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from kserve_llm.kernels.check import Trial, _Data
from kserve_llm.kernels.experts import Expert, ExpertsSpec
from kserve_llm.kernels.reference import Kernels
from kserve_llm.kernels.weight import Weight

_STEPS = 64  # of the scores and biases
_ROWS_FOR_EACH_TILE = (9, 49)  # an expert's mean count of rows, from which a GPU takes a larger tile


def layer(kernels: Kernels, spec: ExpertsSpec, weights: Sequence[Expert], rows: Sequence[int]) -> list[Tensor]:
    """Biased scores never come close to a tie, or rounding could make a right kernel choose another expert."""
    data, buffers = _Data(kernels), []

    def steps(*shape: int) -> Tensor:
        return (torch.randint(1, _STEPS, shape, generator=data.generator) / _STEPS).to(data.device)

    if spec.choice_bias is not None:
        apart = torch.arange(spec.count, device=data.device) / (2 * _STEPS * spec.count)
        spec = replace(spec, choice_bias=steps(spec.count) + apart)
    experts = kernels.experts(spec, weights)
    for index, count in enumerate(rows):  # with no shared expert, a plain one and a gated one, in turn

        def new(width: int, dtype: torch.dtype | None, count: int = count) -> Tensor:
            return torch.zeros(count, width, dtype=dtype or data.dtype, device=data.device)

        (buffer, x), logits = data.strided(count, spec.hidden), steps(count, spec.count).logit()
        shared = data.normal(count, spec.hidden) / 8 if index % 3 else None
        gate = data.normal(count, 1, dtype=torch.float32) if index % 3 == 2 else None
        experts(x, logits, experts.new_scratch(new), x, shared, gate)
        buffers += [x, buffer]  # the margin's values may be far larger
    return buffers


def own_layer(kernels: Kernels, spec: ExpertsSpec, weights: Sequence[Expert]) -> list[Tensor]:
    """On a model's own matrices, with batches that reach every tile."""
    return layer(kernels, spec, weights, [2, *(-(-each * spec.count // spec.chosen) for each in _ROWS_FOR_EACH_TILE)])


def experts(kernels: Kernels) -> list[Tensor]:
    """A small layer with every way of choosing switched on."""
    data, hidden, width, count = _Data(kernels), 40, 24, 6

    def matrix(outputs: int, inputs: int) -> list[tuple[Weight, Tensor]]:
        return [(Weight(data.normal(outputs, inputs) / inputs**0.5), data.normal(outputs))]

    weights = [Expert(matrix(2 * width, hidden), matrix(hidden, width)) for _ in range(count)]
    ones = torch.ones(count, device=data.device)
    spec = ExpertsSpec(count, 2, hidden, width, sigmoid=True, choice_bias=ones, groups=3, kept_groups=2, scales=ones)
    return layer(kernels, spec, weights, [1, 2, 20])


TRIALS: dict[str, Trial] = {"experts": experts}
