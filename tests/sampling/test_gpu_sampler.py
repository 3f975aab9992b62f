"""A GPU's sampler, on the pretend device."""

import multiprocessing
from dataclasses import replace
from unittest import mock

import pytest
import torch

from kserve_llm.errors import StartupError
from kserve_llm.kernels.sampling import KERNEL_ROWS, SamplingKernels, sampler_bytes
from kserve_llm.parameters import Sampling
from kserve_llm.sampling.rows import History, Row
from tests.gpu import sampler_checks
from tests.support.pretend import pretend_gpu

pytest.importorskip("triton")
pytestmark = pytest.mark.pretend


@pytest.fixture
def gpu():
    with pretend_gpu() as gpu:
        yield gpu


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("kserve_llm.kernels.cuda.sampling._BLOCK", 256)


def test_the_kernels_equal_their_twins(gpu):
    sampler_checks.the_kernels_equal_their_twins(9001)


@pytest.mark.parametrize("vocabulary", [301, pytest.param(40, marks=pytest.mark.slow)])
def test_the_draw_equals_its_twin_on_awkward_rows(gpu, small_blocks, vocabulary):
    sampler_checks.the_draw_equals_its_twin_on_awkward_rows(vocabulary)


@pytest.mark.parametrize(("rows", "kernels"), [(18, "triton"), (140, "reference")])
def test_it_samples_as_a_cpu_does_without_waiting(gpu, rows, kernels):
    sampler_checks.it_samples_as_a_cpu_does(rows, kernels, gpu.watch())


@pytest.mark.slow
@pytest.mark.triton
@pytest.mark.parametrize("capability", [80, 89, 90])
def test_the_kernels_compile(capability, monkeypatch):
    """In a process of its own, where Triton has never been told to interpret."""
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(sampler_checks.compiled_kernels, [capability]) == ["_penalize", "_mask", "_draw"]


def test_a_broken_kernel_gives_way_to_its_twin(gpu, monkeypatch, caplog):
    from kserve_llm.kernels.cuda import sampling

    monkeypatch.setattr(sampling, "draw", lambda logits, settings, scratch, out: out.copy_(logits.argmax(-1)))
    kernels = sampling.load_sampling_kernels(torch.device("cuda"), 100)
    assert kernels == (sampling.penalize, sampling.mask, SamplingKernels().draw)
    assert "KERNEL CHECK FAILED: the slow reference replaces draw in sampling" in caplog.text


def test_a_kernel_that_leaves_the_gpu_unusable_stops_the_start(gpu):
    from kserve_llm.kernels.cuda import sampling

    sticky = mock.Mock(side_effect=RuntimeError("an illegal memory access"))
    with (
        mock.patch.object(sampling, "penalize", sticky),
        mock.patch("torch.cuda.synchronize", sticky),
        pytest.raises(StartupError, match="penalize left the GPU unusable; pass --kernels reference"),
    ):
        sampling.load_sampling_kernels(torch.device("cuda"), 100)


def test_it_holds_no_more_than_sizing_reserves(gpu):
    vocabulary, sequences = 4096, 160
    states, before = torch.zeros(sequences, vocabulary, device="cuda"), gpu.allocated
    sampler = sampler_checks.sampler_of_logits(vocabulary, sequences, "reference")
    sampling = Sampling(temperature=1.0, typical_p=0.5, top_logprobs=5, repetition_penalty=2.0)
    row = Row(sampling, 0, 0, frozenset())
    sampler.sample(states, [replace(row, history=History([1]), slot=at, state=at) for at in range(sequences)]).result()
    pool = 4 * vocabulary * KERNEL_ROWS  # graphs keep their temporaries apart, and this sampler has no graphs
    assert 0.8 < (gpu.peak - before + pool) / sampler_bytes(sequences, vocabulary) <= 1
