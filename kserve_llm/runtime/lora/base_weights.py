"""The base model's own weights, read back for the adapters that depend on them."""

from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import Tensor

from kserve_llm.config import EngineConfig
from kserve_llm.errors import InvalidRequest
from kserve_llm.kernels.reference import Kernels
from kserve_llm.models.fused.reader import STORED_BODIES
from kserve_llm.models.network import Network, TargetModule
from kserve_llm.models.weights.checkpoint import Checkpoint
from kserve_llm.runtime.lora.changes import Factors

_VALUES_AT_ONCE = 2**22  # a vocabulary's worth of float32 rows would not fit beside the cache


class BaseWeights:
    """Reads the base weights back, as float32 on the device. It is safe beside a running step."""

    def __init__(
        self, network: Network, kernels: Kernels, config: EngineConfig, open_checkpoint: Callable[[], Checkpoint]
    ) -> None:
        self._network, self._device, self._config = network, kernels.device, config
        self._checkpoint = cache(open_checkpoint)

    def target_norms(self, name: str, target: TargetModule, whole: Factors) -> Tensor:
        """DoRA's divisors: the length of each changed row that this rank holds. `whole.b` holds only those rows."""
        linear = target.projection.linear
        if linear.in_features == target.in_features:
            blocks = self._blocks(linear.rows, target.start, len(whole.b), target.in_features)
        else:  # other ranks hold the rest of each row
            blocks = iter([(slice(None), self._stored(name, target).to(self._device, torch.float32))])
        return self._row_norms(blocks, whole)

    def head_norms(self, factors: Factors) -> Tensor:
        return self._row_norms(self._vocabulary(self._network.head_name), factors)

    def embedding_norms(self, factors: Factors) -> Tensor:
        a, b = (matrix.to(self._device, torch.float32) for matrix in (factors.a, factors.b))
        blocks = self._vocabulary(self._network.embedding_name)
        squares = [rows.addmm(a.T[where], b.T, alpha=factors.scaling).square().sum(0) for where, rows in blocks]
        return torch.stack(squares).sum(0).sqrt()

    def head_bias(self) -> Tensor:
        head = self._network.head
        return head.apply(torch.zeros(1, head.in_features, device=self._device))[0]

    def check_copy(self, name: str, copy: Tensor) -> None:
        """It may differ by rounding to 16 bits, and by the kernels' rounding to a grid that spans each row."""
        blocks = self._vocabulary(name) if copy.ndim == 2 else iter([(slice(None), self.head_bias())])
        rounding = max(self._network.head.format.rounding, self._network.embedding_rounding)
        for where, rows in blocks:
            step = rows.abs().amax(-1) * rounding
            # By each row's norm, as int8 rounds a rotated row, which moves the error between its values.
            allowed = rows.norm(dim=-1) / 128 + (step + 1e-6) * rows.shape[-1] ** 0.5
            if not ((copy[where].to(rows) - rows).norm(dim=-1) <= allowed).all():
                raise InvalidRequest(
                    f"its copy of {name} differs from this model's: it is for another base model, "
                    "or trained that layer without listing it in modules_to_save"
                )

    def _row_norms(self, blocks: Iterator[tuple[slice, Tensor]], factors: Factors) -> Tensor:
        a, b = (matrix.to(self._device, torch.float32) for matrix in (factors.a, factors.b))
        return torch.cat([rows.addmm(b[where], a, alpha=factors.scaling).norm(dim=1) for where, rows in blocks])

    def _vocabulary(self, name: str) -> Iterator[tuple[slice, Tensor]]:
        network = self._network

        def unscaled(tokens: Tensor, out: Tensor) -> None:
            network.embed(tokens, out)
            out.div_(network.embedding_scale)

        if name == network.head_name:
            return self._blocks(network.head.rows, 0, network.vocab_size, network.head.in_features)
        return self._blocks(unscaled, 0, network.vocab_size, network.hidden_size)

    def _blocks(
        self, read: Callable[[Tensor, Tensor], None], start: int, count: int, width: int
    ) -> Iterator[tuple[slice, Tensor]]:
        step = max(1, _VALUES_AT_ONCE // width)
        for first in range(0, count, step):
            last = min(first + step, count)
            rows = torch.empty(last - first, width, device=self._device)
            read(torch.arange(start + first, start + last, dtype=torch.int32, device=self._device), rows)
            yield slice(first, last), rows

    def _stored(self, name: str, target: TargetModule) -> Tensor:
        if self._config.random_weights:
            raise InvalidRequest("use_dora is not supported with both --random_weights and --tensor_parallel_size")
        spellings = (f"{body}layers.{name.rpartition('layers.')[2]}.weight" for body in STORED_BODIES)
        stored = next(spelling for spelling in spellings if spelling in self._checkpoint())
        return self._checkpoint().matrix(stored, target.out_features, target.in_features).widen()
