"""A layer's experts for the C++ library: each a packed matrix of its own, found through a table. See ops/experts.h."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kserve_llm.kernels.cpu.groups import PackedGroups
from kserve_llm.kernels.cpu.native import FLOAT32, INT32, Library, Op, address, double, rows
from kserve_llm.kernels.experts import Expert, Experts, ExpertsSpec, Scratch

_PARTS, _PART_WORDS = 2, 20


class PackedExperts(Experts):
    """A tape may hold one call of each."""

    def __init__(self, kernels: Any, library: Library, spec: ExpertsSpec, weights: Iterable[Expert]) -> None:
        super().__init__(kernels, spec, weights)
        if len(self._layers) != spec.count:
            raise ValueError(f"there must be {spec.count} experts, got {len(self._layers)}")
        self._library, self._starts = library, torch.empty(spec.count + 1, dtype=torch.int32)
        self._table, columns = np.zeros((2, spec.count, _PARTS, _PART_WORDS), np.int64), max(spec.hidden, spec.width)
        for matrix, (outputs, inputs) in enumerate(((2 * spec.width, spec.hidden), (spec.hidden, spec.width))):
            for expert, own in enumerate(self._layers):
                parts, start = own[matrix], 0
                shapes = [(part.out_features, part.in_features) for part in parts]
                if len(parts) > _PARTS or sum(height for height, width in shapes if width == inputs) != outputs:
                    raise ValueError(f"an expert needs {[outputs, inputs]} in at most {_PARTS} parts, got {shapes}")
                for entry, part in zip(self._table[matrix, expert], parts, strict=False):
                    words = part.out_features, start, isinstance(part, PackedGroups), part.bias_address, *part.matrix
                    entry[: len(words)] = words
                    start += part.out_features
                    columns = max(columns, part.columns if isinstance(part, PackedGroups) else 0)
        self._routing = (
            *(spec.count, spec.chosen, spec.sigmoid, spec.normalizes, spec.groups, spec.kept_groups),
            address("choice_bias", spec.choice_bias, (spec.count,), FLOAT32),
            address("scales", spec.scales, (spec.count,), FLOAT32),
        )
        self._head = (
            *(self._table.ctypes.data, spec.count, spec.chosen, spec.hidden, spec.width, columns),
            *(spec.weighs_inputs, spec.activation == "gelu_tanh"),
            *(double(spec.sharpness), double(spec.limit), double(spec.offset), self._starts.data_ptr()),
        )

    def __call__(
        self,
        x: Tensor,
        logits: Tensor,
        scratch: Scratch,
        out: Tensor,
        shared: Tensor | None = None,
        shared_gate: Tensor | None = None,
    ) -> None:
        spec, tokens = self.spec, x.shape[0]

        def floats(name: str, tensor: Tensor | None, *shape: int) -> tuple[int, int, int]:
            return (0, 0, 0) if tensor is None else rows(name, tensor, shape, FLOAT32)

        choices, shares, order, places = (
            address(name, tensor, (tokens, spec.chosen), FLOAT32 if name == "shares" else INT32)
            for name, tensor in zip(Scratch._fields, scratch[:4], strict=False)
        )
        by_pair: list[int] = []
        for tensor, width in zip(scratch[4:], (2 * spec.width, spec.width, spec.hidden), strict=True):
            by_pair += address("scratch", tensor, (tokens, spec.chosen * width), FLOAT32), width, 0
        route = (tokens, *self._routing, *floats("logits", logits, tokens, spec.count), choices, shares)
        words = (
            *(*self._head, tokens, choices, shares, order, places, *by_pair),
            *floats("x", x, tokens, spec.hidden),
            *floats("out", out, tokens, spec.hidden),
            *floats("shared", shared, tokens, spec.hidden),
            *floats("shared_gate", shared_gate, tokens, 1),
        )
        self._library.call(Op.ROUTE, route, self, logits, scratch)
        self._library.call(Op.EXPERTS, words, self, x, scratch, out, shared, shared_gate)
