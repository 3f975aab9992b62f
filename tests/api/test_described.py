"""openapi/ says what the code does."""

import json
import re

import jsonschema
import pytest

from tests.support.server import ROOT

DOCUMENTS = sorted((ROOT / "openapi").glob("*.json"))


def test_openapi_is_up_to_date():
    from kserve_llm.api.openapi import files

    stored = {file.name: json.loads(file.read_text()) for file in DOCUMENTS}
    fresh = {name: json.loads(text) for name, text in files().items()}
    assert stored == fresh, "run: python -m kserve_llm.api.openapi openapi"


@pytest.mark.parametrize(
    ("name", "required"),
    [
        ("ServerLive", ["live", "status"]),
        ("ServerReady", ["ready"]),
        ("ModelReady", ["ready", "name"]),
        ("LoadResponse", ["name", "load"]),
        ("UnloadResponse", ["name", "unload"]),
    ],
)
def test_each_v2_answer_is_described_with_the_fields_that_it_has(name, required):
    """Generated clients take their classes from these."""
    schema = json.loads((ROOT / "openapi/v2.json").read_text())["components"]["schemas"][name]
    assert list(schema["properties"]) == schema["required"] == required


@pytest.mark.parametrize("file", DOCUMENTS, ids=lambda file: file.name)
def test_every_field_is_described(file):
    schemas = json.loads(file.read_text())["components"]["schemas"]
    for schema in schemas.values():
        jsonschema.Draft202012Validator.check_schema(schema)
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', file.read_text())) == schemas.keys()
    properties = {
        f"{name}.{field}": each for name in schemas for field, each in schemas[name].get("properties", {}).items()
    }
    assert len(properties) > 50
    assert [name for name, each in properties.items() if not each.get("description")] == []
