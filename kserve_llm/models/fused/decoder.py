"""The fused decoder: every model of the Llama shape, written once over the kernels."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from kserve_llm.models.batch import Batch
from kserve_llm.models.fused.feed_forward import ExpertsBesideMLP, GatedMLP, RoutedMLP
from kserve_llm.models.fused.latent import LatentAttention
from kserve_llm.models.fused.layer_ends import LayerEnds
from kserve_llm.models.fused.layers import Attention
from kserve_llm.models.fused.paging import Paging
from kserve_llm.models.fused.part import PagedMixer, Part
from kserve_llm.models.fused.reader import LayerReader
from kserve_llm.models.fused.recurrent import GatedDelta, Mamba2, ShortConvolution
from kserve_llm.models.fused.sizer import Sizer
from kserve_llm.models.network import Inputs, Network
from kserve_llm.types import CacheGroup

PARTS: dict[str, type[Part]] = {  # by the names that families give them
    "attention": Attention,
    "gated_delta": GatedDelta,
    "mamba2": Mamba2,
    "short_convolution": ShortConvolution,
    "latent_attention": LatentAttention,
    "gated_mlp": GatedMLP,
    "experts": RoutedMLP,
    "experts_beside_mlp": ExpertsBesideMLP,
}


def fused_bytes(sizer: Sizer) -> int:
    """What one rank's matrices will take. Norms and biases add about a thousandth."""
    layers = enumerate(sizer.model.parts)
    parts = sum(PARTS[name].weight_bytes(sizer, at) for at, own in layers for name in own)
    return sizer.embedding_and_head() + parts + LayerEnds.weight_bytes(sizer)


def fused_cache(reader: LayerReader, longest: int, itemsize: int) -> tuple[tuple[CacheGroup, ...], int]:
    """The cache groups and a recurrent state's bytes, from the mixers alone."""
    mixers = [PARTS[own[0]](reader, index) for index, own in enumerate(reader.model.parts)]
    return _paged(mixers, longest)[0].groups(itemsize), _state_bytes(mixers)


def _paged(mixers: list[Part], longest: int) -> tuple[Paging, dict[PagedMixer, int]]:
    """The cache's layout, and each paged mixer's place among the layers that have a cache."""
    paged = {index: part for index, part in enumerate(mixers) if isinstance(part, PagedMixer)}
    owners = [index for index, part in paged.items() if part.source is None]
    places = {part: owners.index(index if part.source is None else part.source) for index, part in paged.items()}
    return Paging([paged[index].past for index in owners], longest), places


def _state_bytes(parts: list[Part]) -> int:
    return sum(math.prod(shape) * dtype.itemsize for part in parts for shape, dtype in part.state_shapes)


