"""Random layers of experts, in each way of choosing and each weight format."""

import random

import torch

from kserve_llm.kernels.experts import Expert, ExpertsSpec
from kserve_llm.kernels.weight import FLOAT, INT8, Weight
from tests.support.checkpoints.grouped import KINDS, random_grouped

STYLES = {
    "qwen": {"count": 7, "chosen": 3, "normalizes": False},
    "gpt-oss": {"count": 4, "chosen": 2, "sharpness": 1.702, "limit": 1.0, "offset": 1.0},
    "deepseek": {"count": 12, "chosen": 5, "sigmoid": True, "groups": 4, "kept_groups": 2},
    "llama4": {"count": 3, "chosen": 1, "sigmoid": True, "normalizes": False, "weighs_inputs": True},
    "gelu": {"count": 2, "chosen": 2, "activation": "gelu_tanh"},
}
MIXED = ["float", "int8", "q4_k", "q6_k", "act-order", "fp8-blocks"]
FORMAT_NAMES = ["float", "int8", *KINDS, "mixed"]


def random_layer(style, format, hidden, width, device="cpu", **changes):
    """A spec and its weights. In the format "mixed", each gate, up and down has one of its own."""
    settings, seeds = STYLES[style] | changes, random.Random(0)
    if "groups" in settings:
        biases = torch.linspace(-0.3, 0.3, settings["count"], device=device)
        settings |= {"choice_bias": biases, "scales": biases + 2}

    def piece(outputs, inputs):
        kind, seed = seeds.choice(MIXED) if format == "mixed" else format, seeds.getrandbits(30)
        generator = torch.Generator().manual_seed(seed)
        bias = torch.randn(outputs, generator=generator) / 4 if style == "gpt-oss" else None
        if kind not in KINDS:
            return Weight(
                torch.randn(outputs, inputs, generator=generator) / inputs**0.5, INT8 if kind == "int8" else FLOAT
            ), bias
        matrix = random_grouped(kind, outputs, inputs, seed)
        if matrix.order is not None:  # each expert has an order of its own
            matrix.order[:inputs] = torch.randperm(inputs, generator=generator)
        return matrix, bias

    heights = [width, width] if format == "mixed" else [2 * width]
    weights = [
        Expert([piece(each, hidden) for each in heights], [piece(hidden, width)]) for _ in range(settings["count"])
    ]
    return ExpertsSpec(hidden=hidden, width=width, **settings), weights


def new_scratch(experts, x):
    return experts.new_scratch(lambda width, dtype: x.new_empty(len(x), width, dtype=dtype))


def results(experts, x, logits):
    out = torch.full_like(x, torch.nan)
    experts(x, logits, new_scratch(experts, x), out)
    return out
