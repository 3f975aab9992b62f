"""Dividing a step's tokens among the prompts that are being read."""

import math
from collections import defaultdict
from collections.abc import Mapping

from kserve_llm.engine.fairness.parties import Tenant, divide
from kserve_llm.engine.fairness.seats import Ticket


def share_reading(budget: int, gaps: Mapping[Ticket, int]) -> dict[Ticket, int]:
    """How many of its unread tokens each sequence reads. Tenants share the budget by weight."""
    by_tenant = defaultdict[Tenant, dict[Ticket, int]](dict)
    for ticket, gap in gaps.items():
        by_tenant[ticket.tenant][ticket] = gap
    wants = {tenant: (sum(own.values()), tenant.weight) for tenant, own in by_tenant.items()}
    for tenant, share in divide(budget, wants).items():
        tenant.unread += share
    shares: dict[Ticket, int] = {}
    for tenant in sorted(by_tenant, key=lambda tenant: -tenant.unread):
        tokens = max(0, min(budget, wants[tenant][0], math.ceil(tenant.unread)))
        budget, tenant.unread = budget - tokens, tenant.unread - tokens
        shares |= _within(tenant, tokens, by_tenant[tenant])
    return shares


def _within(tenant: Tenant, budget: int, gaps: dict[Ticket, int]) -> dict[Ticket, int]:
    """Reading all prompts side by side would make each late, so they are read in the order in which they would end.

    That has half of the budget. The other half goes to the shortest, so that no long prompt that is due holds them up.
    """
    for ticket, gap in gaps.items():
        if ticket.due is None:
            request = ticket.request
            ticket.due = request.read_by = max(request.read_by, tenant.read_clock) + gap / request.weight
    tenant.read_clock += budget / sum(request.weight for request in {ticket.request for ticket in gaps})
    shares = dict.fromkeys(gaps, 0)
    by_turn = sorted(gaps, key=lambda ticket: ticket.due or 0)
    by_length = sorted(by_turn, key=lambda ticket: gaps[ticket] / ticket.request.weight)
    for order, left in ((by_turn, budget - budget // 2), (by_length, budget // 2)):
        for ticket in order:
            more = min(left, gaps[ticket] - shares[ticket])
            shares[ticket] += more
            left -= more
    return shares
