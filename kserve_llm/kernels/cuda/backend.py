"""The Triton kernels as one backend."""

import gc
import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from kserve_llm.errors import StartupError
from kserve_llm.kernels import check, experts_check, recurrent_check
from kserve_llm.kernels.base import AttentionSpec, LayerCache, Layout
from kserve_llm.kernels.cuda import recurrent, rowwise
from kserve_llm.kernels.cuda.attention import attention
from kserve_llm.kernels.cuda.experts import TritonExperts, kind_of
from kserve_llm.kernels.cuda.fp8 import Fp8Linear
from kserve_llm.kernels.cuda.grouped import TritonGroupedLinear
from kserve_llm.kernels.cuda.linear import CUBLAS_LOGITS, BatchedHeadLinear, TritonLinear
from kserve_llm.kernels.cuda.low_rank import TritonLowRank
from kserve_llm.kernels.experts import Expert, Experts, ExpertsSpec
from kserve_llm.kernels.groups import GroupedWeight
from kserve_llm.kernels.recurrent import Convolution, Scan, StateLayout
from kserve_llm.kernels.reference import GroupedLinear, HeadLinear, Kernels, Linear, LowRank
from kserve_llm.kernels.weight import Matrix, Weight

logger = logging.getLogger(__name__)

_SPLIT_KEYS, _SCAN_CHUNKS = "splitting keys", "scanning in chunks"
# What an operation can give up, and still be ours.
_FAST_PATHS = {"attention": _SPLIT_KEYS, "linear": CUBLAS_LOGITS, "scan": _SCAN_CHUNKS}
# As references, so that no graph can hold them.
_WAIT_FOR_THE_HOST = {"write_cache", "attention", "low_rank", "convolve", "scan", "experts"}


def find_fault(kernel: str, device: torch.device, compare: Callable[[], None]) -> str | None:
    """What went wrong in a kernel's check, if anything. A fault that nothing can run after stops the start."""
    try:
        compare()
        return None
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the compiler, the launcher and the comparison each have their own kinds
        fault = " ".join(f"{type(error).__name__}: {error}".split())[:400]
    if device.type == "cuda":
        try:
            torch.cuda.synchronize(device)
        except RuntimeError:
            message = f"The Triton kernel {kernel} left the GPU unusable; pass --kernels reference ({fault})"
            raise StartupError(message) from None
    return fault


