"""A transformers model on our matmul, entered after its embedding and left before its head."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

from kserve_llm.kernels.base import Segments
from kserve_llm.kernels.reference import Kernels, Linear
from kserve_llm.kernels.weight import FLOAT, Format, Weight
from kserve_llm.models.hf.experts import adopt_experts, expert_weights
from kserve_llm.models.network import Network, Projection, TargetModule

_ROUTERS = {"gate", "router"}  # small, and an error there picks another expert, so never quantized
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in ("dtype", "device", "shape", "ndim", "is_cuda", "requires_grad")),
    *(getattr(Tensor, name) for name in ("size", "dim", "numel", "is_floating_point")),
}


class Unsupported(Exception):
    """A way of running this model would give wrong results. The message says why."""


class ForwardPass(NamedTuple):
    """The inputs of the pass that is running."""

    hidden: Tensor  # [tokens, hidden_size]
    tokens: Tensor
    long_rope: Tensor  # [tokens] bool
    segments: Segments


class _Placeholder(Tensor):
    """Takes a freed weight's place. If the model computes with it directly, the values are read back and kept."""

    linear: Linear
    transposed: bool

    def rows(self, ids: Tensor) -> Tensor:
        out = torch.empty(ids.numel(), self.linear.in_features, dtype=self.dtype, device=self.device)
        self.linear.rows(ids.flatten().int(), out)
        return out.view(*ids.shape, -1)

    @cached_property
    def restored(self) -> Tensor:
        weight = self.rows(torch.arange(self.linear.out_features, device=self.device))
        return weight.T if self.transposed else weight

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.embedding:
            return args[1].rows(args[0])
        if func not in _METADATA:
            args, kwargs = tree_map_only(cls, lambda weight: weight.restored, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


def _is_plain_linear(module: Any) -> bool:
    """Not a router, a quantized layer or any other relative of `nn.Linear` that does more than multiply."""
    multiplies = type(module).forward in (nn.Linear.forward, Conv1D.forward) or type(module).__name__ == "FalconLinear"
    return (
        multiplies
        and "forward" not in vars(module)
        and module.state_dict().keys() <= {"weight", "bias"}
        and type(module.weight) is nn.Parameter
    )


def _weight_of(name: str, module: Any, format: Format) -> Weight:
    values = module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
    return Weight(values, FLOAT if _ROUTERS & {*name.split(".")[-2:]} else format)


def wrapped_bytes(model: Any, format: Format) -> int:
    """What the weights will take once they are wrapped. The model may be on the meta device."""
    sizes = {id(tensor): tensor.nbytes for tensor in (*model.parameters(), *model.buffers())}
    head = model.get_output_embeddings()
    for name, module in model.named_modules():
        if _is_plain_linear(module):
            weight = _weight_of(name, module, format)
            sizes[id(module.weight)] = (weight.as_head() if module is head else weight).nbytes
        for stack, weights in expert_weights(module, format).items():
            sizes[id(getattr(module, stack))] = sum(weight.nbytes for weight in weights)
    return sum(sizes.values())


class WrappedModel(Network):
    """What the packed path and the fallback share. Outside `states`, the model still behaves as transformers' own."""

    def __init__(self, model: Any, kernels: Kernels, format: Format) -> None:
        self.model, self.kernels = model, kernels
        self.config = model.config.get_text_config(decoder=True)
        self._pass: ForwardPass | None = None
        self._states: Tensor | None = None
        self._logits: Tensor | None = None  # given in place of the head's output, to see what the model does to it
        self._aligned: dict[str, bool] = {}  # whether a layer has always had one row for each token
        names = {module: name for name, module in model.named_modules()}
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        if not isinstance(embedding, nn.Embedding) or head is None or not _is_plain_linear(head):
            raise Unsupported("it has no single token embedding and plain linear head")
        self.embedding_name, self.head_name = names[embedding], names[head]
        self.hidden_size = embedding.embedding_dim
        self.embedding_scale = float(torch.as_tensor(getattr(embedding, "embed_scale", 1.0)).to(kernels.dtype))
        tied = embedding.weight.data_ptr() == head.weight.data_ptr()
        self.head = self._adopt(self.head_name, head, format.head or format)
        self.vocab_size = self.head.out_features
        if tied:
            embedding._parameters["weight"] = head.weight
        self._embed = embedding.forward
        embedding.forward, head.forward = self._embed_hook, self._head_hook  # type: ignore[method-assign, assignment]

        self.targets, linears = {}, [self.head]
        for module, name in names.items():
            linears += adopt_experts(module, format, kernels)
            if _is_plain_linear(module) and module.weight.dtype == kernels.dtype:
                linears.append(self._adopt(name, module, format))
                projection, width, height = Projection(linears[-1]), linears[-1].in_features, linears[-1].out_features
                whole = slice(0, width), (slice(0, height),)
                self.targets[name] = TargetModule(projection, width, height, *whole, 0, module.bias)
                module.forward = partial(self._project, name, projection)
        kept = [tensor for tensor in (*model.parameters(), *model.buffers()) if not isinstance(tensor, _Placeholder)]
        if kernels.device.type == "cpu":
            for tensor in kept:
                if type(tensor) in (Tensor, nn.Parameter):  # one view would keep the whole checkpoint mapped
                    tensor.data = tensor.data.clone()
        self.weight_bytes = sum(part.nbytes for part in (*kept, *linears))
        self.rope_switch = self._pin_long_rope()
        self.logit_scale, self.logit_cap = self._measure_scale_and_cap()

    def _adopt(self, name: str, module: Any, format: Format) -> Linear:
        bias = None if module.bias is None else module.bias.data.clone()
        linear = self.kernels.linear(_weight_of(name, module, format).for_kernels(self.kernels.device), bias)
        placeholder = module.weight.data.new_empty(1).expand(module.weight.shape).as_subclass(_Placeholder)
        placeholder.linear, placeholder.transposed = linear, isinstance(module, Conv1D)
        module._parameters["weight"] = placeholder
        return linear

    def _project(self, name: str, projection: Projection, x: Tensor) -> Tensor:
        flat = x.reshape(-1, x.shape[-1]).contiguous()
        out = flat.new_empty(len(flat), projection.linear.out_features)
        if self._pass is None:
            projection.linear(flat, out)
        elif len(flat):
            projection(flat, out, self._pass.segments)
            self._aligned[name] = self._aligned.get(name, True) and len(flat) == len(self._pass.tokens)
        return out.view(*x.shape[:-1], out.shape[1])

    def _embed_hook(self, tokens: Tensor) -> Tensor:
        return self._embed(tokens) if self._pass is None else self._pass.hidden.view(*tokens.shape, -1)

    def _head_hook(self, x: Tensor) -> Tensor:
        if self._pass is not None:
            self._states = x.reshape(-1, x.shape[-1])
            return x.new_zeros(1).expand(*x.shape[:-1], 1)
        logits = self.head.apply(x.reshape(-1, x.shape[-1]), torch.float32).view(*x.shape[:-1], -1)
        return logits if self._logits is None else logits.copy_(self._logits)

    def _measure_scale_and_cap(self) -> tuple[float, float | None]:
        """Models name their logit scale and soft cap in many ways, so pass a tiny and a huge logit through."""
        tiny, huge = 2.0**-12, 2.0**40
        self._logits = torch.zeros(self.vocab_size, device=self.kernels.device)
        self._logits[0], self._logits[1] = tiny, huge
        low, high = self.own_logits(torch.ones(2, dtype=torch.int32, device=self.kernels.device))[0, :2].tolist()
        self._logits = None
        scale = 1.0 if math.isclose(low, tiny, rel_tol=1e-6) else low / tiny
        return scale, high if high < scale * huge / 2 else None

    def _pin_long_rope(self) -> int | None:
        """transformers picks LongRoPE's factors by the batch's last position; make each row choose for itself.

        Dynamic RoPE does the same, but only past `max_position_embeddings`, which no sequence reaches.
        """
        parameters = getattr(self.config, "rope_parameters", None) or {}
        ropes = [value for value in parameters.values() if isinstance(value, dict)] or [parameters]
        switches = {rope["original_max_position_embeddings"] for rope in ropes if rope.get("rope_type") == "longrope"}
        if not switches:
            return None
        rotaries = [module for module in self.model.modules() if "longrope" in str(getattr(module, "rope_type", ""))]
        if len(switches) > 1 or not rotaries:
            raise Unsupported("its LongRoPE would let one request change another")
        switch: int = switches.pop()
        for module in rotaries:
            module.forward = partial(self._long_rope, module.forward, switch)
        return switch

    def _long_rope(
        self, forward: Callable[..., Any], switch: int, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, ...]:
        short = forward(x, position_ids.clamp_max(switch - 1), *args, **kwargs)
        if self._pass is None:
            return tuple(short)
        long = forward(x, F.pad(position_ids, (0, 1), value=switch), *args, **kwargs)
        chosen = self._pass.long_rope[:, None]
        return tuple(torch.where(chosen, far[..., :-1, :], near) for far, near in zip(long, short, strict=True))

    def keep_adaptable_targets(self) -> None:
        """An adapter finds its rows by position, so it cannot change an expert, or a layer that is not called."""
        plain = {
            name: target
            for name, target in self.targets.items()
            if "experts" not in name.split(".") and "restored" not in vars(self.model.get_submodule(name).weight)
        }
        self.targets = {name: target for name, target in plain.items() if self._aligned.get(name)}
        self.unused = frozenset(plain.keys() - self._aligned.keys())

    def embed(self, tokens: Tensor, out: Tensor) -> None:
        out.copy_(self._embed(tokens))

    @torch.no_grad()
    def own_logits(self, tokens: Tensor) -> Tensor:
        """What the model itself gives for one whole sequence."""
        logits: Tensor = self.model(input_ids=tokens[None].long(), use_cache=False, return_dict=True).logits
        return logits[0].float()

    @torch.no_grad()
    def states(self, inputs: ForwardPass, **arguments: Any) -> tuple[Tensor, Any]:
        """The head's input for every row, and the rest of the model's output."""
        self._pass = inputs._replace(hidden=inputs.hidden.to(self.kernels.dtype))
        try:
            output = self.model(input_ids=inputs.tokens[None].long(), return_dict=True, **arguments)
            assert self._states is not None
            return self._states, output
        finally:
            self._pass = self._states = None
