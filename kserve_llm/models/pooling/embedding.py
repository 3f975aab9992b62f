"""From a text's states to its embedding, as sentence-transformers' Pooling and Dense modules do it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kserve_llm.config import EngineConfig
from kserve_llm.errors import StartupError
from kserve_llm.models.weights.checkpoint import Checkpoint
from kserve_llm.storage.model import read_json, weight_files

_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")


def _weighted_mean(states: Tensor, first: int) -> Tensor:
    weights = torch.arange(first + 1, first + 1 + len(states), dtype=states.dtype, device=states.device)
    return weights @ states / weights.sum()


# Each takes the states of the tokens that count, and the position of the first of them.
_MODES: dict[str, Callable[[Tensor, int], Tensor]] = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.amax(0),
    "mean": lambda states, _: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(0) / len(states) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states, _: states[-1],
}


class EmbeddingHead:
    """Pools in float32. Normalizing is left to the service, which may first cut the vector."""

    def __init__(self, modes: Sequence[str], dense: Sequence[Path], config: EngineConfig, device: torch.device) -> None:
        self._modes = [_MODES[mode] for mode in modes]
        self._dense = nn.Sequential(*(_read_dense(folder, config) for folder in dense)).to(device, torch.float32)

    def __call__(self, states: Tensor, first: int) -> Tensor:
        counted = states[first:].float()
        vector: Tensor = self._dense(torch.cat([pool(counted, first) for pool in self._modes]))
        return vector


def _read_dense(folder: Path, config: EngineConfig) -> nn.Module:
    settings: dict[str, Any] = read_json(folder / "config.json")
    activation = str(settings.get("activation_function", "Tanh")).rpartition(".")[2]
    if activation not in _ACTIVATIONS or settings.get("use_residual"):
        raise StartupError(f"{folder} must have no residual, and an activation among {', '.join(_ACTIVATIONS)}")
    linear = nn.Linear(settings["in_features"], settings["out_features"], settings.get("bias", True))
    if not config.random_weights:
        checkpoint = Checkpoint(weight_files(folder, config.allow_pickle))
        for name, parameter in linear.named_parameters():
            parameter.data.copy_(checkpoint.read(f"linear.{name}", *parameter.shape))
    return nn.Sequential(linear, getattr(nn, activation)()).requires_grad_(False)
