"""The worst that one client, or the machine, does to the soak's server. Each asserts what must hold for itself."""

import asyncio
import contextlib
import json
import random
import string
import subprocess
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import psutil

from tests.support.server import Server
from tests.support.tiny import WORDS

CONNECTIONS, LONGEST = 512, 32_000  # the server's limit, and tokens in a prompt
DESCRIPTORS = 3 * CONNECTIONS + 128  # the fewest with which the server keeps that limit
TWINS = ("overwritten", "twin")  # adapters with the same bytes
WEIGHTS = "adapter_model.safetensors"


@contextlib.contextmanager
def busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            yield
        finally:
            neighbour.kill()


def optional_properties(rng: random.Random) -> dict:
    names = ("".join(rng.choices(string.ascii_lowercase, k=8)) for _ in range(600))
    properties = {name: {"type": "boolean"} for name in names}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def swelling_regex(rng: random.Random) -> str:
    return "[a-z ]*[aeiou][a-z ]{20}" + "".join(rng.choices(string.ascii_uppercase, k=4))


@dataclass
class Faults:
    server: Server
    session: aiohttp.ClientSession  # with the hostile tenant's key
    rng: random.Random
    adapters: Path
    reading: threading.Event  # while it is set, the server's standard error is read

    def all(self) -> list:
        engine = [self.many_choices, self.full_cache, self.long_prompt_with_many_choices]
        grammars = [self.slow_masks, self.swelling_regexes, self.silent_compiler]
        host = [self.large_refusals, self.unread_log, self.neighbour, self.overwritten_adapter, self.many_connections]
        return engine + grammars + host

    async def post(self, body: dict) -> list[dict]:
        async with self.session.post("/v1/completions", json=body) as response:
            assert response.status == 200, f"{response.status}: {await response.text()}"
            return (await response.json())["choices"]

    async def complete(self, prompt: str = "a", **fields: object) -> list[dict]:
        choices = await self.post({"prompt": prompt, "max_tokens": 1} | fields)
        assert len(choices) == fields.get("n", 1), "choices are missing"
        return choices

    def words(self, count: int) -> str:
        return " ".join(self.rng.choices(WORDS, k=count))

    async def many_choices(self) -> None:
        await self.complete(n=64, max_tokens=30, ignore_eos=True)

    async def full_cache(self) -> None:
        await asyncio.gather(*(self.complete(self.words(9000), max_tokens=100, ignore_eos=True) for _ in range(5)))

    async def long_prompt_with_many_choices(self) -> None:
        await self.complete("hello " * (LONGEST - 2), n=256)

    async def slow_masks(self) -> None:
        await self.complete(n=8, max_tokens=60, guided_json=optional_properties(self.rng))

    async def swelling_regexes(self) -> None:
        for _ in range(6):
            patterns = (swelling_regex(self.rng) for _ in range(4))
            await asyncio.gather(*(self.complete(max_tokens=100, guided_regex=each) for each in patterns))

    async def silent_compiler(self) -> None:
        await self.complete(guided_regex=f"a{self.rng.getrandbits(64)}")
        children = psutil.Process(self.server.process.pid).children()
        commands = {each: each.as_dict(["cmdline"])["cmdline"] or () for each in children}  # one that ended has none
        (compiler,) = [each for each in children if "kserve_llm.service.constraints.worker" in commands[each]]
        compiler.suspend()
        try:
            await asyncio.wait_for(self.complete(guided_regex=f"a{self.rng.getrandbits(64)}"), 120)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                compiler.resume()

    async def large_refusals(self) -> None:
        text = "word " * 1_400_000
        for body in [{"prompt": text}, {"prompt": text, "top_p": 7}, {"prompt": text * 2}, {"prompt": [9] * 900_000}]:
            async with self.session.post("/v1/completions", data=json.dumps(body)) as response:
                assert response.status in (400, 413), f"a large request gave {response.status}"

    async def unread_log(self) -> None:
        """The server logs prompts."""
        dropped = "kserve_llm_dropped_log_lines_total"
        before = await asyncio.to_thread(self.server.metric, dropped)
        self.reading.clear()
        try:
            body = {"prompt": ["<|assistant|>" * 2000] * 8, "max_tokens": 1}  # a line of 200 kB, from few tokens
            for _ in range(10):
                await asyncio.gather(*(self.post(body) for _ in range(4)))
                if await asyncio.to_thread(self.server.metric, dropped) > before:
                    return
            raise AssertionError("no dropped line was counted")
        finally:
            self.reading.set()

    async def neighbour(self) -> None:
        with busy_core():
            await self.complete(max_tokens=200, ignore_eos=True)

    async def overwritten_adapter(self) -> None:
        file, greedy = self.adapters / TWINS[0] / WEIGHTS, {"max_tokens": 4, "temperature": 0}
        sound, expected = file.read_bytes(), await self.complete(model=TWINS[1], **greedy)

        async def overwrite(pause: float) -> None:
            await asyncio.sleep(pause)
            file.write_bytes(sound[:-4] + bytes(4))

        for _ in range(8):
            for name in TWINS:
                async with self.session.post(f"/v2/repository/models/{name}/unload") as response:
                    assert response.status == 200, await response.text()
            first = asyncio.create_task(self.complete(model=TWINS[0]))  # it may well be refused
            second = asyncio.create_task(self.complete(model=TWINS[1], **greedy))
            await asyncio.gather(first, second, overwrite(self.rng.uniform(0, 0.05)), return_exceptions=True)
            file.write_bytes(sound)
            assert second.result() == expected, "the twin's reply changed"

    async def many_connections(self) -> None:
        """As many as the limit never send their bodies, and then more than the server has descriptors send nothing."""
        host, port = self.server.url.removeprefix("http://").split(":")
        key = self.session.headers["x-api-key"]
        head = f"POST /generate HTTP/1.1\r\nHost: a\r\nX-API-Key: {key}\r\nContent-Length: 9\r\n\r\n".encode()
        for count, sent in ((CONNECTIONS + 64, head), (DESCRIPTORS + 64, b"")):
            opened = [await asyncio.open_connection(host, port) for _ in range(count)]
            for _, writer in opened:
                writer.write(sent)
            reads = [asyncio.create_task(reader.read(100)) for reader, _ in opened]
            answer = await next(asyncio.as_completed(reads))
            for read, (_, writer) in zip(reads, opened, strict=True):
                read.cancel()
                writer.close()
            assert answer.startswith(b"HTTP/1.1 503"), f"past the limit on connections came {answer!r}"
            await asyncio.sleep(0.5)
