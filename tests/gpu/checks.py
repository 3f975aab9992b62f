"""Checks of the Triton kernels that take a device. They run on a GPU, and on a CPU under Triton's interpreter."""

import contextlib
import functools
import itertools
import logging
import random
import tempfile
from dataclasses import replace
from unittest import TestCase, mock

import numpy as np
import pytest
import torch

from kserve_llm.config import EngineConfig
from kserve_llm.engine.loop import Engine
from kserve_llm.kernels import check as trials
from kserve_llm.kernels.base import FP8, AttentionSpec, Layout, LowRankWeights, Segments
from kserve_llm.kernels.reference import Kernels
from kserve_llm.kernels.select import select_kernels
from kserve_llm.kernels.weight import FORMATS, Weight
from kserve_llm.parameters import Sampling
from kserve_llm.runtime.start import load_runner
from kserve_llm.types import BLOCK_SIZE, Job
from tests.support.adapters import install, peft_model, save_adapter
from tests.support.runner import largest_error, random_prompts, reference_logprobs, runner_logprobs
from tests.support.tiny import save_tiny_model

GPU = "cuda:0"
OPERATIONS = ["rms_norm", "rope", "gated_activation", "write_cache", "attention", "linear", "low_rank"]
MODELS = {
    "llama": {},
    "qwen3": {"head_dim": 32},
    "gemma2": {"head_dim": 16, "sliding_window": 12, "attn_logit_softcapping": 2.0},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, "sliding_window": 12},
    "gpt_neox": {},  # packed
    "bloom": {},  # the fallback
}

# The interpreter multiplies through BLAS, where a row's bits depend on its place in the tile. On a GPU they do not.
rows_multiplied_alike = mock.patch("numpy.matmul", lambda a, b, dtype: np.einsum("ik,kj->ij", a, b, dtype=dtype))


def unchecked(device, dtype, batch_invariant=False):
    """No reference can stand in for these."""
    from kserve_llm.kernels.cuda.backend import TritonKernels

    return TritonKernels(torch.device(device), getattr(torch, dtype), batch_invariant)


