"""A loosened schema compiles, admits all that was valid, and enforces the rest."""

import copy
import json

import pytest

from kserve_llm.service.constraints.loosen import loosen_schema
from tests.support.shared import shared_file

NUMBERS = {"type": "array", "items": {"type": "integer"}}
# Each with the keyword that goes, a valid value, and an invalid one that is still kept out.
LOOSENED = [
    (NUMBERS | {"uniqueItems": True}, "uniqueItems", [1, 2], ["a"]),
    ({"type": "integer", "not": {"const": 3}}, "not", 4, "a"),
    ({"type": "string", "pattern": r"^(?!\.)(?!.*(\.\.|[)]))[a-z.]+\b@[a-z]+$"}, "pattern", "a.b@c", "nobody"),
    ({"type": "string", "pattern": r"^(a)\1$"}, "pattern", "aa", 1),
    ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf", 1.5, "a"),
    ({"type": "string", "$ref": "other.json"}, "$ref", "a", 1),
    ({"type": "object", "minProperties": 2}, "minProperties", {"a": 1, "b": 2}, []),
    ({"type": "integer", "minimum": 2**53 + 1}, "minimum", 2**53 + 2, "a"),
    (
        {"type": "object", "patternProperties": {"^a": {}, "b$": {}}, "additionalProperties": False},
        "patternProperties",
        {"ab": 1},
        [],
    ),
]


@pytest.mark.parametrize(("part", "keyword", "valid", "invalid"), LOOSENED)
def test_only_what_cannot_be_enforced_goes(kit, part, keyword, valid, invalid):
    schema = {"type": "object", "properties": {"code": {"type": "string", "pattern": "^[A-Z]$"}, "value": part}}
    given = copy.deepcopy(schema)
    loosened, dropped = loosen_schema(schema)
    assert (dropped, schema) == ([f"{keyword} at #/properties/value"], given)
    spec = kit.spec("json", loosened)
    assert kit.accepts(spec, json.dumps({"code": "A", "value": valid}))
    assert not kit.accepts(spec, json.dumps({"code": "A", "value": invalid}))
    assert not kit.accepts(spec, json.dumps({"code": "a", "value": valid}))


def test_real_schemas_all_compile_once_loosened(kit):
    """MaskBench, from JSONSchemaBench (Geng et al. 2025, arXiv:2501.10868)."""
    cases = [json.loads(line) for line in shared_file("data/schemas.jsonl").read_bytes().splitlines()[::3]]
    changed = [loosened for loosened, dropped in (loosen_schema(case["schema"]) for case in cases) if dropped]
    assert 0 < len(changed) <= 0.1 * len(cases)
    for schema in changed:
        kit.spec("json", schema)
