"""Checks of the kernels for quantized weights. They run on a GPU, on the pretend one, and under the interpreter."""

import functools
import logging
import random
from unittest import TestCase, mock

import torch

from kserve_llm.kernels import check as trials
from kserve_llm.kernels.base import FP8
from kserve_llm.kernels.groups import GroupedWeight
from tests.gpu.checks import ints, rows_multiplied_alike, unchecked
from tests.support.checkpoints.grouped import random_grouped, random_grouped_with_values


def _triton_layer(kernels, weight, bias=None):
    """No reference can stand in for it."""
    from kserve_llm.kernels.cuda.grouped import TritonGroupedLinear

    return TritonGroupedLinear(kernels, weight, bias)


def _close(found, wanted, tolerance):
    torch.testing.assert_close(found.float().cpu(), wanted, rtol=0, atol=tolerance * float(wanted.abs().max()))


def equals_the_dequantized_product(device, dtype, kind, seed):
    """The first seed takes the smallest shape that has two tiles and a short group. Others take a rank's share too."""
    kernels, pick = unchecked(device, dtype, batch_invariant=seed % 4 == 3), random.Random(f"{kind} {seed}")
    outputs, inputs, rows = 5, 170, 2
    if seed:
        outputs, inputs = pick.randint(1, 150), pick.choice([pick.randint(1, 700), 1024, 1100])
        rows = pick.choice([1, 16, 17, 64, 65, 140])
    weight, values = random_grouped_with_values(kind, outputs, inputs, seed)
    if seed % 3 == 2:
        share = slice(inputs // 3, inputs - inputs // 4)
        weight, values = weight.split(slice(None), share), values[:, share]
    data = trials._Data(kernels)
    bias = data.normal(outputs) if pick.random() < 0.5 else None
    layer, x = _triton_layer(kernels, weight, bias), data.strided(rows, values.shape[1])[1]
    buffer, out = data.strided(rows, outputs, dtype=torch.float32)
    wanted = buffer.to("cpu", copy=True)
    wanted[:, -outputs:] = x.float().cpu() @ values.to(kernels.dtype).float().T
    wanted[:, -outputs:] += 0 if bias is None else bias.float().cpu()
    layer(x, out)
    _close(buffer, wanted, 2e-5 if weight.mins is None else 2e-3 / 64 ** (dtype == "float32"))

    ids = [outputs - 1, pick.randrange(outputs)]
    buffer, found = data.strided(2, values.shape[1], dtype=torch.float32)
    wanted = torch.cat((buffer[:, : -values.shape[1]].cpu(), values[ids]), dim=1)
    layer.rows(ints(ids, device), found)
    _close(buffer, wanted, 0 if weight.mins is None else 1e-7)  # a fused multiply-add rounds once, not twice


def every_fp8_code_is_read_exactly(device):
    codes = torch.arange(256, dtype=torch.uint8)
    codes = codes[codes & 127 != 127].view(FP8)[None]
    out = torch.empty(1, 254, device=device)
    layer = _triton_layer(unchecked(device, "float16"), GroupedWeight.pack(codes, 8, 254, torch.full((1, 1), 3e4)))
    layer.rows(ints([0], device), out)
    assert torch.equal(out.cpu(), codes.float() * 3e4)


@rows_multiplied_alike
def a_row_has_the_same_bits_in_any_batch(device, dtype, kind, batch_invariant):
    """Its pieces are summed by one program or by several, and beside rows of NaN."""
    kernels = unchecked(device, dtype, batch_invariant)
    data = trials._Data(kernels)
    layer, x = _triton_layer(kernels, random_grouped(kind, 20, 1540), data.normal(20)), data.normal(70, 1540)
    x[5] = torch.nan
    whole = layer.apply(x, torch.float32)
    assert (layer._pieces, whole.isnan().any(dim=1).sum()) == (3, 1)
    for rows in (slice(69, 70), slice(3, 40)):
        torch.testing.assert_close(layer.apply(x[rows], torch.float32), whole[rows], rtol=0, atol=0, equal_nan=True)


def a_matmul_that_fails_its_check_gives_way_for_its_kind_alone(device):
    kernels = unchecked(device, "float16", batch_invariant=True)
    plain, ordered = (random_grouped(kind, 4, 64) for kind in ("zeros", "act-order"))
    with (
        mock.patch("kserve_llm.kernels.cuda.grouped._reorder"),  # does nothing
        TestCase().assertLogs("kserve_llm", logging.WARNING) as log,
    ):
        layers = [kernels.linear(weight) for weight in (ordered, plain, ordered)]
    assert [type(layer).__name__ for layer in layers] == ["GroupedLinear", "TritonGroupedLinear", "GroupedLinear"]
    assert (kernels.captures, kernels.batch_invariant, len(log.output)) == (True, False, 1)
    assert "FAILED: the slow reference replaces the 4-bit matmul of shape (4, 64). Results are no" in log.output[0]


def passes_its_check_and_replays(device, dtype, kind, outputs, inputs, layer_name="TritonGroupedLinear"):
    kernels, weight = unchecked(device, dtype), random_grouped(kind, outputs, inputs)
    bias = torch.linspace(-1, 1, outputs)

    def replayed(kernels):
        data, layer = trials._Data(kernels), kernels.linear(weight, bias)
        ids, x, out = data.ints([0, 1, 2]), data.normal(3, inputs), data.normal(3, outputs)
        replay = kernels.capture(lambda: (layer.rows(ids, x), layer(x.mul_(inputs**0.5), out)))
        ids += outputs - 3
        replay()
        return [x, out]

    with TestCase().assertNoLogs("kserve_llm", logging.WARNING):
        assert type(kernels.linear(weight, bias)).__name__ == layer_name
    trials.compare(replayed, kernels, 0.05 if layer_name == "Fp8Linear" else None)


def torchs_fp8_matmul_rounds_each_token_by_itself(device, dtype, kind, outputs, inputs):
    """Tokens of very different sizes, one of zeros and one of NaN, against their rounding in torch."""
    kernels, (weight, values) = unchecked(device, dtype), random_grouped_with_values(kind, outputs, inputs)
    layer, x = kernels.linear(weight), trials._Data(kernels).normal(6, inputs)
    x *= torch.tensor([[1], [300], [0.01], [0], [1], [torch.nan]], device=device)
    x[4, :128] *= 50
    groups = x.float().cpu()[:5].split(weight.group, dim=1)
    scales = [group.abs().amax(dim=1, keepdim=True).clamp_min(1e-20) / 448 for group in groups]
    rounded = torch.cat(
        [(group / scale).to(FP8).float() * scale for group, scale in zip(groups, scales, strict=True)], 1
    )
    assert type(layer).__name__ == "Fp8Linear"
    for found, wanted in zip(layer.apply(x), rounded @ values.T, strict=False):
        _close(found, wanted, 2e-3 if dtype == "float16" else 1e-2)
    _close(layer.apply(x[:1], torch.float32), x[:1].float().cpu() @ values.to(kernels.dtype).float().T, 2e-5)  # logits


def a_failing_fp8_matmul_gives_way_to_tritons(device):
    kernels, weight = unchecked(device, "float16"), random_grouped("fp8-rows", 16, 64)
    with (
        mock.patch("torch._scaled_mm", side_effect=RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")),
        TestCase().assertLogs("kserve_llm", logging.WARNING) as log,
    ):
        trials.compare(functools.partial(trials.quantized_linear, weight=weight, bias=None, rows=[1]), kernels)
    assert (type(kernels.linear(weight)).__name__, kernels.replaced, len(log.output)) == ("TritonGroupedLinear", [], 1)
    assert "is slower, without torch's FP8 matmul. RuntimeError: CUBLAS_STATUS_NOT_SUPPORTED" in log.output[0]
