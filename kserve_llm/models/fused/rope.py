"""Rotary tables, from transformers' own frequencies."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

# Dynamic RoPE changes only past the model's context, which is as far as a sequence may go.
_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3", "longrope", "proportional")


class NotFused(Exception):
    """The model needs something that the fused decoder lacks. The message says what."""


@dataclass(frozen=True, eq=False)
class Rope:
    """The frequencies by which a layer rotates its queries and keys."""

    frequencies: tuple[tuple[Tensor, float], ...]  # each with its scale; LongRoPE has a short set and a long one
    switch: int | None = None
    sections: tuple[int, ...] = ()  # how many frequencies follow an image's time, its rows and its columns

    def table(self, length: int, device: torch.device) -> Tensor:
        """`length` rows of cosines and sines for each set of frequencies."""
        positions = torch.arange(length, dtype=torch.float32, device=device)[:, None]
        sets = [(positions * frequencies.to(device), scale) for frequencies, scale in self.frequencies]
        return torch.cat([torch.cat((angles.cos(), angles.sin()), dim=1).mul_(scale) for angles, scale in sets])

    def mixed_rows(self, table: Tensor, positions: Tensor) -> Tensor:
        """Rows for `[3, tokens]` positions, whose three axes take turns over the frequencies."""
        rows: Tensor = table[positions].unflatten(2, (2, -1))
        for axis in (1, 2):
            own = slice(axis, 3 * self.sections[axis], 3)
            rows[0, ..., own] = rows[axis, ..., own]
        return rows[0].flatten(1)


@dataclass(frozen=True, eq=False)
class Temperature(Rope):
    """Llama 4's layers without RoPE scale their queries by position, which is a rotation by no angle."""

    growth: float = 0.0
    period: int = 1

    @classmethod
    def of(cls, head_dim: int, growth: float, period: int) -> Self:
        return cls(((torch.zeros(head_dim // 2), 1.0),), growth=growth, period=period)

    def table(self, length: int, device: torch.device) -> Tensor:
        periods = torch.arange(1, length + 1, device=device)[:, None] // self.period
        return super().table(length, device).mul_(periods.float().log1p() * self.growth + 1)


def read_rope(config: Any, head_dim: int, layer_type: str | None, may_be_partial: bool) -> Rope:
    """`layer_type` is for models that give each type of layer its own parameters."""
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind, share = parameters.get("rope_type"), parameters.get("partial_rotary_factor", 1.0)
    if kind not in _ROPE_TYPES or (kind == "longrope" and layer_type):
        raise NotFused(f"the RoPE type is {kind}")
    if share != 1.0 and not may_be_partial and kind != "proportional":  # which gives the rest a frequency of 0
        raise NotFused(f"RoPE covers part of a head in {config.model_type}")
    if kind == "default":
        width = int(head_dim * share)
        short = 1.0 / parameters["rope_theta"] ** (torch.arange(0, width, 2).float() / width), 1.0
    else:
        short = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    if kind != "longrope":  # GGUF keeps Llama 3's scaling only as a divisor for each frequency
        frequencies = short[0] / torch.tensor(getattr(config, "rope_freqs", 1.0)), short[1]
        return Rope((frequencies,), sections=tuple(parameters.get("mrope_section") or ()))
    switch = parameters["original_max_position_embeddings"]
    return Rope((short, ROPE_INIT_FUNCTIONS[kind](config, seq_len=switch + 1, layer_type=layer_type)), switch)
