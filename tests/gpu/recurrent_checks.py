"""Checks of the kernels for recurrent layers, for any backend. Run as a module, it times them on a GPU."""

import functools
import logging
import random
import tempfile
from unittest import TestCase, mock

import torch

from kserve_llm.kernels import recurrent_check
from kserve_llm.kernels.base import Segments
from kserve_llm.kernels.check import _Data, compare
from kserve_llm.kernels.recurrent import Convolution, Scan, StateLayout
from tests.gpu.checks import GPU, unchecked
from tests.models.fused.test_families import assert_as_transformers, make_jobs
from tests.support.checkpoints.families import save_family
from tests.support.engine import load_engine
from tests.support.runner import load, random_prompts, reference_logprobs, runner_logprobs

REAL = {
    "qwen3.5-0.8b": {"heads": 16, "key_heads": 16, "key_dim": 128, "value_dim": 128, "delta": True},
    "qwen3-next": {"heads": 32, "key_heads": 16, "key_dim": 128, "value_dim": 128, "delta": True},
    "granite-4-h-tiny": {"heads": 48, "key_heads": 1, "key_dim": 128, "value_dim": 64, "delta": False},
}


def random_trial(operation, seed):
    pick = random.Random(f"{operation} {seed}")
    counts = pick.sample([pick.randint(1, 2), pick.randint(3, 9), pick.choice([17, 33, 70])], 3)
    if operation == "convolve":
        shape = {"taps": pick.randint(2, 4), "channels": pick.choice([5, 64, 530]), "bias": pick.random() < 0.5}
        return functools.partial(recurrent_check.convolve, counts=counts, silu=seed % 4 < 2, **shape)
    heads, key_heads = pick.choice([(1, 1), (2, 1), (2, 2)])
    shape = {"heads": heads, "key_heads": key_heads, "key_dim": pick.choice([8, 20, 128])}
    return functools.partial(
        recurrent_check.scan, counts=counts, value_dim=pick.choice([7, 32, 40]), delta=seed % 4 < 2, **shape
    )


def equals_reference(device, dtype, operation, seed):
    compare(random_trial(operation, seed), unchecked(device, dtype))


class Layer:
    """A convolution and a scan with random weights, and states for them."""

    def __init__(self, kernels, states, heads=2, key_heads=1, key_dim=16, value_dim=40, delta=True):
        self.kernels, self.data = kernels, _Data(kernels)
        rates, bias, skip = (self.data.normal(heads, dtype=torch.float32) for _ in range(3))
        self.scan = Scan(key_heads, key_dim, value_dim, -(rates - 3).exp(), bias, None if delta else skip)
        self.convolution = Convolution(self.data.normal(4, sum(self.scan.widths), dtype=torch.float32), None, True)
        self.tails = kernels.new_states(states, self.convolution.state_shape, self.data.dtype).zero_()
        self.states = kernels.new_states(states, self.scan.state_shape).zero_()

    def inputs(self, tokens):
        return self.data.normal(tokens, sum(self.scan.widths)), self.data.normal(tokens, self.scan.gate_width)

    def calls(self, x, gates, counts):
        """The two calls of a step in which sequence i goes on in state i, and where they leave the result."""
        starts, ints = [0, *torch.tensor(counts).cumsum(0).tolist()], self.data.ints
        writes = [index if row == count - 1 else -1 for index, count in enumerate(counts) for row in range(count)]
        segments = Segments(ints(starts), ints([-1] * len(counts)), max(counts))
        layout = StateLayout(segments, ints([*range(len(counts))]), ints(writes))
        mixed, out = torch.empty_like(x), x.new_empty(len(x), self.scan.widths[2])
        convolve = functools.partial(self.kernels.convolve, x, self.convolution, self.tails, layout, mixed)
        return convolve, functools.partial(self.kernels.scan, mixed, gates, self.scan, self.states, layout, out), out

    def step(self, x, gates, counts):
        convolve, scan, out = self.calls(x, gates, counts)
        convolve()
        scan()
        return out


def the_bits_hold_in_any_chunks_and_crowd(kernels, **shape):
    alone, crowded = Layer(kernels, 3, **shape), Layer(kernels, 3, **shape)
    x, gates = alone.inputs(27)
    whole, parts = alone.step(x, gates, [27]), []
    for own in zip(x.split([1, 2, 18, 5, 1]), gates.split([1, 2, 18, 5, 1]), strict=True):
        others = [1, 1] if len(own[0]) == 1 else [3, 1]
        joined = [torch.cat(pair) for pair in zip(own, crowded.inputs(sum(others)), strict=True)]
        parts.append(crowded.step(*joined, [len(own[0]), *others])[: len(own[0])])
    assert whole.abs().max() > 0
    assert torch.equal(torch.cat(parts), whole)


def batch_invariance_holds(device, dtype, shape):
    the_bits_hold_in_any_chunks_and_crowd(unchecked(device, dtype, batch_invariant=True), **shape)