class Decoder(Network):
    """A stack of layers, each a mixer and a feed-forward that add their results to the residual."""

    path = "fused"
    head_name = "lm_head"

    def __init__(self, reader: LayerReader, progress: Callable[[str], None], longest: int) -> None:
        """Windows that are shorter than `longest` give back their blocks."""
        model, family = reader.model, reader.model.family
        self._model, self._kernels, self._rank = model, reader.kernels, reader.rank
        self._embedding, self.head = reader.embedding_and_head()
        self._parts: list[Part] = []
        self._input_norms: list[Tensor] = []
        self._output_norms: list[Tensor] = []
        for index in range(model.depth):
            if index and index % max(8, model.depth // 4) == 0:
                progress(f"Read {index} of {model.depth} layers")
            self._parts += [PARTS[name](reader, index) for name in model.parts[index]]
            self._input_norms += [reader.norm(f"layers.{index}.{name}") for name in family.input_norms]
            self._output_norms += [reader.norm(f"layers.{index}.{name}") for name in family.output_norms]
        self._input_norms.append(reader.norm(family.final_norm) / model.logit_divisor)  # the head's
        self._ends = LayerEnds(reader) if family.layer_ends else None
        self._paging, self._attentions = _paged(self._parts[::2], longest)
        self.state_bytes = _state_bytes(self._parts)

        self.targets, self.weight_bytes = reader.targets, reader.nbytes
        self.vocab_size, self.hidden_size = model.vocab_size, model.hidden_size
        self.rope_switch = next((rope.switch for rope in model.ropes if rope), None)
        self.embedding_name = f"{family.body}.embed_tokens"
        self.embedding_scale = model.embedding_scale
        self.embedding_rounding = self._embedding.format.rounding
        self.logit_cap = model.setting(family.logit_cap)

    def cache_groups(self) -> tuple[CacheGroup, ...]:
        return self._paging.groups(self._kernels.cache_dtype.itemsize)

    def allocate(self, blocks: int, max_tokens: int, max_model_len: int) -> None:
        kernels = self._kernels

        def new(width: int, dtype: torch.dtype | None = None, rows: int = max_tokens) -> Tensor:
            return torch.empty(rows, width, dtype=dtype or kernels.activation_dtype, device=kernels.device)

        self._buffers: list[list[Tensor]] = []  # freed first, so that the old and the new never add up
        self._x = new(self.hidden_size)
        kinds = [
            (type(part), *((row.shape, row.dtype) for row in part.new_buffers(partial(new, rows=1))))
            for part in self._parts
        ]
        sharing = dict(zip(kinds, self._parts, strict=True))
        self._buffers = [part.new_buffers(new) for part in sharing.values()]
        self._buffers_of = [list(sharing).index(kind) for kind in kinds]
        lengths = {rope: max_model_len + max_tokens * bool(rope.sections) for rope in set(self._model.ropes) if rope}
        self._tables = tables = {rope: rope.table(length, kernels.device) for rope, length in lengths.items()}
        self._first_spare_row = max_model_len  # of those tables, for `set_positions`
        caches = self._paging.allocate(kernels, blocks)
        for part, place in self._attentions.items():
            part.group, part.cache = self._paging.group_of[place], caches[place]
            part.rope_table = tables[part.rope] if part.rope else None
        if self._ends:
            self._ends.allocate(new)

    def allocate_states(self, rows: int) -> None:
        for part in self._parts:
            part.states = [self._kernels.new_states(rows, shape, dtype) for shape, dtype in part.state_shapes]

    def embed(self, tokens: Tensor, out: Tensor) -> None:
        self._embedding.rows(tokens, out)
        if self.embedding_scale != 1:
            out.mul_(self.embedding_scale)

    def set_positions(self, first_row: int, positions: Tensor) -> None:
        first = self._first_spare_row + first_row
        for rope, table in self._tables.items():
            table[first : first + positions.shape[1]] = rope.mixed_rows(table, positions)

    def run(self, hidden: Tensor, inputs: Inputs, batch: Batch) -> Tensor:
        kernels, eps, x = self._kernels, self._model.norm_eps, self._x[: len(hidden)]
        buffers = [[buffer[: len(x)] for buffer in own] for own in self._buffers]
        inputs = replace(inputs, residual=hidden)
        if self._ends:
            self._ends.start(hidden, inputs)
        kernels.rms_norm(hidden, self._input_norms[0], eps, x)
        for index, part in enumerate(self._parts):
            part(x, inputs, buffers[self._buffers_of[index]])
            self._rank.all_reduce(x)
            if self._output_norms:
                kernels.rms_norm(x, self._output_norms[index], eps, x)
            if inputs.image_rows is not None and index % 2 and index // 2 < len(inputs.deepstack):
                x.index_add_(0, inputs.image_rows, inputs.deepstack[index // 2])
            if self._ends and index % 2:
                self._ends(index // 2, x, hidden, inputs)
                kernels.rms_norm(hidden, self._input_norms[index + 1], eps, x)
            else:
                kernels.rms_norm(x, self._input_norms[index + 1], eps, x, residual=hidden)
        return x
