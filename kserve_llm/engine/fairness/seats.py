"""Which sequences run and which wait, and whose they are."""

import sys
import time
from bisect import insort
from dataclasses import dataclass

from kserve_llm.engine.cache import CacheManager
from kserve_llm.engine.fairness.parties import Party, Request, Tenant, charge, weight_of
from kserve_llm.engine.sequence import Sequence
from kserve_llm.types import ModelInfo, Start, Stats

SHORT_TURN = 32  # steps that a sequence runs before a newcomer of equal standing takes its slot
MOST_ALLOWANCE = 256  # tokens
_TURNS_COST = 0.03  # of all tokens, the share that may be computed again because requests take turns
_MOST_DEBT = 4096  # steps of the whole engine


@dataclass(slots=True, eq=False)
class Ticket:
    """A sequence's standing."""

    sequence: Sequence
    tenant: Tenant
    request: Request
    since: int = -1  # the step in which it last got or lost a slot
    reached: int = 0  # the most tokens that it had computed when it was preempted
    due: float | None = None  # on its tenant's `read_clock`, while it runs
    payer: Tenant | None = None  # who took a turn from it, and so pays for what it computes again
    paid_from: int = 0  # the tokens from here on were paid for in advance
    shielded_until: int = 0  # tokens generated

    @property
    def parties(self) -> tuple[Party, Party]:
        return self.tenant, self.request

    @property
    def is_owed_room(self) -> bool:
        """Whether it was preempted, and not for another's turn."""
        return self.reached > 0 and self.payer is None

    def is_shielded(self, party: Party) -> bool:
        """From the party's peers."""
        return party.shielded is self.sequence and self.sequence.generated < self.shielded_until


class Seats:
    """Moves sequences between the queue and the slots, and keeps the accounts. It decides nothing."""

    def __init__(self, info: ModelInfo, stats: Stats, cache: CacheManager) -> None:
        # A step has a token for each, and each has a recurrent state, beside one to start from.
        self.count = min(info.max_num_seqs, info.max_num_batched_tokens, (info.state_rows or sys.maxsize) - 1)
        self.running: dict[Sequence, Ticket] = {}  # oldest first
        self.waiting: dict[Sequence, Ticket] = {}
        self.tenants: dict[str, Tenant] = {}
        self.free = list(reversed(range(self.count)))
        self.step = 0
        self._stats, self._cache = stats, cache
        self._contended = False

    def add(self, sequences: list[Sequence]) -> None:
        name, weight, priority = sequences[0].job.share
        tenant = self.tenants.setdefault(name, Tenant(weight, allowance=MOST_ALLOWANCE))
        request = Request(weight_of(priority), len(sequences), priority=priority, waiting=list(sequences))
        tenant.weight, tenant.requests[request] = weight, None
        tenant.wanted += len(sequences)
        self.waiting |= {sequence: Ticket(sequence, tenant, request) for sequence in sequences}

    def remove(self, sequence: Sequence) -> None:
        if sequence.slot is None:
            ticket = self.waiting.pop(sequence)
            ticket.request.waiting.remove(sequence)
            self._cache.release(sequence)
        else:
            ticket = self._vacate(sequence)
        for party in ticket.parties:
            party.wanted -= 1
        if not ticket.request.wanted:
            del ticket.tenant.requests[ticket.request]
        if not ticket.tenant.wanted and (ticket.tenant.debt <= 0 or not self.waiting):
            del self.tenants[sequence.job.share.tenant]

    def start(self, sequence: Sequence, cached: int) -> None:
        """Give a slot to a sequence that the cache has admitted."""
        ticket = self.running[sequence] = self.waiting.pop(sequence)
        ticket.request.waiting.remove(sequence)
        ticket.request.running.append(sequence)
        for party in ticket.parties:
            party.slots, party.fresh = party.slots + 1, False
        if ticket.payer is not None:
            ticket.payer.allowance -= max(0, ticket.paid_from - cached)
        ticket.since, ticket.due, ticket.payer = self.step, None, None
        sequence.slot, sequence.computed = self.free.pop(), cached
        if sequence.start is None:  # not after a preemption
            sequence.start = Start(time.monotonic() - sequence.submitted, cached, sequence.prompt_scores)
            self._stats.prefix_queried_tokens += sequence.prompt_length
            self._stats.prefix_hit_tokens += cached

    def preempt(self, sequence: Sequence) -> None:
        self._stats.preemptions += 1
        ticket = self.waiting[sequence] = self._vacate(sequence)
        ticket.since, ticket.reached = self.step, max(ticket.reached, sequence.computed)
        sequence.computed, sequence.long_rope = 0, sequence.needs_long_rope
        if sequence.history is not None:
            sequence.history.on_device = False
        insort(ticket.request.waiting, sequence, key=lambda each: each.job.id)

    def end_step(self, tokens: int) -> None:
        """Debts arise only while somebody waits, and are forgotten when nobody does."""
        self.step += 1
        tenants = self.tenants.values()
        for tenant in tenants:
            tenant.allowance = min(MOST_ALLOWANCE, tenant.allowance + tokens * _TURNS_COST / len(tenants))
        if self.waiting and self.running:
            self._charge()
        elif self._contended and not self.waiting:
            for tenant in tenants:
                for party in (tenant, *tenant.requests):
                    party.debt = party.stalled = 0
        else:
            return
        self._contended = bool(self.waiting)
        self.tenants = {name: tenant for name, tenant in self.tenants.items() if tenant.wanted or tenant.debt > 0}

    def _charge(self) -> None:
        """Every step is worth the same, so that one sequence which fills the cache pays for all the slots."""
        worth, most = self.count / len(self.running), _MOST_DEBT * self.count
        behind = [ticket for sequence, ticket in self.running.items() if sequence.computed < ticket.reached]
        parties = [party for ticket in behind for party in ticket.parties]
        for party in parties:
            party.catching_up += 1
        charge(self.tenants.values(), worth, most)
        for tenant in self.tenants.values():
            charge(tenant.requests, worth, most)
        for party in parties:
            party.catching_up = 0

    def _vacate(self, sequence: Sequence) -> Ticket:
        assert sequence.slot is not None
        ticket = self.running.pop(sequence)
        ticket.request.running.remove(sequence)
        for party in ticket.parties:
            party.slots -= 1
            if party.shielded is sequence:
                party.shielded = None
        self._cache.release(sequence)
        self.free.append(sequence.slot)
        sequence.slot = None
        return ticket
