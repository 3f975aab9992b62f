"""Choose the fastest kernels that work here."""

import torch

from kserve_llm.config import EngineConfig
from kserve_llm.errors import StartupError
from kserve_llm.kernels.reference import Kernels


def select_kernels(config: EngineConfig, device: torch.device, dtype: torch.dtype) -> Kernels:
    """A backend that was forced and cannot run is an error; `auto` logs why and takes the reference."""
    if config.kernels == "reference":
        if config.batch_invariant:
            raise StartupError("--batch_invariant cannot hold on --kernels reference")
        return Kernels(device, dtype)
    if config.kernels == "triton" or (config.kernels == "auto" and device.type == "cuda"):
        from kserve_llm.kernels.cuda import load_cuda_kernels

        return load_cuda_kernels(device, dtype, forced=config.kernels != "auto", batch_invariant=config.batch_invariant)
    if device.type != "cpu":
        raise StartupError(f"--kernels {config.kernels} runs on a CPU, but the device is {device}")
    from kserve_llm.kernels.cpu import load_cpu_kernels

    return load_cpu_kernels(dtype, config.kernels)
