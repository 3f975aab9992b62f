"""Any transformers model as an embedder or a classifier: packed where that is right, else one text at a time."""

import inspect
import logging
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kserve_llm.errors import StartupError
from kserve_llm.models.hf.wrapped import Unsupported
from kserve_llm.models.pooling.embedding import EmbeddingHead
from kserve_llm.models.pooling.packed import PackedTexts
from kserve_llm.parameters import Sampling
from kserve_llm.storage.model import one_line
from kserve_llm.types import Job

logger = logging.getLogger(__name__)
_TRIAL_LENGTHS = (5, 2, 7)
# Each thread has its own of these, since a long text runs beside the steps.
_known_output: ContextVar[Any] = ContextVar("known_output", default=None)
before_layer: ContextVar[Callable[[], None] | None] = ContextVar("before_layer", default=None)  # may raise, to stop


def _call_before_layer(module: nn.Module, inputs: Any) -> None:
    if (call := before_layer.get()) is not None:
        call()


class PoolingModel:
    """Gives one vector for each text. It keeps nothing between passes."""

    def __init__(self, model: Any, head: EmbeddingHead | None, path: str, tolerance: float) -> None:
        """Without `head`, the model is a classifier and has its own. `path` is as in --model_path."""
        self._model, self._head, self._body = model, head, model.base_model
        arguments = inspect.signature(self._body.forward).parameters
        self._takes_types = "token_type_ids" in arguments and getattr(model.config, "type_vocab_size", 0) > 1
        self._options = {"use_cache": False} if "use_cache" in arguments else {}
        self.vocab_size: int = model.get_input_embeddings().weight.shape[0]
        for layers in model.modules():
            for layer in layers if isinstance(layers, nn.ModuleList) else ():
                layer.register_forward_pre_hook(_call_before_layer)
        top, random = min(self.vocab_size, 2000), np.random.default_rng(0)
        # The head of an encoder-decoder reads the end token's state.
        end = [model.config.eos_token_id] if getattr(model.config, "is_encoder_decoder", False) else []
        trial = [Job(-1, random.integers(top // 4, top, size).tolist() + end, Sampling()) for size in _TRIAL_LENGTHS]
        self._packed: PackedTexts | None = None
        expected = self(trial)
        self.width: int = expected.shape[1]
        if path != "fallback":
            self._try_packing(trial, expected, tolerance, required=path == "packed")
        self.path = path if path == "fused" else "packed" if self._packed else "fallback"

    def _try_packing(self, trial: list[Job], expected: Tensor, tolerance: float, required: bool) -> None:
        try:
            self._packed = PackedTexts(self._body)
            if self._head is None:  # its head is run for each text, on that text's rows of the packed result
                own = self._body.forward
                self._body.forward = lambda *args, **options: _known_output.get() or own(*args, **options)
            # One logit may be near zero, so the error is taken against at least 1.
            if not (error := float((self(trial) - expected).norm() / expected.norm().clamp_min(1))) <= tolerance:
                raise Unsupported(f"a packed trial run was off by {error:.1%}")
        except Exception as error:  # a model's own code can fail in any way on a batch that it does not expect
            logger.debug("The packed trial failed", exc_info=True)
            if self._packed:
                self._packed.undo()
            self._packed, name = None, type(self._model).__name__
            if required:
                raise StartupError(f"--model_path packed cannot run {name}: {one_line(error)}") from error
            logger.warning("%s runs one text at a time: %s", name, one_line(error))

    @torch.inference_mode()
    def __call__(self, jobs: Sequence[Job]) -> Tensor:
        """Float32 `[jobs, width]`, on the host."""
        vectors = self._run_packed(self._packed, jobs) if self._packed else [*map(self._run_alone, jobs)]
        return torch.stack(vectors).float().cpu()

    def _run_alone(self, job: Job) -> Tensor:
        output = self._model(**self._inputs([job]))
        return output.logits[0] if self._head is None else self._head(output[0][0], job.unpooled)

    def _run_packed(self, packed: PackedTexts, jobs: Sequence[Job]) -> list[Tensor]:
        output = packed([job.prompt for job in jobs], self._inputs(jobs))
        states = output[0].split([len(job.prompt) for job in jobs], dim=1)
        if self._head is not None:
            return [self._head(own[0], job.unpooled) for own, job in zip(states, jobs, strict=True)]
        return [self._classify(output, own, job) for own, job in zip(states, jobs, strict=True)]

    def _classify(self, packed_output: Any, states: Tensor, job: Job) -> Tensor:
        pooled = {"pooler_output": self._body.pooler(states)} if "pooler_output" in packed_output else {}
        token = _known_output.set(type(packed_output)(last_hidden_state=states, **pooled))
        try:
            return self._run_alone(job)
        finally:
            _known_output.reset(token)

    def _inputs(self, jobs: Sequence[Job]) -> dict[str, Any]:
        def joined(rows: list[Sequence[int]]) -> Tensor:
            return torch.from_numpy(np.concatenate(rows, dtype=np.int64))[None].to(self._model.device)

        tokens = joined([job.prompt for job in jobs])
        # Given a padding mask, transformers does not search the positions for the texts' boundaries.
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), **self._options}
        if self._takes_types:
            inputs["token_type_ids"] = joined([job.token_types or [0] * len(job.prompt) for job in jobs])
        return inputs
