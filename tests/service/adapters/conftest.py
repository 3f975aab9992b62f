"""Fixtures for an adapter store in front of a real runner, without a server."""

import asyncio
import shutil

import pytest

from kserve_llm.config import Config
from kserve_llm.errors import InvalidRequest
from kserve_llm.service.adapters.store import AdapterStore
from kserve_llm.service.constraints.cache import Constraints
from kserve_llm.service.images.reader import ImageReader
from kserve_llm.service.pipeline import TextPipeline
from kserve_llm.service.text.prompt import Prompts, load_tokenizer
from kserve_llm.types import AdapterLoaded, LoadAdapter
from tests.support.runner import load


@pytest.fixture
def root(tmp_path):
    (tmp_path / "adapters").mkdir()
    return tmp_path / "adapters"


@pytest.fixture
def copy(adapter, root):
    return lambda name="a": shutil.copytree(adapter, root / name)


@pytest.fixture
def open_store(tiny_model, root):
    async def start(**settings):
        config = Config(**{"model_id": tiny_model, "adapter_dir": str(root)} | settings)
        runner = load(tiny_model, adapter_dir=str(root), adapter_memory=config.adapter_memory)

        def send(command):
            if not isinstance(command, LoadAdapter):
                return runner.drop_adapter(command.key)
            try:
                prepared, nbytes = runner.prepare_adapter(command.spec)
                runner.install_adapter(command.spec.key, prepared)
                event = AdapterLoaded(command.spec.key, nbytes)
            except InvalidRequest as error:
                event = AdapterLoaded(command.spec.key, 0, str(error))
            asyncio.get_running_loop().call_soon(store.residency.on_loaded, event)

        store = AdapterStore(config, send)
        tokenizer, info = load_tokenizer(tiny_model, config), runner.info
        prompts, constraints = Prompts(tokenizer, config, info), Constraints(config, info, tokenizer)
        await store.start(info, TextPipeline(prompts, constraints, ImageReader(config, info)))
        return store

    return start
