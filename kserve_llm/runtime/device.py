"""Choose the device and the types, and say why where the choice is not the one that a user would expect."""

import logging
import os
import re
from pathlib import Path
from typing import Any

import torch

from kserve_llm.config import EngineConfig
from kserve_llm.errors import StartupError
from kserve_llm.models.ranks import Rank
from kserve_llm.storage.model import one_line

logger = logging.getLogger(__name__)

_DEVICE_FILES = Path("/dev")
_DRIVERS = {"12": 525, "13": 580}  # the oldest that runs each major version of CUDA
_OVERFLOWS_FLOAT16 = re.compile(r"gemma|^glm4$|^plamo2$")  # model types whose activations pass 65,504


def choose_device(config: EngineConfig, rank: Rank) -> torch.device:
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", config.device)
    if not match:
        raise StartupError(f"--device must be auto, cpu, cuda or cuda:N, got {config.device!r}")
    if config.device == "cpu" or (config.device == "auto" and not torch.cuda.is_available() and not _has_gpu()):
        return torch.device("cpu")
    first, visible = int(match[1] or 0), torch.cuda.device_count()
    if torch.cuda.is_available() and first + rank.count > visible:
        raise StartupError(
            f"--device {config.device} with --tensor_parallel_size {rank.count} needs {first + rank.count} GPUs, "
            f"but {visible} can be seen"
        )
    device = torch.device("cuda", first + rank.index)
    if (fault := _try_gpu(device)) is None:
        return device
    if config.device != "auto" or rank.count > 1:
        raise StartupError(f"--device is {config.device}, but {device} cannot be used: {fault}")
    logger.warning("A GPU IS PRESENT BUT UNUSABLE, so the model runs on the CPU: %s", fault)
    return torch.device("cpu")


def _has_gpu() -> bool:
    """Whether this process was given one, and was not told to ignore it. torch says only whether it can use one."""
    return any(_DEVICE_FILES.glob("nvidia[0-9]*")) and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def _try_gpu(device: torch.device) -> str | None:
    """Make it the current device and run a kernel on it. Returns what went wrong, if anything."""
    version = torch.version.cuda
    if version is None and not torch.cuda.is_available():
        return "this build of torch has no CUDA"
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        driver = _DRIVERS.get(str(version).partition(".")[0])
        needs = f", which needs NVIDIA's driver {driver} or later" if driver else ""
        return f"{one_line(error, 160)} (this torch is built for CUDA {version}{needs})"
    return None


def choose_dtype(
    config: EngineConfig, hf_config: Any, stored: torch.dtype | None, device: torch.device, fused: bool
) -> torch.dtype:
    """`stored` is the type of the checkpoint's weights."""
    on_cpu = device.type == "cpu"
    wide_activations = on_cpu and fused and config.kernels != "reference"  # the C++ kernels keep them in float32
    overflows = not wide_activations and _OVERFLOWS_FLOAT16.search(hf_config.get_text_config().model_type)
    if config.dtype == "float16" and overflows:
        raise StartupError(f"{hf_config.model_type} overflows in float16: pass --dtype bfloat16 or float32")
    if config.dtype != "auto":
        return {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}[config.dtype]
    dtype: torch.dtype = stored or hf_config.dtype
    if on_cpu and dtype not in (torch.bfloat16, torch.float16):
        return torch.float32
    has_bfloat16 = on_cpu or torch.cuda.get_device_capability(device)[0] >= 8
    if has_bfloat16 and (dtype != torch.float16 or overflows):
        return torch.bfloat16
    if overflows:
        logger.warning(
            "%s overflows in float16 and this GPU lacks bfloat16, so it runs in float32", hf_config.model_type
        )
        return torch.float32
    return torch.float16


def check_fp8_cache(device: torch.device) -> None:
    needs = "--kv_cache_dtype fp8 needs a GPU of compute capability 8.9 or later, such as an L4 or an H100"
    if device.type != "cuda":
        raise StartupError(f"{needs}, but the device is {device}")
    if (capability := torch.cuda.get_device_capability(device)) < (8, 9):
        raise StartupError(f"{needs}, but {torch.cuda.get_device_name(device)} has {capability[0]}.{capability[1]}")
