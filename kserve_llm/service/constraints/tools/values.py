"""Writes the grammar of a tool's arguments, in any notation and with keys in any order.

llguidance's own JSON grammars fix the order of keys, so objects and arrays are written here, and only scalars by it.
"""

import json
import re
from typing import Any

import regex

from kserve_llm.errors import excerpt
from kserve_llm.service.constraints.rules import ANY_TEXT, STAND_IN, Rules
from kserve_llm.service.constraints.schema import Unfit
from kserve_llm.service.constraints.strings import Node
from kserve_llm.service.constraints.tools.branches import NUMBER_KEYWORDS, STRING_KEYWORDS, both, branches
from kserve_llm.service.constraints.tools.members import members
from kserve_llm.service.constraints.tools.regular import whole_text_regex
from kserve_llm.service.text.formats.base import PYTHON_ESCAPE, CallSyntax, Notation, escape, split_space

_WORDS = {True: ("true", "True"), False: ("false", "False"), None: ("null", "None")}  # in JSON, and in Python
# Counting characters while watching for a closing quote that is spelled out takes llguidance quadratic time.
_COUNTABLE = 128
_JSON_QUOTE = '"'
_BARE_KEY = r"""[^\s:=,{}()\[\]<>"'\x00-\x1f][^:=,{}()\[\]<>"'\x00-\x1f]*"""


