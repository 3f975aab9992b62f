"""Load any server that streams OpenAI completions, and print a JSON line for each workload.

python -m benchmarks.support.load http://127.0.0.1:8080 MODEL [single busy long shared mixed edit json chat]
"""

import argparse
import asyncio
import json
import random
import statistics
import time
from itertools import pairwise

import aiohttp

from benchmarks.support.workloads import WORKLOADS, requests

INTRUSION_DELAY = 1.5  # seconds


async def stream(session: aiohttp.ClientSession, url: str, body: dict) -> tuple[int, list[float]]:
    """The tokens that the server counted, and the time of the request followed by that of each event."""
    times, tokens = [time.perf_counter()], 0
    body = {"stream": True, "stream_options": {"include_usage": True}} | body
    async with session.post(f"{url}/v1/completions", json=body) as response:
        if response.status != 200:
            raise SystemExit(f"HTTP {response.status}: {await response.text()}")
        async for line in response.content:
            if line.startswith(b"data: {"):
                event = json.loads(line[6:])
                if "error" in event:
                    raise SystemExit(f"error in a stream: {event}")
                if event.get("choices"):
                    times.append(time.perf_counter())
                tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
    return tokens, times


async def drive(url: str, clients: int, bodies: list[dict], intruder: dict | None = None) -> dict:
    """Each client takes the next body when its last is done. The intruder's own reply is not counted."""
    results, waiting = [], list(bodies)

    async def client(session: aiohttp.ClientSession) -> None:
        while waiting:
            results.append(await stream(session, url, waiting.pop()))

    async def intrude(session: aiohttp.ClientSession) -> None:
        if intruder is not None:
            await asyncio.sleep(INTRUSION_DELAY)
            await stream(session, url, intruder)

    unlimited = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=unlimited, timeout=aiohttp.ClientTimeout(total=1200)) as session:
        await stream(session, url, {"model": bodies[0].get("model"), "prompt": "warm up", "max_tokens": 4})
        start = time.perf_counter()
        await asyncio.gather(intrude(session), *(client(session) for _ in range(clients)))
        seconds = time.perf_counter() - start

    tokens = sum(count for count, _ in results)
    gaps = sorted(later - earlier for _, times in results for earlier, later in pairwise(times[1:]))
    return {
        "tokens": tokens,
        "tokens_per_s": round(tokens / seconds, 2),
        "first_token_ms_p50": round(1e3 * statistics.median(times[1] - times[0] for _, times in results)),
        "gap_ms_p50": round(1e3 * gaps[len(gaps) // 2], 1),
        "gap_ms_p99": round(1e3 * gaps[int(len(gaps) * 0.99)], 1),
        "gap_ms_max": round(1e3 * gaps[-1], 1),
    }


def run(url: str, model: str, workload: str, rng: random.Random, wave: bool = False) -> dict:
    clients, bodies = requests(workload, rng)
    bodies = bodies[:clients] if wave else bodies
    intruder = requests("long", rng)[1][0] | {"model": model} if workload == "mixed" else None
    return asyncio.run(drive(url, clients, [body | {"model": model} for body in bodies], intruder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("model")
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--seed", type=int)
    parser.add_argument("--wave", action="store_true", help="one request a client, for larger models")
    args = parser.parse_args()
    rng = random.Random(args.seed)
    for workload in args.workloads:
        figures = run(args.url, args.model, workload, rng, args.wave)
        print(json.dumps({"workload": workload, **figures}), flush=True)


if __name__ == "__main__":
    main()
