"""The engine on the pretend GPU: what a step asks of the device, and that the replies are a CPU's."""

import random
from dataclasses import replace

import pytest

from kserve_llm.engine.loop import Engine
from kserve_llm.types import BLOCK_SIZE, GrammarSpec, ProcessorSpec, ScoredToken
from tests.gpu.sampler_checks import assert_alike
from tests.support.adapters import install, save_adapter
from tests.support.engine import finish, job, load_engine, tokens_of
from tests.support.pretend import pretend_gpu
from tests.support.shared import ROOT
from tests.support.tiny import save_tiny_model

pytest.importorskip("triton")
pytestmark = pytest.mark.pretend

GRAMMAR = GrammarSpec('start: ("xqzxqzxqz, " /[a-f]/)+')
LOOPING = {"frequency_penalty": -2.0, "presence_penalty": -2.0}  # a reply that repeats itself, so that drafts hit
SETTINGS = {"dtype": "float32", "max_num_seqs": 3, "max_num_batched_tokens": 8, "max_model_len": 256}
SETTINGS |= {"logits_processors": [f"{ROOT}/tests/sampling/plugins.py:Count"]}
ADAPTERS = {"enable_adapter_routes": True, "max_adapters": 2, "max_lora_rank": 4}
# The inputs go up, the forward pass is queued, and only then does the host wait for the step before.
STEADY_STEP = ["up", "graph", "event", "up", "graph", "down"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1, num_key_value_heads=1)


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    """One for the layers, and one for the embedding and the head too."""
    targets = ["q_proj"], ["q_proj", "embed_tokens", "lm_head"]
    return [save_adapter(model, tmp_path_factory.mktemp("adapter"), target_modules=names) for names in targets]


def prompt(length, seed=0):
    return random.Random(seed).choices(range(8, 400), k=length)


def run_watched(gpu, engine, jobs, may_wait_on=()):
    """Returns the outputs, and each step's work. A step that queues nothing may wait for the one before."""
    outputs, steps = [], []
    engine.submit(jobs)
    for sequence in engine.scheduler.waiting:
        if sequence.guide is not None:
            sequence.guide.coming.result()
    while engine.busy:
        with gpu.watch(may_wait_on=["event", *may_wait_on]) as work:
            outputs += engine.step()
        if ("event", "an event with no work behind it") in work and not may_wait_on:
            assert work.kinds() == ["event"]
        steps.append(work)
    assert [output.error for output in outputs if output.error] == []
    return outputs, steps


def assert_as_on_the_cpu(outputs, cpu, jobs):
    for each in jobs:
        cpu.submit([each])
        alone = finish(cpu)
        assert_alike(tokens_of(outputs, each.id), tokens_of(alone, each.id))
        if alone[0].start.prompt:
            assert_alike(next(one for one in outputs if one.id == each.id).start.prompt, alone[0].start.prompt)


@pytest.fixture(scope="module")
def cpu(model, adapters):
    engine = load_engine(model, speculation=False, **SETTINGS, **ADAPTERS)
    engine.keys = [install(engine.runner, adapter) for adapter in adapters]
    return engine


@pytest.fixture(scope="class")
def loaded(model, adapters, cpu):
    with pretend_gpu() as gpu:
        engine = load_engine(model, device="cuda", **SETTINGS, **ADAPTERS)
        assert [install(engine.runner, adapter) for adapter in adapters] == cpu.keys
        yield gpu, engine


@pytest.fixture(autouse=True)
def eager_drafts(monkeypatch):
    """Every guess is run, so that short replies have drafts, and wrong ones too."""
    monkeypatch.setattr("kserve_llm.engine.speculate._WORTH_A_ROW", 0)


@pytest.fixture
def unchecked_kernels(monkeypatch):
    monkeypatch.setattr("kserve_llm.kernels.cuda.backend.TritonKernels._check", lambda *_: None)


