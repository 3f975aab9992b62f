"""A loaded model on one device."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from kserve_llm.errors import InvalidRequest
from kserve_llm.kernels.reference import Kernels
from kserve_llm.models.batch import Batch
from kserve_llm.models.images.tower import Tower
from kserve_llm.models.network import Network
from kserve_llm.runtime.stepper import Stepper
from kserve_llm.types import AdapterSpec, ModelInfo

if TYPE_CHECKING:
    from kserve_llm.runtime.lora.adapters import Adapters

_WARM_UP_ROWS = (1, 64, 256)  # one for each of the Triton matmul's tiles


class LocalRunner:
    """The `Runner` of one rank."""

    def __init__(self, info: ModelInfo, network: Network, stepper: Stepper, adapters: "Adapters | None") -> None:
        self.info, self.local = info, self
        self.draft: LocalRunner | None = None  # of --draft_model, on rank 0; it has a page for each of this one's
        self.tower: Tower | None = None  # on rank 0, where the model takes images
        self._network, self._stepper, self._adapters = network, stepper, adapters
        if info.kernels == "triton":
            # Some steps run the head outside a graph, and to compile it then would stall every stream.
            for rows in _WARM_UP_ROWS:
                states = torch.zeros(rows, network.head.in_features, device=info.device)
                self.logits(states, [None] * rows)[0, 0].item()  # waits, so that a lost device fails the start

    @property
    def kernels(self) -> Kernels:
        return self._stepper.kernels

    @property
    def sampled(self) -> Tensor:
        """Int32 `[rows, 2]`, where the sampler leaves the pending tokens for the next `forward`.

        A sequence's first row holds its last accepted token, and how many tokens of its draft were accepted.
        """
        return self._stepper.sampled

    @property
    def graph_states(self) -> Tensor | None:
        """The buffer that `forward`'s result begins, where it replays a graph. None if there are no graphs."""
        return self._stepper.graph_states

    @torch.no_grad()
    def forward(self, batch: Batch) -> Tensor:
        return self._stepper.forward(batch)

    @torch.no_grad()
    def logits(self, states: Tensor, adapters: list[str | None], out: Tensor | None = None) -> Tensor:
        logits = states.new_empty(len(states), self._network.vocab_size, dtype=torch.float32) if out is None else out
        if len(states):
            self._network.head(states, logits)
            if self._adapters:
                self._adapters.adjust_logits(states, adapters, logits)
            self._network.postprocess_logits(logits)
        return logits

    def changes_logits(self, adapters: list[str | None]) -> bool:
        """Whether one of these adapters changes the head, which no graph can hold."""
        return self._adapters is not None and self._adapters.changes_logits(adapters)

    def release(self, sequence_id: int) -> None:
        self._network.release(sequence_id)

    def prepare_adapter(self, spec: AdapterSpec) -> tuple[Any, int]:
        return self._served_adapters().prepare(spec)

    def install_adapter(self, key: str, prepared: Any) -> None:
        self._served_adapters().install(key, prepared)

    def drop_adapter(self, key: str) -> None:
        self._served_adapters().drop(key)

    def close(self) -> None:
        """Nothing is held but memory, which goes with the runner."""

    def _served_adapters(self) -> "Adapters":
        if self._adapters is None:
            raise InvalidRequest("this server was started without adapters")
        return self._adapters
