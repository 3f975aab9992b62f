"""The ways that checkpoints lay out a layer's experts: a module for each matrix, or stacks of them."""

from kserve_llm.kernels.experts import Piece
from kserve_llm.models.weights.checkpoint import Checkpoint

_MODULES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_STACKS = (("experts.gate_up_proj", "experts.down_proj"), ("input_linear.weight", "output_linear.weight"))


class StoredExperts:
    """One layer's experts, which lie under the module `parent`."""

    def __init__(
        self, checkpoint: Checkpoint, parent: str, count: int, hidden: int, width: int, alternating: bool
    ) -> None:
        self._checkpoint, self._hidden, self._width, self._alternating = checkpoint, hidden, width, alternating
        names = next((names for names in _MODULES if f"{parent}.experts.0.{names[0]}.weight" in checkpoint), None)
        self._modules = [f"{parent}.experts.{{}}.{name}" for name in names or _MODULES[0]]
        for own in _STACKS:
            stacks = [f"{parent}.{name}" for name in own]
            shapes = [checkpoint.stored_shape(stack) for stack in stacks]
            # Either stack may be square, but never both.
            transposed = shapes == [(count, hidden, 2 * width), (count, width, hidden)]
            if not names and all(checkpoint.unstack(stack, count, transposed) for stack in stacks):
                self._modules = [f"{stack}.{{}}" for stack in stacks]

    def modules(self, expert: int) -> list[tuple[str, int, int]]:
        """The names, outputs and inputs of the gate and the up, which may be one, and of the down."""
        *gate_up, down = (name.format(expert) for name in self._modules)
        height = 2 * self._width // len(gate_up)
        return [*((name, height, self._hidden) for name in gate_up), (down, self._hidden, self._width)]

    def read(self, expert: int, own: slice, has_bias: bool) -> list[Piece]:
        """The gate, the up and the down, cut to these of the gate's features."""
        checkpoint, width = self._checkpoint, self._width
        *gate_up, (down, down_bias) = (
            (
                checkpoint.matrix(f"{name}.weight", *shape),
                checkpoint.read(f"{name}.bias", shape[0]) if has_bias else None,
            )
            for name, *shape in self.modules(expert)
        )
        if len(gate_up) == 2:
            rows = [own, own]
        elif self._alternating:
            rows = [slice(2 * own.start + first, 2 * own.stop, 2) for first in (0, 1)]
        else:
            rows = [own, slice(width + own.start, width + own.stop)]
        halves = zip((gate_up[0], gate_up[-1]), rows, strict=True)
        pieces = [(matrix.split(kept), None if bias is None else bias[kept]) for (matrix, bias), kept in halves]
        return [*pieces, (down.split(slice(None), own), down_bias)]
