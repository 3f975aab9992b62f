"""The two torch modes that keep tensors on the CPU, while they behave as if they were on the device."""

import contextlib

import torch
import torch.utils._device
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.pretend.device import DEVICE, HOST, PINNED, place_of, storage_of
from tests.support.pretend.fp8 import scaled_mm

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)
_ANSWERS = {
    Tensor.device.__get__: CUDA,
    Tensor.is_cuda.__get__: True,
    Tensor.is_cpu.__get__: False,
    Tensor.get_device: 0,
}
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_DEPEND_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# What torch has only for CUDA.
_EMULATED = {
    aten.mm.dtype: lambda a, b, dtype: a.to(dtype) @ b.to(dtype),
    aten.mm.dtype_out: lambda a, b, dtype, out: out.copy_(a.to(dtype) @ b.to(dtype)),
    aten.addmm.dtype: lambda bias, a, b, dtype: a.to(dtype) @ b.to(dtype) + bias,
    aten.addmm.dtype_out: lambda bias, a, b, dtype, out: out.copy_(a.to(dtype) @ b.to(dtype) + bias),
    aten._scaled_mm.out: scaled_mm,
}


@contextlib.contextmanager
def modes(device):
    with _Placement(device), _Operations(device):
        yield


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _is_cuda(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


class _Placement(TorchFunctionMode):
    """Turns `device=`, `.to` and `pin_memory` into tags, and answers where a tensor is."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        first = place_of(args[0]) if args and isinstance(args[0], Tensor) else HOST
        if first == DEVICE and func in _ANSWERS:
            return _ANSWERS[func]
        if getattr(func, "__name__", "") == "__get__" or func in (torch.device, torch._C._nn._parse_to):
            return func(*args, **kwargs)
        if func is Tensor.is_pinned:
            return first == PINNED
        if func is Tensor.pin_memory:
            if first == DEVICE:
                raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
            return args[0] if first == PINNED else self.device.put(args[0].clone(), PINNED)
        if func in (Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.type_as):
            return self._move(func, *args, **kwargs)
        if first == DEVICE and func in (Tensor.numpy, Tensor.__array__):
            self.device.breach("numpy is given a device tensor")
        if first == DEVICE and func is Tensor.tolist:
            self.device.queue("down", "tolist")
            self.device.wait("tolist")

        named = kwargs.get("device")
        if named is None and func in torch.utils._device._device_constructors():
            named = torch.utils._device.CURRENT_DEVICE
        if named is not None and torch.device(named if not isinstance(named, int) else CUDA).type == "meta":
            return func(*args, **kwargs)
        if named is None:  # an operation makes its temporaries beside its operands
            place = DEVICE if any(place_of(tensor) == DEVICE for tensor in tensors_in(args)) else None
        else:
            place, kwargs["device"] = DEVICE if _is_cuda(named) else HOST, "cpu"
        if kwargs.pop("pin_memory", False):
            place = PINNED
        if place and (func in _FROM_DATA or func is Tensor.new_tensor):
            made = func(*args, **kwargs)
            return self.device.put(made, PINNED) if place == PINNED else self._copy_to(made, place, made.dtype, False)
        with self._placing(place, forced=named is not None or place == PINNED):
            return func(*args, **kwargs)

    @contextlib.contextmanager
    def _placing(self, place, forced):
        thread = self.device.thread
        before, thread.place, thread.forced = (thread.place, thread.forced), place or HOST, forced
        try:
            yield
        finally:
            thread.place, thread.forced = before

    def _move(self, func, tensor, *args, **kwargs):
        copy = kwargs.pop("copy", False)
        if func is Tensor.cpu or func is Tensor.cuda:
            args, kwargs = ["cpu" if func is Tensor.cpu else CUDA], {"non_blocking": kwargs.get("non_blocking", False)}
        if args and isinstance(args[0], Tensor):
            args = [CUDA if place_of(args[0]) == DEVICE else "cpu", args[0].dtype, *args[1:]]
        if args and isinstance(args[0], int):
            args = [CUDA, *args[1:]]
        named, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        on_device = place_of(tensor) == DEVICE
        if named is not None and named.type == "meta":
            return tensor.to(named, dtype)
        if named is None or _is_cuda(named) == on_device:
            return tensor.to(dtype or tensor.dtype, copy=copy)
        place = DEVICE if not on_device else PINNED if non_blocking else HOST
        return self._copy_to(tensor, place, dtype or tensor.dtype, non_blocking)

    def _copy_to(self, tensor, place, dtype, non_blocking):
        if (place == DEVICE) == (place_of(tensor) == DEVICE):
            return tensor
        with self._placing(place, forced=True):
            moved = torch.empty_like(tensor, dtype=dtype)
        return moved.copy_(tensor.detach(), non_blocking)


class _Operations(TorchDispatchMode):
    """Sees each of torch's operations: checks its operands, counts or records it, and tags its results."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self._run(func, args, kwargs or {})

    def _run(self, func, args, kwargs):
        device, thread = self.device, self.device.thread
        operands = tensors_in(args, kwargs)
        places = [place_of(tensor) for tensor in operands]
        place = thread.place if thread.forced or not operands else DEVICE if DEVICE in places else HOST
        if place == HOST and DEVICE not in places:
            return func(*args, **kwargs)
        with self:  # in inference mode an operation arrives whole, and may hide a wait
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if func is aten.copy_.default and places.count(DEVICE) == 1:
            device.copy(args[0], args[1], args[2] if len(args) > 2 else kwargs.get("non_blocking", False))
            return args[0]
        if DEVICE in places:
            self._check(func, args, kwargs, [each for each in operands if place_of(each) != DEVICE])

        written = [
            args[index] if index < len(args) else kwargs.get(argument.name)
            for index, argument in enumerate(func._schema.arguments)
            if argument.alias_info and argument.alias_info.is_write and torch.Tag.inplace_view not in func.tags
        ]
        written = tensors_in(written)
        if thread.graph is not None:
            thread.graph.keep_to_restore(written)
        run = _EMULATED.get(func, func)
        result = run(*args, **kwargs)
        old = {id(storage_of(tensor)) for tensor in operands}
        made = [device.put(tensor, place) for tensor in tensors_in(result) if id(storage_of(tensor)) not in old]
        if place != DEVICE or not (made or written):
            return result
        if func.overloadpacket in _ALLOCATIONS:
            if thread.graph is not None:
                result.zero_()  # Triton's kernels do not run in a capture, and what follows may index by their results
        elif thread.graph is not None:
            thread.graph.record(run, args, kwargs, result if made else None)
        else:
            device.queue("launch", func.overloadpacket.__name__)
        return result

    def _check(self, func, args, kwargs, on_host):
        device, name = self.device, func.overloadpacket.__name__
        if func.overloadpacket in _INDEXING and place_of(args[0]) == DEVICE:
            masks = [index for index in args[1] if index is not None and index.dtype == torch.bool]
            value = args[2] if len(args) > 2 else None
            scalar = value is not None and place_of(value) != DEVICE and value.ndim == 0
            if value is not None and place_of(value) != DEVICE and not scalar:
                device.breach(f"{name} mixes host and device tensors")
            elif masks and scalar and len(on_host) == len(args[1]) == 1:
                return  # torch turns this into masked_fill
            elif masks or on_host:
                device.wait("indexing by a mask" if masks else "indexing with host indices or values")
        elif any(tensor.ndim for tensor in on_host):
            device.breach(f"{name} mixes host and device tensors")
        elif _DEPEND_ON_VALUES & set(func.tags) and kwargs.get("output_size") is None:
            device.wait(name.replace("_local_scalar_dense", "item"))
