"""A mixture of experts in plain torch: its specification, its test oracle, and the fallback.

A token makes a pair with each expert that it chooses. The backends sort a step's pairs by expert, so that each
expert's matrices are read once, for all of its rows. A token then adds up its results in the order of its choices.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kserve_llm.kernels.base import Activation
from kserve_llm.kernels.weight import Matrix

LOWEST = -3e38  # NaN, which a padding row may hold, ranks as this


@dataclass(frozen=True, slots=True)
class ExpertsSpec:
    """How a layer's tokens choose their experts, and what an expert computes."""

    count: int
    chosen: int  # by each token. Of experts that rank alike, the first is taken
    hidden: int
    width: int  # of an expert's gate
    sigmoid: bool = False  # a score is the sigmoid of its logit, and not the softmax
    normalizes: bool = True  # a token's shares are its chosen scores, divided by their sum
    choice_bias: Tensor | None = None  # [count] float32: experts rank by their scores plus this, not by their logits
    groups: int = 1  # runs of experts, each ranked by the sum of its two best
    kept_groups: int = 1  # that a token may choose from
    scales: Tensor | None = None  # [count] float32, on the shares
    weighs_inputs: bool = False  # a share multiplies gate and up, and not the expert's result
    activation: Activation = "silu"
    # gpt-oss's activation is `gate * sigmoid(sharpness * gate) * (up + offset)`, with both clamped first.
    sharpness: float = 1.0
    limit: float = torch.inf
    offset: float = 0.0

    @property
    def is_plain(self) -> bool:
        """Whether the activation is a dense feed-forward's. If not, it is a form of SiLU."""
        return (self.weighs_inputs, self.sharpness, self.limit, self.offset) == (False, 1, torch.inf, 0)


Piece = tuple[Matrix, Tensor | None]  # some outputs of a linear layer, and their bias


class Expert(NamedTuple):
    """One expert's weights. Each expert may have a format of its own, and so may its gate and its up."""

    gate_up: Sequence[Piece]
    down: Sequence[Piece]


class Scratch(NamedTuple):
    """What a backend leaves between its steps, with a row for each token."""

    choices: Tensor  # [tokens, chosen] int32
    shares: Tensor  # [tokens, chosen] float32
    order: Tensor  # [tokens, chosen] int32: flat, the pairs sorted by expert
    places: Tensor  # [tokens, chosen] int32: where each pair is in that order
    gate_up: Tensor  # these three are [tokens, chosen * features]: flat, a row for each sorted pair
    activated: Tensor
    results: Tensor

    def by_pair(self) -> list[Tensor]:
        return [each.view(self.order.numel(), -1) for each in (self.gate_up, self.activated, self.results)]


class Experts:
    """One layer's experts. `weights` may read each as it is asked for, so that they are never all held twice."""

    def __init__(self, kernels: Any, spec: ExpertsSpec, weights: Iterable[Expert]) -> None:
        self.kernels, self.spec = kernels, spec
        self._layers = [[[kernels.linear(*piece) for piece in pieces] for pieces in expert] for expert in weights]
        self.nbytes: int = sum(layer.nbytes for expert in self._layers for pieces in expert for layer in pieces)

    def new_scratch(self, new: Callable[[int, torch.dtype | None], Tensor]) -> Scratch:
        """`new(width, dtype)` makes a row for each token, by default of the activations' type."""
        spec = self.spec
        routes = (new(spec.chosen, dtype) for dtype in (torch.int32, torch.float32, torch.int32, torch.int32))
        return Scratch(*routes, *(new(spec.chosen * each, None) for each in (2 * spec.width, spec.width, spec.hidden)))

    def __call__(
        self,
        x: Tensor,
        logits: Tensor,
        scratch: Scratch,
        out: Tensor,
        shared: Tensor | None = None,
        shared_gate: Tensor | None = None,
    ) -> None:
        """`out` is the chosen experts' results, each by its share, plus `shared * sigmoid(shared_gate)`.

        `logits` is float32 `[tokens, count]`, and `shared_gate` float32 `[tokens, 1]`. `out` may be `x`.
        """
        spec, (choices, shares) = self.spec, _route(logits, self.spec)
        results = x.new_empty(*choices.shape, spec.hidden, dtype=torch.float32)
        for expert in choices.unique().tolist():
            pairs, (gate_up, down) = torch.where(choices == expert), self._layers[expert]
            share = shares[pairs][:, None]
            before, after = (share, 1) if spec.weighs_inputs else (1, share)
            activated = _activate(_multiply(gate_up, x[pairs[0]]) * before, spec)
            results[pairs] = _multiply(down, activated.to(x.dtype)) * after
        total = results.sum(dim=1)
        if shared is not None:
            total += shared if shared_gate is None else shared * shared_gate.sigmoid()
        out.copy_(total)


def _multiply(layers: Sequence[Any], x: Tensor) -> Tensor:
    return torch.cat([layer.apply(x) for layer in layers], dim=1).float()


def _route(logits: Tensor, spec: ExpertsSpec) -> tuple[Tensor, Tensor]:
    def best(keys: Tensor, count: int) -> Tensor:
        return keys.argsort(dim=-1, descending=True, stable=True)[..., :count]

    scores = logits.sigmoid() if spec.sigmoid else logits.softmax(dim=1)
    keys = (logits if spec.choice_bias is None else scores + spec.choice_bias).nan_to_num(LOWEST, neginf=LOWEST)
    if spec.kept_groups < spec.groups:
        by_group = keys.unflatten(1, (spec.groups, -1))
        kept = best((by_group.topk(2).values / 2).sum(dim=2), spec.kept_groups)
        barred = torch.ones_like(by_group[..., 0], dtype=torch.bool).scatter_(1, kept, False)
        keys = by_group.masked_fill(barred[..., None], -torch.inf).flatten(1)
    choices = best(keys, spec.chosen)
    shares = scores.gather(1, choices)
    if spec.normalizes:
        shares = shares / (shares.sum(dim=1, keepdim=True) + 1e-20)
    return choices, shares if spec.scales is None else shares * spec.scales[choices]


def _activate(gate_up: Tensor, spec: ExpertsSpec) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    if spec.activation != "silu":
        return F.gelu(gate, approximate="tanh") * up
    gate, up = gate.clamp(max=spec.limit), up.clamp(-spec.limit, spec.limit)
    return gate * (gate * spec.sharpness).sigmoid() * (up + spec.offset)
