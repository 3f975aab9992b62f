"""What is left for one tenant while another floods the server, and what does fairness cost?

python -m benchmarks.flood [--seconds 6] [--floods choices masks ...] [server flags]
python -m benchmarks.flood --before CHECKOUT [--rounds 2] [server flags]

First each of two tenants keeps half of the slots busy. Then one asks for ten times the tokens a second that both got,
in each of the worst ways. It exits with 1 unless the other's median time to first token stays within 3 times, it gets
45% of the generated tokens once it has a client for every slot, and every reply equals its solo run.

With --before, it compares the throughput under four clients for each slot with that of another built checkout.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp

from benchmarks.support import load, servers
from benchmarks.support.faults import optional_properties, swelling_regex
from benchmarks.support.workloads import WORDS
from tests.support.server import SMOL, Server, wait_for

SLOTS, PROMPT, REPLY, LONG_PROMPT, OVERLOAD = 16, 64, 48, 4000, 10
MOST_DELAY, LEAST_SHARE, MOST_COST = 3, 0.45, 0.1


def request(rng: random.Random, words: int = PROMPT, tokens: int = REPLY, after: str = "", **fields: object) -> dict:
    prompt = " ".join([after, *rng.choices(WORDS, k=words)])
    return {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "seed": rng.getrandbits(32)} | fields


def floods(rng: random.Random) -> dict[str, Callable[[], dict]]:
    """The long text is in the cache, so what follows it is read at the positions that cost the most."""
    text, schema = " ".join(random.Random(0).choices(WORDS, k=LONG_PROMPT)), optional_properties(rng)
    kinds = {
        "choices": lambda: request(rng, 8, 400, n=64, logprobs=20, top_p=0.99, repetition_penalty=1.1),
        "prompts": lambda: request(rng, 500, 8, after=text),
        "scoring": lambda: request(rng, 500, 1, echo=True, logprobs=20),
        "long_choices": lambda: request(rng, 0, 400, after=text, n=256),
        "masks": lambda: request(rng, 8, 400, n=8, guided_json=schema),
        "regexes": lambda: request(rng, 8, 100, guided_regex=swelling_regex(rng)),
    }
    in_turn = itertools.cycle([*kinds.values()])
    return kinds | {"mixed": lambda: next(in_turn)()}


@dataclass
class Reply:
    """What has come of one request so far."""

    body: dict
    sent: float = field(default_factory=time.perf_counter)
    delay: float | None = None  # of its first token
    texts: defaultdict[int, str] = field(default_factory=lambda: defaultdict(str))

    def covers(self, other: "Reply") -> bool:
        return all(self.texts[index].startswith(text) for index, text in other.texts.items())


class Clients:
    """The tenants `calm` and `flood`, and `solo`, which shares no cache with them."""

    def __init__(self, server: Server, session: aiohttp.ClientSession) -> None:
        self.server, self.session, self.rng = server, session, random.Random(0)
        self.usual = [request(self.rng, tokens=self.rng.randint(REPLY // 2, 3 * REPLY // 2)) for _ in range(SLOTS)]
        self.replies = defaultdict[str, list[Reply]](list)

    async def send(self, tenant: str, body: dict, enough: Callable[[Reply], bool] = lambda _: False) -> Reply:
        self.replies[tenant].append(reply := Reply(body))
        body, key = body | {"stream": True}, {"x-api-key": tenant}
        async with self.session.post("/v1/completions", json=body, headers=key) as response:
            if response.status == 429 and tenant == "flood":
                return reply
            assert response.status == 200, await response.text()
            async for line in response.content:
                event = json.loads(line[6:]) if line.startswith(b"data: {") else {"choices": []}
                assert "error" not in event, event
                for choice in event["choices"]:
                    reply.delay = reply.delay or time.perf_counter() - reply.sent
                    reply.texts[choice["index"]] += choice["text"]
                if enough(reply):
                    break
        return reply

    async def client(self, tenant: str, pause: float) -> None:
        await asyncio.sleep(pause)  # so that they do not all come at once
        while True:
            await self.send(tenant, self.rng.choice(self.usual) | {"cache_salt": str(self.rng.random())})

    async def flood(self, make: Callable[[], dict], tokens_per_s: float) -> None:
        async with asyncio.TaskGroup() as requests:
            for sent in itertools.count():
                requests.create_task(self.send("flood", body := make()))
                asked = len(body["prompt"].split()) + body.get("n", 1) * body["max_tokens"]
                await asyncio.sleep(asked / tokens_per_s * (sent >= 3))

    def start(self, tasks: asyncio.TaskGroup, tenant: str) -> list[asyncio.Task]:
        """Clients for half of the slots."""
        return [tasks.create_task(self.client(tenant, 2 * at / SLOTS)) for at in range(SLOTS // 2)]

    async def watch(self, seconds: float) -> tuple[float, dict[str, float]]:
        """The calm tenant's median time to first token, and each tenant's generated tokens a second."""

        def generated(tenant: str) -> float:
            name = f'kserve_llm_tenant_generated_tokens_total{{model_name="{self.server.name}",tenant="{tenant}"'
            return self.server.metric(name)

        await asyncio.sleep(1.5)
        start, before = time.perf_counter(), {each: generated(each) for each in ("calm", "flood")}
        await asyncio.sleep(seconds)
        while len(sent := [each for each in self.replies["calm"] if each.sent > start]) < 3:
            await asyncio.sleep(0.1)
        speeds = {each: (generated(each) - count) / (time.perf_counter() - start) for each, count in before.items()}
        while not all(each.delay for each in sent):
            await asyncio.sleep(0.05)
        return statistics.median(each.delay for each in sent), speeds

    async def stop(self, tasks: list[asyncio.Task]) -> None:
        for task in tasks:
            task.cancel()
        await asyncio.to_thread(wait_for, lambda: not self.server.metric("kserve_llm_tenant_sequences"), "quiet")

    async def count_differences(self) -> tuple[int, int]:
        """Of the replies so far, as far as each came: those that differ from their solo runs, and all."""
        same = defaultdict[str, list[Reply]](list)
        for reply in self.replies.pop("calm") + self.replies.pop("flood"):
            if reply.texts:
                same[json.dumps(reply.body | {"cache_salt": None})].append(reply)
        differing = 0
        for replies in same.values():
            body = replies[0].body | {"n": 1 + max(max(each.texts) for each in replies)}
            solo = await self.send("solo", body, lambda solo, replies=replies: all(map(solo.covers, replies)))
            differing += sum(not solo.covers(each) for each in replies)
        return differing, sum(map(len, same.values()))


async def under_floods(server: Server, names: list[str], seconds: float) -> bool:
    connector, timeout = aiohttp.TCPConnector(limit=0, force_close=True), aiohttp.ClientTimeout(total=900)
    async with aiohttp.ClientSession(server.url, connector=connector, timeout=timeout, read_bufsize=2**24) as session:
        clients = Clients(server, session)
        kinds, holds = floods(clients.rng), True
        async with asyncio.TaskGroup() as tasks:
            running = clients.start(tasks, "calm") + clients.start(tasks, "flood")
            usual_delay, usual = await clients.watch(2 * seconds)
            await clients.stop(running)
        capacity = sum(usual.values()) * (PROMPT + REPLY) / REPLY
        print(f"half each: first token {1e3 * usual_delay:.0f} ms, {usual['calm']:.0f} tokens a second", flush=True)
        for name in names:
            await clients.send("flood", kinds[name]() | {"n": 1, "max_tokens": 1})  # caches the text, or compiles
            async with asyncio.TaskGroup() as tasks:
                running = [tasks.create_task(clients.flood(kinds[name], OVERLOAD * capacity))]
                running += clients.start(tasks, "calm")
                delay, _ = await clients.watch(seconds)
                running += clients.start(tasks, "calm")
                _, speeds = await clients.watch(seconds / 2)
                await clients.stop(running)
            ratio, share = delay / usual_delay, speeds["calm"] / sum(speeds.values())
            first = f"first token {1e3 * delay:.0f} ms ({ratio:.2f} times)"
            print(f"{name}: {first}, {speeds['calm']:.0f} tokens a second ({share:.0%} of all)", flush=True)
            holds &= ratio <= MOST_DELAY and share >= LEAST_SHARE
        differing, count = await clients.count_differences()
    print(f"{differing} of {count} replies differ from their solo runs")
    return holds and not differing


def beside(checkout: Path, model: str, flags: list[object], rounds: int) -> bool:
    if not any(checkout.glob("kserve_llm/kernels/cpu/*.so")):
        raise SystemExit(f"{checkout} has no built kernels: run `python setup.py build_ext --inplace` there")
    places = {"before": {"cwd": checkout, "env": {"PYTHONPATH": str(checkout)}}, "now": {}}
    speeds, rng = defaultdict[str, list[float]](list), random.Random(0)
    with contextlib.ExitStack() as stack:
        running = {name: stack.enter_context(servers.ours(*flags, model=model, **at)) for name, at in places.items()}
        for turn in range(rounds):
            bodies = [request(rng, tokens=rng.randint(16, 160)) for _ in range(6 * SLOTS)]
            for name in sorted(running, reverse=turn % 2 == 1):
                speeds[name].append(asyncio.run(load.drive(running[name].url, 4 * SLOTS, bodies))["tokens_per_s"])
    ratio = statistics.median(speeds["now"]) / statistics.median(speeds["before"])
    print(f"{4 * SLOTS} clients on {SLOTS} slots: {dict(speeds)} tokens a second; now is {ratio:.3f} of before")
    return ratio >= 1 - MOST_COST


def main() -> None:
    names = [*floods(random.Random(0))]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--seconds", type=float, default=6, help="for which each flood's first tokens are timed")
    parser.add_argument("--floods", nargs="+", choices=names, default=names)
    parser.add_argument("--before", metavar="CHECKOUT", type=Path)
    parser.add_argument("--rounds", type=int, default=2)
    args, flags = parser.parse_known_args()
    flags = ["--max_num_seqs", SLOTS, "--kv_cache_size", "256Mi", *flags]
    if args.before:
        raise SystemExit(not beside(args.before.resolve(), args.model, flags, args.rounds))
    with tempfile.TemporaryDirectory() as folder:
        tenants = {name: {"keys": name} for name in ("calm", "flood", "solo")}
        (file := Path(folder, "tenants.json")).write_text(json.dumps({"tenants": tenants}))
        with servers.ours(*flags, "--tenants_file", file, model=args.model) as server:
            raise SystemExit(not asyncio.run(under_floods(server, args.floods, args.seconds)))


if __name__ == "__main__":
    main()
