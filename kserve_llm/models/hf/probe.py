"""A short trial at load time: does a way of running the model give the model's own logits?"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from kserve_llm.kernels.base import Layout, Segments
from kserve_llm.models.batch import Batch, BatchEntry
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
        rounds = wrapped.head.format.layout != "float" or getattr(wrapped.model, "hf_quantizer", None) is not None
        self._exact = wrapped.kernels.dtype == torch.float32 and not rounds
        self.tolerance = 2e-3 if self._exact else 0.1
        # Low ids are common tokens, on which a real model is steadiest; the lowest are special.
        top = min(wrapped.vocab_size, 2000)
        self._tokens = np.random.default_rng(0).integers(top // 4, top, (BLOCKS, LENGTH), dtype=np.int32)
        self._expected = [wrapped.own_logits(self._on_device(tokens)) for tokens in self._tokens]

    def _on_device(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._wrapped.kernels.device)

    def error(self, run: Run, plan: Plan) -> float:
        """How far the logits are from the model's own, as a share of their spread. Never NaN."""
        done, errors = [0] * len(plan[0]), []
        for counts in plan:
            entries = [
                BatchEntry(-1 - index, self._tokens[index, at : at + count].tolist(), at, [index], range(count))
                for index, (at, count) in enumerate(zip(done, counts, strict=True))
            ]
            expected = torch.cat([self._expected[index][done[index] :][:count] for index, count in enumerate(counts)])
            done = [at + count for at, count in zip(done, counts, strict=True)]
            logits = self._wrapped.head.apply(self._step(run, Batch.build(entries)), torch.float32)
            self._wrapped.postprocess_logits(logits)
            errors.append((logits - expected).std(-1) / expected.std(-1))
        rows = torch.cat(errors).nan_to_num(torch.inf)
        # In low precision a few rows stray far, as when a router picks another expert.
        return float(rows.max() if self._exact else rows.sort().values[len(rows) * 2 // 3])

    def _step(self, run: Run, batch: Batch) -> Tensor:
        moved = self._on_device
        segments = Segments(moved(batch.starts), moved([-1] * len(batch.adapters)), int(np.diff(batch.starts).max()))
        cache_slots = np.repeat(batch.slots, np.diff(batch.starts)) * BLOCK_SIZE + batch.positions  # a block each
        layout = Layout(segments, moved(cache_slots), moved(batch.context_lens), moved(batch.slots[:, None]))
        inputs = Inputs(moved(batch.tokens), moved(batch.positions), moved(batch.positions), layout)
        kernels = self._wrapped.kernels
        hidden = torch.empty(len(batch.tokens), self._wrapped.hidden_size, dtype=kernels.dtype, device=kernels.device)
        self._wrapped.embed(inputs.tokens, hidden)
        return run(hidden, inputs, batch)
