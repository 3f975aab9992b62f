"""What one step computes."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kserve_llm.types import BLOCK_SIZE

Ints = NDArray[np.int32]


class BatchEntry(NamedTuple):
    """One sequence's share of a step."""

    sequence_id: int
    tokens: Sequence[int]
    start: int  # the position of the first of them
    blocks: Sequence[int]
    scored: Sequence[int]  # ascending: the indexes of those whose next token is wanted
    adapter: str | None = None
    long_rope: bool = False  # whether the sequence is longer than `ModelInfo.rope_switch`


@dataclass(frozen=True, slots=True)
class Batch:
    """One step's tokens, flat. Sequence i owns rows `starts[i]` up to `starts[i + 1]`, at least one."""

    tokens: Ints  # [tokens]; a negative value -1 - j stands for `sampled[j]`, which the host has not read yet
    positions: Ints  # [tokens]
    cache_slots: Ints  # [tokens]
    starts: Ints  # [sequences + 1]
    context_lens: Ints  # [sequences], this step's tokens included
    block_tables: Ints  # [sequences, most blocks that one of them has]
    long_rope: NDArray[np.bool_]  # [sequences]
    sequence_ids: list[int]
    adapters: list[str | None]  # [sequences]
    scored_rows: Ints
    sampled: Tensor | None = None  # the step before's tokens, int64 on the device

    @classmethod
    def build(cls, entries: Sequence[BatchEntry], sampled: Tensor | None = None) -> Self:
        tokens, scored, bounds = array("i"), array("i"), [0]
        tables = np.zeros((len(entries), max(len(entry.blocks) for entry in entries)), np.int32)
        for table, entry in zip(tables, entries, strict=True):
            scored.extend([len(tokens) + index for index in entry.scored])
            tokens.extend(entry.tokens)
            bounds.append(len(tokens))
            table[: len(entry.blocks)] = entry.blocks
        starts = np.array(bounds, np.int32)
        context_lens = np.array([entry.start + len(entry.tokens) for entry in entries], np.int32)
        owners = np.repeat(np.arange(len(entries)), np.diff(starts))
        positions = np.arange(len(tokens), dtype=np.int32) + (context_lens - starts[1:])[owners]
        return cls(
            tokens=np.array(tokens, np.int32),
            positions=positions,
            cache_slots=tables[owners, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE,
            starts=starts,
            context_lens=context_lens,
            block_tables=tables,
            long_rope=np.array([entry.long_rope for entry in entries]),
            sequence_ids=[entry.sequence_id for entry in entries],
            adapters=[entry.adapter for entry in entries],
            scored_rows=np.array(scored, np.int32),
            sampled=sampled,
        )
