"""Run a batch through a network, by replaying a capture wherever the kernels have them."""

import bisect
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from kserve_llm.kernels.reference import Kernels
from kserve_llm.models.batch import Batch, BatchEntry
from kserve_llm.models.network import Network
from kserve_llm.models.ranks import Rank
from kserve_llm.runtime.buffers import InputBuffers, Shape
from kserve_llm.runtime.graphs import Run, capture_graphs
from kserve_llm.runtime.images import embed_images
from kserve_llm.types import blocks_for

if TYPE_CHECKING:
    from kserve_llm.runtime.lora.adapters import Adapters

_KEPT_SHAPES = 128
# The sizes that steps are padded to for a graph: those with one token a sequence, and those with drafts or prompts.
_DECODE_TOKENS = (1, 2, 4, 8, *range(16, 129, 8), *range(144, 257, 16), *range(288, 513, 32))
_MIXED_TOKENS = (2, 4, 8, 16, 24, 32, 48, *range(64, 513, 32))


class _Views:
    """The parts of the buffers that steps of one shape use, and on a CPU their tape once it is recorded."""

    def __init__(self, shape: Shape, hidden: Tensor, buffers: InputBuffers) -> None:
        self.hidden = self.result = hidden[: shape.tokens]
        self.inputs, self.derive_inputs = buffers.inputs(shape)
        self.tape: Run | None = None


