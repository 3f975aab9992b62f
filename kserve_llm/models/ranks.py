"""A model that is split over several processes."""

import os
import socket
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from kserve_llm.errors import StartupError
from kserve_llm.models.fused.families import Architecture


@dataclass(frozen=True, slots=True)
class Rank:
    """Which of the tensor-parallel processes this is, and the collectives among them."""

    index: int = 0
    count: int = 1

    def check(self, model: Architecture) -> None:
        flag = f"--tensor_parallel_size {self.count}"
        mlp_size = model.family.mlp_size if isinstance(model.family.mlp_size, str) else "feed-forward width"
        sizes = {"num_attention_heads": model.heads, mlp_size: model.mlp_size}
        if model.experts and (routing := model.family.routing):
            sizes[routing.width] = model.experts.width
            sizes.setdefault(" times ".join(routing.shared_width), model.shared_width)
        shared = [("num_key_value_heads", own.count) for own in model.layer_heads]  # a rank may hold a copy of these
        if model.recurrence:
            sizes["recurrent heads"] = model.recurrence.heads
            shared.append(("recurrent key heads", model.recurrence.key_heads))
        for name, size in sizes.items():
            if size % self.count:
                raise StartupError(f"{flag} does not divide the model's {name}, {size}")
        for name, size in shared:
            if size % self.count and self.count % size:
                raise StartupError(f"{flag} neither divides the model's {name}, {size}, nor is a multiple of it")

    def join(self, rendezvous: str, device: torch.device) -> None:
        """Meet the other ranks, through a file. They are all on this machine, so they listen on loopback alone."""
        loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "0"  # or torch polls the file for ever, and it goes after the start
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, init_method=f"file://{rendezvous}", rank=self.index, world_size=self.count)

    def shard(self, units: int, width: int = 1, offset: int = 0) -> slice:
        """This rank's features, of `units` that are each `width` wide. Fewer units than ranks are replicated."""
        first = self.index * units // self.count
        return slice(offset + first * width, offset + (first + max(1, units // self.count)) * width)

    def all_reduce(self, partial: Tensor) -> None:
        if self.count > 1:
            dist.all_reduce(partial)

    def all_reduce_min(self, value: int, device: torch.device) -> int:
        """Settle something that each rank measures for itself."""
        if self.count == 1:
            return value
        values = torch.tensor([value], dtype=torch.int64, device=device)
        dist.all_reduce(values, dist.ReduceOp.MIN)
        return int(values)

    def barrier(self, device: torch.device) -> None:
        self.all_reduce_min(0, device)
