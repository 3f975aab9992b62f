"""The two operations of recurrent layers, in plain torch: a causal convolution, and a scan over a matrix state.

A layer's states are the rows of one tensor, which may hold anything until they are written.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from kserve_llm.kernels.base import Segments

UNIT_EPS = 1e-6  # under the root, where the delta rule scales queries and keys to length one


@dataclass(frozen=True, slots=True)
class StateLayout:
    """Which states a step reads and writes, as int32 on the device. No sequence writes one that another reads."""

    segments: Segments
    reads: Tensor  # [sequences]: the state to start from, or -1 for zeros
    writes: Tensor  # [tokens]: where to store the state after this token, or -1


@dataclass(frozen=True, slots=True)
class Convolution:
    """A filter for each channel. Its state is the last inputs: `[taps - 1, channels]`, of the activations' type."""

    weight: Tensor  # [taps, channels] float32, for the oldest input first
    bias: Tensor | None  # [channels] float32
    silu: bool

    @property
    def state_shape(self) -> tuple[int, int]:
        return len(self.weight) - 1, self.weight.shape[1]


@dataclass(frozen=True, slots=True)
class Scan:
    """Linear attention. Each head's state is a float32 matrix from keys to values, in the backend's own layout.

    A token has a step, `softplus(gate + step_bias)`. The state decays by `exp(step * rate)`, gains the outer product
    of an update and the key, and is then multiplied by the query.

    In Mamba-2 the update is `step * value`, and `skip * value` is added to the result. The gated delta rule has no
    `skip`. Its queries and keys have unit length, its update is `sigmoid(second gate) * (value - state @ key)`, and
    its result is divided by the root of `key_dim`.
    """

    key_heads: int  # heads share them in runs
    key_dim: int
    value_dim: int
    rates: Tensor  # [heads] float32, negative
    step_bias: Tensor  # [heads] float32
    skip: Tensor | None  # [heads] float32

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return len(self.rates), self.value_dim, self.key_dim

    @property
    def widths(self) -> list[int]:
        """Of a token's queries, keys and values, which lie side by side."""
        return [self.key_heads * self.key_dim] * 2 + [len(self.rates) * self.value_dim]

    @property
    def gate_width(self) -> int:
        return len(self.rates) * (2 if self.skip is None else 1)


def _sequences(layout: StateLayout, states: Tensor) -> Iterator[tuple[range, Tensor]]:
    """Each sequence's rows, and the state that it starts from."""
    for (start, end), read in zip(pairwise(layout.segments.starts.tolist()), layout.reads.tolist(), strict=True):
        if start < end:
            yield range(start, end), states[read] if read >= 0 else torch.zeros_like(states[0])


def convolve(x: Tensor, spec: Convolution, states: Tensor, layout: StateLayout, out: Tensor) -> None:
    writes, taps = layout.writes.tolist(), len(spec.weight)
    for rows, state in _sequences(layout, states):
        inputs = torch.cat((state, x[rows.start : rows.stop]))
        result = (inputs.float().unfold(0, taps, 1) * spec.weight.T).sum(-1) + (0 if spec.bias is None else spec.bias)
        out[rows.start : rows.stop] = F.silu(result) if spec.silu else result
        for count, row in enumerate(rows, 1):
            if writes[row] >= 0:
                states[writes[row]] = inputs[count : count + taps - 1]


def scan(x: Tensor, gates: Tensor, spec: Scan, states: Tensor, layout: StateLayout, out: Tensor) -> None:
    heads, writes = len(spec.rates), layout.writes.tolist()
    queries, keys, values = x.float().split(spec.widths, dim=1)
    queries, keys = (
        each.unflatten(1, (spec.key_heads, 1, -1)).repeat_interleave(heads // spec.key_heads, dim=1)
        for each in (queries, keys)
    )
    values, steps = values.unflatten(1, (heads, -1, 1)), F.softplus(gates[:, :heads].float() + spec.step_bias)
    strengths = steps
    if spec.skip is None:
        queries, keys = (each * torch.rsqrt(each.square().sum(-1, keepdim=True) + UNIT_EPS) for each in (queries, keys))
        queries, strengths = queries / spec.key_dim**0.5, gates[:, heads:].float().sigmoid()
    decays, strengths = (steps * spec.rates).exp()[..., None, None], strengths[..., None, None]
    for rows, state in _sequences(layout, states):
        for row in rows:
            state = state * decays[row]
            update = values[row] - state @ keys[row].mT if spec.skip is None else values[row]
            state = state + strengths[row] * update * keys[row]
            result = state @ queries[row].mT
            out[row] = (result if spec.skip is None else result + spec.skip[:, None, None] * values[row]).flatten()
            if writes[row] >= 0:
                states[writes[row]] = state
