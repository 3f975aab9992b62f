"""The mixer of the Llama shape. A mixer lets tokens see each other."""

from dataclasses import replace

import torch
from torch import Tensor

from kserve_llm.models.fused.families import Architecture
from kserve_llm.models.fused.heads import Heads
from kserve_llm.models.fused.paging import Past
from kserve_llm.models.fused.part import NewBuffer, PagedMixer
from kserve_llm.models.fused.reader import LayerReader, Modules, regrouped
from kserve_llm.models.fused.rope import Temperature
from kserve_llm.models.fused.sizer import Sizer
from kserve_llm.models.network import Inputs
from kserve_llm.models.ranks import Rank


class Attention(PagedMixer):
    """The mixer of the Llama shape: grouped-query attention with RoPE, over the paged cache."""

    def __init__(self, reader: LayerReader, index: int) -> None:
        self._model, self._kernels = model, _ = reader.model, reader.kernels
        self._kv = kv = model.layer_heads[index]
        name, family, width = f"layers.{index}.self_attn", model.family, kv.width
        self._spec, self.rope, self.source = model.attention[index], model.ropes[index], kv.source
        self._heads, kv_heads = (max(1, heads // reader.rank.count) for heads in (model.heads, kv.count))
        self.past = Past(kv_heads, width, width, self._spec.window, self._spec.chunked)
        if family.gated_attention:
            self._qkv = reader.gathered(_gated_modules(name, model, kv, reader.rank), family.qkv_bias)
        else:
            self._qkv = reader.column_parallel(name, *_projected(model, kv), width, family.qkv_bias)
        self._output = reader.row_parallel(f"{name}.{family.output}", model.heads, width, family.output_bias)
        norms = model.head_norms if kv.source is None else model.head_norms[:1]
        self._head_norms = [reader.norm(f"{name}.{norm}", width) for norm in norms]
        self._ones = torch.ones(width, device=reader.kernels.device)
        if family.sinks:
            sinks = reader.vector(f"{name}.sinks", model.heads)[reader.rank.shard(model.heads)]
            self._spec = replace(self._spec, sinks=sinks.clone())

    @staticmethod
    def weight_bytes(sizer: Sizer, index: int) -> int:
        model, name, kv = sizer.model, f"layers.{index}.self_attn", sizer.model.layer_heads[index]
        qkv = sizer.column_parallel(name, *_projected(model, kv), kv.width)
        return qkv + sizer.row_parallel(f"{name}.{model.family.output}", model.heads, kv.width)

    def new_buffers(self, new: NewBuffer) -> list[Tensor]:
        width, kv_heads = self._kv.width, self.past.kv_heads * (self.source is None)
        heads = [self._heads * self._model.family.gated_attention, self._heads, kv_heads, kv_heads]
        qkv, attended = new(sum(heads) * width), new(self._heads * width)
        gates, *others = qkv.unflatten(1, (-1, width)).split(heads, dim=1)
        projected = qkv[:, : self._qkv.linear.out_features]
        return [projected, gates.flatten(1), *others, attended, attended.unflatten(1, (-1, width))]

    def __call__(self, x: Tensor, inputs: Inputs, buffers: list[Tensor]) -> None:
        qkv, gates, queries, keys, values, attended, attended_by_head = buffers
        kernels, layout, kv, eps = self._kernels, inputs.layouts[self.group], self._kv, self._model.norm_eps
        self._qkv(x, qkv, layout.segments)
        if kv.unit_values and kv.source is None:
            kernels.rms_norm(keys if kv.keys_are_values else values, self._ones, eps, values)
        for heads, norm in zip((queries, keys), self._head_norms, strict=False):
            kernels.rms_norm(heads, norm, eps, heads)
        if self.rope_table is not None:
            rotated = keys[:, :0] if isinstance(self.rope, Temperature) else keys
            kernels.rope(queries, rotated, self.rope_table, inputs.rope_rows, self._model.adjacent_rope)
        for heads in (queries, keys) if kv.unit_scores else ():
            kernels.rms_norm(heads, self._ones, eps, heads)
        if kv.source is None:
            kernels.write_cache(keys, values, self.cache, layout)
        kernels.attention(queries, self.cache, layout, self._spec, attended_by_head)
        if self._model.family.gated_attention:
            kernels.gated_activation(gates, "sigmoid", attended, attended)
        self._output(attended, x, layout.segments)


def _projected(model: Architecture, kv: Heads) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """The modules that make a layer's queries, keys and values, as far as it makes them, and the heads of each."""
    count = 1 if kv.source is not None else 2 if kv.keys_are_values else 3
    return model.family.qkv[:count], (model.heads * (1 + model.family.gated_attention), kv.count, kv.count)[:count]


def _gated_modules(name: str, model: Architecture, kv: Heads, rank: Rank) -> Modules:
    """The gates, and then queries, keys and values. In the checkpoint, each head's gate follows its query."""
    heads, width = model.heads, kv.width
    wanted = (rank.shard(heads, width, heads * width), rank.shard(heads, width))
    keys = kv.count * width, (rank.shard(kv.count, width),)
    queries = regrouped((heads * width,) * 2, heads, wanted)
    return {f"{name}.{module}": rows for module, rows in zip(model.family.qkv, (queries, keys, keys), strict=True)}
