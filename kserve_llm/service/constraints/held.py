"""A bound on the grammars of accepted requests, which the engine keeps whether or not its cache has room."""

from collections import Counter, defaultdict

from kserve_llm.errors import Overloaded
from kserve_llm.sampling.grammar import compiled_bytes
from kserve_llm.system.hardware import format_size

_MOST_BYTES = 2**29


class HeldGrammars:
    """Counts each tenant's requests by their grammars' sources. Requests with the same one share its memory."""

    def __init__(self) -> None:
        self._users = defaultdict[str, Counter[str]](Counter)

    def hold(self, tenant: str, sources: set[str]) -> None:
        """A tenant that holds none may have any, since no wait would help it."""
        users = self._users[tenant]
        if users and (new := sources.difference(users)) and sum(map(compiled_bytes, [*users, *new])) > _MOST_BYTES:
            limit = format_size(_MOST_BYTES)
            raise Overloaded(f"the constraints of your unfinished requests may take {limit} once compiled; try again")
        users.update(sources)

    def release(self, tenant: str, sources: set[str]) -> None:
        if sources:
            self._users[tenant] -= Counter(sources)
