"""Tenants and requests: what each holds, what it is entitled to, and what it owes."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from kserve_llm.engine.sequence import Sequence

K = TypeVar("K")
TURN = 256  # steps in a slot. A party that is so far behind another takes a slot from it
_ROUNDING = 1e-6


@dataclass(slots=True, eq=False)
class Party:
    """A tenant among tenants, or a request among its tenant's."""

    weight: float
    wanted: int = 0  # its sequences
    slots: int = 0  # those that run
    catching_up: int = 0  # of those, the ones that compute again what a preemption cost them
    share: float = 0.0  # of the slots
    debt: float = 0.0  # steps in a slot that it has had beyond its share. Credit is below 0
    stalled: int = 0  # steps since it last made progress
    fresh: bool = True  # none of its sequences has had a slot yet
    shielded: Sequence | None = None  # one that waited long for room, and keeps it until it has made progress

    @property
    def rank(self) -> float:
        """Of those that want a slot beyond their shares, the lowest goes first."""
        return self.debt

    @property
    def has_room(self) -> bool:
        """Whether its share covers one more whole slot."""
        return self.slots + 1 <= self.share + _ROUNDING

    @property
    def order(self) -> tuple[int, float]:
        if self.has_room:
            return 0, self.slots / self.weight
        return 1 if self.slots < self.share else 2, 0

    @property
    def is_overdue(self) -> bool:
        return self.stalled >= TURN and self.debt < 0

    def outranks(self, other: "Party") -> bool:
        """Whether it may take a turn from the other. A newcomer need not wait to fall behind."""
        return not self.slots and self.rank + (0 if self.fresh else TURN) <= other.rank

    def has_claim_on(self, other: "Party") -> bool:
        """Whether a slot of the other's is its own by right. No such move can be followed by its reverse."""
        if self.has_room:
            return other.slots > other.share + _ROUNDING
        return self.slots + _ROUNDING < self.share and other.slots - 1 + _ROUNDING >= other.share


@dataclass(slots=True, eq=False)
class Request(Party):
    """The sequences that were submitted together."""

    priority: int = 0
    waiting: list[Sequence] = field(default_factory=list)  # in their jobs' order
    running: list[Sequence] = field(default_factory=list)  # oldest first
    read_by: float = 0.0  # on its tenant's `read_clock`, when its prompts so far are due
    claims_from: int = 0  # the step from which it may preempt again, after doing so in vain

    @property
    def rank(self) -> float:
        return self.debt / self.weight + TURN * self.priority


@dataclass(slots=True, eq=False)
class Tenant(Party):
    """It is remembered while it has requests or a debt."""

    requests: dict[Request, None] = field(default_factory=dict)  # oldest first
    allowance: float = 0.0  # tokens that may be computed again because its requests took turns
    read_clock: float = 0.0  # prompt tokens that a request of weight 1 was due so far
    unread: float = 0.0  # the fraction of a token that rounding left it short of
    saved: float = 0.0  # its share of the reading that others did while it had no prompt, up to one step's


def weight_of(priority: int) -> float:
    return 1 / (1 + priority) if priority > 0 else 1 - priority


def fair_level(capacity: float, wants: Collection[tuple[float, float]]) -> float:
    """What a weight of 1 gets, among pairs of a want and a weight. What one does not want goes to the others."""
    while wants:
        level = capacity / sum(weight for _, weight in wants)
        unmet = [(want, weight) for want, weight in wants if want > level * weight]
        if len(unmet) == len(wants):
            return level
        capacity -= sum(want for want, weight in wants if want <= level * weight)
        wants = unmet
    return math.inf


def divide(capacity: float, wants: Mapping[K, tuple[float, float]]) -> dict[K, float]:
    level = fair_level(capacity, wants.values())
    return {key: min(want, level * weight) for key, (want, weight) in wants.items()}


def share_slots(parties: Collection[Party], slots: float) -> None:
    level = fair_level(slots, [(party.wanted, party.weight) for party in parties])
    for party in parties:
        party.share = min(party.wanted, level * party.weight)


def charge(parties: Collection[Party], worth: float, most: float) -> None:
    """Account for one step, in which a slot is `worth` so many. No debt grows past `most`."""
    held = sum(party.slots for party in parties)
    level = fair_level(max(held, 1), [(party.wanted, party.weight) for party in parties if party.wanted])
    for party in parties:
        if not party.wanted:  # leaving clears no debt, but waiting elsewhere does
            party.debt = max(0, party.debt - min(held, level * party.weight) * worth)
            continue
        useful = party.slots - party.catching_up
        party.stalled = 0 if useful else party.stalled + 1
        debt = min(most, party.debt + (useful - min(party.wanted, level * party.weight)) * worth)
        # One that is served saves up no more than a turn, or it could later take everything.
        party.debt = max(debt, min(party.debt, -TURN)) if useful else debt
