"""The mixers that keep a state of a fixed size for each sequence, in place of every token's keys and values."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kserve_llm.kernels.recurrent import Convolution, Scan, StateLayout
from kserve_llm.models.fused.families import Architecture
from kserve_llm.models.fused.part import NewBuffer, Part
from kserve_llm.models.fused.reader import LayerReader, Modules, regrouped
from kserve_llm.models.fused.recurrence import Recurrence
from kserve_llm.models.fused.sizer import Sizer
from kserve_llm.models.network import Inputs
from kserve_llm.models.ranks import Rank


class ShortConvolution(Part):
    """LFM2's mixer: a convolution over the last few tokens, between two gates. A rank holds some of the channels."""

    def __init__(self, reader: LayerReader, index: int) -> None:
        name, shape, self._kernels = f"layers.{index}.conv", _shape(reader.model), reader.kernels
        self._input = reader.column_parallel(name, ("in_proj",), (shape.heads,) * 3, 1, shape.bias)
        self._output = reader.row_parallel(f"{name}.out_proj", shape.heads, 1, shape.bias)
        self._filter = _read_filter(reader, f"{name}.conv", shape.heads, [reader.rank.shard(shape.heads)], silu=False)
        self.state_shapes = [(self._filter.state_shape, reader.kernels.activation_dtype)]

    @staticmethod
    def weight_bytes(sizer: Sizer, index: int) -> int:
        name, channels = f"layers.{index}.conv", _shape(sizer.model).heads
        inputs = sizer.column_parallel(name, ("in_proj",), (channels,) * 3, 1)
        return inputs + sizer.row_parallel(f"{name}.out_proj", channels, 1)

    def new_buffers(self, new: NewBuffer) -> list[Tensor]:
        projected = new(self._input.linear.out_features)
        return [projected, *projected.chunk(3, dim=1), new(self._output.linear.in_features)]

    def __call__(self, x: Tensor, inputs: Inputs, buffers: list[Tensor]) -> None:
        projected, first_gate, second_gate, values, mixed = buffers
        self._input(x, projected, inputs.layout.segments)
        self._kernels.gated_activation(first_gate, "identity", values, values)
        self._kernels.convolve(values, self._filter, self.states[0], _layout(inputs), mixed)
        self._kernels.gated_activation(second_gate, "identity", mixed, mixed)
        self._output(mixed, x, inputs.layout.segments)


