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
}

libraries = [
    Extension(
        f"kserve_llm.kernels.cpu._{name}",
        [f"{SOURCES}/{name}.cpp"],
        depends=sorted(glob(f"{SOURCES}/**/*.h", recursive=True)),
        extra_compile_args=f"{FLAGS} {instructions}".split(),
        extra_link_args=["-fopenmp"],
        py_limited_api=True,
        optional=True,
    )
    for name, instructions in INSTRUCTION_SETS.items()
]

if __name__ == "__main__":
    setup(ext_modules=libraries if (platform.system(), platform.machine()) == ("Linux", "x86_64") else [])
