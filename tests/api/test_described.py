"""openapi/ and docs/configuration.md say what the code does."""

import json
import re
from dataclasses import fields

import jsonschema
import pytest

from kserve_llm.config import Config, parse_size
from kserve_llm.host.cli import _default_name, build_parser
from tests.support.server import ROOT

DOCUMENTS = sorted((ROOT / "openapi").glob("*.json"))


def test_openapi_is_up_to_date():
    from kserve_llm.api.openapi import files

    stored = {file.name: json.loads(file.read_text()) for file in DOCUMENTS}
    fresh = {name: json.loads(text) for name, text in files().items()}
    assert stored == fresh, "run: python -m kserve_llm.api.openapi openapi"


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


def documented():
    """Each flag in the page's tables, with the text of its default."""
    return dict(re.findall(r"^\| `(--[\w-]+)` \| *(.*?) *\|", (ROOT / "docs/configuration.md").read_text(), re.M))


def test_the_page_has_every_flag_and_no_other():
    flags = {flag for action in build_parser()._actions for flag in action.option_strings} - {"-h", "--help"}
    page = (ROOT / "docs/configuration.md").read_text()
    assert set(re.findall(r"`(--[\w-]+)`", page)) - {"--help"} == flags
    assert "--max_queue" in build_parser().format_help()


@pytest.mark.parametrize("setting", fields(Config), ids=lambda setting: setting.name)
def test_the_page_has_the_default(setting):
    default = setting.metadata["default"]
    cell = documented()[f"--no_{setting.name}" if default is True else f"--{setting.name}"]
    if isinstance(default, bool) or default in (None, (), {}):
        assert "`" not in cell
    else:
        assert (parse_size if setting.metadata.get("size") else type(default))(cell.strip("`")) == default


def test_flags_become_settings():
    words = "--no_speculation --log_text --threads 3 --kv_cache_size 1Gi --model_alias a b --model_alias c"
    flags = build_parser().parse_args(words.split())
    given = Config(**{setting.name: getattr(flags, setting.name) for setting in fields(Config)})
    assert given == Config(
        speculation=False, log_text=True, threads=3, kv_cache_size=2**30, model_alias=["a", "b", "c"]
    )


@pytest.mark.parametrize(("model_id", "name"), [("org/Model-1B", "Model-1B"), ("s3://a/b/", "b"), (None, "model")])
def test_the_default_name(model_id, name):
    assert _default_name(model_id) == name
