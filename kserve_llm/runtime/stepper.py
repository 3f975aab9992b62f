"""Run a batch through a network, by replaying a capture wherever the kernels have them."""

import bisect
import logging
from collections.abc import Callable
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
from kserve_llm.storage.model import one_line
from kserve_llm.types import BLOCK_SIZE

if TYPE_CHECKING:
    from kserve_llm.runtime.lora.adapters import Adapters

logger = logging.getLogger(__name__)

_KEPT_SHAPES = 128
_GRAPH_TOKENS = (1, 2, 4, 8, *range(16, 129, 8), *range(144, 257, 16), *range(288, 513, 32))
_DRAFT_ROWS = 16  # steps with drafts have graphs too, up to this many rows a sequence
_DRAFT_TOKENS = (2, 4, 8, 16, 32, 64, 128)


class _Capture:
    """The buffers that steps of one shape share, and their replay once it is recorded."""

    def __init__(self, shape: Shape, hidden: Tensor, buffers: InputBuffers) -> None:
        self.hidden = self.result = hidden[: shape.tokens]
        self.inputs = buffers.inputs(shape)
        self.replay: Callable[[], None] | None = None


class Stepper:
    """Runs the forward passes of one allocation of the network, and owns their buffers."""

    def __init__(
        self,
        network: Network,
        kernels: Kernels,
        adapters: "Adapters | None",
        *,
        blocks: int,
        max_tokens: int,
        max_sequences: int,
        max_model_len: int,
    ) -> None:
        network.allocate(blocks, max_tokens, max_model_len)
        self._network, self._kernels, self._adapters = network, kernels, adapters
        self._blocks, self._max_tokens, self._max_sequences = blocks, max_tokens, max_sequences
        self._buffers = InputBuffers(max_tokens, max_sequences, max_model_len, kernels.device)
        self._hidden = torch.zeros(
            max_tokens, network.hidden_size, dtype=kernels.activation_dtype, device=kernels.device
        )
        self._recent: LRUCache[Shape, _Capture] = LRUCache(_KEPT_SHAPES)
        self._captures_recent = False
        self._graphs: dict[Shape, _Capture] = {}
        self._decode_shapes: list[Shape] = []
        self._draft_shapes: list[Shape] = []

    def start_capturing(self, rank: Rank) -> None:
        """Graphs are costly to make, so a few padded shapes are made now. A CPU's tapes are made as shapes come."""
        kernels = self._kernels
        if self._network.path != "fused" or not rank.all_reduce_min(kernels.captures, kernels.device):
            return
        if not kernels.name.startswith("triton"):
            self._captures_recent = rank.count == 1  # a tape cannot hold an all-reduce
            return
        try:
            fault = self._capture_graphs()
        except RuntimeError as error:
            fault = one_line(error)
        if not rank.all_reduce_min(fault is None, kernels.device):
            logger.warning("CUDA GRAPHS ARE OFF, so decoding is slower: %s", fault or "they failed on another rank")
            self._graphs, self._decode_shapes, self._draft_shapes = {}, [], []

    def forward(self, batch: Batch) -> Tensor:
        shape, capture = self._choose(batch)
        slots = [self._adapters.slot(key) for key in batch.adapters] if self._adapters else -1
        self._buffers.fill(batch, slots, shape)
        if self._captures_recent and capture.replay is None:  # recording costs no more than the calls of a plain run
            self._record(capture, batch)
        states = self._run(capture, batch, capture.replay)
        scored = len(batch.scored_rows)
        if scored == len(batch.tokens):
            return states[:scored]
        return states.index_select(0, self._buffers.scored_rows[:scored])

    def _choose(self, batch: Batch) -> tuple[Shape, _Capture]:
        count, sequences = len(batch.tokens), len(batch.context_lens)
        max_rows = count - sequences + 1  # a bound will do for a tape, and lets more steps share it
        if max_rows > 1 and not self._captures_recent:
            max_rows = int(np.diff(batch.starts).max())
        padded = self._decode_shapes if max_rows == 1 else self._draft_shapes if max_rows <= _DRAFT_ROWS else []
        if padded and count <= padded[-1].tokens:
            shape = padded[bisect.bisect_left(padded, (count,))]
            return shape, self._graphs[shape]
        shape = Shape(count, sequences, max_rows)
        if shape not in self._recent:
            self._recent[shape] = _Capture(shape, self._hidden, self._buffers)
        return shape, self._recent[shape]

    def _run(self, capture: _Capture, batch: Batch, replay: Callable[[], None] | None) -> Tensor:
        self._network.embed(capture.inputs.tokens, capture.hidden)
        if self._adapters:
            count = len(batch.tokens)
            self._adapters.adjust_embeddings(batch, capture.inputs.tokens[:count], capture.hidden[:count])
        if replay is None:
            return self._network.run(capture.hidden, capture.inputs, batch)
        replay()
        return capture.result

    def _record(self, capture: _Capture, batch: Batch) -> None:
        def run() -> None:
            capture.result = self._network.run(capture.hidden, capture.inputs, batch)

        capture.replay = self._kernels.capture(run)

    def _capture_graphs(self) -> str | None:
        """Returns what is wrong with them, if anything."""

        def shapes(sizes: tuple[int, ...], most: int, max_rows: int) -> list[Shape]:
            fitting = sorted({min(size, most) for size in sizes})
            return [Shape(size, min(size, self._max_sequences), max_rows) for size in fitting]

        self._decode_shapes = shapes(_GRAPH_TOKENS, min(self._max_sequences, self._max_tokens), 1)
        self._draft_shapes = shapes(_DRAFT_TOKENS, self._max_tokens, _DRAFT_ROWS)
        batch = probe_batch([1], self._blocks)
        for shape in sorted(self._decode_shapes + self._draft_shapes, reverse=True):  # the largest sizes the pool
            self._graphs[shape] = _Capture(shape, self._hidden, self._buffers)
            self._buffers.fill(batch, -1, shape)
            self._record(self._graphs[shape], batch)

        # Other inputs than the capture saw, so that a graph which froze one of them is caught.
        most = min(3, self._max_tokens)
        decoding, drafting = [1] * min(most, self._max_sequences, self._blocks), [most]
        same = [self._replays_faithfully(lengths) for lengths in (decoding, drafting)]  # all ranks run both
        return None if all(same) else "a replay differs from a plain run"

    def _replays_faithfully(self, lengths: list[int]) -> bool:
        batch = probe_batch(lengths, self._blocks, first_token=self._network.vocab_size // 2)
        shape, capture = self._choose(batch)
        self._buffers.fill(batch, -1, shape)
        replayed, plain = (
            self._run(capture, batch, way)[: sum(lengths)].float().clone() for way in (capture.replay, None)
        )
        return bool((replayed - plain).norm() <= 0.01 * plain.norm())


def probe_batch(lengths: list[int], blocks: int, first_token: int = 0) -> Batch:
    """Made-up prompts, for a start-up check. They write to the cache, so they come before any real step."""
    entries, width = [], -(-max(lengths) // BLOCK_SIZE)
    for index, length in enumerate(lengths):
        tokens = [first_token + (index + position) % 3 for position in range(length)]
        table = [(index * width + block) % blocks for block in range(width)]
        entries.append(BatchEntry(-1 - index, tokens, 0, table, [length - 1]))
    return Batch.build(entries)