class TestFusedPath:
    """These share one engine, and the pretend device lasts as long as they do."""

    @pytest.mark.parametrize(
        ("settings", "drafts"),
        [
            ({}, False),
            ({"top_p": 0.9, "top_k": 50}, False),
            ({"repetition_penalty": 1.1, **LOOPING}, True),
            ({"grammar": GRAMMAR}, True),
            ({"adapter": 0, "top_p": 0.9, "grammar": GRAMMAR, **LOOPING}, True),
        ],
        ids=["plain", "top-p", "penalties", "grammar", "all with an adapter"],
    )
    def test_a_steady_step_is_two_graphs_two_copies_up_and_one_down(self, loaded, cpu, settings, drafts):
        gpu, engine = loaded
        settings = settings | {"adapter": cpu.keys[0] if "adapter" in settings else None}
        jobs = [job(0, prompt(7), 18 if drafts else 6, temperature=1.0, **settings)]
        before = engine.stats().accepted_draft_tokens
        outputs, steps = run_watched(gpu, engine, jobs)
        steady = [work.kinds() for work in steps[2:-2]]  # not those that start and end the reply
        assert steady == [STEADY_STEP] * len(steady) != []
        assert not drafts or engine.stats().accepted_draft_tokens - before > 1
        if "top_p" not in settings:  # there a CPU puts the tokens in another order before it picks one
            assert_as_on_the_cpu(outputs, cpu, jobs)

    def test_rarer_settings_wait_no_sooner(self, loaded, cpu):
        jobs = [
            job(0, prompt(11), 3, temperature=1.0, typical_p=0.8, prompt_logprobs=2, top_logprobs=3),
            job(1, prompt(3), 3, logit_bias={30: 9.0, 2: 50.0}, min_tokens=2, ignore_eos=False),
            replace(job(2, prompt(4), 3, adapter=cpu.keys[1], logit_bias={30: 50.0}), bad_words=((30, 30),)),
        ]
        outputs, steps = run_watched(*loaded, jobs)
        assert all(work.count("graph") >= 1 for work in steps[:-1])
        assert_as_on_the_cpu(outputs, cpu, jobs)

    def test_a_logits_processor_may_wait(self, loaded, cpu):
        jobs = [replace(job(0, prompt(3), 3), processors=(ProcessorSpec("Count", {"first": 20}),))]
        outputs, _ = run_watched(*loaded, jobs, may_wait_on=["wait"])
        assert_as_on_the_cpu(outputs, cpu, jobs)

    def test_a_sampling_graph_that_fails_its_check_is_not_used(self, loaded, cpu, monkeypatch, caplog):
        """The model's graphs go on, so the sampler's must not be freed."""
        gpu, engine = loaded
        capture, sampled = engine.runner.kernels.capture, engine.runner.sampled
        # The right tokens, but the next step would start from others.
        monkeypatch.setattr(engine.runner.kernels, "capture", lambda run: capture(lambda: (run(), sampled.zero_())))
        other = Engine(engine.runner, engine.config)
        jobs = [job(0, prompt(3), 3, temperature=1.0, cache_salt="another engine")]
        outputs, steps = run_watched(gpu, other, jobs)
        assert "CUDA GRAPHS ARE OFF for sampling" in caplog.text
        assert steps[1].count("graph") == 1
        assert_as_on_the_cpu(outputs, cpu, jobs)


def test_the_packed_path_runs_ahead_with_drafts_grammars_and_adapters(model, adapters, cpu, unchecked_kernels):
    jobs = [job(0, prompt(5), 14, temperature=1.0, grammar=GRAMMAR, **LOOPING), job(1, [1], 3, adapter=cpu.keys[0])]
    with pretend_gpu() as gpu:
        engine = load_engine(model, device="cuda", model_path="packed", **SETTINGS, **ADAPTERS)
        install(engine.runner, adapters[0])
        outputs, steps = run_watched(gpu, engine, jobs)
    for work in steps[2:-2]:
        assert [kind for kind in work.kinds() if kind != "launch"] == ["up", "event", "up", "down"]
    assert len(steps) > 4
    assert engine.stats().accepted_draft_tokens > 0
    assert_as_on_the_cpu(outputs, cpu, jobs)


def test_a_mixed_step_of_up_to_512_tokens_replays_one_graph(model, monkeypatch, unchecked_kernels):
    """The interpreter would take minutes over so many rows, so the kernels are launched but do nothing."""
    monkeypatch.setattr("kserve_llm.runtime.stepper.Stepper._replays_faithfully", lambda *_: True)
    monkeypatch.setattr("kserve_llm.sampling.sampler.Scores.result", lambda _: [ScoredToken(9, 0.0)] * 2)
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 600, "max_model_len": 600}
    with pretend_gpu(runs_kernels=False) as gpu:
        engine = load_engine(model, device="cuda", speculation=False, **SETTINGS | sizes)
        engine.submit([job(0, [1], 100)])
        engine.step()
        passes = []
        for length in (2, 17, 200, 511, 512):
            engine.submit([job(length, prompt(length, seed=length), 1)])
            with gpu.watch() as work:
                engine.step()
            passes.append([kind for kind in work.kinds() if kind != "event"])
            engine.step()
    assert passes[:-1] == [["up", "graph", "up", "graph", "down"]] * 4
    assert "graph" not in passes[-1]  # with the decoding sequence, 513 tokens


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_penalties_and_drafts_on_the_device_survive_preemption(model, cpu, seed):
    """On the reference kernels, which are quicker than the interpreter, and which may wait."""
    rng = random.Random(seed)
    settings = {"temperature": 1.0, "repetition_penalty": 1.1, "frequency_penalty": -0.9, "presence_penalty": -2.0}
    jobs = [job(index, prompt(rng.randrange(1, 14), index), 40, seed=seed, **settings) for index in range(4)]
    block = cpu.info.cache_bytes // cpu.info.num_blocks
    small = SETTINGS | {"kv_cache_size": 5 * block, "max_model_len": 5 * BLOCK_SIZE, "max_num_batched_tokens": 24}
    with pretend_gpu() as gpu:
        engine = load_engine(model, device="cuda", kernels="reference", **small)
        outputs, _ = run_watched(gpu, engine, jobs, may_wait_on=["wait"])
    stats = engine.stats()
    assert (stats.preemptions > 0, stats.drafted_tokens > stats.accepted_draft_tokens > 0) == (True, True)
    assert_as_on_the_cpu(outputs, cpu, jobs)
