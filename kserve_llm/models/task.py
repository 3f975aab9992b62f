"""What a checkpoint is for, from its config files alone."""

import re
from pathlib import Path
from typing import Any

from kserve_llm.config import EngineConfig
from kserve_llm.errors import StartupError
from kserve_llm.models.config import architecture_name, has_own_model, is_bidirectional
from kserve_llm.storage.gguf import is_gguf
from kserve_llm.storage.sentence import module_folders
from kserve_llm.types import OTHER_TASKS, TASK_NAMES, Task

_GENERATES = re.compile(r"(ForCausalLM|ForConditionalGeneration|LMHead\w*Model|MTModel|EncoderDecoderModel)$")


def choose_task(folder: Path, hf_config: Any, config: EngineConfig) -> Task:
    task = _own_task(folder, hf_config) if config.task == "auto" else TASK_NAMES[config.task]
    if task.pools:
        if is_gguf(folder):
            raise StartupError(f"{folder} is GGUF, which is served only for text generation, not for {task}")
        return task
    if config.return_probabilities or config.return_raw_logits:
        flag = "--return_probabilities" if config.return_probabilities else "--return_raw_logits"
        raise StartupError(f"{flag} is for sequence classification, but {config.source} generates text")
    return Task.TEXT2TEXT if getattr(hf_config, "is_encoder_decoder", False) else Task.GENERATION


def _own_task(folder: Path, hf_config: Any) -> Task:
    name = architecture_name(hf_config)
    if any(kind == "Pooling" for kind, _ in module_folders(folder)):
        return Task.EMBEDDING
    if name.endswith("ForSequenceClassification"):
        return Task.CLASSIFICATION
    if _GENERATES.search(name) or (has_own_model(hf_config) and not is_bidirectional(hf_config)):
        return Task.GENERATION
    for task, ending in OTHER_TASKS.items():
        if name.endswith(ending):
            remedy = "pass --task text_embedding to embed with it, or use KServe's Hugging Face runtime"
            raise StartupError(f"{name} is a model for {task}, which is not served: {remedy}")
    # The bare class has no head, so whatever it generated would be noise.
    reads_text = hasattr(hf_config.get_text_config(), "vocab_size")
    return Task.EMBEDDING if name.endswith("Model") and reads_text else Task.GENERATION
