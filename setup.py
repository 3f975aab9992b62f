"""Builds the CPU kernels: one library for each instruction set, each of them optional."""

import platform
from glob import glob

from setuptools import Extension, setup

SOURCES = "kserve_llm/kernels/cpu/csrc"
# Contraction is off so that the source alone decides where results are rounded.
FLAGS = "-std=c++17 -O2 -g0 -fopenmp -ffp-contract=off -fno-math-errno -fno-strict-aliasing -fvisibility=hidden"
INSTRUCTION_SETS = {
    "avx2": "-march=x86-64 -mavx2 -mfma -mf16c",
    "avx512": "-march=x86-64 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mavx512bf16",
    # GCC's early scheduling, which is off on x86, spills a tile's sums.
    "neon": "-march=armv8.2-a+dotprod -fno-schedule-insns",
    "i8mm": "-march=armv8.2-a+dotprod+i8mm+bf16 -fno-schedule-insns",
}
MACHINES = {"x86_64": ["avx2", "avx512"], "aarch64": ["neon", "i8mm"]}


def library(name):
    return Extension(
        f"kserve_llm.kernels.cpu._{name}",
        glob(f"{SOURCES}/**/{name}.cpp", recursive=True),
        depends=sorted(glob(f"{SOURCES}/**/*.h", recursive=True)),
        extra_compile_args=f"{FLAGS} {INSTRUCTION_SETS[name]}".split(),
        extra_link_args=["-fopenmp"],
        py_limited_api=True,
        optional=True,
    )


if __name__ == "__main__":
    names = MACHINES.get(platform.machine(), []) if platform.system() == "Linux" else []
    setup(ext_modules=[library(name) for name in names])
