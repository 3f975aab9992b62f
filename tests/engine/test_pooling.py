"""The pooling engine's turns, budget, cancelling and faults, on a model that only records its steps."""

import random
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from kserve_llm.engine.pooling import PoolingEngine
from kserve_llm.models.pooling.model import before_layer
from kserve_llm.types import Share
from tests.support.engine import finish, job

FAILS, OVERFLOWS = 13, 14


class Model:
    """A text's vector is its length. One that is longer than a step runs layers until it is released."""

    def __init__(self):
        self.steps, self.released = [], threading.Event()

    def __call__(self, jobs):
        self.steps.append(jobs)
        while (check := before_layer.get()) and not self.released.wait(0.001):
            check()
        if any(each.prompt[0] == FAILS for each in jobs):
            raise IndexError
        return torch.tensor([[torch.inf if each.prompt[0] == OVERFLOWS else float(len(each.prompt))] for each in jobs])


def start():
    model = Model()
    return model, PoolingEngine(model, SimpleNamespace(max_num_batched_tokens=20, max_num_seqs=8, max_model_len=99))


def texts(first, count, length=5, share=Share()):  # noqa: B008
    return [replace(job(first + index, [1] * length, 0), share=share) for index in range(count)]


@pytest.mark.parametrize("seed", range(20))
def test_every_text_is_answered_once_unless_it_is_cancelled(seed):
    (model, engine), draw, live, answered = start(), random.Random(seed), set(), []
    model.released.set()
    for number in range(30):
        share = Share(draw.choice("abc"), 1.0, draw.randrange(2))
        jobs = [texts(100 * number + at, 1, draw.randint(1, 22), share)[0] for at in range(draw.randint(1, 6))]
        engine.submit(jobs)
        cancelled = [each.id for each in jobs if draw.random() < 0.3]
        engine.cancel(cancelled)
        live |= {(each.id, len(each.prompt)) for each in jobs if each.id not in cancelled}
        answered += engine.step() if draw.random() < 0.5 else []
    answered += finish(engine)
    assert sorted((each.id, memoryview(each.vector).cast("f")[0]) for each in answered) == sorted(live)
    assert all(len(step) == 1 or sum(len(each.prompt) for each in step) <= 20 for step in model.steps)


def test_a_small_request_shares_the_next_step_with_a_large_one():
    _, engine = start()
    engine.submit(texts(0, 100))
    engine.step()
    engine.submit(texts(1000, 1))
    assert [output.id for output in engine.step()] == [4, 1000, 5, 6]


def test_tenants_share_by_weight_however_many_requests_they_send():
    _, engine = start()
    for number in range(60):
        engine.submit(texts(number, 1, share=Share("many")))
    engine.submit(texts(1000, 60, share=Share("heavy", 3.0)))
    served = [output.id for _ in range(10) for output in engine.step()]
    assert sum(number >= 1000 for number in served) == pytest.approx(30, abs=1)


def test_the_most_urgent_go_first_and_the_others_still_make_progress():
    _, engine = start()
    for priority in (10, 3, 0):
        engine.submit(texts(1000 * priority, 100, share=Share(priority=priority)))
    served = [output.id // 1000 for _ in range(8) for output in engine.step()]
    assert served == ([0] * 7 + [10] + [0] * 7 + [3]) * 2


def test_a_long_text_holds_up_no_other_and_can_be_cancelled_while_it_runs():
    model, engine = start()
    engine.submit(texts(0, 1, length=50))
    assert engine.step() == []
    engine.submit(texts(1, 2))
    assert [output.id for output in engine.step()] == [1, 2]
    assert engine.stats().running == 1
    engine.cancel([0])
    assert finish(engine) == []
    assert not model.released.is_set()


def test_a_text_that_fails_takes_no_other_with_it():
    _, engine = start()
    engine.submit([job(0, [1], 0), job(1, [FAILS], 0), job(2, [OVERFLOWS], 0), job(3, [1], 0)])
    assert [output.error is None for output in finish(engine)] == [True, False, False, True]
