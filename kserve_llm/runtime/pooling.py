"""Load an embedder or a classifier. Whatever can be refused is refused before the weights are read."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from kserve_llm.config import EngineConfig
from kserve_llm.errors import StartupError
from kserve_llm.kernels.select import select_kernels
from kserve_llm.kernels.weight import FORMATS
from kserve_llm.models.config import architecture_name, is_bidirectional
from kserve_llm.models.hf.general import loading_errors
from kserve_llm.models.hf.whole import needs_kernels, read_whole, speed_up, trial_tolerance
from kserve_llm.models.pooling.embedding import EmbeddingHead
from kserve_llm.models.pooling.fused import fuse, why_not_fused
from kserve_llm.models.pooling.model import PoolingModel
from kserve_llm.models.pooling.packed import padding_position
from kserve_llm.models.ranks import Rank
from kserve_llm.models.weights.select import open_checkpoint
from kserve_llm.runtime import sizing
from kserve_llm.runtime.device import choose_device, choose_dtype
from kserve_llm.storage.model import read_json
from kserve_llm.storage.sentence import SentenceConfig, read_sentence_config
from kserve_llm.system.hardware import cpu_count, format_size
from kserve_llm.types import BLOCK_SIZE, Forecast, ModelInfo, Task

logger = logging.getLogger(__name__)
_TEXTS = 8192  # a text that waits holds only its tokens, so there is room for several full requests


def _plan(folder: Path, hf_config: Any, task: Task, config: EngineConfig) -> tuple[torch.device, str, torch.dtype, int]:
    """The device, the path, and the weights' type and bytes."""
    _check_settings(task, config)
    device = choose_device(config, Rank())
    path = _choose_path(hf_config, config, device)
    checkpoint, format = open_checkpoint(folder, hf_config, config), FORMATS[config.quantize]
    dtype = choose_dtype(config, hf_config, checkpoint.dtype, device, fused=True)
    size = checkpoint.file_bytes * dtype.itemsize // (checkpoint.dtype or dtype).itemsize
    sizing.check_weights_fit(lambda _: size, format, sizing.spare_memory(config, device, Rank()), device)
    return device, path, dtype, size


def forecast_pooling(folder: Path, hf_config: Any, task: Task, config: EngineConfig) -> Forecast:
    device, path, dtype, size = _plan(folder, hf_config, task, config)
    name, limit = architecture_name(hf_config), sizing.choose_limits(config, hf_config, device).max_model_len
    with loading_errors(name), torch.device("meta"):
        kind, made_up = _auto_class(hf_config, task, config), replace(config, random_weights=True)
        network = read_whole(kind, folder, hf_config, made_up, torch.device("meta"), dtype)
    return Forecast(
        architecture=name,
        task=task,
        path=path.replace("auto", "general"),
        device=str(device),
        ranks=1,
        dtype=str(dtype).removeprefix("torch."),
        quantization=config.quantize,
        weight_bytes=size or sum(weight.nbytes for weight in network.parameters()),
        max_model_len=_longest_text(folder, network, read_sentence_config(folder), limit, config),
    )


