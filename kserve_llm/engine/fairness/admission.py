"""Who starts next, and who makes room for it.

A party that holds less than its share takes room at once from one that holds more. Where shares are too small for
that, parties take turns, as often as their tenants' allowances pay for what is computed again.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable
from enum import Enum, auto
from functools import cached_property

from kserve_llm.engine.cache import CacheManager
from kserve_llm.engine.fairness.parties import TURN, Party, Request, Tenant, divide, share_slots
from kserve_llm.engine.fairness.seats import MOST_ALLOWANCE, SHORT_TURN, Seats, Ticket
from kserve_llm.engine.sequence import Prompt, Sequence
from kserve_llm.types import BLOCK_SIZE

_LOOKED_UP_TOKENS = 2**17  # of a tenant's prompts, that a step looks up in the cache before it goes on to run
_HEADROOM = 48  # tokens that each running sequence must be able to grow by, before another starts
_VAIN_SEARCHES = 4  # for room for a tenant's requests, in a step. Those behind them have no better claim


class _Outcome(Enum):
    STARTED = auto()
    PASSED_OVER = auto()
    HOLDS_ITS_QUEUE = auto()


class Admission:
    """One step's decisions."""

    def __init__(self, seats: Seats, cache: CacheManager) -> None:
        self._seats, self._cache = seats, cache
        self._looked_up = Counter[Tenant]()
        self._vain = Counter[Tenant]()

    def run(self) -> None:
        seats = self._seats
        share_slots(seats.tenants.values(), seats.count)
        queues = {tenant: self._queue(tenant) for tenant in seats.tenants.values() if tenant.wanted > tenant.slots}
        while queues:
            tenant = min(queues, key=lambda tenant: (tenant.order, tenant.rank))
            *_, age, request = heapq.heappop(queue := queues[tenant])
            outcome = self._try(request)
            if outcome is _Outcome.STARTED and request.waiting:
                heapq.heappush(queue, _place(request, age))
            is_hopeless = self._vain[tenant] >= _VAIN_SEARCHES and not seats.free
            is_spent = self._looked_up[tenant] >= _LOOKED_UP_TOKENS
            if not queue or is_hopeless or is_spent or outcome is _Outcome.HOLDS_ITS_QUEUE:
                del queues[tenant]

    def last_in_line(self) -> Sequence:
        """Who gives way when a running sequence finds no block: the shortest of the tenant that holds the most."""
        held = self._held

        def place(ticket: Ticket) -> tuple[float, ...]:
            tenant, request = ticket.tenant, ticket.request
            exposed = not ticket.is_shielded(tenant), not ticket.is_shielded(request)
            return exposed[0], held[tenant] / tenant.weight, exposed[1], request.priority, -ticket.sequence.computed

        return max(reversed(self._seats.running.values()), key=place).sequence

    def _queue(self, tenant: Tenant) -> list[tuple[tuple[int, float], float, int, Request]]:
        share_slots(tenant.requests, max(tenant.share, tenant.slots))
        queue = [_place(request, age) for age, request in enumerate(tenant.requests) if request.waiting]
        heapq.heapify(queue)
        return queue

    def _try(self, request: Request) -> _Outcome:
        seats, cache = self._seats, self._cache
        if (ticket := self._first_ready(request)) is None:
            return _Outcome.PASSED_OVER
        # Against thrashing, those that run can grow a little, and no newer one pushes out what was just preempted.
        spare = self._growth + (0 if ticket.is_owed_room else self._reserved[ticket.tenant]) if seats.free else 0
        if seats.free and self._start(ticket, spare):
            return _Outcome.STARTED
        if seats.step < request.claims_from:
            return _Outcome.PASSED_OVER
        need = self._need(ticket.sequence)
        if seats.free or need > cache.free_blocks:
            return self._claim_blocks(ticket, need)
        return self._claim_slot(ticket)

    def _first_ready(self, request: Request) -> Ticket | None:
        awaited: Prompt | None = None
        for sequence in request.waiting:
            ticket, prompt = self._seats.waiting[sequence], sequence.prompt
            # One that was just preempted may have a chunk in flight, which the cache must hear of first.
            if prompt is awaited or not sequence.is_ready or ticket.since == self._seats.step:
                continue
            if self._looked_up[ticket.tenant] >= _LOOKED_UP_TOKENS:
                break
            self._looked_up[ticket.tenant] += 0 if prompt.looked_up else len(prompt.tokens)
            prompt.looked_up = True
            if not self._cache.waits_for(sequence, self._coming):
                return ticket
            awaited = prompt
        return None

    def _start(self, ticket: Ticket, spare: int, forced: bool = False) -> bool:
        sequence = ticket.sequence
        if (cached := self._cache.admit(sequence, spare)) is None:
            return False
        self._seats.start(sequence, cached)
        self._looked_up[ticket.tenant] += len(sequence.tokens)
        self._coming.add(self._cache.next_block(sequence))
        self._recount()
        if forced or ticket.reached:
            ticket.shielded_until = sequence.generated + SHORT_TURN
            for party in ticket.parties:
                holder = party.shielded and self._seats.running[party.shielded]
                if party.is_overdue and not (holder and holder.is_shielded(party)):
                    party.shielded = sequence
        return True

    def _claim_slot(self, ticket: Ticket) -> _Outcome:
        """By right from the party that is furthest over its share, or else by turn from the one that owes most."""
        rivals = self._rivals(ticket)
        if by_right := [(theirs, other) for ours, theirs, other in rivals if ours.has_claim_on(theirs)]:
            _, victim = max(by_right, key=lambda pair: (pair[0].slots / pair[0].weight, _expendable(pair[1])))
            return self._displace(ticket, [victim], by_turn=False)
        by_turn = [
            (theirs, other)
            for ours, theirs, other in rivals
            if ours.outranks(theirs) and theirs.slots > theirs.share and self._seats.step - other.since >= SHORT_TURN
        ]
        by_turn = [(theirs, other) for theirs, other in by_turn if self._affords(ticket.tenant, [other])]
        victims = [max(by_turn, key=lambda pair: (pair[0].rank, _expendable(pair[1])))[1]] if by_turn else []
        return self._displace(ticket, victims, by_turn=True)

    def _claim_blocks(self, ticket: Ticket, need: int) -> _Outcome:
        held, shares = self._held, self._block_shares
        entitled = [party for party in ticket.parties if held[party] + need <= shares[party]]
        overdue = [party for party in ticket.parties if not party.slots and party.is_overdue]
        if not (entitled or overdue):
            self._vain[ticket.tenant] += not self._seats.free
            return _Outcome.PASSED_OVER
        if self._seats.free and ticket.request in entitled and self._start(ticket, spare=0):
            return _Outcome.STARTED
        if entitled:
            victims = self._enough(ticket, need, lambda ours, theirs, left: ours in entitled and left > shares[theirs])
            # A request that is due less than a slot has no right to the blocks for one, so it takes a turn.
            by_turn = not ticket.request.has_room and any(victim.tenant is ticket.tenant for victim in victims)
            if victims and (not by_turn or self._affords(ticket.tenant, victims)):
                return self._displace(ticket, victims, by_turn)
        if not overdue or self._vain[ticket.tenant] >= _VAIN_SEARCHES:
            self._vain[ticket.tenant] += 1
            return _Outcome.PASSED_OVER
        victims = self._enough(
            ticket, need, lambda ours, theirs, _: ours in overdue and ours.rank + TURN <= theirs.rank
        )
        outcome = self._displace(ticket, victims if self._affords(ticket.tenant, victims) else [], by_turn=True)
        # Room that other tenants hold is earned by waiting, which its tenant's smaller requests must not undo.
        others = sum(held[tenant] for tenant in self._seats.tenants.values() if tenant is not ticket.tenant)
        if outcome is _Outcome.PASSED_OVER and ticket.request in overdue and need + others > self._cache.blocks:
            return _Outcome.HOLDS_ITS_QUEUE
        return outcome

    def _enough(self, ticket: Ticket, need: int, may_take: Callable[[Party, Party, int], bool]) -> list[Ticket]:
        """Sequences whose blocks would make room, or none. `may_take` also gets the blocks that a party has left."""
        held, left, victims = self._held, self._held.copy(), list[Ticket]()
        short, taken = need - self._cache.free_blocks, Counter[Prompt]()
        users = Counter(sequence.prompt for sequence in self._seats.running)

        def place(rival: tuple[Party, Party, Ticket]) -> tuple[float, ...]:
            other = rival[2]
            return held[other.tenant] / other.tenant.weight, other.request.priority, -other.sequence.computed

        for ours, theirs, other in sorted(self._rivals(ticket), key=place, reverse=True):
            if may_take(ours, theirs, left[theirs]):
                prompt = other.sequence.prompt
                taken[prompt] += 1
                freed = self._own_blocks(other.sequence) + self._shared_blocks(prompt) * (
                    taken[prompt] == users[prompt]
                )
                left.subtract(dict.fromkeys(other.parties, freed))
                victims.append(other)
                if (short := short - freed) <= 0:
                    return victims
        return []

    def _displace(self, ticket: Ticket, victims: list[Ticket], by_turn: bool) -> _Outcome:
        """Preempt no more of them than it takes."""
        for victim in victims:
            sequence = victim.sequence
            if by_turn:
                loss = self._loss(victim)
                ticket.tenant.allowance -= loss
                victim.payer, victim.paid_from = ticket.tenant, sequence.computed - loss
            self._coming.discard(self._cache.next_block(sequence))
            self._seats.preempt(sequence)
            self._recount()
            if self._start(ticket, spare=0, forced=True):
                return _Outcome.STARTED
        if victims:  # they shared their blocks with others
            ticket.request.claims_from = self._seats.step + TURN
        self._vain[ticket.tenant] += 1
        return _Outcome.PASSED_OVER

    def _rivals(self, ticket: Ticket) -> list[tuple[Party, Party, Ticket]]:
        """Each running sequence that may be preempted, behind the two parties that the room is contested by."""
        rivals: list[tuple[Party, Party, Ticket]] = []
        for other in self._seats.running.values():
            level = other.tenant is ticket.tenant
            ours, theirs = ticket.parties[level], other.parties[level]
            if ours is not theirs and other.since < self._seats.step and not other.is_shielded(theirs):
                rivals.append((ours, theirs, other))
        return rivals

    def _affords(self, tenant: Tenant, victims: list[Ticket]) -> bool:
        """A full allowance pays for anything, so that every turn comes in the end."""
        return tenant.allowance >= 0 and tenant.allowance >= min(MOST_ALLOWANCE, sum(map(self._loss, victims)))

    def _loss(self, ticket: Ticket) -> int:
        """The tokens that it is likely to compute again. Its full blocks stay cached, if the cache has room."""
        computed = ticket.sequence.computed
        return computed % BLOCK_SIZE if self._keeps_blocks else computed

    def _need(self, sequence: Sequence) -> int:
        running = self._seats.running
        request = (running.get(sequence) or self._seats.waiting[sequence]).request
        is_there = any(other.prompt is sequence.prompt and other is not sequence for other in request.running)
        return self._own_blocks(sequence) + (0 if is_there else self._shared_blocks(sequence.prompt))

    def _shared_blocks(self, prompt: Prompt) -> int:
        """Those that a prompt's choices hold together."""
        return self._cache.blocks_for((len(prompt.tokens) - 1) // BLOCK_SIZE * BLOCK_SIZE) if self._cache.paged else 0

    def _own_blocks(self, sequence: Sequence) -> int:
        return max(1, self._cache.blocks_for(sequence.length) - self._shared_blocks(sequence.prompt))

    def _blocks_by_party(self, tickets: Iterable[Ticket]) -> Counter[Party]:
        blocks, seen = Counter[Party](), set[Prompt]()
        for ticket in tickets:
            prompt = ticket.sequence.prompt
            count = self._own_blocks(ticket.sequence) + (0 if prompt in seen else self._shared_blocks(prompt))
            seen.add(prompt)
            blocks[ticket.tenant] += count
            blocks[ticket.request] += count
        return blocks

    def _recount(self) -> None:
        for name in ("_held", "_growth", "_reserved"):
            vars(self).pop(name, None)

    @cached_property
    def _growth(self) -> int:
        left = (min(each.sampling.max_tokens - each.generated, _HEADROOM) for each in self._seats.running)
        return sum(-(-tokens // BLOCK_SIZE) for tokens in left)

    @cached_property
    def _coming(self) -> set[tuple[Sequence, int] | None]:
        return set(map(self._cache.next_block, self._seats.running))

    @cached_property
    def _reserved(self) -> Counter[Party]:
        return self._blocks_by_party(each for each in self._seats.waiting.values() if each.is_owed_room)

    @cached_property
    def _held(self) -> Counter[Party]:
        return self._blocks_by_party(self._seats.running.values())

    @cached_property
    def _wanted(self) -> Counter[Party]:
        return self._blocks_by_party([*self._seats.running.values(), *self._seats.waiting.values()])

    @cached_property
    def _keeps_blocks(self) -> bool:
        wanted = sum(self._wanted[tenant] for tenant in self._seats.tenants.values())
        return self._cache.paged and 2 * wanted <= self._cache.blocks

    @cached_property
    def _block_shares(self) -> dict[Party, float]:
        def among(parties: Iterable[Party], blocks: float) -> dict[Party, float]:
            return divide(blocks, {party: (self._wanted[party], party.weight) for party in parties})

        shares = among(self._seats.tenants.values(), self._cache.blocks)
        for tenant in self._seats.tenants.values():
            shares |= among(tenant.requests, max(shares[tenant], self._held[tenant]))
        return shares


def _place(request: Request, age: int) -> tuple[tuple[int, float], float, int, Request]:
    return request.order, request.rank - TURN * request.fresh, age, request


def _expendable(ticket: Ticket) -> tuple[float, ...]:
    """Among one party's sequences, the highest gives way: of the request with the most, the newest."""
    request = ticket.request
    return request.slots / request.weight, ticket.since, ticket.sequence.job.id
