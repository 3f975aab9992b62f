"""This machine's limits, of which the benchmarks print their results as shares. Run as a module, it prints them."""

import os
import subprocess
import tempfile
from pathlib import Path


def measure_limits(threads: int | None = None) -> tuple[float, float]:
    """Read bandwidth in GB/s, and the multiply rate in GFLOP/s of the instructions that bfloat16 weights use."""
    threads = threads or len(os.sched_getaffinity(0))
    source, compiler = Path(__file__).with_suffix(".cpp"), os.environ.get("CXX", "c++")
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "limits")
        subprocess.run([compiler, "-std=c++17", "-O2", "-march=native", "-fopenmp", source, "-o", program], check=True)
        output = subprocess.check_output([program, str(threads)], env=os.environ | {"OMP_WAIT_POLICY": "active"})
    gigabytes, gigaflops = map(float, output.split())
    return gigabytes, gigaflops


if __name__ == "__main__":
    print("{:.1f} GB/s, {:.0f} GFLOP/s".format(*measure_limits()))
