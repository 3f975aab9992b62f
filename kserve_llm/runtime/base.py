"""What the engine asks of a loaded model."""

from typing import Any, Protocol

from torch import Tensor

from kserve_llm.models.batch import Batch
from kserve_llm.runtime.runner import LocalRunner
from kserve_llm.types import AdapterSpec, ModelInfo


class Runner(Protocol):
    """A loaded model. Only `prepare_adapter` may be called from another thread than the engine's."""

    info: ModelInfo
    local: LocalRunner  # this process's rank, on whose device the sampler works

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
