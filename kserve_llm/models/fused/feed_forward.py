"""The feed-forwards, which work on each token alone."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from kserve_llm.kernels.experts import Expert, ExpertsSpec, Piece, Scratch
from kserve_llm.kernels.weight import FLOAT
from kserve_llm.models.fused.families import Architecture
from kserve_llm.models.fused.part import NewBuffer, Part
from kserve_llm.models.fused.reader import LayerReader
from kserve_llm.models.fused.routing import Routing
from kserve_llm.models.fused.sizer import Sizer
from kserve_llm.models.network import Inputs
from kserve_llm.models.weights.experts import StoredExperts


class GatedMLP(Part):
    """The dense feed-forward: `down(activation(gate(x)) * up(x))`. A shared expert gives its own module and width."""

    def __init__(self, reader: LayerReader, index: int, module: str = "", width: int = 0) -> None:
        family, width = reader.model.family, width or reader.model.mlp_width(index)
        name = f"layers.{index}.{module or family.mlp}"
        self._kernels, self._activation = reader.kernels, reader.model.activation
        self._gate_up = reader.column_parallel(name, family.gate_up, (width, width), 1, family.mlp_bias)
        self._down = reader.row_parallel(f"{name}.{family.down}", width, 1, family.mlp_bias)

    @staticmethod
    def weight_bytes(sizer: Sizer, index: int, module: str = "", width: int = 0) -> int:
        family, width = sizer.model.family, width or sizer.model.mlp_width(index)
        name = f"layers.{index}.{module or family.mlp}"
        gate_up = sizer.column_parallel(name, family.gate_up, (width, width), 1)
        return gate_up + sizer.row_parallel(f"{name}.{family.down}", width, 1)

    def new_buffers(self, new: NewBuffer) -> list[Tensor]:
        return [new(self._gate_up.linear.out_features), new(self._down.linear.in_features)]

    def __call__(self, x: Tensor, inputs: Inputs, buffers: list[Tensor], out: Tensor | None = None) -> None:
        gate_up, activated = buffers
        self._gate_up(x, gate_up, inputs.layout.segments)
        self._kernels.gated_activation(gate_up, self._activation, activated)
        self._down(activated, x if out is None else out, inputs.layout.segments)


class RoutedMLP(Part):
    """A mixture of experts, and maybe a shared one. A rank holds its share of every expert's width."""

    def __init__(self, reader: LayerReader, index: int, scales: Tensor | None = None) -> None:
        model, layer = reader.model, f"layers.{index}"
        routing, spec = _described(model)
        router, stored = _find(reader, index)
        self._router = reader.exact_linear(router, spec.count, routing.bias)
        if routing.balanced:
            bias = reader.vector(f"{router}.e_score_correction_bias", spec.count)
            spec = replace(spec, choice_bias=bias, scales=torch.full_like(bias, model.setting("routed_scaling_factor")))
        elif routing.choice_bias:
            scales = torch.full(
                [spec.count], float(model.setting("routed_scaling_factor")), device=reader.kernels.device
            )
            has_bias = model.setting("use_expert_bias")
            spec = replace(
                spec,
                scales=scales,
                choice_bias=reader.vector(f"{layer}.{routing.choice_bias}", spec.count) if has_bias else None,
            )
        elif scales is not None:
            spec = replace(spec, scales=scales)
        own = reader.rank.shard(spec.width)

        def read() -> Iterator[Expert]:
            for expert in range(spec.count):
                *gate_up, (down, bias) = stored.read(expert, own, routing.bias)
                last: Piece = down, bias if reader.rank.index == 0 else None  # the ranks' results are added up
                yield Expert(reader.joined(gate_up), reader.joined([last]))

        self._experts = reader.kernels.experts(replace(spec, width=own.stop - own.start), read())
        reader.nbytes += self._experts.nbytes
        width = model.shared_width
        self._shared = GatedMLP(reader, index, routing.shared, width) if routing.shared and width else None
        gate = routing.shared_gate if self._shared else None
        self._shared_gate = reader.exact_projection(f"{layer}.{gate}", 1) if gate else None

    @staticmethod
    def weight_bytes(sizer: Sizer, index: int) -> int:
        (routing, spec), (_, stored) = _described(sizer.model), _find(sizer, index)
        total = FLOAT.nbytes(spec.count, spec.hidden, sizer.dtype)
        if routing.bias:
            total += spec.count * (2 * sizer.own(spec.width) + spec.hidden) * torch.float32.itemsize
        for expert in range(spec.count):
            *gate_up, (down, *whole) = stored.modules(expert)
            total += sizer.stored(f"{down}.weight", (whole[0], whole[1]), (spec.hidden, sizer.own(spec.width)))
            for name, rows, columns in gate_up:
                total += sizer.stored(f"{name}.weight", (rows, columns), (sizer.own(rows), columns))
        width = sizer.model.shared_width
        return total + (GatedMLP.weight_bytes(sizer, index, routing.shared, width) if routing.shared and width else 0)

    def new_buffers(self, new: NewBuffer) -> list[Tensor]:
        spec = self._experts.spec
        routed = [new(spec.count, torch.float32), *self._experts.new_scratch(new)]
        if self._shared is None:
            return routed
        return [*routed, new(1, torch.float32), new(spec.hidden), *self._shared.new_buffers(new)]

    def __call__(self, x: Tensor, inputs: Inputs, buffers: list[Tensor]) -> None:
        logits, scratch = buffers[0], Scratch(*buffers[1 : 1 + len(Scratch._fields)])
        self._router(x, logits)
        if self._shared is None:
            self._experts(x, logits, scratch, x)
            return
        gate, shared, *own = buffers[1 + len(scratch) :]
        self._shared(x, inputs, own, shared)
        if self._shared_gate:
            self._shared_gate(x, gate, inputs.layout.segments)
        self._experts(x, logits, scratch, x, shared, gate if self._shared_gate else None)


