"""A step's integers on the device. The host sends what has changed, and the device derives the rest."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kserve_llm.kernels.base import Layout, Segments
from kserve_llm.kernels.recurrent import StateLayout
from kserve_llm.kernels.sampling import MAX_DRAFT, max_sampled_rows
from kserve_llm.models.batch import Batch
from kserve_llm.models.network import Inputs
from kserve_llm.runtime.upload import UploadBuffer, upload
from kserve_llm.types import BLOCK_SIZE, CacheGroup, blocks_for

_PER_TOKEN = ("tokens", "positions", "rope_rows", "token_sources", "table_starts", "scored_rows")
_PER_GROUP = ("cells", "blocks")  # and token
_PER_SEQUENCE = ("starts", "context_lens", "sources", "slots", "adapter_slots")


class Shape(NamedTuple):
    """The size of a step as the kernels see it, padding included."""

    tokens: int
    sequences: int
    max_rows: int


class InputBuffers:
    """The forward pass's inputs, in buffers that stay where they are, and the running sequences' block tables."""

    def __init__(
        self,
        max_tokens: int,
        max_sequences: int,
        max_model_len: int,
        groups: tuple[CacheGroup, ...],
        recurrent: bool,
        device: torch.device,
    ) -> None:
        def integers(*shape: int, value: int = 0) -> Tensor:
            return torch.full(shape, value, dtype=torch.int32, device=device)

        self._max_model_len, self._width = max_model_len, blocks_for(max_model_len)
        self._groups, self._strides = len(groups), np.array([group.stride for group in groups], np.int32)
        sizes = dict.fromkeys(_PER_TOKEN, max_tokens) | dict.fromkeys(_PER_SEQUENCE, max_sequences + 1)
        sizes |= dict.fromkeys(_PER_GROUP, max_tokens * self._groups)
        if recurrent:
            sizes |= {"state_writes": max_tokens, "state_choices": max_sequences * (MAX_DRAFT + 1)}
        parts = {name: (torch.int32, (size,)) for name, size in sizes.items()}
        self._upload = UploadBuffer(device, embedded=(torch.bool, (1,)), **parts)
        self.scored_rows, self.embedded = self._upload.tensors["scored_rows"], self._upload.tensors["embedded"]
        self._derived = [integers(max_tokens) for _ in range(3)]
        self._cache_slots, self._context_lens = integers(self._groups, max_tokens), integers(max_sequences)
        self._batch_tables = integers(max_sequences, self._groups, self._width)
        self._group_starts = torch.arange(self._groups, dtype=torch.int32, device=device)[:, None] * self._width
        self._state_reads = integers(max_sequences) if recurrent else None
        self._choice_starts = torch.arange(max_sequences, dtype=torch.int32, device=device) * (MAX_DRAFT + 1)

        # Each has one row to spare, which never changes: padding has no block, and a known token moves nothing.
        self._padding_slot, self._no_source = max_sequences, max_sampled_rows(max_sequences)
        self._tables = integers(self._padding_slot + 1, self._groups, self._width, value=-1)
        self.sampled = integers(self._no_source + 1, 2)

    def fill(self, batch: Batch, adapter_slots: list[int], shape: Shape, embedded: bool = False) -> None:
        """Empty `adapter_slots` mean the base model. With `embedded`, a graph keeps the embeddings that it finds."""
        counts, first_tokens = batch.starts[1:] - batch.starts[:-1], batch.tokens[batch.starts[:-1]]
        sources = np.where(first_tokens < 0, -1 - first_tokens, self._no_source)
        groups, slot_cells = self._groups, self._groups * self._width
        padding_cell = self._padding_slot * slot_cells
        # Blocks past the longest context are never read.
        slots, indexes, blocks = batch.table_updates[batch.table_updates[:, 1] < slot_cells].T
        cells = slots * slot_cells + indexes % groups * self._width + indexes // groups
        blocks = blocks * self._strides[indexes % groups]
        if len(cells) > shape.tokens * groups:  # more than a graph takes, as when a long prompt is admitted
            where, values = upload((cells, blocks), np.int32, self._tables.device)
            self._tables.view(-1).index_put_((where,), values)
            cells, blocks = cells[:0], blocks[:0]

        arrays = self._upload.begin()
        arrays["embedded"][0] = embedded
        tokens, sequences = shape.tokens, shape.sequences
        for name, values, size, padding in (
            ("tokens", batch.tokens, tokens, 0),
            ("positions", batch.positions, tokens, 0),
            ("rope_rows", batch.rope_rows(self._max_model_len), tokens, 0),
            ("token_sources", sources.repeat(counts), tokens, self._no_source),
            ("table_starts", (batch.slots * slot_cells).repeat(counts), tokens, padding_cell),
            ("scored_rows", batch.scored_rows, tokens, 0),
            ("cells", cells, tokens * groups, padding_cell),
            ("blocks", blocks, tokens * groups, -1),
            ("starts", batch.starts, sequences + 1, len(batch.tokens)),
            ("context_lens", batch.context_lens, sequences, 0),
            ("sources", sources, sequences, self._no_source),
            ("slots", batch.slots, sequences, self._padding_slot),
            ("adapter_slots", adapter_slots, sequences, -1),
        ):
            arrays[name][: len(values)] = values
            arrays[name][len(values) : size] = padding
        if self._state_reads is not None:
            choices, writes = arrays["state_choices"].reshape(-1, MAX_DRAFT + 1), arrays["state_writes"]
            choices[:sequences], writes[:tokens] = -1, -1
            choices[batch.state_reads[:, 0], batch.state_reads[:, 1]] = batch.state_reads[:, 2]
            writes[batch.state_writes[:, 0]] = batch.state_writes[:, 1]
        self._upload.send()

    def inputs(self, shape: Shape) -> tuple[Inputs, Callable[[], None]]:
        """The inputs of a step of this shape, and the work that derives them after each `fill`. It may be repeated."""
        given = {name: self._upload.tensors[name][: shape.tokens] for name in _PER_TOKEN}
        given |= {name: self._upload.tensors[name][: shape.sequences] for name in _PER_SEQUENCE}
        given |= {name: self._upload.tensors[name][: shape.tokens * self._groups] for name in _PER_GROUP}
        tokens, positions, rope_rows = (buffer[: shape.tokens] for buffer in self._derived)
        cache_slots = self._cache_slots[:, : shape.tokens]
        context_lens, tables = self._context_lens[: shape.sequences], self._batch_tables[: shape.sequences]
        starts = self._upload.tensors["starts"][: shape.sequences + 1]
        segments = Segments(starts, given["adapter_slots"], shape.max_rows)
        layouts = tuple(Layout(segments, cache_slots[at], context_lens, tables[:, at]) for at in range(self._groups))

        out = {"tokens": tokens, "positions": positions, "rope_rows": rope_rows, "cache_slots": cache_slots}
        out |= {"context_lens": context_lens, "tables": tables}
        given |= {"sampled": self.sampled, "tables": self._tables, "group_starts": self._group_starts}
        states = None
        if self._state_reads is not None:
            given["state_choices"] = self._upload.tensors["state_choices"]
            given["choice_starts"] = self._choice_starts[: shape.sequences]
            out["state_reads"] = self._state_reads[: shape.sequences]
            states = StateLayout(segments, out["state_reads"], self._upload.tensors["state_writes"][: shape.tokens])
        if tokens.is_cuda:
            derive = partial(_derive, torch, given, out)
        else:  # numpy's small calls cost a CPU a fraction of torch's
            derive = partial(_derive, np, *({name: part.numpy() for name, part in own.items()} for own in (given, out)))
        return Inputs(tokens, positions, rope_rows, layouts[0], layouts, states), derive


def _derive(library: Any, given: dict[str, Any], out: dict[str, Any]) -> None:
    """Fill in pending tokens, move their sequences on by the accepted drafts, and look up the blocks and states."""
    take: Any = np.ndarray.take if library is np else _take
    (last_tokens, accepted), cells = given["sampled"].T, given["tables"].reshape(-1)
    sources, positions = given["token_sources"], out["positions"]
    out["tokens"][:] = library.where(given["tokens"] < 0, take(last_tokens, sources), given["tokens"])
    shifts = take(accepted, sources)
    library.add(given["positions"], shifts, out=positions)
    library.add(given["rope_rows"], shifts, out=out["rope_rows"])
    moves = take(accepted, given["sources"])
    library.add(given["context_lens"], moves, out=out["context_lens"])
    if "state_reads" in out:
        take(given["state_choices"], given["choice_starts"] + moves, out=out["state_reads"])
    cells[given["cells"]] = given["blocks"]
    take(given["tables"], given["slots"], axis=0, out=out["tables"])
    places = given["group_starts"] + (given["table_starts"] + positions // BLOCK_SIZE)
    slots = take(cells, places.reshape(-1)).reshape(places.shape) * BLOCK_SIZE + positions % BLOCK_SIZE
    out["cache_slots"][:] = slots.clip(min=-1)


def _take(values: Any, indexes: Any, axis: int = 0, out: Any = None) -> Tensor:
    """`numpy.take` for tensors."""
    return torch.index_select(values, axis, indexes, out=out)
