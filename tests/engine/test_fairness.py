"""Properties of the scheduler, on the real cache and sequences, with a counter in place of the model."""

import itertools
import random
from collections import Counter
from dataclasses import replace
from hashlib import sha256

import pytest

from kserve_llm.engine.cache import CacheManager
from kserve_llm.engine.fairness.parties import TURN, divide
from kserve_llm.engine.fairness.seats import SHORT_TURN
from kserve_llm.engine.scheduler import Scheduler
from kserve_llm.engine.sequence import sequences_of
from kserve_llm.types import CacheGroup, ModelInfo, Share, Stats
from tests.support.engine import job

SEEDS = [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 40))]
FEW_STEPS = 3


class Simulation:
    """Tokens are counted under the label of their request, which is its tenant's name by default."""

    def __init__(self, slots=8, blocks=4096, budget=128, paged=True):
        sizes = {"num_blocks": blocks, "max_num_seqs": slots, "max_num_batched_tokens": budget}
        known = {"device": "cpu", "eos_token_ids": frozenset(), "cache_groups": (CacheGroup(1, paged),)}
        unused = [name for name, field in ModelInfo.__dataclass_fields__.items() if name not in known | sizes]
        required = unused[: unused.index("adapter_memory")]
        self.info = ModelInfo(**dict.fromkeys(required, 0), **known, **sizes)
        self.stats, self.cache = Stats(), CacheManager(self.info, lambda _: None)
        self.scheduler = Scheduler(self.info, self.stats, self.cache)
        self.generated, self.read, self.labels, self.clients = Counter(), Counter(), {}, []
        self._ids = itertools.count()

    def submit(self, prompt=20, reply=50, n=1, tenant="", weight=1.0, priority=0, label=None, **sampling):
        first = job(0, [next(self._ids)] * prompt, reply, **sampling)
        first = replace(first, share=Share(tenant, weight, priority))
        sequences = sequences_of([replace(first, id=next(self._ids), choice=at) for at in range(n)], self.info)
        self.labels |= dict.fromkeys(sequences, label or tenant)
        self.scheduler.add(sequences)
        return sequences

    def keep_busy(self, clients, send=None, **request):
        """Each client sends its next request when the last has ended."""
        self.clients += [[send or (lambda: self.submit(**request)), []] for _ in range(clients)]

    def run(self, steps=1):
        for _ in range(steps):
            for client in self.clients:
                if all(sequence.done for sequence in client[1]):
                    client[1] = client[0]()
            chunks = self.scheduler.schedule()
            assert sum(chunk.end - chunk.start for chunk in chunks) <= self.info.max_num_batched_tokens
            assert len({chunk.sequence.slot for chunk in chunks} - {None}) == len(chunks)
            for chunk in chunks:
                self._compute(chunk)

    def steps_until(self, condition, most):
        for steps in range(most + 1):
            if condition():
                return steps
            self.run()
        pytest.fail(f"it did not happen within {most} steps")

    def first_token(self, most, **request):
        sequence = self.submit(**request)[0]
        return self.steps_until(lambda: sequence.generated, most)

    def held(self):
        return Counter(self.labels[sequence] for sequence in self.scheduler.running)

    def _compute(self, chunk):
        sequence, label = chunk.sequence, self.labels[chunk.sequence]
        self.read[label] += chunk.end - chunk.start
        self.cache.register(sequence, chunk.end)
        if chunk.samples:
            self.generated[label] += 1
            if sequence.accept(sequence.job.id):
                self.scheduler.remove(sequence)


@pytest.mark.parametrize("seed", range(20))
def test_a_division_is_fair_and_leaves_nothing_that_is_wanted(seed):
    rng = random.Random(seed)
    wants = {key: (rng.randrange(40), rng.choice([0.1, 1, 3])) for key in range(rng.randrange(1, 9))}
    shares = divide(64, wants)
    assert sum(shares.values()) == pytest.approx(min(64, sum(want for want, _ in wants.values())))
    most = max(shares[key] / weight for key, (_, weight) in wants.items())
    for key, (want, weight) in wants.items():
        assert shares[key] == pytest.approx(min(want, most * weight))


HOGS = {
    "many choices": lambda one: one.submit(reply=9999, n=64, tenant="hog"),
    "a full cache": lambda one: [one.submit(prompt=1350, reply=9999, tenant="hog") for _ in range(5)],
    "one prompt as long as the cache": lambda one: one.submit(prompt=4000, reply=96, n=4, tenant="hog"),
    "a request for each slot": lambda one: [one.submit(reply=9999, tenant="hog") for _ in range(8)],
}


