"""One sequence a forward pass, on transformers' own cache: slow, and right for nearly any model."""

import inspect
import logging
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kserve_llm.kernels.base import Segments
from kserve_llm.models.batch import Batch
from kserve_llm.models.hf.probe import LENGTH, Plan, Probe
from kserve_llm.models.hf.wrapped import ForwardPass, Unsupported, WrappedModel
from kserve_llm.models.network import Inputs
from kserve_llm.types import CacheGroup

logger = logging.getLogger(__name__)

CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")
_CHUNK = 256  # tokens in a pass: eager attention holds a score for every head, token and key
_TYPICAL_LENGTH = 512  # a recurrent state has one size, but memory is counted by the token


@dataclass(slots=True)
class _Sequence:
    """What one sequence keeps between passes."""

    cache: Any = None
    history: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # embeddings and tokens, to start again from


class Fallback:
    """The fallback path. Its blocks only count memory: each sequence has a cache of its own."""

    path = "fallback"

    def __init__(self, wrapped: WrappedModel, probe: Probe) -> None:
        """Find the quickest way to continue a sequence that gives the model's own result."""
        self._wrapped = wrapped
        self._sequences: dict[int, _Sequence] = {}
        parameters = inspect.signature(wrapped.model.forward).parameters
        self._cache_argument = next((name for name in CACHE_ARGUMENTS if name in parameters), None)
        self._max_new = 0  # the most tokens that may continue a cache; more start the sequence again

        def error(plan: Plan) -> float:
            try:
                return probe.error(self.run, plan)
            except Exception:  # a model's own code can fail in any way
                logger.debug("A trial run failed", exc_info=True)
                return math.inf

        # Some models need to be told their positions, and others count them from 2.
        self._give_positions = "position_ids" in parameters
        if self._give_positions and error([(LENGTH,)]) > 1e-4:
            self._give_positions = False
        if probe.error(self.run, [(2,), (LENGTH - 2,)]) > probe.tolerance:
            raise Unsupported("its logits depend on later tokens, or on more than its head")

        self._max_new = _CHUNK if self._cache_argument else 0
        stepwise = error([(2,), *[(1,)] * (LENGTH - 2)])
        if stepwise > probe.tolerance or not self._cache_argument:
            self._max_new = 0
            logger.warning("This model has no cache that works, so every token computes its whole sequence again")
        # One token at a time is what transformers tests, so that error is the noise to compare with.
        elif error([(2,), (2,), (LENGTH - 4,)]) > max(2 * stepwise, 1e-4):
            self._max_new = 1
            logger.info("This model's cache grows one token at a time, so each piece of a prompt starts it again")

        sizes = []
        for length in (2, LENGTH):
            probe.error(self.run, [(length,)])
            sizes.append(bytes_in(self._sequences.popitem()[1], set()))
        growth = (sizes[1] - sizes[0]) / (LENGTH - 2)
        self.cache_group = CacheGroup(max(1, math.ceil(growth + (sizes[0] - 2 * growth) / _TYPICAL_LENGTH)), False)

    def allocate(self, blocks: int) -> None:
        self._sequences.clear()

    def release(self, sequence_id: int) -> None:
        self._sequences.pop(sequence_id, None)

    def run(self, hidden: Tensor, inputs: Inputs, batch: Batch) -> Tensor:
        results = []
        for index, sequence_id in enumerate(batch.sequence_ids):
            first, end = batch.starts[index : index + 2].tolist()
            position = int(batch.positions[first])
            if position == 0:
                self._sequences[sequence_id] = _Sequence()
            slot = inputs.layout.segments.adapter_slots[index : index + 1]
            piece = _CHUNK if self._max_new == _CHUNK else end - first
            for start in range(first, end, piece):
                rows = slice(start, min(start + piece, end))
                new = hidden[rows].clone(), inputs.tokens[rows].clone()
                at = position + start - first
                results.append(self._extend(self._sequences[sequence_id], new, at, bool(batch.long_rope[index]), slot))
        return torch.cat(results)

    def _extend(self, sequence: _Sequence, new: tuple[Tensor, Tensor], at: int, long: bool, slot: Tensor) -> Tensor:
        hidden, tokens = new
        count = len(tokens)
        if self._max_new < _CHUNK:
            sequence.history.append((hidden.clone(), tokens))
            if count > self._max_new:
                hidden, tokens = (torch.cat(parts) for parts in zip(*sequence.history, strict=True))
                sequence.cache, at = None, 0
        total, device = len(tokens), tokens.device
        arguments: dict[str, Any] = {"use_cache": self._max_new > 0}
        if self._cache_argument and self._max_new:
            arguments[self._cache_argument] = sequence.cache
        if self._give_positions:
            arguments["position_ids"] = torch.arange(at, at + total, device=device)[None]
        segments = Segments(torch.tensor([0, total], dtype=torch.int32, device=device), slot, total)
        rows = ForwardPass(hidden, tokens, torch.full((total,), long, device=device), segments)
        states, output = self._wrapped.states(rows, **arguments)
        if self._max_new:
            sequence.cache = output[self._cache_argument]
        return states[-count:]


def bytes_in(value: Any, seen: set[int]) -> int:
    if id(value) in seen:
        return 0
    seen.add(id(value))
    if isinstance(value, Tensor):
        return value.nbytes
    if isinstance(value, _Sequence):
        return bytes_in(value.cache, seen) + bytes_in(value.history, seen)
    parts = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
    return sum(bytes_in(part, seen) for part in (parts.values() if isinstance(parts, dict) else parts))
