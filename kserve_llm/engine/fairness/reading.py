"""Dividing a step's work among the prompts that are being read."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from statistics import fmean

from kserve_llm.engine.fairness.parties import Tenant, divide
from kserve_llm.engine.fairness.seats import Ticket
from kserve_llm.engine.sequence import Sequence
from kserve_llm.types import ModelInfo

# These keep a chunk long enough to be worth a step's fixed costs.
_CHEAP_CONTEXT, _MOST_COST = 2048, 16


def token_cost(sequence: Sequence, info: ModelInfo) -> int:
    """The work of reading its next token, where one at the start of a prompt takes 1.

    Attention over four times a model's width costs about as much as its matrices do.
    """
    seen = fmean(min(sequence.computed, group.window or sequence.computed) for group in info.cache_groups)
    is_scored = sequence.skippable_tokens < len(sequence.tokens) - 1
    return min(_MOST_COST, 1 + is_scored + round(seen / max(_CHEAP_CONTEXT, 4 * info.hidden_size)))


def share_reading(budget: int, gaps: Mapping[Ticket, int], tenants: Collection[Tenant]) -> dict[Ticket, int]:
    """How much of its unread work each sequence does. Tenants share the budget by weight."""
    by_tenant = defaultdict[Tenant, dict[Ticket, int]](dict)
    for ticket, gap in gaps.items():
        by_tenant[ticket.tenant][ticket] = gap
    wants = {tenant: sum(own.values()) for tenant, own in by_tenant.items()}
    level = budget / sum(tenant.weight for tenant in tenants if tenant.slots)
    if not (budgets := _from_savings(budget, wants, level)):
        budgets = _by_weight(budget, wants)
        for tenant in tenants:
            if tenant.slots and tenant not in wants:
                tenant.saved = min(budget, tenant.saved + level * tenant.weight)
    shares: dict[Ticket, int] = {}
    for tenant, own in budgets.items():
        shares |= _within(tenant, own, by_tenant[tenant])
    return shares


def _from_savings(budget: int, wants: Mapping[Tenant, int], level: float) -> dict[Tenant, int]:
    """Those whose savings cover their prompts have the step to themselves, so that it is short.

    Each pays at least its share of a step, so tiny prompts cannot keep the others out.
    """
    budgets: dict[Tenant, int] = {}
    for tenant, want in wants.items():
        if want <= budget and (price := max(want, level * tenant.weight)) <= tenant.saved:
            budgets[tenant], budget, tenant.saved = want, budget - want, tenant.saved - price
    return budgets


def _by_weight(budget: int, wants: Mapping[Tenant, int]) -> dict[Tenant, int]:
    for tenant, share in divide(budget, {tenant: (want, tenant.weight) for tenant, want in wants.items()}).items():
        tenant.unread += share
    budgets: dict[Tenant, int] = {}
    for tenant in sorted(wants, key=lambda tenant: -tenant.unread):
        budgets[tenant] = own = max(0, min(budget, wants[tenant], math.ceil(tenant.unread)))
        budget, tenant.unread = budget - own, tenant.unread - own
    return budgets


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
