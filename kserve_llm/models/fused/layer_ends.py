"""How Gemma 4 ends a layer: it may add an input of the layer's own, and then it scales the whole residual."""

from torch import Tensor

from kserve_llm.models.fused.part import NewBuffer
from kserve_llm.models.fused.reader import LayerReader
from kserve_llm.models.fused.sizer import Sizer
from kserve_llm.models.network import Inputs

_TABLE, _MIX = "embed_tokens_per_layer", "per_layer_model_projection"
_GATE, _OUTPUT = "per_layer_input_gate", "per_layer_projection"


class LayerEnds:
    """The ends of all the layers. Every rank holds the whole of them, and computes the same."""

    def __init__(self, reader: LayerReader) -> None:
        self._model, self._kernels = model, _ = reader.model, reader.kernels
        layers, hidden = [f"layers.{index}" for index in range(model.depth)], model.hidden_size
        self._scalars = [float(reader.checkpoint.read(f"{reader.body}{name}.layer_scalar", 1)) for name in layers]
        self._width = width = model.layer_input_size
        if width:
            self._table = reader.table(_TABLE, model.setting("vocab_size_per_layer_input"), model.depth * width)
            self._mix = reader.whole(_MIX, model.depth * width, hidden)
            # The table's rows count the root of `width` times, so the other term is held divided by that.
            self._mix_norm = reader.norm("per_layer_projection_norm", width) / width**0.5
            self._gates = [reader.whole(f"{name}.{_GATE}", width, hidden) for name in layers]
            self._outputs = [reader.whole(f"{name}.{_OUTPUT}", hidden, width) for name in layers]
            self._norms = [reader.norm(f"{name}.post_per_layer_input_norm") for name in layers]

    @staticmethod
    def weight_bytes(sizer: Sizer) -> int:
        model, hidden, width = sizer.model, sizer.model.hidden_size, sizer.model.layer_input_size
        if not width:
            return 0
        shapes = {_TABLE: (model.setting("vocab_size_per_layer_input"), model.depth * width)}
        shapes[_MIX] = model.depth * width, hidden
        for index in range(model.depth):
            shapes |= {f"layers.{index}.{_GATE}": (width, hidden), f"layers.{index}.{_OUTPUT}": (hidden, width)}
        return sum(sizer.matrix(name, shape) for name, shape in shapes.items())

    def allocate(self, new: NewBuffer) -> None:
        self._inputs, self._mixed = (new(self._model.depth * self._width) for _ in range(2))
        self._gated = new(self._width)

    def start(self, embeddings: Tensor, inputs: Inputs) -> None:
        """Make every layer's input, from a second embedding of the token and a projection of the first."""
        if not self._width:
            return
        own, mixed = self._inputs[: len(embeddings)], self._mixed[: len(embeddings)]
        self._table.rows(inputs.tokens, own)
        self._mix(embeddings, mixed, inputs.layout.segments)
        # The projection is meant to be divided by the root of its inputs, which the norm undoes but for its epsilon.
        by_layer, eps = mixed.unflatten(1, (-1, self._width)), self._model.norm_eps * self._model.hidden_size
        self._kernels.rms_norm(by_layer, self._mix_norm, eps, by_layer)
        self._kernels.add(mixed, own, (self._width / 2) ** 0.5)

    def __call__(self, index: int, x: Tensor, residual: Tensor, inputs: Inputs) -> None:
        """Add the feed-forward's result, which is overwritten, to the residual, and end the layer."""
        kernels, width, segments = self._kernels, self._width, inputs.layout.segments
        if width:
            gated, own = self._gated[: len(x)], self._inputs[: len(x), index * width : (index + 1) * width]
            kernels.add(x, residual)
            self._gates[index](residual, gated, segments)
            kernels.gated_activation(gated, self._model.activation, gated, own)
            self._outputs[index](gated, x, segments)
            kernels.rms_norm(x, self._norms[index], self._model.norm_eps, x)
        kernels.add(x, residual, self._scalars[index])
