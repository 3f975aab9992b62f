# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""A mixture of experts, as grouped matmuls. The device finds each tile's expert, so a graph follows new choices.

Matrices that are held alike are stacked into one tall matrix, which one launch multiplies. As a rule that makes one
stack for the gates and ups, and one for the downs.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from kserve_llm.kernels.cuda.packed import DEPTH, Form, repack, widen_tile
from kserve_llm.kernels.cuda.routing import route
from kserve_llm.kernels.cuda.rowwise import gelu_tanh
from kserve_llm.kernels.cuda.tiles import cdiv, count_tiles, find_tile
from kserve_llm.kernels.experts import Expert, Experts, ExpertsSpec, Piece, Scratch
from kserve_llm.kernels.groups import GroupedWeight
from kserve_llm.kernels.reference import Kernels
from kserve_llm.kernels.weight import Weight

_ROWS, _COLUMNS = tl.constexpr(4), tl.constexpr(256)  # of a program that works on single values


class _Tile(NamedTuple):
    """The block of the product that one program computes, and how it is launched."""

    rows: int
    outputs: int
    depth_bytes: int  # of the activations. Packed weights have a depth of their own
    warps: int
    stages: int


# For few rows to an expert, some and many.
_PLAIN = _Tile(16, 32, 512, 4, 4), _Tile(64, 64, 256, 4, 3), _Tile(128, 128, 128, 8, 3)
_PACKED = _Tile(16, 64, 0, 4, 4), _Tile(64, 64, 0, 4, 3), _Tile(64, 128, 0, 8, 3)


