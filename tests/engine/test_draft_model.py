"""A draft model changes no reply, guesses from the right context, and stops where it does not pay."""

import contextlib
import json
import random
from dataclasses import replace
from pathlib import Path

import httpx
import pytest
import torch
from safetensors.torch import load_file, save_file

from kserve_llm.config import Config
from kserve_llm.engine.draft_model import DraftModel
from kserve_llm.errors import StartupError
from kserve_llm.types import BLOCK_SIZE
from tests.engine.test_isolation import exact_engine, random_job
from tests.gpu.sampler_checks import assert_alike
from tests.support.adapters import install, save_adapter
from tests.support.checkpoints.families import save_family
from tests.support.checkpoints.gguf_files import Source
from tests.support.engine import finish, job, load_engine, tokens_of
from tests.support.family_checks import assert_as_transformers, make_jobs
from tests.support.pretend import pretend_gpu
from tests.support.server import SMOL, serve
from tests.support.tiny import save_tiny_model

measured_cost = DraftModel.cost


def save_sure_model(folder, *args, **settings):
    """A random model that gives its likeliest token much of the probability, as a trained one does."""
    file = Path(save_tiny_model(folder, *args, tie_word_embeddings=False, **settings), "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    weights["lm_head.weight"] *= 8
    save_file(weights, file, {"format": "pt"})
    return str(folder)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It drafts for itself. The draft's int8 makes a few guesses wrong, and sampling and adapters many more."""
    return save_sure_model(tmp_path_factory.mktemp("model"), dtype=torch.bfloat16)


@pytest.fixture(scope="module")
def plain(model):
    return exact_engine(model, speculation=False, enable_adapter_routes=True)


@pytest.fixture(autouse=True)
def cheap_passes(monkeypatch):
    monkeypatch.setattr(DraftModel, "cost", 0.05)


def prompt(length, seed=0):
    return random.Random(seed).choices(range(8, 400), k=length)


def watch_passes(engine, monkeypatch):
    """Collects how many tokens each pass of the draft model reads."""
    passes, draft = [], engine.runner.local.draft
    forward = draft.forward
    monkeypatch.setattr(draft, "forward", lambda batch: passes.append(len(batch.tokens)) or forward(batch))
    return passes


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 10))])
def test_under_load_replies_are_unchanged_and_drafts_are_what_the_draft_model_says_alone(
    model, plain, seed, tmp_path, monkeypatch, caplog
):
    rng, guessed, make_drafts = random.Random(seed), [], DraftModel.drafts

    def drafts(*args):
        made = make_drafts(*args)
        guessed.extend((sequence.tokens.tolist(), list(draft)) for sequence, draft in made.items())
        return made

    monkeypatch.setattr(DraftModel, "drafts", drafts)
    block = 2 * plain.info.cache_bytes // plain.info.num_blocks
    small = {"kv_cache_size": 12 * block, "max_model_len": 12 * BLOCK_SIZE, "max_num_batched_tokens": 37}
    engine = exact_engine(model, bool(seed % 2), draft_model=model, enable_adapter_routes=True, **small)
    assert engine.info.num_blocks == 12
    adapter = save_adapter(model, tmp_path, seed=seed)
    key = install(engine.runner, adapter)
    assert install(plain.runner, adapter) == key
    prefixes, jobs, outputs = [prompt(80, seed), prompt(80, seed + 100)], [], []
    while len(jobs) < 30 or not engine.stats().preemptions:
        if rng.random() < 0.1:
            first = random_job(rng, len(jobs), prefixes, rng.choice([None, None, key]))
            group = [replace(first, id=first.id + choice, choice=choice) for choice in range(rng.choice([1, 1, 3]))]
            jobs += group
            engine.submit(group)
        outputs += engine.step()
    outputs += finish(engine)

    stats = engine.stats()
    assert (stats.used_blocks, stats.prefix_hit_tokens > 0, caplog.text.count("DRAFT MODEL IS OFF")) == (0, True, 0)
    assert [tokens_of(outputs, each.id) for each in jobs] == plain.generate(jobs)
    assert len(guessed) > 40
    assert stats.drafted_tokens > stats.accepted_draft_tokens > 40
    alone = exact_engine(model, speculation=False, quantize="int8")
    expected = alone.generate([job(index, tokens, len(draft)) for index, (tokens, draft) in enumerate(guessed)])
    assert [draft for _, draft in guessed] == [[token.id for token in reply] for reply in expected]


@pytest.mark.slow
@pytest.mark.parametrize("run_ahead", [False, True])
def test_a_hybrid_takes_back_a_draft_models_wrong_guesses(model, tmp_path, monkeypatch, run_ahead):
    hybrid, jobs = save_family(tmp_path, "qwen3.5"), make_jobs(40)[:3]
    engine = load_engine(hybrid, run_ahead, draft_model=model)
    passes = watch_passes(engine, monkeypatch)
    assert_as_transformers(hybrid, jobs, engine.generate(jobs))
    stats = engine.stats()
    assert (len(passes) > 0, stats.drafted_tokens > stats.accepted_draft_tokens, stats.used_blocks) == (True, True, 0)
    with pytest.raises(StartupError, match="--draft_model: it has recurrent layers"):
        load_engine(model, draft_model=hybrid)


