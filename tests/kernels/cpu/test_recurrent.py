"""The C++ kernels of recurrent layers."""

import pytest
import torch

from kserve_llm.kernels.check import compare
from kserve_llm.kernels.select import select_kernels
from tests.gpu.recurrent_checks import Layer, random_trial, the_bits_hold_in_any_chunks_and_crowd


@pytest.fixture(scope="module")
def kernels():
    kernels = select_kernels("auto", torch.device("cpu"), torch.float32)
    assert kernels.name != "reference"
    return kernels


@pytest.mark.parametrize("operation", ["convolve", "scan"])
def test_kernel_equals_its_reference(kernels, operation):
    for seed in range(12):
        compare(random_trial(operation, seed), kernels)


@pytest.mark.parametrize("delta", [True, False])
def test_the_bits_hold_in_any_chunks_and_crowd(kernels, delta):
    the_bits_hold_in_any_chunks_and_crowd(kernels, delta=delta, value_dim=76)


def test_a_state_that_is_not_there_is_an_error(kernels):
    layer = Layer(kernels, states=1)
    for call in layer.calls(*layer.inputs(2), [1, 1])[:2]:
        with pytest.raises(RuntimeError, match="a state lies outside"):
            call()
