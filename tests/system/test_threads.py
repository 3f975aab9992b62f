"""Blocking work, off the event loop."""

import asyncio
import threading

import pytest

from kserve_llm.errors import InvalidRequest, Overloaded
from kserve_llm.system.threads import Pool, SingleFlight, Turns
from kserve_llm.tenant import CALLER, Tenant


async def test_huge_work_waits_for_its_like_even_when_abandoned_and_holds_up_nothing_else():
    pool, started, release = Pool("test", inline=1, huge=10), threading.Event(), threading.Event()
    first = asyncio.create_task(pool.run(lambda: started.set() or release.wait(60), size=11))
    second = asyncio.create_task(pool.run(release.is_set, size=11))
    await asyncio.to_thread(started.wait)
    first.cancel()
    assert await pool.run(threading.get_ident, size=1) == threading.get_ident()
    assert await pool.run(threading.get_ident, size=10) != threading.get_ident()
    release.set()
    assert await second


async def test_those_who_share_failed_work_get_an_error_each():
    flights, runs = SingleFlight(1, "thing may run"), []

    async def work():
        runs.append(1)
        raise InvalidRequest("is wrong", field="a")

    first, second, third = await asyncio.gather(*(flights.run(key, work) for key in "aab"), return_exceptions=True)
    assert (runs, str(first), str(second), type(third)) == ([1], "`a` is wrong", "`a` is wrong", Overloaded)
    assert first is not second
    with pytest.raises(InvalidRequest):
        await flights.run("b", work)
    assert not flights.tasks
    assert not flights.waiters


async def test_work_that_has_ended_answers_nobody_who_comes_after_it():
    """Its answer may be that it gave up, because all who waited had left."""
    flights, release = SingleFlight(), asyncio.Event()

    async def first():
        await release.wait()
        return "first"

    async def second():
        return "second"

    async def late():
        await release.wait()  # it wakes just after `first` has ended
        return await flights.run("key", second)

    early = asyncio.create_task(flights.run("key", first))
    for _ in range(3):
        await asyncio.sleep(0)
    asyncio.get_running_loop().call_later(0.01, release.set)
    assert (await late(), await early) == ("second", "first")
    assert not flights.tasks


async def test_tenants_take_turns_on_a_pool():
    pool, order, release = Pool("test"), [], threading.Event()

    async def work(tenant):
        CALLER.set(Tenant(tenant))
        await pool.run(lambda: release.wait(60) and order.append(tenant))

    tasks = [asyncio.create_task(work(tenant)) for tenant in ["flood"] * 20 + ["other"]]
    await asyncio.sleep(0)
    release.set()
    await asyncio.gather(*tasks)
    assert order.index("other") == 1


async def test_a_tenant_that_fills_a_line_of_slow_work_delays_another_by_one_turn():
    flights, turns, order = SingleFlight(20, "things may wait"), Turns(2), []

    async def ask(tenant, key):
        async def work():
            async with turns.take():
                order.append(tenant)
                await asyncio.sleep(0)

        CALLER.set(Tenant(tenant))
        await flights.run(key, work)

    asked = (ask(tenant, key) for key, tenant in enumerate(["flood"] * 21 + ["other"]))
    outcomes = await asyncio.gather(*asked, return_exceptions=True)
    assert (order.index("other"), type(outcomes[20]), outcomes[21]) == (2, Overloaded, None)
