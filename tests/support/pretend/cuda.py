"""`torch.cuda` and Triton's launcher, for the pretend device."""

import contextlib
import functools
from types import MethodType, SimpleNamespace
from unittest import mock

import numpy as np
import torch
import torch._dynamo  # it looks for a GPU as it is imported, and would remember the pretend one

from tests.support.interpreter import quicken_interpreter
from tests.support.pretend.device import DEVICE, place_of, unseen
from tests.support.pretend.graph import Graph
from tests.support.pretend.modes import CUDA, tensors_in


@contextlib.contextmanager
def patch_torch_cuda(gpu):
    graphs, cpu_generator = [], torch.Generator

    class Event:
        """A place in the device's queue."""

        def __init__(self, *args, **kwargs):
            self.position = 0

        def record(self, stream=None):
            self.position = gpu.position

        def wait(self, stream=None):
            """There is one queue, so streams are in order already."""

        def query(self):
            return self.position <= gpu.known_done  # the device is as slow as it may be

        def synchronize(self):
            gpu.wait_for_event(self.position)

    class Stream:
        """Every stream is the device's one queue."""

        device, cuda_stream = CUDA, 0

        def __init__(self, *args, **kwargs):
            self.wait_stream = self.wait_event = lambda other: None
            self.synchronize = synchronize

        def record_event(self, event=None):
            event = event or Event()
            event.record()
            return event

    class Generator(cpu_generator):
        """A CPU's, whichever device is named."""

        def __new__(cls, device="cpu"):
            return cpu_generator()

    def synchronize(device=None):
        gpu.wait("synchronize")

    def reset_peak(device=None):
        gpu.peak = gpu.allocated

    @contextlib.contextmanager
    def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
        synchronize()
        cuda_graph.capture_begin(pool)
        try:
            yield
        finally:
            cuda_graph.capture_end()

    major, minor = gpu.capability
    properties = SimpleNamespace(
        name=gpu.name, major=major, minor=minor, total_memory=gpu.memory, multi_processor_count=8
    )
    properties.memory_clock_rate, properties.memory_bus_width = 2_619_000, 5120  # transformers asks, for experts
    stubs = {
        "is_available": lambda: True,
        "is_bf16_supported": lambda including_emulation=True: major >= 8,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda device: None,
        "device": lambda device: contextlib.nullcontext(),
        "get_device_name": lambda device=None: gpu.name,
        "get_device_capability": lambda device=None: gpu.capability,
        "get_device_properties": lambda device=None: properties,
        "mem_get_info": lambda device=None: (gpu.free, gpu.memory),
        "memory_allocated": lambda device=None: gpu.allocated,
        "memory_reserved": lambda device=None: gpu.allocated + sum(gpu.pools.values()),
        "max_memory_allocated": lambda device=None: gpu.peak,
        "reset_peak_memory_stats": reset_peak,
        "empty_cache": lambda: None,
        "synchronize": synchronize,
        "Event": Event,
        "Stream": Stream,
        "current_stream": Stream,
        "stream": lambda stream: contextlib.nullcontext(),
        "CUDAGraph": lambda: Graph(gpu, graphs),
        "graph": graph,
        "graph_pool_handle": object,
        "is_current_stream_capturing": lambda: gpu.thread.graph is not None,
    }
    with mock.patch.multiple(torch.cuda, **stubs), mock.patch.object(torch, "Generator", Generator):
        yield


@contextlib.contextmanager
def patch_triton(device):
    """Kernels that were defined for the compiler are interpreted, so the process needs no TRITON_INTERPRET."""
    import triton
    from triton.runtime.interpreter import InterpretedFunction

    quicken_interpreter()
    interpreted = functools.cache(InterpretedFunction)

    def interpret(kernel, grid, *args, **kwargs):
        if device.runs_kernels:
            # numpy would warn of the NaN in padding rows.
            with unseen(), np.errstate(all="ignore"), triton.knobs.runtime.scope():
                triton.knobs.runtime.interpret = True
                interpreted(kernel.fn).run(*args, grid=grid, warmup=False, **kwargs)

    def launch(kernel, *args, grid, warmup, **kwargs):
        name = kernel.fn.__name__
        if any(place_of(tensor) != DEVICE for tensor in tensors_in(args, kwargs)):
            device.breach(f"the kernel {name} mixes host and device tensors")
        if device.thread.graph is not None:
            device.thread.graph.record(functools.partial(interpret, kernel, grid), args, kwargs)
        elif not warmup:
            device.queue("launch", name)
            interpret(kernel, grid, *args, **kwargs)

    with mock.patch.multiple(
        triton.JITFunction,
        create=True,
        run=launch,
        __call__=lambda function, *args, **kwargs: interpreted(function.fn)(*args, **kwargs),
        __get__=lambda function, tensor, owner: function if tensor is None else MethodType(function, tensor),
    ):
        yield
