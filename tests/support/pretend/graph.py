"""A CUDA graph: a list of launches whose addresses and scalars are those of the capture."""

import itertools
import weakref

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tests.support.pretend.device import DEVICE, HOST, place_of, storage_of, unseen
from tests.support.pretend.modes import tensors_in

_pools = itertools.count()


class _Address:
    """Where a tensor was. As in a real graph, this does not keep it alive."""

    def __init__(self, tensor):
        storage = storage_of(tensor)
        self.storage, self.nbytes = weakref.ref(storage), storage.nbytes()
        self.pool_slot = getattr(storage, "pool_slot", None)
        self.dtype, self.layout = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

    def tensor(self, temporaries):
        storage = self.storage()
        if storage is None:
            if self.pool_slot is None:
                raise ReferenceError
            if self.pool_slot not in temporaries:
                temporaries[self.pool_slot] = torch.full((self.nbytes,), 255, dtype=torch.uint8).untyped_storage()
            storage = temporaries[self.pool_slot]
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.layout)


class Graph:
    """Stands for `torch.cuda.CUDAGraph`. A replay runs none of the Python that the capture ran."""

    def __init__(self, device, graphs):
        self._device, self._graphs = device, graphs
        self._launches, self._to_restore, self._storages = [], [], []
        self._pool, self._has_workspace = None, True

    def pool(self):
        return self._pool

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self._pool = pool or (0, next(_pools))
        self._graphs.append(weakref.ref(self))
        weakref.finalize(self, self._free_workspace, self._graphs, self._pool).atexit = False
        self._highest = self._device.allocated
        self._device.thread.graph = self

    @staticmethod
    def _free_workspace(graphs, pool):
        """With any graph, torch frees the cuBLAS workspace of its stream. Here the pool stands for the stream."""
        for alive in graphs:
            if (graph := alive()) and graph._pool == pool:
                graph._has_workspace = False

    def capture_end(self):
        """A capture runs nothing, so what torch's operations wrote is undone."""
        device = self._device
        device.thread.graph = None
        with unseen():
            while self._to_restore:
                tensor, values = self._to_restore.pop()
                tensor.copy_(values)
        self._spoil_own_tensors()
        device.pools[self._pool] = max(device.pools.get(self._pool, 0), self._highest - device.allocated)

    def adopt(self, storage):
        """Memory that is taken during the capture stays the pool's when it is freed."""
        storage.pool_slot = object()
        self._storages.append(weakref.ref(storage))
        self._highest = max(self._highest, self._device.allocated)

    def keep_to_restore(self, tensors):
        self._to_restore += [(each, each.clone()) for each in tensors if not hasattr(storage_of(each), "pool_slot")]

    def record(self, function, args, kwargs, result=None):
        def frozen(tensor):
            return tensor.clone() if place_of(tensor) == HOST else _Address(tensor)

        with unseen():
            self._launches.append((function, *tree_map_only(Tensor, frozen, (args, kwargs, tensors_in(result)))))

    def record_copy(self, target, source):
        self.record(self._device.copy, (target, source, True), {})

    def replay(self):
        device, temporaries = self._device, {}
        if device.thread.graph is not None:
            device.breach("a graph is replayed during a capture")
        if not self._has_workspace:
            device.breach("a replay uses cuBLAS's workspace, which was freed with another graph")
        device.queue("graph", f"{len(self._launches)} launches")
        with unseen():
            # A graph's temporaries may be where a later graph of its pool keeps its results.
            graphs = [graph for alive in self._graphs if (graph := alive()) and graph._pool == self._pool]
            for later in graphs[graphs.index(self) + 1 :]:
                later._spoil_own_tensors()
            for function, *recorded in self._launches:
                try:
                    args, kwargs, outputs = tree_map_only(_Address, lambda at: at.tensor(temporaries), recorded)
                except ReferenceError:
                    return device.breach("a replay uses a tensor that was freed after the capture")
                for storage in temporaries.values():
                    storage.place = DEVICE
                for output, values in zip(outputs, tensors_in(function(*args, **kwargs)), strict=False):
                    output.copy_(values)

    def _spoil_own_tensors(self):
        with unseen():
            for alive in self._storages:
                if (storage := alive()) is not None:
                    storage.fill_(255)

    def reset(self):
        self._launches = []
