"""The operations of recurrent layers, as calls into the C++ library."""

from torch import Tensor

from kserve_llm.kernels.cpu.native import FLOAT32, INT32, Library, Op, address, rows, segment_words
from kserve_llm.kernels.recurrent import Convolution, Scan, StateLayout


def _layout_words(states: Tensor, shape: tuple[int, ...], layout: StateLayout, tokens: int) -> tuple[int, ...]:
    sequences = len(layout.reads)
    return (
        *segment_words(layout.segments, sequences, tokens),
        *(address("reads", layout.reads, (sequences,), INT32), address("writes", layout.writes, (tokens,), INT32)),
        *(address("states", states, (len(states), *shape), FLOAT32), len(states)),
    )


def convolve(library: Library, x: Tensor, spec: Convolution, states: Tensor, layout: StateLayout, out: Tensor) -> None:
    tokens, (taps, channels) = len(x), spec.weight.shape
    words = (
        *_layout_words(states, spec.state_shape, layout, tokens),
        *(channels, taps, spec.silu),
        *(address("weight", spec.weight, (taps, channels), FLOAT32), address("bias", spec.bias, (channels,), FLOAT32)),
        *rows("x", x, (tokens, channels), FLOAT32),
        *rows("out", out, (tokens, channels), FLOAT32),
    )
    library.call(Op.CONVOLVE, words, x, spec, states, layout, out)


def scan(
    library: Library, x: Tensor, gates: Tensor, spec: Scan, states: Tensor, layout: StateLayout, out: Tensor
) -> None:
    tokens, heads = len(x), len(spec.rates)
    if not 0 < spec.key_heads <= heads or heads % spec.key_heads:
        raise ValueError(f"{heads} heads cannot share {spec.key_heads} key heads")
    words = (
        *_layout_words(states, spec.state_shape, layout, tokens),
        *(heads, spec.key_heads, spec.key_dim, spec.value_dim),
        *(address(name, getattr(spec, name), (heads,), FLOAT32) for name in ("rates", "step_bias", "skip")),
        *rows("x", x, (tokens, sum(spec.widths)), FLOAT32),
        *rows("gates", gates, (tokens, spec.gate_width), FLOAT32),
        *rows("out", out, (tokens, heads * spec.value_dim), FLOAT32),
    )
    library.call(Op.SCAN, words, x, gates, spec, states, layout, out)
