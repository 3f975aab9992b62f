"""Load adapters into the kernels' slots, and apply their changes to the embedding and the head."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kserve_llm.config import EngineConfig
from kserve_llm.errors import InvalidRequest
from kserve_llm.kernels.base import LowRankWeights, Segments
from kserve_llm.kernels.reference import Kernels, Linear, LowRank
from kserve_llm.kernels.weight import Weight
from kserve_llm.models.batch import Batch
from kserve_llm.models.network import Network
from kserve_llm.models.weights.checkpoint import Checkpoint
from kserve_llm.runtime.lora.base_weights import BaseWeights
from kserve_llm.runtime.lora.changes import Factors, read_changes
from kserve_llm.runtime.upload import upload
from kserve_llm.types import AdapterSpec


@dataclass(slots=True)
class _Prepared:
    """An adapter that is packed for the kernels, and needs only a slot."""

    packed: dict[LowRank, Any] = field(default_factory=dict)
    token_factors: Tensor | None = None  # [vocabulary, rank]: the first factor of the embedding's change
    embedding: Linear | None = None  # these two are from modules_to_save
    head: Linear | None = None


class Adapters:
    """The resident adapters of one rank. Each has a slot, the same in every layer, by which the kernels find it."""

    def __init__(
        self, network: Network, kernels: Kernels, config: EngineConfig, open_checkpoint: Callable[[], Checkpoint]
    ) -> None:
        def low_rank(in_features: int, out_features: int) -> LowRank:
            return kernels.low_rank(in_features, out_features, config.max_adapters, config.max_lora_rank)

        self._network, self._kernels, self._max_rank = network, kernels, config.max_lora_rank
        self._base = BaseWeights(network, kernels, config, open_checkpoint)
        self._head = low_rank(network.head.in_features, network.vocab_size)
        self._embedding = low_rank(config.max_lora_rank, network.hidden_size)  # its input is `token_factors`' rows
        self._layers = {network.head_name: self._head, network.embedding_name: self._embedding}
        for name, target in network.targets.items():
            projection = target.projection
            if projection.low_rank is None:
                projection.low_rank = low_rank(projection.linear.in_features, projection.linear.out_features)
            self._layers[name] = projection.low_rank
        self._free = list(reversed(range(config.max_adapters)))
        self._slots: dict[str | None, int] = {None: -1}
        self._resident: dict[str | None, _Prepared] = {None: _Prepared()}
        self._embedders: set[str | None] = set()  # the adapters that change the embedding, and the head
        self._scorers: set[str | None] = set()
        if kernels.name == "triton":
            self._warm_up()

    def _warm_up(self) -> None:
        """No step at the start reaches these two layers, and to compile them later would stall every stream."""
        network, segments = self._network, self._segments([None], [0, 1])

        def row(width: int, dtype: torch.dtype = self._kernels.activation_dtype) -> Tensor:
            return torch.zeros(1, width, dtype=dtype, device=self._kernels.device)

        self._embedding(row(self._max_rank), row(network.hidden_size), segments)
        self._head(row(network.head.in_features), row(network.vocab_size, torch.float32), segments)

    @torch.no_grad()
    def prepare(self, spec: AdapterSpec) -> tuple[Any, int]:
        """Safe on any thread."""
        network, kernels = self._network, self._kernels
        if kernels.device.type == "cuda":
            torch.cuda.set_device(kernels.device)  # each thread has its own, and Triton launches there
        changes, prepared, nbytes = read_changes(spec.parts, network, self._max_rank), _Prepared(), 0
        for name, copy in changes.unchanged.items():
            self._base.check_copy(name, copy)

        parts = defaultdict[LowRank, list[LowRankWeights]](list)
        for name, factors in changes.factors.items():
            self._check_finite(name, factors.a, factors.b)
            part = self._weights(name, factors)
            self._check_finite(name, part.scale)
            parts[self._layers[name]].append(part)
            nbytes += (part.a.numel() + part.b.numel()) * kernels.dtype.itemsize
            nbytes += sum(row.nbytes for row in (part.scale, part.shift) if row is not None)
        prepared.packed = {layer: layer.pack(own) for layer, own in parts.items()}
        if embedded := changes.factors.get(network.embedding_name):
            prepared.token_factors = self._copy(embedded.a.T)
            nbytes += prepared.token_factors.nbytes

        for name, (weight, bias) in changes.replaced.items():
            self._check_finite(name, weight, bias)
        if embedding := changes.replaced.get(network.embedding_name):
            prepared.embedding = kernels.linear(Weight(self._copy(embedding[0])))
        if head := changes.replaced.get(network.head_name):
            weight, bias = head
            if embedding and bias is None and torch.equal(weight, embedding[0]):
                prepared.head = prepared.embedding
            else:
                prepared.head = kernels.linear(Weight(self._copy(weight)), None if bias is None else self._copy(bias))
        return prepared, nbytes + sum(each.nbytes for each in {prepared.embedding, prepared.head} if each)

    def _weights(self, name: str, factors: Factors) -> LowRankWeights:
        """This rank's share of a module's change."""
        network, base = self._network, self._base
        a, b, scaling, magnitude = factors
        magnitude = None if magnitude is None else magnitude.to(self._kernels.device, torch.float32)
        if name == network.embedding_name:
            scale = None if magnitude is None else magnitude / base.embedding_norms(factors)
            return LowRankWeights(0, torch.eye(len(a), self._max_rank), b, scaling * network.embedding_scale, scale)
        if name == network.head_name:
            if magnitude is None:
                return LowRankWeights(0, a, b, scaling)
            scale = magnitude / base.head_norms(factors)
            return LowRankWeights(0, a, b, scaling, scale, _bias_shift(base.head_bias(), scale))
        target = network.targets[name]
        b = torch.cat([b[rows] for rows in target.outputs])
        if magnitude is None:
            return LowRankWeights(target.start, a[:, target.inputs], b, scaling)
        magnitude = torch.cat([magnitude[rows] for rows in target.outputs])
        scale = magnitude / base.target_norms(name, target, Factors(a, b, scaling))
        return LowRankWeights(target.start, a[:, target.inputs], b, scaling, scale, _bias_shift(target.bias, scale))

    def _check_finite(self, name: str, *tensors: Tensor | None) -> None:
        largest = torch.finfo(self._kernels.dtype).max
        for tensor in tensors:
            if tensor is not None and not all(abs(float(bound)) <= largest for bound in tensor.aminmax()):
                raise InvalidRequest(f"its weights for {name} hold NaN, or a value too large for the model's dtype")

    def _copy(self, tensor: Tensor) -> Tensor:
        """A view would keep the whole file in memory."""
        return torch.empty(tensor.shape, dtype=self._kernels.dtype, device=self._kernels.device).copy_(tensor)

    def install(self, key: str, prepared: Any) -> None:
        slot = self._slots[key] = self._free.pop()
        self._resident[key] = prepared
        for layer, packed in prepared.packed.items():
            layer.put(slot, packed)
        if prepared.embedding or self._embedding in prepared.packed:
            self._embedders.add(key)
        if prepared.head or self._head in prepared.packed:
            self._scorers.add(key)

    def drop(self, key: str) -> None:
        slot = self._slots.pop(key)
        for layer in self._resident.pop(key).packed:
            layer.put(slot, None)
        self._embedders.discard(key)
        self._scorers.discard(key)
        self._free.append(slot)

    def slot(self, key: str | None) -> int:
        return self._slots[key]

    def changes_embeddings(self, keys: list[str | None]) -> bool:
        return not self._embedders.isdisjoint(keys)

    def changes_logits(self, keys: list[str | None]) -> bool:
        return not self._scorers.isdisjoint(keys)

    def adjust_embeddings(self, batch: Batch, tokens: Tensor, hidden: Tensor) -> None:
        if not self.changes_embeddings(batch.adapters):
            return
        starts, looked_up = batch.starts.tolist(), hidden.new_zeros(len(hidden), self._max_rank)
        for key, (first, last) in zip(batch.adapters, itertools.pairwise(starts), strict=True):
            adapter, rows = self._resident[key], slice(first, last)
            if adapter.embedding is not None:
                adapter.embedding.rows(tokens[rows], hidden[rows])
                hidden[rows].mul_(self._network.embedding_scale)
            elif adapter.token_factors is not None:
                looked_up[rows, : adapter.token_factors.shape[1]] = adapter.token_factors[tokens[rows]]
        self._embedding(looked_up, hidden, self._segments(batch.adapters, starts))

    def adjust_logits(self, states: Tensor, adapters: list[str | None], logits: Tensor) -> None:
        if not self.changes_logits(adapters):
            return
        keys, starts = [], [0]
        for key, run in itertools.groupby(adapters):
            keys.append(key)
            starts.append(starts[-1] + len([*run]))
            if head := self._resident[key].head:
                head(states[starts[-2] : starts[-1]], logits[starts[-2] : starts[-1]])
        self._head(states, logits, self._segments(keys, starts))

    def _segments(self, keys: list[str | None], starts: list[int]) -> Segments:
        both = upload([*starts, *map(self.slot, keys)], np.int32, self._kernels.device)
        longest = max(last - first for first, last in itertools.pairwise(starts))
        return Segments(both[: len(starts)], both[len(starts) :], longest)


def _bias_shift(bias: Tensor | None, scale: Tensor) -> Tensor | None:
    """DoRA scales a layer's weight, and not its bias."""
    return None if bias is None else bias.detach().to(scale) * (1 - scale)
