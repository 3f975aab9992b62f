"""Images in the engine: transformers' numbers, the caches, and other requests while the tower works."""

import contextlib
import functools
import threading
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from kserve_llm.engine.loop import Engine
from kserve_llm.types import BLOCK_SIZE, Share
from tests.gpu.sampler_checks import assert_alike
from tests.support.checkpoints.families import disturb
from tests.support.engine import finish, job, load_engine, tokens_of
from tests.support.images import (
    CHATS,
    FIRST,
    QUESTION,
    SECOND,
    SEEING,
    TEXT,
    Jobs,
    Reference,
    assert_as_transformers,
    picture,
    run,
    save_seeing_model,
    start_of,
)
from tests.support.pretend import pretend_gpu
from tests.support.runner import largest_error, load, random_prompts, reference_logprobs, runner_logprobs
from tests.support.tiny import tiny_tokenizer

QUICK = ("idefics3", "qwen3_vl")
EVERY = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in SEEING]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return functools.cache(lambda name: save_seeing_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def loaded(models):
    @functools.cache
    def load_family(name):
        engine = load_engine(models(name), max_num_batched_tokens=13, max_num_seqs=4)
        return engine, Jobs(engine.info), Reference(models(name))

    return load_family


@pytest.fixture
def seeing(loaded):
    """An engine with empty caches, and what makes its jobs."""
    engine, jobs, _ = loaded("qwen3_vl")
    return Engine(engine.runner, engine.config), jobs


@pytest.mark.parametrize("family", EVERY)
def test_logprobs_are_transformers_across_chunks_and_cache_hits(loaded, family):
    engine, jobs, reference = loaded(family)
    assert engine.info.path == "fused"
    scoring = [jobs(index, parts, prompt_logprobs=0, temperature=0) for index, parts in enumerate(CHATS)]
    outputs = run(engine, *scoring)
    for parts, given in zip(CHATS, scoring, strict=True):
        assert_as_transformers(reference, parts, given, outputs)
        repeat = jobs(10 + given.id, parts, temperature=0)
        again = run(engine, repeat)
        assert start_of(again, repeat.id).cached_tokens >= BLOCK_SIZE
        assert_as_transformers(reference, parts, repeat, again)
    assert engine.stats().encoded_images == 3


@pytest.mark.parametrize("run_ahead", [False, True], ids=["in step", "ahead"])
@pytest.mark.parametrize("family", EVERY)
def test_the_bits_are_the_same_alone_and_in_a_crowd_that_is_preempted(loaded, family, run_ahead):
    engine, jobs, reference = loaded(family)
    looping = {"frequency_penalty": -2.0, "seed": 1}  # so that drafts are accepted behind an image
    crowd = [jobs(20 + at, parts, 70, cache_salt=f"crowd {run_ahead}", **looping) for at, parts in enumerate(CHATS)]
    alone = [tokens_of(run(engine, each), each.id) for each in crowd]
    tight = Engine(engine.runner, engine.config, run_ahead)
    outputs = []
    for each in crowd:
        tight.submit([each])
    while tight.busy:
        outputs += tight.step()
        if tight.scheduler.running and tight.stats().steps % 9 == 0 and tight.stats().preemptions < 8:
            tight.scheduler.preempt([*tight.scheduler.running][-1])
    assert tight.stats().preemptions >= 4
    assert tight.stats().encoded_images == 3
    for parts, given, expected in zip(CHATS, crowd, alone, strict=True):
        assert_as_transformers(reference, parts, given, outputs)
        assert not engine.info.batch_invariant or tokens_of(outputs, given.id) == expected


@pytest.mark.parametrize("family", EVERY)
def test_two_pictures_behind_the_same_ids_share_only_what_is_before_them(loaded, family):
    engine, jobs, reference = loaded(family)
    chats = [[QUESTION * 2, image, QUESTION] for image in (FIRST, SECOND)]
    first, second = (jobs(30 + at, parts, cache_salt="twins", temperature=0) for at, parts in enumerate(chats))
    outputs = run(engine, first) + run(engine, second)
    assert first.prompt == second.prompt
    assert tokens_of(outputs, 30) != tokens_of(outputs, 31)
    assert start_of(outputs, 31).cached_tokens <= second.images[0].places[0]
    assert_as_transformers(reference, chats[1], second, outputs)


def test_an_image_is_encoded_once_for_each_salt_wherever_it_stands(seeing):
    engine, jobs = seeing
    run(engine, jobs(0, [FIRST, FIRST]), jobs(1, ["hello", FIRST]))
    run(engine, jobs(2, ["world", FIRST]))
    assert engine.stats().encoded_images == 1
    run(engine, jobs(3, [FIRST], cache_salt="another"))
    assert engine.stats().encoded_images == 2


def test_images_that_outgrow_their_cache_are_still_served(seeing):
    engine, jobs = seeing
    crowd = [jobs(index, parts, temperature=0) for index, parts in enumerate(CHATS)]
    expected = run(engine, *crowd)
    outputs = run(Engine(engine.runner, replace(engine.config, image_cache_size=1)), *crowd)
    for each in crowd:
        assert_alike(tokens_of(outputs, each.id), tokens_of(expected, each.id))


@pytest.fixture
def tower(seeing, monkeypatch):
    """It lists its images, holds each until `opened` is set, and fails on those that are `broken`."""
    tower = seeing[0].runner.local.tower
    encode, seen, broken, opened = tower.encode, [], set(), threading.Event()

    def held(image):
        seen.append(image.digest)
        assert opened.wait(60)
        assert image.digest not in broken
        return encode(image)

    monkeypatch.setattr(tower, "encode", held)
    yield seen, broken, opened
    opened.set()


def test_a_stream_runs_to_its_end_while_an_image_is_in_the_tower(seeing, tower):
    (engine, jobs), (seen, _, opened) = seeing, tower
    engine.submit([jobs(0, [FIRST, QUESTION])])
    engine.submit([jobs(1, [QUESTION], 20)])
    outputs = []
    while len(tokens_of(outputs, 1)) < 20 or not seen:
        outputs += engine.step()
    assert tokens_of(outputs, 0) == []
    assert engine.stats().encoded_images == 0
    opened.set()
    assert len(tokens_of(finish(engine), 0)) == 6


def test_tenants_take_turns_and_a_cancelled_request_encodes_no_more(seeing, tower):
    (engine, jobs), (seen, _, opened) = seeing, tower
    many, gone, few = (
        jobs(at, [picture(seed=at * 10 + n) for n in range(count)]) for at, count in enumerate([3, 2, 1])
    )
    for each in (many, gone, replace(few, share=Share("another"))):
        engine.submit([each])
    engine.step()
    engine.cancel([gone.id])
    opened.set()
    finish(engine)
    assert seen == [image.digest for image in (many.images[0], *few.images, *many.images[1:])]


def test_an_image_that_fails_ends_only_its_own_request(seeing, tower):
    (engine, jobs), (_, broken, opened) = seeing, tower
    bad, good = jobs(0, [FIRST]), jobs(1, [SECOND])
    broken.add(bad.images[0].digest)
    opened.set()
    engine.submit([bad, good])
    outputs = finish(engine)
    assert [output.id for output in outputs if output.error] == [0]
    assert len(tokens_of(outputs, 1)) == 6


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"tensor_parallel_size": 2}, {"draft_model": True}, {"kernels": "reference"}], ids=str
)
def test_images_work_beside_other_features(models, loaded, settings):
    _, jobs, reference = loaded("qwen3_vl")
    settings = {name: models("qwen3_vl") if name == "draft_model" else value for name, value in settings.items()}
    engine = load_engine(models("qwen3_vl"), max_num_batched_tokens=32, **settings)
    with contextlib.closing(engine.runner):
        given = jobs(0, CHATS[1], 20, temperature=0)
        assert_as_transformers(reference, CHATS[1], given, run(engine, given))