class TritonKernels(Kernels):
    """The Triton kernels and CUDA graphs. An operation that fails its check gives way to its reference."""

    name = "triton"
    captures = True
    rms_norm = staticmethod(rowwise.rms_norm)
    rope = staticmethod(rowwise.rope)
    gated_activation = staticmethod(rowwise.gated_activation)
    write_cache = staticmethod(rowwise.write_cache)

    def __init__(self, device: torch.device, dtype: torch.dtype, batch_invariant: bool) -> None:
        super().__init__(device, dtype)
        self.batch_invariant = batch_invariant
        self.replaced: list[str] = []  # the operations that failed, and now are their references
        self._attention_shapes: set[tuple[object, ...]] | None = None
        # None is freed before the others, even if it is not used: torch would free cuBLAS's workspace, which all share.
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._grouped_layers: dict[tuple[object, ...], type[TritonGroupedLinear | GroupedLinear]] = {}  # by kind
        self._checked_experts: set[object] = set()  # kinds of matrix
        self._recurrent_shapes: set[tuple[object, ...]] | None = None
        self.fast_paths |= {_SPLIT_KEYS, _SCAN_CHUNKS}
        if device.type == "cuda":
            self.fast_paths.add(CUBLAS_LOGITS)
            if device.index is not None:
                torch.cuda.set_device(device)  # Triton launches on the current device, whatever its tensors say
            self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
            gc.collect()  # to free an earlier model's graphs in the middle of a capture would spoil it

    def check_all(self) -> bool:
        """Replace each operation that differs from its reference. Returns whether any is left."""
        for operation, trial in check.TRIALS.items():
            self._check(operation, trial)
        self._attention_shapes, self._recurrent_shapes = set(), set()
        return not check.TRIALS.keys() <= set(self.replaced)

    def use_fp8_cache(self) -> None:
        super().use_fp8_cache()
        self._attention_shapes = None
        if fault := self._try("write_cache", check.write_cache) or self._try("attention", check.attention):
            self.cache_dtype = self.dtype
            logger.warning("KERNEL CHECK FAILED: the KV cache is not FP8, so it holds fewer tokens. %s", fault)
        self._attention_shapes = set()  # the model's own heads compile anew for this cache

    def _check(self, operation: str, trial: check.Trial) -> None:
        fault = self._try(operation, trial)
        if fault and (fast_path := _FAST_PATHS.get(operation)) in self.fast_paths:
            self.fast_paths.discard(fast_path)
            if not self._try(operation, trial):
                logger.warning("KERNEL CHECK FAILED: %s is slower, without %s. %s", operation, fast_path, fault)
                return
        if fault:
            self._replace(operation, fault)

    def _try(self, operation: str, trial: check.Trial) -> str | None:
        return find_fault(operation, self.device, lambda: check.compare(trial, self))

    def _replace(self, operation: str, reason: str) -> None:
        setattr(self, operation, getattr(super(), operation))
        self._note_replacement(operation, reason)

    def _note_replacement(self, operation: str, reason: str) -> None:
        self.replaced.append(operation)
        losses = ""
        if operation in _WAIT_FOR_THE_HOST:
            self.captures, losses = False, " CUDA graphs are off."
        if self.batch_invariant:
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
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        # Only this thread's calls count: another may be moving an adapter to the device.
        recording = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        with torch.cuda.stream(self._stream), recording:  # after a failed capture, torch would stay on its stream
            run()
        return graph.replay

    def linear(self, weight: Matrix, bias: Tensor | None = None) -> Linear:
        if isinstance(weight, Weight):
            return TritonLinear(self, weight, bias)
        kind = weight.shape, weight.kind, None if bias is None else bias.dtype
        if kind not in self._grouped_layers:
            self._choose_grouped_layer(kind, weight, bias)
        return self._grouped_layers[kind](self, weight, bias)

    def _choose_grouped_layer(self, kind: tuple[object, ...], weight: GroupedWeight, bias: Tensor | None) -> None:
        """Each kind and shape of quantized matrix compiles to other code, so the model's first of each is checked."""
        name = f"the {weight.bits}-bit matmul of shape {weight.shape}"
        trial = partial(check.quantized_linear, weight=weight, bias=bias)
        if Fp8Linear.takes(self, weight):
            self._grouped_layers[kind] = Fp8Linear
            if not (fault := self._try(name, trial)):
                return
            logger.warning("KERNEL CHECK FAILED: %s is slower, without torch's FP8 matmul. %s", name, fault)
        self._grouped_layers[kind] = TritonGroupedLinear
        if fault := self._try(name, trial):
            self._grouped_layers[kind] = GroupedLinear
            self._note_replacement(name, fault)

    def experts(self, spec: ExpertsSpec, weights: Iterable[Expert]) -> Experts:
        """Each kind and shape of matrix compiles to other code, so the model's first layer to have it is checked."""
        weights = list(weights)
        kinds = {kind_of(piece) for expert in weights for pieces in expert for piece in pieces}
        if not kinds <= self._checked_experts:
            self._checked_experts |= kinds
            self._check("experts", partial(experts_check.own_layer, spec=spec, weights=weights))
            return self.experts(spec, weights)  # which may be the reference now
        return TritonExperts(self, spec, weights)

    def head_linear(self, weights: Tensor) -> HeadLinear:
        return (HeadLinear if self.batch_invariant else BatchedHeadLinear)(self, weights)

    def low_rank(self, in_features: int, out_features: int, slots: int, max_rank: int) -> LowRank:
        return TritonLowRank(out_features, slots, max_rank, self.device, self.dtype)

    def _checks_first(self, operation: str, **shape: object) -> bool:
        """Few models have recurrent layers, so their kernels are checked on first use, in the model's own shape."""
        if self._recurrent_shapes is None or (key := (operation, *shape.values())) in self._recurrent_shapes:
            return False
        self._recurrent_shapes.add(key)
        self._check(operation, partial(getattr(recurrent_check, operation), **shape))
        return True

    def convolve(self, x: Tensor, spec: Convolution, states: Tensor, layout: StateLayout, out: Tensor) -> None:
        taps, channels = spec.weight.shape
        if self._checks_first("convolve", taps=taps, channels=channels, bias=spec.bias is not None, silu=spec.silu):
            self.convolve(x, spec, states, layout, out)  # which may be the reference now
        else:
            recurrent.convolve(x, spec, states, layout, out)

    def scan(self, x: Tensor, gates: Tensor, spec: Scan, states: Tensor, layout: StateLayout, out: Tensor) -> None:
        sizes = {"key_heads": spec.key_heads, "key_dim": spec.key_dim, "value_dim": spec.value_dim}
        if self._checks_first("scan", heads=len(spec.rates), delta=spec.skip is None, **sizes):
            self.scan(x, gates, spec, states, layout, out)
        else:
            may_chunk = _SCAN_CHUNKS in self.fast_paths and not self.batch_invariant
            recurrent.scan(x, gates, spec, states, layout, out, may_chunk=may_chunk)

    def attention(self, queries: Tensor, cache: LayerCache, layout: Layout, spec: AttentionSpec, out: Tensor) -> None:
        heads = cache.kv_heads, queries.shape[1] // cache.kv_heads, cache.key_dim, out.shape[2]
        latent = not cache.value_dim
        shape = (*heads, latent, spec.chunked, spec.soft_cap is None, spec.sinks is None)
        if self._attention_shapes is not None and shape not in self._attention_shapes:
            # Each shape of head compiles to other code, so the model's own is checked on its first use.
            self._attention_shapes.add(shape)
            own = replace(spec, window=200)
            self._check("attention", lambda kernels: check.attention(kernels, own, *heads, latent=latent))
            self.attention(queries, cache, layout, spec, out)
        else:
            options = {"batch_invariant": self.batch_invariant, "may_split": _SPLIT_KEYS in self.fast_paths}
            attention(queries, cache, layout, spec, out, dtype=self.dtype, **options)
