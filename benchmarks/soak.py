"""Everything at once, for a long time, against a server that this starts. It exits with 1 if a promise breaks.

python -m benchmarks.soak [--minutes 20]

The model is tiny, so that the time goes into requests. Its cache and its room for adapters are far too small.
One tenant sends the usual mix, one goes through support/faults.py, and a third asks for one token at a time.
"""

import argparse
import asyncio
import itertools
import json
import os
import random
import re
import resource
import statistics
import tempfile
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path

import aiohttp
import psutil

from benchmarks.support import servers
from benchmarks.support.faults import CONNECTIONS, DESCRIPTORS, TWINS, Faults
from benchmarks.support.traffic import BAD_BODIES, Case, random_case
from kserve_llm.system.hardware import REST, raise_descriptor_limit
from tests.support.adapters import save_adapter, save_variant
from tests.support.server import Server, wait_for
from tests.support.tiny import save_tiny_model

SEATS, QUEUE, AT_ONCE, CLIENTS, REPLAYS = 8, 320, 32, 10, 400
ADAPTERS = [f"adapter{number}" for number in range(12)]


class Soak:
    def __init__(self, server: Server, session: aiohttp.ClientSession, folder: Path, seed: int) -> None:
        self.server, self.session, self.rng = server, session, random.Random(seed)
        self.folder, self.fault = folder, ""
        self.ids, self.accepted = itertools.count(), set()
        self.counts, self.faults = Counter(), Counter()
        self.kept: list[tuple[Case, list[str]]] = []
        self.probes, self.waits, self.lengths = [], defaultdict(float), defaultdict(list)

    async def send(self, case: Case, pause: float = 0) -> list[str] | None:
        """Each choice's text, or None if it was told to try again."""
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
        while self.going:
            await work()
            await self.rest(pause)

    async def rest(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while self.going and (left := end - time.monotonic()) > 0:
            await asyncio.sleep(min(left, 0.5))

    async def burst(self) -> None:
        await asyncio.gather(*(self.request() for _ in range(10 * AT_ONCE)))

    async def stall(self) -> None:
        """A client that asks for megabytes and reads none of them."""
        body = {"prompt": "a", "n": 4, "max_tokens": 1500, "ignore_eos": True, "logprobs": 20, "stream": True}
        async with self.session.post("/v1/completions", json=body):
            await self.rest(15)
        self.counts["never read"] += 1

    async def probe(self) -> None:
        for path in ("/v2/health/live", "/v2/health/ready", "/metrics"):
            start = time.monotonic()
            async with self.session.get(path) as response:
                self.faults[f"{path} failed"] += response.status != 200
            self.probes.append(time.monotonic() - start)

    async def newcomer(self) -> None:
        """One token for a tenant that holds nothing."""
        start, during = time.monotonic(), self.fault
        body = {"prompt": "hello", "max_tokens": 1}
        async with self.session.post("/v1/completions", json=body, headers={"x-api-key": "newcomer"}) as response:
            self.faults[f"a newcomer got {response.status} during {during}"] += response.status != 200
        self.waits[during] = max(self.waits[during], time.monotonic() - start)

    async def rotate(self) -> None:
        """Changes a key that nobody uses, which must disturb nobody."""
        write_tenants(self.folder, f"spare-{next(self.ids)}")

    async def do_harm(self, faults: Faults) -> None:
        """Every fault in turn, in whole rounds, until the half's time is up."""
        while self.going:
            for fault in faults.all():
                self.fault, start = fault.__name__, time.monotonic()
                try:
                    await asyncio.wait_for(fault(), 600)
                except (AssertionError, aiohttp.ClientError, TimeoutError) as error:
                    self.faults[f"{self.fault}: {error!r}"[:300]] += 1
                self.lengths[self.fault].append(time.monotonic() - start)
            self.going = time.monotonic() < self.end

    async def half(self, faults: Faults, seconds: float) -> float:
        """The server's anonymous memory in MB, once it has come to rest."""
        self.end, self.going = time.monotonic() + seconds, True
        others = [(self.burst, 10), (self.stall, 15), (self.probe, 0.5), (self.newcomer, 0.1), (self.rotate, 3)]
        repeated = (self.repeat(*each) for each in [(self.request, 0.01)] * CLIENTS + others)
        await asyncio.gather(self.do_harm(faults), *repeated)
        busy = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")
        wait_for(lambda: not any(map(self.server.metric, (*busy, "kserve_llm_tenant_sequences"))), "all to be free")
        await asyncio.sleep(REST + 2)
        web = psutil.Process(self.server.process.pid)
        processes = [web, *web.children(recursive=True)]
        self.faults["ended children are kept"] += sum(each.status() == psutil.STATUS_ZOMBIE for each in processes)
        # Not PSS, which falls when another program maps the same libraries, and so could hide growth.
        sizes = [round((each.rss - each.shared) / 1e6, 1) for each in map(psutil.Process.memory_info, processes)]
        print(
            f"A half has ended with {sizes} MB, by process. Faults so far: {dict(+self.faults) or 'none'}", flush=True
        )
        return round(sum(sizes), 1)

    async def run(self, faults: Faults, seconds: float) -> None:
        for _ in range(3):  # fills the cache of grammars, which a short first half would leave to the second
            await asyncio.gather(faults.slow_masks(), faults.swelling_regexes())
        middle, end = await self.half(faults, seconds / 2), await self.half(faults, seconds / 2)
        self.faults["memory grew by 1% or more"] += end >= 1.01 * middle
        for case, texts in self.kept:
            self.faults["a reply differs from its solo run"] += await self.send(case) != texts
        await asyncio.sleep(1)
        logged = Counter(re.findall(r"soak-\d+", log := self.server.log()))
        times = Counter(map(logged.get, self.accepted))
        dropped = self.server.metric("kserve_llm_dropped_log_lines_total")
        self.faults["a request was logged twice"] += bool(times.keys() - {None, 1})
        self.faults["more lines are missing than were counted"] += times[None] > dropped
        self.faults["nothing was preempted"] += not self.server.metric("kserve_llm_preemptions_total")
        self.faults["the log has a traceback"] += log.count("Traceback")
        self.faults["a probe took more than 5 s"] += sum(seconds > 5 for seconds in self.probes)
        self.faults["a newcomer waited more than 5 s"] += sum(seconds > 5 for seconds in self.waits.values())
        for name, lengths in self.lengths.items():
            wait = f"a newcomer waited at most {self.waits[name] * 1e3:.0f} ms"
            print(f"{name}: {len(lengths)} times, of {statistics.mean(lengths):.1f} s; {wait}")
        print(f"Requests: {dict(self.counts)}; {len(self.kept)} replayed alone")
        print(f"Preemptions: {self.server.metric('kserve_llm_preemptions_total'):.0f}; lines dropped: {dropped:.0f}")
        print(f"Memory at rest: {middle} MB after the first half, {end} MB after the second")
        print(f"Probes: {len(self.probes)}, the slowest {max(self.probes) * 1e3:.0f} ms")


async def _one_line(response: aiohttp.ClientResponse):
    yield b"data: " + await response.read()


def write_tenants(folder: Path, spare_key: str) -> Path:
    tenants = {
        "usual": {"keys": ["usual", spare_key], "max_concurrent_requests": AT_ONCE},
        "newcomer": {"keys": ["newcomer"]},
        "hostile": {"keys": ["hostile"], "manage_adapters": True},
    }
    (folder / "next").write_text(json.dumps({"tenants": tenants}))
    return (folder / "next").replace(folder / "tenants.json")


def copy_log(pipe: int, file: Path, reading: threading.Event) -> None:
    with open(file, "ab", buffering=0) as log:
        while reading.wait() and (data := os.read(pipe, 2**16)):
            log.write(data)


async def soak(server: Server, folder: Path, reading: threading.Event, seconds: float, seed: int) -> Counter:
    def session(key: str) -> aiohttp.ClientSession:
        # The server closes idle connections when it has too many, and a POST is not sent again.
        connector, timeout = aiohttp.TCPConnector(limit=0, force_close=True), aiohttp.ClientTimeout(total=600)
        return aiohttp.ClientSession(server.url, connector=connector, timeout=timeout, headers={"x-api-key": key})

    async with session("usual") as usual, session("hostile") as hostile:
        run = Soak(server, usual, folder, seed)
        await run.run(Faults(server, hostile, random.Random(seed), folder / "adapters", reading), seconds)
    return +run.faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    raise_descriptor_limit()
    with tempfile.TemporaryDirectory() as name:
        folder, (pipe, stderr), reading = Path(name), os.pipe(), threading.Event()
        model = save_tiny_model(folder / "model", max_position_embeddings=32768)
        first = save_adapter(model, (adapters := folder / "adapters") / ADAPTERS[0])
        for seed, name in [*enumerate(ADAPTERS[1:]), *((99, twin) for twin in TWINS)]:
            save_variant(first, adapters / name, seed)
        flags = ["--max_num_seqs", SEATS, "--max_queue", QUEUE, "--kv_cache_size", "18Mi", "--client_timeout", 5]
        flags += ["--adapter_dir", adapters, "--max_adapters", 4, "--enable_adapter_routes", "--threads", 1]
        flags += ["--tenants_file", write_tenants(folder, "spare"), "--max_connections", CONNECTIONS, "--log_text"]
        reading.set()
        with servers.ours(*flags, "--response_store_size", "256Ki", model=model, stderr=stderr, wait=False) as server:
            threading.Thread(target=copy_log, args=(pipe, server.log_file, reading), daemon=True).start()
            wait_for(lambda: server.answers("/v2/health/ready"), "readiness", seconds=400)
            resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))
            faults = asyncio.run(soak(server, folder, reading, 60 * args.minutes, args.seed))
    print(f"Faults: {dict(faults) or 'none'}")
    raise SystemExit(bool(faults))


if __name__ == "__main__":
    main()
