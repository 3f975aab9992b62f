"""Everything at once, for a long time, against a server that this starts. It exits with 1 if a promise breaks.

python -m benchmarks.soak [--minutes 20]

The model is tiny, so that the time goes into requests. Its cache and its room for adapters are far too small.
"""

import argparse
import asyncio
import itertools
import json
import random
import re
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp

from benchmarks.support import servers
from benchmarks.support.traffic import BAD_BODIES, Case, random_case
from tests.support.adapters import save_adapter, save_variant
from tests.support.server import Server, wait_for
from tests.support.tiny import save_tiny_model

SEATS, QUEUE, CLIENTS, REPLAYS = 8, 24, 10, 400
ADAPTERS = [f"adapter{number}" for number in range(12)]


class Soak:
    def __init__(self, server: Server, session: aiohttp.ClientSession, seconds: float, seed: int) -> None:
        self.server, self.session, self.rng = server, session, random.Random(seed)
        self.end = time.monotonic() + seconds
        self.ids, self.accepted = itertools.count(), set()
        self.counts, self.faults = Counter(), Counter()
        self.kept: list[tuple[Case, list[str]]] = []
        self.probes, self.memory = [], []

    async def send(self, case: Case, pause: float = 0) -> list[str] | None:
        """Each choice's text, or None if the queue was full."""
        request_id = f"soak-{next(self.ids)}"
        texts, ends = [""] * case.choices, Counter()
        async with self.session.post(case.path, json=case.body, headers={"X-Request-Id": request_id}) as response:
            if response.status == 429 and "Retry-After" in response.headers:
                self.counts["refused with 429"] += 1
                return None
            assert response.status == 200, f"{case.path} gave {response.status}: {await response.text()}"
            self.accepted.add(request_id)
            async for line in response.content if case.streamed else _one_line(response):
                assert not line.startswith(b"event: error"), f"{case.path} ended in an error"
                for index, text, last in case.read(json.loads(line[6:])) if line.startswith(b"data: {") else ():
                    assert not ends[index], f"{case.path} went on after its end"
                    texts[index] += text
                    ends[index] += last
                await asyncio.sleep(pause)
        assert ends == Counter(range(case.choices)), f"{case.path} did not end once"
        return texts

    async def request(self) -> None:
        case, habit = random_case(self.rng, ADAPTERS), self.rng.random()
        try:
            if habit < 0.05:
                async with self.session.post(case.path, data=self.rng.choice(BAD_BODIES)) as response:
                    assert 400 <= response.status < 500, f"bad input gave {response.status}"
                self.counts["bad input"] += 1
                return
            texts = await asyncio.wait_for(
                self.send(case, pause=0.005 * (habit > 0.97)), self.rng.uniform(0, 0.1) if habit < 0.15 else 300
            )
        except TimeoutError:
            (self.counts if habit < 0.15 else self.faults)["left before the end"] += 1
        except (AssertionError, aiohttp.ClientError) as fault:
            self.faults[repr(fault)[:300]] += 1
        else:
            if texts is not None:
                self.counts["completed"] += 1
                # Every completed request has the same chance to be replayed.
                if len(self.kept) < REPLAYS:
                    self.kept.append((case, texts))
                elif (place := self.rng.randrange(self.counts["completed"])) < REPLAYS:
                    self.kept[place] = case, texts

    async def repeat(self, work, pause: float) -> None:
        while time.monotonic() < self.end:
            await work()
            await asyncio.sleep(pause)

    async def burst(self) -> None:
        await asyncio.gather(*(self.request() for _ in range(10 * (SEATS + QUEUE))))

    async def stall(self) -> None:
        """A client that asks for megabytes and reads none of them."""
        body = {"prompt": "a", "n": 4, "max_tokens": 1500, "ignore_eos": True, "logprobs": 20, "stream": True}
        async with self.session.post("/v1/completions", json=body):
            await asyncio.sleep(15)
        self.counts["never read"] += 1

    async def probe(self) -> None:
        for path in ("/v2/health/live", "/v2/health/ready", "/metrics"):
            start = time.monotonic()
            async with self.session.get(path) as response:
                self.faults[f"{path} failed"] += response.status != 200
            self.probes.append(time.monotonic() - start)

    async def weigh(self) -> None:
        self.memory.append(await asyncio.to_thread(servers.memory_mb, self.server.process.pid))

    async def run(self) -> None:
        others = [(self.burst, 10), (self.stall, 15), (self.probe, 0.5), (self.weigh, 3)]
        await asyncio.gather(*(self.repeat(*each) for each in [(self.request, 0.01)] * CLIENTS + others))
        busy = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")
        wait_for(lambda: not any(map(self.server.metric, busy)), "every block to be free")
        for case, texts in self.kept:
            self.faults["a reply differs from its solo run"] += await self.send(case) != texts
        await asyncio.sleep(1)
        logged = Counter(re.findall(r"soak-\d+", log := self.server.log()))
        self.faults["a request was not logged exactly once"] += sum(logged[each] != 1 for each in self.accepted)
        self.faults["the log has a traceback"] += log.count("Traceback")
        self.faults["a probe took more than 5 s"] += sum(seconds > 5 for seconds in self.probes)
        quarter = len(self.memory) // 4
        early, late = statistics.median(self.memory[quarter : 2 * quarter]), statistics.median(self.memory[-quarter:])
        self.faults["memory grew by more than 3%"] += late > 1.03 * early
        print(f"Requests: {dict(self.counts)}; {len(self.kept)} replayed alone")
        print(f"Preemptions: {self.server.metric('kserve_llm_preemptions_total'):.0f}")
        print(f"Memory: {early:.0f} MB in the second quarter, {late:.0f} MB in the last")
        print(f"Probes: {len(self.probes)}, the slowest {max(self.probes) * 1e3:.0f} ms")


async def _one_line(response: aiohttp.ClientResponse):
    yield b"data: " + await response.read()


async def soak(server: Server, seconds: float, seed: int) -> Counter:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=600)
    async with aiohttp.ClientSession(server.url, connector=connector, timeout=timeout) as session:
        run = Soak(server, session, seconds, seed)
        await run.run()
    return +run.faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model, adapters = save_tiny_model(Path(folder, "model")), Path(folder, "adapters")
        first = save_adapter(model, adapters / ADAPTERS[0])
        for seed, name in enumerate(ADAPTERS[1:]):
            save_variant(first, adapters / name, seed)
        flags = ["--max_num_seqs", SEATS, "--max_queue", QUEUE, "--kv_cache_size", "1Mi", "--client_timeout", 5]
        with servers.ours(
            *flags, "--adapter_dir", adapters, "--max_adapters", 4, "--threads", 1, model=model
        ) as server:
            faults = asyncio.run(soak(server, 60 * args.minutes, args.seed))
    print(f"Faults: {dict(faults) or 'none'}")
    raise SystemExit(bool(faults))


if __name__ == "__main__":
    main()
