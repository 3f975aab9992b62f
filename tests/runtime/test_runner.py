"""Static buffers, padding and replays give what a plain run gives."""

import logging
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from kserve_llm.errors import InvalidRequest, StartupError
from kserve_llm.kernels.reference import Kernels
from kserve_llm.runtime import loader, stepper
from kserve_llm.runtime.graphs import capture_graphs
from kserve_llm.types import AdapterSpec
from tests.support.runner import largest_error, load, make_batch, random_prompts, reference_logprobs, runner_logprobs
from tests.support.shared import ROOT

PROMPTS = random_prompts([50, 9, 1, 30, 17])


class Capturing(Kernels):
    """The reference kernels, with captures that keep to the tensors they were made on."""

    captures = True

    def __init__(self, name):
        super().__init__(torch.device("cpu"), torch.float32)
        self.name, self.captured, self.replays, self.shapes = name, 0, 0, set()

    def capture(self, run):
        def replay():
            self.replays += 1
            run()

        self.captured += 1
        run()
        return replay

    def attention(self, queries, cache, layout, spec, out):
        self.shapes.add((len(queries), len(layout.context_lens), layout.segments.max_rows))
        out.fill_(torch.nan)  # what padding rows may be left with
        super().attention(queries, cache, layout, spec, out)


@pytest.fixture
def load_on(tiny_model, monkeypatch):
    def load_on(kernels, **settings):
        monkeypatch.setattr(loader, "select_kernels", lambda *_: kernels)
        return load(tiny_model, **settings)

    return load_on


@pytest.fixture(scope="module")
def expected(tiny_model):
    return reference_logprobs(tiny_model, PROMPTS)


def test_only_scored_rows_come_back(tiny_model, expected):
    runner = load(tiny_model)
    pieces = [(0, PROMPTS[1], 0, [3]), (1, PROMPTS[4], 0, [5, 1])]
    logits = runner.logits(runner.forward(make_batch(pieces, scored_rows=[8, 9, 25])), [None] * 3)
    assert largest_error(logits.log_softmax(-1), [expected[1][8], expected[4][0], expected[4][16]]) < 1e-4
    assert runner.logits(runner.forward(make_batch(pieces, scored_rows=[])), []).shape == (0, runner.info.vocab_size)


def test_tokens_that_the_host_has_not_seen_come_from_the_last_draw(tiny_model, expected):
    runner = load(tiny_model)
    first, second = PROMPTS[1], PROMPTS[3]
    runner.forward(make_batch([(0, first[:5], 0, [0]), (1, [*second[:17], 7, 7], 0, [1, 2])]))
    runner.sampled[:3] = torch.tensor([[second[17], 3], [7, 0], [first[5], 0]])  # three of five drafts were accepted
    batch = make_batch([(0, [-3], 5, [0]), (1, [-1, second[18]], 14, [1, 2])])
    logprobs = runner.logits(runner.forward(batch), [None] * 3).log_softmax(-1)
    assert largest_error(logprobs, [expected[1][5], expected[3][17], expected[3][18]]) < 1e-4


def test_a_cpu_captures_each_shape_and_keeps_the_latest(load_on, expected, monkeypatch):
    monkeypatch.setattr(stepper, "_KEPT_SHAPES", 2)
    kernels = Capturing("tape")
    runner = load_on(kernels)

    def step(tokens):
        runner.forward(make_batch([(0, [5] * tokens, 0, [0])]))
        return kernels.captured

    assert [step(tokens) for tokens in (1, 1, 2, 1, 3, 1, 2)] == [1, 1, 2, 2, 3, 3, 4]
    assert kernels.replays == 7
    assert largest_error(runner_logprobs(runner, PROMPTS, chunk=4, decode=10), expected) < 1e-4


@pytest.mark.parametrize("chunk", [1, 3, 24])
def test_graphs_replay_padded_buckets(load_on, expected, chunk):
    kernels = Capturing("triton")
    runner = load_on(kernels, max_num_seqs=6, max_num_batched_tokens=100)
    captured, buckets = kernels.captured, set(kernels.shapes)
    assert {shape[0] for shape in buckets if shape[2] == 1} == {1, 2, 4, 6}
    kernels.replays = 0
    assert largest_error(runner_logprobs(runner, PROMPTS, chunk=chunk), expected) < 1e-4
    assert kernels.replays >= 3
    assert kernels.captured == captured
    assert kernels.shapes == buckets


@pytest.mark.parametrize("fault", ["differs", "raises"])
def test_graphs_that_fail_their_check_are_not_used(load_on, expected, caplog, fault):
    def capture(run):
        if fault == "raises":
            raise RuntimeError("operation not permitted when stream is capturing")
        run()
        return lambda: None

    kernels = Capturing("triton")
    kernels.capture = capture
    with caplog.at_level(logging.WARNING):
        runner = load_on(kernels, max_num_seqs=8)
    assert "CUDA GRAPHS ARE OFF" in caplog.text
    assert largest_error(runner_logprobs(runner, PROMPTS), expected) < 1e-4


@pytest.mark.parametrize("phase", ["warm-up", "recording"])
def test_a_capture_that_fails_on_one_rank_hangs_no_other(phase):
    """Two threads stand for the ranks. An all-reduce fails if the other rank is in another one, or has exited."""
    meeting, posted = threading.Barrier(2, timeout=60), {}

    def all_reduce(index, name, value=0):
        posted[index] = name, value
        meeting.wait()
        names, values = zip(*posted.values(), strict=True)
        meeting.wait()
        assert names == (name, name), "the ranks wait in different all-reduces"
        return min(values)

    def start(index):
        recording = False

        def run(key):
            if (index, key, recording) == (1, "second", phase == "recording"):
                raise RuntimeError("out of luck")
            if not recording:
                all_reduce(index, key)

        def capture(work):
            nonlocal recording
            for recording in (False, True):  # noqa: B007
                work()
            return work

        rank = SimpleNamespace(index=index, count=2, all_reduce_min=lambda vote, _: all_reduce(index, "vote", vote))
        kernels = SimpleNamespace(capture=capture, captures=True, device=None)
        try:
            return capture_graphs(kernels, "", ["first", "second", "third"], lambda key: lambda: run(key), bool, rank)
        except (StartupError, threading.BrokenBarrierError) as error:
            meeting.abort()  # as a rank's exit ends the others
            return str(error)

    with ThreadPoolExecutor(2) as ranks:
        outcomes = list(ranks.map(start, range(2)))
    if phase == "recording":
        assert outcomes == [{}, {}]
    else:
        assert outcomes[1] == "rank 1 failed in a trial step: out of luck"


@pytest.mark.slow
@pytest.mark.triton
def test_the_interpreted_triton_kernels_run_on_the_padded_buffers(tiny_model):
    pytest.importorskip("triton")
    script = f"""
from tests.support.runner import largest_error, load, random_prompts, runner_logprobs
prompts = random_prompts([19, 6, 4])
runner = load({tiny_model!r}, kernels="triton", max_num_seqs=4, max_num_batched_tokens=32)
assert runner.info.kernels == "triton" and runner._stepper._graphs
plain = load({tiny_model!r}, kernels="reference")
assert largest_error(runner_logprobs(runner, prompts), runner_logprobs(plain, prompts)) < 1e-4
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


def test_adapters_are_refused_where_none_were_configured(tiny_model):
    with pytest.raises(InvalidRequest, match="without adapters"):
        load(tiny_model).prepare_adapter(AdapterSpec("key", ()))
