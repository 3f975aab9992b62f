"""What each tenant takes of one model: its places in the queue, and its tokens, as Prometheus series."""

from prometheus_client import Counter, Gauge

from kserve_llm.errors import Overloaded, RateLimited, RequestError
from kserve_llm.service.tenants.limits import limiter_of
from kserve_llm.tenant import DEFAULT_TENANT, Tenant

_LABELS = ["model_name", "tenant"]
_PROMPT = Counter("kserve_llm_tenant_prompt_tokens", "Tokens in a tenant's accepted prompts.", _LABELS)
_CACHED = Counter("kserve_llm_tenant_cached_tokens", "Of those, the tokens that came from the cache.", _LABELS)
_GENERATED = Counter("kserve_llm_tenant_generated_tokens", "Tokens in a tenant's replies.", _LABELS)
_SEQUENCES = Gauge("kserve_llm_tenant_sequences", "A tenant's sequences that run or wait.", _LABELS)
_ERRORS = Counter("kserve_llm_tenant_errors", "A tenant's refused or failed requests.", [*_LABELS, "error_type"])


class Account:
    """One tenant's use of one model."""

    def __init__(self, model: str, tenant: Tenant) -> None:
        self.limiter, self.sequences, self._labels = limiter_of(tenant), 0, (model, tenant.name)
        self._prompt, self._generated = _PROMPT.labels(*self._labels), _GENERATED.labels(*self._labels)
        self.cached_tokens = _CACHED.labels(*self._labels)
        _SEQUENCES.labels(*self._labels).set_function(lambda: self.sequences)
        for kind in (RateLimited, Overloaded):  # a series that starts at zero lets `rate` see its first event
            _ERRORS.labels(*self._labels, kind.error_type)

    def charge_prompt(self, tokens: int) -> None:
        self._prompt.inc(tokens)
        self.limiter.spend(tokens)

    def charge_reply(self, tokens: int) -> None:
        self._generated.inc(tokens)
        self.limiter.spend(tokens)

    def failed(self, error: RequestError) -> None:
        _ERRORS.labels(*self._labels, error.error_type).inc()


class Accounts:
    """One model's accounts. Only the operator names tenants, so there are few."""

    def __init__(self, model: str) -> None:
        self._model, self._accounts = model, dict[str, Account]()
        self.of(DEFAULT_TENANT)

    def of(self, tenant: Tenant) -> Account:
        if tenant.name not in self._accounts:
            self._accounts[tenant.name] = Account(self._model, tenant)
        return self._accounts[tenant.name]

    def has_room(self, tenant: Tenant, count: int, capacity: int) -> bool:
        """In a full queue, a tenant still gets its share, or one request: what the others hold was accepted."""
        own = self.of(tenant)
        others = [each for each in self._accounts.values() if each.sequences and each is not own]
        if own.sequences + sum(each.sequences for each in others) + count <= capacity:
            return True
        weights = tenant.weight + sum(each.limiter.tenant.weight for each in others)
        return (not own.sequences and count <= capacity) or own.sequences + count <= capacity * tenant.weight / weights
