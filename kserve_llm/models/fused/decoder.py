"""The fused decoder: every model of the Llama shape, written once over the kernels."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from kserve_llm.kernels.base import LayerCache
from kserve_llm.kernels.reference import Kernels
from kserve_llm.models.batch import Batch
from kserve_llm.models.fused.families import Architecture
from kserve_llm.models.fused.layers import LayerReader
from kserve_llm.models.network import Inputs, TargetModule
from kserve_llm.models.ranks import Rank
from kserve_llm.models.weights.checkpoint import Weights


class Decoder:
    path = "fused"
    head_name = "lm_head"

    def __init__(
        self,
        model: Architecture,
        weights: Weights,
        kernels: Kernels,
        rank: Rank,
        int8: bool,
        progress: Callable[[str], None],
    ) -> None:
        self._model, self._kernels, self._rank = model, kernels, rank
        self._heads, self._kv_heads = model.heads // rank.count, max(1, model.kv_heads // rank.count)
        reader = LayerReader(model, weights, kernels, rank, int8)
        self._embedding, self.head = reader.embedding_and_head()
        self._layers = []
        depth = len(model.attention)
        for done in range(1, depth + 1):
            self._layers.append(reader.layer(done - 1))
            if done % max(8, depth // 4) == 0 and done < depth:
                progress(f"Read {done} of {depth} layers")
        self._next_norms = [layer.attention_norm for layer in self._layers[1:]] + [reader.norm("norm")]
        self._caches: list[LayerCache] = []
        self._tables: list[Tensor | None] = []
        self._buffers: list[Tensor] = []

        self.targets: Mapping[str, TargetModule] = reader.targets
        self.weight_bytes = reader.nbytes
        self.vocab_size, self.hidden_size = model.vocab_size, model.hidden_size
        self.cache_bytes_per_token = depth * 2 * self._kv_heads * model.head_dim * kernels.dtype.itemsize
        self.rope_switch = next((rope.switch for rope in model.ropes if rope), None)
        self.embedding_name = f"{model.body}.embed_tokens"
        self.embedding_scale = model.embedding_scale

    def allocate(self, blocks: int, max_tokens: int, max_model_len: int) -> None:
        model, kernels = self._model, self._kernels
        self._caches, self._tables, self._buffers = [], [], []  # freed first, so that the old and new never add up
        tables = {rope: rope.table(max_model_len, kernels.device) for rope in set(model.ropes) if rope}
        self._tables = [tables[rope] if rope else None for rope in model.ropes]
        first = self._layers[0]
        qkv, gate_up = first.qkv.linear.out_features, first.gate_up.linear.out_features
        self._buffers = [
            torch.empty(max_tokens, width, dtype=kernels.activation_dtype, device=kernels.device)
            for width in (model.hidden_size, qkv, self._heads * model.head_dim, gate_up, gate_up // 2)
        ]
        self._caches = [kernels.new_cache(blocks, self._kv_heads, model.head_dim, model.head_dim) for _ in self._layers]

    def embed(self, tokens: Tensor, out: Tensor) -> None:
        self._embedding.rows(tokens, out)
        if self.embedding_scale != 1:
            out.mul_(self.embedding_scale)

    def run(self, hidden: Tensor, inputs: Inputs, batch: Batch) -> Tensor:
        model, kernels, layout = self._model, self._kernels, inputs.layout
        eps, segments = model.norm_eps, layout.segments
        x, qkv, attended, gate_up, activated = (buffer[: len(hidden)] for buffer in self._buffers)
        by_head = qkv.unflatten(1, (-1, model.head_dim))
        queries, keys, values = by_head.split([self._heads, self._kv_heads, self._kv_heads], dim=1)
        attended_by_head = attended.unflatten(1, (-1, model.head_dim))

        def add_and_normalize(output_norm: Tensor | None, next_norm: Tensor) -> None:
            self._rank.all_reduce(x)
            if output_norm is not None:
                kernels.rms_norm(x, output_norm, eps, x)
            kernels.rms_norm(x, next_norm, eps, x, residual=hidden)

        kernels.rms_norm(hidden, self._layers[0].attention_norm, eps, x)
        for layer, spec, table, cache, next_norm in zip(
            self._layers, model.attention, self._tables, self._caches, self._next_norms, strict=True
        ):
            after_attention, after_mlp = layer.output_norms or (None, None)
            layer.qkv(x, qkv, segments)
            if layer.head_norms:
                kernels.rms_norm(queries, layer.head_norms[0], eps, queries)
                kernels.rms_norm(keys, layer.head_norms[1], eps, keys)
            if table is not None:
                kernels.rope(queries, keys, table, inputs.rope_rows)
            kernels.write_cache(keys, values, cache, layout)
            kernels.attention(queries, cache, layout, spec, attended_by_head)
            layer.output(attended, x, segments)
            add_and_normalize(after_attention, layer.mlp_norm)
            layer.gate_up(x, gate_up, segments)
            kernels.gated_activation(gate_up, model.activation, activated)
            layer.down(activated, x, segments)
            add_and_normalize(after_mlp, next_norm)
        return x

    def postprocess_logits(self, logits: Tensor) -> None:
        if (cap := self._model.logit_cap) is not None:
            logits.div_(cap).tanh_().mul_(cap)

    def release(self, sequence_id: int) -> None:
        """All of a sequence's state is in the paged cache."""
