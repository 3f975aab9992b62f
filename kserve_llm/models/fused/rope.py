"""Rotary tables, from transformers' own frequencies."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

# Dynamic RoPE changes only past the model's context, which is as far as a sequence may go.
ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3", "longrope")


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: tuple[tuple[Tensor, float], ...]  # each with its scale; LongRoPE has a short set and a long one
    switch: int | None = None

    def table(self, length: int, device: torch.device) -> Tensor:
        """`length` rows of cosines and sines for each set of frequencies."""
        width = 2 * len(self.frequencies[0][0])
        table = torch.empty(len(self.frequencies), length, width, device=device)
        positions = torch.arange(length, dtype=torch.float32, device=device)
        for rows, (frequencies, scale) in zip(table, self.frequencies, strict=True):
            angles = positions[:, None] * frequencies.to(device)
            cos, sin = rows.chunk(2, dim=-1)
            cos.copy_(angles.cos())
            sin.copy_(angles.sin_())
            rows.mul_(scale)
        return table.flatten(0, 1)


def rope_parameters(config: Any, layer_type: str | None) -> Mapping[str, Any]:
    parameters: Mapping[str, Any] = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    return parameters


def read_rope(config: Any, head_dim: int, layer_type: str | None) -> Rope:
    """`layer_type` is for models that give each type of layer its own parameters."""
    parameters = rope_parameters(config, layer_type)
    kind = parameters["rope_type"]
    if kind == "default":
        width = int(head_dim * parameters.get("partial_rotary_factor", 1.0))
        return Rope(((1.0 / parameters["rope_theta"] ** (torch.arange(0, width, 2).float() / width), 1.0),))
    short = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    if kind != "longrope":
        return Rope((short,))
    switch = parameters["original_max_position_embeddings"]
    return Rope((short, ROPE_INIT_FUNCTIONS[kind](config, seq_len=switch + 1, layer_type=layer_type)), switch)
