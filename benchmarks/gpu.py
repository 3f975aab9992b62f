"""Prove and measure the CUDA path. Each part is a process of its own, and the most telling come first.

python -m benchmarks.gpu [accuracy] [speed] [serving] [kernels] [engine] [quantized] [int4] [fp8]
    [experts] [recurrent] [families] [images] [tasks]
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import torch

PART_SECONDS = 8 * 60
PYTEST = ["pytest", "-m", "gpu", "-s", "--durations=3"]
PARTS = {
    "accuracy": [*PYTEST, "tests/gpu/test_accuracy.py"],
    "speed": ["benchmarks.engine"],
    "serving": ["benchmarks.serving"],
    "kernels": [*PYTEST, "tests/gpu/test_kernels.py"],
    "engine": [*PYTEST, "tests/gpu/test_engine.py"],
    "quantized": [*PYTEST, "tests/gpu/test_quantized.py"],
    "int4": ["benchmarks.engine", "--quantize", "int4"],
    "fp8": ["benchmarks.engine", "--quantize", "fp8"],
    "experts": [*PYTEST, "tests/gpu/test_experts.py"],
    "recurrent": [*PYTEST, "tests/gpu/test_recurrent.py"],
    "families": [*PYTEST, "tests/gpu/test_families.py"],
    "images": [*PYTEST, "tests/gpu/test_images.py"],
    "tasks": [*PYTEST, "tests/gpu/test_tasks.py"],
}


def run_part(name: str) -> str:
    command = [sys.executable, "-m", *PARTS[name]]
    try:
        code = subprocess.run(command, cwd=Path(__file__).parents[1], timeout=PART_SECONDS, check=False).returncode
    except subprocess.TimeoutExpired:
        return "TIMED OUT"
    return "FAILED" if code else "passed"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help="by default all of them")
    names = parser.parse_args(arguments).parts or list(PARTS)
    if unknown := [name for name in names if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}: choose from {', '.join(PARTS)}")
    if not torch.cuda.is_available():
        sys.exit("There is no usable GPU here, so nothing was proved or measured.")
    results = []
    for name in names:
        print(f"\n===== {name} =====", flush=True)
        start = time.monotonic()
        results.append((name, run_part(name), time.monotonic() - start))
    print("", *(f"{name:<10}{outcome:<11}{seconds:4.0f} s" for name, outcome, seconds in results), sep="\n")
    if any(outcome != "passed" for _, outcome, _ in results):
        sys.exit(1)


if __name__ == "__main__":
    main()
