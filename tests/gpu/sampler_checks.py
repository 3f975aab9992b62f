"""Checks of a GPU's sampler. They run on a real one, and on the pretend one."""

import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch

from kserve_llm.kernels.sampling import SamplingKernels
from kserve_llm.parameters import Sampling
from kserve_llm.sampling.gpu import GpuSampler
from kserve_llm.sampling.rows import History, Row
from kserve_llm.sampling.sampler import sample


def sampler_of_logits(vocabulary, sequences, kernels="triton"):
    """A sampler whose states are the logits themselves."""
    runner = SimpleNamespace(
        info=SimpleNamespace(kernels=kernels, vocab_size=vocabulary, max_num_seqs=sequences),
        kernels=SimpleNamespace(device=torch.device("cuda")),
        sampled=torch.zeros(max(sequences, 64) + 1, 2, dtype=torch.int32, device="cuda"),
        graph_states=None,
        logits=lambda states, adapters, out: out.copy_(states),
    )
    return GpuSampler(runner)


def the_kernels_equal_their_twins(vocabulary):
    from kserve_llm.kernels.cuda import sampling

    assert sampling.load_sampling_kernels(torch.device("cuda"), vocabulary) == (
        sampling.penalize,
        sampling.mask,
        sampling.draw,
    )


def compiled_kernels(capability):
    """The names of those that compile for a GPU that is not there, at Llama 3's vocabulary."""
    from kserve_llm.kernels.cuda import sampling
    from tests.gpu.compiling import _compiling

    with _compiling(capability) as compiled:
        sampling.trial(SamplingKernels(sampling.penalize, sampling.mask, sampling.draw), torch.device("cpu"), 128256)
    return [kernel.name for kernel in compiled.values() if kernel.asm["cubin"]]


def the_draw_equals_its_twin_on_awkward_rows(vocabulary):
    from kserve_llm.kernels.cuda.sampling import draw

    pick, torch_random = random.Random(0), torch.Generator().manual_seed(0)
    normal = 5 * torch.randn(vocabulary, generator=torch_random)
    few = torch.full_like(normal, -torch.inf).index_fill_(0, torch.tensor([3, vocabulary - 1]), 1.0)
    spoiled = [normal.clone().index_fill_(0, torch.tensor([5]), value) for value in (torch.nan, torch.inf)]
    rows = [normal, normal.round(), torch.zeros_like(normal), few, torch.full_like(normal, -torch.inf), *spoiled]
    kinds = [(0, 0, 1, 0), (1, 0, 0.9, 0), (4, 50, 0.6, 0), (1, vocabulary + 7, 1, 0.01)]
    logits = torch.stack([row for row in rows for _ in kinds]).cuda()
    table = [(*kind, pick.choice([0, 1 - 2**-53]) if row is few else pick.random()) for row in rows for kind in kinds]
    settings, results = torch.tensor(table, dtype=torch.float64, device="cuda"), []
    for kernel in (draw, SamplingKernels().draw):
        tokens = torch.full((len(logits),), -1, device="cuda")
        kernel(logits, settings, torch.empty_like(logits, dtype=torch.int32), tokens)
        results.append(tokens.tolist())
    assert results[0] == results[1]
    assert 0 <= min(results[0]) <= max(results[0]) < vocabulary


def it_samples_as_a_cpu_does(count, kernels, no_waiting):
    """Without top-k and top-p, whose survivors a CPU puts in another order before it picks one."""
    kinds = [{"temperature": 0.0}, {}, {"min_p": 0.1}, {"top_k": 1}, {"typical_p": 0.7, "top_k": 90}]
    kinds += [{"temperature": 20.0, "top_p": 1e-6}, {"temperature": 20.0, "top_k": 2, "top_p": 0.3}]  # one survives
    kinds += [{"repetition_penalty": 2.0, "frequency_penalty": 1.0, "presence_penalty": 0.5, "top_logprobs": 5}]
    kinds += [{"logit_bias": {7: 9.0, 2: 50.0}, "min_tokens": 3, "top_logprobs": 2}]
    logits, rows = 6 * torch.randn(count, 1000, generator=torch.Generator().manual_seed(0)), []
    for index in range(count):
        sampling = Sampling(9, **{"temperature": 0.9, "seed": index} | kinds[index % len(kinds)])
        row = Row(sampling, 0, 1, frozenset({2}), History(range(0, 1000, 2)), slot=count - 1 - index, state=index)
        row.history.reply.update([*range(0, 1000, 3), *range(0, 1000, 5)])
        rows.append(replace(row, mask=np.full(32, -0x7FFFFFF2, np.int32)) if index % 2 else row)
    logits[1, 9] = torch.nan
    sampler, moved = sampler_of_logits(1000, count, kernels), logits.cuda()
    with no_waiting:
        scores = sampler.sample(moved, rows)
    found, wanted = scores.result(), sample(logits, rows).result()
    assert found.pop(1) is wanted.pop(1) is None
    assert_alike(found, wanted)


def assert_alike(found, wanted):
    """Two lists of scored tokens have the same ids, and nearly the same logprobs."""
    ours, theirs = ([pair for token in tokens for pair in (token[:2], *token.top)] for tokens in (found, wanted))
    assert [token for token, _ in ours] == [token for token, _ in theirs]
    np.testing.assert_allclose([value for _, value in ours], [value for _, value in theirs], atol=1e-3)