def test_a_long_prompt_is_read_a_piece_a_step_once_and_only_for_a_long_reply(model, monkeypatch):
    engine = load_engine(model, draft_model=model)
    passes = watch_passes(engine, monkeypatch)
    engine.generate([job(0, prompt(200), 12)])
    assert passes == []

    engine.submit([job(1, prompt(200), 100)])
    for step in range(10):
        assert sum(len(output.tokens) for output in engine.step()) >= 1
        assert len(passes) == step
    assert max(passes) <= 10  # half of the ten rows that are free in a step, at half the model's bytes
    finish(engine)

    passes.clear()
    before = engine.stats().accepted_draft_tokens
    engine.generate([job(2, prompt(200), 12)])
    assert 0 < sum(passes) < 2 * BLOCK_SIZE
    assert engine.stats().accepted_draft_tokens > before


def test_a_busy_server_does_not_run_it(model, monkeypatch):
    monkeypatch.setattr("kserve_llm.engine.speculate._WORTH_A_ROW", 2)
    engine = load_engine(model, draft_model=model)
    passes = watch_passes(engine, monkeypatch)
    engine.generate([job(index, prompt(4, index), 20) for index in range(6)])
    assert passes == []
    engine.generate([job(index, prompt(4, index), 20) for index in range(2)])
    assert passes


def test_a_draft_model_that_guesses_wrong_is_only_tried_now_and_then(model, plain, tmp_path, monkeypatch):
    engine = load_engine(model, draft_model=save_sure_model(tmp_path, seed=1, num_hidden_layers=1))
    passes, jobs = watch_passes(engine, monkeypatch), [job(0, prompt(4), 400)]
    engine.submit(jobs)
    outputs = [output for _ in range(100) for output in engine.step()]
    passes.clear()
    outputs += finish(engine)
    assert 0 < len(passes) < 50
    assert [tokens_of(outputs, 0)] == plain.generate(jobs)


def test_a_draft_model_that_is_slower_than_the_model_is_dropped_and_later_timed_again(model, monkeypatch):
    monkeypatch.setattr(DraftModel, "cost", measured_cost)
    monkeypatch.setattr("kserve_llm.engine.draft_model._STALE_AFTER", 60)
    engine = load_engine(model, draft_model=model)
    passes, steps = watch_passes(engine, monkeypatch), lambda: engine.stats().steps
    monkeypatch.setattr("kserve_llm.engine.draft_model.perf_counter", lambda: 2 * len(passes) + steps())
    engine.submit([job(0, prompt(4), 300)])
    counts = []
    for span in (15, 40, 60):
        for _ in range(span):
            engine.step()
        counts.append(len(passes))
    assert 0 < counts[0] == counts[1] < counts[2]


def test_a_pass_that_fails_costs_no_request(model, plain, monkeypatch, caplog):
    engine, jobs = load_engine(model, draft_model=model), [job(0, prompt(4), 20)]
    monkeypatch.setattr(engine.runner.local.draft, "forward", lambda batch: 1 / 0)
    assert engine.generate(jobs) == plain.generate(jobs)
    assert caplog.text.count("THE DRAFT MODEL IS OFF") == 1


@pytest.mark.parametrize("wider", ["model", "draft"])
def test_the_two_may_differ_in_padding_and_in_context(model, tmp_path, wider, caplog):
    padded = save_sure_model(tmp_path, dtype=torch.bfloat16, vocab_size=800, max_position_embeddings=40)
    target, draft = (padded, model) if wider == "model" else (model, padded)
    jobs = [job(0, prompt(4), 36 if wider == "model" else 80)]
    engine = exact_engine(target, draft_model=draft)
    assert engine.generate(jobs) == load_engine(target, speculation=False).generate(jobs)
    assert engine.stats().drafted_tokens > 0
    assert "DRAFT MODEL IS OFF" not in caplog.text


