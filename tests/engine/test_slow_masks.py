"""A mask that is slow delays its own sequence and no other, and changes no reply."""

import json
import random
import threading
from dataclasses import replace

import pytest

from kserve_llm.sampling.grammar import GrammarMatcher
from kserve_llm.types import GrammarSpec, Share
from tests.support.engine import finish, job, load_engine, tokens_of

SLOW, QUICK = GrammarSpec('start: ("hello " /[a-f]{1,6}/ " ")+'), GrammarSpec("start: /[g-z]+/")


def ids(tokens):
    return [token.id for token in tokens]


@pytest.fixture(scope="module", params=[False, True], ids=["in step", "ahead"])
def engine(tiny_model, request):
    return load_engine(tiny_model, request.param, max_num_seqs=12)


@pytest.mark.parametrize("stuck_at", [0, 5])
def test_others_finish_while_a_mask_is_stuck(engine, monkeypatch, stuck_at):
    jobs = [job(at, [9, 10 + at], 24, grammar=SLOW, temperature=1.0, seed=at) for at in range(8)]
    others = [job(8, [9], 40), job(9, [9], 40, grammar=QUICK), replace(jobs[0], id=10, share=Share("another"))]
    expected = engine.generate(jobs + others)
    release, masks = threading.Event(), GrammarMatcher.masks
    lane = engine.grammars.compile(SLOW).result().lane

    def held(matcher, draft):
        assert matcher.lane is not lane or len(matcher._tokens) < stuck_at or release.wait(120)
        return masks(matcher, draft)

    monkeypatch.setattr(GrammarMatcher, "masks", held)
    monkeypatch.setattr(engine, "mask_patience", 0.01)
    for group in (jobs, *([each] for each in others)):
        engine.submit(group)
    outputs = []
    while sum(each.finish is not None for each in outputs) < len(others):
        outputs += engine.step()
    assert {each.id for each in outputs if each.finish} == {8, 9, 10}
    release.set()
    outputs += finish(engine)
    assert [ids(tokens_of(outputs, at)) for at in range(11)] == [*map(ids, expected)]
    assert engine.stats().used_blocks == 0


def test_masks_that_are_late_at_random_change_no_reply(engine, monkeypatch):
    rng = random.Random(0)
    jobs = [job(at, [9, 10 + at], 60, grammar=SLOW, temperature=1.0, seed=at) for at in range(2)]
    expected, masks = engine.generate(jobs), GrammarMatcher.masks

    def uneven(matcher, draft):
        threading.Event().wait(rng.choice([0, 0, 0, 0.005]))
        return masks(matcher, draft)

    monkeypatch.setattr(GrammarMatcher, "masks", uneven)
    monkeypatch.setattr("kserve_llm.engine.guide._WARY_TOKENS", 1)
    monkeypatch.setattr(engine, "mask_patience", 0.001)
    assert [*map(ids, engine.generate(jobs))] == [*map(ids, expected)]


def test_replies_under_600_optional_properties_finish(engine, kit):
    properties = {f"property_{number}": {"type": "boolean"} for number in range(600)}
    grammar = kit.spec("json", {"type": "object", "properties": properties, "additionalProperties": False})
    quote = {kit.id('"'): 8.0}
    jobs = [job(at, [9], 900, choice=at, grammar=grammar, temperature=1.0, logit_bias=quote) for at in range(8)]
    engine.submit(jobs)
    outputs = finish(engine)
    assert [each.error or each.finish for each in outputs if each.error or each.finish] == ["eos_token"] * 8
    replies = [json.loads(kit.text(ids(tokens_of(outputs, at))[:-1])) for at in range(8)]
    assert all(reply.keys() <= properties.keys() for reply in replies)
    assert sum(map(len, replies)) >= 8
