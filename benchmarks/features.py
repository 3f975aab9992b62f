"""What a setting gains or costs: this server against itself, in turns, as the median ratio of several rounds.

python -m benchmarks.features [speculation draft int8 general]
"""

import argparse
import random
import statistics
from itertools import groupby
from typing import NamedTuple

from benchmarks.support import load, servers
from benchmarks.support.workloads import WORKLOADS
from tests.support.server import Server


class Feature(NamedTuple):
    flags: list[str]
    workloads: list[str]
    model: str = servers.MODEL


PLAIN = ["--no_speculation"]
SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
FEATURES = {
    "speculation": Feature([], ["edit", "json", *WORKLOADS]),
    "int8": Feature([*PLAIN, "--quantize", "int8"], ["single", "busy"]),
    "general": Feature([*PLAIN, "--model_path", "packed"], ["busy"]),
    "draft": Feature(["--draft_model", SMALL], ["chat"], LARGE),
}
COUNTS = ("steps", "drafted_tokens", "accepted_draft_tokens")


def counts(server: Server) -> dict[str, int]:
    return {name: int(server.metric(f"kserve_llm_{name}_total")) for name in COUNTS}


def compare(plain: Server, changed: Server, workload: str, rounds: int) -> str:
    """Both get the same prompts in a round, and they take turns to go first."""
    pair, speeds = (plain, changed), ([], [])
    before = [counts(server) for server in pair]
    for turn in range(rounds):
        seed = random.random()
        for side in (turn % 2, 1 - turn % 2):
            speeds[side].append(load.run(pair[side].url, servers.NAME, workload, random.Random(seed))["tokens_per_s"])
    lines = [f"{statistics.median(after / first for first, after in zip(*speeds, strict=True)):.2f}x"]
    for label, server, own, old in zip(("without", "with"), pair, speeds, before, strict=True):
        totals = ", ".join(f"{count - old[name]} {name}" for name, count in counts(server).items())
        lines.append(f"  {label}: {own} tokens a second; {totals}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("features", nargs="*", default=list(FEATURES))
    parser.add_argument("--workloads", nargs="+", help="in place of each feature's own")
    parser.add_argument("--model", help="in place of each feature's own")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for model, names in groupby(args.features, lambda name: args.model or FEATURES[name].model):
        with servers.ours(*PLAIN, model=model) as plain:
            for name in names:
                with servers.ours(*FEATURES[name].flags, model=model) as changed:
                    print(f"{name}: {servers.memory_mb(changed.process.pid)} MB before the first request", flush=True)
                    for workload in args.workloads or FEATURES[name].workloads:
                        print(f"{name} on {workload}: {compare(plain, changed, workload, args.rounds)}", flush=True)


if __name__ == "__main__":
    main()
