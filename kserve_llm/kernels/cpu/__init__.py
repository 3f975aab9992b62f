"""The C++ kernels. Each instruction set has a library of its own, loaded only on a processor that can run it."""

import logging
import re
from pathlib import Path

import torch

from kserve_llm.errors import StartupError
from kserve_llm.kernels.cpu.backend import CpuKernels
from kserve_llm.kernels.cpu.check import differing_kernels
from kserve_llm.kernels.cpu.native import Library
from kserve_llm.kernels.reference import Kernels

__all__ = ["load_cpu_kernels"]

logger = logging.getLogger(__name__)

_AVX2 = {"avx2", "fma", "f16c"}
_NEEDS = {  # fastest first
    "avx512": _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni", "avx512_bf16"},
    "avx2": _AVX2,
}
_FOLDER = Path(__file__).parent
_CPU_INFO = Path("/proc/cpuinfo")


def load_cpu_kernels(dtype: torch.dtype, choice: str) -> Kernels:
    """`choice` is auto, avx512 or avx2. Only auto steps down to slower kernels."""
    features = _processor_features()
    for name in _NEEDS if choice == "auto" else (choice,):
        missing = sorted(_NEEDS[name] - features)
        try:
            if missing:
                raise StartupError(f"this processor or system does not report {', '.join(missing)}")
            return _load(name, dtype)
        except StartupError as error:
            if choice != "auto":
                raise StartupError(f"--kernels {name} cannot run: {error}") from None
            logger.log(logging.DEBUG if missing else logging.WARNING, "THE %s KERNELS ARE OFF: %s", name, error)
            reason = str(error)
    logger.warning("Using the reference kernels, which are several times slower: %s", reason)
    return Kernels(torch.device("cpu"), dtype)


def _processor_features() -> set[str]:
    """Linux lists only the features that it has enabled too."""
    try:
        flags = re.search(r"^flags\s*:(.*)", _CPU_INFO.read_text(), re.MULTILINE)
    except OSError:
        return set()
    return set(flags[1].split()) if flags else set()


def _load(name: str, dtype: torch.dtype) -> Kernels:
    path = _FOLDER / f"_{name}.abi3.so"
    if not path.exists():
        raise StartupError(f"the {name} library was not built; install a C++17 compiler, then kserve-llm again")
    try:
        kernels = CpuKernels(name, Library(path), dtype)
        differing = differing_kernels(kernels)
    except (OSError, RuntimeError) as error:
        raise StartupError(f"the {name} library does not work: {error}") from None
    if differing:
        raise StartupError(f"the {name} library gives wrong results in {', '.join(differing)}")
    return kernels
