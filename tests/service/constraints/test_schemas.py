"""What a schema's grammar admits must validate. jsonschema is the judge."""

import json
import random
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from benchmarks.schemas import check_masks
from kserve_llm.errors import InvalidRequest
from tests.support.server import SMOL
from tests.support.shared import shared_file


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    tricks: list[str] = []


class Owner(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    place: tuple[float, float] | None = None


def tagged(*tags, **parent):
    return {"oneOf": [{"properties": {"t": {"const": tag}}} for tag in tags]} | parent


DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
NUMBERS = {"type": "array", "items": {"type": "integer"}}
SERVED = {
    "anything": ({}, [[1, "a", None]], []),
    "true": (True, ["a"], []),
    "pydantic": (Owner.model_json_schema(), [{"pet": {"kind": "cat", "lives": 9}}], [{"pet": {"kind": "cat"}}]),
    "unknown keyword beside a real one": ({"type": "integer", "abc": "def"}, [1], ["a"]),
    "unknown format": ({"type": "string", "format": "colour"}, ["a"], [1]),
    "known format": ({"type": "string", "format": "date"}, ["2020-01-31"], ["soon"]),
    "unversioned dialect": ({"$schema": "http://json-schema.org/schema#", "type": "null"}, [None], [1]),
    "properties named like keywords": (
        {"type": "object", "properties": {"not": {"const": {"format": "x", "if": None}}}, "required": ["not"]},
        [{"not": {"format": "x", "if": None}}],
        [{"not": {}}],
    ),
    "uniqueItems off": (NUMBERS | {"uniqueItems": False}, [[1, 1]], [["a"]]),
    "uniqueItems of one": (NUMBERS | {"uniqueItems": True, "maxItems": 1}, [[1]], [[1, 1]]),
    "uniqueItems on a string": ({"type": "string", "uniqueItems": True}, ["aa"], [[1, 1]]),
    "if alone": ({"type": "integer", "if": {"minimum": 3}}, [1], ["a"]),
    "zod's optional": ({"anyOf": [{"not": {}}, {"type": "boolean"}]}, [True], [2]),
    "zod's record": ({"type": "object", "propertyNames": {"type": "string"}}, [{"a": 1}], [[]]),
    "unevaluatedProperties alone": (
        {"type": "object", "properties": {"a": {"type": "null"}}, "unevaluatedProperties": False},
        [{"a": None}],
        [{"b": 1}],
    ),
    "implied counts": (
        {"type": "object", "properties": {"a": {}, "b": {}}, "required": ["a"], "minProperties": 1}
        | {"maxProperties": 2, "additionalProperties": False, "dependentRequired": {"b": ["a"]}},
        [{"a": 1, "b": 2}],
        [{"b": 2}],
    ),
    "an unused definition": ({"type": "null", "$defs": {"a": {"not": {"type": "null"}}}}, [None], [1]),
    "a reference outside $defs": (
        {"$ref": "#/components/a~1b", "components": {"a/b": {"type": "string", "format": "x"}}},
        ["a"],
        [1],
    ),
    "a reference by anchor": (
        {"$ref": "#a", "$defs": {"b": {"$anchor": "a", "type": "string", "format": "x"}}},
        ["a"],
        [1],
    ),
    "a required tag": (tagged("a", "b", type="object", required=["t"]), [{"t": "b"}], [{}, {"t": "c"}]),
    "draft 4 bounds, apart": (
        DRAFT_4 | {"minimum": 1, "enum": [1, 2], "exclusiveMinimum": True},
        [2],
        [1],
    ),
    "tuples, apart": (
        DRAFT_7 | {"additionalItems": False, "allOf": [{"type": "array"}], "items": [{"type": "null"}]},
        [[None]],
        [[None, 1]],
    ),
    "additionalItems without effect": (
        {"type": "array", "prefixItems": [{"type": "null"}], "additionalItems": True},
        [[None, 1]],
        [[1]],
    ),
    "64-bit bounds": ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, [-(2**62), 7], [2**63]),
    "a bound that no double holds": ({"type": "integer", "maximum": 2**53 + 3}, [2**52], [2**53 + 4]),
    "an open bound near the other": ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, [0.01], [0, 0.0]),
    "the same, below zero": ({"type": "number", "minimum": -3.5, "exclusiveMaximum": -3}, [-3.25], [-3]),
    "a count with a point": (NUMBERS | {"maxItems": 1.0}, [[1]], [[1, 2]]),
    "non-ASCII": ({"enum": ["日本語", "😀", "e\u0301"]}, ["😀", "e\u0301"], ["日本"]),
    "a special token's text": ({"const": "a</s>b<|user|>"}, ["a</s>b<|user|>"], ["a"]),
    "llguidance's own options": (
        {"type": "array", "items": {"type": "null"}, "x-guidance": {"item_separator": ";"}},
        [[None, None]],
        [[1]],
    ),
}
REFUSED = [
    ({"abc": "def"}, "'abc' is not a JSON Schema keyword"),
    ('{"abc": "def"}', "'abc' is not a JSON Schema keyword"),
    ({"title": "Person", "name": "string"}, "'name' is not a JSON Schema keyword"),
    ({"properties": {"tags": NUMBERS | {"uniqueItems": True}}}, "`uniqueItems` at '#/properties/tags'"),
    (NUMBERS | {"uniqueItems": True, "x-guidance": {"lenient": True}}, "`uniqueItems`"),
    ({"$ref": "#/$defs/a", "$defs": {"a": {"not": {"type": "null"}}}}, "`not` at '#/$defs/a'"),
    ({"if": {"type": "null"}, "then": False}, "`if`"),
    ({"contains": {"type": "null"}}, "`contains`"),
    (DRAFT_7 | {"type": "object", "dependentRequired": {"a": ["b"]}}, "`dependentRequired`"),
    ({"propertyNames": {"maxLength": 1}}, "`propertyNames`"),
    ({"type": "object", "minProperties": 2}, "`minProperties`"),
    ({"const": 2**53 + 1}, "`const`"),
    ({"enum": [[9.121595383022585]]}, "`enum`"),
    ({"type": "integer", "minimum": 2**53 + 1}, "`minimum`"),
    ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "`oneOf`"),
    (tagged("a", "b", type="object"), "`oneOf`"),  # {} would match both
    (tagged("a", "b", required=["t"]), "`oneOf`"),  # so would a number
    (tagged("a", "a", type="object", required=["t"]), "`oneOf`"),
    ({"type": "string", "pattern": "(?=a)"}, "look-around"),
    ({"$ref": "#/$defs/missing"}, "missing"),
    ({"$ref": "#"}, "nothing matches"),
    ({"enum": []}, "Unsatisfiable"),
    ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
    ({"properties": {"a": {"type": "text"}}}, "'#/properties/a/type'"),
    ({"type": "object", "required": "a"}, "'#/required'"),
    ({"const": "\ud800"}, "cannot be enforced"),
    ('{"maximum": NaN}', "cannot be enforced"),
    (False, "nothing matches"),
    ("{", "not valid JSON"),
    ("[" * 100_000, "nested too deeply"),
    ([1], "must be a JSON Schema"),
]


