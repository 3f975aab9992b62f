"""Requests made up from openapi/: none gives a 5xx, and no reply is off its schema."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import serve
from tests.support.shared import ROOT

pytestmark = pytest.mark.slow
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


@pytest.fixture(scope="module")
def server(tiny_model):
    # Any name reaches the model, so that made-up requests get further than a 404.
    with serve(tiny_model, "--model_alias", "*", "--max_model_len", 128, "--threads", 1) as server:
        yield server


def fuzz(server, spec, folder, *options):
    command = [Path(sys.executable).with_name("schemathesis"), "run", spec, "--url", server.url, "--checks", CHECKS]
    command += ["--max-examples", "80", "--seed", "1", "--phases", "fuzzing", "--suppress-health-check", "all"]
    result = subprocess.run([*command, *options], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]
    records = re.split(r"\n(?=\d{4}-\d\d-\d\d )", server.log())
    # KServe logs each of its own refusals with a traceback.
    assert not [each for each in records if "Traceback" in each and "\nkserve.errors." not in each]


@pytest.mark.parametrize("spec", sorted((ROOT / "openapi").iterdir()), ids=lambda path: path.stem)
def test_made_up_requests(server, spec, tmp_path):
    fuzz(server, spec, tmp_path)


def test_made_up_predictions(tmp_path):
    with serve("sentence-transformers/all-MiniLM-L6-v2", "--model_name", "0", "--threads", 1) as server:
        # Schemathesis makes up the name 0 most often.
        fuzz(server, ROOT / "openapi/v2.json", tmp_path, "--include-path-regex", ":predict|/infer")
