"""What the runner asks of each way to run a model, and where adapters attach to it."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from kserve_llm.kernels.base import Layout, Segments
from kserve_llm.kernels.recurrent import StateLayout
from kserve_llm.kernels.reference import Linear, LowRank
from kserve_llm.models.batch import Batch
from kserve_llm.types import CacheGroup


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
    """A linear module that an adapter may target, and where it went: maybe joined to others, maybe split over ranks."""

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
    layout: Layout  # of the first cache group
    layouts: tuple[Layout, ...] = ()  # of each
    states: StateLayout | None = None  # where the network has recurrent layers
    residual: Tensor | None = None  # the fused decoder's, for a part that reads it through norms of its own
    image_rows: Tensor | None = None  # these two only in a step with images, which is never captured
    deepstack: tuple[Tensor, ...] = ()  # added to those rows after each of the first layers


class Network(Protocol):
    """A loaded model, from token ids to logits, on one rank."""

    path: str  # fused, packed or fallback
    vocab_size: int
    hidden_size: int  # width of an embedding
    weight_bytes: int
    rope_switch: int | None
    targets: dict[str, TargetModule]  # by the module's name in transformers; the head is not among them
    unused: frozenset[str] = frozenset()  # linear modules that text never passes through, such as cross-attention
    embedding_name: str
    head_name: str
    embedding_scale: float  # what `embed` multiplies the stored rows by
    embedding_rounding: float = 0.0  # as a format's `rounding`, where it may be coarser than the head's
    head: Linear
    logit_scale: float = 1.0
    logit_cap: float | None = None
    state_bytes: int = 0  # of one row of all the recurrent layers' states

    def cache_groups(self) -> tuple[CacheGroup, ...]:
        """What a token takes in the cache that `allocate` would make now."""

    def allocate(self, blocks: int, max_tokens: int, max_model_len: int) -> None:
        """Make the cache and the buffers, in place of any earlier ones."""

    def allocate_states(self, rows: int) -> None:
        """Make the recurrent layers' states, in place of any earlier ones."""
        return

    def embed(self, tokens: Tensor, out: Tensor) -> None: ...

    def set_positions(self, first_row: int, positions: Tensor) -> None:
        """Give the next step's tokens from this row on a time, a row and a column each, as `[3, tokens]`."""
        raise TypeError(f"the {self.path} path reads no images")

    def run(self, hidden: Tensor, inputs: Inputs, batch: Batch) -> Tensor:
        """From embeddings, which it may overwrite, to the head's input for every row.

        The fused decoder calls nothing but kernels, and never reads `batch`, so the runner can capture it.
        """

    def postprocess_logits(self, logits: Tensor) -> None:
        """Scale or cap the head's float32 output in place, as the model does."""
        if self.logit_scale != 1:
            logits.mul_(self.logit_scale)
        if self.logit_cap is not None:
            logits.div_(self.logit_cap).tanh_().mul_(self.logit_cap)

    def release(self, sequence_id: int) -> None:
        """Forget what a sequence holds outside the paged cache."""
        return