def is_valid(schema, instance):
    validator = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    return validator(schema, format_checker=jsonschema.FormatChecker(["date"])).is_valid(instance)


@pytest.mark.parametrize("name", SERVED)
def test_a_served_schema_admits_only_what_is_valid(kit, name):
    schema, valid, invalid = SERVED[name]
    spec, rng = kit.spec("json", schema), random.Random(0)
    for instance in valid + invalid:
        assert is_valid(schema, instance) == (instance in valid)
        assert kit.accepts(spec, json.dumps(instance, ensure_ascii=False)) == (instance in valid), instance
    replies = [tokens for _ in range(15) if (tokens := kit.wander(spec, rng)) is not None]
    assert replies
    for tokens in replies:
        assert is_valid(schema if name != "known format" else {"type": "string"}, json.loads(kit.text(tokens)))


@pytest.mark.parametrize(("schema", "reason"), REFUSED, ids=range(len(REFUSED)))
def test_a_refusal_names_the_field_and_the_cause(kit, schema, reason):
    with pytest.raises(InvalidRequest) as caught:
        kit.spec("json", schema)
    assert caught.value.field == "grammar"
    assert reason in caught.value.message


def test_random_ranges_admit_only_their_numbers(kit):
    rng, checked = random.Random(0), 0
    for _ in range(300):
        scale = 10 ** rng.randrange(3)
        low, high = sorted(round(rng.uniform(-scale, scale), rng.choice([0, 0, 1, 2, 17])) for _ in range(2))
        schema = {"type": rng.choice(["number", "integer"]), rng.choice(["minimum", "exclusiveMinimum"]): low}
        schema[rng.choice(["maximum", "exclusiveMaximum"])] = high
        try:
            spec = kit.spec("json", schema)
        except InvalidRequest:
            assert high - low <= 1, schema
            continue
        near = [str(number) for bound in (low, high) for number in (bound, int(bound), round(bound, 1))]
        replies = [kit.text(tokens) for _ in range(3) if (tokens := kit.wander(spec, rng, ["-", ".", "0"], 12))]
        for text in replies + [text for text in [*near, "-0"] if kit.accepts(spec, text)]:
            assert is_valid(schema, json.loads(text)), (schema, text)
            checked += 1
    assert checked > 500