@pytest.mark.slow
@pytest.mark.pretend
@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "qwen3_5"])
def test_the_pretend_device_gives_the_same(models, loaded, family, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("kserve_llm.kernels.cuda.backend.TritonKernels._check", lambda *_: None)
    _, jobs, reference = loaded(family)
    given = jobs(0, [picture(24, 16), "say"], 3, temperature=0)
    with pretend_gpu():
        limits = {"max_num_seqs": 1, "max_num_batched_tokens": 32, "max_model_len": 128}
        outputs = run(load_engine(models(family), device="cuda", dtype="float32", **limits), given)
    assert_as_transformers(reference, [picture(24, 16), "say"], given, outputs, 1e-3)


@pytest.mark.parametrize(
    ("text", "path"), [("mistral", "fused"), pytest.param("ministral3", "packed", marks=pytest.mark.slow)]
)
def test_a_tower_that_cannot_run_leaves_a_text_model(tmp_path, caplog, text, path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text_config = TEXT | {"model_type": text, "vocab_size": 410}
    config = AutoConfig.for_model("mistral3", text_config=text_config, vision_config=vision | {"model_type": "pixtral"})
    torch.manual_seed(0)
    for part in (AutoModelForImageTextToText.from_config(config), tiny_tokenizer()):
        part.save_pretrained(tmp_path)
    model, prompts = AutoModelForImageTextToText.from_pretrained(disturb(tmp_path)), random_prompts([40, 9])
    runner = load(tmp_path)
    assert (runner.info.path, runner.info.image_tokens) == (path, 0)
    assert "served as text" in caplog.text
    assert largest_error(runner_logprobs(runner, prompts), reference_logprobs(model, prompts)) < 1e-4


@pytest.mark.parametrize(
    "settings", [{"max_images": 0}, pytest.param({"model_path": "fallback"}, marks=pytest.mark.slow)], ids=str
)
def test_without_its_tower_a_model_gives_the_same_text(models, loaded, settings):
    _, jobs, reference = loaded("idefics3")
    engine = load_engine(models("idefics3"), **settings)
    given = job(0, jobs(0, [QUESTION]).prompt, temperature=0)
    assert engine.info.image_tokens == 0
    assert engine.runner.local.tower is None
    assert_as_transformers(reference, [QUESTION], given, run(engine, given))
