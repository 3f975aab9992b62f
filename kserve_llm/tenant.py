"""Whom a request is for, and what they may do."""

from contextvars import ContextVar
from dataclasses import dataclass
from fnmatch import fnmatchcase

from kserve_llm.errors import Forbidden, InvalidRequest
from kserve_llm.types import Share

PRIORITY_RANGE = 10  # each way from 0. The scheduler tells no more apart


@dataclass(frozen=True, slots=True)
class Tenant:
    """A tenant's rights and limits. The defaults are those of a key with no tenant, and of a server with no keys."""

    name: str = "default"
    weight: float = 1.0
    min_priority: int = 0  # the lower, the more urgent
    max_concurrent_requests: int | None = None
    tokens_per_minute: int | None = None
    adapters: tuple[str, ...] | None = None  # patterns of names. None allows all
    manage_adapters: bool = True
    cache_group: str | None = None

    def may_use(self, adapter: str) -> bool:
        return self.adapters is None or any(fnmatchcase(adapter, pattern) for pattern in self.adapters)

    def require_manager(self) -> None:
        if not self.manage_adapters:
            raise Forbidden(f"the tenant {self.name} may not load or unload (manage_adapters in --tenants_file)")

    def share(self, priority: int) -> Share:
        if not self.min_priority <= priority <= PRIORITY_RANGE:
            why = " (min_priority in --tenants_file)" if priority < self.min_priority else ""
            problem = f"must be from {self.min_priority}{why} to {PRIORITY_RANGE}, got {priority}"
            raise InvalidRequest(problem, field="priority")
        return Share(self.name, self.weight, priority)

    def salted(self, cache_salt: str | None) -> str:
        """A group's name has no slash, so no salt leads into another group."""
        return f"{self.cache_group or self.name}/{cache_salt or ''}"


DEFAULT_TENANT = Tenant()
# Set where a request's key is checked. The tasks that serve the request inherit it, but threads do not.
CALLER = ContextVar("caller", default=DEFAULT_TENANT)
