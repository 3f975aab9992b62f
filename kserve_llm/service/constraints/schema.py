"""Rewrites a JSON Schema into what llguidance enforces, admitting nothing invalid. The rest is refused."""

import json
import re
from collections.abc import Iterator
from decimal import ROUND_CEILING, Context
from itertools import chain
from typing import Any
from urllib.parse import unquote

from kserve_llm.errors import excerpt
from kserve_llm.service.constraints.strings import Node, fit_dates, guard_keys

_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_DRAFTS = {
    **{f"draft-0{number}": f"http://json-schema.org/draft-0{number}/schema#" for number in (4, 6, 7)},
    **{date: f"https://json-schema.org/draft/{date}/schema" for date in ("2019-09", "2020-12")},
}
_BRANCHES = ("allOf", "anyOf", "oneOf")
_MAPS = ("properties", "patternProperties")
_NESTED = (*_BRANCHES, "items", "prefixItems", "additionalItems", "additionalProperties")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_ENFORCED = {
    *(*_NESTED, *_MAPS, "$ref", "type", "const", "enum", "required", "pattern", "format", "multipleOf"),
    *(*_COUNTS, "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
}
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
# Each with the one type that it applies to, if it has one.
_UNENFORCED = {
    **dict.fromkeys(("not", "if", "$dynamicRef", "$recursiveRef")),
    **dict.fromkeys(("uniqueItems", "contains", "unevaluatedItems"), "array"),
    **dict.fromkeys((*_DEPENDENCIES, "propertyNames", "unevaluatedProperties"), "object"),
}
# Without effect once the keyword that they serve is gone, yet refused by llguidance.
_INERT = ("then", "else", "minContains", "maxContains", "deprecated", "contentSchema", "$vocabulary")
_ANNOTATIONS = {
    *(*_INERT, "$schema", "$id", "id", "$anchor", "$comment", "$defs", "definitions", "title", "description"),
    *("default", "examples", "readOnly", "writeOnly", "contentMediaType", "contentEncoding"),
}
_DIGITS = 15  # that a double always holds
_TOO_LONG = f" on numbers of more than {_DIGITS} digits"
_Unenforceable = Iterator[tuple[str, str]]  # keywords that a rewrite leaves unenforced, each with a remark


class Unfit(Exception):
    """A constraint that is malformed or cannot be enforced. The message follows the name of the request's field."""


def parse_schema(value: Any) -> Node:
    """A schema as an object, from an object, a boolean or JSON text."""
    if isinstance(value, str):
        try:
            value = json.loads(value.encode(errors="surrogatepass"))  # as bytes, it may start with a BOM
        except ValueError as error:
            raise Unfit(f"is not valid JSON: {error}") from None
    if value is False:
        raise Unfit("is the schema false, which nothing matches")
    if value is not True and not isinstance(value, dict):
        raise Unfit(f"must be a JSON Schema, got {excerpt(value)}")
    schema: Node = {} if value is True else json.loads(json.dumps(value))  # no two parts are then one object
    unknown = [key for key in schema if key not in _ANNOTATIONS]
    if unknown and not any(key in _ENFORCED or key in _UNENFORCED for key in unknown):
        raise Unfit(f"constrains nothing: {excerpt(unknown[0])} is not a JSON Schema keyword")
    return schema


def as_arguments(schema: Node) -> Node:
    """A tool's arguments are an object. A function takes only those that it lists, unless it says otherwise."""
    if not _may_be(schema, "object"):
        raise Unfit(f"must describe an object, got the type {excerpt(schema['type'])}")
    schema["type"] = "object"
    listed, required = schema.get("properties") or {}, schema.get("required") or []
    plain = all(key in ("type", "properties", "required") for key in schema.keys() & {*_ENFORCED, *_UNENFORCED})
    # A bare {"type": "object"} stands for any arguments.
    if plain and "properties" in schema and isinstance(required, list) and all(name in listed for name in required):
        schema["additionalProperties"] = False
    return schema


def fit_schema(root: Node, dropped: list[str] | None = None) -> Node:
    """Rewrite, in place, every part that the root uses. What cannot be enforced is refused, or noted in `dropped`."""
    root.pop("x-guidance", None)  # a request could turn enforcement off with it
    nodes = []
    for node, path in walk(root):
        _normalize(node)
        for key, detail in chain(_fit_unenforced(node), _fit_numbers(node), _fit_property_counts(node)):
            if dropped is None:
                raise Unfit(f"uses `{key}` at {excerpt(path, 200)}, which cannot be enforced{detail}")
            dropped.append(f"{key} at {path}")
            del node[key]
        _fit_tagged_union(node, root)
        nodes.append(node)
    for group in _groups(nodes, root):
        guard_keys([node for node in group if _may_be(node, "object")])
    for node in nodes:
        fit_dates(node)
    return root


def walk(root: Node) -> Iterator[tuple[Node, str]]:
    """Every part that the root uses, once, with its path. The caller may rewrite a part before its children come."""
    waiting: list[tuple[Any, str]] = [(root, "#")]
    seen = set()
    while waiting:
        node, path = waiting.pop()
        if isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            yield node, path
            waiting += _children(node, path, root)


def _groups(nodes: list[Node], root: Node) -> list[list[Node]]:
    """The parts, in groups that branches and references may apply to the same value."""
    groups = {id(node): [node] for node in nodes}
    for node in nodes:
        branches = [branch for key in _BRANCHES if isinstance(node.get(key), list) for branch in node[key]]
        for other in (*branches, resolve(node.get("$ref"), root)):
            if id(other) in groups and groups[id(other)] is not groups[id(node)]:
                small, large = sorted((groups[id(node)], groups[id(other)]), key=len)
                large += small
                groups |= {id(member): large for member in small}
    return list({id(group): group for group in groups.values()}.values())


def _children(node: Node, path: str, root: Node) -> Iterator[tuple[Any, str]]:
    maps: list[tuple[Any, str]] = [(node.get(key), f"{path}/{key}") for key in _MAPS]
    for key in _NESTED:
        if isinstance(child := node.get(key), list):
            maps.append((dict(enumerate(child)), f"{path}/{key}"))
        else:
            yield child, f"{path}/{key}"
    if "$ref" in node:
        if (target := resolve(node["$ref"], root)) is not None:
            yield target, node["$ref"]
        else:  # by an id or an anchor, so any definition may be meant
            maps += [(root.get(key), f"#/{key}") for key in ("$defs", "definitions")]
    for children, where in maps:
        if isinstance(children, dict):
            yield from ((child, f"{where}/{name}") for name, child in children.items())


def resolve(reference: Any, root: Node) -> Any:
    if not isinstance(reference, str) or not re.match(r"#(/|$)", reference):
        return None
    target: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return target


def _normalize(node: Node) -> None:
    for key in [key for key, value in node.items() if value is None and key != "const"]:
        del node[key]
    dialect = str(node.pop("$schema", ""))
    if known := [uri for name, uri in _DRAFTS.items() if name in dialect]:
        node["$schema"] = known[0]
    if str(node.get("format")) not in _FORMATS:
        node.pop("format", None)
    # llguidance misreads `additionalItems` unless it stands right beside a list of `items`.
    rest = node.pop("additionalItems", None)
    if rest is not None and isinstance(node.get("items"), list):
        node.update(items=node.pop("items"), additionalItems=rest)


def _fit_unenforced(node: Node) -> _Unenforceable:
    if _is_anything(node.get("not")):
        del node["not"]
        node["allOf"] = [False]
    alone = not any(key in node for key in (*_BRANCHES, "$ref"))
    if "unevaluatedProperties" in node and (alone or "additionalProperties" in node):
        node.setdefault("additionalProperties", node.pop("unevaluatedProperties"))
    for key, kind in _UNENFORCED.items():
        if key in node and _has_effect(key, node) and (kind is None or _may_be(node, kind)):
            yield key, ""
        node.pop(key, None)
    for key in (*_INERT, "$dynamicAnchor", "$recursiveAnchor"):
        node.pop(key, None)


def _has_effect(key: str, node: Node) -> bool:
    value = node[key]
    if key == "uniqueItems":
        return value is not False and node.get("maxItems") not in (0, 1)
    if key == "if":
        return "then" in node or "else" in node
    if key in _DEPENDENCIES and isinstance(value, dict):
        return not all(
            all(name in _required(node) for name in need) if isinstance(need, list) else _is_anything(need)
            for need in value.values()
        )
    if key == "propertyNames":
        return not _is_anything(value) and value != {"type": "string"}
    return not (key.startswith("unevaluated") and _is_anything(value))


def _fit_numbers(node: Node) -> _Unenforceable:
    for key in ("const", "enum", "multipleOf"):
        if _inexact(node.get(key)):
            yield key, _TOO_LONG
    for key in _COUNTS:
        if isinstance(node.get(key), float) and node[key].is_integer():
            node[key] = int(node[key])
    for bound, exclusive, inward in (("minimum", "exclusiveMinimum", 1), ("maximum", "exclusiveMaximum", -1)):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:  # draft 4
            node[exclusive] = node.pop(bound)
        for key in (bound, exclusive):
            if type(node.get(key)) in (int, float):
                if inward * node[key] >= 10**_DIGITS:
                    yield key, _TOO_LONG
                else:
                    node[key] = inward * _lower_bound(inward * node[key], key == exclusive)


def _lower_bound(value: float, exclusive: bool) -> float:
    """The nearest that llguidance keeps to, and never a looser one."""
    if exclusive and 0 <= value == int(value):  # it admits a whole bound if the other bound is less than 1 away
        return float(f"{int(value)}.{'1':0>{max(_DIGITS - len(str(int(value))), 1)}}")
    if not _inexact(value):
        return value
    return float(Context(_DIGITS, ROUND_CEILING).create_decimal(str(max(value, -(2**63)))))


def _inexact(value: Any) -> bool:
    """llguidance holds numbers as doubles, and may misread the last bit of a long one."""
    if isinstance(value, list | dict):
        return any(map(_inexact, value.values() if isinstance(value, dict) else value))
    if not isinstance(value, int | float):
        return False
    return abs(value) > 2**53 or (isinstance(value, float) and float(f"{value:.{_DIGITS}g}") != value)


def _fit_property_counts(node: Node) -> _Unenforceable:
    closed = node.get("additionalProperties") is False and not node.get("patternProperties")
    least, most, required = node.get("minProperties"), node.get("maxProperties"), len(_required(node))
    if isinstance(least, int) and least <= required:
        del node["minProperties"]
    elif isinstance(least, int) and least > required + 1 and not closed and _may_be(node, "object"):
        yield "minProperties", ""  # the model could meet the count by repeating a name
    if isinstance(most, int) and closed and most >= len(node.get("properties") or ()):
        del node["maxProperties"]


def _fit_tagged_union(node: Node, root: Node) -> None:
    """`oneOf` is `anyOf` where every object carries a tag that only one branch allows."""
    if not isinstance(node.get("oneOf"), list) or "anyOf" in node:
        return
    branches = [resolve(one["$ref"], root) if isinstance(one, dict) and "$ref" in one else one for one in node["oneOf"]]
    if not all(isinstance(one, dict) and "object" in (one.get("type"), node.get("type")) for one in branches):
        return
    # OpenAPI's discriminator, which pydantic writes, is needed even where its branch gives it a default.
    named = node["discriminator"].get("propertyName") if isinstance(node.get("discriminator"), dict) else None
    for tag in [*_required(node), *([named] if isinstance(named, str) else [])]:
        tags = [_tag_values(branch, tag) for branch in branches]
        if all(tags) and sum(map(len, tags)) == len(set().union(*tags)):
            items = [("anyOf" if key == "oneOf" else key, value) for key, value in node.items()]
            node.clear()
            node.update(items)
            if tag not in _required(node):
                node["required"] = [*_required(node), tag]
            return


def _tag_values(branch: Node, tag: str) -> set[str]:
    properties = branch.get("properties")
    schema = properties.get(tag) if isinstance(properties, dict) else None
    if not isinstance(schema, dict):
        return set()
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return set(values) if isinstance(values, list) and all(isinstance(value, str) for value in values) else set()


def _required(node: Node) -> list[str]:
    names = node.get("required")
    return list(dict.fromkeys(name for name in names if isinstance(name, str))) if isinstance(names, list) else []


def _may_be(node: Node, kind: str) -> bool:
    kinds = node.get("type") or kind
    return kind in kinds if isinstance(kinds, list) else kind == kinds


def _is_anything(schema: Any) -> bool:
    return schema is True or schema == {}
