"""Closes the gaps in llguidance's JSON strings: escapes, keys and dates. Each rewrite only narrows a schema."""

import re
from typing import Any

Node = dict[str, Any]

# By default only control characters may be escaped, so a model that starts on \u00f6 is made to finish with \u001f.
JSON_OPTIONS = {"json_allow_general_unicode_escapes": True}
# Under a pattern that option does nothing. With no \u at all, the model is left to write the letter itself.
PATTERN_OPTIONS = {"json_allowed_escapes": 'nrbtf\\"'}
PLAIN_KEY = r'[^"\\\x00-\x1F\x7F]*'  # a key that has one spelling only
# A model that is kept from the key it wants may try to close the object, and would fill the key with brackets for
# ever. So no key starts with one, and the empty key is a way out, whose value cannot run on as a string would.
_FREE_KEY = rf'[^"\\\x00-\x1F\x7F}}\]]{PLAIN_KEY}'
_FREE_KEYS: Node = {f"^{_FREE_KEY}$": {}, "^$": {"type": ["null", "boolean", "number"]}}
_KEY_GUARD = "each key has one spelling"

_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](?:\.[0-9]+)?(?:[zZ]|[+-]{_MINUTE})"
_CALENDAR = {"date": f"^{_DATE}$", "time": f"^{_TIME}$", "date-time": f"^{_DATE}[tT]{_TIME}$"}


def fit_dates(node: Node) -> None:
    """llguidance's own formats give every year a 29 February, and every minute a leap second."""
    if (pattern := _CALENDAR.get(node.get("format", ""))) is None:
        return
    del node["format"]
    if node.setdefault("pattern", pattern) != pattern:
        _also(node, {"pattern": pattern})


def guard_keys(group: list[Node]) -> None:
    """Keep a listed key from coming again as an additional one, with a letter escaped and a value of any type.

    llguidance allows escapes in additional keys, but not in those that match a pattern. So an open object must also
    match a guard, which allows any values under keys that are listed or match a pattern. The schemas of a `group` may
    describe the same object, whose patterns llguidance needs to be equal or disjoint.
    """
    patterns = _keys(group, "patternProperties")
    names = [name for name in _keys(group, "properties", "required") if patterns or not re.fullmatch(_FREE_KEY, name)]
    for node in group:
        if node.get("additionalProperties") is not False and _keys([node], "properties", "patternProperties"):
            allowed = _keys([node], "patternProperties") or patterns
            guard = {
                "$comment": _KEY_GUARD,
                "properties": {name: {} for name in (*_keys([node], "properties"), *names)} if names else {},
                "patternProperties": {pattern: {} for pattern in allowed} or _FREE_KEYS,
                "additionalProperties": False,
            }
            _also(node, guard)


def is_key_guard(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.get("$comment") == _KEY_GUARD


def _keys(nodes: list[Node], *keywords: str) -> list[str]:
    found = [node[keyword] for node in nodes for keyword in keywords if isinstance(node.get(keyword), dict | list)]
    return list(dict.fromkeys(key for keys in found for key in keys if isinstance(key, str)))


def _also(node: Node, schema: Node) -> None:
    if isinstance(node.setdefault("allOf", []), list):  # anything else is refused as malformed
        node["allOf"].append(schema)
