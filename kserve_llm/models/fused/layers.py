"""Read a checkpoint into the fused decoder's layers: joined, cut to this rank's share, and packed."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kserve_llm.kernels.base import Linear
from kserve_llm.kernels.reference import Kernels
from kserve_llm.models.fused.families import Architecture
from kserve_llm.models.network import Projection, TargetModule
from kserve_llm.models.ranks import Rank
from kserve_llm.models.weights.checkpoint import Weights

# Where checkpoints keep the layers: with a head, without one, and beside a vision tower in either of two spellings.
_STORED_BODIES = ("model.", "", "language_model.model.", "model.language_model.")


@dataclass(frozen=True, slots=True, kw_only=True)
class Layer:
    attention_norm: Tensor
    qkv: Projection
    head_norms: tuple[Tensor, Tensor] | None  # for queries and keys
    output: Projection
    mlp_norm: Tensor
    gate_up: Projection
    down: Projection
    output_norms: tuple[Tensor, Tensor] | None  # after attention and after the MLP


class _Module(NamedTuple):
    name: str
    out_features: int
    outputs: tuple[slice, ...]


class LayerReader:
    def __init__(self, model: Architecture, weights: Weights, kernels: Kernels, rank: Rank, int8: bool) -> None:
        self._model, self._weights, self._kernels, self._rank, self._int8 = model, weights, kernels, rank, int8
        first_norm = "layers.0.input_layernorm.weight"
        self._body = next((body for body in _STORED_BODIES if body + first_norm in weights), "model.")
        self.targets: dict[str, TargetModule] = {}
        self.nbytes = 0

    def embedding_and_head(self) -> tuple[Linear, Linear]:
        shape = self._model.vocab_size, self._model.hidden_size
        embedding = self._body + "embed_tokens.weight"
        head = "language_model.lm_head.weight" if self._body == "language_model.model." else "lm_head.weight"
        stored = [name for name in (embedding, head) if name in self._weights] or [embedding]
        # As in transformers, a checkpoint that holds two different matrices is not tied, whatever its config says.
        if self._model.tied and (len(stored) == 1 or torch.equal(*(self._weights.read(n, *shape) for n in stored))):
            both = self._linear([self._weights.read(stored[0], *shape)])
            return both, both
        return self._linear([self._weights.read(embedding, *shape)]), self._linear([self._weights.read(head, *shape)])

    def norm(self, name: str, width: int | None = None) -> Tensor:
        stored = self._weights.read(f"{self._body}{name}.weight", width or self._model.hidden_size)
        weight = stored.to(self._kernels.device, torch.float32) + self._model.norm_offset
        self.nbytes += weight.nbytes
        return weight

    def layer(self, index: int) -> Layer:
        model, share = self._model, self._rank.share
        layer = f"layers.{index}"
        attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
        heads, kv_heads, head_dim, inner = model.heads, model.kv_heads, model.head_dim, model.mlp_size
        q_width, kv_width = heads * head_dim, kv_heads * head_dim
        queries, keys, gate = share(heads, head_dim), share(kv_heads, head_dim), share(inner)
        if model.joined:
            parts = queries, share(kv_heads, head_dim, q_width), share(kv_heads, head_dim, q_width + kv_width)
            qkv = [_Module(f"{attention}.qkv_proj", q_width + 2 * kv_width, parts)]
            gate_up = [_Module(f"{mlp}.gate_up_proj", 2 * inner, (gate, share(inner, offset=inner)))]
        else:
            qkv = [_Module(f"{attention}.q_proj", q_width, (queries,))]
            qkv += [_Module(f"{attention}.{name}", kv_width, (keys,)) for name in ("k_proj", "v_proj")]
            gate_up = [_Module(f"{mlp}.{name}", inner, (gate,)) for name in ("gate_proj", "up_proj")]

        mlp_norm = self.norm(f"{layer}.post_attention_layernorm")
        head_norms = output_norms = None
        if model.head_norms:
            head_norms = self.norm(f"{attention}.q_norm", head_dim), self.norm(f"{attention}.k_norm", head_dim)
        if model.output_norms:  # here that name means what it says
            output_norms = mlp_norm, self.norm(f"{layer}.post_feedforward_layernorm")
            mlp_norm = self.norm(f"{layer}.pre_feedforward_layernorm")
        return Layer(
            attention_norm=self.norm(f"{layer}.input_layernorm"),
            qkv=self._from_hidden(qkv, model.qkv_bias),
            head_norms=head_norms,
            output=self._to_hidden(f"{attention}.o_proj", q_width, queries, model.output_bias),
            mlp_norm=mlp_norm,
            gate_up=self._from_hidden(gate_up, model.mlp_bias),
            down=self._to_hidden(f"{mlp}.down_proj", inner, gate, model.mlp_bias),
            output_norms=output_norms,
        )

    def _from_hidden(self, modules: list[_Module], bias: bool) -> Projection:
        width = self._model.hidden_size
        return self._projection(modules, width, slice(0, width), bias)

    def _to_hidden(self, name: str, in_features: int, inputs: slice, bias: bool) -> Projection:
        """The ranks' results are added up, so only one of them adds the bias."""
        width = self._model.hidden_size
        module = _Module(name, width, (slice(0, width),))
        return self._projection([module], in_features, inputs, bias and self._rank.index == 0)

    def _projection(self, modules: list[_Module], in_features: int, inputs: slice, has_bias: bool) -> Projection:
        pieces, biases = [], {}
        for name, out_features, outputs in modules:
            weight = self._weights.read(f"{self._body}{name}.weight", out_features, in_features)
            pieces += [weight[rows, inputs] for rows in outputs]
            if has_bias:
                bias = self._weights.read(f"{self._body}{name}.bias", out_features)
                biases[name] = self._join([bias[rows] for rows in outputs])
        projection = Projection(self._linear(pieces, torch.cat([*biases.values()]) if biases else None))
        start = 0
        for name, out_features, outputs in modules:
            target = TargetModule(projection, in_features, out_features, inputs, outputs, start, biases.get(name))
            self.targets[f"{self._model.body}.{name}"] = target
            start += sum(rows.stop - rows.start for rows in outputs)
        return projection

    def _linear(self, pieces: list[Tensor], bias: Tensor | None = None) -> Linear:
        linear = self._kernels.linear(self._join(pieces), bias, int8=self._int8)
        self.nbytes += linear.nbytes
        return linear

    def _join(self, pieces: list[Tensor]) -> Tensor:
        """Always a copy, so that nothing keeps the checkpoint mapped."""
        sizes = [len(piece) for piece in pieces]
        joined = torch.empty(sum(sizes), *pieces[0].shape[1:], dtype=self._kernels.dtype, device=self._kernels.device)
        for rows, piece in zip(joined.split(sizes), pieces, strict=True):
            rows.copy_(piece)
        return joined