class ExpertsBesideMLP(RoutedMLP):
    """Gemma 4's: a dense feed-forward and a mixture of experts, each between norms of its own."""

    def __init__(self, reader: LayerReader, index: int) -> None:
        model, layer = reader.model, f"layers.{index}"
        super().__init__(reader, index, reader.vector(f"{layer}.router.per_expert_scale", _described(model)[1].count))
        self._kernels, self._rank, self._eps = reader.kernels, reader.rank, model.norm_eps
        self._dense = GatedMLP(reader, index)
        self._router_norm = reader.vector(f"{layer}.router.scale", model.hidden_size) / model.hidden_size**0.5
        self._input_norm = reader.norm(f"{layer}.pre_feedforward_layernorm_2")
        self._output_norms = [reader.norm(f"{layer}.post_feedforward_layernorm_{which}") for which in (1, 2)]

    @staticmethod
    def weight_bytes(sizer: Sizer, index: int) -> int:
        return RoutedMLP.weight_bytes(sizer, index) + GatedMLP.weight_bytes(sizer, index)

    def new_buffers(self, new: NewBuffer) -> list[Tensor]:
        return [*self._dense.new_buffers(new), new(self._experts.spec.hidden), *super().new_buffers(new)]

    def __call__(self, x: Tensor, inputs: Inputs, buffers: list[Tensor]) -> None:
        kernels, (dense, logits, *scratch) = self._kernels, buffers[2:]
        assert inputs.residual is not None
        self._dense(x, inputs, buffers[:2], dense)
        kernels.rms_norm(inputs.residual, self._router_norm, self._eps, x)
        self._router(x, logits)
        kernels.rms_norm(inputs.residual, self._input_norm, self._eps, x)
        self._experts(x, logits, Scratch(*scratch), x)
        for result, norm in zip((dense, x), self._output_norms, strict=True):
            self._rank.all_reduce(result)
            kernels.rms_norm(result, norm, self._eps, result)
        kernels.add(dense, x, 1 / self._rank.count)  # every rank has the whole, and the decoder adds theirs up


def _described(model: Architecture) -> tuple[Routing, ExpertsSpec]:
    assert model.family.routing is not None
    assert model.experts is not None
    return model.family.routing, model.experts


def _find(source: LayerReader | Sizer, index: int) -> tuple[str, StoredExperts]:
    """The router's name, and the experts beside it."""
    (routing, spec), body, checkpoint = _described(source.model), source.body, source.checkpoint
    routers = {f"layers.{index}.{name}": name.partition(".")[0] for name in routing.routers}
    router = next((name for name in routers if f"{body}{name}.weight" in checkpoint), next(iter(routers)))
    parent = f"{body}layers.{index}.{routers[router]}".removesuffix(".router")  # Gemma 4's are the layer's own
    return router, StoredExperts(checkpoint, parent, spec.count, spec.hidden, spec.width, routing.alternating)
