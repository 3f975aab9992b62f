"""What every fused family must show through the engine. To test a new one, add a row to the tiny `FAMILIES`."""

from dataclasses import replace

import pytest
import torch

from tests.support.checkpoints.families import FAMILIES, save_family
from tests.support.engine import job, load_engine, tighter
from tests.support.pretend import pretend_gpu
from tests.support.runner import random_prompts, reference_logprobs

QUICK = {"qwen3.5", "gemma3"}  # one for each way to keep the past
EVERY_FAMILY = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FAMILIES]
LOOP = {30: 12.0, 31: 11.0}  # a reply that mostly repeats itself, so that some drafts hit and some miss


def make_jobs(max_tokens=24):
    """Three that outgrow their first block together, and two that share a prefix. None crosses LongRoPE's switch."""
    *short, first, second = random_prompts([15, 14, 13, 1, 55, 41])
    prompts = enumerate([*short, second, first, first[:35] + second[:12]])
    return [job(at, ids, max_tokens, top_logprobs=3, logit_bias=LOOP if at in (3, 5) else {}) for at, ids in prompts]


def assert_as_transformers(model, jobs, replies, tolerance=2e-4):
    texts = [each.prompt + [token.id for token in reply] for each, reply in zip(jobs, replies, strict=True)]
    for each, reply, expected in zip(jobs, replies, reference_logprobs(model, texts), strict=True):
        for token, logprobs in zip(reply, expected[len(each.prompt) - 1 : -1], strict=True):
            ids, found = zip((token.id, token.logprob), *token.top, strict=True)
            torch.testing.assert_close(torch.tensor(found), logprobs[list(ids)], rtol=0, atol=tolerance)


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_replies_are_those_of_transformers_alone_repeated_chunked_and_preempted(tmp_path, family):
    model, jobs = save_family(tmp_path, family), make_jobs()
    engine = load_engine(model)
    assert engine.info.path == "fused"
    alone = [engine.generate([replace(each, cache_salt=str(each.id))])[0] for each in jobs]
    assert_as_transformers(model, jobs, alone)

    def assert_same(replies):
        if engine.info.batch_invariant:
            assert replies == alone[-len(replies) :]
        else:
            assert_as_transformers(model, jobs[-len(replies) :], replies)

    assert_same(engine.generate([replace(jobs[-1], cache_salt=str(jobs[-1].id))]))
    assert engine.stats().prefix_hit_tokens >= 16
    assert engine.stats().accepted_draft_tokens > 0

    sizes = {"num_blocks": 6 * len(engine.info.cache_groups), "max_num_batched_tokens": 13}
    for run_ahead in (False, True):
        engine = tighter(engine, run_ahead, **sizes)
        assert_same(engine.generate(jobs))
        assert (engine.stats().preemptions > 0, engine.stats().used_blocks) == (True, 0)


@pytest.mark.slow
@pytest.mark.pretend
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_runs_in_graphs_on_the_pretend_device(tmp_path, family):
    model, jobs = save_family(tmp_path, family), make_jobs(10)[5:1:-3]
    with pretend_gpu():
        settings = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "max_model_len": 80, "kv_cache_size": "2Mi"}
        engine = load_engine(model, device="cuda", dtype="float32", **settings)
        assert engine.runner.graph_states is not None
        replies = engine.generate(jobs) + engine.generate(jobs[:1])
        assert (engine.runner.kernels.replaced, engine.stats().prefix_hit_tokens >= 16) == ([], True)
    assert_as_transformers(model, [*jobs, jobs[0]], replies, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_runs_on_two_ranks(tmp_path, family):
    model, jobs = save_family(tmp_path, family), make_jobs(10)[5:2:-1]
    engine = load_engine(model, True, tensor_parallel_size=2, max_num_batched_tokens=24)
    try:
        assert_as_transformers(model, [*jobs, jobs[0]], engine.generate(jobs) + engine.generate(jobs[:1]))
    finally:
        engine.runner.close()
