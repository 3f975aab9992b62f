"""Requests made up from openapi/: none gives a 5xx, and no reply is off its schema."""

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


@pytest.mark.parametrize("spec", sorted((ROOT / "openapi").iterdir()), ids=lambda path: path.stem)
def test_made_up_requests(server, spec, tmp_path):
    command = [Path(sys.executable).with_name("schemathesis"), "run", spec, "--url", server.url, "--checks", CHECKS]
    command += ["--max-examples", "80", "--seed", "1", "--phases", "fuzzing", "--suppress-health-check", "all"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]
    assert "Traceback" not in server.log()
