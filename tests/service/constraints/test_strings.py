"""Escapes, keys and dates, in which llguidance alone admits what is invalid."""

import datetime
import itertools
import json

import pytest

AGE = {"type": "object", "properties": {"age": {"type": "integer"}}}
OPEN_OBJECTS = {
    "plain": AGE,
    "typed additional keys": AGE | {"additionalProperties": {"type": "string"}},
    "a reference": {"$ref": "#/$defs/age", "$defs": {"age": AGE}},
    "branches": {"anyOf": [AGE, {"type": "null"}]},
    "two halves": {"allOf": [AGE, {"properties": {"name": {"type": "string"}}}]},
    "recursive": AGE | {"properties": AGE["properties"] | {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}},
    "a pattern": {"type": "object", "patternProperties": {"^a": {"type": "integer"}}},
    "a pattern in the other half": {"allOf": [AGE, {"patternProperties": {"^x-": {"type": "string"}}}]},
}


@pytest.mark.parametrize("name", OPEN_OBJECTS)
def test_an_escaped_key_cannot_dodge_its_type(kit, name):
    spec = kit.spec("json", OPEN_OBJECTS[name])
    assert kit.accepts(spec, '{"age": 3}')
    assert kit.accepts(spec, '{"age": 3, "größe": "tall"}') == ("pattern" not in name)
    for key in ("age", r"\u0061ge", r"ag\u0065"):
        assert not kit.accepts(spec, f'{{"age": 3, "{key}": "old"}}')
        assert not kit.accepts(spec, f'{{"{key}": "old"}}')


def test_a_model_that_tries_to_close_the_object_inside_a_key_has_a_way_out(kit):
    spec = kit.spec("json", AGE)
    assert kit.accepts(spec, '{"age": 3, "": 0}')
    assert kit.accepts(spec, '{"age": 3, "{a}": "b"}')
    assert not kit.accepts(spec, '{"age": 3, "}}": 0}')


def test_a_key_that_needs_an_escape_has_one_spelling(kit):
    spec = kit.spec("json", {"properties": {'a"\n': {"type": "integer"}}, "required": ['a"\n'], "type": "object"})
    assert kit.accepts(spec, r'{"a\"\n": 1, "b": 2}')
    assert not kit.accepts(spec, r'{"a\"\n": 1, "a\"\u000a": "old"}')


@pytest.mark.parametrize("schema", [{}, {"type": "string"}, {"type": "string", "minLength": 7, "maxLength": 7}])
def test_any_character_may_be_escaped(kit, schema):
    spec = kit.spec("json", schema)
    assert kit.accepts(spec, json.dumps("Malmö 🦊"))
    assert not kit.accepts(spec, r'"Malm\ud83e x"')  # half a character


def exists(year, month, day):
    try:
        return bool(datetime.date(year, month, day))
    except ValueError:
        return False


@pytest.mark.parametrize(("name", "rest"), [("date", ""), ("date-time", "T23:59:59.5+01:00")])
def test_only_days_that_exist_are_dates(kit, name, rest):
    spec = kit.spec("json", {"type": "string", "format": name})
    leap_days = [(year, 2, 29) for year in (0, 4, 400, 1900, 2000, 2100, *range(2008, 2030))]
    for year, month, day in [*leap_days, (0, 1, 1), *itertools.product([2023], range(14), [0, 1, 28, 29, 30, 31, 32])]:
        assert kit.accepts(spec, f'"{year:04}-{month:02}-{day:02}{rest}"') == exists(year, month, day)


def test_a_date_keeps_its_own_pattern_and_a_minute_has_sixty_seconds(kit):
    spec = kit.spec("json", {"type": "string", "format": "date-time", "pattern": "^202"})
    assert kit.accepts(spec, '"2024-02-29T10:00:59Z"')
    for wrong in ("2016-02-29T10:00:59Z", "2023-02-29T10:00:59Z", "2024-02-29T10:00:60Z"):
        assert not kit.accepts(spec, f'"{wrong}"')
