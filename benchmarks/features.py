"""What a setting gains or costs: this server against itself, in turns, as the median ratio of several rounds.

python -m benchmarks.features [speculation int8 general]
"""

import argparse
import random
import statistics

from benchmarks.support import load, servers
from benchmarks.support.workloads import WORKLOADS

PLAIN = ["--no_speculation"]
FEATURES = {
    "speculation": ([], ["edit", "json", *WORKLOADS]),
    "int8": ([*PLAIN, "--quantize", "int8"], ["single", "busy"]),
    "general": ([*PLAIN, "--model_path", "packed"], ["busy"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("features", nargs="*", default=list(FEATURES))
    parser.add_argument("--workloads", nargs="+", help="in place of each feature's own")
    parser.add_argument("--rounds", type=int, default=3)
    args, rng = parser.parse_args(), random.Random()
    with servers.ours(*PLAIN) as plain:
        for feature in args.features:
            flags, workloads = FEATURES[feature]
            with servers.ours(*flags) as changed:
                print(f"{feature}: {servers.memory_mb(changed.process.pid)} MB before the first request", flush=True)
                for workload in args.workloads or workloads:
                    rounds = [
                        [load.run(each.url, servers.NAME, workload, rng)["tokens_per_s"] for each in (plain, changed)]
                        for _ in range(args.rounds)
                    ]
                    ratio = statistics.median(after / before for before, after in rounds)
                    print(
                        f"{feature} on {workload}: {ratio:.2f}x; tokens a second without and with: {rounds}", flush=True
                    )


if __name__ == "__main__":
    main()