def test_a_schema_may_be_text_with_a_bom_and_nulls(kit):
    spec = kit.spec("json", '\ufeff{\r\n"type": "object", "required": null, "enum": null}\r\n')
    assert kit.accepts(spec, "{}")
    assert not kit.accepts(spec, "[]")


def test_properties_keep_their_order(kit):
    spec = kit.spec("json", {"properties": {"z": {}, "a": {}}, "required": ["a", "z"], "type": "object"})
    assert kit.accepts(spec, '{"z":1,"a":2}')
    assert not kit.accepts(spec, '{"a":2,"z":1}')


def test_whitespace_is_bounded(kit):
    spec = kit.spec("json", NUMBERS | {"x-guidance": {"whitespace_pattern": " +"}})
    assert kit.accepts(spec, json.dumps([1, 2], indent=4))
    for padding in (" " * 40, "\n" * 40, "\n" + "\t" * 40):
        assert not kit.accepts(spec, f"[1,{padding}2]")
        assert not kit.accepts(spec, f"[1]{padding}")
        assert not kit.accepts(spec, f"{padding}[1]")


def test_a_recursive_reference_works_at_any_depth(kit):
    spec = kit.spec("json", {"type": "array", "items": {"$ref": "#"}})
    assert kit.accepts(spec, "[" * 500 + "]" * 500)
    assert not kit.accepts(spec, "[" * 500 + "1" + "]" * 500)


def test_max_items_in_the_thousands_is_exact(kit):
    spec = kit.spec("json", NUMBERS | {"maxItems": 2000})
    assert kit.accepts(spec, json.dumps([1] * 2000, separators=",:"))
    assert not kit.accepts(spec, json.dumps([1] * 2001, separators=",:"))


def test_a_keyword_of_any_wrong_type_is_served_or_refused(kit):
    keywords = ["type", "properties", "required", "items", "oneOf", "allOf", "$ref", "enum", "format", "$schema"]
    keywords += ["minProperties", "maxProperties", "additionalProperties", "minimum", "exclusiveMinimum", "maxItems"]
    keywords += ["dependencies", "uniqueItems", "discriminator", "not", "pattern", "$defs", "patternProperties"]
    values = [None, True, False, -1, 1.5, 10**400, "", "#", "object", [], [[]], [1], [{}], {}, {"a": 1}, {"a": [[]]}]
    rng, refused = random.Random(0), 0
    for _ in range(500):
        try:
            kit.spec("json", {keyword: rng.choice(values) for keyword in rng.sample(keywords, 3)})
        except InvalidRequest:
            refused += 1
    assert 0 < refused < 500


@pytest.mark.parametrize("stride", [6, pytest.param(1, marks=pytest.mark.slow)])
def test_real_schemas(stride):
    """MaskBench, from JSONSchemaBench (Geng et al. 2025, arXiv:2501.10868)."""
    cases = [json.loads(line) for line in shared_file("data/schemas.jsonl").read_bytes().splitlines()[::stride]]
    counts, notes, _ = check_masks(cases, SMOL)
    assert counts["invalid accepted"] == 0 < counts["invalid rejected"], notes
    assert counts["served"] >= (0.94 if stride == 1 else 0.9) * len(cases), notes
    assert counts["valid rejected"] <= 1 < counts["valid accepted"], notes


@pytest.mark.parametrize("stride", [10, pytest.param(1, marks=pytest.mark.slow)])
def test_random_replies_to_real_schemas_validate(kit, stride):
    rng, finished = random.Random(0), 0
    cases = [json.loads(line) for line in shared_file("data/schemas.jsonl").read_bytes().splitlines()[::stride]]
    for case in cases:
        try:
            spec = kit.spec("json", case["schema"])
        except InvalidRequest:
            continue
        validator = jsonschema.validators.validator_for(case["schema"], jsonschema.Draft202012Validator)
        for tokens in filter(None, [kit.wander(spec, rng, limit=600) for _ in range(4)]):
            assert validator(case["schema"]).is_valid(json.loads(kit.text(tokens))), (case["name"], kit.text(tokens))
            finished += 1
    assert finished > 2 * len(cases)
