"""What one step computes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int32]


@dataclass(frozen=True, slots=True)
class Batch:
    """One step's tokens, flat. Sequence i owns rows `starts[i]` up to `starts[i + 1]`, at least one."""

    tokens: Ints  # [tokens]; a negative value -1 - j stands for `drawn[j]`, which the host has not seen yet
    positions: Ints  # [tokens]
    cache_slots: Ints  # [tokens]
    starts: Ints  # [sequences + 1]
    context_lens: Ints  # [sequences], this step's tokens included
    block_tables: Ints  # [sequences, most blocks that one of them has]
    long_rope: NDArray[np.bool_]  # [sequences]: longer than `ModelInfo.rope_switch`
    sequence_ids: list[int]
    adapters: list[str | None]  # [sequences]
    scored_rows: Ints  # ascending: the rows whose next token is wanted
    drawn: Tensor | None = None  # the step before's tokens, int64 on the device
