"""Escaped keys, escaped letters and dates in a call's arguments, under every format."""

import pytest

from kserve_llm.service.request import Tool
from tests.support.text.formats import FAMILIES, enforced_and_read

PERSON = {"type": "object", "properties": {"age": {"type": "integer"}}, "additionalProperties": True}
DATES = {name: {"type": "string", "format": name} for name in ("date", "date-time")}
PROPERTIES = PERSON["properties"] | DATES | {"city": {"type": "string", "maxLength": 9}, "friend": PERSON}
PROPERTIES["street"] = {"type": "string", "pattern": "^.+$"}
SAVE = Tool("save", parameters=PERSON | {"properties": PROPERTIES})


def read_call(kit, name, arguments, *respelling):
    """The arguments that the client gets, or None where the grammar does not admit the call."""
    plan = kit.plan(name, tools=[SAVE], tool_choice="required")
    text = plan.format.calls.write([("save", arguments)])
    read = enforced_and_read(kit, plan, text.replace(*respelling) if respelling else text)
    return read and read.parsed[0][1]


@pytest.mark.parametrize("name", FAMILIES)
def test_only_days_that_exist_are_dates(format_kit, name):
    for key, rest in (("date", ""), ("date-time", "T10:00:00Z")):
        assert read_call(format_kit, name, {key: f"2024-02-29{rest}"}) == {key: f"2024-02-29{rest}"}
        assert read_call(format_kit, name, {key: f"2023-02-29{rest}"}) is None


@pytest.mark.parametrize("name", FAMILIES)
def test_an_escaped_key_cannot_dodge_its_type(format_kit, name):
    assert read_call(format_kit, name, {"age": 3, "friend": {"age": 4, "other": "old"}})
    for arguments in ({"age": 3, "other": "old"}, {"friend": {"age": 3, "other": "old"}}):
        read = read_call(format_kit, name, arguments, "other", r"\u0061ge")
        assert read is None or read.get("friend", read)["age"] == 3  # a format without escapes makes it another key


@pytest.mark.parametrize("name", sorted(set(FAMILIES) - {"gemma4", "glm", "qwen3_coder"}))  # these have no escapes
def test_an_escaped_letter_is_that_letter(format_kit, name):
    assert read_call(format_kit, name, {"city": "Malmö"}, "ö", r"\u00f6") == {"city": "Malmö"}


@pytest.mark.parametrize("name", ["hermes", "lfm2"])
def test_under_a_pattern_an_escaped_letter_cannot_become_a_control_character(format_kit, name):
    assert read_call(format_kit, name, {"street": 'Sö"d\ter'}) == {"street": 'Sö"d\ter'}
    assert read_call(format_kit, name, {"street": "Söder"}, "ö", r"\u001f") is None
