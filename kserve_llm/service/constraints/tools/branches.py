"""Flattens the references and combinators of a JSON Schema, one level at a time."""

from typing import Any

from kserve_llm.service.constraints.schema import Unfit, resolve
from kserve_llm.service.constraints.strings import Node, is_key_guard

TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format")
NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_KEYWORDS = {
    *("type", "enum", "items", "prefixItems", "minItems", "maxItems", *STRING_KEYWORDS, *NUMBER_KEYWORDS),
    *("properties", "patternProperties", "additionalProperties", "required", "minProperties", "maxProperties"),
}
_MAX_BRANCHES = 1024  # combinators multiply


def branches(schema: Any, root: Node) -> list[Node]:
    """Schemas of one `type` each, with no `$ref`, `anyOf` or `oneOf`. A value fits `schema` if it fits one of them.

    Their `allOf` holds only the keywords that were given twice and could not be merged, such as two patterns.
    """
    found: list[Node] = []
    for node in _flatten(schema, root):
        kinds = node.get("type", TYPES)
        for kind in [one for one in kinds if not (one == "integer" and "number" in kinds)]:
            values = [value for value in node.get("enum", ()) if _is_a(value, kind)]
            if "enum" not in node:
                found.append(node | {"type": kind})
            elif kind in ("array", "object"):
                found += map(_exactly, values)
            elif values:
                found.append(node | {"type": kind, "enum": values})
    return found


def both(first: Any, second: Any) -> Any:
    return second if first is True else first if second is True else {"allOf": [first, second]}


def _flatten(schema: Any, root: Node) -> list[Node]:
    if not isinstance(schema, dict):
        return [{}] if schema else []
    groups = [_flatten(one, root) for one in schema.get("allOf", ()) if not is_key_guard(one)]
    # A `oneOf` that is still here has branches that cannot overlap.
    for keyword in schema.keys() & {"anyOf", "oneOf"}:
        groups.append([node for one in schema[keyword] for node in _flatten(one, root)])
    if "const" in schema:
        groups.append([{"enum": [schema["const"]]}])
    if "$ref" in schema:
        groups.append(_flatten(_target(schema["$ref"], root), root))
    found = [_own_keywords(schema)]
    for group in groups:
        if len(found) > 1 and len(found) * len(group) > _MAX_BRANCHES:
            raise Unfit(f"has more than {_MAX_BRANCHES} combinations of branches")
        found = [_merge(one, other) for one in found for other in group]
    return found


def _target(reference: str, root: Node) -> Any:
    if (target := resolve(reference, root)) is not None:
        return target
    for definition in (root.get("$defs", {}) | root.get("definitions", {})).values():
        if isinstance(definition, dict) and reference in (f"#{definition.get('$anchor')}", definition.get("$id")):
            return definition
    raise Unfit("has a `$ref` that cannot be followed")


def _own_keywords(schema: Node) -> Node:
    node = {keyword: value for keyword, value in schema.items() if keyword in _KEYWORDS}
    if isinstance(node.get("type"), str):
        node["type"] = [node["type"]]
    if isinstance(node.get("items"), list):  # as drafts before 2020 write it
        node |= {"prefixItems": node["items"], "items": schema.get("additionalItems", True)}
    return node


def _merge(first: Node, second: Node) -> Node:
    merged = first | second
    for keyword in sorted(first.keys() & second.keys()):
        one, other = first[keyword], second[keyword]
        if keyword == "type":
            merged[keyword] = [kind for kind in TYPES if _allows(one, kind) and _allows(other, kind)]
        elif keyword == "enum":
            merged[keyword] = [value for value in one if value in other]
        elif keyword in ("required", "allOf"):
            merged[keyword] = one + other
        elif keyword in ("items", "additionalProperties"):
            merged[keyword] = both(one, other)
        elif keyword == "patternProperties":
            merged[keyword] = {key: both(one.get(key, True), other.get(key, True)) for key in one | other}
        elif keyword.lower().startswith(("min", "max", "exclusive")):
            merged[keyword] = (max if "min" in keyword.lower() else min)(one, other)
        elif keyword in ("pattern", "format", "multipleOf") and one != other:
            merged["allOf"] = [*merged.get("allOf", ()), {keyword: one}]
    if "properties" in merged:
        names = first.get("properties", {}) | second.get("properties", {})
        merged["properties"] = {name: both(_property(first, name), _property(second, name)) for name in names}
    if "prefixItems" in merged:
        places = range(max(len(node.get("prefixItems", ())) for node in (first, second)))
        merged["prefixItems"] = [both(_item(first, place), _item(second, place)) for place in places]
    return merged


def _property(node: Node, name: str) -> Any:
    return node.get("properties", {}).get(name, node.get("additionalProperties", True))


def _item(node: Node, place: int) -> Any:
    prefix = node.get("prefixItems", ())
    return prefix[place] if place < len(prefix) else node.get("items", True)


def _allows(kinds: list[str], kind: str) -> bool:
    return kind in kinds or (kind == "integer" and "number" in kinds)


def _is_a(value: Any, kind: str) -> bool:
    if type(value) in (int, float):
        return kind == "number" or (kind == "integer" and value == int(value))
    return kind == {str: "string", bool: "boolean", list: "array", dict: "object"}.get(type(value), "null")


def _exactly(value: list[Any] | Node) -> Node:
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    properties = {name: {"const": item} for name, item in value.items()}
    return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}
