"""What sentence-transformers' files say of a model: its pooling, its later layers, its prompts and its length."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kserve_llm.errors import StartupError
from kserve_llm.storage.model import read_json

# In the order that their results are joined, each under the name that older files give it.
_POOLING_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class SentenceConfig:
    """A folder without those files has the defaults."""

    pooling: tuple[str, ...] = ()
    pools_prompt: bool = True
    dense: tuple[Path, ...] = ()  # the folders of the linear layers that follow the pooling
    normalizes: bool = True
    dimensions: int | None = None  # how many of a vector's first values are kept
    max_length: int | None = None
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    activation: str | None = None  # the class that turns a reranker's logit into its score


def module_folders(folder: Path) -> list[tuple[str, Path]]:
    """The class and the folder of each step of the model."""
    if not (file := folder / "modules.json").is_file():
        return []
    try:
        return [(each["type"].rpartition(".")[2], folder / each["path"]) for each in json.loads(file.read_bytes())]
    except (ValueError, TypeError, KeyError, AttributeError):
        raise StartupError(f"{file} must be a JSON list of modules, each with a type and a path") from None


def read_sentence_config(folder: Path) -> SentenceConfig:
    modules, model = module_folders(folder), _optional(folder / "config_sentence_transformers.json")
    transformer, config = _optional(folder / "sentence_bert_config.json"), read_json(folder / "config.json")
    kinds = [kind for kind, _ in modules]
    dense = tuple(path for kind, path in modules if kind == "Dense")
    normalizes = "Normalize" in kinds
    if kinds not in (
        [],
        ["Transformer"],
        ["Transformer", "Pooling", *["Dense"] * len(dense), *["Normalize"] * normalizes],
    ):
        served = "a Transformer, a Pooling, any Dense layers and a Normalize, in that order"
        raise StartupError(f"modules.json lists {', '.join(kinds)}, but an embedding model must be {served}")
    if "message" in (transformer.get("modality_config") or ()):
        raise StartupError("sentence_bert_config.json sends texts through a chat template, which is not supported")
    pooling = read_json(modules[1][1] / "config.json") if "Pooling" in kinds else None
    prompts = {name: text or "" for name, text in (model.get("prompts") or {}).items()}
    activation = model.get("activation_fn") or (config.get("sentence_transformers") or {}).get("activation_fn")
    return SentenceConfig(
        pooling=() if pooling is None else _modes(pooling),
        pools_prompt=(pooling or {}).get("include_prompt") is not False,
        dense=dense,
        normalizes=normalizes or pooling is None,
        dimensions=model.get("truncate_dim"),
        max_length=transformer.get("max_seq_length"),
        lower_case=bool(transformer.get("do_lower_case")),
        prompts=prompts,
        default_prompt=prompts.get(model.get("default_prompt_name"), ""),
        activation=activation or config.get("sbert_ce_default_activation_function"),
    )


def _optional(file: Path) -> dict[str, Any]:
    return read_json(file) if file.is_file() else {}


def _modes(pooling: Mapping[str, Any]) -> tuple[str, ...]:
    flagged = [mode for name, mode in _POOLING_MODES.items() if pooling.get(f"pooling_mode_{name}")]
    stated = pooling.get("pooling_mode") or flagged or "mean"
    modes = tuple(stated) if isinstance(stated, list) else (stated,)
    if unknown := [mode for mode in modes if mode not in _POOLING_MODES.values()]:
        raise StartupError(f"the pooling mode must be among {', '.join(_POOLING_MODES.values())}, got {unknown[0]!r}")
    return modes
