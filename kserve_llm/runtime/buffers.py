"""A step's integers on the device. The host sends what has changed, and the device derives the rest."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kserve_llm.kernels.base import Layout, Segments
from kserve_llm.kernels.sampling import max_sampled_rows
from kserve_llm.models.batch import Batch
from kserve_llm.models.network import Inputs
from kserve_llm.runtime.upload import UploadBuffer, upload
from kserve_llm.types import BLOCK_SIZE

_PER_TOKEN = ("tokens", "positions", "rope_rows", "token_sources", "table_starts", "scored_rows", "cells", "blocks")
_PER_SEQUENCE = ("starts", "context_lens", "sources", "slots", "adapter_slots")


class Shape(NamedTuple):
    """The size of a step as the kernels see it, padding included."""

    tokens: int
    sequences: int
    max_rows: int


class InputBuffers:
    """The forward pass's inputs, in buffers that stay where they are, and the running sequences' block tables."""

    def __init__(self, max_tokens: int, max_sequences: int, max_model_len: int, device: torch.device) -> None:
        def integers(*shape: int, value: int = 0) -> Tensor:
            return torch.full(shape, value, dtype=torch.int32, device=device)

        self._max_model_len, self._width = max_model_len, -(-max_model_len // BLOCK_SIZE)
        sizes = dict.fromkeys(_PER_TOKEN, max_tokens) | dict.fromkeys(_PER_SEQUENCE, max_sequences + 1)
        parts = {name: (torch.int32, (size,)) for name, size in sizes.items()}
        self._upload = UploadBuffer(device, embedded=(torch.bool, (1,)), **parts)
        self.scored_rows, self.embedded = self._upload.tensors["scored_rows"], self._upload.tensors["embedded"]
        self._derived = [integers(max_tokens) for _ in range(4)]
        self._context_lens, self._batch_tables = integers(max_sequences), integers(max_sequences, self._width)

        # Each has one row to spare, which never changes: padding has no block, and a known token moves nothing.
        self._padding_slot, self._no_source = max_sequences, max_sampled_rows(max_sequences)
        self._tables = integers(self._padding_slot + 1, self._width, value=-1)
        self.sampled = integers(self._no_source + 1, 2)

    def fill(self, batch: Batch, adapter_slots: list[int] | int, shape: Shape, embedded: bool = False) -> None:
        """With `embedded`, a graph keeps the embeddings that it finds, and does not make its own."""
        counts, first_tokens = np.diff(batch.starts), batch.tokens[batch.starts[:-1]]
        sources = np.where(first_tokens < 0, -1 - first_tokens, self._no_source)
        padding_cell = self._padding_slot * self._width
        # Blocks past the longest context are never read.
        slots, indexes, blocks = batch.table_updates[batch.table_updates[:, 1] < self._width].T
        cells = slots * self._width + indexes
        if len(cells) > shape.tokens:  # more than a graph takes, as when a long prompt is admitted
            where, values = upload((cells, blocks), np.int32, self._tables.device)
            self._tables.view(-1).index_put_((where,), values)
            cells, blocks = cells[:0], blocks[:0]

        arrays = self._upload.begin()
        arrays["embedded"][0] = embedded
        tokens, sequences = shape.tokens, shape.sequences
        for name, values, size, padding in (
            ("tokens", batch.tokens, tokens, 0),
            ("positions", batch.positions, tokens, 0),
            ("rope_rows", batch.positions + np.repeat(batch.long_rope, counts) * self._max_model_len, tokens, 0),
            ("token_sources", np.repeat(sources, counts), tokens, self._no_source),
            ("table_starts", np.repeat(batch.slots * self._width, counts), tokens, padding_cell),
            ("scored_rows", batch.scored_rows, tokens, 0),
            ("cells", cells, tokens, padding_cell),
            ("blocks", blocks, tokens, -1),
            ("starts", batch.starts, sequences + 1, len(batch.tokens)),
            ("context_lens", batch.context_lens, sequences, 0),
            ("sources", sources, sequences, self._no_source),
            ("slots", batch.slots, sequences, self._padding_slot),
            ("adapter_slots", np.broadcast_to(adapter_slots, len(counts)), sequences, -1),
        ):
            arrays[name][: len(values)] = values
            arrays[name][len(values) : size] = padding
        self._upload.send()

    def inputs(self, shape: Shape) -> tuple[Inputs, Callable[[], None]]:
        """The inputs of a step of this shape, and the work that derives them after each `fill`. It may be repeated."""
        given = {name: self._upload.tensors[name][: shape.tokens] for name in _PER_TOKEN}
        given |= {name: self._upload.tensors[name][: shape.sequences] for name in _PER_SEQUENCE}
        tokens, positions, rope_rows, cache_slots = (buffer[: shape.tokens] for buffer in self._derived)
        context_lens, tables = self._context_lens[: shape.sequences], self._batch_tables[: shape.sequences]
        cells, (last_tokens, accepted) = self._tables.view(-1), self.sampled.T

        def derive() -> None:
            sources = given["token_sources"]
            torch.where(given["tokens"] < 0, last_tokens.index_select(0, sources), given["tokens"], out=tokens)
            shifts = accepted.index_select(0, sources)
            torch.add(given["positions"], shifts, out=positions)
            torch.add(given["rope_rows"], shifts, out=rope_rows)
            torch.add(given["context_lens"], accepted.index_select(0, given["sources"]), out=context_lens)
            cells.index_put_((given["cells"],), given["blocks"])
            torch.index_select(self._tables, 0, given["slots"], out=tables)
            blocks = cells.index_select(0, given["table_starts"] + positions // BLOCK_SIZE)
            torch.add(positions % BLOCK_SIZE, blocks, alpha=BLOCK_SIZE, out=cache_slots).clamp_(min=-1)

        starts = self._upload.tensors["starts"][: shape.sequences + 1]
        layout = Layout(Segments(starts, given["adapter_slots"], shape.max_rows), cache_slots, context_lens, tables)
        return Inputs(tokens, positions, rope_rows, layout), derive
