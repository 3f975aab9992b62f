"""The start-up checks of the kernels for recurrent layers. A state's layout is the backend's own, so each trial takes
a second step from every state that the first one stored.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from kserve_llm.kernels.check import Trial, _Data
from kserve_llm.kernels.recurrent import Convolution, Scan, StateLayout
from kserve_llm.kernels.reference import Kernels

_COUNTS = (1, 3, 21)  # a decoding sequence, one with a draft, and a prompt


def _steps(
    data: _Data, counts: Sequence[int], states: Tensor, width: int,
    run: Callable[[Tensor, StateLayout, Tensor], None],
) -> list[Tensor]:  # fmt: skip
    """Sequences start from zeros, go on in place while they store a second state halfway, and then decode from both."""
    number, buffers = len(counts), []
    states.fill_(torch.nan)
    ends = list(accumulate(counts))
    last = {end - 1: index for index, end in enumerate(ends)}
    halfway = {end - 1 - count // 2: number + at for at, (end, count) in enumerate(zip(ends, counts, strict=True))}
    stored = sorted((halfway | last).values())
    for rows, reads, writes in (
        (counts, [-1] * number, last),
        (counts, range(number), halfway | last),
        ([1] * len(stored), stored, {}),
    ):
        segments = data.segments(rows, [-1] * len(rows))
        padding = len(segments.adapter_slots) - len(rows)
        buffer, out = data.strided(sum(rows) + padding, width)
        by_row = [writes.get(row, -1) for row in range(len(out))]
        run(states, StateLayout(segments, data.ints([*reads, *[-1] * padding]), data.ints(by_row)), out)
        buffers.append(buffer)
    return buffers


def convolve(
    kernels: Kernels, counts: Sequence[int] = _COUNTS, taps: int = 4, channels: int = 84, bias: bool = True,
    silu: bool = True,
) -> list[Tensor]:  # fmt: skip
    data = _Data(kernels)
    weight, offsets = data.normal(taps, channels, dtype=torch.float32), data.normal(channels, dtype=torch.float32)
    spec = Convolution(weight, offsets if bias else None, silu)

    def run(states: Tensor, layout: StateLayout, out: Tensor) -> None:
        kernels.convolve(data.strided(len(out), channels)[1], spec, states, layout, out)

    return _steps(data, counts, kernels.new_states(2 * len(counts), spec.state_shape, data.dtype), channels, run)


def scan(
    kernels: Kernels, counts: Sequence[int] = _COUNTS, heads: int = 4, key_heads: int = 2, key_dim: int = 24,
    value_dim: int = 76, delta: bool = True,
) -> list[Tensor]:  # fmt: skip
    data = _Data(kernels)
    rates, step_bias, skip = data.normal(3, heads, dtype=torch.float32)
    # Slow decays, so that the state counts.
    spec = Scan(key_heads, key_dim, value_dim, -(rates - 3).exp(), step_bias - 1, None if delta else skip.clone())

    def run(states: Tensor, layout: StateLayout, out: Tensor) -> None:
        x, gates = (data.strided(len(out), width)[1] for width in (sum(spec.widths), spec.gate_width))
        x[:, : 2 * key_heads * key_dim] += 1  # keys that resemble each other, so that the delta rule counts
        kernels.scan(x.mul_(20 if delta else 1), gates, spec, states, layout, out)

    return _steps(data, counts, kernels.new_states(2 * len(counts), spec.state_shape), heads * value_dim, run)


TRIALS: dict[str, Trial] = {"convolve": convolve, "scan": scan, "Mamba's scan": partial(scan, delta=False)}
