"""Captures, threads and memory, and that a caller's mistake is an exception."""

import gc
import mmap
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from kserve_llm.kernels import check, select
from kserve_llm.kernels.base import AttentionSpec, LowRankWeights
from kserve_llm.kernels.cpu import native
from kserve_llm.kernels.cpu.arena import Arena
from kserve_llm.kernels.reference import Kernels
from kserve_llm.kernels.weight import Weight
from tests.kernels.cpu.kit import (
    each_backend,
    each_dtype,
    ints,
    layout,
    load,
    poisoned_cache,
    same_bits,
    segments,
    threads,
)

SPEC = AttentionSpec(0.25)


class Layer:
    """Every kernel in a row, on three tokens of two sequences."""

    def __init__(self, kernels):
        torch.manual_seed(0)
        self.kernels, self.linear = kernels, kernels.linear(Weight(torch.randn(96, 48) / 7), torch.randn(96))
        self.low_rank, self.cache = kernels.low_rank(48, 96, 2, 8), poisoned_cache(kernels, 4, 1, 24, 24)
        self.layout, self.ids = layout([[0], [1]], [range(2), range(1)]), ints([5, 6, 7])
        self.x, self.qkv, self.out = torch.zeros(3, 48), torch.zeros(3, 96), torch.zeros(3, 24)
        self.queries, self.keys, self.values = self.qkv.view(3, 4, 24).split([2, 1, 1], dim=1)
        self.norm, self.table, self.positions = torch.randn(48), torch.randn(9, 24), ints([0, 1, 0])
        self.part = LowRankWeights(8, torch.randn(4, 48), torch.randn(40, 4), 0.1)

    def run(self):
        kernels = self.kernels
        self.linear.rows(self.ids, self.x)
        kernels.rms_norm(self.x, self.norm, 1e-6, self.x)
        self.linear(self.x, self.qkv)
        self.low_rank(self.x, self.qkv, self.layout.segments)
        kernels.rope(self.queries, self.keys, self.table, self.positions)
        kernels.write_cache(self.keys, self.values, self.cache, self.layout)
        kernels.attention(self.queries, self.cache, self.layout, SPEC, self.x.view(3, 2, 24))
        kernels.gated_activation(self.x, "silu", self.out)

    def advance(self):
        """The same shape, but other tokens, rows, blocks and adapters."""
        step = layout([[0], [3]], [range(2, 3), range(2)])
        self.layout.segments.starts.copy_(step.segments.starts)
        for field in ("cache_slots", "context_lens", "block_tables"):
            getattr(self.layout, field).copy_(getattr(step, field))
        self.layout.segments.adapter_slots[1] = 1
        self.low_rank.put(1, self.low_rank.pack([self.part]))
        self.ids += 20
        self.positions.copy_(ints([2, 0, 1]))


@each_backend
@each_dtype
def test_the_start_up_check_passes(name, dtype):
    for operation in check.TRIALS.keys() - {"write_cache"}:
        check.compare(check.TRIALS[operation], load(name, dtype), select._CPU_TOLERANCE / 1.5)


@each_backend
@each_dtype
def test_a_replay_reads_the_current_contents(name, dtype):
    replayed, direct = Layer(load(name, dtype)), Layer(load(name, dtype))
    replay = replayed.kernels.capture(replayed.run)
    results = []
    for _ in range(2):
        replay()
        direct.run()
        assert same_bits(replayed.out, direct.out)
        results.append(direct.out.clone())
        replayed.advance()
        direct.advance()
    assert torch.stack(results).isfinite().all()
    assert not torch.equal(*results)


@each_backend
def test_a_replay_keeps_its_memory_alive(name):
    layer = Layer(load(name, torch.bfloat16))
    layer.run()
    layer.advance()
    layer.run()
    replay, out, expected = layer.kernels.capture(layer.run), layer.out, layer.out.clone()
    assert replay != layer.run
    del layer
    gc.collect()
    _litter = [torch.full((size,), torch.nan) for size in range(1, 400)]
    out.zero_()
    replay()
    assert same_bits(out, expected)


