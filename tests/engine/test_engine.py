import random
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from kserve_llm.engine.cache import CacheManager
from kserve_llm.types import FinishReason
from tests.support.engine import finish, job, load_engine, tokens_of
from tests.support.tiny import EOS, SECOND_EOS, save_tiny_model


def prompt(length, seed=0):
    return random.Random(seed).choices(range(8, 400), k=length)


@pytest.fixture
def engine(tiny_model):
    return load_engine(tiny_model, max_num_batched_tokens=64, max_num_seqs=8)


def assert_matches_transformers(folder, ids, reply):
    model = AutoModelForCausalLM.from_pretrained(folder)
    for token in reply:
        with torch.no_grad():
            logprobs = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1)
        assert token.id == logprobs.argmax()
        assert token.logprob == pytest.approx(logprobs[token.id].item(), abs=1e-4)
        ids = [*ids, token.id]


def test_greedy_tokens_and_logprobs_are_those_of_transformers(engine, tiny_model):
    assert_matches_transformers(tiny_model, prompt(100), *engine.generate([job(0, prompt(100), 20)]))


@pytest.mark.parametrize("run_ahead", [False, True])
def test_a_reply_that_outgrows_short_rope_is_computed_again(tmp_path, run_ahead):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    folder = save_tiny_model(tmp_path, "phi3", original_max_position_embeddings=40, rope_parameters=rope)
    engine = load_engine(folder, run_ahead)
    assert engine.info.rope_switch == 40
    for ids in (prompt(35), prompt(50)):  # the second shares two blocks of tokens, but not their keys
        assert_matches_transformers(folder, ids, *engine.generate([job(0, ids, 12)]))


def test_a_prompt_is_scored_in_chunks_even_when_it_is_cached(engine, tiny_model):
    ids = prompt(200)
    engine.generate([job(0, ids)])
    engine.submit([job(1, ids, 0, prompt_logprobs=2)])
    (output,) = finish(engine)
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(tiny_model)(torch.tensor([ids])).logits[0].log_softmax(-1)
    assert (output.tokens, output.finish, output.start.cached_tokens) == ([], FinishReason.LENGTH, 0)
    assert [each.id for each in output.start.prompt] == ids[1:]
    assert [each.logprob for each in output.start.prompt] == pytest.approx(expected[range(199), ids[1:]], abs=1e-4)
    assert [[pair[0] for pair in each.top] for each in output.start.prompt] == expected[:-1].topk(2).indices.tolist()


def test_prompt_logits_are_never_all_in_memory(tiny_model, monkeypatch):
    engine, sizes = load_engine(tiny_model), []
    logits = engine.runner.logits
    monkeypatch.setattr(engine.runner, "logits", lambda states, keys: sizes.append(len(states)) or logits(states, keys))
    engine.generate([job(0, prompt(2047), 1, prompt_logprobs=20)])
    assert sum(sizes) == 2047
    assert max(sizes) <= 64


def test_a_prefix_that_arrives_together_is_computed_once(engine):
    for index in range(6):
        engine.submit([job(index, prompt(160) + prompt(5, seed=index + 1))])
    assert sorted(output.start.cached_tokens for output in finish(engine) if output.start) == [0] + [160] * 5


def test_a_salt_keeps_prefixes_apart(engine):
    cached = []
    for salt in ("a", "b", "", "a"):
        engine.submit([job(0, prompt(40), cache_salt=salt)])
        cached.append(finish(engine)[0].start.cached_tokens)
    assert cached == [0, 0, 0, 32]


def test_a_long_prompt_stalls_neither_streams_nor_short_prompts(engine):
    engine.submit([job(0, prompt(4), 500)])
    engine.step()
    engine.submit([job(1, prompt(1500, seed=1))])
    engine.step()
    engine.submit([job(2, prompt(6, seed=2))])
    assert [{output.id for output in engine.step()} for _ in range(4)] == [{0, 2}] * 4


def test_a_request_with_many_choices_does_not_hold_the_queue(engine):
    engine.submit([job(index, prompt(4), choice=index) for index in range(64)])
    engine.step()
    engine.submit([job(99, prompt(4))])
    assert [output.id for output in finish(engine) if output.finish].index(99) < 16


@pytest.mark.parametrize("token", [EOS, SECOND_EOS])
def test_each_eos_ends_a_reply_unless_ignored(engine, token):
    settings = {"max_tokens": 5, "logit_bias": {token: 100.0}}
    engine.submit([job(0, [1], ignore_eos=False, **settings), job(1, [1], **settings)])
    engine.submit([job(2, [1], ignore_eos=False, min_tokens=3, **settings)])
    outputs = finish(engine)
    assert {each.id: each.finish for each in outputs if each.finish} == {0: "eos_token", 1: "length", 2: "eos_token"}
    assert [len(tokens_of(outputs, index)) for index in range(3)] == [1, 5, 4]


def test_cancelling_frees_the_blocks_before_the_next_step(engine):
    engine.submit([job(index, prompt(50, seed=index), 500) for index in range(12)])
    engine.step()
    assert (engine.stats().running, engine.stats().waiting) == (8, 4)
    engine.cancel(list(range(12)))
    assert (engine.busy, engine.stats().used_blocks) == (False, 0)


