"""The mixer of the Llama shape. A mixer lets tokens see each other."""

from dataclasses import replace

from torch import Tensor

from kserve_llm.models.fused.families import Architecture
from kserve_llm.models.fused.paging import Past
from kserve_llm.models.fused.part import NewBuffer, PagedMixer
from kserve_llm.models.fused.reader import LayerReader, Modules, regrouped
from kserve_llm.models.fused.sizer import Sizer
from kserve_llm.models.network import Inputs
from kserve_llm.models.ranks import Rank


class Attention(PagedMixer):
    """The mixer of the Llama shape: grouped-query attention with RoPE, over the paged cache."""

    def __init__(self, reader: LayerReader, index: int) -> None:
        self._model, self._kernels = model, _ = reader.model, reader.kernels
        name, family, width = f"layers.{index}.self_attn", model.family, model.head_dim
        self._spec, self.rope = model.attention[index], model.ropes[index]
        self._heads, self.kv_heads = (max(1, heads // reader.rank.count) for heads in (model.heads, model.kv_heads))
        heads = (model.heads, model.kv_heads, model.kv_heads)
        self.past = Past(self.kv_heads, width, width, self._spec.window, self._spec.chunked)
        if family.gated_attention:
            self._qkv = reader.gathered(_gated_modules(name, model, reader.rank), family.qkv_bias)
        else:
            self._qkv = reader.column_parallel(name, family.qkv, heads, width, family.qkv_bias)
        self._output = reader.row_parallel(f"{name}.{family.output}", model.heads, width, family.output_bias)
        self._head_norms = [reader.norm(f"{name}.{norm}", width) for norm in model.head_norms]
        if family.sinks:
            sinks = reader.vector(f"{name}.sinks", model.heads)[reader.rank.shard(model.heads)]
            self._spec = replace(self._spec, sinks=sinks.clone())

    @staticmethod
    def weight_bytes(sizer: Sizer, index: int) -> int:
        model, name = sizer.model, f"layers.{index}.self_attn"
        heads = (model.heads * (1 + model.family.gated_attention), model.kv_heads, model.kv_heads)
        qkv = sizer.column_parallel(name, model.family.qkv, heads, model.head_dim)
        return qkv + sizer.row_parallel(f"{name}.{model.family.output}", model.heads, model.head_dim)

    def new_buffers(self, new: NewBuffer) -> list[Tensor]:
        qkv, attended = new(self._qkv.linear.out_features), new(self._output.linear.in_features)
        by_head, attended_by_head = (buffer.unflatten(1, (-1, self._model.head_dim)) for buffer in (qkv, attended))
        gate_heads = self._heads * self._model.family.gated_attention
        gates, *others = by_head.split([gate_heads, self._heads, self.kv_heads, self.kv_heads], dim=1)
        return [qkv, gates.flatten(1), *others, attended, attended_by_head]

    def __call__(self, x: Tensor, inputs: Inputs, buffers: list[Tensor]) -> None:
        qkv, gates, queries, keys, values, attended, attended_by_head = buffers
        kernels, layout = self._kernels, inputs.layouts[self.group]
        self._qkv(x, qkv, layout.segments)
        for heads, norm in zip((queries, keys), self._head_norms, strict=False):
            kernels.rms_norm(heads, norm, self._model.norm_eps, heads)
        if self.rope_table is not None:
            kernels.rope(queries, keys, self.rope_table, inputs.rope_rows)
        kernels.write_cache(keys, values, self.cache, layout)
        kernels.attention(queries, self.cache, layout, self._spec, attended_by_head)
        if self._model.family.gated_attention:
            kernels.gated_activation(gates, "sigmoid", attended, attended)
        self._output(attended, x, layout.segments)


def _gated_modules(name: str, model: Architecture, rank: Rank) -> Modules:
    """The gates, and then queries, keys and values. In the checkpoint, each head's gate follows its query."""
    heads, width = model.heads, model.head_dim
    wanted = (rank.shard(heads, width, heads * width), rank.shard(heads, width))
    keys = model.kv_heads * width, (rank.shard(model.kv_heads, width),)
    queries = regrouped((heads * width,) * 2, heads, wanted)
    return {f"{name}.{module}": rows for module, rows in zip(model.family.qkv, (queries, keys, keys), strict=True)}
