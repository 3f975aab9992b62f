"""The `busy` workload on the base model, and spread over 16 adapters of rank 16 on every linear layer.

python -m benchmarks.adapters [--model MODEL] [--rounds 3] [-- SERVER FLAGS]

Both run on one server, in alternating order. The last line has the median of the rounds' ratios.
"""

import argparse
import asyncio
import json
import random
import statistics
import tempfile
from pathlib import Path

import httpx

from benchmarks.support.load import drive
from benchmarks.support.servers import MODEL, NAME, ours
from benchmarks.support.workloads import requests
from tests.support.adapters import save_adapter, save_variant

ADAPTERS = RANK = 16


def throughput(url: str, models: list[str], rng: random.Random) -> float:
    clients, bodies = requests("busy", rng)
    bodies = [body | {"model": models[index % len(models)]} for index, body in enumerate(bodies)]
    return asyncio.run(drive(url, clients, bodies))["tokens_per_s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("flags", nargs="*")
    args, rng, ratios = parser.parse_args(), random.Random(), []
    with tempfile.TemporaryDirectory() as folder:
        first = save_adapter(args.model, Path(folder, ".first"), r=RANK, spread=0.01)
        names = [save_variant(first, Path(folder, f"adapter{seed}"), seed).name for seed in range(ADAPTERS)]
        with ours("--adapter_dir", folder, *args.flags, model=args.model) as server:
            for name in names:  # so that no round pays for reading them
                body = {"model": name, "prompt": "warm up", "max_tokens": 1}
                httpx.post(f"{server.url}/v1/completions", json=body, timeout=600).raise_for_status()
            if server.metric("kserve_llm_resident_adapters") != ADAPTERS:
                raise SystemExit("The adapters do not all fit: pass a larger --adapter_memory")
            for index in range(args.rounds):
                cases = [("base", [NAME]), ("adapters", names)][:: -1 if index % 2 else 1]
                rates = {f"{case}_tokens_per_s": throughput(server.url, models, rng) for case, models in cases}
                ratios.append(rates["adapters_tokens_per_s"] / rates["base_tokens_per_s"])
                print(json.dumps({"round": index + 1, **rates, "ratio": round(ratios[-1], 3)}), flush=True)
    print(json.dumps({"workload": "busy", "model": args.model, "ratio": round(statistics.median(ratios), 3)}))


if __name__ == "__main__":
    main()
