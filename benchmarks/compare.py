"""This server against llama.cpp and OpenVINO GenAI, in turns, in one run. docs/performance.md has the set-up.

python -m benchmarks.compare --llama_server PROGRAM --gguf FILE [--quantized] [--openvino PYTHON FOLDER] [--chart FILE]
"""

import argparse
import json
import random
import shlex
import statistics
import subprocess
from collections.abc import Callable
from pathlib import Path

from benchmarks.support import chart, load, servers
from benchmarks.support.limits import measure_limits
from benchmarks.support.workloads import WORKLOADS, Workload

OURS = "kserve-llm"
# The best of the flags that were tried, for each workload.
LLAMA_FLAGS = {"single": "-fa off", "busy": "-fa on --kv-unified", "long": "", "shared": "", "mixed": ""}
QUANTIZED_LLAMA_FLAGS = {
    "single": "-np 1 -c 4096 -fa off",
    "busy": "-np 16 -c 8192 -fa on --kv-unified",
    "long": "-np 1 -c 4096 -fa off",
}
# SmolLM2-360M in bf16: the layers' weights, the head's, and attention's operations and bytes for each key.
BODY, HEAD, FLOPS_A_KEY, BYTES_A_KEY = 314.6e6, 47.2e6, 4 * 960 * 32, 2 * 320 * 32 * 2


def ceiling(workload: Workload, bandwidth: float, flops: float) -> float:
    """Tokens a second if nothing but the slower of reading and multiplying took time, and no work were repeated."""
    clients, count, shared, own, new = workload
    keys = shared + own + new / 2
    prefill = shared * (2 * BODY + FLOPS_A_KEY * shared / 2) + count * own * (
        2 * BODY + FLOPS_A_KEY * (shared + own / 2)
    )
    step_flops = clients * (2 * (BODY + HEAD) + FLOPS_A_KEY * keys)
    step_bytes = 2 * (BODY + HEAD) + BYTES_A_KEY * (shared + clients * (keys - shared))
    steps = count / clients * (new - 1)
    return count * new / (prefill / flops + steps * max(step_flops / flops, step_bytes / bandwidth))


def contenders(args: argparse.Namespace) -> dict[str, Callable[[str], dict]]:
    """Each starts afresh for a workload, and is gone before the next has its turn."""
    rng = random.Random()

    def over_http(starting, workload: str) -> dict:
        with starting as server, servers.peak_memory(server.process.pid) as memory:
            figures = load.run(server.url, servers.NAME, workload, rng, wave=args.quantized)
        return figures | {"peak_mb": max(memory)}

    def llama_cpp(workload: str) -> dict:
        flags = QUANTIZED_LLAMA_FLAGS[workload] if args.quantized else f"-np 16 -c 49152 {LLAMA_FLAGS[workload]}"
        flags = flags if args.llama_flags is None else args.llama_flags
        return over_http(servers.llama_cpp(args.llama_server, args.gguf, shlex.split(flags)), workload)

    def openvino(workload: str) -> dict:
        if workload not in WORKLOADS:  # in process, it has no streams to time
            return {}
        python, folder = args.openvino
        command = [python, "-m", "benchmarks.support.openvino_peer", folder, workload, *["--wave"] * args.quantized]
        return json.loads(subprocess.check_output(command))

    def ours(workload: str) -> dict:
        model = args.gguf if args.quantized else servers.MODEL
        return over_http(servers.ours("--no_speculation", *shlex.split(args.flags), model=model), workload)

    return {OURS: ours, "llama.cpp": llama_cpp} | ({"OpenVINO": openvino} if args.openvino else {})


def report(workload: str, medians: dict[str, dict], limits: tuple[float, float] | None) -> None:
    ours, peers = medians[OURS], [figures for name, figures in medians.items() if name != OURS]
    print(f"\n{workload}, medians")
    for name, figures in medians.items():
        notes = [] if name == OURS else [f"we are {ours['tokens_per_s'] / figures['tokens_per_s']:.2f}x"]
        if limits and workload in WORKLOADS:
            notes.append(f"{figures['tokens_per_s'] / ceiling(WORKLOADS[workload], *limits):.0%} of the limit")
        print(f"  {name}: {', '.join(notes)} {json.dumps(figures)}")
    if workload in WORKLOADS:
        print(f"  ratio to the faster peer: {ours['tokens_per_s'] / max(each['tokens_per_s'] for each in peers):.2f}")
    else:
        print(f"  longest gap, as a share of llama.cpp's: {ours['gap_ms_max'] / peers[0]['gap_ms_max']:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", help="as NAME, or NAME:ROUNDS")
    parser.add_argument("--llama_server", required=True)
    parser.add_argument("--gguf", required=True)
    parser.add_argument("--quantized", action="store_true", help="serve the GGUF file here too, one request a client")
    parser.add_argument("--llama_flags", help="in place of the best known for each workload")
    parser.add_argument("--openvino", nargs=2, metavar=("PYTHON", "FOLDER"))
    parser.add_argument("--flags", default="", help="more flags for this server, as --flags='--kernels avx2'")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    args = parser.parse_args()

    gigabytes, gigaflops = measure_limits()
    print(f"This machine reads {gigabytes:.1f} GB/s and multiplies {gigaflops:.0f} GFLOP/s")
    runners, panels = contenders(args), {}
    title = Path(args.gguf).stem if args.quantized else "SmolLM2-360M-Instruct, 16-bit weights"
    workloads = args.workloads or (QUANTIZED_LLAMA_FLAGS if args.quantized else LLAMA_FLAGS)
    for workload, _, count in (each.partition(":") for each in workloads):
        rounds: dict[str, list[dict]] = {}
        for _ in range(int(count or args.rounds)):
            for name, run in runners.items():
                if figures := run(workload):
                    rounds.setdefault(name, []).append(figures)
                    print(workload, name, json.dumps(figures), flush=True)
        medians = {
            name: {key: statistics.median(each[key] for each in runs) for key in runs[0]}
            for name, runs in rounds.items()
        }
        report(workload, medians, None if args.quantized else (gigabytes * 1e9, gigaflops * 1e9))
        if workload in WORKLOADS:
            clients, _, shared, own, new = WORKLOADS[workload]
            label = f"{workload}: {clients} at once, {shared + own:,} tokens in, {new} out"
            panels[label] = {name: figures["tokens_per_s"] for name, figures in medians.items()}
        if args.chart and panels:
            args.chart.write_text(chart.draw(f"Output tokens a second: {title}", panels))


if __name__ == "__main__":
    main()
