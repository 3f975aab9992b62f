"""What constraints cost a running server. Prints a JSON line for each of two measurements.

    python -m benchmarks.constrained http://127.0.0.1:8080 MODEL

throughput: rounds of 16 clients, by turns free and each on a schema that the server has never seen. Both kinds write
    the same number of tokens. Start the server without speculation to see the cost of the masks alone.
slow_compile: the token gaps of 4 streams while nothing else runs, while a slow schema compiles, and while a process
    that is no part of the server keeps one core busy for as long, which shows the cost of sharing the CPU.
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import time
from itertools import pairwise

import aiohttp

from benchmarks.support.load import drive, stream
from benchmarks.support.workloads import SAMPLING, WORDS

CLIENTS, NEIGHBOURS = 16, 4
VALUES = [
    {"type": "string"},
    {"type": "string", "maxLength": 40},
    {"type": "string", "format": "date"},
    {"type": "integer", "minimum": 0, "maximum": 9999},
    {"type": "boolean"},
    {"enum": WORDS[:8]},
]


def endless_schema(rng: random.Random) -> dict:
    fields = {name: rng.choice(VALUES) for name in rng.sample(WORDS, 6)}
    record = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    return {"type": "array", "items": record, "minItems": 1000}


def body(model: str, rng: random.Random, tokens: int) -> dict:
    prompt = f"Words: {' '.join(rng.choices(WORDS, k=24))}\nA JSON list of records about them:\n"
    return {"model": model, "prompt": prompt, "max_tokens": tokens, **SAMPLING}


async def throughput(url: str, model: str, rng: random.Random, rounds: int, tokens: int) -> dict:
    rates: dict[str, list[float]] = {"free": [], "constrained": []}
    for turn in range(rounds):
        for kind in sorted(rates, reverse=turn % 2 == 0):
            bodies = [body(model, rng, tokens) for _ in range(CLIENTS)]
            if kind == "constrained":
                bodies = [each | {"guided_json": endless_schema(rng)} for each in bodies]
            result = await drive(url, CLIENTS, bodies)
            if result["tokens"] != CLIENTS * tokens:
                raise SystemExit(f"{kind} clients got {result['tokens']} tokens, not {CLIENTS * tokens}")
            rates[kind].append(result["tokens_per_s"])
    ratio = statistics.median(rates["constrained"]) / statistics.median(rates["free"])
    return {"tokens_per_s": rates, "ratio_of_medians": round(ratio, 3)}


async def slow_compile(session: aiohttp.ClientSession, url: str, model: str, rng: random.Random, size: int) -> dict:
    async def gaps_during(event) -> dict:
        times: list[list[float]] = []
        over = asyncio.Event()

        async def neighbour() -> None:
            while not over.is_set():
                times.append((await stream(session, url, body(model, rng, 256)))[1][1:])

        neighbours = asyncio.gather(*(neighbour() for _ in range(NEIGHBOURS)))
        await asyncio.sleep(1)
        start = time.perf_counter()
        await event()
        end = time.perf_counter()
        over.set()
        await neighbours
        gaps = sorted(b - a for each in times for a, b in pairwise(each) if b > start and a < end)
        marks = {"p50": len(gaps) // 2, "p99": int(len(gaps) * 0.99), "max": -1}
        return {"seconds": round(end - start, 2)} | {f"gap_ms_{k}": round(1e3 * gaps[i], 1) for k, i in marks.items()}

    # Each pair of patterns is checked for overlap.
    patterns = {f"^[a-z]*x{number}y$": {} for number in rng.sample(range(10**5), size)}
    slow = {"model": model, "prompt": "a", "max_tokens": 1, "guided_json": {"patternProperties": patterns}}
    compiling = await gaps_during(lambda: stream(session, url, slow))

    async def spin() -> None:
        code = f"import time\nend = time.time() + {compiling['seconds']}\nwhile time.time() < end: pass"
        await (await asyncio.create_subprocess_exec(sys.executable, "-c", code)).wait()

    quiet = await gaps_during(lambda: asyncio.sleep(compiling["seconds"]))
    return {"quiet": quiet, "compiling": compiling, "busy_core": await gaps_during(spin)}


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--patterns", type=int, default=200, help="size of the slow schema; its cost grows steeply")
    parser.add_argument("--seed", type=int)
    args = parser.parse_args()
    url, model, rng = args.url, args.model, random.Random(args.seed)
    async with aiohttp.ClientSession() as session:
        await stream(session, url, body(model, rng, 4) | {"guided_json": endless_schema(rng)})  # starts the compiler
        print(json.dumps({"throughput": await throughput(url, model, rng, args.rounds, args.tokens)}), flush=True)
        print(json.dumps({"slow_compile": await slow_compile(session, url, model, rng, args.patterns)}))


if __name__ == "__main__":
    asyncio.run(main())