class Stepper:
    """Runs the forward passes of one allocation of the network, and owns their buffers."""

    def __init__(
        self,
        network: Network,
        kernels: Kernels,
        adapters: "Adapters | None",
        *,
        blocks: int,
        state_rows: int,
        max_tokens: int,
        max_sequences: int,
        max_model_len: int,
    ) -> None:
        network.allocate(blocks, max_tokens, max_model_len)
        network.allocate_states(state_rows)
        groups, recurrent = network.cache_groups(), network.state_bytes > 0
        self._groups = len(groups)
        self._network, self.kernels, self._adapters = network, kernels, adapters
        self._blocks, self._max_tokens, self._max_sequences = blocks, max_tokens, max_sequences
        self._buffers = InputBuffers(max_tokens, max_sequences, max_model_len, groups, recurrent, kernels.device)
        self._hidden = torch.zeros(
            max_tokens, network.hidden_size, dtype=kernels.activation_dtype, device=kernels.device
        )
        self._recent: LRUCache[Shape, _Views] = LRUCache(_KEPT_SHAPES)
        self._records_tapes = False
        self._graphs: dict[Shape, Run] = {}
        self._decode_shapes = self._padded(_DECODE_TOKENS, min(max_sequences, max_tokens), mixed=False)
        self._mixed_shapes = self._padded(_MIXED_TOKENS, max_tokens, mixed=True)
        self.sampled = self._buffers.sampled
        self.graph_states: Tensor | None = None  # where every graph leaves its scored rows

    def start_capturing(self, rank: Rank) -> None:
        """Graphs are costly to make, so a few padded shapes are made now. A CPU's tapes are made as shapes come."""
        kernels = self.kernels
        if self._network.path != "fused" or not rank.all_reduce_min(kernels.captures, kernels.device):
            return
        if not kernels.name.startswith("triton"):
            self._records_tapes = rank.count == 1  # a tape cannot hold an all-reduce
            return
        shapes = sorted({*self._decode_shapes, *self._mixed_shapes}, reverse=True)
        self.graph_states = torch.zeros_like(self._hidden[: shapes[0].tokens])
        self._graphs = capture_graphs(kernels, "the model", shapes, self._prepare_graph, self._replays_faithfully, rank)
        if not self._graphs:
            self.graph_states = None

    def forward(self, batch: Batch) -> Tensor:
        graphs = {} if batch.images else self._graphs
        return self._forward(batch, self._choose_shape(batch, padded=bool(graphs)), graphs)

    def _forward(self, batch: Batch, shape: Shape, graphs: dict[Shape, Run]) -> Tensor:
        adapters, scored = self._adapters, len(batch.scored_rows)
        embeds = adapters is not None and adapters.changes_embeddings(batch.adapters)
        self._buffers.fill(batch, [adapters.slot(key) for key in batch.adapters] if adapters else [], shape, embeds)
        if shape in graphs and self.graph_states is not None:
            if embeds:
                self._embed(self._views(shape), batch)
            graphs[shape]()
            return self.graph_states[:scored]
        views = self._views(shape)
        taped = self._records_tapes and not batch.images
        states = self._run_tape(views, batch) if taped else self._run_plainly(views, batch)
        return states if scored == len(states) else states.index_select(0, self._buffers.scored_rows[:scored])

    def _padded(self, sizes: tuple[int, ...], most: int, *, mixed: bool) -> list[Shape]:
        fitting = sorted({min(size, most) for size in sizes})
        return [Shape(size, min(size, self._max_sequences), size if mixed else 1) for size in fitting]

    def _choose_shape(self, batch: Batch, padded: bool) -> Shape:
        count, sequences = len(batch.tokens), len(batch.context_lens)
        shapes = self._decode_shapes if count == sequences else self._mixed_shapes
        if padded and count <= shapes[-1].tokens:
            return shapes[bisect.bisect_left(shapes, (count,))]
        # A bound on a sequence's rows will do for a tape, and lets more steps share it.
        max_rows = count - sequences + 1 if self._records_tapes else int(np.diff(batch.starts).max())
        return Shape(count, sequences, max_rows)

    def _views(self, shape: Shape) -> _Views:
        if shape not in self._recent:
            self._recent[shape] = _Views(shape, self._hidden, self._buffers)
        return self._recent[shape]

    def _embed(self, views: _Views, batch: Batch) -> None:
        views.derive_inputs()
        self._network.embed(views.inputs.tokens, views.hidden)
        if self._adapters:
            count = len(batch.tokens)
            self._adapters.adjust_embeddings(batch, views.inputs.tokens[:count], views.hidden[:count])

    def _run_plainly(self, views: _Views, batch: Batch) -> Tensor:
        self._embed(views, batch)
        inputs = embed_images(self._network, batch, views.hidden, views.inputs) if batch.images else views.inputs
        return self._network.run(views.hidden, inputs, batch)

    def _run_tape(self, views: _Views, batch: Batch) -> Tensor:
        def run() -> None:
            views.result = self._network.run(views.hidden, views.inputs, batch)

        if views.tape is None:  # recording costs no more than the calls of a plain run, but it may be one
            views.derive_inputs()
            views.tape = self.kernels.capture(run)
        self._embed(views, batch)
        views.tape()
        return views.result

    def _prepare_graph(self, shape: Shape) -> Run:
        """A graph holds the whole pass, from the integers that the host sent to the scored rows' states."""
        network, buffers, views, states = self._network, self._buffers, self._views(shape), self.graph_states
        assert states is not None
        batch = probe_batch([1], self._blocks, self._groups)
        buffers.fill(batch, [], shape)

        def run() -> None:
            views.derive_inputs()
            if self._adapters:  # one that changes the embeddings has done so before the replay
                plain = torch.empty_like(views.hidden)
                network.embed(views.inputs.tokens, plain)
                torch.where(buffers.embedded, views.hidden, plain, out=views.hidden)
            else:
                network.embed(views.inputs.tokens, views.hidden)
            result = network.run(views.hidden, views.inputs, batch)
            torch.index_select(result, 0, buffers.scored_rows[: shape.tokens], out=states[: shape.tokens])

        return run

    def _replays_faithfully(self, graphs: dict[Shape, Run]) -> bool:
        """On other inputs than the capture saw, so that a graph which froze one of them is caught."""
        most, token, same = min(3, self._max_tokens), self._network.vocab_size // 2, []
        prompt = probe_batch([most], self._blocks, self._groups, token)
        count = min(most, self._max_sequences, self._blocks // self._groups)
        streams = probe_batch([1] * count, self._blocks, self._groups, token)
        prompt = replace(prompt, state_writes=np.array([[most - 1, 0]], np.int32))
        streams = replace(streams, state_reads=np.array([[0, most - 1, 0]], np.int32))
        streams.tokens[0] = -1  # it runs ahead, behind a draft that reaches the prompt's last position
        self.sampled[0].copy_(torch.tensor([token, most - 1]))
        for batch in (prompt, streams):  # every rank must run both
            shape = self._choose_shape(batch, padded=True)
            replayed, plain = (self._forward(batch, shape, way).float().clone() for way in (graphs, {}))
            same.append(bool((replayed - plain).norm() <= 0.01 * plain.norm()))
        return all(same)


def probe_batch(lengths: list[int], blocks: int, groups: int, first_token: int = 0) -> Batch:
    """Made-up prompts, for a start-up check. They write to the cache, so they come before any real step."""
    entries, width = [], blocks_for(max(lengths)) * groups
    for index, length in enumerate(lengths):
        tokens = [first_token + (index + position) % 3 for position in range(length)]
        table = [(index * width + block) % blocks for block in range(width)]
        entries.append(BatchEntry(-1 - index, tokens, 0, table, [length - 1]))
    return Batch.build(entries)