@triton.jit(do_not_specialize=["count", "chosen", "pairs"])
def _expert_matmul(
    x, weight, scales, bias, input_order, slots, choices, order, starts, out, count, chosen, pairs,
    outputs, stacked, inputs, columns, x_stride, out_stride,
    FORM: tl.constexpr, BY_TOKEN: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """`x` has a row for each token or each sorted pair. `slots` has each expert's place in the stack, or -1."""
    across = tl.cdiv(outputs, BLOCK_N)
    tile, output = tl.program_id(0) // across, tl.program_id(0) % across * BLOCK_N + tl.arange(0, BLOCK_N)
    if tl.num_programs(0) == pairs * across:  # so few pairs that each has programs, which work if it starts a tile
        expert = tl.load(choices + tl.load(order + tile))
        first = tile - tl.load(starts + expert)
    else:
        expert, first = find_tile(starts, count, tile, BLOCK_M)
    low, end, slot = tl.load(starts + expert) + first, tl.load(starts + expert + 1), tl.load(slots + expert)
    if (first % BLOCK_M != 0) | (low >= end) | (slot < 0):
        return
    row, step = low + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_K)
    source = tl.load(order + row, row < end, 0) // chosen if BY_TOKEN else row
    x_at, real = x + source.to(tl.int64)[None, :] * x_stride, (row < end)[None, :]
    stored = slot * outputs + tl.minimum(output, outputs - 1)
    result = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for start in range(0, columns, BLOCK_K):
        if input_order is None:
            right = tl.load(x_at + start + step[:, None], real & (step < inputs - start)[:, None], 0.0)
        else:
            at = tl.load(input_order + slot * columns + start + step)[:, None]
            right = tl.load(x_at + at, real & (at >= 0), 0.0)
        if FORM is None:
            weight_at = weight + stored.to(tl.int64)[:, None] * columns + start + step[None, :]
            left = tl.load(weight_at, (step < columns - start)[None, :], 0)
        else:
            left = widen_tile(weight, stored, stacked, columns, start // DEPTH, FORM)
        result = tl.dot(left.to(right.dtype), right, result, input_precision="ieee")
    if scales is not None:
        result *= tl.load(scales + stored)[:, None]
    if bias is not None:
        result += tl.load(bias + stored).to(tl.float32)[:, None]
    tl.store(out + row.to(tl.int64)[None, :] * out_stride + output[:, None], result, real & (output < outputs)[:, None])


@triton.jit(do_not_specialize=["pairs"])
def _activate(
    gate_up, shares, order, out, pairs,
    WIDTH: tl.constexpr, GELU: tl.constexpr, SHARPNESS: tl.constexpr, LIMIT: tl.constexpr, OFFSET: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)[:, None]
    column = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    at, inside = gate_up + row * (2 * WIDTH) + column, (row < pairs) & (column < WIDTH)
    gate, up = tl.load(at, inside, 0.0).to(tl.float32), tl.load(at + WIDTH, inside, 0.0).to(tl.float32)
    if shares is not None:
        share = tl.load(shares + tl.load(order + row, row < pairs, 0))
        gate, up = gate * share, up * share
    if LIMIT is not None:
        gate, up = tl.where(gate > LIMIT, LIMIT, gate), tl.clamp(up, -LIMIT, LIMIT, tl.PropagateNan.ALL)
    gate = gelu_tanh(gate) if GELU else gate * tl.sigmoid(gate * SHARPNESS)
    tl.store(out + row * WIDTH + column, gate * (up + OFFSET), inside)


@triton.jit(do_not_specialize=["tokens"])
def _add_up(
    results, shares, places, shared, gate, out, tokens, shared_stride, gate_stride, out_stride,
    CHOSEN: tl.constexpr, HIDDEN: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)[:, None]
    column = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    inside, total = (token < tokens) & (column < HIDDEN), tl.zeros([_ROWS, _COLUMNS], tl.float32)
    for turn in tl.static_range(CHOSEN):
        row = tl.load(places + token * CHOSEN + turn, token < tokens, 0).to(tl.int64)
        result = tl.load(results + row * HIDDEN + column, inside, 0.0).to(tl.float32)
        total += result if shares is None else result * tl.load(shares + token * CHOSEN + turn, token < tokens, 0.0)
    if shared is not None:
        result = tl.load(shared + token * shared_stride + column, inside, 0.0).to(tl.float32)
        if gate is not None:
            result *= tl.sigmoid(tl.load(gate + token * gate_stride, token < tokens, 0.0))
        total += result
    tl.store(out + token * out_stride + column, total, inside)


def kind_of(piece: Piece) -> tuple[object, ...]:
    """Pieces of one kind can be stacked."""
    matrix, bias = piece
    return matrix.shape, matrix.format if isinstance(matrix, Weight) else matrix.kind, bias is None


class _Stack:
    """The same outputs of several experts, one under another."""

    def __init__(self, kernels: Kernels, count: int, start: int, pieces: dict[int, Piece]) -> None:
        device, dtype = kernels.device, kernels.dtype
        matrices: list[Any] = [matrix for matrix, _ in pieces.values()]
        self.start, (self.outputs, self.inputs) = start, matrices[0].shape
        self.stacked, self.columns = len(pieces) * self.outputs, self.inputs
        self.weight: Any
        self.form: Form | None = None
        self.scales = self.input_order = None
        if isinstance(matrices[0], Weight):
            matrices = [matrix.stored(device, dtype) for matrix in matrices]
            held = [self.weight] = [torch.cat([matrix.values for matrix in matrices])]
            if matrices[0].scales is not None:
                self.scales = torch.cat([matrix.scales for matrix in matrices])
        else:
            self.columns = cdiv(matrices[0].columns, DEPTH.value) * DEPTH.value
            self.weight, self.form = repack(replace(GroupedWeight.join(matrices), order=None), self.columns, device)
            held = [*self.weight]
            if matrices[0].order is not None:
                orders = torch.stack([matrix.order for matrix in matrices]).to(device)
                self.input_order = F.pad(orders, (0, self.columns - orders.shape[1]), value=-1)
        biases = [bias for _, bias in pieces.values() if bias is not None]
        self.bias = torch.cat(biases).to(device, dtype) if biases else None
        slots = {expert: slot for slot, expert in enumerate(pieces)}
        self.slots = torch.tensor([slots.get(expert, -1) for expert in range(count)], dtype=torch.int32).to(device)
        self.nbytes = sum(each.nbytes for each in (*held, self.scales, self.input_order, self.bias) if each is not None)


def _stacks(kernels: Kernels, matrices: Sequence[Sequence[Piece]]) -> list[_Stack]:
    """From each expert's pieces of one matrix."""
    alike = defaultdict[tuple[int, object], dict[int, Piece]](dict)
    for expert, pieces in enumerate(matrices):
        start = 0
        for piece in pieces:
            alike[start, kind_of(piece)][expert] = piece
            start += piece[0].shape[0]
    return [_Stack(kernels, len(matrices), start, pieces) for (start, _), pieces in alike.items()]


class TritonExperts(Experts):
    """For batch invariance, every batch takes one tile shape, and so one order of sums."""

    def __init__(self, kernels: Kernels, spec: ExpertsSpec, weights: Sequence[Expert]) -> None:
        self.kernels, self.spec = kernels, spec
        self._gate_up, self._down = (_stacks(kernels, matrices) for matrices in zip(*weights, strict=True))
        self._starts = torch.empty(spec.count + 1, dtype=torch.int32, device=kernels.device)
        self.nbytes = sum(stack.nbytes for stack in (*self._gate_up, *self._down))

    def __call__(
        self,
        x: Tensor,
        logits: Tensor,
        scratch: Scratch,
        out: Tensor,
        shared: Tensor | None = None,
        shared_gate: Tensor | None = None,
    ) -> None:
        spec, tokens, (gate_up, activated, results) = self.spec, len(x), scratch.by_pair()
        before, after = (scratch.shares, None) if spec.weighs_inputs else (None, scratch.shares)
        route(logits, spec, scratch, self._starts)
        for stack in self._gate_up:
            self._multiply(stack, x, scratch, gate_up, by_token=True)
        _activate[cdiv(len(gate_up), _ROWS.value), cdiv(spec.width, _COLUMNS.value)](
            gate_up, before, scratch.order, activated, len(gate_up), spec.width, spec.activation == "gelu_tanh",
            spec.sharpness, None if spec.limit == torch.inf else spec.limit, spec.offset,
        )  # fmt: skip
        for stack in self._down:
            self._multiply(stack, activated, scratch, results, by_token=False)
        strides = [0 if each is None else each.stride(0) for each in (shared, shared_gate, out)]
        _add_up[cdiv(tokens, _ROWS.value), cdiv(spec.hidden, _COLUMNS.value)](
            results, after, scratch.places, shared, shared_gate, out, tokens, *strides, spec.chosen, spec.hidden
        )

    def _multiply(self, stack: _Stack, x: Tensor, scratch: Scratch, out: Tensor, by_token: bool) -> None:
        spec, pairs, (few, some, many) = self.spec, len(out), _PACKED if stack.form else _PLAIN
        if x.dtype == torch.float32:  # no tensor cores, and twice the shared memory
            tile = few
        elif self.kernels.batch_invariant:
            tile = some
        else:
            tile = few if pairs <= 8 * spec.count else some if pairs <= 48 * spec.count else many
        down = min(pairs, count_tiles(pairs, spec.count, tile.rows))
        _expert_matmul[(down * cdiv(stack.outputs, tile.outputs),)](
            x, stack.weight, stack.scales, stack.bias, stack.input_order, stack.slots, scratch.choices, scratch.order,
            self._starts, out[:, stack.start :], spec.count, spec.chosen, pairs, stack.outputs, stack.stacked,
            stack.inputs, stack.columns, x.stride(0), out.stride(0), stack.form, by_token, tile.rows, tile.outputs,
            tile.depth_bytes // x.element_size() or DEPTH.value, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
