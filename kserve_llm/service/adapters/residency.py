"""Which adapters are in the engine's memory. The longest unused leaves first, and no request waits forever."""

import asyncio
import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from kserve_llm.errors import InvalidRequest, RequestError
from kserve_llm.tenant import CALLER
from kserve_llm.types import AdapterLoaded, AdapterSpec, Command, DropAdapter, LoadAdapter


class Lease:
    """A request's hold on an adapter, which keeps it resident."""

    def __init__(self, spec: AdapterSpec, name: str, estimate: int, end: Callable[["Lease"], None]) -> None:
        self.spec, self.key, self.name, self.estimate, self._end = spec, spec.key, name, estimate, end
        self.tenant, self.turn = CALLER.get().name, 0
        self.ready: asyncio.Future[RequestError | None] = asyncio.get_running_loop().create_future()

    def release(self) -> None:
        self._end(self)

    def resolve(self, error: RequestError | None = None) -> None:
        if not self.ready.done():
            self.ready.set_result(error)


@dataclass(slots=True)
class _Resident:
    """An adapter that is in the engine's memory, or on its way there."""

    spec: AdapterSpec  # whose folders it is read from
    nbytes: int  # an estimate until it has loaded
    loaded: bool = False
    unwanted: bool = False  # leaves with its last lease
    names: set[str] = field(default_factory=set)
    leases: set[Lease] = field(default_factory=set)

    @property
    def idle(self) -> bool:
        return self.loaded and not self.leases


class Residency:
    """Decides which adapters to load and to evict, within limits on their number and their bytes."""

    def __init__(self, send: Callable[[Command], None], max_count: int) -> None:
        self._send, self._max_count = send, max_count
        self.max_bytes = 0
        self._residents: OrderedDict[str, _Resident] = OrderedDict()  # by when each was last asked for
        self._waiting: dict[Lease, None] = {}  # in order of arrival
        self._failure: RequestError | None = None

    async def acquire(self, spec: AdapterSpec, name: str, estimate: int) -> Lease:
        if self._failure is not None:
            raise copy.copy(self._failure)
        lease = Lease(spec, name, min(estimate, self.max_bytes), self._release)
        # Tenants take turns: it goes behind its own tenant's last, or else just behind the first in line.
        own = (each.turn for each in self._waiting if each.tenant == lease.tenant)
        lease.turn = 1 + max(own, default=min((each.turn for each in self._waiting), default=0))
        self._waiting[lease] = None
        try:
            self._advance()
            if error := await lease.ready:
                raise error
        except BaseException:
            lease.release()
            raise
        return lease

    def names_of(self, keys: Iterable[str]) -> list[str]:
        return sorted({name for key in keys if key in self._residents for name in self._residents[key].names})

    def loaded_sizes(self) -> list[int]:
        return [each.nbytes for each in self._residents.values() if each.loaded]

    def loaded_names(self) -> set[str]:
        return {name for each in self._residents.values() if each.loaded and not each.unwanted for name in each.names}

    def unload(self, name: str) -> None:
        for resident in self._residents.values():
            if name in resident.names:
                resident.names.remove(name)
                resident.unwanted = not resident.names
        self._advance()

    def on_loaded(self, event: AdapterLoaded) -> None:
        resident, error = self._residents[event.key], event.error
        if error is None and event.nbytes > self.max_bytes:
            error = f"it needs {event.nbytes} bytes, but adapters may hold {self.max_bytes} (--adapter_memory)"
            self._send(DropAdapter(event.key))
        resident.loaded, resident.nbytes = True, event.nbytes
        if error is not None:
            del self._residents[event.key]
            # Other folders hold the same bytes, and may be sound where these were overwritten.
            others = {lease for lease in resident.leases if lease.spec != resident.spec}
            self._waiting = dict.fromkeys(others) | self._waiting
            resident.leases -= others
        for lease in resident.leases:
            lease.resolve(None if error is None else InvalidRequest(error))
        self._advance()

    def fail(self, error: RequestError) -> None:
        self._failure = error
        for lease in (*self._waiting, *(lease for each in self._residents.values() for lease in each.leases)):
            lease.resolve(copy.copy(error))
        self._waiting.clear()

    def _release(self, lease: Lease) -> None:
        self._waiting.pop(lease, None)
        if resident := self._residents.get(lease.key):
            resident.leases.discard(lease)
        self._advance()

    def _advance(self) -> None:
        """Loads start in turn. What the first of them waits for gets no new leases, and so drains."""
        for key in [key for key, each in self._residents.items() if each.unwanted and each.idle]:
            self._drop(key)
        draining = self._make_room(0, 0)  # an estimate may have been too low
        for lease in sorted(self._waiting, key=lambda each: each.turn):
            if lease.key not in self._residents and not draining:
                draining = self._make_room(1, lease.estimate)
                if not draining:
                    self._residents[lease.key] = _Resident(lease.spec, lease.estimate)
                    self._send(LoadAdapter(lease.spec))
            if lease.key in self._residents and lease.key not in draining:
                self._grant(lease)

    def _make_room(self, count: int, nbytes: int) -> set[str]:
        """Evict what is idle, and return the adapters in use that must leave too."""
        count += len(self._residents) - self._max_count
        nbytes += sum(each.nbytes for each in self._residents.values()) - self.max_bytes
        draining = set()
        for key, resident in sorted(self._residents.items(), key=lambda item: not item[1].idle):
            if count <= 0 and nbytes <= 0:
                break
            count, nbytes = count - 1, nbytes - resident.nbytes
            if resident.idle:
                self._drop(key)
            else:
                draining.add(key)
        return draining

    def _grant(self, lease: Lease) -> None:
        del self._waiting[lease]
        self._residents.move_to_end(lease.key)
        resident = self._residents[lease.key]
        resident.leases.add(lease)
        resident.names.add(lease.name)
        resident.unwanted = False
        if resident.loaded:
            lease.resolve()

    def _drop(self, key: str) -> None:
        del self._residents[key]
        self._send(DropAdapter(key))
