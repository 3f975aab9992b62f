"""A step's integers on the device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kserve_llm.kernels.base import Layout, Segments
from kserve_llm.models.batch import Batch, Ints
from kserve_llm.models.network import Inputs
from kserve_llm.types import BLOCK_SIZE


class Shape(NamedTuple):
    """The size of a step as the kernels see it, padding included."""

    tokens: int
    sequences: int
    max_rows: int


class InputBuffers:
    """Buffers that stay where they are, as a capture needs, and that one copy fills."""

    def __init__(self, max_tokens: int, max_sequences: int, max_model_len: int, device: torch.device) -> None:
        self._max_model_len = max_model_len
        width = -(-max_model_len // BLOCK_SIZE)
        # Block tables come last and go up unpadded, so the copy is no longer than this step needs.
        sizes = [max_tokens] * 5 + [max_sequences + 1, max_sequences, max_sequences, max_sequences * width]
        sizes = [-(-size // 16) * 16 for size in sizes]  # kernels are compiled for aligned pointers
        self._fixed_size = sum(sizes[:-1])
        self._all = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        parts = torch.split(self._all, sizes)
        self._tokens, self._positions, self._rope_rows, self._cache_slots, self.scored_rows = parts[:5]
        self._starts, self._context_lens, self._adapter_slots, self._packed_tables = parts[5:]
        self._tables = torch.zeros(max_sequences, width, dtype=torch.int32, device=device)
        # The host runs a step ahead of a GPU, so it fills one buffer while the other may still be on its way.
        self._staging = [_StagingBuffer(self._all, sizes) for _ in range(2 if device.type == "cuda" else 1)]

    def fill(self, batch: Batch, adapter_slots: list[int] | int, shape: Shape) -> None:
        self._staging.reverse()
        staging = self._staging[0]
        tokens, positions, rope_rows, cache_slots, scored_rows, starts, context_lens, slots, tables = staging.arrays()
        count, sequences = len(batch.tokens), len(batch.context_lens)
        tokens[:count] = batch.tokens
        positions[:count] = rope_rows[:count] = batch.positions
        if batch.long_rope.any():
            rope_rows[:count] += np.repeat(batch.long_rope, np.diff(batch.starts)) * np.int32(self._max_model_len)
        cache_slots[:count] = batch.cache_slots
        scored_rows[: len(batch.scored_rows)] = batch.scored_rows
        starts[: sequences + 1] = batch.starts
        context_lens[:sequences] = batch.context_lens
        slots[:sequences] = adapter_slots
        if (count, sequences) != shape[:2]:
            rows, spare = slice(count, shape.tokens), slice(sequences, shape.sequences)
            tokens[rows] = positions[rows] = rope_rows[rows] = context_lens[spare] = 0
            cache_slots[rows] = slots[spare] = -1
            starts[sequences : shape.sequences + 1] = count
        used = batch.block_tables[:, : self._tables.shape[1]]  # a sequence may hold a block ahead of its tokens
        tables[: used.size] = used.ravel()

        staging.upload(self._fixed_size + used.size)
        self._tables[:sequences, : used.shape[1]] = self._packed_tables[: used.size].view(used.shape)
        if batch.sampled is not None and batch.tokens.min() < 0:
            given = self._tokens[:count]
            given.copy_(torch.where(given < 0, batch.sampled[(-1 - given).clamp_(min=0)], given))

    def inputs(self, shape: Shape) -> Inputs:
        tokens, sequences = slice(shape.tokens), slice(shape.sequences)
        segments = Segments(self._starts[: shape.sequences + 1], self._adapter_slots[sequences], shape.max_rows)
        layout = Layout(segments, self._cache_slots[tokens], self._context_lens[sequences], self._tables[sequences])
        return Inputs(self._tokens[tokens], self._positions[tokens], self._rope_rows[tokens], layout)


class _StagingBuffer:
    """Host memory to write a step into. On a CPU that is the buffer itself."""

    def __init__(self, target: Tensor, sizes: list[int]) -> None:
        self._target = target
        self._host = torch.zeros(len(target), dtype=torch.int32, pin_memory=True) if target.is_cuda else target
        self._arrays = [part.numpy() for part in self._host.split(sizes)]
        self._copied = torch.cuda.Event() if target.is_cuda else None

    def arrays(self) -> list[Ints]:
        if self._copied is not None:
            self._copied.synchronize()  # of two steps ago, so it is long done
        return self._arrays

    def upload(self, size: int) -> None:
        if self._copied is not None:
            self._target[:size].copy_(self._host[:size], non_blocking=True)
            self._copied.record()
