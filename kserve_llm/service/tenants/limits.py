"""A tenant's limits on concurrent requests and on tokens a minute. They count over all of this server's models."""

import math
import time
from collections.abc import Callable

from kserve_llm.errors import InvalidRequest, RateLimited
from kserve_llm.tenant import Tenant

HEADERS = [f"x-ratelimit-{part}-{unit}" for unit in ("requests", "tokens") for part in ("limit", "remaining", "reset")]


class Limiter:
    """One tenant's requests in flight, and its bucket of tokens.

    A reply's length is not known ahead, and none is cut short, so the bucket may go into debt. New requests then wait
    until that is paid, which holds the tenant to its rate over time.
    """

    def __init__(self, tenant: Tenant, clock: Callable[[], float] = time.monotonic) -> None:
        self.tenant, self._clock = tenant, clock
        self.requests, self._spent, self._refilled = 0, 0.0, clock()

    def enter(self) -> None:
        if (most := self.tenant.max_concurrent_requests) and self.requests >= most:
            problem = f"may have {most} requests at once (max_concurrent_requests in --tenants_file); try again"
            raise RateLimited(f"the tenant {self.tenant.name} {problem}")
        self.requests += 1

    def leave(self) -> None:
        self.requests -= 1

    def require(self, tokens: int) -> None:
        if not (rate := self.tenant.tokens_per_minute):
            return
        limit = f"the tenant {self.tenant.name} may use {rate} tokens a minute (tokens_per_minute in --tenants_file)"
        if tokens > rate:  # no wait would help
            raise InvalidRequest(f"has {tokens} tokens, but {limit}", field="prompt")
        if (lacking := tokens - self._left(rate)) > 0:
            seconds = math.ceil(60 * lacking / rate)
            raise RateLimited(f"{limit}; try again in {seconds} s", retry_after=seconds)

    def spend(self, tokens: int) -> None:
        if rate := self.tenant.tokens_per_minute:
            self._spent = rate - self._left(rate) + tokens

    def headers(self) -> dict[str, str]:
        """OpenAI's, for the limits that the tenant has."""
        values: list[object] = [None] * len(HEADERS)
        if most := self.tenant.max_concurrent_requests:
            values[:3] = most, max(0, most - self.requests), "1s" if self.requests >= most else "0s"
        if rate := self.tenant.tokens_per_minute:
            values[3:] = rate, max(0, int(self._left(rate))), f"{math.ceil(60 * self._spent / rate)}s"
        return {name: str(value) for name, value in zip(HEADERS, values, strict=True) if value is not None}

    def _left(self, rate: int) -> float:
        now = self._clock()
        self._spent, self._refilled = max(0.0, self._spent - (now - self._refilled) * rate / 60), now
        return rate - self._spent


_LIMITERS: dict[str, Limiter] = {}  # by name, so that a new key or a new file forgives nothing


def limiter_of(tenant: Tenant) -> Limiter:
    if tenant.name not in _LIMITERS:
        _LIMITERS[tenant.name] = Limiter(tenant)
    return _LIMITERS[tenant.name]


def holds_its_share(tenant: Tenant, requests: int) -> bool:
    """Of so many requests at once, divided evenly between it and the other tenants that have any."""
    own = limiter_of(tenant)
    return own.requests >= requests // (1 + sum(each.requests > 0 for each in _LIMITERS.values() if each is not own))
