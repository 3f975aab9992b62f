"""DeepSeek's latent attention, over a cache that holds one compressed key for all the heads.

The matrix that would expand that key is applied to each head's query and result instead. A cached key is its rotated
part and then the latent, which is also the value.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from kserve_llm.kernels.weight import FLOAT
from kserve_llm.models.fused.families import Architecture
from kserve_llm.models.fused.paging import Past
from kserve_llm.models.fused.part import NewBuffer, PagedMixer
from kserve_llm.models.fused.reader import LayerReader
from kserve_llm.models.fused.sizer import Sizer
from kserve_llm.models.network import Inputs

_NORM_EPS = 1e-6  # whatever the config says, as in transformers


class _Widths(NamedTuple):
    """Of the compressed query, if there is one, of the latent, and of a head's parts."""

    query_rank: int | None
    latent: int
    unrotated: int
    rotated: int
    value: int

    @classmethod
    def of(cls, model: Architecture) -> Self:
        names = "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"
        return cls(*map(model.setting, names))

    @property
    def query(self) -> int:
        return self.unrotated + self.rotated

    @property
    def key(self) -> int:
        return self.rotated + self.latent


class LatentAttention(PagedMixer):
    """A rank holds its share of the heads, and the whole cache."""

    def __init__(self, reader: LayerReader, index: int) -> None:
        model, kernels, name = reader.model, reader.kernels, f"layers.{index}.self_attn"
        self._widths = widths = _Widths.of(model)
        self._kernels, self._spec, self.rope = kernels, model.attention[index], model.ropes[index]
        self._heads, self._adjacent = model.heads // reader.rank.count, model.adjacent_rope
        self.past, bias = Past(1, widths.key, 0), model.family.qkv_bias

        self._compress = None
        if rank := widths.query_rank:
            self._compress = reader.gathered({f"{name}.q_a_proj": (rank, (slice(0, rank),))}, bias)
            self._query_norm = reader.norm(f"{name}.q_a_layernorm", rank)
        own = model.heads * widths.query, (reader.rank.shard(model.heads, widths.query),)
        self._query = reader.gathered({f"{name}.{'q_b_proj' if rank else 'q_proj'}": own}, in_features=rank)
        rotated_first = slice(widths.latent, widths.key), slice(0, widths.latent)
        self._key = reader.gathered({f"{name}.kv_a_proj_with_mqa": (widths.key, rotated_first)}, bias)
        self._latent_norm = reader.norm(f"{name}.kv_a_layernorm", widths.latent)
        self._output = reader.row_parallel(f"{name}.o_proj", model.heads, widths.value, model.family.output_bias)

        height = widths.unrotated + widths.value
        stored = reader.checkpoint.matrix(f"{reader.body}{name}.kv_b_proj.weight", model.heads * height, widths.latent)
        expand = stored.split(reader.rank.shard(model.heads, height)).widen().unflatten(0, (self._heads, height))
        absorb = expand.new_zeros(self._heads, widths.key, widths.query)
        absorb[:, : widths.rotated, widths.unrotated :] = torch.eye(widths.rotated)  # that part is only moved
        absorb[:, widths.rotated :, : widths.unrotated] = expand[:, : widths.unrotated].mT
        self._absorb, self._expand = kernels.head_linear(absorb), kernels.head_linear(expand[:, widths.unrotated :])
        reader.nbytes += self._absorb.nbytes + self._expand.nbytes

    @staticmethod
    def weight_bytes(sizer: Sizer, index: int) -> int:
        model, name, widths = sizer.model, f"layers.{index}.self_attn", _Widths.of(sizer.model)
        heads, hidden, rank = sizer.own(model.heads), model.hidden_size, widths.query_rank
        query, inputs = f"{name}.{'q_b_proj' if rank else 'q_proj'}", rank or hidden
        return (
            (sizer.matrix(f"{name}.q_a_proj", (rank, hidden)) if rank else 0)
            + sizer.matrix(query, (model.heads * widths.query, inputs), (heads * widths.query, inputs))
            + sizer.matrix(f"{name}.kv_a_proj_with_mqa", (widths.key, hidden))
            + FLOAT.nbytes(heads, widths.key * widths.query + widths.value * widths.latent, sizer.dtype)
            + sizer.row_parallel(f"{name}.o_proj", model.heads, widths.value)
        )

    def new_buffers(self, new: NewBuffer) -> list[Tensor]:
        widths = self._widths
        by_head = (widths.query, widths.key, widths.latent, widths.value)
        heads = [new(self._heads * width).unflatten(1, (self._heads, width)) for width in by_head]
        return [new(widths.query_rank or 0), new(widths.key), *heads]

    def __call__(self, x: Tensor, inputs: Inputs, buffers: list[Tensor]) -> None:
        compressed, key, queries, absorbed, attended, values = buffers
        kernels, layout = self._kernels, inputs.layouts[self.group]
        if self._compress is not None:
            self._compress(x, compressed, layout.segments)
            kernels.rms_norm(compressed, self._query_norm, _NORM_EPS, compressed)
        self._query(x if self._compress is None else compressed, queries.flatten(1), layout.segments)
        self._absorb(queries, absorbed)
        self._key(x, key, layout.segments)
        latent, keys = key[:, self._widths.rotated :], key[:, None]
        kernels.rms_norm(latent, self._latent_norm, _NORM_EPS, latent)
        assert self.rope_table is not None
        kernels.rope(absorbed, keys, self.rope_table, inputs.rope_rows, self._adjacent)
        kernels.write_cache(keys, keys[..., :0], self.cache, layout)
        kernels.attention(absorbed, self.cache, layout, self._spec, attended)
        self._expand(attended, values)
        self._output(values.flatten(1), x, layout.segments)
