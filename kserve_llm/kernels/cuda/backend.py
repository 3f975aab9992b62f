"""The Triton kernels as one set, each trusted only after it has matched its reference on this device."""

import gc
import logging
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from kserve_llm.errors import StartupError
from kserve_llm.kernels.base import Activation, AttentionSpec, LayerCache, Layout, Linear, LowRank
from kserve_llm.kernels.cuda import rowwise, trials
from kserve_llm.kernels.cuda.attention import attention
from kserve_llm.kernels.cuda.linear import TritonLinear
from kserve_llm.kernels.cuda.low_rank import TritonLowRank
from kserve_llm.kernels.reference import Kernels

logger = logging.getLogger(__name__)

_OPERATIONS = ("rms_norm", "rope", "gated_activation", "write_cache", "attention", "linear", "low_rank")
_WAIT_FOR_THE_HOST = {"write_cache", "attention", "low_rank"}  # as references, so that no graph can hold them


class TritonKernels(Kernels):
    name = "triton"
    captures = True

    def __init__(self, device: torch.device, dtype: torch.dtype, batch_invariant: bool) -> None:
        super().__init__(device, dtype)
        self.batch_invariant = self._fixed_order = batch_invariant
        self.replaced: list[str] = []  # the operations that failed, and now are their references
        self._attention_shapes: set[tuple[object, ...]] | None = None
        self._first_graph: torch.cuda.CUDAGraph | None = None  # a pool cannot be used again once it has no graph
        if device.type == "cuda":
            if device.index is not None:
                torch.cuda.set_device(device)  # Triton launches on the current device, whatever its tensors say
            self._stream = torch.cuda.Stream(device)
            gc.collect()  # to free an earlier model's graphs in the middle of a capture would spoil it

    def check(self) -> bool:
        """Replace each operation that differs from its reference. Returns whether any is left."""
        for operation in _OPERATIONS:
            self._check(operation, getattr(trials, operation))
        if self.captures:
            self._check("capture", trials.capture)
        self._attention_shapes = set()
        return not set(_OPERATIONS) <= set(self.replaced)

    def _check(self, operation: str, trial: trials.Trial) -> None:
        try:
            trials.compare(trial, self)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the compiler, the launcher and the comparison each have their own kinds
            self._replace(operation, error)

    def _replace(self, operation: str, error: Exception) -> None:
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:400]
        if self.device.type == "cuda":
            try:
                torch.cuda.synchronize(self.device)
            except RuntimeError:
                message = f"The Triton kernel {operation} left the GPU unusable; pass --kernels reference ({reason})"
                raise StartupError(message) from error
        setattr(self, operation, getattr(super(), operation))
        self.replaced.append(operation)
        losses = ""
        if operation == "capture" or operation in _WAIT_FOR_THE_HOST:
            self.captures, losses = False, " CUDA graphs are off."
        if operation != "capture" and self.batch_invariant:
            self.batch_invariant, losses = False, f"{losses} Results are no longer batch-invariant."
        logger.warning("KERNEL CHECK FAILED: the slow reference replaces %s.%s %s", operation, losses, reason)

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        if self.device.type != "cuda":
            return run
        # A graph cannot hold a compilation, a check or cuBLAS's first use of a stream, so do those first.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            run()
        torch.cuda.current_stream().wait_stream(self._stream)
        if not self.captures:
            return run
        graph, pool = torch.cuda.CUDAGraph(), self._first_graph.pool() if self._first_graph else None
        # Only this thread's calls count: another may be moving an adapter to the device.
        recording = torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local")
        with torch.cuda.stream(self._stream), recording:  # after a failed capture, torch would stay on its stream
            run()
        self._first_graph = self._first_graph or graph
        return graph.replay

    def linear(self, weight: Tensor, bias: Tensor | None = None, *, int8: bool = False) -> Linear:
        bias = None if bias is None else bias.to(self.device, self.dtype).contiguous()
        return TritonLinear(weight.to(self.device, self.dtype).contiguous(), bias, int8, self._fixed_order)

    def low_rank(self, in_features: int, out_features: int, slots: int, max_rank: int) -> LowRank:
        return TritonLowRank(out_features, slots, max_rank, self.device, self.dtype)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor, residual: Tensor | None = None) -> None:
        rowwise.rms_norm(x, weight, eps, out, residual)

    def rope(self, queries: Tensor, keys: Tensor, table: Tensor, rows: Tensor) -> None:
        rowwise.rope(queries, keys, table, rows)

    def gated_activation(self, gate_up: Tensor, kind: Activation, out: Tensor) -> None:
        rowwise.gated_activation(gate_up, kind, out)

    def write_cache(self, keys: Tensor, values: Tensor, cache: LayerCache, layout: Layout) -> None:
        rowwise.write_cache(keys, values, cache, layout)

    def attention(self, queries: Tensor, cache: LayerCache, layout: Layout, spec: AttentionSpec, out: Tensor) -> None:
        heads = cache.kv_heads, queries.shape[1] // cache.kv_heads, cache.key_dim, cache.value_dim
        shape = (*heads, spec.soft_cap is None, spec.sinks is None)
        if self._attention_shapes is not None and shape not in self._attention_shapes:
            # Each shape of head compiles to other code, so the model's own is checked on its first use.
            self._attention_shapes.add(shape)
            self._check("attention", lambda kernels: trials.attention(kernels, replace(spec, window=200), *heads))
            self.attention(queries, cache, layout, spec, out)
        else:
            attention(queries, cache, layout, spec, out, self._fixed_order)
