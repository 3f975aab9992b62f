"""What one step computes."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kserve_llm.models.images.rows import ImageRows

Ints = NDArray[np.int32]


class BatchEntry(NamedTuple):
    """One sequence's share of a step."""

    sequence_id: int
    tokens: Sequence[int]
    start: int  # the position of the first of them
    new_blocks: Sequence[int]  # what its block tables have gained since its last step: each group's next, in turn
    scored: Sequence[int]  # ascending: the indexes of those whose next token is wanted
    adapter: str | None = None
    long_rope: bool = False  # whether the sequence is longer than `ModelInfo.rope_switch`
    slot: int | None = None  # the row of the runner's block tables that it keeps; by default, its place in the batch
    old_blocks: int = 0  # how many blocks that row holds already, in all the groups
    prompt_length: int = 0  # where an encoder's input ends
    state_reads: Sequence[int] = ()  # the recurrent state to start from, by how much of a pending draft is accepted
    state_writes: Sequence[tuple[int, int]] = ()  # a token's index, and the row for the state after it
    images: ImageRows | None = None
    rope_shift: int = 0  # how far RoPE's position is from the index, behind images that have rows and columns


@dataclass(frozen=True, slots=True)
class Batch:
    """One step's tokens, flat. Sequence i owns rows `starts[i]` up to `starts[i + 1]`, at least one.

    A sequence's first token may be pending: -1 - j stands for row j of the runner's `sampled`, which the host has not
    read yet. Its positions and length are then given as if no token of the last draft was accepted, and the device
    adds those that were.
    """

    tokens: Ints  # [tokens]
    positions: Ints  # [tokens]
    starts: Ints  # [sequences + 1]
    context_lens: Ints  # [sequences], this step's tokens included
    slots: Ints  # [sequences]
    table_updates: Ints  # [updates, 3]: a slot, an index among its blocks, and the block
    state_reads: Ints  # [reads, 3]: a sequence, a count of accepted tokens, and the row. Others start from zeros
    state_writes: Ints  # [writes, 2]: a token, and the row
    long_rope: NDArray[np.bool_]  # [sequences]
    sequence_ids: list[int]
    adapters: list[str | None]  # [sequences]
    scored_rows: Ints
    prompt_lengths: list[int]  # [sequences]
    images: dict[int, ImageRows]  # by their sequence's first row
    rope_shifts: Ints  # [sequences]

    @property
    def has_pending_tokens(self) -> bool:
        return bool(self.tokens.min() < 0)

    def rope_rows(self, max_model_len: int) -> Ints:
        """Each token's row in the RoPE tables. Tokens with three positions have rows of their own, past the context."""
        rows: Ints = self.positions + (self.long_rope * max_model_len + self.rope_shifts).repeat(np.diff(self.starts))
        for first, part in self.images.items():
            if part.positions is not None:
                stop = first + part.positions.shape[1]
                rows[first:stop] = max_model_len + np.arange(first, stop)
        return rows

    @classmethod
    def build(cls, entries: Sequence[BatchEntry]) -> Self:
        tokens, scored, updates, slots, bounds = array("i"), array("i"), array("i"), array("i"), [0]
        reads, writes = array("i"), array("i")
        for place, entry in enumerate(entries):
            slots.append(place if entry.slot is None else entry.slot)
            for index in entry.scored:
                scored.append(len(tokens) + index)
            for accepted, row in enumerate(entry.state_reads):
                reads.extend((place, accepted, row))
            for index, row in entry.state_writes:
                writes.extend((len(tokens) + index, row))
            tokens.extend(entry.tokens)
            bounds.append(len(tokens))
            for index, block in enumerate(entry.new_blocks, entry.old_blocks):
                updates.extend((slots[-1], index, block))
        starts = np.array(bounds, np.int32)
        counts, firsts = np.diff(starts), np.array([entry.start for entry in entries], np.int32)
        return cls(
            tokens=np.array(tokens, np.int32),
            positions=np.arange(len(tokens), dtype=np.int32) + np.repeat(firsts - starts[:-1], counts),
            starts=starts,
            context_lens=firsts + counts,
            slots=np.array(slots, np.int32),
            table_updates=np.array(updates, np.int32).reshape(-1, 3),
            state_reads=np.array(reads, np.int32).reshape(-1, 3),
            state_writes=np.array(writes, np.int32).reshape(-1, 2),
            long_rope=np.array([entry.long_rope for entry in entries]),
            sequence_ids=[entry.sequence_id for entry in entries],
            adapters=[entry.adapter for entry in entries],
            scored_rows=np.array(scored, np.int32),
            prompt_lengths=[entry.prompt_length for entry in entries],
            images={first: entry.images for first, entry in zip(bounds, entries, strict=False) if entry.images},
            rope_shifts=np.array([entry.rope_shift for entry in entries], np.int32),
        )
