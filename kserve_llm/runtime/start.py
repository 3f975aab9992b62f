"""Load a model on one device, or on several."""

import logging
from collections.abc import Callable

import torch

from kserve_llm.config import EngineConfig
from kserve_llm.errors import StartupError
from kserve_llm.models.ranks import Rank
from kserve_llm.runtime.base import Runner
from kserve_llm.runtime.loader import Loader
from kserve_llm.runtime.parallel.runner import ParallelRunner
from kserve_llm.runtime.sizing import DoesNotFit

logger = logging.getLogger(__name__)


def load_runner(config: EngineConfig, progress: Callable[[str], None] = logger.info) -> Runner:
    loader = choose_loader(config, progress)
    return ParallelRunner(loader) if loader.rank.count > 1 else loader.make_runner(loader.read_network())


def choose_loader(config: EngineConfig, progress: Callable[[str], None]) -> Loader:
    """With no size given, a model that does not fit one GPU is split over as many as its shape allows."""
    if config.tensor_parallel_size or config.device not in ("auto", "cuda") or (gpus := torch.cuda.device_count()) < 2:
        return Loader(config, Rank(0, config.tensor_parallel_size or 1), progress)
    try:
        loader = Loader(config, Rank(), progress)
    except DoesNotFit as error:
        too_large = error
    else:
        if loader.device.type == "cuda":
            progress(f"The model fits one of the {gpus} GPUs; --tensor_parallel_size would split it over more")
        return loader
    refusals = []
    for count in range(gpus, 1, -1):
        try:
            loader = Loader(config, Rank(0, count), progress)
        except StartupError as error:
            refusals.append(error)
        else:
            progress(f"The model does not fit one GPU, so it is split over {count}")
            return loader
    raise StartupError(f"{too_large}. Splitting it over the {gpus} GPUs fails too: {refusals[0]}")
