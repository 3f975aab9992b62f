"""Enforces as much of a schema as can be, where refusing it would fail a whole chat: in a tool's arguments."""

import copy
import json
import re
from typing import Any, NamedTuple

from llguidance import LLMatcher

from kserve_llm.service.constraints.schema import fit_schema, walk
from kserve_llm.service.constraints.strings import JSON_OPTIONS, Node

# Keywords that llguidance enforces in some schemas and refuses in others, the most useful first.
_DOUBTFUL = (
    *("$ref", "allOf", "enum", "const", "oneOf", "pattern", "format", "patternProperties"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
)
_REGEX_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)


class _Use(NamedTuple):
    """A keyword at one place in a schema."""

    keyword: str
    node: Node
    path: str


def loosen_schema(root: Node) -> tuple[Node, list[str]]:
    """A fitted copy of the schema, and what it no longer enforces, each as "uniqueItems at #/properties/ids".

    A malformed schema comes back malformed, for the compiler to explain.
    """
    fitted = _without(root, [])
    if _compiles(fitted[0]):
        return fitted
    nodes = list(walk(root))
    uses = [_Use(keyword, node, path) for keyword in _DOUBTFUL for node, path in nodes if keyword in node]
    if not _compiles(_without(root, uses)[0]):
        return fitted
    return _without(root, _culprits(root, uses, []))


def _culprits(root: Node, suspects: list[_Use], absent: list[_Use]) -> list[_Use]:
    """Bisect for the suspects that must go. The schema compiles without them all and those that are `absent`."""
    if _compiles(_without(root, absent)[0]):
        return []
    if len(suspects) <= 1:
        return suspects
    first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
    found = _culprits(root, first, absent + second)
    return found + _culprits(root, second, absent + found)


def _without(root: Node, uses: list[_Use]) -> tuple[Node, list[str]]:
    copies: dict[int, Any] = {}
    schema = copy.deepcopy(root, copies)
    for use in uses:
        _weaken(copies[id(use.node)], use.keyword)
    dropped = [f"{use.keyword} at {use.path}" for use in uses]
    return fit_schema(schema, dropped), dropped


def _weaken(node: Node, keyword: str) -> None:
    value = node.pop(keyword)
    if keyword == "oneOf":
        node.setdefault("anyOf", value)
    elif keyword == "patternProperties":  # the keys that matched are now additional ones
        node.pop("additionalProperties", None)
        node.pop("unevaluatedProperties", None)
    elif keyword == "pattern" and isinstance(value, str):
        weaker = _without_assertions(value)
        if weaker != value and _compiles({"type": "string", "pattern": weaker}):
            node["pattern"] = weaker


def _without_assertions(pattern: str) -> str:
    """A regex without its look-arounds and word boundaries matches all that it did, and more."""
    kept, depth = [], 0
    for piece in _REGEX_PIECE.findall(pattern):
        if piece.startswith("(?") or (depth and piece == "("):
            depth += 1
        elif depth:
            depth -= piece == ")"
        elif piece not in (r"\b", r"\B"):
            kept.append(piece)
    return "".join(kept)


def _compiles(schema: Node) -> bool:
    grammar = json.dumps({"grammars": [{"json_schema": schema | {"x-guidance": JSON_OPTIONS}}]})
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    return not failed and not messages
