"""The whole app and its engines inside the test's own process."""

import contextlib
from unittest import mock

import httpx
from fastapi import FastAPI
from kserve import ModelRepository

from kserve_llm.api.http.access import ApiKeys
from kserve_llm.api.http.log import RequestLog
from kserve_llm.config import Config
from kserve_llm.engine.start import load_engine
from kserve_llm.host.app import OtherModels, install
from kserve_llm.service import generate
from kserve_llm.service.catalog import Catalog
from kserve_llm.types import Step, Submit


class _InlineEngine:
    """Stands in for the engine's process, which takes many seconds to start. The engine itself is the real one."""

    running = True

    def __init__(self, step_timeout, on_event, on_death):
        self._on_event = on_event

    async def spawn(self):
        pass

    async def load(self, config):
        self._engine = load_engine(config, print)
        return self._engine.info

    def send(self, command):
        if isinstance(command, Submit):
            self._engine.submit(command.jobs)
            while self._engine.busy:
                self._on_event(Step(self._engine.step(), self._engine.stats()))

    def kill(self):
        pass


@contextlib.asynccontextmanager
async def serving(**models):
    """An HTTP client of the app, which serves each model's settings under the keyword's name."""
    with mock.patch.object(generate, "EngineProcess", _InlineEngine):
        services = [generate.Service(name, Config(device="cpu", threads=1, **own)) for name, own in models.items()]
    for service in services:
        await service.start()
    app, catalog = FastAPI(), Catalog(services)
    install(app, catalog, OtherModels(ModelRepository(), catalog), ApiKeys(catalog), RequestLog(catalog, True))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test") as client:
        yield client
