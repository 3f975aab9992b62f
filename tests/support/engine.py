"""An engine in the test's own process."""

from dataclasses import replace

from kserve_llm.config import EngineConfig
from kserve_llm.engine.loop import Engine
from kserve_llm.parameters import Sampling
from kserve_llm.runtime.start import load_runner
from kserve_llm.types import Job


def load_engine(model, run_ahead=None, **settings):
    config = EngineConfig(**{"model_id": model, "device": "cpu", "kv_cache_size": "16Mi"} | settings)
    return _patient(Engine(load_runner(config), config, run_ahead))


def _patient(engine):
    engine.mask_patience = 60  # so that no test's steps depend on how busy the machine is
    return engine


def tighter(engine, run_ahead=None, **sizes):
    """A new engine on the same runner, which uses less of it. The old one must not run again."""
    engine.runner.info = replace(engine.runner.info, **sizes)
    return _patient(Engine(engine.runner, engine.config, run_ahead))


def job(job_id, prompt, max_tokens=8, *, choice=0, adapter=None, cache_salt="", grammar=None, **sampling):
    sampling = Sampling(**{"max_tokens": max_tokens, "ignore_eos": True} | sampling)
    return Job(job_id, list(prompt), sampling, choice, grammar, (), adapter, cache_salt)


def finish(engine):
    """Step until idle, and return every output."""
    outputs = []
    while engine.busy:
        outputs += engine.step()
    return outputs


def tokens_of(outputs, job_id):
    return [token for output in outputs if output.id == job_id for token in output.tokens]
