"""What every fused family must show through the engine. To test a new one, add a row to the tiny `FAMILIES`."""

from dataclasses import replace

import pytest

from tests.support.checkpoints.families import FAMILIES, save_family
from tests.support.engine import load_engine, tighter
from tests.support.family_checks import DISTINCT, assert_as_transformers, make_jobs, runs_in_graphs
from tests.support.pretend import pretend_gpu

QUICK = {"qwen3.5", "gemma3"}  # one for each way to keep the past
EVERY_FAMILY = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FAMILIES]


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
@pytest.mark.parametrize("family", DISTINCT)
def test_a_family_runs_in_graphs_on_the_pretend_device(tmp_path, family):
    runs_in_graphs(tmp_path, family, pretend_gpu)


@pytest.mark.slow
@pytest.mark.parametrize("family", DISTINCT)
def test_a_family_runs_on_two_ranks(tmp_path, family):
    model, jobs = save_family(tmp_path, family), make_jobs(10)[5:2:-1]
    engine = load_engine(model, True, tensor_parallel_size=2, max_num_batched_tokens=24)
    try:
        assert_as_transformers(model, [*jobs, jobs[0]], engine.generate(jobs) + engine.generate(jobs[:1]))
    finally:
        engine.runner.close()
