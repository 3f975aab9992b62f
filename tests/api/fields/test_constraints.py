import json

import pytest

from kserve_llm.api.fields.constraints import ConstraintFields, constraint_from_format
from kserve_llm.config import Config
from kserve_llm.errors import InvalidRequest
from kserve_llm.types import ProcessorSpec

SCHEMA = {"type": "object", "properties": {"z": {}, "a": {}}}


@pytest.mark.parametrize(
    ("body", "kind", "value"),
    [
        ({"grammar": {"type": "json", "value": SCHEMA}}, "json", SCHEMA),
        ({"grammar": {"type": "json_object", "value": "{}"}}, "json", {}),
        ({"grammar": {"type": "json_schema", "value": {"name": "a", "schema": SCHEMA}}}, "json", SCHEMA),
        ({"grammar": {"type": "regex", "value": ""}}, "regex", ""),
        ({"grammar": {"type": "lark", "value": "start: /a/"}}, "lark", "start: /a/"),
        ({"grammar": {"type": "choice", "value": ["a"]}}, "choice", ["a"]),
        ({"schema": SCHEMA, "grammar": None, "response_format": {"type": "text"}}, "json", SCHEMA),
        ({"schema": {}}, "json", {}),
        ({"response_format": {"type": "json_object", "schema": None}}, "json_object", None),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, "json", SCHEMA),
        ({"response_format": {"type": "json_object", "value": SCHEMA}}, "json", SCHEMA),
        ({"response_format": {"type": "regex", "value": "a"}}, "regex", "a"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA, "strict": True}}},
            "json",
            SCHEMA,
        ),
        ({"structured_outputs": {"json": SCHEMA, "regex": None, "disable_any_whitespace": False}}, "json", SCHEMA),
        ({"structured_outputs": json.dumps({"choice": ["a"]})}, "choice", ["a"]),
        ({"structured_outputs": {"json_object": True}}, "json_object", None),
        ({"structured_outputs": {"grammar": "start: /a/"}}, "lark", "start: /a/"),
        ({"guided_json": SCHEMA}, "json", SCHEMA),
        ({"guided_regex": "a"}, "regex", "a"),
        ({"guided_choice": []}, "choice", []),
        ({"guided_grammar": "start: /a/"}, "lark", "start: /a/"),
    ],
)
def test_each_spelling(body, kind, value):
    constraint = ConstraintFields.model_validate(body).constraint(Config())
    assert (constraint.kind, json.dumps(constraint.value)) == (kind, json.dumps(value))
    assert constraint.field.startswith(next(iter(body)))


def test_the_format_of_responses():
    constraint = constraint_from_format({"type": "json_schema", "name": "a", "schema": SCHEMA}, "text.format")
    assert (constraint.value, constraint.field) == (SCHEMA, "text.format.schema")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"guided_regex": "a", "schema": SCHEMA}, "`guided_regex` cannot be combined with `schema`"),
        ({"structured_outputs": {"regex": "a", "json": SCHEMA}}, "cannot be combined"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "does not support 'structural_tag'"),
        ({"structured_outputs": {"json": SCHEMA, "disable_additional_properties": True}}, "disable_additional"),
        ({"structured_outputs": "{"}, "is not valid JSON"),
        ({"structured_outputs": "[]"}, "must be an object"),
        ({"guided_whitespace_pattern": " "}, "`guided_whitespace_pattern` is not supported"),
        ({"response_format": {"type": "xml"}}, "`response_format.type` must be one of"),
        ({"response_format": {"type": ["regex"]}}, "`response_format.type` must be one of"),
        ({"response_format": {"type": "json_schema"}}, "needs a schema"),
        ({"response_format": {"type": "json_schema", "json_schema": SCHEMA}}, "json_schema.schema` is required"),
        ({"response_format": {"type": "json_object", "properties": {}}}, "does not support 'properties'"),
        ({"response_format": {"type": "text", "schema": SCHEMA}}, "does not support 'schema'"),
        ({"grammar": {"type": "regex"}}, "`grammar.value` is required"),
        ({"logits_processors": ["a"] * 17}, "`logits_processors` must hold at most 16, got 17"),
        ({"logits_processors": [{"name": "a", "arguments": {"ids": [1] * 30000}}]}, "at most 65536 characters"),
        ({"logits_processors": [{"qualname": "os.system"}]}, "does not support 'qualname'"),
        ({"logits_processors": ["a", {"name": "a", "arguments": [1]}]}, "`logits_processors[1].arguments`"),
    ],
)
def test_refusals(body, message):
    fields = ConstraintFields.model_validate(body)
    with pytest.raises(InvalidRequest) as caught:
        fields.constraint(Config()) or fields.processors()
    assert message in str(caught.value)


def test_processors():
    fields = ConstraintFields(logits_processors=["A", {"name": "B", "arguments": {"x": 1}}])
    assert fields.processors() == [ProcessorSpec("A"), ProcessorSpec("B", {"x": 1})]
