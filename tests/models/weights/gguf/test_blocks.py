"""Every type that the gguf package can read, held to its values there."""

import gguf
import numpy as np
import pytest
import torch

from kserve_llm.models.weights.gguf.blocks import READERS, read_blocks
from kserve_llm.models.weights.gguf.tensors import FLOATS, held_bytes
from kserve_llm.storage.gguf import TensorInfo

Type = gguf.GGMLQuantizationType


def random_rows(name, rows, columns):
    """Any bytes are a block, unless its scales are not finite. Sparse bytes give groups of equal codes, and zeros."""
    generator = np.random.default_rng(0)
    weights, size = gguf.GGML_QUANT_SIZES[Type[name]]
    count = rows * columns // weights
    blocks = generator.integers(0, 256, (2 * count, size), dtype=np.uint8)
    blocks[::5] *= generator.random(blocks[::5].shape) < 0.3
    blocks[1], blocks[2] = 0, 0x11
    with np.errstate(all="ignore"):
        sane = np.abs(gguf.dequantize(blocks, Type[name])).max(axis=1) < 1e30
    return blocks[sane][:count].reshape(rows, -1)


def test_no_type_of_the_package_is_left_out():
    def is_readable(kind):
        try:
            gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
        except NotImplementedError:
            return False
        return True

    assert {kind.name for kind in Type if is_readable(kind)} == READERS.keys() | FLOATS.keys()


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize(("rows", "columns"), [(50, 768), (1, 256)])
def test_values_are_unchanged_and_stay_small(monkeypatch, name, rows, columns):
    monkeypatch.setattr("kserve_llm.models.weights.gguf.blocks._WEIGHTS_AT_ONCE", 7 * 768)  # the last band has one row
    stored = random_rows(name, 50, columns)[:rows]
    weight = read_blocks(torch.from_numpy(stored), name)
    assert torch.equal(weight.widen(), torch.from_numpy(gguf.dequantize(stored, Type[name])))
    assert weight.nbytes == held_bytes(TensorInfo(None, 0, stored.nbytes, (rows, columns), name))
    as_in_the_file = name[:2] in ("Q4", "Q5", "Q6", "Q8")
    assert weight.nbytes <= (1.03 * stored.nbytes if as_in_the_file else rows * columns * 10 / 8)
