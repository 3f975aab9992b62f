"""The C++ kernels of recurrent layers."""

import pytest
import torch

from kserve_llm.kernels.check import compare
from tests.gpu.recurrent_checks import Layer, random_trial, the_bits_hold_in_any_chunks_and_crowd
from tests.kernels.cpu.kit import each_backend, load

pytestmark = each_backend


@pytest.fixture
def kernels(name):
    return load(name, torch.float32)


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
