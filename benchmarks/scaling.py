"""At ten times the prompt, the stream or the clients, do time and memory grow faster than the work?

python -m benchmarks.scaling

The model is tiny and has a sliding window, so that its own work is linear and hides nothing.
"""

import asyncio
import random
import tempfile

import psutil

from benchmarks.support import load, servers
from benchmarks.support.workloads import WORDS
from tests.support.tiny import save_tiny_model

USUAL = {"prompt words": 400, "new tokens": 400, "clients": 32}
SLACK = 1.5  # for noise, and for caches that hold the small case and not the large


def cpu_seconds(pid: int) -> float:
    root = psutil.Process(pid)
    return sum(sum(each.cpu_times()[:2]) for each in [root, *root.children(recursive=True)])


def cost(model: str, words: int, tokens: int, clients: int) -> tuple[float, int]:
    """The server's CPU seconds, and the MB that it grew by."""
    rng, settings = random.Random(0), {"max_tokens": tokens, "ignore_eos": True, "logprobs": 2, "stop": ["\n\n\n"]}
    bodies = [{"prompt": " ".join(rng.choices(WORDS, k=words)), **settings} for _ in range(clients)]
    with servers.ours("--threads", 1, model=model) as server:
        pid = server.process.pid
        asyncio.run(load.drive(server.url, 1, [{"prompt": "warm", **settings, "max_tokens": 8}]))
        seconds, memory = cpu_seconds(pid), servers.memory_mb(pid)
        with servers.peak_memory(pid) as samples:
            asyncio.run(load.drive(server.url, clients, bodies))
        return cpu_seconds(pid) - seconds, max(samples) - memory


def main() -> None:
    too_steep = False
    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny_model(folder, "mistral", sliding_window=64, max_position_embeddings=32768)
        seconds, memory = cost(model, *USUAL.values())
        print(f"{USUAL}: {seconds:.1f} CPU seconds, {memory} MB")
        for name, size in USUAL.items():
            more_seconds, more_memory = cost(model, *(USUAL | {name: 10 * size}).values())
            print(
                f"Ten times the {name}: {more_seconds / seconds:.1f}x the time, {more_memory / memory:.1f}x the memory"
            )
            too_steep |= max(more_seconds / seconds, more_memory / memory) > 10 * SLACK
    raise SystemExit(too_steep)


if __name__ == "__main__":
    main()
