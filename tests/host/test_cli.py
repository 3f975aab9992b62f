"""The flags become settings, and docs/configuration.md says what they are."""

import argparse
import re
from dataclasses import fields

import pytest

from kserve_llm.config import Config, parse_size
from kserve_llm.host.flags import build_parser, default_name
from tests.support.server import ROOT


def documented():
    """Each flag in the pages' tables, with the text of its default."""
    pages = "".join((ROOT / "docs" / name).read_text() for name in ("images.md", "configuration.md"))
    return dict(re.findall(r"^\| `(--[\w-]+)` \| *(.*?) *\|", pages, re.M))


def test_the_page_has_every_flag_and_no_other():
    shown = [action for action in build_parser()._actions if action.help != argparse.SUPPRESS]
    flags = {flag for action in shown for flag in action.option_strings} - {"-h", "--help"}
    flags |= {f"--{setting.name}" for setting in fields(Config) if setting.metadata.get("hidden")}
    page = (ROOT / "docs/configuration.md").read_text()
    assert set(re.findall(r"`(--[\w-]+)`", page)) - {"--help"} == flags
    assert "--max_queue" in build_parser().format_help()


@pytest.mark.parametrize("setting", fields(Config), ids=lambda setting: setting.name)
def test_the_page_has_the_default(setting):
    default = setting.metadata["default"]
    cell = documented()[f"--no_{setting.name}" if default is True else f"--{setting.name}"]
    if isinstance(default, bool) or default in (None, (), {}):
        assert not cell.startswith("`")
    else:
        assert (parse_size if setting.metadata.get("size") else type(default))(cell.strip("`")) == default


def test_flags_become_settings():
    words = "--no_speculation --log_text --threads 3 --kv_cache_size 1Gi --model_alias a b --model_alias c"
    flags = build_parser().parse_args(words.split())
    given = Config(**{setting.name: getattr(flags, setting.name) for setting in fields(Config)})
    assert given == Config(
        speculation=False, log_text=True, threads=3, kv_cache_size=2**30, model_alias=["a", "b", "c"]
    )


@pytest.mark.parametrize(("model_id", "name"), [("org/M-1B", "M-1B"), ("s3://a/b/?sig=c", "b"), (None, "model")])
def test_the_default_name(model_id, name):
    assert default_name(model_id) == name
