"""Experts on our matmul, for a quantized model. transformers stacks their matrices, which no format can hold."""

from typing import Any

import torch
from torch import Tensor

from kserve_llm.kernels.reference import Kernels, Linear
from kserve_llm.kernels.weight import FLOAT, Format, Weight


def expert_weights(module: Any, format: Format) -> dict[str, list[Weight]]:
    """Each stack's matrices, where the module is a plain stack of gated experts that are to be quantized."""
    if format == FLOAT or not getattr(module, "has_gate", False) or getattr(module, "has_post_expert_norm", False):
        return {}
    stacks = {name: getattr(module, name).data for name in ("gate_up_proj", "down_proj")}
    return {name: [Weight(w.T if module.is_transposed else w, format) for w in stacks[name]] for name in stacks}


def adopt_experts(module: Any, format: Format, kernels: Kernels) -> list[Linear]:
    """Pack the module's experts, if it has any, and free their stacks."""
    packed = []
    for name, weights in expert_weights(module, format).items():
        biases = module._parameters.pop(f"{name}_bias").data if module.has_bias else [None] * len(weights)
        matrices = (weight.for_kernels(kernels.device) for weight in weights)
        packed.append([kernels.linear(matrix, bias) for matrix, bias in zip(matrices, biases, strict=True)])
        delattr(module, name)

    def forward(hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        result = torch.zeros_like(hidden, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            (rows, choice), (gate_up, down) = torch.where(chosen == expert), (stack[expert] for stack in packed)
            out = down.apply(module._apply_gate(gate_up.apply(hidden[rows])))
            result.index_add_(0, rows, out.float() * shares[rows, choice, None])
        return result.to(hidden.dtype)

    if packed:
        module.forward = forward
    return [linear for stack in packed for linear in stack]
