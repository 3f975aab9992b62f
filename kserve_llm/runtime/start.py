"""Load a model on one device, or on several."""

import logging
from collections.abc import Callable

from kserve_llm.config import EngineConfig
from kserve_llm.models.ranks import Rank
from kserve_llm.runtime.base import Runner
from kserve_llm.runtime.loader import Loader
from kserve_llm.runtime.parallel.runner import ParallelRunner

logger = logging.getLogger(__name__)


def load_runner(config: EngineConfig, progress: Callable[[str], None] = logger.info) -> Runner:
    loader = Loader(config, Rank(0, config.tensor_parallel_size), progress)
    return ParallelRunner(loader) if config.tensor_parallel_size > 1 else loader.make_runner(loader.read_network())
