"""The engine on the pretend GPU, under mixed load: padded graphs with several sequences, and no late compilation."""

import random
from dataclasses import replace

import pytest
import torch

from kserve_llm.models.hf.probe import Probe
from kserve_llm.types import BLOCK_SIZE, GrammarSpec, ScoredToken
from tests.gpu.sampler_checks import assert_alike
from tests.support.adapters import install, save_adapter
from tests.support.engine import finish, job, load_engine, tokens_of
from tests.support.pretend import pretend_gpu
from tests.support.tiny import save_tiny_model

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.pretend

GRAMMAR = GrammarSpec('start: ("xqzxqzxqz, " /[a-f]/)+')
SETTINGS = {"dtype": "float32", "max_num_seqs": 3, "enable_adapter_routes": True, "max_adapters": 1, "max_lora_rank": 8}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1, num_key_value_heads=1)


@pytest.fixture(scope="module")
def adapter(model, tmp_path_factory):
    targets = ["q_proj", "embed_tokens", "lm_head"]
    return save_adapter(model, tmp_path_factory.mktemp("adapter"), target_modules=targets)


def variant(kernel, arguments, options):
    """What Triton compiles a launch for: types, constants, and whether a number is 1 or a multiple of 16."""

    def kind(parameter, value):
        if parameter.is_constexpr or value is None:
            return str(value)
        if isinstance(value, torch.Tensor):
            return value.dtype, parameter.do_not_specialize or value.data_ptr() % 16 == 0
        specialized = isinstance(value, int) and not parameter.do_not_specialize
        return (value == 1, value % 16 == 0) if specialized else type(value)

    return kernel.fn.__name__, *map(kind, kernel.params, arguments), *sorted(options.items())


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param({"model_path": "packed"}, marks=pytest.mark.slow),
        pytest.param({"quantize": "int8"}, marks=pytest.mark.slow),
        pytest.param({"model_path": "packed", "quantize": "int8"}, marks=pytest.mark.slow),
        pytest.param({"quantize": "int4"}, marks=pytest.mark.slow),
        pytest.param({"quantize": "fp8"}, marks=pytest.mark.slow),
        pytest.param({"batch_invariant": True, "kv_cache_dtype": "fp8"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_no_request_compiles_a_kernel(model, adapter, settings, monkeypatch):
    """That would stall every stream. The kernels are launched but do nothing, so their results are not compared."""
    monkeypatch.setattr("torch.testing.assert_close", lambda *_, **__: None)
    monkeypatch.setattr("kserve_llm.runtime.stepper.Stepper._replays_faithfully", lambda *_: True)
    monkeypatch.setattr("kserve_llm.sampling.gpu.GpuSampler._replays_faithfully", lambda *_: True)
    monkeypatch.setattr("kserve_llm.sampling.sampler.Scores.result", lambda it: [ScoredToken(9, 0.0)] * len(it.chosen))
    monkeypatch.setattr(Probe, "error", lambda *given, error=Probe.error: min(error(*given), 0.0))
    if settings.get("quantize") in ("int4", "fp8"):  # a kernel looks up the rows that an adapter's copy is held to
        monkeypatch.setattr("kserve_llm.runtime.lora.base_weights.BaseWeights.check_copy", lambda *_: None)
    variants, sizes = set(), {"dtype": "float16", "max_num_batched_tokens": 600, "max_model_len": 700}
    with pretend_gpu(runs_kernels=False), monkeypatch.context() as patch:

        def launch(kernel, *arguments, grid, warmup, **options):
            variants.add(variant(kernel, arguments, options))

        patch.setattr(triton.JITFunction, "run", launch)
        engine = load_engine(model, device="cuda", **SETTINGS | sizes | settings)
        at_start, key = set(variants), install(engine.runner, adapter)
        for length in (1, 16, 40, 650):
            prompt = random.Random(length).choices(range(8, 400), k=length)
            engine.generate([job(0, prompt, 8, prompt_logprobs=1), job(1, prompt, 3, adapter=key, logit_bias={9: 1})])
    assert {"_attend", "_draw", "_expand"} <= {name for name, *_ in at_start}
    assert variants - at_start == set()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_replies_in_padded_graphs_are_those_of_a_cpu(model, adapter, seed, monkeypatch):
    """With drafts for several sequences at once, preemption, cancelling, and slots that pass to the next sequence."""
    monkeypatch.setattr("kserve_llm.engine.speculate._WORTH_A_ROW", 0)
    monkeypatch.setattr("kserve_llm.kernels.cuda.backend.TritonKernels._check", lambda *_: None)
    rng, cpu = random.Random(seed), load_engine(model, speculation=False, **SETTINGS)
    key, block = install(cpu.runner, adapter), cpu.info.cache_bytes // cpu.info.num_blocks
    looping = {"temperature": 1.0, "repetition_penalty": 1.1, "frequency_penalty": -0.9, "presence_penalty": -2.0}
    kinds = [{}, {"adapter": key}, {"prompt_logprobs": 1}, {}, {"top_logprobs": 2}, {"grammar": GRAMMAR}]
    prompts = [rng.choices(range(8, 400), k=rng.randrange(1, 20)) for _ in kinds]
    jobs = [job(at, prompts[at], rng.randrange(16, 29), seed=at, **looping, **kind) for at, kind in enumerate(kinds)]
    jobs[-1] = replace(jobs[-1], prompt=prompts[0])
    sizes = {"kv_cache_size": 5 * block, "max_model_len": 3 * BLOCK_SIZE, "max_num_batched_tokens": 16}
    with pretend_gpu() as gpu:
        engine, outputs = load_engine(model, device="cuda", **SETTINGS | sizes), []
        install(engine.runner, adapter)
        engine.submit(jobs)
        [*engine.scheduler.waiting][-1].guide.coming.result()
        while engine.busy:
            with gpu.watch(may_wait_on=["event"]):
                outputs += engine.step()
            if len(tokens_of(outputs, 3)) > 5:
                engine.cancel([3])
    stats = engine.stats()
    assert (stats.preemptions > 0, stats.drafted_tokens > stats.accepted_draft_tokens > 0) == (True, True)
    for each in jobs:
        cpu.submit([each])
        found, wanted = tokens_of(outputs, each.id), tokens_of(finish(cpu), each.id)
        assert_alike(found, wanted[: len(found)] if each.id == 3 else wanted)