@pytest.mark.parametrize("run_ahead", [False, True])
def test_running_out_of_memory_costs_only_the_step(tiny_model, monkeypatch, run_ahead):
    engine = load_engine(tiny_model, run_ahead, max_num_seqs=2)
    (expected,) = engine.generate([job(0, prompt(9))])
    engine.submit([job(index, prompt(9)) for index in range(3)])
    outputs = engine.step()
    with monkeypatch.context() as patch:
        patch.setattr(engine.runner, "forward", lambda batch: torch.empty(2**60, dtype=torch.uint8))
        outputs += engine.step()
    outputs += finish(engine)
    assert {each.id: each.error for each in outputs if each.error} == dict.fromkeys(
        (0, 1), "the server ran out of memory"
    )
    assert [each.id for each in tokens_of(outputs, 2)] == [each.id for each in expected]
    assert engine.stats().used_blocks == 0


def test_running_ahead_starts_a_step_before_the_last_token_is_read(tiny_model, monkeypatch):
    engine, fed = load_engine(tiny_model, True, speculation=False), []
    forward = engine.runner.forward
    monkeypatch.setattr(engine.runner, "forward", lambda batch: fed.append(batch.tokens.tolist()) or forward(batch))
    (reply,) = engine.generate([job(0, [1, 9], 4)])
    assert fed == [[1, 9], [-1], [-1], [-1]]
    assert_matches_transformers(tiny_model, [1, 9], reply)


def test_drafts_run_ahead_too(tiny_model, monkeypatch):
    engine, fed = load_engine(tiny_model, True), []
    forward = engine.runner.forward
    monkeypatch.setattr(engine.runner, "forward", lambda batch: fed.append(batch.tokens.tolist()) or forward(batch))
    engine.generate([job(0, [1], 200, logit_bias={30: 100.0})])
    assert [tokens[0] for tokens in fed] == [1] + [-1] * (len(fed) - 1)
    assert fed.count([-1] + [30] * 9) > 10


@pytest.mark.parametrize("run_ahead", [False, True])
def test_a_reply_holds_no_bad_word_even_where_a_draft_does(tiny_model, run_ahead):
    engine = load_engine(tiny_model, run_ahead)
    looping = job(0, [1, *[30] * 4], 120, logit_bias={30: 100.0, 31: 50.0})
    (reply,) = engine.generate([replace(looping, bad_words=((30,) * 6,))])
    assert [token.id for token in reply] == [30, 30, 30, 30, 30, 31] * 20  # the prompt does not count
    assert engine.stats().accepted_draft_tokens > 30


def test_each_block_is_sent_to_the_runner_once(engine, monkeypatch):
    forward, updates = engine.runner.forward, []
    monkeypatch.setattr(engine.runner, "forward", lambda batch: updates.extend(batch.table_updates) or forward(batch))
    engine.generate([job(0, prompt(1000), 40)])
    assert [index for _, index, _ in updates] == list(range(65))


def test_a_prompt_that_does_not_fit_is_not_looked_up_again_at_each_step(tiny_model, monkeypatch):
    engine, lookups = load_engine(tiny_model, kv_cache_size="256Ki", speculation=False), []
    find, length = CacheManager._look_up, engine.info.num_blocks * 10
    monkeypatch.setattr(CacheManager, "_look_up", lambda *given: lookups.append(given) or find(*given))
    replies = engine.generate([job(index, prompt(length, seed=index), 30) for index in range(2)])
    assert ([len(reply) for reply in replies], len(lookups)) == ([30, 30], 3)


def test_a_job_may_bring_its_own_end_tokens(engine):
    ending = job(0, [1], 9, ignore_eos=False, min_tokens=2, logit_bias={30: 100.0, EOS: 50.0})
    (reply,) = engine.generate([replace(ending, eos_token_ids=frozenset({30}))])
    assert [token.id for token in reply] == [EOS, EOS, 30]


@pytest.mark.parametrize("run_ahead", [False, True])
def test_drafts_stop_short_of_the_switch_to_long_rope(tmp_path, run_ahead):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    folder = save_tiny_model(tmp_path, "phi3", original_max_position_embeddings=60, rope_parameters=rope)
    engines = load_engine(folder, run_ahead), load_engine(folder, speculation=False)
    jobs = [job(0, prompt(length), 60, logit_bias={30: 100.0}) for length in (5, 8, 11)]
    drafted, plain = ([token.logprob for each in jobs for token in engine.generate([each])[0]] for engine in engines)
    assert drafted == pytest.approx(plain, abs=1e-4)
    assert (engines[0].stats().preemptions, engines[0].stats().accepted_draft_tokens > 90) == (3, True)


@pytest.mark.parametrize("run_ahead", [False, True])
def test_drafts_save_steps_where_they_hit_and_stop_where_they_miss(tiny_model, run_ahead):
    engine = load_engine(tiny_model, run_ahead)
    engine.generate([job(0, [1], 200, logit_bias={30: 100.0})])
    hitting = engine.stats()
    assert hitting.steps < 50
    engine.generate([job(0, [1], 400, temperature=100, logit_bias=dict.fromkeys(range(30, 42), 100.0), top_k=12)])
    assert engine.stats().drafted_tokens - hitting.drafted_tokens < 40


def test_a_step_keeps_to_its_budget_when_preempted_sequences_come_back(tiny_model):
    engine = load_engine(tiny_model, max_num_seqs=8, max_num_batched_tokens=2, speculation=False)
    engine.generate([job(9, prompt(17))])
    engine.submit([job(index, prompt(17)[:16], 6) for index in range(4)])
    for sequence in engine.scheduler.waiting:  # as after a preemption: one token drawn, and the rest cached
        sequence.tokens.append(24)
    outputs = finish(engine)
    assert [(each.error, each.finish) for each in outputs if each.error or each.finish] == [(None, "length")] * 4
