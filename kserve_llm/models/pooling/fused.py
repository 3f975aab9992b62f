"""The layers of BERT and its kin on the CPU's kernels. Their embeddings and heads stay transformers' own."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kserve_llm.kernels.reference import Kernels, Linear
from kserve_llm.kernels.weight import Format, Weight
from kserve_llm.models.pooling.packed import text_starts


class _Names(NamedTuple):
    """Where a family keeps its layers, what its config calls the activation, and the modules of a layer."""

    layers: str
    activation: str
    joined: Sequence[str]
    output: str
    up: str
    down: str
    norms: Sequence[str]


_BERT = _Names(
    "encoder.layer",
    "hidden_act",
    ("attention.self.query", "attention.self.key", "attention.self.value"),
    "attention.output.dense",
    "intermediate.dense",
    "output.dense",
    ("attention.output.LayerNorm", "output.LayerNorm"),
)
_DISTILBERT = _Names(
    "transformer.layer",
    "activation",
    ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    "attention.out_lin",
    "ffn.lin1",
    "ffn.lin2",
    ("sa_layer_norm", "output_layer_norm"),
)
_FAMILIES = dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert", "electra"), _BERT)
_FAMILIES["distilbert"] = _DISTILBERT


class _Layer(nn.Module):
    """Takes the place of one of transformers' layers."""

    def __init__(self, own: nn.Module, names: _Names, heads: int, kernels: Kernels, format: Format) -> None:
        super().__init__()

        def linear(*paths: str) -> Linear:
            parts = [own.get_submodule(path) for path in paths]
            weight, bias = (torch.cat([part.get_parameter(name) for part in parts]) for name in ("weight", "bias"))
            return kernels.linear(Weight(weight, format).for_kernels(kernels.device), bias)

        self._kernels, self._heads = kernels, heads
        self.linears = [linear(*names.joined), linear(names.output), linear(names.up), linear(names.down)]
        self._norms: Any = nn.ModuleList(map(own.get_submodule, names.norms))

    def forward(self, hidden: Tensor, *unused: Any, **also_unused: Any) -> Tensor:
        kernels, (joined, output, up, down), (first, second) = self._kernels, self.linears, self._norms
        x, starts = hidden[0], text_starts.get() or [0, hidden.shape[1]]
        mixed = torch.empty_like(x)
        by_head = mixed.view(len(x), self._heads, -1)
        kernels.text_attention(joined.apply(x).view(len(x), 3, self._heads, -1), starts, by_head)
        kernels.layer_norm(middle := output.apply(mixed), x, first.weight, first.bias, first.eps)
        kernels.gelu(wide := up.apply(middle))
        down(wide, mixed)
        kernels.layer_norm(mixed, middle, second.weight, second.bias, second.eps)
        return mixed[None]


def why_not_fused(hf_config: Any, device: torch.device, own_code: bool) -> str | None:
    if own_code or (names := _FAMILIES.get(hf_config.model_type)) is None:
        return f"its layers are not transformers' own of {', '.join(_FAMILIES)}"
    if getattr(hf_config, names.activation) != "gelu" or getattr(hf_config, "is_decoder", False):
        return "it is set to be a decoder, or has another activation than GELU"
    return None if device.type == "cpu" else "the fused encoder runs only on a CPU"


def fuse(body: Any, kernels: Kernels, format: Format) -> int:
    """Replace the layers of a model's body. Returns the bytes of their matrices."""
    names = _FAMILIES[body.config.model_type]
    layers = attrgetter(names.layers)(body)
    for index in range(len(layers)):
        layers[index] = _Layer(layers[index], names, body.config.num_attention_heads, kernels, format)
    return sum(linear.nbytes for layer in layers for linear in layer.linears)