@pytest.mark.parametrize(
    "settings",
    [
        {"quantize": "int8"},
        pytest.param({"model_path": "packed", "dtype": "float32"}, marks=pytest.mark.slow),
        pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_it_drafts_for_other_kinds_of_model(model, settings):
    jobs, replies = [job(0, prompt(9), 30), job(1, prompt(3), 30, temperature=0.5)], []
    for own in ({"speculation": False}, {"draft_model": model}):
        engine = exact_engine(model, **own, **settings) if len(settings) == 1 else load_engine(model, **own, **settings)
        with contextlib.closing(engine.runner):
            replies.append(engine.generate(jobs))
    assert engine.stats().accepted_draft_tokens > 20
    if engine.info.batch_invariant:
        assert replies[0] == replies[1]
    for ours, expected in zip(*replies, strict=True):
        assert_alike(ours, expected)


def test_gguf_files_draft_and_are_drafted_for(tmp_path):
    folder = save_sure_model(tmp_path / "source")
    source = Source(folder)
    large, _ = (source.write(tmp_path / f"model-{kind}.gguf", kind) for kind in ("Q8_0", "Q5_0"))
    jobs, large = [job(0, prompt(9), 40)], str(large)
    expected = exact_engine(large, speculation=False).generate(jobs)
    for draft in ({"draft_model": folder}, {"draft_model": str(tmp_path), "draft_gguf_file": "Q5_0"}):
        engine = exact_engine(large, **draft)
        assert engine.generate(jobs) == expected
        assert engine.stats().accepted_draft_tokens > 10
    with pytest.raises(StartupError, match=r"^--draft_model: .*--draft_gguf_file"):
        load_engine(large, draft_model=str(tmp_path))


@pytest.mark.slow
def test_a_server_with_a_draft_model_gives_the_same_reply_in_fewer_steps(smol_server):
    def ask(server):
        body = {"model": server.name, "prompt": "The capital of France is", "max_tokens": 16, "temperature": 0}
        before = server.metric("kserve_llm_steps_total")
        reply = httpx.post(f"{server.url}/v1/completions", json=body | {"logprobs": 1}, timeout=120)
        return reply.json()["choices"], server.metric("kserve_llm_steps_total") - before

    expected, plain_steps = ask(smol_server)
    with serve(SMOL, "--draft_model", SMOL, "--kv_cache_size", "64Mi") as server:
        choices, steps = ask(server)
        assert "its draft model has" in server.log()
    assert choices == expected
    assert steps < plain_steps


@pytest.mark.slow
@pytest.mark.pretend
def test_on_a_gpu_only_the_steps_that_ask_it_stop_running_ahead(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("kserve_llm.kernels.cuda.backend.TritonKernels._check", lambda *_: None)
    model = save_sure_model(tmp_path, num_hidden_layers=1, num_key_value_heads=1)
    settings = {"dtype": "float32", "max_num_seqs": 3, "max_num_batched_tokens": 4, "max_model_len": 64}
    jobs = [job(0, prompt(2), 20), job(1, [5], 5), job(2, [6], 5)]
    expected = load_engine(model, speculation=False, **settings).generate(jobs)
    with pretend_gpu() as gpu:
        engine, outputs, steps = load_engine(model, device="cuda", draft_model=model, **settings), [], []
        engine.submit(jobs)
        while engine.busy:
            with gpu.watch(may_wait_on=["event"]) as work:
                outputs += engine.step()
            steps.append([kind for kind in work.kinds() if kind != "launch"])
    assert steps[1:4] == [["up", "graph", "event", "up", "graph", "down"]] * 3  # three sequences leave no row free
    a_pass, the_step = ["up", "graph", "down", "event"], ["up", "graph", "up", "graph", "down", "event"]
    assert a_pass * 3 + the_step in steps
    assert engine.stats().accepted_draft_tokens > 4
    for each, reply in zip(jobs, expected, strict=True):
        assert_alike(tokens_of(outputs, each.id), reply)


def test_its_weights_count_when_the_memory_is_checked(model, plain, monkeypatch):
    monkeypatch.setattr("kserve_llm.runtime.sizing._HEADROOM", 0)
    monkeypatch.setattr("kserve_llm.runtime.sizing.free_memory", lambda: plain.info.weight_bytes * 5 // 4)
    load_engine(model, kv_cache_size="64Ki")
    with pytest.raises(StartupError, match="the model needs"):
        load_engine(model, kv_cache_size="64Ki", draft_model=model)


def test_what_cannot_draft_is_refused_in_one_line(model, tmp_path):
    other = save_tiny_model(tmp_path / "other")
    file = Path(other, "tokenizer.json")
    layout = json.loads(file.read_text())
    vocabulary = layout["model"]["vocab"]
    vocabulary["X"], vocabulary["Y"] = vocabulary["Y"], vocabulary["X"]
    file.write_text(json.dumps(layout))
    with pytest.raises(StartupError, match=r"^--draft_model: its vocabulary must .* is 'Y' and the model's 'X'$"):
        load_engine(model, draft_model=other)
    vocabulary |= {f"word{index}": len(vocabulary) + index for index in range(600)}
    file.write_text(json.dumps(layout))
    with pytest.raises(StartupError, match=rf"^--draft_model: its vocabulary must .* has {len(vocabulary):,} tokens"):
        load_engine(model, draft_model=other)
    with pytest.raises(StartupError, match=r"^--draft_model: .* is not a folder .* give --draft_model one"):
        load_engine(model, draft_model=str(tmp_path / "missing"))
    with pytest.raises(StartupError, match=r"^--draft_model: the model runs on the fallback path"):
        load_engine(model, draft_model=model, model_path="fallback")
    with pytest.raises(StartupError, match="cannot go with --no_speculation"):
        Config(draft_model=model, speculation=False)
    with pytest.raises(StartupError, match="--draft_revision needs --draft_model"):
        Config(draft_revision="v2")
