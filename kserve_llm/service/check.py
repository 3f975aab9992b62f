"""Whether and how a model would run on this machine, before its weights are downloaded."""

import logging
from dataclasses import replace

from kserve_llm.config import Config
from kserve_llm.engine.start import forecast
from kserve_llm.errors import StartupError
from kserve_llm.service.text.prompt import Prompts, load_tokenizer
from kserve_llm.service.validate import operator_defaults
from kserve_llm.storage.model import fetch_model, has_weights
from kserve_llm.system.hardware import format_size

logger = logging.getLogger(__name__)
_PATHS = {"general": "transformers' own code: packed if a trial at start-up allows it, and else fallback"}


def check(config: Config) -> dict[str, str]:
    """The lines of the answer, by their headings. `StartupError` says why the model would not start."""
    folder = fetch_model(config, hollow=True)
    local = replace(config, model_id=str(folder), random_weights=config.random_weights or not has_weights(folder))
    if config.draft_model:
        draft = Config(
            model_id=config.draft_model, model_revision=config.draft_revision, gguf_file=config.draft_gguf_file
        )
        local = replace(local, draft_model=str(fetch_model(draft, hollow=True)), draft_revision=None)
    try:
        plan, tokenizer = forecast(local.engine(), logger.info), load_tokenizer(str(folder), config)
    except StartupError as error:  # the folder may be a stand-in
        raise StartupError(str(error).replace(str(folder), config.source)) from None
    quantized = f" in {plan.quantization}" if plan.quantization else ""
    size = format_size(plan.weight_bytes) if plan.weight_bytes else "of unknown size"
    lines = {
        "model": f"{plan.architecture}, for {plan.task}",
        "device": plan.device + (f", split {plan.ranks} ways" if plan.ranks > 1 else ""),
        "path": _PATHS.get(plan.path, plan.path),
        "weights": f"{size}{quantized}, {plan.dtype}",
        "context": f"{plan.max_model_len:,} tokens",
    }
    if plan.cache_bytes:
        most = "" if plan.device == "cpu" else "less than "
        lines["cache"] = f"{most}{plan.cache_tokens:,} tokens in {format_size(plan.cache_bytes)}"
    elif not plan.task.pools:
        lines["cache"] = "sized when the model loads; one that holds less shortens the context"
    if not plan.task.pools:
        operator_defaults(config, plan.vocab_size)
        prompts = Prompts(tokenizer, config, plan)
        lines["format"] = prompts.format.summary if prompts.template() else "no chat template, so no chats"
    if local.random_weights and not config.random_weights:
        lines["note"] = "no header of its weights could be read, so this assumes that they match config.json"
    return lines
