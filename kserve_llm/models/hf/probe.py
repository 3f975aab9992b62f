"""A short trial at load time: does a way of running the model give the model's own logits?"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from kserve_llm.kernels.base import Layout, Segments
from kserve_llm.models.batch import Batch
from kserve_llm.models.hf.wrapped import WrappedModel
from kserve_llm.models.network import Inputs
from kserve_llm.types import BLOCK_SIZE

Run = Callable[[Tensor, Inputs, Batch], Tensor]
Plan = Sequence[Sequence[int]]  # for each step, how many tokens each sequence adds

LENGTH = 6
BLOCKS = 2  # one for each sequence


class Probe:
    """Two short random sequences, and the logits that the model itself gives them."""

    def __init__(self, wrapped: WrappedModel) -> None:
        self._wrapped = wrapped
        self._exact = wrapped.kernels.dtype == torch.float32 and not wrapped.head.format.quantize
        self.tolerance = 2e-3 if self._exact else 0.1
        # Low ids are common tokens, on which a real model is steadiest; the lowest are special.
        top = min(wrapped.vocab_size, 2000)
        self._tokens = np.random.default_rng(0).integers(top // 4, top, (BLOCKS, LENGTH), dtype=np.int32)
        self._expected = [wrapped.own_logits(self._on_device(tokens)) for tokens in self._tokens]

    def _on_device(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._wrapped.kernels.device)

    def error(self, run: Run, plan: Plan) -> float:
        """How far the logits are from the model's own, as a share of their spread. Never NaN."""
        done = np.zeros(len(plan[0]), np.int32)
        errors = []
        for counts in plan:
            owners = np.repeat(np.arange(len(done)), counts)
            positions = np.concatenate([np.arange(at, at + count) for at, count in zip(done, counts, strict=True)])
            done += np.array(counts, np.int32)
            logits = self._wrapped.head.apply(self._step(run, owners, positions, done), torch.float32)
            self._wrapped.postprocess_logits(logits)
            expected = torch.stack([self._expected[owner][at] for owner, at in zip(owners, positions, strict=True)])
            errors.append((logits - expected).std(-1) / expected.std(-1))
        rows = torch.cat(errors).nan_to_num(torch.inf)
        # In low precision a few rows stray far, as when a router picks another expert.
        return float(rows.max() if self._exact else rows.sort().values[len(rows) * 2 // 3])

    def _step(self, run: Run, owners: np.ndarray, positions: np.ndarray, lengths: np.ndarray) -> Tensor:
        count, counts = len(lengths), np.bincount(owners)
        batch = Batch(
            tokens=self._tokens[owners, positions],
            positions=positions.astype(np.int32),
            cache_slots=(owners * BLOCK_SIZE + positions).astype(np.int32),
            starts=np.cumsum([0, *counts], dtype=np.int32),
            context_lens=lengths,
            block_tables=np.arange(count, dtype=np.int32)[:, None],
            long_rope=np.zeros(count, np.bool_),
            sequence_ids=[-1 - index for index in range(count)],
            adapters=[None] * count,
            scored_rows=np.arange(len(owners), dtype=np.int32),
        )
        moved = self._on_device
        segments = Segments(moved(batch.starts), moved([-1] * count), int(counts.max()))
        layout = Layout(segments, moved(batch.cache_slots), moved(lengths), moved(batch.block_tables))
        inputs = Inputs(moved(batch.tokens), moved(positions), moved(positions), layout)
        kernels = self._wrapped.kernels
        hidden = torch.empty(len(owners), self._wrapped.hidden_size, dtype=kernels.dtype, device=kernels.device)
        self._wrapped.embed(inputs.tokens, hidden)
        return run(hidden, inputs, batch)
