"""Load the engine that a checkpoint's task needs."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from kserve_llm.config import EngineConfig
from kserve_llm.engine.loop import Engine
from kserve_llm.models.config import read_config
from kserve_llm.models.task import choose_task
from kserve_llm.runtime.start import load_runner
from kserve_llm.storage.model import fetch_model

if TYPE_CHECKING:
    from kserve_llm.engine.pooling import PoolingEngine


def load_engine(config: EngineConfig, progress: Callable[[str], None]) -> "Engine | PoolingEngine":
    hf_config = read_config(folder := fetch_model(config), config)
    if not (task := choose_task(folder, hf_config, config)).pools:
        return Engine(load_runner(config, progress), config)
    # These import transformers' modeling code, which the fused decoder starts without.
    from kserve_llm.engine.pooling import PoolingEngine
    from kserve_llm.runtime.pooling import load_pooling

    return PoolingEngine(*load_pooling(folder, hf_config, task, config))
