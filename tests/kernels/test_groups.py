"""Whatever is done to a quantized matrix, its values stay exactly what they were."""

import random

import pytest
import torch

from kserve_llm.kernels.groups import RUN, GroupedWeight, pack_codes, unpack_codes
from kserve_llm.kernels.reference import Kernels, StackedLinear
from kserve_llm.kernels.weight import Weight, join
from tests.support.checkpoints.grouped import KINDS, random_grouped, random_grouped_with_values

CPU = torch.device("cpu")


def assert_holds(weight, values):
    """The values, and the shapes that the kernels rely on."""
    assert weight.shape == values.shape
    assert torch.equal(weight.widen(), values)
    assert weight.group == 16 or weight.group % RUN == 0
    assert weight.columns % RUN == 0
    for name, part in weight._tensors().items():
        width = weight.span if name in ("scales", "mins") else weight.group
        assert name == "codes" or part.shape == (len(values), -(-weight.columns // width))
    if weight.order is None:
        assert 0 <= weight.columns - weight.in_features < RUN
    else:
        assert (weight.order.dtype, len(weight.order)) == (torch.int32, weight.columns)
        assert weight.order[weight.order != -1].sort().values.tolist() == list(range(weight.in_features))


@pytest.mark.parametrize("kind", KINDS)
def test_packing_splitting_and_joining_keep_the_values(kind):
    rng = random.Random(kind)
    for seed in range(12):
        columns = rng.choice([rng.randint(1, 700), 16 * rng.randint(1, 40), 512])
        (weight, values), (other, below) = (random_grouped_with_values(kind, 3, columns, seed + at) for at in (0, 99))
        assert_holds(weight, values)
        assert weight.joins(other)
        weight, values = GroupedWeight.join([weight, other]).to(CPU), torch.cat([values, below])
        for _ in range(3):  # a share of a share, too
            assert_holds(weight, values)
            step = rng.choice([1, 16, 32])
            start = rng.randrange(0, weight.in_features, step)
            inputs = slice(start, start + step * rng.randint(1, 400 // step))
            rows = rng.choice([slice(None), torch.tensor([len(values) - 1, 0, 0], dtype=torch.int32)])
            weight, values = weight.split(rows, inputs), values[rows][:, inputs]
        assert_holds(weight, values)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "act-order"])
def test_a_share_of_whole_groups_takes_its_share_of_memory_and_needs_no_order(kind):
    weight = random_grouped(kind, 2, 1536)
    halves = [weight.split(slice(None), inputs) for inputs in (slice(768), slice(768, None))]
    assert all(half.order is None and half.nbytes <= 0.51 * weight.nbytes for half in halves)


@pytest.mark.parametrize(
    ("bits", "column", "code", "expected"),
    [(4, 17, 9, {1: 0x90}), (5, 6, 19, {6: 3, 18: 2}), (6, 25, 0b100001, {9: 0x10, 17: 0x80}), (8, 3, 200, {3: 200})],
)
def test_the_layout_of_a_run(bits, column, code, expected):
    codes = torch.zeros(1, RUN, dtype=torch.uint8)
    codes[0, column] = code
    packed = pack_codes(codes, bits)
    assert packed[0].tolist() == [expected.get(at, 0) for at in range(4 * bits)]
    assert torch.equal(unpack_codes(packed, bits), codes)


def test_pieces_that_differ_become_layers_side_by_side():
    pairs = [random_grouped_with_values(kind, 3, 256, seed) for seed, kind in enumerate([*KINDS, "fp8-blocks"])]
    ordered, values = random_grouped_with_values("act-order", 3, 512)
    for inputs in (slice(256), slice(256, None)):  # of one kind, but in two orders
        pairs.append((ordered.split(slice(None), inputs), values[:, inputs]))
    pairs.append((Weight(values[:, :256]), values[:, :256]))
    matrices, values = join([weight for weight, _ in pairs], CPU, torch.float32), torch.cat([v for _, v in pairs])
    assert len(matrices) == len(pairs) - 1

    kernels, bias, x = Kernels(CPU, torch.float32), torch.randn(len(values)), torch.randn(5, 256)
    biases = bias.split([matrix.shape[0] for matrix in matrices])
    layer = StackedLinear([kernels.linear(matrix, own) for matrix, own in zip(matrices, biases, strict=True)])
    torch.testing.assert_close(layer.apply(x), x @ values.T + bias)
    ids, rows = torch.randperm(len(values), dtype=torch.int32), torch.empty_like(values)
    layer.rows(ids, rows)
    assert torch.equal(rows, values[ids])
