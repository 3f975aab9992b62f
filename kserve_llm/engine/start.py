"""Load the engine that a checkpoint's task needs, or say how it would run."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from kserve_llm.config import EngineConfig
from kserve_llm.engine.loop import Engine
from kserve_llm.models.config import read_config
from kserve_llm.models.task import choose_task
from kserve_llm.runtime.start import choose_loader, load_runner
from kserve_llm.storage.model import fetch_model
from kserve_llm.types import Forecast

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


def forecast(config: EngineConfig, progress: Callable[[str], None]) -> Forecast:
    """It reads no weights, and refuses all that loading refuses before it reads them."""
    hf_config = read_config(folder := fetch_model(config), config)
    if not (task := choose_task(folder, hf_config, config)).pools:
        return choose_loader(config, progress).forecast()
    from kserve_llm.runtime.pooling import forecast_pooling

    return forecast_pooling(folder, hf_config, task, config)
