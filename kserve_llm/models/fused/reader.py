"""Read a checkpoint into the fused decoder's layers: joined, cut to this rank's shard, and packed."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from kserve_llm.kernels.experts import Piece
from kserve_llm.kernels.reference import Kernels, Linear, StackedLinear
from kserve_llm.kernels.weight import FLOAT, Matrix, Weight, join
from kserve_llm.models.fused.families import Architecture
from kserve_llm.models.network import Projection, TargetModule
from kserve_llm.models.ranks import Rank
from kserve_llm.models.weights.checkpoint import Checkpoint

# Where checkpoints keep the layers: with a head, without one, and beside a vision tower in one of three spellings.
STORED_BODIES = ("model.", "", "language_model.model.", "model.language_model.", "model.text_model.")
Modules = dict[str, tuple[int, tuple[slice, ...]]]  # by name: the output features, and those that this rank holds


def stored_body(model: Architecture, checkpoint: Checkpoint) -> str:
    """What the names of this checkpoint's layers start with."""
    first_norm = f"layers.0.{model.family.input_norms[0]}.weight"
    return next((body for body in STORED_BODIES if body + first_norm in checkpoint), "model.")


def vocabulary_names(body: str) -> list[str]:
    head = "language_model.lm_head.weight" if body == "language_model.model." else "lm_head.weight"
    return [body + "embed_tokens.weight", head]


