"""Running ahead with drafts, under everything that can happen to a sequence while its step is in flight.

A GPU's sampler runs here on the CPU, behind the C++ kernels, so every reply must have the bits of its solo run.
"""

import random
from dataclasses import replace
from unittest import mock

import pytest

from kserve_llm.sampling.gpu import GpuSampler
from kserve_llm.types import BLOCK_SIZE, GrammarSpec
from tests.support.adapters import install, save_adapter
from tests.support.engine import finish, job, load_engine, tokens_of
from tests.support.tiny import save_tiny_model

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))]
BLOCKS, ROPE_SWITCH = 6, 52
CONTEXT = BLOCKS * BLOCK_SIZE
OPTIONS = [
    {"temperature": 1.0},
    {"top_k": 30, "top_p": 0.9},
    {"repetition_penalty": 1.1, "frequency_penalty": -0.9, "presence_penalty": -2.0},  # loops, so that drafts hit
    {"logit_bias": {30: 25.0, 31: 24.0, 40: 22.0}},
    {"ignore_eos": False, "min_tokens": 9, "stop_token_ids": frozenset({31, 40})},
    {"top_logprobs": 2},
    {"prompt_logprobs": 1},
    {"grammar": GrammarSpec('start: ("xqzxqzxqz, " /[a-f]{1,3}/)+')},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    folder = tmp_path_factory.mktemp("model")
    return save_tiny_model(folder, "phi3", original_max_position_embeddings=ROPE_SWITCH, rope_parameters=rope)


@pytest.fixture(scope="module")
def adapter(model, tmp_path_factory):
    targets = ["o_proj", "embed_tokens", "lm_head"]
    return save_adapter(model, tmp_path_factory.mktemp("adapter"), target_modules=targets)


def load(model, adapter, run_ahead, **settings):
    with mock.patch("kserve_llm.engine.loop.Sampler", lambda runner, run_ahead: GpuSampler(runner)):
        engine = load_engine(model, run_ahead, enable_adapter_routes=True, max_model_len=CONTEXT, **settings)
    if engine.info.kernels == "reference":
        pytest.skip("the same bits are promised on the C++ kernels, which cannot run here")
    return engine, install(engine.runner, adapter)


def random_job(rng, job_id, texts, adapter):
    """Its prompt may be a recent prompt with its reply, so that it finds the blocks that drafts were written to."""
    prompt = rng.choice(texts[-3:])[: rng.choice([1, 17, 33, 49, 65])] + rng.choices(range(8, 400), k=rng.randrange(3))
    settings = {name: value for option in OPTIONS if rng.random() < 0.35 for name, value in option.items()}
    room = CONTEXT - len(prompt)
    most = rng.choice([room, rng.randrange(room)])
    made = job(job_id, prompt, most, adapter=rng.choice([None, None, adapter]), seed=rng.randrange(4), **settings)
    return replace(made, bad_words=((30, 30, 30), (31, 30)) if rng.random() < 0.2 else ())


@pytest.mark.parametrize("seed", SEEDS)
def test_every_reply_equals_its_solo_run(model, adapter, seed, monkeypatch):
    monkeypatch.setattr("kserve_llm.engine.speculate._WORTH_A_ROW", 0)  # wrong guesses are run too
    rng = random.Random(seed)
    solo, key = load(model, adapter, False, speculation=False)
    cache = rng.choice([BLOCKS, 2 * BLOCKS]) * solo.info.cache_bytes // solo.info.num_blocks
    sizes = {"max_num_seqs": rng.choice([2, 3]), "max_num_batched_tokens": rng.choice([9, 40])}
    crowded, _ = load(model, adapter, True, kv_cache_size=cache, **sizes)
    texts, jobs, live, cut_short, outputs = [rng.choices(range(8, 400), k=70)], [], set(), set(), []
    for _ in range(600):
        if len(live) < 4 and rng.random() < 0.2:
            jobs.append(random_job(rng, len(jobs), texts, key))
            live.add(jobs[-1].id)
            crowded.submit(jobs[-1:])
        if live and rng.random() < 0.02:
            cut_short.add(victim := rng.choice(sorted(live)))
            live.remove(victim)
            crowded.cancel([victim])
        with monkeypatch.context() as patch:
            if failing := rng.random() < 0.01:
                patch.setattr(crowded.runner, rng.choice(["forward", "logits"]), mock.Mock(side_effect=MemoryError))
            news = crowded.step()
        outputs += news
        for output in news:
            assert output.id in live
            assert failing or not output.error
            cut_short |= {output.id} if output.error else set()
            if output.finish or output.error:
                live.remove(output.id)
                texts.append(jobs[output.id].prompt + [token.id for token in tokens_of(outputs, output.id)])
    outputs += finish(crowded)

    stats = crowded.stats()
    assert (stats.used_blocks, stats.running, stats.waiting) == (0, 0, 0)
    assert min(stats.preemptions, stats.prefix_hit_tokens, len(cut_short)) > 0
    assert stats.drafted_tokens > stats.accepted_draft_tokens > 0
    for each in jobs:
        solo.submit([replace(each, cache_salt=f"alone {each.id}")])
        alone, own = finish(solo), [output for output in outputs if output.id == each.id]
        expected, got = tokens_of(alone, each.id), tokens_of(own, each.id)
        assert got == (expected[: len(got)] if each.id in cut_short else expected)
        if each.id not in cut_short:
            assert (own[0].start.prompt, own[-1].finish) == (alone[0].start.prompt, alone[-1].finish)