def skip_without_fp8():
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def random_shape(operation, seed, device):
    pick = random.Random(f"{operation} {seed}")
    rows = pick.randint(1, 5)
    if operation == "rms_norm":
        return {"rows": rows, "heads": pick.randint(1, 9), "width": pick.choice([1, 16, 72, 128, 960])}
    if operation == "rope":
        width = pick.choice([8, 64, 80, 256])
        heads = {"heads": pick.randint(1, 15), "kv_heads": pick.randint(1, 5)}
        return heads | {"rows": rows, "width": width, "rotated": pick.choice([width, width // 2])}
    if operation == "gated_activation":
        return {"rows": rows, "width": pick.randint(1, 3000)}
    if operation == "linear":
        counts = [pick.randint(1, 16), pick.randint(17, 128), pick.choice([129, 1100])]
        return {"rows": counts, "depth": pick.randint(1, 400), "columns": pick.randint(1, 150)}
    if operation == "low_rank":
        sizes = {"depth": pick.choice([24, 250, 1100]), "columns": pick.randint(4, 700), "rank": pick.randint(1, 40)}
        return sizes | {"counts": [pick.choice([1, 1, 5, 16, 33]) for _ in range(pick.randint(2, 6))]}
    key_dim, value_dim = pick.choice([(8, 8), (64, 64), (80, 80), (128, 128), (192, 128), (256, 256)])
    shape = {"kv_heads": pick.randint(1, 2), "key_dim": key_dim, "value_dim": value_dim}
    if operation == "write_cache":
        return shape | {"kv_heads": pick.randint(1, 9)}
    group = pick.choice([1, 3, 4, 7, 20])
    sinks = torch.linspace(-2, 4, shape["kv_heads"] * group, device=device)
    spec = AttentionSpec(
        pick.choice([1.0, key_dim**-0.5]),
        window=[None, 1, 16, 37, 150][seed % 5],
        soft_cap=pick.choice([None, 2.0]),
        sinks=pick.choice([None, sinks]),
    )
    counts = [1, *(pick.choice([1, 2, 4, 5, 17, 32, 33, 40]) for _ in range(2))]
    step = [(count, count + pick.choice([0, 15, 127, 128, 300])) for count in counts]
    return shape | {"spec": spec, "group": group, "steps": [step]}


def equals_reference(device, dtype, operation, seed):
    kernels = unchecked(device, dtype, batch_invariant=seed % 4 == 3)
    trials.compare(functools.partial(getattr(trials, operation), **random_shape(operation, seed, device)), kernels)


def chunked_and_latent_attention_equal_their_reference(device, dtype):
    """Chunks that end inside a tile and inside a split, and latent heads that take one run and several."""
    steps = [[(1, 300), (5, 152), (40, 170), (1, 151)]]
    for invariant, window, shape in (
        (False, 150, {"kv_heads": 2, "group": 5}),
        (True, 48, {"group": 3, "key_dim": 40, "value_dim": 24, "latent": True}),
        (False, None, {"group": 32, "key_dim": 80, "value_dim": 64, "latent": True}),
    ):
        spec = AttentionSpec(0.2, window, chunked=window is not None)
        trial = functools.partial(trials.attention, spec=spec, steps=steps, **shape)
        trials.compare(trial, unchecked(device, dtype, invariant))


def capture_trial(kernels):
    """A replay must see new inputs, a new layout, and an adapter that came after the capture."""
    data = trials._Data(kernels)
    layout, later = data.layout((1, 1), (1, 17)), data.layout((1, 1), (18, 2))
    x, out = data.normal(len(layout.cache_slots), 64), data.normal(len(layout.cache_slots), 4, 64)
    joined, cache = x.new_empty(len(x), 6, 64), kernels.new_cache(4, 1, 64, 64)
    layer, adapters = kernels.linear(Weight(data.normal(6 * 64, 64) / 8)), kernels.low_rank(64, 6 * 64, 1, 16)

    def run():
        layer(x, joined.flatten(1))
        adapters(x, joined.flatten(1), layout.segments)
        kernels.write_cache(joined[:, 4:5], joined[:, 5:], cache, layout)
        kernels.attention(joined[:, :4], cache, layout, AttentionSpec(0.1), out)

    replay = kernels.capture(run)
    for buffer in (x, out, cache.keys, cache.values):
        buffer.copy_(data.normal(*buffer.shape))
    for name in ("cache_slots", "context_lens", "block_tables"):
        getattr(layout, name).copy_(getattr(later, name))
    adapters.put(0, adapters.pack([LowRankWeights(0, data.normal(4, 64) / 8, data.normal(6 * 64, 4) / 2, 1.0)]))
    layout.segments.adapter_slots[1] = 0
    replay()
    return [joined, out]


def passes_the_start_up_check(device, dtype, batch_invariant):
    kernels = select_kernels("triton", torch.device(device), getattr(torch, dtype), batch_invariant)
    trials.compare(capture_trial, kernels)
    assert (kernels.name, kernels.replaced, kernels.captures) == ("triton", [], True)
    assert kernels.batch_invariant == batch_invariant
    assert kernels.fast_paths == unchecked(device, dtype).fast_paths


def a_broken_kernel_gives_way_to_its_reference(device):
    with (
        mock.patch("kserve_llm.kernels.cuda.backend.TritonKernels.rope"),  # does nothing
        mock.patch(
            "kserve_llm.kernels.cuda.backend.TritonKernels.write_cache",
            side_effect=RuntimeError("no such device function"),
        ),
        TestCase().assertLogs("kserve_llm", logging.WARNING) as log,
    ):
        kernels = select_kernels("triton", torch.device(device), torch.float16, batch_invariant=True)
        assert (kernels.replaced, kernels.captures, kernels.batch_invariant) == (["rope", "write_cache"], False, False)
        trials.compare(trials.rope, kernels)
        trials.compare(capture_trial, kernels)
    assert "FAILED: the slow reference replaces rope. Results are no longer batch-invariant." in log.output[0]
    assert "write_cache. CUDA graphs are off. RuntimeError: no such device function" in log.output[1]


def attention_is_checked_again_for_the_models_own_heads(device):
    from kserve_llm.kernels.cuda.attention import attention

    def wrong_when_narrow(queries, cache, layout, spec, out, **options):
        attention(queries * (1 + (cache.key_dim == 32)), cache, layout, spec, out, **options)

    with mock.patch("kserve_llm.kernels.cuda.backend.attention", wrong_when_narrow):
        kernels = select_kernels("triton", torch.device(device), torch.float16)
        assert kernels.replaced == []
        trials.compare(functools.partial(trials.attention, key_dim=32), kernels)
    assert (kernels.replaced, kernels.captures) == (["attention"], False)


@rows_multiplied_alike
def a_row_has_the_same_bits_in_any_batch(device, dtype):
    kernels, length = unchecked(device, dtype, batch_invariant=True), 150
    torch.manual_seed(0)

    def normal(*shape):
        return torch.randn(shape).to(device, kernels.dtype)

    x, cache = normal(length, 300), kernels.new_cache(10, 1, 32, 32)
    layers = [kernels.linear(Weight(normal(96, 300) / 17, FORMATS[name])) for name in (None, "int8")]
    adapters = kernels.low_rank(300, 96, 1, 24)
    adapters.put(0, adapters.pack([LowRankWeights(0, normal(24, 300) / 17, normal(96, 24) / 5, 0.7)]))
    cache.keys.copy_(normal(*cache.keys.shape))
    cache.values.copy_(normal(*cache.values.shape))

    def run(cuts, spec):
        """Each piece is a sequence of its own, on the same pages."""
        rows, ends = x[cuts[0] : cuts[-1]], cuts[1:]
        segments = Segments(ints(cuts, device) - cuts[0], ints([0] * len(ends), device), len(rows))
        layout = Layout(segments, ints([], device), ints(ends, device), ints([range(10)] * len(ends), device))
        plain, quantized, out = (rows.new_empty(len(rows), 96) for _ in range(3))
        layers[0](rows, plain)
        layers[1](rows, quantized)
        adapters(rows, plain, segments)
        kernels.attention(plain.view(-1, 3, 32), cache, layout, spec, out.view(-1, 3, 32))
        return torch.cat((plain, quantized, out), dim=1)

    for spec in (AttentionSpec(0.2), AttentionSpec(0.2, window=70, soft_cap=5.0)):
        whole = run([0, length], spec)
        for cuts in ([0, 1, 9, 64, 65, 131, length], [149, 150], [70, 73]):
            assert torch.equal(run(cuts, spec), whole[cuts[0] : cuts[-1]]), cuts


def pages_past_two_billion_values_are_reached(device):
    kernels, blocks = unchecked(device, "float16"), 2**31 // (BLOCK_SIZE * 128) + 1
    keys, values, queries = torch.randn(3, 5, 1, 128).to(device, torch.float16)
    results = []
    for backend, block in ((kernels, blocks - 1), (Kernels(kernels.device, kernels.dtype), 0)):
        cache = backend.new_cache(block + 1, 1, 128, 128)  # on a CPU, pages take memory only once written
        slots = ints(range(block * BLOCK_SIZE, block * BLOCK_SIZE + 5), device)
        segments = Segments(ints([0, 5], device), ints([-1], device), 5)
        layout = Layout(segments, slots, ints([5], device), ints([[block]], device))
        results.append(torch.empty_like(queries))
        backend.write_cache(keys, values, cache, layout)
        backend.attention(queries, cache, layout, AttentionSpec(0.1), results[-1])
        assert torch.equal(cache.keys[block, :5], keys)
    torch.testing.assert_close(*results, atol=5e-3, rtol=0)


def a_fast_path_that_fails_is_given_up(device):
    with (
        mock.patch("kserve_llm.kernels.cuda.attention._merge"),
        TestCase().assertLogs("kserve_llm", logging.WARNING) as log,
    ):
        kernels = select_kernels("triton", torch.device(device), torch.float16)
    assert (kernels.replaced, kernels.captures) == ([], True)
    assert ["FAILED: attention is slower, without splitting keys" in line for line in log.output] == [True]


def the_fp8_cache_equals_its_twin(device, dtype):
    kernels, twin = unchecked(device, dtype), Kernels(torch.device(device), getattr(torch, dtype))
    # Every FP8 value, the ties between neighbours, and what lies past the range.
    codes = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    values = torch.cat((codes, (codes[1:] + codes[:-1]) / 2, torch.tensor([465, 6e4, torch.inf])))
    values = torch.stack((values, -values))[:, None].to(device, twin.dtype)
    layout, pages = trials._Data(twin).layout([2], [2]), []
    for backend in (kernels, twin):
        backend.cache_dtype = FP8
        cache = backend.new_cache(1, 1, 256, 256)
        backend.write_cache(values, values * 0.9, cache, replace(layout, cache_slots=layout.cache_slots[:2]))
        pages.append(torch.cat((cache.keys[0, :2].float(), cache.values[0, :2].float())))
    assert torch.equal(*pages)
    assert pages[0].max() == 448
    kernels.use_fp8_cache()
    assert kernels.cache_dtype == FP8
    for operation in ("write_cache", "attention"):
        trials.compare(functools.partial(getattr(trials, operation), **random_shape(operation, 1, device)), kernels)


def each_sequence_is_split_by_its_own_length(device):
    """At the 8B shape. No item of work is much longer than an even share, and each tile has each split once."""
    from kserve_llm.kernels.cuda.plan import Tiling, make_plan

    pick = random.Random(0)
    for sequences, rows, padding in ((1, 1, 0), (33, 1, 0), (256, 1, 0), (300, 5, 0), (8, 17, 248), (3, 100, 253)):
        counts = [pick.randint(1, rows) for _ in range(sequences)] + [0] * padding
        lengths = [pick.randint(100, 1500) if count else 0 for count in counts]
        long = pick.randrange(sequences)
        counts[long], lengths[long] = min(rows, 17), 100_000
        segments = Segments(ints([0, *itertools.accumulate(counts)], device), ints([], device), rows)
        layout = Layout(segments, ints([], device), ints(lengths, device), torch.empty(0, 8192))
        plan = make_plan(layout, sum(counts), 8, 2**30, Tiling(32, 4, 32), may_split=True)
        items = [item for item in plan.items.tolist() if item[0] >= 0]
        splits = {owner: count for owner, _, count in items}
        tiles = [-(-count // (4 if count <= 32 else 32)) for count in counts]
        wanted = [[owner, place, count] for owner, count in splits.items() for place in range(tiles[owner] * count)]
        assert (items, sorted(splits)) == (wanted, list(range(sequences)))
        even_share = sum(count * length for count, length in zip(tiles, lengths, strict=True)) / 64
        assert 100_000 / splits[long] <= even_share
        assert sequences < 256 or sum(splits.values()) == splits[long] + sequences - 1  # the short ones stay whole


def hundreds_of_sequences_find_their_rows(device):
    trial = functools.partial(trials.low_rank, counts=[1] * 259 + [0, 19], depth=16, columns=16, rank=2)
    trials.compare(trial, unchecked(device, "float16"))


def _engine(folder, device, kernels, **settings):
    sizes = {"kv_cache_size": "4Mi", "max_num_seqs": 4, "max_num_batched_tokens": 32, "max_model_len": 256}
    config = EngineConfig(model_id=folder, device=device, kernels=kernels, **sizes | settings)
    return Engine(load_runner(config), config, run_ahead=kernels == "triton")


def _jobs(lengths, max_tokens=5):
    sampling = Sampling(max_tokens, ignore_eos=True)
    return [Job(index, prompt, sampling) for index, prompt in enumerate(random_prompts(lengths))]


def _assert_on_triton(runner):
    assert (runner.info.kernels, runner.kernels.replaced) == ("triton", [])
    assert (runner.graph_states is not None) == (runner.info.path == "fused")


def the_engine_generates_the_references_tokens(device, family, quantize=None):
    """Three sequences decode in the padded buffers of a graph for four."""
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(folder, family, **MODELS[family])
        fast, slow = (
            _engine(folder, device, kernels, dtype="float32", quantize=quantize) for kernels in ("triton", "reference")
        )
        found, wanted = (engine.generate(_jobs([37, 3, 9])) for engine in (fast, slow))
    _assert_on_triton(fast.runner)
    _assert_alike(found, wanted)


def two_ranks_generate_the_references_tokens(device):
    """It needs a process of its own, as an NCCL group lasts as long as that does."""
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(folder)
        wanted = _engine(folder, device, "reference", dtype="float32").generate(_jobs([37, 3, 9]))
        split = _engine(folder, device, "triton", dtype="float32", tensor_parallel_size=2)
        with contextlib.closing(split.runner):
            found = split.generate(_jobs([37, 3, 9]))
    _assert_on_triton(split.runner.local)
    _assert_alike(found, wanted)


@contextlib.contextmanager
def no_waiting(device):
    """On a GPU, torch raises at any call that waits for the whole stream."""
    set_mode = torch.cuda.set_sync_debug_mode if device != "cpu" else lambda mode: None
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


def steps_do_not_wait_for_the_device(device):
    with tempfile.TemporaryDirectory() as folder:
        engine = _engine(save_tiny_model(folder), device, "triton", dtype="float16")
        with no_waiting(device):
            replies = engine.generate(_jobs([37, 3, 9]))
    assert [len(reply) for reply in replies] == [5] * 3


def _assert_alike(found, wanted):
    for ours, theirs in zip(found, wanted, strict=True):
        assert [token.id for token in ours] == [token.id for token in theirs]
        assert max(abs(a.logprob - b.logprob) for a, b in zip(ours, theirs, strict=True)) < 1e-3


def a_graph_sees_adapters_that_come_later(device):
    with tempfile.TemporaryDirectory() as folder:
        model, prompts = save_tiny_model(f"{folder}/model", num_hidden_layers=1), random_prompts([5, 3, 4])
        runner = _engine(model, device, "triton", dtype="float32", enable_adapter_routes=True).runner
        adapters = [save_adapter(model, f"{folder}/wide", r=20), save_adapter(model, f"{folder}/dora", use_dora=True)]
        keys = [None, *(install(runner, adapter) for adapter in adapters)]
        ours = runner_logprobs(runner, prompts, decode=1, adapters=keys)
        models = [model, *(peft_model(model, adapter) for adapter in adapters)]
        theirs = [reference_logprobs(each, [prompt])[0] for each, prompt in zip(models, prompts, strict=True)]
    _assert_on_triton(runner)
    assert largest_error(ours, theirs) < 1e-3


def half_precision_is_as_close_as_transformers(device, dtype):
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(folder)
        engine, prompts = _engine(folder, device, "triton", dtype=dtype), random_prompts([40, 9, 21])
        exact, theirs = (reference_logprobs(folder, prompts, kind) for kind in (torch.float32, getattr(torch, dtype)))
        ours = runner_logprobs(engine.runner, prompts, chunk=10)
    _assert_on_triton(engine.runner)
    assert largest_error(ours, exact) <= 1.5 * largest_error(theirs, exact)


@rows_multiplied_alike
def a_reply_has_the_same_bits_under_load(device, dtype):
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(folder)
        engine = _engine(folder, device, "triton", dtype=dtype, batch_invariant=True)
        jobs = _jobs([9, 3, 37])
        loaded, alone = engine.generate(jobs)[-1], engine.generate(jobs[-1:])[0]  # the second from a cached prefix
    assert engine.info.batch_invariant
    assert engine.stats().prefix_hit_tokens > 0
    assert loaded == alone
