"""A loaded model on one device."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from kserve_llm.errors import InvalidRequest
from kserve_llm.models.batch import Batch
from kserve_llm.models.network import Network
from kserve_llm.runtime.stepper import Stepper
from kserve_llm.types import AdapterSpec, ModelInfo

if TYPE_CHECKING:
    from kserve_llm.runtime.lora.adapters import Adapters

_WARM_UP_ROWS = (1, 64, 256)  # one for each of the Triton matmul's tiles


class LocalRunner:
    """The `Runner` of one rank."""

    def __init__(self, info: ModelInfo, network: Network, stepper: Stepper, adapters: "Adapters | None") -> None:
        self.info = info
        self._network, self._stepper, self._adapters = network, stepper, adapters
        if info.kernels == "triton":
            # No graph holds the head, and to compile it during a request would stall every stream.
            for rows in _WARM_UP_ROWS:
                states = torch.zeros(rows, network.head.in_features, device=info.device)
                self.logits(states, [None] * rows)[0, 0].item()  # waits, so that a lost device fails the start

    @torch.no_grad()
    def forward(self, batch: Batch) -> Tensor:
        return self._stepper.forward(batch)

    @torch.no_grad()
    def logits(self, states: Tensor, adapters: list[str | None]) -> Tensor:
        logits = torch.empty(len(states), self._network.vocab_size, dtype=torch.float32, device=states.device)
        if len(states):
            self._network.head(states, logits)
            if self._adapters:
                self._adapters.adjust_logits(states, adapters, logits)
            self._network.postprocess_logits(logits)
        return logits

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
