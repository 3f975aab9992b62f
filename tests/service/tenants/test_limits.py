"""The bucket of tokens, on a clock of the test's own, and each tenant's room in the queue."""

import random
from types import SimpleNamespace

import pytest

from kserve_llm.errors import RateLimited
from kserve_llm.service.tenants.accounts import Accounts
from kserve_llm.service.tenants.limits import Limiter
from kserve_llm.tenant import Tenant


@pytest.mark.parametrize("seed", range(5))
def test_a_client_that_waits_as_it_is_told_gets_in_and_keeps_to_its_rate(seed):
    rng, clock, used = random.Random(seed), SimpleNamespace(now=0.0), 0
    limiter = Limiter(Tenant("eager", tokens_per_minute=1000), lambda: clock.now)
    for _ in range(500):
        prompt, reply = rng.randint(1, 900), rng.randint(0, 2000)
        try:
            limiter.require(prompt)
        except RateLimited as error:
            clock.now += error.retry_after
            limiter.require(prompt)
        assert used + prompt <= 1000 * (1 + clock.now / 60) + 1e-6
        limiter.spend(prompt + reply)
        used += prompt + reply
    assert used >= 0.98 * 1000 * clock.now / 60


def test_an_idle_tenant_saves_up_one_minute_at_most():
    clock = SimpleNamespace(now=0.0)
    limiter = Limiter(Tenant("idle", tokens_per_minute=600), lambda: clock.now)
    clock.now = 3600
    limiter.spend(100)
    expected = {"limit": "600", "remaining": "500", "reset": "10s"}
    assert limiter.headers() == {f"x-ratelimit-{part}-tokens": value for part, value in expected.items()}


def test_a_full_queue_still_gives_each_tenant_its_share_by_weight():
    accounts, heavy, light = Accounts("queue-test"), Tenant("heavy", weight=3), Tenant("light")
    assert (accounts.has_room(light, 100, 100), accounts.has_room(light, 101, 100)) == (True, False)
    accounts.of(light).sequences, accounts.of(heavy).sequences = 100, 1
    assert not accounts.has_room(light, 1, 100)
    assert (accounts.has_room(heavy, 74, 100), accounts.has_room(heavy, 75, 100)) == (True, False)
