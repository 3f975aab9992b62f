"""Many texts as one `[1, tokens]` batch through the unmodified model, with attention kept within each text."""

import inspect
from collections.abc import Sequence
from contextvars import ContextVar
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

from kserve_llm.models.hf.wrapped import Unsupported

_NAME = "kserve_llm_texts"
_KNOWN_TENSORS = {"position_ids", "cache_position"}
_QUERIES_AT_ONCE = 1024  # under a mask, which has a value for each query and key
# While a packed pass runs: text i owns the rows from starts[i] up to starts[i + 1].
text_starts: ContextVar[Sequence[int]] = ContextVar("text_starts", default=())


def _mask(mask_function: Any, device: torch.device, dtype: torch.dtype, **_: Any) -> Tensor:
    """An empty mask that carries the model's own rule of who sees whom to the layers."""
    mask: Any = torch.zeros(1, 1, 1, 1, dtype=dtype, device=device)
    mask.sees = mask_function
    return mask  # type: ignore[no-any-return]


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    extras = {name for name, each in options.items() if isinstance(each, Tensor)} - _KNOWN_TENSORS
    if extras or options.get("softcap") or not hasattr(attention_mask, "sees"):
        raise Unsupported(f"its attention takes {min(extras, default='a cap or a mask of its own')}")
    sees, parts = attention_mask.sees, []
    common: dict[str, Any] = {"scale": options.get("scaling"), "enable_gqa": key.shape[1] != query.shape[1]}
    for start, end in pairwise(text_starts.get()):
        queries, keys, values = query[:, :, start:end], key[:, :, start:end], value[:, :, start:end]
        if sees in (bidirectional_mask_function, causal_mask_function):
            causal = sees is causal_mask_function
            parts.append(F.scaled_dot_product_attention(queries, keys, values, is_causal=causal, **common))
            continue
        places = torch.arange(end - start, device=query.device)
        for own, rows in zip(queries.split(_QUERIES_AT_ONCE, 2), places.split(_QUERIES_AT_ONCE), strict=True):
            seen = sees(places[0], places[0], rows[:, None], places[None]).expand(len(rows), len(places))
            parts.append(F.scaled_dot_product_attention(own, keys, values, seen, **common))
    return torch.cat([part.transpose(1, 2) for part in parts], dim=1), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, _mask)


def padding_position(body: Any) -> int | None:
    """RoBERTa and its kin give this position to padding, and count the other tokens from the next."""
    table = getattr(getattr(body, "embeddings", None), "position_embeddings", None)
    return getattr(table, "padding_idx", None)


class PackedTexts:
    """Runs a model's body, which is all but its head. The caller compares the result with the model's own."""

    def __init__(self, body: Any) -> None:
        """Raises `Unsupported` for what a short trial could miss."""
        config = body.config.get_text_config()
        if "position_ids" not in inspect.signature(body.forward).parameters or not body._supports_attention_backend:
            raise Unsupported("it has no position_ids, or attention of its own")
        if any(isinstance(module, nn.Conv1d) for module in body.modules()):
            raise Unsupported("it has convolutional or recurrent layers")
        if "longrope" in str(getattr(config, "rope_parameters", "")) or getattr(config, "is_encoder_decoder", False):
            raise Unsupported("its result depends on the length of the whole batch")
        self._body, self._padding = body, padding_position(body)
        self._own_attention = body.config._attn_implementation
        body.set_attn_implementation(_NAME)

    def undo(self) -> None:
        self._body.set_attn_implementation(self._own_attention)

    def __call__(self, texts: Sequence[Sequence[int]], inputs: dict[str, Tensor]) -> Any:
        """`inputs` hold the texts end to end."""
        positions = torch.from_numpy(np.concatenate([*map(self._positions, texts)]))[None].to(self._body.device)
        token = text_starts.set([0, *accumulate(map(len, texts))])
        try:
            return self._body(**inputs, position_ids=positions)
        finally:
            text_starts.reset(token)

    def _positions(self, tokens: Sequence[int]) -> Any:
        if self._padding is None:
            return np.arange(len(tokens))
        counted = np.array(tokens) != self._padding
        return counted.cumsum() * counted + self._padding
