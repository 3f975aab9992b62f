"""A language model as one of a KServe server's models."""

import asyncio
import functools
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import kserve

from kserve_llm.api.v2.dialect import infer_request
from kserve_llm.api.v2.proto import plain_parameters
from kserve_llm.config import Config
from kserve_llm.errors import InvalidRequest
from kserve_llm.host.server import mount, require_guards
from kserve_llm.sampling.processors import entry_for
from kserve_llm.service.catalog import Target
from kserve_llm.service.generate import Service

logger = logging.getLogger(__name__)
# One model at a time: transformers cannot be imported by two threads at once, and each engine sizes itself by what
# memory is free.
_LOADING = asyncio.Lock()
_WRAP = "or a kserve.Model of your own that awaits this one's `predict`"
_SKIPPED_HOOKS = {
    "preprocess": f"to change prompts, use `chat_template`, middleware on KServe's app, {_WRAP}",
    "predict": f"to change what is generated, use `logits_processors`, middleware on KServe's app, {_WRAP}",
    "postprocess": f"to change replies, use `logits_processors`, middleware on KServe's app, {_WRAP}",
}


class LLMModel(kserve.Model):  # type: ignore[misc]
    """A language model for `ModelServer.start`, alone or beside other models. It loads once the ports are open.

    The keywords are the command line's flags: `LLMModel("chat", "Qwen/Qwen3-0.6B", max_model_len=8192)`.
    """

    logits_processors: Sequence[type] = ()
    """Classes that requests may name, besides those in the keyword of the same name."""

    def __init__(self, name: str, model_id: str | None = None, **settings: Any) -> None:
        super().__init__(name)
        config = Config(model_id=None if model_id is None else str(model_id), **settings)
        given: list[type | str] = [*self.logits_processors, *config.logits_processors]
        entries = [entry if isinstance(entry, str) else entry_for(entry) for entry in given]
        self._service = Service(name, replace(config, logits_processors=entries))
        # KServe registers only models that say they are ready. Probes ask `healthy`.
        self.ready = self.engine = True

    async def healthy(self) -> bool:
        return self._service.ready

    async def start_engine(self) -> None:
        require_guards(self._service)
        for hook, instead in _SKIPPED_HOOKS.items():
            if getattr(type(self), hook) is not getattr(LLMModel, hook):
                logger.warning("This server's routes do not call %s.%s: %s", type(self).__name__, hook, instead)
        async with _LOADING:
            logger.info("Starting the engine of %s", self.name)
            await self._service.start()

    def stop_engine(self) -> None:
        self._stopping = asyncio.ensure_future(self._service.drain())

    async def predict(self, payload: Any, headers: Any = None, response_headers: Any = None) -> kserve.InferResponse:
        """V2 `infer`, for other models in the same process. Requests from the network do not come this way."""
        if not isinstance(payload, kserve.InferRequest):
            raise InvalidRequest(f"a language model takes no V1 request; POST to /v2/models/{self.name}/generate")
        inputs = [(each.name, each.as_numpy().ravel().tolist()) for each in payload.inputs]
        wanted = [each.name for each in payload.request_outputs or ()]
        parameters = plain_parameters(payload.parameters or {})  # from gRPC, KServe leaves them as messages
        request = infer_request(self._service, inputs, parameters, wanted, self._service.config)
        started = await request.start(Target(self._service))
        try:
            values = await started.collect()
        finally:
            started.generation.close()
        outputs = [kserve.InferOutput(each.name, each.shape, each.datatype, list(each.data)) for each in values]
        return kserve.InferResponse(payload.id or "", infer_outputs=outputs, **started.model)


def _mount_after(method_name: str) -> None:
    """Make one of `ModelServer`'s methods mount its server, once that has an `LLMModel`."""
    method = getattr(kserve.ModelServer, method_name)

    @functools.wraps(method)
    def call_and_mount(server: kserve.ModelServer, *args: Any, **options: Any) -> None:
        method(server, *args, **options)
        if any(isinstance(model, LLMModel) for model in server.registered_models.get_models().values()):
            mount(server)

    setattr(kserve.ModelServer, method_name, call_and_mount)


# KServe has no plugin interface, and never tells a model which server has it. These methods see both. A subclass may
# replace the first, and `ModelServer.start` begins with the second.
_mount_after("register_model")
_mount_after("_register_and_check_atleast_one_model_is_ready")
