"""Each kernel in plain torch: its specification, its test oracle, and the fallback.

A faster backend subclasses `Kernels` and overrides what it speeds up.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kserve_llm.kernels import recurrent
from kserve_llm.kernels.base import (
    FP8,
    FP8_MAX,
    Activation,
    AttentionSpec,
    LayerCache,
    Layout,
    LowRankWeights,
    Segments,
    halves,
)
from kserve_llm.kernels.experts import Expert, Experts, ExpertsSpec
from kserve_llm.kernels.groups import GroupedWeight
from kserve_llm.kernels.recurrent import Convolution, Scan, StateLayout
from kserve_llm.kernels.weight import Matrix, Weight, format_of
from kserve_llm.types import BLOCK_SIZE

_SCORES_AT_ONCE = 2**25  # a whole step's would take gigabytes, and more with each token of context
_WIDENED_AT_ONCE = 2**22  # weights
_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": lambda gate: F.gelu(gate, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "identity": lambda gate: gate,
}


class Linear:
    """A linear layer's weights, held as its backend likes. The `Weight` that it was made from can be freed."""

    def __init__(self, kernels: "Kernels", weight: Weight, bias: Tensor | None) -> None:
        self.kernels, device, dtype = kernels, kernels.device, kernels.dtype
        self.out_features, self.in_features = weight.values.shape
        self.format, self.dtype, self.weight = weight.format, dtype, weight.stored(device, dtype)
        self.bias = None if bias is None else bias.to(device, dtype).contiguous()
        self.nbytes = self.weight.nbytes + (0 if self.bias is None else self.bias.nbytes)

    def __call__(self, x: Tensor, out: Tensor) -> None:
        """`out = x @ weight.T + bias`. Each of `x` and `out` is float32 or of the model's dtype."""
        out.copy_(F.linear(x.to(self.dtype), self.weight.widen().to(self.dtype), self.bias))

    def rows(self, ids: Tensor, out: Tensor) -> None:
        """`out = weight[ids]`, so that a tied embedding needs no second copy."""
        out.copy_(self.weight.split(ids).widen().to(self.dtype))

    def scratch_bytes(self, rows: int, dtype: torch.dtype) -> int:
        """The most that a GPU's kernels allocate for up to so many rows, where `out` has this type."""
        return 0

    def apply(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """The product in a new tensor, for a caller that has no buffers."""
        out = x.new_empty(len(x), self.out_features, dtype=dtype)
        self(x.contiguous(), out)
        return out


class GroupedLinear(Linear):
    """A linear layer whose weights stay packed. It widens a band of rows at a time, and multiplies in float32."""

    def __init__(self, kernels: "Kernels", weight: GroupedWeight, bias: Tensor | None) -> None:
        self.kernels, self.dtype, self.format = kernels, kernels.dtype, format_of(weight)
        self.out_features, self.in_features = weight.shape
        self.grouped = weight.to(kernels.device)
        self.bias = None if bias is None else bias.to(kernels.device, kernels.dtype, copy=True)
        self.nbytes = self.grouped.nbytes + (0 if self.bias is None else self.bias.nbytes)

    def __call__(self, x: Tensor, out: Tensor) -> None:
        x, height = x.float(), max(1, _WIDENED_AT_ONCE // self.in_features)
        for start in range(0, self.out_features, height):
            band = slice(start, start + height)
            bias = None if self.bias is None else self.bias[band].float()
            out[:, band].copy_(F.linear(x, self.grouped.split(band).widen(), bias))

    def rows(self, ids: Tensor, out: Tensor) -> None:
        out.copy_(self.grouped.split(ids).widen())


class StackedLinear(Linear):
    """Layers of different formats that read the same input, and write their outputs side by side."""

    def __init__(self, parts: Sequence[Linear]) -> None:
        self._parts, self._heights = parts, [part.out_features for part in parts]
        self.out_features, self.in_features = sum(self._heights), parts[0].in_features
        self.nbytes = sum(part.nbytes for part in parts)

    def __call__(self, x: Tensor, out: Tensor) -> None:
        for part, columns in zip(self._parts, out.split(self._heights, dim=1), strict=True):
            part(x, columns)

    def rows(self, ids: Tensor, out: Tensor) -> None:
        found = torch.empty_like(out)
        for part in self._parts:  # each part overwrites the rows from its own first one on
            part.rows(ids.clamp(0, part.out_features - 1), found)
            out.copy_(torch.where(ids[:, None] >= 0, found, out))
            ids = ids - part.out_features

    def scratch_bytes(self, rows: int, dtype: torch.dtype) -> int:
        return max(part.scratch_bytes(rows, dtype) for part in self._parts)


class HeadLinear:
    """A matrix for each head, which are never rounded."""

    def __init__(self, kernels: "Kernels", weights: Tensor) -> None:
        self._heads = [kernels.linear(Weight(own.to(kernels.dtype, copy=True))) for own in weights]
        self.nbytes = sum(head.nbytes for head in self._heads)

    def __call__(self, x: Tensor, out: Tensor) -> None:
        """`out[:, head] = x[:, head] @ weights[head].T`."""
        for index, head in enumerate(self._heads):
            head(x[:, index], out[:, index])


class LowRank:
    """Every resident adapter's change to one layer. A replayed capture sees later `put`s."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.slots: dict[int, Sequence[LowRankWeights]] = {}

    def pack(self, parts: Sequence[LowRankWeights]) -> Any:
        """The slow half of loading, safe on any thread: up to three parts, on columns of their own."""

        def moved(part: LowRankWeights) -> LowRankWeights:
            a, b = (matrix.to(self.device, self.dtype, copy=True) for matrix in (part.a, part.b))
            scale, shift = (None if row is None else row.to(self.device) for row in (part.scale, part.shift))
            return LowRankWeights(part.start, a, b, part.scaling, scale, shift)

        return [moved(part) for part in parts]

    def put(self, slot: int, packed: Any | None) -> None:
        """Fill a slot or empty it, between steps."""
        self.slots[slot] = packed or ()

    def __call__(self, x: Tensor, out: Tensor, segments: Segments) -> None:
        """Apply each sequence's adapter to its rows of `out`. An empty slot changes nothing."""
        starts = segments.starts.tolist()
        for index, slot in enumerate(segments.adapter_slots.tolist()):
            rows = slice(starts[index], starts[index + 1])
            for part in self.slots.get(slot, ()):
                columns = out[rows, part.start : part.start + len(part.b)]
                result = columns.float() + x[rows].float() @ part.a.float().T @ part.b.float().T * part.scaling
                if part.scale is not None:
                    result *= part.scale
                if part.shift is not None:
                    result += part.shift
                columns.copy_(result)


class Kernels:
    """One backend's operations, for one device and dtype."""

    name = "reference"
    batch_invariant = False  # whether a row's bits are independent of the other rows
    captures = False  # whether `capture` saves anything

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype  # of the weights
        self.cache_dtype = dtype  # or FP8
        self.activation_dtype = dtype  # of the fused decoder's buffers
        self.fast_paths: set[str] = set()  # those in use, of the ones that a backend can do without

    def linear(self, weight: Matrix, bias: Tensor | None = None) -> Linear:
        """The weight may be on any device, and its floats of any type."""
        return Linear(self, weight, bias) if isinstance(weight, Weight) else GroupedLinear(self, weight, bias)

    def experts(self, spec: ExpertsSpec, weights: Iterable[Expert]) -> Experts:
        return Experts(self, spec, weights)

    def head_linear(self, weights: Tensor) -> HeadLinear:
        """`weights` is `[heads, out_features, in_features]`."""
        return HeadLinear(self, weights)

    def low_rank(self, in_features: int, out_features: int, slots: int, max_rank: int) -> LowRank:
        return LowRank(self.device, self.dtype)

    def new_cache(self, blocks: int, kv_heads: int, key_dim: int, value_dim: int) -> LayerCache:
        """Never filled, so that on a CPU a page costs no memory until it is written."""
        keys, values = (
            torch.empty(blocks, BLOCK_SIZE, kv_heads, width, dtype=self.cache_dtype, device=self.device)
            for width in (key_dim, value_dim)
        )
        return LayerCache(keys, values, kv_heads, key_dim, value_dim)

    def new_states(self, count: int, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        """A recurrent layer's states, never filled."""
        return torch.empty(count, *shape, dtype=dtype, device=self.device)

    def use_fp8_cache(self) -> None:
        """Hold the caches that are made from now on in FP8, if the backend's kernels for it work."""
        self.cache_dtype = FP8

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        """Return a quicker way to `run`, which may call only these kernels, on buffers that stay where they are.

        A replay reads the buffers' current contents. Capturing may or may not run the work, so the caller fills
        the buffers afterwards, and then replays.
        """
        return run

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor, residual: Tensor | None = None) -> None:
        """Normalize the last axis; `weight` is float32, and `out` may be `x`.

        With `residual`, first add `x` into it, and normalize that sum.
        """
        if residual is not None:
            x = residual.add_(x)
        wide = x.float()
        out.copy_(wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight)

    def rope(self, queries: Tensor, keys: Tensor, table: Tensor, table_rows: Tensor, adjacent: bool = False) -> None:
        """Rotate each head's first `table.shape[1]` values in place, pairing their two halves, or else neighbours.

        `table` is float32 `[positions, cosines then sines]`, and `table_rows` holds each token's row, as int32.
        There may be no keys.
        """
        cos, sin = table[table_rows, None].chunk(2, dim=-1)
        for heads in (queries, keys):
            rotated = heads[..., : table.shape[1]]
            pairs = rotated.unflatten(2, (-1, 2)).mT if adjacent else rotated.unflatten(2, (2, -1))
            first, second = pairs.float().unbind(2)
            pairs.copy_(torch.stack((first * cos - second * sin, second * cos + first * sin), dim=2))

    def add(self, x: Tensor, out: Tensor, scale: float = 1.0) -> None:
        """`out = (out + x) * scale`."""
        out.add_(x)
        if scale != 1:
            out.mul_(scale)

    def gated_activation(self, gate_up: Tensor, kind: Activation, out: Tensor, up: Tensor | None = None) -> None:
        """`out = activation(first half) * second half`. The second may be given apart, as `up`, and may be `out`."""
        gate, up = halves(gate_up, up)
        out.copy_(_ACTIVATIONS[kind](gate.float()) * up.float())

    def convolve(self, x: Tensor, spec: Convolution, states: Tensor, layout: StateLayout, out: Tensor) -> None:
        """Filter each channel along a sequence's tokens. `out` may not overlap `x`."""
        recurrent.convolve(x, spec, states, layout, out)

    def scan(self, x: Tensor, gates: Tensor, spec: Scan, states: Tensor, layout: StateLayout, out: Tensor) -> None:
        """`x` holds queries, keys and values. `gates` holds each head's gate, and then the second ones, if any."""
        recurrent.scan(x, gates, spec, states, layout, out)

    def layer_norm(self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> None:
        """`x = LayerNorm(x + residual)`, in float32."""
        x.copy_(F.layer_norm(x + residual, x.shape[1:], weight, bias, eps))

    def gelu(self, x: Tensor) -> None:
        """The exact one, in place and in float32."""
        x.copy_(F.gelu(x))

    def text_attention(self, joined: Tensor, starts: Sequence[int], out: Tensor) -> None:
        """Each token sees all of its own text. Text i owns the rows from `starts[i]` up to `starts[i + 1]`.

        `joined` is float32 `[tokens, 3, heads, width]`: the queries, the keys and the values.
        """
        for start, end in pairwise(starts):
            queries, keys, values = joined[None, start:end].transpose(1, 3).unbind(2)
            out[start:end] = F.scaled_dot_product_attention(queries, keys, values)[0].transpose(0, 1)

    def write_cache(self, keys: Tensor, values: Tensor, cache: LayerCache, layout: Layout) -> None:
        """Store `[tokens, kv_heads, width]`, which are float32 or of the model's dtype."""
        real = layout.cache_slots >= 0
        for pages, new in ((cache.keys, keys), (cache.values, values)):
            stored = new[real].clamp(-FP8_MAX, FP8_MAX) if pages.dtype == FP8 else new[real]
            pages.flatten(0, 1)[layout.cache_slots[real]] = stored.to(pages.dtype)

    def attention(self, queries: Tensor, cache: LayerCache, layout: Layout, spec: AttentionSpec, out: Tensor) -> None:
        """Causal attention over the cache, which already holds this step's keys. Heads share KV heads in runs.

        `queries` and `out` have one type: float32 or the model's.
        """
        starts = layout.segments.starts.tolist()
        for index, length in enumerate(layout.context_lens.tolist()):
            start, end = starts[index : index + 2]
            if start == end:
                continue
            skipped = int(_oldest(torch.tensor(length - (end - start)), spec)) // BLOCK_SIZE
            blocks = layout.block_tables[index, skipped : -(-length // BLOCK_SIZE)]
            keys, values = (pages[blocks].flatten(0, 1).float() for pages in (cache.keys, cache.values))
            values = values if cache.value_dim else keys[..., -out.shape[2] :]
            step = max(1, _SCORES_AT_ONCE // (queries.shape[1] * length))
            for first in range(start, end, step):
                rows = slice(first, min(first + step, end))
                seen = length - (end - rows.stop) - skipped * BLOCK_SIZE
                out[rows] = _attend(queries[rows].float(), keys[:seen], values[:seen], skipped * BLOCK_SIZE, spec)


def _oldest(positions: Tensor, spec: AttentionSpec) -> Tensor:
    """The first key that a token at each position sees."""
    if not spec.window:
        return torch.zeros_like(positions)
    return positions - positions % spec.window if spec.chunked else (positions + 1 - spec.window).clamp(min=0)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, first_key: int, spec: AttentionSpec) -> Tensor:
    count, length, kv_heads = len(queries), len(keys), keys.shape[1]
    scores = torch.einsum("qhgd,khd->hgqk", queries.unflatten(1, (kv_heads, -1)), keys) * spec.scale
    if spec.soft_cap is not None:
        scores = torch.tanh(scores / spec.soft_cap) * spec.soft_cap
    positions = torch.arange(first_key, first_key + length, device=keys.device)
    own = positions[length - count :, None]
    scores.masked_fill_((positions > own) | (positions < _oldest(own, spec)), -torch.inf)
    if spec.sinks is not None:
        scores = torch.cat((scores, spec.sinks.view(kv_heads, -1, 1, 1).expand(-1, -1, count, 1)), dim=-1)
    return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1)[..., :length], values).flatten(1, 2)
