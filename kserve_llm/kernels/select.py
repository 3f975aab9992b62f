"""Choose the fastest kernels that work here, and that agree with the reference."""

import importlib.util
import logging
import os
import platform
import re
import tempfile
from pathlib import Path

import torch

from kserve_llm.errors import StartupError
from kserve_llm.kernels import encoder_check, experts_check, recurrent_check
from kserve_llm.kernels.check import CPU_TRIALS, TRIALS, compare
from kserve_llm.kernels.cpu.backend import CpuKernels
from kserve_llm.kernels.cpu.native import Library
from kserve_llm.kernels.reference import Kernels

logger = logging.getLogger(__name__)

_AVX2 = {"avx2", "fma", "f16c"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni", "avx512_bf16"}
_NEON = {"asimd", "asimddp", "atomics"}
_NEEDS = {"avx512": _AVX512, "avx2": _AVX2, "i8mm": _NEON | {"i8mm", "bf16"}, "neon": _NEON}  # fastest first
_CPU_TOLERANCE = 0.03  # above what rounding the activations to int8 costs, and far below a wrong kernel
_FOLDER, _CPU_INFO = Path(__file__).parent / "cpu", Path("/proc/cpuinfo")


def select_kernels(choice: str, device: torch.device, dtype: torch.dtype, batch_invariant: bool = False) -> Kernels:
    """A backend that was forced and cannot run is an error; `auto` logs why and takes the next."""
    if choice == "reference":
        if batch_invariant:
            raise StartupError("--batch_invariant cannot hold on --kernels reference")
        return Kernels(device, dtype)
    usable = ["triton"] if device.type == "cuda" else [name for name in _NEEDS if not _missing_features(name)]
    plainest = "neon" if platform.machine() in ("aarch64", "arm64") else "avx2"  # what it lacks is the reason to log
    for name in [choice] if choice != "auto" else usable or [plainest]:
        loaded = _load_triton(device, dtype, batch_invariant) if name == "triton" else _load_cpu(name, device, dtype)
        if isinstance(loaded, Kernels):
            return loaded
        if choice != "auto":
            raise StartupError(f"--kernels {name} cannot run: {loaded}")
        logger.warning("THE %s KERNELS ARE OFF: %s", name, loaded)
    logger.warning("Serving on the SLOW reference kernels: %s", loaded)
    return Kernels(device, dtype)


def _missing_features(name: str) -> list[str]:
    """Linux lists only the features that it has enabled too."""
    flags = re.search(r"^(?:flags|Features)\s*:(.*)", _CPU_INFO.read_text() if _CPU_INFO.exists() else "", re.MULTILINE)
    return sorted(_NEEDS[name] - set(flags[1].split() if flags else ()))


def _load_cpu(name: str, device: torch.device, dtype: torch.dtype) -> Kernels | str:
    """The kernels, or why they cannot run."""
    if device.type != "cpu":
        return f"the device is {device}"
    if missing := _missing_features(name):
        return f"this processor or system does not report {', '.join(missing)}"
    if not (path := _FOLDER / f"_{name}.abi3.so").exists():
        return f"the {name} library was not built; install a C++17 compiler, then kserve-llm again"
    try:
        kernels = CpuKernels(name, Library(path), dtype)
        # The cache has a layout of its own, so attention's trial is what checks the writes to it.
        trials = TRIALS | CPU_TRIALS | recurrent_check.TRIALS | experts_check.TRIALS | encoder_check.TRIALS
        for operation in sorted(trials.keys() - {"write_cache"}):
            compare(trials[operation], kernels, _CPU_TOLERANCE)
    except (OSError, RuntimeError) as error:
        return f"the {name} library does not work: {error}"
    except AssertionError:
        return f"the {name} library gives wrong results in {operation}"
    return kernels


def _load_triton(device: torch.device, dtype: torch.dtype, batch_invariant: bool) -> Kernels | str:
    """The kernels, or why they cannot run."""
    if importlib.util.find_spec("triton") is None:
        return "triton is not installed"
    import triton

    from kserve_llm.kernels.cuda.backend import TritonKernels

    if triton.knobs.runtime.interpret:
        if dtype == torch.bfloat16:
            return "TRITON_INTERPRET=1 works only in float32 or float16"
    elif device.type != "cuda":
        return f"the device is {device}"
    elif torch.cuda.get_device_capability(device) < (8, 0):
        return f"{torch.cuda.get_device_name(device)} is older than compute capability 8.0"
    try:  # or every kernel would fail to compile, and the log would blame the compiler
        os.makedirs(triton.knobs.cache.dir, exist_ok=True)
        tempfile.TemporaryFile(dir=triton.knobs.cache.dir).close()
    except OSError as error:
        logger.warning("COMPILED KERNELS ARE NOT KEPT, since TRITON_CACHE_DIR cannot be written: %s", error)
        triton.knobs.cache.dir = tempfile.mkdtemp(prefix="triton-")
    kernels = TritonKernels(device, dtype, batch_invariant)
    return kernels if kernels.check_all() else "none passed its check; Triton needs a C compiler and Python's headers"
