"""The cache under the real scheduler, with a stand-in for the model that knows what every slot and state must hold."""

import random
from dataclasses import replace

import pytest
import torch

from kserve_llm.engine.loop import Engine
from kserve_llm.types import BLOCK_SIZE, CacheGroup
from tests.support.engine import finish, job, load_engine

FULL, WINDOW, CHUNK = CacheGroup(1), CacheGroup(1, window=40), CacheGroup(1, window=48, chunked=True)
SHAPES = {
    "full": ((FULL,), False),
    "window": ((WINDOW,), False),
    "mixed": ((WINDOW, WINDOW, FULL, CHUNK), False),
    "recurrent": ((FULL,), True),
    "everything": ((WINDOW, FULL), True),
}
SEEDS = [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 20))]
LOOP = {30: 25.0, 31: 24.0}  # a reply that mostly repeats itself, so that some drafts hit and some miss


class Ledger:
    """A runner's `forward` that stores the hash of each prefix, and fails on a read of any other's."""

    def __init__(self, runner):
        self.runner, self.groups = runner, runner.info.cache_groups
        self.prompts, self.prefixes, self.tables, self.slots, self.states = {}, {}, {}, {}, {}
        self.vectors = torch.randn(97, 64, generator=torch.Generator().manual_seed(0))
        self.computed = 0

    def __call__(self, batch):
        for slot, index, block in batch.table_updates.tolist():
            self.tables[slot, *divmod(index, len(self.groups))] = block
        reads = {(place, accepted): row for place, accepted, row in batch.state_reads.tolist()}
        writes, readers, seen, hashes = dict(batch.state_writes.tolist()), {}, [], []
        assert len(set(writes.values())) == len(writes)
        for place, (sequence_id, slot) in enumerate(zip(batch.sequence_ids, batch.slots.tolist(), strict=True)):
            first, stop = batch.starts[place : place + 2].tolist()
            tokens, accepted = batch.tokens[first:stop].tolist(), 0
            if tokens[0] < 0:
                tokens[0], accepted = self.runner.sampled[-1 - tokens[0]].tolist()
            start, prefixes = int(batch.positions[first]) + accepted, self.prefixes[sequence_id]
            for position, token in enumerate(tokens, start + 1):
                prefixes[position] = hash((prefixes[position - 1], token))
                hashes.append(prefixes[position])
                for group in range(len(self.groups)):
                    self.slots[self._slot(slot, group, position - 1)] = group, prefixes[position]
            if self.runner.info.state_rows:
                row = reads[place, accepted]
                assert (self.states[row] if row >= 0 else 0) == prefixes[start]
                readers.setdefault(row, set()).update(range(first, stop))
                assert all(first <= token < stop for token, written in writes.items() if written == row)
            seen.append((slot, prefixes, start, start + len(tokens)))
        for each in seen:  # after every write, as in a layer
            self._check_keys(*each)
        assert all(row < self.runner.info.state_rows for row in writes.values())
        self.states |= {row: hashes[token] for token, row in writes.items()}
        self.computed += len(hashes)
        return self.vectors[[hashes[row] % len(self.vectors) for row in batch.scored_rows]]

    def _slot(self, slot, group, position):
        block = self.tables[slot, position // BLOCK_SIZE, group]
        assert 0 <= block < self.runner.info.num_blocks
        return block, position % BLOCK_SIZE

    def _check_keys(self, slot, prefixes, start, stop):
        for index, group in enumerate(self.groups):
            window = group.window or stop
            oldest = start // window * window if group.chunked else max(0, start + 1 - window)
            for position in {oldest, *range(stop - 1, oldest, -7)}:
                assert self.slots[self._slot(slot, index, position)] == (index, prefixes[position + 1])

    def expect(self, jobs):
        for each in jobs:
            self.prefixes[each.id] = prefixes = {0: 0}
            for position, token in enumerate(each.prompt):
                prefixes[position + 1] = hash((prefixes[position], token))


@pytest.fixture(scope="module")
def real(tiny_model):
    return load_engine(tiny_model)


@pytest.fixture
def start(real, monkeypatch):
    def start(shape, run_ahead=False, blocks=200, rows=20, **sizes):
        groups, recurrent = SHAPES[shape]
        sizes |= {"cache_groups": groups, "num_blocks": blocks * len(groups), "state_rows": rows * recurrent}
        monkeypatch.setattr(real.runner, "info", replace(real.info, **{"max_num_batched_tokens": 32} | sizes))
        monkeypatch.setattr(real.runner, "forward", ledger := Ledger(real.runner))
        engine = Engine(real.runner, real.config, run_ahead)
        submit = engine.submit
        monkeypatch.setattr(engine, "submit", lambda jobs: ledger.expect(jobs) or submit(jobs))
        monkeypatch.setattr(engine, "_abandon", lambda chunks, error: (_ for _ in ()).throw(error))
        return engine

    return start


def text(length, seed=0):
    return random.Random(seed).choices(range(8, 400), k=length)


def ask(engine, prompt, max_tokens=1):
    """How many of the prompt's tokens were cached, and the reply."""
    engine.submit([job(0, prompt, max_tokens)])
    outputs = finish(engine)
    return outputs[0].start.cached_tokens, [token.id for output in outputs for token in output.tokens]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_read_finds_its_own_prefix_and_everything_comes_back(start, shape, seed):
    rng = random.Random(seed)
    sizes = {"max_num_seqs": rng.choice([3, 8]), "max_num_batched_tokens": rng.choice([11, 32, 100])}
    engine = start(shape, bool(seed % 2), rng.choice([17, 25]), rng.choice([2, 5, 9, 30]) if seed > 1 else 9, **sizes)
    prefixes, count, live = [text(160, seed) for seed in range(3)], 0, set()
    for tick in range(10_000):
        if tick >= 350 and not engine.busy:
            break
        if tick < 350 and rng.random() < (0.15 if tick % 175 < 60 else 0.01):
            prompt = rng.choice(prefixes)[: rng.choice([1, 16, 33, 64, 160])] + text(rng.choice([0, 5, 16]), tick)
            settings = rng.choice([{}, {"logit_bias": LOOP}, {"logit_bias": LOOP}, {"prompt_logprobs": 0}])
            jobs = [job(count + at, prompt, rng.randrange(70), **settings) for at in range(rng.choice([1, 1, 3]))]
            count, live = count + len(jobs), live | {each.id for each in jobs}
            engine.submit(jobs)
        if live and rng.random() < 0.02:
            live.remove(victim := rng.choice(sorted(live)))
            engine.cancel([victim])
        for output in engine.step():
            assert output.error is None
            live -= {output.id} if output.finish else set()
    stats = engine.stats()
    assert (live, stats.used_blocks, stats.running, stats.waiting) == (set(), 0, 0, 0)
    assert stats.prefix_hit_tokens > 0 or engine.info.state_rows == 2  # a reply takes the only spare state


@pytest.mark.parametrize("run_ahead", [False, True])
@pytest.mark.parametrize("shape", ["window", "mixed"])
def test_the_longest_sequence_that_is_promised_fits_and_its_repeat_hits(start, shape, run_ahead):
    engine = start(shape, run_ahead, blocks=20)
    length = min(engine.info.cache_tokens, engine.info.max_model_len)
    assert length > 2.5 * 20 * BLOCK_SIZE
    assert len(ask(engine, prompt := text(length - 20), 20)[1]) == 20
    assert engine.stats().preemptions == 0
    assert ask(engine, prompt)[0] >= len(prompt) - 2 * BLOCK_SIZE


@pytest.mark.parametrize("run_ahead", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_next_turn_reads_only_what_is_new(start, shape, run_ahead):
    engine, history, opener = start(shape, run_ahead), text(317), text(7, 1)
    reply = ask(engine, history + opener, 90)[1]
    assert ask(engine, history + opener + reply + text(30, 2))[0] == (324 + 89) // BLOCK_SIZE * BLOCK_SIZE
    assert ask(engine, history + text(60, 3))[0] == 304  # the template wrote the last turn in another way


@pytest.mark.parametrize("run_ahead", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_prefix_that_arrives_together_is_computed_once(start, shape, run_ahead):
    engine = start(shape, run_ahead)
    for index in range(4):
        engine.submit([job(index, text(176) + text(500, seed=index + 1), 1)])
    assert sorted(output.start.cached_tokens for output in finish(engine) if output.start) == [0, 176, 176, 176]


@pytest.mark.parametrize("run_ahead", [False, True])
def test_a_prompt_that_is_preempted_goes_on_from_its_last_chunk(start, run_ahead):
    engine = start("recurrent", run_ahead, max_num_batched_tokens=37)  # no chunk ends with a block
    engine.submit([job(0, text(900), 1)])
    for _ in range(10):
        engine.step()
    engine.scheduler.preempt(*engine.scheduler.running)
    finish(engine)
    assert 900 < engine.runner.forward.computed < 900 + BLOCK_SIZE + 37 * run_ahead


def test_a_state_is_saved_where_prompts_were_seen_to_branch(start):
    engine = start("recurrent")
    assert [ask(engine, text(176) + text(500, seed))[0] for seed in (1, 2, 3)] == [0, 0, 176]


def test_a_reply_keeps_one_saved_state_however_long_it_is(start):
    engine = start("recurrent", rows=6)
    ask(engine, text(100))
    ask(engine, text(5, 1), 200)
    assert ask(engine, text(100))[0] == 96


def test_what_a_window_has_passed_does_not_push_other_prefixes_out(start):
    engine = start("mixed", blocks=70)
    ask(engine, text(200))
    ask(engine, text(1600, 1))  # 400 blocks in all, of which the pool holds 280
    assert ask(engine, text(200))[0] == 192
