"""What the decoder asks of each half of a layer, whether it is a mixer or a feed-forward."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from kserve_llm.kernels.base import LayerCache
from kserve_llm.models.fused.paging import Past
from kserve_llm.models.fused.reader import LayerReader
from kserve_llm.models.fused.rope import Rope
from kserve_llm.models.fused.sizer import Sizer
from kserve_llm.models.network import Inputs


class NewBuffer(Protocol):
    """Makes `[tokens, width]`, by default of the activations' type."""

    def __call__(self, width: int, dtype: torch.dtype | None = None) -> Tensor: ...


class Part(ABC):
    """It turns `x` into this rank's share of its result, in place, and calls nothing but kernels."""

    state_shapes: Sequence[tuple[tuple[int, ...], torch.dtype]] = ()  # what a recurrent mixer keeps for a sequence
    states: list[Tensor]  # rows of each, set when the decoder allocates

    @abstractmethod
    def __init__(self, reader: LayerReader, index: int) -> None:
        """Read this rank's weights for layer `index`."""

    @staticmethod
    @abstractmethod
    def weight_bytes(sizer: Sizer, index: int) -> int:
        """What those weights will take, before they are read."""

    @abstractmethod
    def new_buffers(self, new: NewBuffer) -> list[Tensor]:
        """Scratch with a row for each token. Parts of one class share it where the shapes agree."""

    @abstractmethod
    def __call__(self, x: Tensor, inputs: Inputs, buffers: list[Tensor]) -> None:
        """The buffers are cut to as many rows as `x` has."""


class PagedMixer(Part):
    """A mixer that keeps something of each token in the paged cache."""

    past: Past
    rope: Rope | None
    source: int | None = None  # the layer whose cache it reads, if it has none of its own
    group: int  # these three are set by the decoder
    cache: LayerCache
    rope_table: Tensor | None