@each_backend
@pytest.mark.parametrize("count", [2, 3, 16])
def test_long_tapes_give_the_same_bits_on_more_threads_than_cores(name, count):
    layer = Layer(load(name, torch.bfloat16))
    replay = layer.kernels.capture(lambda: [layer.run() for _ in range(50)])
    with threads(1):
        replay()
    expected = layer.out.clone()
    with threads(count):
        for _ in range(20):
            layer.out.zero_()
            replay()
            assert same_bits(layer.out, expected)


@each_backend
def test_a_capture_records_only_its_own_thread_and_ends_on_an_error(name):
    layer = Layer(load(name, torch.float32))

    def run():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(layer.run).result()
        raise KeyError

    with pytest.raises(KeyError):
        layer.kernels.capture(run)
    expected = layer.out.clone()
    assert expected.any()
    layer.out.zero_()
    layer.run()
    assert same_bits(layer.out, expected)


@each_backend
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "in_torch",
    [
        lambda s: Kernels.rms_norm(s.kernels, s.out, s.norm[:24], 1e-6, s.out),  # a kernel that has no C++ version
        lambda s: s.out.mul_(2),
        lambda s: s.kernels.gated_activation(s.qkv[:, ::2].contiguous(), "silu", s.out),  # a view that copies
        lambda s: s.kernels.rms_norm(s.out, s.norm[:24], abs(s.out[0, 0].item()), s.out),
    ],
)
def test_a_capture_never_skips_work_that_torch_does(name, mode, in_torch, caplog):
    native._warn_once.cache_clear()
    replayed, direct = Layer(load(name, torch.float32)), Layer(load(name, torch.float32))
    with mode():
        replay = replayed.kernels.capture(lambda: (replayed.run(), in_torch(replayed)))
        for _ in range(2):
            replay()
            direct.run()
            in_torch(direct)
            assert same_bits(replayed.out, direct.out)
            replayed.advance()
            direct.advance()
    assert "CPU STEPS ARE NOT CAPTURED" in caplog.text


@each_backend
def test_an_emptied_slot_changes_nothing(name):
    layer = Layer(load(name, torch.float32))
    x, out, batch = torch.ones(1, 48), torch.zeros(1, 96), segments([1], [0])
    layer.low_rank.put(0, layer.low_rank.pack([layer.part]))
    layer.low_rank(x, out, batch)
    assert out.any()
    layer.low_rank.put(0, None)
    layer.low_rank(x, out.zero_(), batch)
    assert not out.any()


def attend(s, **changes):
    arguments = {"queries": s.queries, "cache": s.cache, "layout": s.layout, "spec": SPEC, "out": torch.zeros(3, 2, 24)}
    s.kernels.attention(**arguments | changes)