@pytest.mark.parametrize("tenant", ["hog", "other"])
@pytest.mark.parametrize("hog", HOGS)
def test_a_newcomer_starts_within_a_few_steps(hog, tenant):
    simulation = Simulation(blocks=256)
    HOGS[hog](simulation)
    simulation.run(SHORT_TURN + 8)
    simulation.first_token(FEW_STEPS, prompt=40, reply=1, tenant=tenant)


def test_a_prompt_that_does_not_fit_blocks_nobody_and_starves_neither():
    simulation = Simulation(blocks=64)
    simulation.keep_busy(3, prompt=100, reply=40)
    simulation.run(10)
    (large,) = simulation.submit(prompt=1000, reply=20)
    simulation.first_token(FEW_STEPS, reply=1)
    assert large.start is None
    simulation.steps_until(lambda: large.done, 3 * TURN)


@pytest.mark.parametrize("seed", SEEDS)
def test_tenants_tokens_converge_to_their_weights(seed):
    rng = random.Random(seed)
    slots, weights = rng.choice([1, 2, 5, 8]), {name: rng.choice([1, 2, 5]) for name in "abc"[: rng.choice([2, 3])]}
    simulation = Simulation(slots)
    for name, weight in weights.items():
        n, reply = rng.choice([1, 16]), rng.choice([5, 60, 200])
        simulation.keep_busy(2 if n > 1 else 2 * slots, prompt=4, reply=reply, n=n, tenant=name, weight=weight)
    simulation.run(3000)
    shares = {name: count / simulation.generated.total() for name, count in simulation.generated.items()}
    assert shares == pytest.approx({name: weight / sum(weights.values()) for name, weight in weights.items()}, abs=0.06)
    assert simulation.generated.total() > 0.95 * 3000 * slots


def test_an_idle_tenants_share_goes_to_the_others_and_comes_back_at_once():
    simulation = Simulation(12)
    simulation.submit(reply=9999, n=64, tenant="a")
    simulation.submit(reply=9999, n=2, tenant="b", weight=9)
    simulation.run(500)
    assert simulation.held() == {"a": 10, "b": 2}
    simulation.submit(prompt=4, reply=9999, n=64, tenant="c", weight=4)
    simulation.run(1)
    assert simulation.held() == {"a": 2, "b": 2, "c": 8}
    preemptions = simulation.stats.preemptions
    simulation.run(500)
    assert simulation.stats.preemptions == preemptions


def test_requests_share_their_tenants_slots_by_priority():
    simulation = Simulation(14)
    for priority in (1, 0, -1):
        simulation.submit(prompt=4, reply=9999, n=32, priority=priority, label=f"priority {priority}")
        simulation.run(2)
    assert simulation.held() == {"priority 1": 2, "priority 0": 4, "priority -1": 8}


def test_the_urgent_start_first_and_the_least_urgent_still_finish():
    simulation = Simulation(2)
    requests = {priority: simulation.submit(reply=9, priority=priority)[0] for priority in (5, 0, 10, -3, 1, -10)}
    simulation.steps_until(lambda: all(each.done for each in requests.values()), 40)
    assert sorted(requests, key=lambda key: requests[key].submitted + requests[key].start[0]) == sorted(requests)
    simulation.keep_busy(3, reply=30)
    (least,) = simulation.submit(reply=30, priority=10)
    assert simulation.steps_until(lambda: least.done, 20 * TURN) > TURN


def test_tenants_share_the_reading_of_prompts_by_weight():
    simulation = Simulation(budget=7)
    for name, weight, count in (("a", 1, 3), ("b", 3, 1), ("c", 0.1, 2)):
        for _ in range(count):
            simulation.submit(prompt=1000, tenant=name, weight=weight)
    simulation.run(164)
    assert simulation.read == pytest.approx({"a": 280, "b": 840, "c": 28}, abs=2)


@pytest.mark.parametrize(
    ("depth", "sampling", "tokens"), [(0, {}, 128), (0, {"prompt_logprobs": 1}, 64), (6144, {}, 32), (40000, {}, 8)]
)
def test_a_step_reads_fewer_tokens_where_each_costs_more(depth, sampling, tokens):
    simulation = Simulation()
    (sequence,) = simulation.submit(prompt=depth + 500, **sampling)
    simulation.steps_until(lambda: sequence.computed >= depth, 4000)
    before = sequence.computed
    simulation.run()
    assert sequence.computed - before == tokens


