"""Two gloo ranks against one."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest
import torch

from kserve_llm.errors import StartupError
from tests.support.adapters import adapter_spec, install, save_adapter, save_variant
from tests.support.checkpoints.families import save_family
from tests.support.engine import job, load_engine
from tests.support.runner import largest_error, load, make_batch, random_prompts, runner_logprobs
from tests.support.server import wait_for
from tests.support.shared import ROOT
from tests.support.tiny import save_tiny_model

psutil = pytest.importorskip("psutil")  # comes with kserve, which a GPU machine may lack

PROMPTS = random_prompts([50, 9, 1, 30])


def workers(pid=None):
    children = psutil.Process(pid).children()
    return [child for child in children if is_alive(child) and "kserve_llm.runtime.parallel.worker" in child.cmdline()]


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("phi3-longrope", {"num_key_value_heads": 1}),
        pytest.param("gemma3", {}, marks=pytest.mark.slow),
    ],
    ids=["biases", "joined-with-replicated-kv-heads", "output-norms"],
)
def test_two_ranks_match_one(tmp_path, family, settings):
    model = save_family(tmp_path, family, **settings)
    one = load(model)
    with contextlib.closing(load(model, tensor_parallel_size=2)) as two:
        together = runner_logprobs(two, PROMPTS)
        assert largest_error(together, runner_logprobs(one, PROMPTS)) < 1e-4
        assert two.info.batch_invariant == one.info.batch_invariant
        if two.info.batch_invariant:
            assert torch.equal(runner_logprobs(two, PROMPTS[:1], chunk=7)[0], together[0])

        batch = make_batch([(0, [-2, 5], 0, [0])])
        one.sampled[1, 0] = two.local.sampled[1, 0] = 70  # the other rank must learn it from rank 0
        ours, expected = (runner.logits(runner.forward(batch), [None] * 2) for runner in (two, one))
        assert largest_error(ours, expected) < 1e-4

        (worker,) = workers()
        sockets = (getattr(worker, "net_connections", None) or worker.connections)("tcp")  # renamed in psutil 6
        assert {each.laddr.ip for each in sockets} in ({"127.0.0.1"}, {"::1"})
    assert not workers()


def test_every_rank_follows_adapters_in_and_out(tiny_model, tmp_path):
    first = save_adapter(tiny_model, tmp_path / "first")
    abandoned, second = (save_variant(first, tmp_path / str(seed), seed) for seed in (1, 2))
    one = load(tiny_model, enable_adapter_routes=True)
    keys = [install(one, first), None, install(one, second), None]
    with contextlib.closing(load(tiny_model, enable_adapter_routes=True, tensor_parallel_size=2)) as two:
        early, _ = two.prepare_adapter(adapter_spec(first))
        two.prepare_adapter(adapter_spec(abandoned))
        two.drop_adapter(install(two, abandoned))
        install(two, second)
        two.install_adapter(keys[0], early)
        ours = runner_logprobs(two, PROMPTS, adapters=keys)
    assert largest_error(ours, runner_logprobs(one, PROMPTS, adapters=keys)) < 1e-4
    assert largest_error(ours, runner_logprobs(one, PROMPTS)) > 0.1


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("llama", {"hidden_size": 48, "num_attention_heads": 3, "num_key_value_heads": 3}, "num_attention_heads, 3"),
        ("llama", {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 3}, "num_key_value_heads, 3"),
        ("llama", {"intermediate_size": 97}, "intermediate_size, 97"),
        ("gpt_neox", {}, "needs the fused decoder.*gpt_neox"),
    ],
)
def test_what_cannot_be_split_is_refused_by_name(tmp_path, model_type, settings, message):
    with pytest.raises(StartupError, match=f"--tensor_parallel_size .*{message}"):
        load(save_tiny_model(tmp_path, model_type, **settings), tensor_parallel_size=2)


def test_a_failed_start_is_one_line_and_leaves_no_worker(tiny_model):
    with pytest.raises(StartupError, match=r"^--kv_cache_size is"):
        load(tiny_model, tensor_parallel_size=2, kv_cache_size="1000Ti")
    assert not workers()


@pytest.fixture
def idle_ranks(tiny_model):
    script = f"""
import sys
from tests.support.engine import job, load_engine
from tests.support.runner import load
runner = load({tiny_model!r}, tensor_parallel_size=2)
print("ready", flush=True)
sys.stdin.read()
"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, text=True, **pipes) as first:
        try:
            assert "ready\n" in iter(first.stdout.readline, ""), first.stderr.read()
            yield first, workers(first.pid)[0]
        finally:
            first.kill()


def test_a_dead_worker_ends_rank_0_even_when_idle(idle_ranks):
    first, worker = idle_ranks
    os.kill(worker.pid, signal.SIGKILL)
    assert first.wait(60) == 1
    assert "rank 1 was killed by signal 9" in first.stderr.read()


def test_no_worker_outlives_rank_0(idle_ranks):
    first, worker = idle_ranks
    first.kill()
    wait_for(lambda: not is_alive(worker), "the worker to end")


@pytest.mark.slow
def test_two_ranks_run_ahead_with_drafts(tiny_model):
    jobs = [job(index, PROMPTS[index][:9], 60, temperature=1.0, logit_bias={30: 9.0}) for index in range(2)]
    engine = load_engine(tiny_model, True, tensor_parallel_size=2)
    with contextlib.closing(engine.runner):
        replies = engine.generate(jobs)
    assert engine.stats().drafted_tokens > engine.stats().accepted_draft_tokens > 0
    for ours, expected in zip(replies, load_engine(tiny_model, speculation=False).generate(jobs), strict=True):
        assert [token.id for token in ours] == [token.id for token in expected]