MISTAKES = {
    r"x must be \[3, 48\]": lambda s: s.linear(s.qkv, s.qkv),
    r"out must be \[3, 96\]": lambda s: s.linear(s.x, s.qkv[:2]),
    "of torch.float64": lambda s: s.linear(s.x.double(), s.qkv),
    "on meta": lambda s: s.linear(s.x.to("meta"), s.qkv),
    "each row of x must be contiguous": lambda s: s.linear(s.qkv[:, ::2], s.qkv),
    "ids must be contiguous": lambda s: s.linear.rows(ints([0]).expand(3), s.x),
    r"bias must be \[3\]": lambda s: s.kernels.linear(Weight(s.x), s.norm),
    "weight must have two axes": lambda s: s.kernels.linear(Weight(s.norm)),
    "weight must not be empty": lambda s: s.kernels.linear(Weight(s.x[:0])),
    r"weight must be \[96\]": lambda s: s.kernels.rms_norm(s.qkv, s.norm, 1e-6, s.qkv),
    "residual must be": lambda s: s.kernels.rms_norm(s.x, s.norm, 1e-6, s.x, s.x.half()),
    "gate must be": lambda s: s.kernels.gated_activation(s.x, "silu", s.x),
    "at most 24, got 48": lambda s: s.kernels.rope(s.queries, s.keys, s.x, s.positions),
    "rows must be": lambda s: s.kernels.rope(s.queries, s.keys, s.table, s.positions.long()),
    "values must be": lambda s: s.kernels.write_cache(s.keys, s.queries, s.cache, s.layout),
    "the cache's keys": lambda s: attend(s, cache=Kernels(s.x.device, s.x.dtype).new_cache(4, 1, 24, 24)),
    "cannot share": lambda s: attend(s, cache=s.kernels.new_cache(4, 3, 24, 24)),
    "sinks must be": lambda s: attend(s, spec=replace(SPEC, sinks=s.norm)),
    "window must not": lambda s: attend(s, spec=replace(SPEC, window=-1)),
    "context_lens must be": lambda s: attend(s, layout=replace(s.layout, context_lens=ints([1]))),
    "at most 3 parts": lambda s: s.low_rank.pack([s.part] * 4),
    "must be its own": lambda s: s.low_rank.pack([s.part] * 2),
    "below 96": lambda s: s.low_rank.pack([replace(s.part, start=57)]),
    "at most 8, got 9": lambda s: s.low_rank.pack([replace(s.part, b=torch.zeros(40, 9))]),
    r"a must be \[4, 48\]": lambda s: s.low_rank.pack([replace(s.part, a=s.x)]),
    "scale must be": lambda s: s.low_rank.pack([replace(s.part, scale=s.norm)]),
    "from 0 to 1, got -1": lambda s: s.low_rank.put(-1, None),
    "another shape": lambda s: s.kernels.low_rank(48, 20, 1, 8).put(0, s.low_rank.pack([s.part])),
}


@each_backend
@pytest.mark.parametrize("message", MISTAKES)
def test_a_wrong_argument_is_named(name, message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message](Layer(load(name, torch.bfloat16)))


@each_backend
@pytest.mark.parametrize(
    ("indices", "wrong", "message"),
    [
        (lambda s: s.ids, [-1, 96], "outside the weights"),
        (lambda s: s.positions, [-1, 9], "outside the RoPE table"),
        (lambda s: s.layout.cache_slots, [64, 2**31 - 1], "slot lies outside the cache"),
        (lambda s: s.layout.block_tables[0], [-1, 4], "block lies outside the cache"),
        (lambda s: s.layout.context_lens, [-1, 1, 33], "a context is"),
        (lambda s: s.layout.segments.starts, [-1], "outside the batch"),
        (lambda s: s.layout.segments.starts[2:], [4], "outside the batch"),
        (lambda s: s.layout.segments.adapter_slots, [2], "outside the table"),
    ],
)
def test_a_wrong_index_fails_that_replay_alone(name, indices, wrong, message):
    layer = Layer(load(name, torch.bfloat16))
    replay = layer.kernels.capture(layer.run)
    replay()
    right, expected = int(indices(layer)[0]), layer.out.clone()
    for value in wrong:
        indices(layer)[0] = value
        with pytest.raises(RuntimeError, match=message):
            replay()
    indices(layer)[0] = right
    replay()
    assert same_bits(layer.out, expected)


def test_a_freed_layer_gives_back_its_own_pages_alone():
    arena, size = Arena(), 2 * mmap.PAGESIZE
    blocks = [arena.take(size) for _ in range(3)]
    for index in range(3):
        blocks[index].fill_(7)
    del blocks[1]
    assert arena._region[: 3 * size] == b"\7" * size + b"\0" * size + b"\7" * size


def test_a_cache_costs_memory_only_where_it_is_written():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    arena, before = Arena(), resident()
    pages = arena.take(2**30)
    pages[:1000] = 1
    assert resident() - before < 2**25