def test_a_tenant_that_seldom_reads_has_a_short_step_to_itself():
    simulation = Simulation(budget=512)
    simulation.submit(reply=9999, tenant="calm")
    simulation.keep_busy(4, prompt=900, reply=1, tenant="flood")
    simulation.run(4)
    before = simulation.read["flood"]
    simulation.first_token(1, prompt=100, tenant="calm")
    assert simulation.read["flood"] == before


def test_tiny_prompts_do_not_keep_another_tenant_from_reading():
    simulation = Simulation(budget=512)
    simulation.submit(reply=9999, tenant="tiny")
    simulation.keep_busy(4, prompt=900, reply=1, tenant="long")
    for _ in range(50):
        simulation.run(1)
        for _ in range(9):
            simulation.first_token(1, prompt=1, reply=1, tenant="tiny")
    assert simulation.read["long"] > 500 * 128 / 2


def test_a_stream_of_short_prompts_does_not_starve_a_long_one():
    simulation = Simulation(32, budget=32)
    simulation.keep_busy(20, prompt=30, reply=1)
    simulation.first_token(2 * 21 * 300 // 32, prompt=300)


@pytest.mark.parametrize("seed", SEEDS)
def test_nobody_starves(seed):
    """Any request ends, while others of every kind keep coming."""
    rng = random.Random(seed)
    blocks, weights = rng.choice([24, 60, 2000]), {name: rng.choice([1, 3]) for name in "abc"}
    simulation = Simulation(rng.choice([1, 3, 8]), blocks, rng.choice([5, 64]), paged=rng.random() < 0.8)

    def send():
        prompt = rng.choice([rng.randrange(1, 40), rng.randrange(1, 340)])
        name, n = rng.choice("abc"), rng.choice([1, 1, 5])
        return simulation.submit(prompt, rng.randrange(1, 40), n, name, weights[name], rng.choice([-1, 0, 0, 2]))

    simulation.keep_busy(rng.choice([3, 8]), send)
    simulation.run(100)
    watched = [*itertools.chain(*(send() for _ in range(3)), simulation.submit(374, 10, 1, "a", weights["a"], 2))]
    simulation.steps_until(lambda: all(each.done for each in watched), 200 * TURN)
    simulation.clients.clear()
    simulation.steps_until(lambda: not (simulation.scheduler.running or simulation.scheduler.waiting), 50 * TURN)
    assert simulation.cache.used_blocks == 0


def test_requests_that_outnumber_the_slots_take_turns():
    simulation = Simulation(4)
    for number in range(10):
        simulation.submit(reply=99999, label=f"request {number}")
    simulation.run(12 * TURN)
    assert max(simulation.generated.values()) - min(simulation.generated.values()) <= 2 * TURN
    assert len(simulation.generated) == 10


@pytest.mark.parametrize(("blocks", "paged"), [(4096, True), (160, True), (4096, False)])
def test_turns_cost_little_with_four_clients_for_each_slot(blocks, paged):
    simulation, rng, requests = Simulation(8, blocks, paged=paged), random.Random(0), []
    simulation.keep_busy(32, lambda: requests.extend(new := simulation.submit(128, rng.randrange(32, 256))) or new)
    simulation.run(1500)
    simulation.clients.clear()
    simulation.steps_until(lambda: all(each.done for each in requests), 3000)
    assert simulation.read.total() < 1.06 * sum(len(each.tokens) for each in requests)


def test_a_prompt_is_handled_once_for_all_its_choices(monkeypatch):
    hashed = []
    monkeypatch.setattr("kserve_llm.engine.cache.sha256", lambda data: hashed.append(1) or sha256(data))
    simulation = Simulation(64, budget=8192)
    choices = simulation.submit(prompt=32001, reply=2, n=256)
    assert len({id(each.tokens) for each in choices}) == 1
    simulation.steps_until(lambda: choices[0].generated, 40)
    simulation.run()
    assert len(simulation.scheduler.running) < 8  # each that starts takes time in proportion to the prompt
    simulation.steps_until(lambda: all(each.done for each in choices), 70)
    assert (len(hashed), simulation.read.total()) == (2001, 32000 + 256 * 2)
