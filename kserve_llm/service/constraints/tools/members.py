"""The members of an object in any order, in a grammar whose size is linear in their number.

A rule of llguidance can carry a 64-bit parameter. Each listed member has a bit there, which says that it has come.
"""

from kserve_llm.service.constraints.rules import Rules
from kserve_llm.service.constraints.schema import Unfit

_BITS = 64
_COUNTER_BITS = 10  # where the required members outnumber the bits, the last ones are counted instead
_MAX_MEMBERS = 2**_COUNTER_BITS - 1


def members(
    rules: Rules, required: list[str], optional: list[str], free: list[str], comma: str, least: int, most: int | None
) -> tuple[str | None, list[str]]:
    """The rule for the inside of an object, or None if nothing fits, and the keywords that it does not enforce.

    `free` members may come any number of times. `least` and `most` bound the number of all members.
    """
    listed = required + optional
    if len(listed) > _MAX_MEMBERS:
        raise Unfit(f"has an object of more than {_MAX_MEMBERS} properties")
    if most == 0 or not (listed or free):
        return None if required or least else '""', []
    if not listed:
        member, more = rules.either(*free), "" if most is None else most - 1
        inside = rules.either(f"{member} ({comma} {member}){{{max(least - 1, 0)},{more}}}" if more != 0 else member)
        return inside + "?" * (not least), []

    unenforced = ["minProperties"] * (least > max(len(required), 1)) + ["maxProperties"] * (most is not None)
    bits = min(len(listed), _BITS if len(required) <= _BITS else _BITS - _COUNTER_BITS)
    counted, counter = required[bits:], f"[{bits}:{_BITS}]"
    member, after = rules.reserve(), rules.reserve()
    choices = [f"{one} {after}::set_bit({bit}) %if bit_clear({bit})" for bit, one in enumerate(listed[:bits])]
    choices += [f"{one} {after}::incr({counter}) %if lt({counter}, {len(counted)})" for one in counted]
    repeatable = listed[bits + len(counted) :] + free
    rules.define(f"{member}::_", *choices, *(f"{one} {after}::_" for one in repeatable))

    complete = f"is_ones([0:{min(len(required), bits)}])" if required else "true"
    if counted:
        complete = f"and({complete}, eq({counter}, {len(counted)}))"
        unenforced.append("required")  # one of those that are counted could come twice, in place of another
    room = "true" if repeatable else f"not({complete if counted else f'is_ones([0:{bits}])'})"
    rules.define(f"{after}::_", f"{comma} {member}::_ %if {room}", f'"" %if {complete}')
    return rules.either(f"{member}::0") + "?" * (not required and not least), unenforced