class _Scanner(Part):
    """A convolution over queries, keys and values, and then a scan. A rank holds some of the heads."""

    def _read_scan(self, reader: LayerReader, name: str, channels: Sequence[slice], has_skip: bool) -> None:
        self._kernels, self._rank, self._shape = kernels, rank, shape = (
            reader.kernels,
            reader.rank,
            _shape(reader.model),
        )

        def by_head(tensor: str) -> Tensor:
            return reader.vector(f"{name}.{tensor}", shape.heads)[rank.shard(shape.heads)].clone()

        self._filter = _read_filter(reader, f"{name}.conv1d", 2 * shape.keys + shape.values, channels, silu=True)
        sizes = max(1, shape.key_heads // rank.count), shape.key_dim, shape.value_dim
        self._scan = Scan(*sizes, -by_head("A_log").exp(), by_head("dt_bias"), by_head("D") if has_skip else None)
        self._output = reader.row_parallel(f"{name}.out_proj", shape.heads, shape.value_dim, shape.bias)
        self.state_shapes = [
            (self._filter.state_shape, kernels.activation_dtype),
            (self._scan.state_shape, torch.float32),
        ]

    def _mix(self, x: Tensor, gates: Tensor, inputs: Inputs, filtered: Tensor, out: Tensor) -> None:
        self._kernels.convolve(x, self._filter, self.states[0], _layout(inputs), filtered)
        self._kernels.scan(filtered, gates, self._scan, self.states[1], _layout(inputs), out)


class GatedDelta(_Scanner):
    """The mixer of Qwen3.5 and Qwen3-Next: the gated delta rule, a norm on each head, and a gate."""

    def __init__(self, reader: LayerReader, index: int) -> None:
        name, shape = f"layers.{index}.linear_attn", _shape(reader.model)
        wide, gates = self._modules(name, shape, reader.rank)
        self._input, self._gates = reader.gathered(wide), reader.gathered(gates, exact=True)
        self._read_scan(reader, name, _own_channels(shape, reader.rank), has_skip=False)
        self._norm = reader.vector(f"{name}.norm.weight", shape.value_dim)  # stored whole, unlike the family's others

    @staticmethod
    def _modules(name: str, shape: Recurrence, rank: Rank) -> tuple[Modules, Modules]:
        """One projection makes queries, keys, values and the result's gate. The other makes the scan's two gates."""
        keys, values, heads = shape.keys, shape.values, rank.shard(shape.heads)
        channels, own_values = _own_channels(shape, rank), rank.shard(shape.heads, shape.value_dim)
        if not shape.joined:
            wide = {f"{name}.in_proj_qkv": (2 * keys + values, channels), f"{name}.in_proj_z": (values, (own_values,))}
            return wide, {f"{name}.in_proj_{letter}": (shape.heads, (heads,)) for letter in "ab"}
        outputs = (*channels, rank.shard(shape.heads, shape.value_dim, 2 * keys + values))
        gates = (rank.shard(shape.heads, 1, shape.heads), heads)
        return (
            {f"{name}.in_proj_qkvz": regrouped((keys, keys, values, values), shape.key_heads, outputs)},
            {f"{name}.in_proj_ba": regrouped((shape.heads, shape.heads), shape.key_heads, gates)},
        )

    @staticmethod
    def weight_bytes(sizer: Sizer, index: int) -> int:
        name, shape = f"layers.{index}.linear_attn", _shape(sizer.model)
        wide, gates = GatedDelta._modules(name, shape, Rank(0, sizer.ranks))
        output = sizer.row_parallel(f"{name}.out_proj", shape.heads, shape.value_dim)
        return sizer.gathered(wide) + sizer.gathered(gates, exact=True) + output

    def new_buffers(self, new: NewBuffer) -> list[Tensor]:
        channels, width = sum(self._scan.widths), self._output.linear.in_features
        projected, mixed = new(channels + width), new(width)
        by_head = mixed.unflatten(1, (-1, self._shape.value_dim))
        pieces = projected.split([channels, width], dim=1)
        return [projected, *pieces, new(self._scan.gate_width), new(channels), mixed, by_head]

    def __call__(self, x: Tensor, inputs: Inputs, buffers: list[Tensor]) -> None:
        projected, unfiltered, result_gate, gates, filtered, mixed, by_head = buffers
        self._input(x, projected, inputs.layout.segments)
        self._gates(x, gates, inputs.layout.segments)
        self._mix(unfiltered, gates, inputs, filtered, mixed)
        self._kernels.rms_norm(by_head, self._norm, self._shape.eps, by_head)
        self._kernels.gated_activation(result_gate, "silu", mixed, mixed)
        self._output(mixed, x, inputs.layout.segments)


class Mamba2(_Scanner):
    """Granite 4's mixer: a selective scan, a gate, and a norm on each group of heads."""

    def __init__(self, reader: LayerReader, index: int) -> None:
        name, shape = f"layers.{index}.mamba", _shape(reader.model)
        self._input = reader.gathered(self._modules(name, shape, reader.rank), shape.bias)
        self._read_scan(reader, name, self._channels(shape, reader.rank), has_skip=True)
        self._norms = [own.clone() for own in reader.vector(f"{name}.norm.weight", shape.values).chunk(shape.key_heads)]

    @staticmethod
    def _channels(shape: Recurrence, rank: Rank, start: int = 0) -> tuple[slice, ...]:
        """The checkpoint has x, B and C, which are the scan's values, keys and queries."""
        firsts = (start + shape.values + shape.keys, start + shape.values)
        queries_and_keys = (rank.shard(shape.key_heads, shape.key_dim, first) for first in firsts)
        return *queries_and_keys, rank.shard(shape.heads, shape.value_dim, start)

    @staticmethod
    def _modules(name: str, shape: Recurrence, rank: Rank) -> Modules:
        steps_start = 2 * (shape.values + shape.keys)
        gate, steps = rank.shard(shape.heads, shape.value_dim), rank.shard(shape.heads, 1, steps_start)
        outputs = (*Mamba2._channels(shape, rank, shape.values), gate, steps)
        return {f"{name}.in_proj": (steps_start + shape.heads, outputs)}

    @staticmethod
    def weight_bytes(sizer: Sizer, index: int) -> int:
        name, shape = f"layers.{index}.mamba", _shape(sizer.model)
        inputs = sizer.gathered(Mamba2._modules(name, shape, Rank(0, sizer.ranks)))
        return inputs + sizer.row_parallel(f"{name}.out_proj", shape.heads, shape.value_dim)

    def new_buffers(self, new: NewBuffer) -> list[Tensor]:
        shape, widths = self._shape, [sum(self._scan.widths), self._output.linear.in_features, self._scan.gate_width]
        projected, whole = new(sum(widths)), new(shape.values)
        mixed, groups = whole[:, self._rank.shard(shape.heads, shape.value_dim)], whole.chunk(shape.key_heads, dim=1)
        return [projected, *projected.split(widths, dim=1), new(widths[0]), whole, mixed, *groups]

    def __call__(self, x: Tensor, inputs: Inputs, buffers: list[Tensor]) -> None:
        projected, unfiltered, result_gate, gates, filtered, whole, mixed, *groups = buffers
        self._input(x, projected, inputs.layout.segments)
        if self._rank.count > 1:  # a norm spans other ranks' heads too, which the all-reduce fills in
            whole.zero_()
        self._mix(unfiltered, gates, inputs, filtered, mixed)
        self._kernels.gated_activation(result_gate, "silu", mixed, mixed)
        self._rank.all_reduce(whole)
        for group, norm in zip(groups, self._norms, strict=True):
            self._kernels.rms_norm(group, norm, self._shape.eps, group)
        self._output(mixed, x, inputs.layout.segments)


def _shape(model: Architecture) -> Recurrence:
    assert model.recurrence is not None
    return model.recurrence


def _layout(inputs: Inputs) -> StateLayout:
    assert inputs.states is not None
    return inputs.states


def _own_channels(shape: Recurrence, rank: Rank) -> tuple[slice, ...]:
    """This rank's queries, keys and values, where all of them lie in that order."""
    queries_and_keys = (rank.shard(shape.key_heads, shape.key_dim, first) for first in (0, shape.keys))
    return *queries_and_keys, rank.shard(shape.heads, shape.value_dim, 2 * shape.keys)


def _read_filter(reader: LayerReader, name: str, channels: int, own: Sequence[slice], silu: bool) -> Convolution:
    def read(tensor: str, *shape: int) -> Tensor:
        stored = reader.checkpoint.read(f"{reader.body}{name}.{tensor}", channels, *shape)
        values = torch.cat([stored[rows] for rows in own]).to(reader.kernels.device, torch.float32)
        reader.nbytes += values.nbytes
        return values

    shape = _shape(reader.model)
    weight = read("weight", 1, shape.taps)[:, 0].T.contiguous()
    return Convolution(weight, read("bias") if shape.convolution_bias else None, silu)