def regrouped(widths: Sequence[int], groups: int, wanted: Sequence[slice]) -> tuple[int, tuple[slice, ...]]:
    """Where rows are, in a module that holds each group's share of every output before the next group's.

    `wanted` counts rows as if each output were whole, one after another.
    """
    total, found = sum(widths), []
    outputs = torch.arange(total).view(groups, -1).split([width // groups for width in widths], dim=1)
    places = torch.cat([output.flatten() for output in outputs])
    for rows in wanted:
        runs = places[rows].tensor_split(((places[rows].diff() != 1).nonzero()[:, 0] + 1).tolist())
        found += [slice(int(run[0]), int(run[-1]) + 1) for run in runs]
    return total, tuple(found)


class LayerReader:
    """Reads one rank's weights. It counts their bytes, and notes where each of transformers' modules went."""

    def __init__(self, model: Architecture, checkpoint: Checkpoint, kernels: Kernels, rank: Rank) -> None:
        self.model, self.checkpoint, self.kernels, self.rank = model, checkpoint, kernels, rank
        self.body = stored_body(model, checkpoint)
        self.targets: dict[str, TargetModule] = {}
        self.nbytes = 0

    def embedding_and_head(self) -> tuple[Linear, Linear]:
        checkpoint, shape = self.checkpoint, (self.model.vocab_size, self.model.hidden_size)
        names = vocabulary_names(self.body)
        stored = [name for name in names if name in checkpoint] or names[:1]
        # As in transformers, a checkpoint that holds two different matrices is not tied, whatever its config says.
        tied = self.model.tied
        if tied and (len(stored) == 1 or _same_floats(*(checkpoint.matrix(name, *shape) for name in stored))):
            names = stored[:1]
        linears = [self._linear([checkpoint.matrix(name, *shape)]) for name in names[:-1]]
        head = checkpoint.matrix(names[-1], *shape)
        linears.append(self._linear([head.as_head() if isinstance(head, Weight) else head]))
        return linears[0], linears[-1]

    def norm(self, name: str, width: int | None = None) -> Tensor:
        stored = self.checkpoint.read(f"{self.body}{name}.weight", width or self.model.hidden_size)
        weight = stored.to(self.kernels.device, torch.float32) + self.model.family.norm_offset
        self.nbytes += weight.nbytes
        return weight

    def vector(self, name: str, size: int) -> Tensor:
        values = self.checkpoint.read(self.body + name, size).to(self.kernels.device, torch.float32, copy=True)
        self.nbytes += values.nbytes
        return values

    def exact_linear(self, name: str, outputs: int, has_bias: bool = False) -> Linear:
        """Whole on every rank, and never rounded by --quantize, since a router's error picks another expert."""
        weight = self.checkpoint.matrix(f"{self.body}{name}.weight", outputs, self.model.hidden_size)
        bias = self.checkpoint.read(f"{self.body}{name}.bias", outputs).clone() if has_bias else None
        return self._linear([_unrounded(weight)], bias)

    def exact_projection(self, name: str, outputs: int) -> Projection:
        """The same, for a module that adapters may change."""
        return self.gathered({name: (outputs, (slice(0, outputs),))}, exact=True)

    def whole(self, name: str, outputs: int, inputs: int) -> Projection:
        """A module that every rank holds all of."""
        return self.gathered({name: (outputs, (slice(0, outputs),))}, in_features=inputs)

    def table(self, name: str, rows: int, width: int) -> Linear:
        return self._linear([self.checkpoint.matrix(f"{self.body}{name}.weight", rows, width)])

    def joined(self, pieces: Sequence[Piece]) -> list[Piece]:
        biases = [bias for _, bias in pieces if bias is not None]
        return self._joined([matrix for matrix, _ in pieces], torch.cat(biases) if biases else None)

    def column_parallel(
        self, parent: str, names: Sequence[str], units: Sequence[int], width: int, bias: str | bool
    ) -> Projection:
        """Join outputs that each have so many units of `width` features, and keep this rank's units of each."""
        modules: Modules = {}
        for name, own in zip(names, [units] if len(names) == 1 else [[each] for each in units], strict=True):
            *offsets, total = accumulate((each * width for each in own), initial=0)
            shards = (self.rank.shard(each, width, offset) for each, offset in zip(own, offsets, strict=True))
            modules[f"{parent}.{name}"] = total, tuple(shards)
        return self.gathered(modules, bias)

    def gathered(
        self, modules: Modules, bias: str | bool = False, exact: bool = False, in_features: int | None = None
    ) -> Projection:
        """Join any rows of these modules, in any order. With `exact`, --quantize does not round them."""
        width = in_features or self.model.hidden_size
        return self._projection(modules, width, slice(0, width), self.model.setting(bias), exact)

    def row_parallel(self, name: str, units: int, width: int, bias: str | bool) -> Projection:
        """Keep this rank's inputs. The ranks' results are added up, so only one of them adds the bias."""
        hidden, has_bias = self.model.hidden_size, self.model.setting(bias) and self.rank.index == 0
        modules: Modules = {name: (hidden, (slice(0, hidden),))}
        return self._projection(modules, units * width, self.rank.shard(units, width), has_bias)

    def _projection(
        self, modules: Modules, in_features: int, inputs: slice, has_bias: bool, exact: bool = False
    ) -> Projection:
        pieces, biases, kernels = [], {}, self.kernels
        for name, (out_features, outputs) in modules.items():
            own = self.checkpoint.pieces(f"{self.body}{name}.weight", out_features, in_features, outputs, inputs)
            pieces += [_unrounded(piece) if exact else piece for piece in own]
            if has_bias:
                bias = self.checkpoint.read(f"{self.body}{name}.bias", out_features)
                biases[name] = torch.cat([bias[rows] for rows in outputs]).to(kernels.device, kernels.dtype)
        projection, start = Projection(self._linear(pieces, torch.cat([*biases.values()]) if biases else None)), 0
        for name, (out_features, outputs) in modules.items():
            target = TargetModule(projection, in_features, out_features, inputs, outputs, start, biases.get(name))
            self.targets[f"{self.model.family.body}.{name}"] = target
            start += sum(rows.stop - rows.start for rows in outputs)
        return projection

    def _joined(self, pieces: list[Matrix], bias: Tensor | None) -> list[Piece]:
        matrices = join(pieces, self.kernels.device, self.kernels.dtype)
        biases = [None] * len(matrices) if bias is None else bias.split([matrix.shape[0] for matrix in matrices])
        return list(zip(matrices, biases, strict=True))

    def _linear(self, pieces: list[Matrix], bias: Tensor | None = None) -> Linear:
        parts = [self.kernels.linear(*piece) for piece in self._joined(pieces, bias)]
        self.nbytes += sum(part.nbytes for part in parts)
        return parts[0] if len(parts) == 1 else StackedLinear(parts)


def _unrounded(matrix: Matrix) -> Matrix:
    return matrix._replace(format=FLOAT) if isinstance(matrix, Weight) else matrix


def _same_floats(first: Matrix, second: Matrix) -> bool:
    return isinstance(first, Weight) and isinstance(second, Weight) and torch.equal(first.values, second.values)
