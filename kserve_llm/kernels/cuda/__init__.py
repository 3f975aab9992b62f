"""Triton kernels and CUDA graphs. Under TRITON_INTERPRET=1 the same kernels run on a CPU, for tests."""

import importlib.util
import logging

import torch

from kserve_llm.errors import StartupError
from kserve_llm.kernels.reference import Kernels

logger = logging.getLogger(__name__)


def load_cuda_kernels(device: torch.device, dtype: torch.dtype, *, forced: bool, batch_invariant: bool) -> Kernels:
    """Each kernel is checked against its reference on the device first, and replaced by it if they differ."""
    obstacle = _obstacle(device, dtype)
    if obstacle is None:
        from kserve_llm.kernels.cuda.backend import TritonKernels

        kernels = TritonKernels(device, dtype, batch_invariant)
        if kernels.check():
            return kernels
        obstacle = "none of them passed its check; Triton needs a C compiler and Python's headers"
    if forced or batch_invariant:
        flag = "--kernels triton" if forced else "--batch_invariant"
        raise StartupError(f"{flag} needs the Triton kernels, but {obstacle}")
    logger.warning("Serving on the SLOW reference kernels in place of Triton's: %s", obstacle)
    return Kernels(device, dtype)


def _obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "triton is not installed"
    import triton

    if triton.knobs.runtime.interpret:
        if device.type != "cpu" or dtype == torch.bfloat16:
            return "TRITON_INTERPRET=1 works only on a CPU, in float32 or float16"
    elif device.type != "cuda":
        return f"the device is {device}"
    elif torch.cuda.get_device_capability(device) < (8, 0):
        return f"{torch.cuda.get_device_name(device)} is older than compute capability 8.0"
    return None
