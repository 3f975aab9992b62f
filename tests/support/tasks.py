"""Tiny random embedders, classifiers and encoder-decoders, and a server for them inside the test's own process."""

import contextlib
import json
from pathlib import Path
from unittest import mock

import httpx
import torch
import transformers
from fastapi import FastAPI
from kserve import ModelRepository
from tokenizers import processors

from kserve_llm.api.http.access import ApiKeys
from kserve_llm.api.http.log import RequestLog
from kserve_llm.config import Config
from kserve_llm.engine.start import load_engine
from kserve_llm.host.app import OtherModels, install
from kserve_llm.service import generate
from kserve_llm.service.catalog import Catalog
from kserve_llm.types import Step, Submit
from tests.support.tiny import BOS, EOS, tiny_tokenizer

_SHAPES = {
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "n_positions": 64},
    "bart": {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48},
    "distilbert": {"dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 4},
}
_SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}


def save_model(folder, kind, **settings):
    """`kind` names a class of transformers. Returns the model."""
    kind, tokenizer = getattr(transformers, kind), tiny_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> $B:1 </s>:1", special_tokens=[("<s>", BOS), ("</s>", EOS)]
    )
    tokenizer.pad_token, tokenizer.chat_template = "<unk>", None
    shape = {"vocab_size": len(tokenizer), "max_position_embeddings": 64, "initializer_range": 0.2}
    shape |= {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": 0}
    torch.manual_seed(0)
    model = kind(kind.config_class(**shape | _SHAPES.get(kind.config_class.model_type, _SHAPE) | settings)).eval()
    for values in model.parameters():
        if values.dim() == 1:  # biases and norms start as zeros and ones, which hide faults
            values.data += 0.1 * torch.randn_like(values)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.requires_grad_(False)


def add_modules(folder, pooling, *later, **settings):
    """Write sentence-transformers' files. `settings` are those of config_sentence_transformers.json."""
    kinds, folder = ["Transformer", "Pooling", *later], Path(folder)
    modules = [
        {"type": f"sentence_transformers.models.{kind}", "name": str(index), "path": f"{index}_{kind}" if index else ""}
        for index, kind in enumerate(kinds)
    ]
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "config_sentence_transformers.json").write_text(json.dumps(settings))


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
