"""No request can change another: whatever happens around it, a reply has the bits of its solo run."""

import random
from dataclasses import replace

import pytest
import torch

from kserve_llm.types import BLOCK_SIZE, GrammarSpec
from tests.support.adapters import install, save_adapter
from tests.support.engine import finish, job, load_engine, tokens_of
from tests.support.server import SMOL
from tests.support.tiny import save_tiny_model

SEEDS = [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 30))]
GRAMMAR = GrammarSpec('start: ("hello world, " /[a-f]{1,6}/ " ")+')


def exact_engine(model, run_ahead=None, **settings):
    engine = load_engine(model, run_ahead, **settings)
    if engine.info.kernels == "reference":
        pytest.skip("the same bits are promised on the C++ kernels, which cannot run here")
    assert (engine.info.path, engine.info.batch_invariant) == ("fused", True)
    return engine


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), "mistral", dtype=torch.bfloat16, sliding_window=110)


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    return [save_adapter(model, tmp_path_factory.mktemp("adapter"), seed=rank, r=rank) for rank in (2, 4, 7)]


def random_job(rng, job_id, prefixes, adapter):
    prompt = rng.choice(prefixes)[: rng.choice([1, 16, 33, 64, 80])] + rng.choices(range(8, 400), k=rng.randrange(20))
    options = [
        {"temperature": rng.choice([0.3, 1.0])},
        {"top_k": 30, "top_p": 0.9},
        {"repetition_penalty": 1.2, "frequency_penalty": 0.1},
        {"logit_bias": {30: 25.0, 31: 25.0}},  # a reply that repeats itself, so that drafts hit
        {"ignore_eos": False, "min_tokens": 2, "stop_token_ids": frozenset(range(40, 50))},
        {"top_logprobs": 3},
        {"prompt_logprobs": 1},
        {"cache_salt": "tenant"},
        {"grammar": GRAMMAR},
    ]
    settings = {name: value for option in options if rng.random() < 0.3 for name, value in option.items()}
    return job(job_id, prompt, rng.randrange(60), adapter=adapter, seed=rng.randrange(4), **settings)


@pytest.mark.parametrize("seed", SEEDS)
def test_every_reply_equals_its_solo_run_and_every_block_comes_back(model, adapters, seed):
    rng, settings = random.Random(seed), {"enable_adapter_routes": True, "quantize": "int8" if seed % 3 == 2 else None}
    solo = exact_engine(model, speculation=False, **settings)
    folders = {install(solo.runner, folder): folder for folder in adapters}
    crowded = exact_engine(
        model,
        bool(seed % 2),
        kv_cache_size=20 * solo.info.cache_bytes // solo.info.num_blocks,
        max_model_len=20 * BLOCK_SIZE,
        max_num_seqs=rng.choice([4, 9]),
        max_num_batched_tokens=rng.choice([11, 37, 256]),
        max_adapters=2,
        **settings,
    )
    prefixes = [rng.choices(range(8, 400), k=80) for _ in range(3)]
    jobs, live, cancelled, resident, outputs = [], set(), set(), [], []
    for tick in range(4500):
        # Some seeds take longer to fill the cache, or to have a draft accepted.
        if tick >= 900 and (so_far := crowded.stats()).preemptions and so_far.accepted_draft_tokens:
            break
        if rng.random() < (0.2 if tick % 300 < 120 else 0.01):  # bursts, and lulls that leave room for drafts
            first = random_job(rng, len(jobs), prefixes, rng.choice([None, *resident]))
            group = [replace(first, id=first.id + choice, choice=choice) for choice in range(rng.choice([1, 1, 3]))]
            jobs += group
            live |= {each.id for each in group}
            crowded.submit(group)
        if live and rng.random() < 0.03:
            cancelled.add(victim := rng.choice(sorted(live)))
            live.remove(victim)
            crowded.cancel([victim])
        if rng.random() < 0.05:
            unused = [key for key in resident if all(jobs[each].adapter != key for each in live)]
            if len(resident) < 2:
                resident.append(install(crowded.runner, folders[rng.choice([k for k in folders if k not in resident])]))
            elif unused:
                resident.remove(unused[0])
                crowded.runner.drop_adapter(unused[0])
        for output in crowded.step():
            assert output.id in live
            outputs.append(output)
            live -= {output.id} if output.finish else set()
    outputs += finish(crowded)

    stats = crowded.stats()
    assert (stats.used_blocks, stats.running, stats.waiting) == (0, 0, 0)
    assert min(stats.preemptions, stats.prefix_hit_tokens, stats.accepted_draft_tokens, len(cancelled)) > 0
    assert [output.error for output in outputs if output.error] == []
    for each in jobs:
        solo.submit([replace(each, cache_salt=f"alone {each.id}")])
        alone, own = finish(solo), [output for output in outputs if output.id == each.id]
        expected, got = tokens_of(alone, each.id), tokens_of(own, each.id)
        assert got == (expected[: len(got)] if each.id in cancelled else expected)
        assert [output.finish for output in own if output.finish] == [alone[-1].finish] * (each.id not in cancelled)
        assert [output.start.prompt for output in own if output.start] == [alone[0].start.prompt] * bool(own)


def test_a_real_model_gives_the_same_bits_alone_loaded_chunked_preempted_and_cached():
    rng = random.Random(0)
    prompts = [rng.choices(range(300, 3000), k=length) for length in (45, 30, 61, 17)]
    jobs = [job(index, ids, 36, temperature=index % 2, seed=5, top_logprobs=2) for index, ids in enumerate(prompts)]
    roomy = exact_engine(SMOL, kv_cache_size="64Mi", speculation=False)
    alone = [roomy.generate([each])[0] for each in jobs]
    assert roomy.generate(jobs) == alone
    assert roomy.stats().prefix_hit_tokens == 112

    block = roomy.info.cache_bytes // roomy.info.num_blocks
    tight = exact_engine(SMOL, kv_cache_size=14 * block, max_num_seqs=4, max_num_batched_tokens=23)
    assert tight.generate(jobs) == alone
    assert tight.stats().preemptions > 0