class ArgumentGrammar:
    """The rules of one tool's arguments. `unenforced` names the keywords that they fall short of."""

    def __init__(self, rules: Rules, calls: CallSyntax, schema: Node) -> None:
        self._rules, self._exact, self._root = rules, calls.exact, schema
        self._known: dict[tuple[Notation, str], str | None] = {}
        self.unenforced: list[str] = []
        self.types: dict[str | None, frozenset[str]] = {}  # of tagged values, for the parser
        objects = [self._object(node, calls.arguments) for node in branches(schema, schema) if node["type"] == "object"]
        if not any(objects):
            raise Unfit("cannot be enforced: nothing matches it")
        self.rule = rules.either(*filter(None, objects))

    def _value(self, schema: Any, notation: Notation) -> str | None:
        """None where nothing fits the schema."""
        key = (notation, json.dumps(schema))
        if key not in self._known:
            self._known[key] = name = self._rules.reserve()  # first, since a schema may hold itself
            alternatives = [one for node in branches(schema, self._root) if (one := self._branch(node, notation))]
            self._rules.define(name, *alternatives or ['"a" & "b"'])
            self._known[key] = name if alternatives else None
        return self._known[key]

    def _branch(self, node: Node, notation: Notation) -> str | None:
        kind = node["type"]
        if kind == "object":
            return self._object(node, notation)
        if kind == "array":
            return self._array(node, notation)
        if kind == "string":
            return self._string(node, notation)
        if kind in ("number", "integer"):
            return self._rules.json(_only(node, NUMBER_KEYWORDS))
        values = node.get("enum", [True, False] if kind == "boolean" else [None])
        return f"/{'|'.join(word for value in values for word in _WORDS[value][: 1 + notation.python_words])}/"

    def _object(self, node: Node, notation: Notation) -> str | None:
        required = list(dict.fromkeys(node.get("required", ())))
        properties, patterns = node.get("properties", {}), node.get("patternProperties", {})
        others = node.get("additionalProperties", True)
        listed = list(dict.fromkeys([*properties, *required]))
        needed: list[str] = []
        optional: list[str] = []
        for name in listed:
            matched = [schema for pattern, schema in patterns.items() if regex.search(pattern, name)]
            schema = properties.get(name, True if matched else others)
            for other in matched:
                schema = both(schema, other)
            if value := self._member_value(name, schema, notation):
                member = self._rules.either(f"{self._listed_key(name, notation)} {value}")
                (needed if name in required else optional).append(member)
            elif name in required:
                return None
        taken = [f"/{'|'.join(map(escape, listed))}/"] if listed else []
        matching = {f"/{whole_text_regex(pattern)}/": schema for pattern, schema in patterns.items()}
        free = [
            self._rules.either(f"{self._free_key(within, excluded, notation)} {value}")
            for within, excluded, schema in [
                *((key, taken, schema) for key, schema in matching.items()),
                (None, [*taken, *matching], others),
            ]
            if (value := self._member_value(None, schema, notation))
        ]
        counts = node.get("minProperties", 0), node.get("maxProperties")
        comma = self._text(notation.comma)
        inside, unenforced = members(self._rules, needed, optional, free, comma, *counts)
        self.unenforced += unenforced
        return inside and f"{self._text(notation.open)} {inside} {self._text(notation.close)}"

    def _listed_key(self, name: str, notation: Notation) -> str:
        escaped = json.dumps(name, ensure_ascii=False)[1:-1]
        keys = [
            self._key(before, f"/{escape(escaped if before == _JSON_QUOTE else name)}/", after)
            for before, after in notation.keys
            if before == _JSON_QUOTE or re.fullmatch(_plain_key(before, after), name)
        ]
        if not keys:
            raise Unfit(f"has a key that this model's calls cannot hold: {excerpt(name)}")
        # Quotes are for the keys that cannot stand bare.
        return self._rules.either(*keys) if notation.keys[0][0] else keys[0]

    def _free_key(self, within: str | None, excluded: list[str], notation: Notation) -> str:
        """A key has one spelling, with no escapes, so that a listed one cannot come again as a free one."""
        if notation.values == "json" and not within and not excluded:
            return f"{self._rules.json({'type': 'string'})} {self._text(notation.keys[0][1][1:])}"
        limits = "".join([f" & {within}" if within else "", *(f" & ~{one}" for one in excluded)])
        keys = [self._key(before, f"/{_plain_key(before, after)}/{limits}", after) for before, after in notation.keys]
        return self._rules.either(*keys)

    def _key(self, before: str, terminal: str, after: str) -> str:
        return self._rules.between(self._regex(before), '""' if terminal == "//" else terminal, self._regex(after))

    def _member_value(self, key: str | None, schema: Any, notation: Notation) -> str | None:
        inner = notation.nested or notation
        if notation.values != "tagged":
            return self._value(schema, inner)
        nodes = branches(schema, self._root)
        kinds = frozenset(node["type"] for node in nodes)
        self.types[key] = self.types.get(key, frozenset()) | kinds
        strings = [node for node in nodes if node["type"] == "string"]
        others = [node for node in nodes if node["type"] != "string"]
        if strings and any(map(_is_narrow, others)):  # a string may look like another type that does not fit
            self.unenforced.append("anyOf")
        if any(not _is_narrow(node) for node in strings):
            others = []  # any text is allowed
        quote = self._rules.markers.quote
        alternatives = [self._quoted(node, notation) for node in strings]
        for node in others:
            if value := self._branch(node, inner if node["type"] in ("object", "array") else notation):
                alternatives += [
                    f"{self._rules.text(quote(opening))} {value} {self._rules.text(quote(closing))}"
                    for opening, closing in notation.quotes
                ]
        return self._rules.either(*alternatives) if alternatives else None

    def _array(self, node: Node, notation: Notation) -> str | None:
        comma, least, most = self._text(notation.comma), node.get("minItems", 0), node.get("maxItems")
        prefix = [self._value(one, notation) for one in node.get("prefixItems", ())][:most]
        rest = self._value(node.get("items", True), notation)
        if None in prefix:
            prefix, rest = prefix[: prefix.index(None)], None
        if rest is None:
            most = len(prefix)
        if most is not None and least > most:
            return None
        items = prefix or ([] if most == 0 else [rest])
        inside = ""
        if most is None or most > len(items):
            inside = f"({comma} {rest}){{{max(least - len(items), 0)},{'' if most is None else most - len(items)}}}"
        for place in reversed(range(len(items))):
            inside = self._rules.either(f"{comma if place else ''} {items[place]} {inside}") + "?" * (place >= least)
        return f"{self._text('[~')} {inside} {self._text('~]')}"

    def _string(self, node: Node, notation: Notation) -> str:
        if notation.quotes:
            return self._quoted(node, notation)
        as_json = self._rules.json(_only(node, STRING_KEYWORDS))
        if notation.values == "json":
            return as_json
        if _is_narrow(node):
            return self._rules.either(as_json, self._rules.between("'", rf"{self._limits(node)} & /[^'\\]*/", "'"))
        return self._rules.either(*(rf"/{quote}(?:[^{quote}\\]|{PYTHON_ESCAPE})*{quote}/" for quote in "\"'"))

    def _quoted(self, node: Node, notation: Notation) -> str:
        """A string with no escapes, which ends at the first closing quote."""
        rules, alternatives, earlier = self._rules, [], ""
        spelled = not STAND_IN.search(rules.markers.quote(notation.quotes[0][1]))
        too_long = [keyword for keyword in ("minLength", "maxLength") if spelled and node.get(keyword, 0) > _COUNTABLE]
        self.unenforced += too_long
        node = {keyword: value for keyword, value in node.items() if keyword not in too_long}
        for opening, closing in notation.quotes:
            text, close = self._limits(node), rules.markers.quote(closing)
            if spelled:
                text += f" & ~/{ANY_TEXT}{close}{ANY_TEXT}/"
            if closing.startswith("~") and _is_narrow(node):  # the parser would take a last newline for the quote's
                text += rf" & ~/{ANY_TEXT}\n/"
            alternatives.append(f"{rules.text(rules.markers.quote(opening))} {rules.between('', text, close, earlier)}")
            earlier += f" & ~/{escape(opening)}{ANY_TEXT}/"
        return rules.either(*alternatives)

    def _limits(self, node: Node) -> str:
        """What a string's own text must match, as an expression of terminals."""
        limits = [f"/(?s:.{{{node.get('minLength', 0)},{node.get('maxLength', '')}}})/"]
        if "enum" in node:
            limits.append(f"/(?:{'|'.join(map(escape, node['enum']))})/")
        for part in (node, *node.get("allOf", ())):
            if "pattern" in part:
                try:
                    limits.append(f"/{whole_text_regex(part['pattern'])}/")
                except Unfit:
                    self.unenforced.append("pattern")
            if "format" in part:  # llguidance knows formats only inside JSON's quotes
                self.unenforced.append("format")
        return " & ".join(limits)

    def _text(self, pattern: str) -> str:
        return self._rules.text(self._regex(pattern))

    def _regex(self, pattern: str) -> str:
        return self._rules.markers.regex(pattern, self._exact)


def _plain_key(before: str, after: str) -> str:
    """The regex of the keys that can stand between these patterns as they are."""
    return rf"[^{escape(split_space(after)[0][0])}\\\x00-\x1f\x7f]*" if before else _BARE_KEY


def _only(node: Node, keywords: tuple[str, ...]) -> Node:
    return {keyword: node[keyword] for keyword in ("type", "enum", "allOf", *keywords) if keyword in node}


def _is_narrow(node: Node) -> bool:
    """Whether a branch allows only some values of its type."""
    own = {"string": STRING_KEYWORDS, "number": NUMBER_KEYWORDS, "integer": NUMBER_KEYWORDS, "boolean": (), "null": ()}
    return "enum" in node or bool(node.keys() & own.get(node["type"], node.keys() - {"type"}))
