"""What --quantize int4 and fp8 do to a matrix, beside llama.cpp's own rounding."""

import gguf
import pytest
import torch

from kserve_llm.kernels.weight import FORMATS, Weight

CPU = torch.device("cpu")
INT4, FP8 = FORMATS["int4"], FORMATS["fp8"]


def rounded(floats, format):
    return Weight(floats, format).for_kernels(CPU)


def error(values, floats):
    return ((values - floats).norm() / floats.norm()).item()


@pytest.mark.parametrize("size", [1e-7, 0.02, 3e4])
@pytest.mark.parametrize("tails", [3.0, 100.0], ids=["outliers", "normal"])
def test_int4_is_closer_than_q4_0_at_about_its_size(size, tails):
    torch.manual_seed(0)
    floats = torch.distributions.StudentT(tails).sample((64, 1024))
    blocks = gguf.quantize(floats.numpy(), gguf.GGMLQuantizationType.Q4_0)
    theirs = error(torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q4_0)), floats)
    ours = rounded(floats * size, INT4)
    assert error(ours.widen() / size, floats) < 0.9 * theirs
    assert ours.nbytes == INT4.nbytes(64, 1024, torch.float32) < 1.03 * blocks.nbytes


@pytest.mark.parametrize(("format", "bound"), [(INT4, 0.08), (INT4.head, 0.02), (FP8, 0.03)], ids=["4", "6", "fp8"])
@pytest.mark.parametrize("columns", [7, 48, 300, 576])
def test_any_width_and_degenerate_rows(format, bound, columns):
    floats = torch.randn(40, columns, generator=torch.Generator().manual_seed(0)).bfloat16()
    floats[0], floats[1], floats[2, :32], floats[3] = 0, 0.5, 0, floats[3].abs() + 1
    before = floats.clone()
    values = rounded(floats, format).widen()
    assert torch.equal(floats, before)
    assert not values[0].any()
    assert error(values, floats.float()) < bound
    assert error(values[1], floats[1].float()) < 0.01
    assert torch.equal(rounded(floats[5:9], format).widen(), values[5:9])
