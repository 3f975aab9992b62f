"""Run a batch through a network, by replaying a capture wherever the kernels have them."""

import bisect
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from kserve_llm.kernels.reference import Kernels
from kserve_llm.models.batch import Batch
from kserve_llm.models.network import Inputs, Network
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


class _Plan:
    """What steps of one shape share."""

    def __init__(self, hidden: Tensor, inputs: Inputs) -> None:
        self.hidden, self.inputs = hidden, inputs
        self.result = hidden
        self.replay: Callable[[], None] | None = None


class Stepper:
    """Owns the buffers of one allocation of the network."""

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
        self._recent: dict[Shape, _Plan] = {}  # the least recently used first
        self._captures_recent = False
        self._graphs: dict[Shape, _Plan] = {}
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
        shape, plan = self._plan(batch)
        slots = [self._adapters.slot(key) for key in batch.adapters] if self._adapters else -1
        self._buffers.fill(batch, slots, shape)
        if self._captures_recent and plan.replay is None:  # recording costs no more than the calls of a plain run
            self._capture(plan, batch)
        states = self._run(plan, batch, plan.replay)
        scored = len(batch.scored_rows)
        if scored == len(batch.tokens):
            return states[:scored]
        return states.index_select(0, self._buffers.scored_rows(scored))

    def _plan(self, batch: Batch) -> tuple[Shape, _Plan]:
        count, sequences = len(batch.tokens), len(batch.context_lens)
        max_rows = count - sequences + 1  # a bound will do for a tape, and lets more steps share it
        if max_rows > 1 and not self._captures_recent:
            max_rows = int(np.diff(batch.starts).max())
        padded = self._decode_shapes if max_rows == 1 else self._draft_shapes if max_rows <= _DRAFT_ROWS else []
        if padded and count <= padded[-1].tokens:
            shape = padded[bisect.bisect_left(padded, (count,))]
            return shape, self._graphs[shape]
        shape = Shape(count, sequences, max_rows)
        plan = self._recent[shape] = self._recent.pop(shape) if shape in self._recent else self._new_plan(shape)
        if len(self._recent) > _KEPT_SHAPES:
            del self._recent[next(iter(self._recent))]
        return shape, plan

    def _run(self, plan: _Plan, batch: Batch, replay: Callable[[], None] | None) -> Tensor:
        self._network.embed(plan.inputs.tokens, plan.hidden)
        if self._adapters:
            count = len(batch.tokens)
            self._adapters.adjust_embeddings(batch, plan.inputs.tokens[:count], plan.hidden[:count])
        if replay is None:
            return self._network.run(plan.hidden, plan.inputs, batch)
        replay()
        return plan.result

    def _new_plan(self, shape: Shape) -> _Plan:
        return _Plan(self._hidden[: shape.tokens], self._buffers.inputs(shape))

    def _capture(self, plan: _Plan, batch: Batch) -> None:
        def run() -> None:
            plan.result = self._network.run(plan.hidden, plan.inputs, batch)

        plan.replay = self._kernels.capture(run)

    def _capture_graphs(self) -> str | None:
        """Returns what is wrong with them, if anything."""

        def shapes(sizes: tuple[int, ...], most: int, max_rows: int) -> list[Shape]:
            fitting = sorted({min(size, most) for size in sizes})
            return [Shape(size, min(size, self._max_sequences), max_rows) for size in fitting]

        self._decode_shapes = shapes(_GRAPH_TOKENS, min(self._max_sequences, self._max_tokens), 1)
        self._draft_shapes = shapes(_DRAFT_TOKENS, self._max_tokens, _DRAFT_ROWS)
        batch = probe_batch([1], self._blocks)
        for shape in sorted(self._decode_shapes + self._draft_shapes, reverse=True):  # the largest sizes the pool
            self._graphs[shape] = self._new_plan(shape)
            self._buffers.fill(batch, -1, shape)
            self._capture(self._graphs[shape], batch)

        # Other inputs than the capture saw, so that a graph which froze one of them is caught.
        most = min(3, self._max_tokens)
        decoding, drafting = [1] * min(most, self._max_sequences, self._blocks), [most]
        same = [self._replays_faithfully(lengths) for lengths in (decoding, drafting)]  # all ranks run both
        return None if all(same) else "a replay differs from a plain run"

    def _replays_faithfully(self, lengths: list[int]) -> bool:
        batch = probe_batch(lengths, self._blocks, first_token=self._network.vocab_size // 2)
        shape, plan = self._plan(batch)
        self._buffers.fill(batch, -1, shape)
        replayed, plain = (self._run(plan, batch, way)[: sum(lengths)].float().clone() for way in (plan.replay, None))
        return bool((replayed - plain).norm() <= 0.01 * plain.norm())


def probe_batch(lengths: list[int], blocks: int, first_token: int = 0) -> Batch:
    """Made-up prompts, for a start-up check. They write to the cache, so they come before any real step."""
    sequences = len(lengths)
    positions = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])
    owners = np.repeat(np.arange(sequences), lengths)
    width = -(-max(lengths) // BLOCK_SIZE)
    tables = np.arange(sequences * width, dtype=np.int32).reshape(sequences, width) % blocks
    starts = np.cumsum([0, *lengths], dtype=np.int32)
    return Batch(
        tokens=(first_token + (owners + positions) % 3).astype(np.int32),
        positions=positions,
        cache_slots=tables[owners, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE,
        starts=starts,
        context_lens=np.array(lengths, dtype=np.int32),
        block_tables=tables,
        long_rope=np.zeros(sequences, dtype=np.bool_),
        sequence_ids=[-1 - index for index in range(sequences)],
        adapters=[None] * sequences,
        scored_rows=starts[1:] - 1,
    )
