"""What the fused decoder's matrices will take, before they are read."""

from collections.abc import Sequence

import torch

from kserve_llm.kernels.weight import FLOAT, Format
from kserve_llm.models.fused.families import Architecture
from kserve_llm.models.fused.reader import Modules, stored_body, vocabulary_names
from kserve_llm.models.weights.checkpoint import Checkpoint


class Sizer:
    """Counts one rank's bytes for the calls of the same names on `LayerReader`, with floats held in `format`."""

    def __init__(
        self, model: Architecture, checkpoint: Checkpoint, format: Format, dtype: torch.dtype, ranks: int
    ) -> None:
        self.model, self.checkpoint, self.format, self.dtype, self.ranks = model, checkpoint, format, dtype, ranks
        self.body = stored_body(model, checkpoint)

    def embedding_and_head(self) -> int:
        shape = self.model.vocab_size, self.model.hidden_size
        *embedding, head = vocabulary_names(self.body)[: 1 if self.model.tied else 2]
        head_bytes = self._held(head, shape, shape, self.format.head or self.format)
        return head_bytes + sum(self._held(name, shape, shape, self.format) for name in embedding)

    def column_parallel(self, parent: str, names: Sequence[str], units: Sequence[int], width: int) -> int:
        hidden = self.model.hidden_size
        whole, own = [each * width for each in units], [self.own(each) * width for each in units]
        heights = [(sum(whole), sum(own))] if len(names) == 1 else zip(whole, own, strict=True)
        return sum(
            self.matrix(f"{parent}.{name}", (rows, hidden), (own_rows, hidden))
            for name, (rows, own_rows) in zip(names, heights, strict=True)
        )

    def gathered(self, modules: Modules, exact: bool = False) -> int:
        hidden, total = self.model.hidden_size, 0
        for name, (rows, outputs) in modules.items():
            own = sum(each.stop - each.start for each in outputs), hidden
            total += self._held(f"{self.body}{name}.weight", (rows, hidden), own, FLOAT if exact else self.format)
        return total

    def row_parallel(self, name: str, units: int, width: int) -> int:
        hidden = self.model.hidden_size
        return self.matrix(name, (hidden, units * width), (hidden, self.own(units) * width))

    def own(self, units: int) -> int:
        return max(1, units // self.ranks)

    def matrix(self, name: str, whole: tuple[int, int], own: tuple[int, int] | None = None) -> int:
        """A module's weight, of which this rank holds so many rows and columns: by default, all."""
        return self.stored(f"{self.body}{name}.weight", whole, own or whole)

    def stored(self, name: str, whole: tuple[int, int], own: tuple[int, int]) -> int:
        """The same, by the tensor's full name."""
        return self._held(name, whole, own, self.format)

    def _held(self, name: str, whole: tuple[int, int], own: tuple[int, int], format: Format) -> int:
        if (quantized := self.checkpoint.quantized_bytes(name, *whole)) is None:
            return format.nbytes(*own, self.dtype)
        return int(quantized * own[0] / whole[0] * min(1, own[1] / whole[1] + self.checkpoint.spill))
