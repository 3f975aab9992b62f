"""The policy, against an engine that only records what it is told."""

import asyncio
import random

import pytest

from kserve_llm.errors import InvalidRequest, Unavailable
from kserve_llm.service.adapters.residency import Residency
from kserve_llm.tenant import CALLER, Tenant
from kserve_llm.types import AdapterLoaded, AdapterPart, AdapterSpec, LoadAdapter


class Bench:
    def __init__(self, max_count, max_bytes=1000):
        self.loading, self.resident, self.loads = [], {}, []
        self.residency = Residency(self.send, max_count)
        self.residency.max_bytes = max_bytes

    def send(self, command):
        if isinstance(command, LoadAdapter):
            assert command.spec.key not in (*self.loading, *self.resident)
            self.loading.append(command.spec.key)
            self.loads.append(command.spec.key)
        else:
            del self.resident[command.key]

    async def ask(self, key, size=10):
        task = asyncio.create_task(self.residency.acquire(AdapterSpec(key, ()), key, size))
        await asyncio.sleep(0)
        return task

    async def finish(self, key, size=10, error=None):
        self.loading.remove(key)
        if error is None:
            self.resident[key] = size
        self.residency.on_loaded(AdapterLoaded(key, size, error))
        await asyncio.sleep(0)

    async def hold(self, key, size=10):
        task = await self.ask(key, size)
        if key in self.loading:
            await self.finish(key, size)
        assert task.done()
        return task.result()


async def test_simultaneous_requests_load_once():
    bench = Bench(2)
    tasks = [await bench.ask("a") for _ in range(5)]
    assert not any(task.done() for task in tasks)
    await bench.finish("a")
    assert [task.result().key for task in tasks] == ["a"] * 5
    assert bench.loads == ["a"]


@pytest.mark.parametrize(("max_count", "max_bytes"), [(3, 1000), (100, 35)])
async def test_the_longest_unused_leaves_first(max_count, max_bytes):
    bench = Bench(max_count, max_bytes)
    await bench.hold("in use")
    for key in "abac":
        (await bench.hold(key)).release()
    assert bench.resident.keys() == {"in use", "a", "c"}


async def test_busy_adapters_cannot_starve_another():
    bench = Bench(2)
    first, _ = await bench.hold("a"), await bench.hold("b")
    waiter, overtaker = await bench.ask("c"), await bench.ask("a")
    assert not overtaker.done()
    other = await bench.hold("b")  # nobody waits for this one's place
    first.release()
    await bench.finish("c")
    assert waiter.done()
    assert not overtaker.done()
    other.release()
    waiter.result().release()
    await bench.finish("a")
    assert overtaker.done()


async def test_small_adapters_cannot_starve_a_large_one():
    bench = Bench(100, 100)
    held = await bench.hold("a", 50)
    large, small = await bench.ask("large", 90), await bench.ask("small", 10)
    assert not bench.loading
    held.release()
    assert bench.loading == ["large", "small"]
    await bench.finish("large", 90)
    await bench.finish("small")
    assert large.done()
    assert small.done()


async def test_a_cancelled_waiter_holds_up_nobody():
    bench = Bench(1)
    await bench.hold("a")
    waiter, behind = await bench.ask("b"), await bench.ask("a")
    waiter.cancel()
    assert (await behind).key == "a"
    assert bench.loads == ["a"]


async def test_an_unloaded_adapter_leaves_with_its_last_request():
    bench = Bench(2)
    lease = await bench.hold("a")
    bench.residency.unload("a")
    assert "a" in bench.resident
    lease.release()
    assert not bench.resident


async def test_a_low_estimate_is_made_good():
    bench = Bench(100, 100)
    (await bench.hold("a", 60)).release()
    fits, too_large = await bench.ask("b"), await bench.ask("c")
    await bench.finish("b", 70)
    await bench.finish("c", 101)
    assert bench.resident.keys() == {fits.result().key}
    with pytest.raises(InvalidRequest, match="--adapter_memory"):
        too_large.result()


async def test_a_dead_engine_fails_every_waiter():
    bench = Bench(1)
    tasks = [await bench.ask("loading"), await bench.ask("waiting")]
    bench.residency.fail(Unavailable("the engine died"))
    for task in [*tasks, await bench.ask("late")]:
        with pytest.raises(Unavailable):
            await task


@pytest.mark.parametrize("seed", range(20))
async def test_any_order_of_events_keeps_the_limits_and_serves_everyone(seed):
    generator, bench, tasks = random.Random(seed), Bench(3, 100), []
    sizes = {key: generator.randint(5, 100) for key in "abcdefg"}

    def end(task):
        tasks.remove(task)
        if not task.cancel() and task.exception() is None:
            task.result().release()

    for _ in range(300):
        key, chance = generator.choice([*sizes]), generator.random()
        if chance < 0.35:
            tasks.append(await bench.ask(key, sizes[key]))
        elif chance < 0.6 and bench.loading:
            key = generator.choice(bench.loading)
            await bench.finish(key, sizes[key], "damaged" if chance < 0.38 else None)
        elif chance < 0.95 and tasks:
            end(generator.choice(tasks))
        else:
            bench.residency.unload(key)
        held = [*bench.loading, *bench.resident]
        assert len(held) <= 3
        assert sum(sizes[key] for key in held) <= 100
        assert all(task.result().key in bench.resident for task in tasks if task.done() and not task.exception())

    for _ in range(3 * len(tasks)):
        await asyncio.sleep(0)
        for key in [*bench.loading]:
            await bench.finish(key, sizes[key])
        for task in [task for task in tasks if task.done()]:
            end(task)
    assert not tasks


async def test_an_overwritten_folder_fails_no_request_for_another_with_the_same_bytes():
    sent = []
    residency = Residency(sent.append, 2)
    residency.max_bytes = 1000
    overwritten, sound = (AdapterSpec("same", (AdapterPart(folder, {}, "digest"),)) for folder in "ab")
    tasks = [asyncio.create_task(residency.acquire(spec, "name", 10)) for spec in (overwritten, sound, overwritten)]
    await asyncio.sleep(0)
    residency.on_loaded(AdapterLoaded("same", 0, "changed while it was read"))
    assert sent == [LoadAdapter(overwritten), LoadAdapter(sound)]
    residency.on_loaded(AdapterLoaded("same", 10))
    outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    assert [isinstance(each, InvalidRequest) for each in outcomes] == [True, False, True]


async def test_tenants_take_turns_at_the_room_for_adapters():
    bench, tasks = Bench(1), {}
    held = await bench.hold("held")
    for key in [*(f"flood {number}" for number in range(20)), "other"]:
        CALLER.set(Tenant(key.split()[0]))
        tasks[key] = await bench.ask(key)
    held.release()
    while bench.loading:
        await bench.finish(key := bench.loading[0])
        (await tasks.pop(key)).release()
    assert (bench.loads.index("other"), tasks) == (3, {})