def load_pooling(folder: Path, hf_config: Any, task: Task, config: EngineConfig) -> tuple[PoolingModel, ModelInfo]:
    device, path, dtype, size = _plan(folder, hf_config, task, config)
    threads, name, format = config.threads or cpu_count(), architecture_name(hf_config), FORMATS[config.quantize]
    torch.set_num_threads(threads)
    sentence, limits = read_sentence_config(folder), sizing.choose_limits(config, hf_config, device)
    logger.info("Loading %s for %s, about %s, on %s", name, task, format_size(size), device)
    kernels = None
    if needs_kernels(device, format):
        kernels = select_kernels(config.kernels, device, dtype, config.batch_invariant)
    with loading_errors(name):
        network = read_whole(_auto_class(hf_config, task, config), folder, hf_config, config, device, dtype)
        weight_bytes = fuse(network.base_model, kernels, format) if kernels and path == "fused" else 0
        weight_bytes, head = weight_bytes + speed_up(network, kernels, format), None
        if task is Task.EMBEDDING:
            modes = sentence.pooling or ("lasttoken" if _is_decoder(network) else "mean",)
            head = EmbeddingHead(modes, sentence.dense, config, device)
            logger.info("Embeddings are pooled by %s", " and ".join(modes))
        model = PoolingModel(network, head, path, trial_tolerance(dtype, format))
    length = _longest_text(folder, network, sentence, limits.max_model_len, config)
    return model, ModelInfo(
        folder=str(folder),
        architecture=name,
        task=task,
        device=str(device),
        dtype=str(dtype).removeprefix("torch."),
        quantization=config.quantize,
        kernels=kernels.name if kernels else "torch",
        path=model.path,
        batch_invariant=model.path == "fallback"
        or (path == "fused" and kernels is not None and kernels.batch_invariant),
        threads=threads,
        vocab_size=model.vocab_size,
        vector_size=model.width,
        eos_token_ids=frozenset(),
        generation_config={},
        weight_bytes=weight_bytes,
        cache_bytes=0,
        cache_groups=(),
        num_blocks=-(-length // BLOCK_SIZE),  # it has no cache, so no cache may bound a text
        max_model_len=length,
        max_num_seqs=config.max_num_seqs or _TEXTS,
        max_num_batched_tokens=limits.max_num_batched_tokens,
    )


def _check_settings(task: Task, config: EngineConfig) -> None:
    for_generation = {
        "Serving adapters": config.serves_adapters,
        "--draft_model": config.draft_model,
        "--logits_processors": config.logits_processors,
        "--tensor_parallel_size": (config.tensor_parallel_size or 1) > 1,
    }
    for flag in filter(for_generation.get, for_generation):
        raise StartupError(f"{flag} is for text generation, but the task of {config.source} is {task}")
    if task is Task.EMBEDDING and (config.return_probabilities or config.return_raw_logits):
        raise StartupError("--return_probabilities and --return_raw_logits are for classifiers, not for embeddings")
    if config.kv_cache_size or config.kv_cache_dtype != "auto":
        logger.info("--kv_cache_size and --kv_cache_dtype have no effect, since %s needs no KV cache", task)


def _choose_path(hf_config: Any, config: EngineConfig, device: torch.device) -> str:
    """With auto, a trial at start-up decides between packed and fallback."""
    own_code = config.trust_remote_code and bool(getattr(hf_config, "auto_map", None))
    reason = why_not_fused(hf_config, device, own_code)
    if reason and config.model_path == "fused":
        raise StartupError(f"--model_path fused cannot run {architecture_name(hf_config)}: {reason}")
    path = "fused" if config.model_path == "auto" and not reason else config.model_path
    # Alone, a text has the same shapes under any load, and so the same bits.
    return "fallback" if config.batch_invariant and path != "fused" else path


def _auto_class(hf_config: Any, task: Task, config: EngineConfig) -> Any:
    if task is Task.CLASSIFICATION:
        return transformers.AutoModelForSequenceClassification
    own_code = config.trust_remote_code and "AutoModel" in (getattr(hf_config, "auto_map", None) or ())
    if type(hf_config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING and not own_code:
        return transformers.AutoModelForTextEncoding  # of T5, that is the encoder alone
    return transformers.AutoModel


def _is_decoder(network: Any) -> bool:
    return not is_bidirectional(network.config) and any(getattr(each, "is_causal", False) for each in network.modules())


def _longest_text(folder: Path, network: Any, sentence: SentenceConfig, limit: int, config: EngineConfig) -> int:
    """The length that it was trained for, unless the operator asks for more, or for the stock runtime's."""
    if (padding := padding_position(network.base_model)) is not None:
        limit = min(limit, network.config.max_position_embeddings - padding - 1)
    if config.max_model_len or config.backend == "huggingface":
        return limit
    file = folder / "tokenizer_config.json"
    trained = sentence.max_length or (read_json(file).get("model_max_length") if file.is_file() else None)
    return int(min(limit, trained or limit))
