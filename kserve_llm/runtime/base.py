"""What the engine asks of a loaded model."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kserve_llm.types import AdapterSpec, ModelInfo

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


class Runner(Protocol):
    """Called from the engine's thread alone, but for `prepare_adapter`."""

    info: ModelInfo

    def forward(self, batch: Batch) -> Tensor:
        """Fill the cache, and return one state for each scored row. On CUDA this does not wait for the device.

        A sequence whose first position is 0 starts anew. The result stays valid until the next `forward`.
        """

    def logits(self, states: Tensor, adapters: list[str | None]) -> Tensor:
        """Float32 `[rows, vocabulary]` for a slice of `forward`'s result. The caller may overwrite it."""

    def release(self, sequence_id: int) -> None:
        """The sequence ended or was preempted."""

    def prepare_adapter(self, spec: AdapterSpec) -> tuple[Any, int]:
        """Read and pack an adapter, off the engine's thread. Returns it and its bytes, or raises `InvalidRequest`."""

    def install_adapter(self, key: str, prepared: Any) -> None: ...

    def drop_adapter(self, key: str) -> None: ...

    def close(self) -> None: ...
