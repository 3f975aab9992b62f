"""What the runner asks of each way to run a model, and where adapters attach to it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from kserve_llm.kernels.base import Layout, Linear, LowRank, Segments
from kserve_llm.models.batch import Batch


@dataclass(slots=True)
class Projection:
    """A linear layer, and the adapters' changes to it. `low_rank` is set, if ever, before the first step."""

    linear: Linear
    low_rank: LowRank | None = None

    def __call__(self, x: Tensor, out: Tensor, segments: Segments) -> None:
        self.linear(x, out)
        if self.low_rank is not None:
            self.low_rank(x, out, segments)


class TargetModule(NamedTuple):
    """Where one of transformers' linear modules went: maybe joined to others, maybe split over ranks."""

    projection: Projection
    in_features: int  # of the whole module
    out_features: int
    inputs: slice  # the input features that this rank holds
    outputs: tuple[slice, ...]  # the output features that this rank holds, side by side
    start: int  # their first column in the projection
    bias: Tensor | None = None  # of the columns that this rank holds, where this rank adds it


@dataclass(frozen=True, slots=True)
class Inputs:
    """A `Batch` on the device, in buffers that stay where they are. It may be padded."""

    tokens: Tensor  # [tokens] int32, every one known
    positions: Tensor  # [tokens] int32
    rope_rows: Tensor  # [tokens] int32: the position, plus `max_model_len` in a sequence with `long_rope`
    layout: Layout


class Network(Protocol):
    path: str  # fused, packed or fallback
    vocab_size: int
    hidden_size: int  # width of an embedding
    weight_bytes: int
    cache_bytes_per_token: int
    rope_switch: int | None
    targets: Mapping[str, TargetModule]  # by the module's name in transformers; the head is not among them
    embedding_name: str
    head_name: str
    embedding_scale: float  # what `embed` multiplies the stored rows by
    head: Linear

    def allocate(self, blocks: int, max_tokens: int, max_model_len: int) -> None:
        """Make the cache and the buffers, in place of any earlier ones."""

    def embed(self, tokens: Tensor, out: Tensor) -> None: ...

    def run(self, hidden: Tensor, inputs: Inputs, batch: Batch) -> Tensor:
        """From embeddings, which it may overwrite, to the head's input for every row.

        The fused decoder calls nothing but kernels, and never reads `batch`, so the runner can capture it.
        """

    def postprocess_logits(self, logits: Tensor) -> None:
        """Scale or cap the head's float32 output in place, as the model does."""

    def release(self, sequence_id: int) -> None: ...
