"""Read a model's config files, and refuse what cannot be served."""

import re
from pathlib import Path
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, AutoConfig

from kserve_llm.config import EngineConfig
from kserve_llm.errors import StartupError
from kserve_llm.models.weights.gguf import config as gguf_config
from kserve_llm.storage.gguf import is_gguf
from kserve_llm.storage.model import one_line, read_json


def read_config(folder: Path, config: EngineConfig) -> Any:
    if is_gguf(folder):
        return gguf_config.read_config(folder)
    stated = read_json(folder / "config.json")
    model_type = str(stated.get("model_type"))
    if model_type not in CONFIG_MAPPING and not (config.trust_remote_code and "auto_map" in stated):
        if "auto_map" in stated:
            raise StartupError(f"{config.source} comes with its own Python code: pass --trust_remote_code to run it")
        if "model_type" not in stated:
            raise StartupError(f"the config.json of {config.source} has no model_type")
        raise StartupError(f"transformers {transformers.__version__} does not know the model type {model_type!r}")
    try:
        hf_config = AutoConfig.from_pretrained(folder, trust_remote_code=config.trust_remote_code)
    except Exception as error:  # each model validates in its own way
        raise StartupError(f"the config.json of {config.source} is not valid: {one_line(error)}") from None
    early = stated.get("compression_config")  # where compressed-tensors wrote it in 2024
    if isinstance(early, dict) and early.get("format", "dense") != "dense" and not quantization(hf_config):
        hf_config.quantization_config = early
    return hf_config


def is_bidirectional(hf_config: Any) -> bool:
    """Whether a model of a causal family is set to see later tokens too."""
    text = hf_config.get_text_config()
    both_ways = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    return both_ways or getattr(text, "is_causal", None) is False


def require_generator(hf_config: Any) -> None:
    other_task = re.search(r"For(?!CausalLM|ConditionalGeneration)[A-Z]", architecture_name(hf_config))
    if is_bidirectional(hf_config) or (other_task and not has_own_model(hf_config)):
        raise _not_causal(hf_config)


def runs_own_code(hf_config: Any, config: EngineConfig) -> bool:
    return config.trust_remote_code and has_own_model(hf_config)


def quantization(hf_config: Any) -> Any:
    """How the checkpoint is already quantized, if it is."""
    return getattr(hf_config, "quantization_config", None) or getattr(
        hf_config.get_text_config(), "quantization_config", None
    )


def refuse_encoders(hf_config: Any) -> None:
    """BERT and its kin have a causal class too. This imports modeling code, which the fused decoder starts without."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    if hf_config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(hf_config, "is_decoder", False):
        raise _not_causal(hf_config)


def read_generation_config(folder: Path) -> dict[str, Any]:
    if is_gguf(folder):
        return gguf_config.read_generation_config(folder)
    file = folder / "generation_config.json"
    stated = read_json(file) if file.is_file() else {}
    return {name: value for name, value in stated.items() if value is not None}


def eos_token_ids(hf_config: Any, generation_config: dict[str, Any]) -> frozenset[int]:
    stated = [getattr(part, "eos_token_id", None) for part in (hf_config, hf_config.get_text_config())]
    stated.append(generation_config.get("eos_token_id"))
    ids = [token for value in stated for token in (value if isinstance(value, list) else [value]) if token is not None]
    if wrong := [token for token in ids if type(token) is not int]:
        raise StartupError(f"eos_token_id must be an integer or a list of them, got {wrong[0]!r}")
    return frozenset(ids)


def architecture_name(hf_config: Any) -> str:
    return str((hf_config.architectures or [hf_config.model_type])[0])


def has_own_model(hf_config: Any) -> bool:
    return "AutoModelForCausalLM" in (getattr(hf_config, "auto_map", None) or {})


def _not_causal(hf_config: Any) -> StartupError:
    return StartupError(f"{architecture_name(hf_config)} is not a causal language model, so it cannot generate text")
