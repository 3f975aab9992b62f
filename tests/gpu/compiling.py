"""Compile the kernels for a GPU that is not there, from the very calls that would launch them."""

import contextlib
import re
from types import SimpleNamespace
from unittest import mock

import torch

from kserve_llm.kernels import check as trials
from kserve_llm.kernels import experts_check
from kserve_llm.kernels.base import FP8, AttentionSpec
from kserve_llm.kernels.weight import Weight
from kserve_llm.runtime.runner import LocalRunner
from tests.gpu.checks import OPERATIONS, unchecked
from tests.gpu.experts_checks import without_the_check
from tests.support.checkpoints.grouped import random_grouped
from tests.support.experts import random_layer


@contextlib.contextmanager
def _compiling(capability):
    """Yields the distinct kernels that were asked for."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    compiled, run = {}, JITFunction.run

    def compile_only(function, *args, grid, warmup, **options):
        kernel = run(function, *args, grid=grid, warmup=True, **options)
        compiled[kernel.hash] = kernel

    absent = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,  # Triton keeps each device's kernels apart
        get_current_stream=lambda device: 0,
    )
    driver.set_active(absent)
    with mock.patch.object(JITFunction, "run", compile_only):
        yield compiled


def _describe(compiled):
    assert all(kernel.asm["cubin"] for kernel in compiled.values())
    return [(kernel.name, "cp.async.cg" in kernel.asm["ptx"], kernel.metadata.shared) for kernel in compiled.values()]


def every_kernel(capability, dtype, batch_invariant):
    """Each kernel's name, whether it prefetches 16 bytes at a time, and its shared memory, with heads like Llama's."""
    kernels = unchecked("cpu", dtype, batch_invariant)
    with _compiling(capability) as compiled:
        for operation in OPERATIONS:
            shape = {"key_dim": 128, "value_dim": 128} if operation == "attention" else {}
            getattr(trials, operation)(kernels, **shape)
    return _describe(compiled)


def attention(capability, dtype, group, key_dim, value_dim):
    spec = AttentionSpec(0.1, window=200, soft_cap=30.0, sinks=torch.zeros(group))
    with _compiling(capability) as compiled:
        trials.attention(unchecked("cpu", dtype), spec, 1, group, key_dim, value_dim)
    return _describe(compiled)


def chunked_attention(capability, group, key_dim, value_dim, latent):
    spec = AttentionSpec(0.1, window=200, chunked=True)
    with _compiling(capability) as compiled:
        trials.attention(unchecked("cpu", "bfloat16"), spec, 1, group, key_dim, value_dim, latent=latent)
    return _describe(compiled)


def fp8_cache(capability, dtype, key_dim):
    kernels = unchecked("cpu", dtype)
    kernels.cache_dtype = FP8
    with _compiling(capability) as compiled:
        trials.attention(kernels, key_dim=key_dim, value_dim=key_dim)
    assert all("e4m3" in each.asm["ptx"] for each in compiled.values() if each.name in ("_attend", "_write_cache"))
    return _describe(compiled)


def quantized(capability, dtype, kind, counts):
    """Each kernel's name, its shared memory and `_feeds_straight`. Then the kernels that smaller batches add."""
    from kserve_llm.kernels.cuda.fp8 import Fp8Linear
    from kserve_llm.kernels.cuda.grouped import TritonGroupedLinear

    kernels, weight = unchecked("cpu", dtype), random_grouped(kind, 128, 1024)
    with mock.patch("kserve_llm.kernels.cuda.grouped._is_hopper", return_value=capability == 90):
        layers = [TritonGroupedLinear(kernels, weight, torch.zeros(128))]
    if capability >= 89 and kind.startswith("fp8"):
        layers.append(Fp8Linear(kernels, weight, None))
    x, ids = torch.zeros(256, 1024, dtype=kernels.dtype), torch.zeros(257, dtype=torch.int32)

    def run(rows, first_id):
        for layer in layers:
            layer.apply(x[:rows])
            layer.rows(ids[first_id:][:rows], x[:rows])

    with _compiling(capability) as compiled, mock.patch("torch._scaled_mm"):
        for rows in counts:
            run(rows, 0)
        first = dict(compiled)
        for rows in range(1, max(16, *counts) + 1):
            run(rows, 1)
    assert all(kernel.asm["cubin"] for kernel in first.values())
    described = [(kernel.name, kernel.metadata.shared, _feeds_straight(kernel)) for kernel in first.values()]
    return described, [kernel.name for key, kernel in compiled.items() if key not in first]


def experts(capability, style, format):
    """The kernels of the start-up check, and those that other sizes of batch add."""
    kernels, layer = without_the_check("cpu", "bfloat16"), random_layer(style, format, 512, 256)
    with _compiling(capability) as compiled:
        experts_check.own_layer(kernels, *layer)
        first = dict(compiled)
        experts_check.layer(kernels, *layer, rows=[1, 16, 17, 48, 512])
    return _describe(first), [kernel.name for key, kernel in compiled.items() if key not in first]


def _feeds_straight(kernel):
    """Whether its loop uses tensor cores, prefetches all that it loads, and moves no weight between threads."""
    loop = re.search(r"(?ms)^( +)[^\n]*scf\.for.*?^\1\}", kernel.asm["ttgir"])
    return bool(loop) and "mma" in kernel.asm["ptx"] and not re.search(r"tt\.load|convert_layout|local_alloc", loop[0])


def kernels_for_other_batches(capability):
    """The kernels that other sizes of batch need, beyond those that the first ones compiled."""
    kernels = unchecked("cpu", "bfloat16")
    with _compiling(capability) as compiled:
        every = {"key_dim": 128, "value_dim": 128}
        trials.attention(kernels, **every)
        trials.linear(kernels)
        trials.low_rank(kernels)
        first = set(compiled)
        for count in (1, 14, 30, 600):
            steps = [[(1, 256)] * count, [(count, 2000)]]
            trials.attention(kernels, AttentionSpec(1, window=count), steps=steps, **every)
            trials.linear(kernels, rows=[count, count + 2])
            trials.low_rank(kernels, counts=[1] * count)
    return [kernel.name for key, kernel in compiled.items() if key not in first]


def kernels_for_a_requests_logits(capability):
    """Those that a head of an odd size needs, beyond what the runner compiled at its start."""
    head = unchecked("cpu", "bfloat16").linear(Weight(torch.zeros(33, 64)))
    network = SimpleNamespace(head=head, vocab_size=33, postprocess_logits=lambda logits: None)
    with _compiling(capability) as compiled:
        runner = LocalRunner(SimpleNamespace(kernels="triton", device="cpu"), network, None, None)
        first = set(compiled)
        for rows in range(1, 600, 8):
            runner.logits(torch.zeros(rows, 64, dtype=torch.bfloat16), [None] * rows)
    return [kernel.name for key, kernel in compiled.items() if key not in first]
