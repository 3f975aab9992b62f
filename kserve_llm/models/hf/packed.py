"""Many sequences as one `[1, tokens]` batch through the unmodified model, with our paged attention plugged in."""

import inspect
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from kserve_llm.kernels.base import AttentionSpec, LayerCache, Layout
from kserve_llm.models.batch import Batch
from kserve_llm.models.hf.probe import BLOCKS, Probe
from kserve_llm.models.hf.wrapped import ForwardPass, Unsupported, WrappedModel
from kserve_llm.models.network import Inputs
from kserve_llm.types import CacheGroup

_NAME = "kserve_llm"
_KNOWN_TENSORS = {"position_ids", "cache_position", "s_aux"}
_running: ContextVar["Packed"] = ContextVar("running")

AttentionInterface.register(_NAME, lambda *args, **kwargs: _running.get().attend(*args, **kwargs))
AttentionMaskInterface.register(_NAME, lambda **kwargs: _running.get().mask(**kwargs))


class _Layer(NamedTuple):
    """What the first pass showed of an attention layer."""

    spec: AttentionSpec
    kv_heads: int
    key_dim: int
    value_dim: int


class Packed:
    """The packed path. It learns the attention layers from the first pass, in the order that the model calls them."""

    path = "packed"

    def __init__(self, wrapped: WrappedModel, probe: Probe) -> None:
        """Raises, and leaves the model as it was, unless the result is the model's own."""
        _check_structure(wrapped)
        self._wrapped, self._kernels = wrapped, wrapped.kernels
        self._layers: list[_Layer] = []
        self._caches: list[LayerCache] = []
        self._layout: Layout
        self._calls = 0
        self._learning = True
        wrapped.model.set_attn_implementation(_NAME)
        try:
            error = probe.error(self.run, [(2, 1), (1, 3), (3, 2)])
            if not self._layers:
                raise Unsupported("it does not use transformers' attention interface")
            if error > probe.tolerance:
                raise Unsupported(f"a packed trial run was off by {error:.1%}")
        except Exception:
            wrapped.model.set_attn_implementation("eager")
            raise

    @property
    def cache_group(self) -> CacheGroup:
        widths = sum(layer.kv_heads * (layer.key_dim + layer.value_dim) for layer in self._layers)
        return CacheGroup(widths * self._kernels.cache_dtype.itemsize)

    def allocate(self, blocks: int) -> None:
        self._caches.clear()
        self._caches += [self._kernels.new_cache(blocks, *layer[1:]) for layer in self._layers]

    def release(self, sequence_id: int) -> None:
        """A sequence owns nothing but its blocks."""

    def run(self, hidden: Tensor, inputs: Inputs, batch: Batch) -> Tensor:
        self._layout, self._calls = inputs.layout, 0
        rows = ForwardPass(hidden, inputs.tokens, inputs.rope_rows != inputs.positions, inputs.layout.segments)
        positions = inputs.positions[None].long()
        token = _running.set(self)
        try:
            # Given a padding mask, transformers does not search the positions for sequence boundaries.
            mask = torch.ones_like(positions)
            states, _ = self._wrapped.states(rows, position_ids=positions, attention_mask=mask, use_cache=False)
        finally:
            _running.reset(token)
        self._learning = False
        return states

    def mask(self, mask_function: Any, local_size: int | None = None, **_: Any) -> Tensor:
        """An empty mask that carries its window to the layers. Some models tell their layers in no other way."""
        mask: Any = torch.zeros(1, 1, 1, 1, dtype=self._kernels.dtype, device=self._kernels.device)
        if self._learning:
            reach = local_size or 4096
            zero, query, keys = (torch.tensor(at, device=mask.device) for at in (0, reach + 1, range(reach + 3)))
            expected = (keys <= query) & (keys > query - (local_size or reach + 2))
            if torch.equal(mask_function(zero, zero, query, keys).expand_as(keys), expected):
                mask.window = local_size
        return mask  # type: ignore[no-any-return]

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
    ) -> tuple[Tensor, None]:
        if self._learning:
            spec = _read_spec(query, attention_mask, options)
            self._layers.append(_Layer(spec, key.shape[1], key.shape[3], value.shape[3]))
            self._caches.append(self._kernels.new_cache(BLOCKS, *self._layers[-1][1:]))
        layer, cache = self._layers[self._calls], self._caches[self._calls]
        self._calls += 1
        queries, keys, values = (heads[0].transpose(0, 1).contiguous() for heads in (query, key, value))
        # Zeros, because padding rows go on through the model.
        out = queries.new_zeros(*queries.shape[:2], layer.value_dim)
        self._kernels.write_cache(keys.to(values.dtype), values, cache, self._layout)
        self._kernels.attention(queries, cache, self._layout, layer.spec, out)
        return out[None].to(value.dtype), None


def _check_structure(wrapped: WrappedModel) -> None:
    """What a short trial could miss: it shows only in long contexts, or is lost in the noise of low precision."""
    kinds = set(getattr(wrapped.config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if kinds:
        raise Unsupported(f"it has {', '.join(sorted(kinds))} layers")
    if getattr(wrapped.config, "attn_temperature_tuning", False):
        raise Unsupported("its attention temperature ignores position_ids")
    if getattr(wrapped.config, "alibi", False):
        raise Unsupported("it uses ALiBi")
    if "position_ids" not in inspect.signature(wrapped.model.forward).parameters:
        raise Unsupported("it takes no position_ids")
    if any(isinstance(module, nn.Conv1d) for module in wrapped.model.get_decoder().modules()):
        raise Unsupported("it has convolutional or recurrent layers")


def _read_spec(query: Tensor, mask: Any, options: dict[str, Any]) -> AttentionSpec:
    unknown = [name for name, value in options.items() if isinstance(value, Tensor) and name not in _KNOWN_TENSORS]
    if unknown:
        raise Unsupported(f"its attention takes {', '.join(unknown)}")
    if not hasattr(mask, "window") or len(query) != 1:
        raise Unsupported("its attention mask is neither causal nor a sliding window")
    sinks, scale = options.get("s_aux"), options.get("scaling")
    return AttentionSpec(
        scale=query.shape[-1] ** -0.5 if scale is None else float(scale),
        window=mask.window,
        soft_cap=options.get("softcap"),
        sinks=None if sinks is None else sinks.detach().float().contiguous(),
    )