def chunks_survive_one_token_repeated(device, dtype):
    """Equal keys at full strength and no decay: the worst case for the triangular system."""

    def trial(kernels):
        layer = Layer(kernels, 1, heads=1, value_dim=16)
        x, gates = (each.repeat(70, 1) for each in layer.inputs(1))
        gates[:, 0], gates[:, 1] = -20, 20
        return [layer.step(20 * x, gates, [70])]

    compare(trial, unchecked(device, dtype))


def a_draft_may_overwrite_the_state_that_it_read(device, dtype):
    """Its first token stores to that row, and each later one to a row of its own."""

    def trial(kernels, counts):
        layer, tokens = Layer(kernels, sum(counts), heads=1, value_dim=16), sum(counts)
        layer.tails.copy_(layer.data.normal(*layer.tails.shape))
        starts, ints = [0, *torch.tensor(counts).cumsum(0).tolist()], layer.data.ints
        segments = Segments(ints(starts), ints([-1] * len(counts)), max(counts))
        x, layout = layer.inputs(tokens)[0], StateLayout(segments, ints(starts[:-1]), ints([*range(tokens)]))
        kernels.convolve(x, layer.convolution, layer.tails, layout, out := torch.empty_like(x))
        return [out, layer.tails]

    for counts in ([2], [1, 3, 4], [2, 5]):
        compare(functools.partial(trial, counts=counts), unchecked(device, dtype))


def a_broken_scan_gives_way(device):
    """First without its chunks, and then to the reference."""
    trial = functools.partial(recurrent_check.scan, counts=[17], heads=1, key_heads=1, value_dim=16)
    for broken, said in (("_scan_chunks", "without scanning in chunks"), ("_scan_tokens", "CUDA graphs are off")):
        kernels = unchecked(device, "float16")
        kernels._recurrent_shapes = set()
        with (
            mock.patch(f"kserve_llm.kernels.cuda.recurrent.{broken}"),
            TestCase().assertLogs("kserve_llm", logging.WARNING) as log,
        ):
            compare(trial, kernels)
        assert said in log.output[0]


def assert_replies_as_transformers(folder, device):
    """In float32, through chunks, a saved state, and drafts that hit and miss."""
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "max_model_len": 128}
    engine, jobs = load_engine(folder, device=device, dtype="float32", **sizes), make_jobs()
    replies = engine.generate(jobs) + engine.generate(jobs[-1:])
    assert_as_transformers(folder, [*jobs, jobs[-1]], replies, 1e-3)
    assert (engine.info.path, engine.stats().prefix_hit_tokens > 0) == ("fused", True)
    return engine


def half_precision_is_as_close_as_transformers(device, family, **settings):
    """The chunks are long enough for a GPU to scan them as matrix products."""
    with tempfile.TemporaryDirectory() as folder:
        save_family(folder, family, dtype=torch.bfloat16)
        sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 128, "max_model_len": 256}
        runner, prompts = load(folder, device=device, **sizes | settings), random_prompts([150, 9, 41])
        exact, theirs = (reference_logprobs(folder, prompts, kind) for kind in (torch.float32, torch.bfloat16))
    ours = runner_logprobs(runner, prompts, chunk=70)
    error, allowed = ((torch.cat(each) - torch.cat(exact)).abs().mean() for each in (ours, theirs))
    assert error <= 1.5 * allowed
    if runner.info.batch_invariant:
        assert torch.equal(runner_logprobs(runner, prompts[:1], chunk=23, decode=12)[0], ours[0])
    return runner


def compiles(capability, dtype, model):
    """Each kernel's name and its shared memory."""
    from tests.gpu.compiling import _compiling

    layer = Layer(unchecked("cpu", dtype), 2, **REAL[model])
    with _compiling(capability) as compiled:
        for counts in ([1], [40, 1], [1, 1], [17], [3, 64], [2, 1]):
            layer.step(*layer.inputs(sum(counts)), counts)
    return sorted((kernel.name, kernel.metadata.shared) for kernel in compiled.values())


def print_timings():
    from triton.testing import do_bench_cudagraph

    steps = {"decode 1": [1], "decode 32": [1] * 32, "decode 256": [1] * 256, "prompt 2048": [2048]}
    steps["255 and a prompt of 256"] = [1] * 255 + [256]
    for model, shape in REAL.items():
        for invariant in (False, True):
            layer = Layer(unchecked(GPU, "bfloat16", invariant), 256, **shape)
            for name, counts in steps.items():
                if max(counts) > 1 or not invariant:
                    *calls, _ = layer.calls(*layer.inputs(sum(counts)), counts)
                    convolve, scan = (1000 * do_bench_cudagraph(call, rep=10) for call in calls)
                    print(f"{model}, {name}{', invariant' * invariant}: convolve {convolve:.1f} us, scan {scan:.1f} us")


if __name__ == "__main__":
    print_timings()
