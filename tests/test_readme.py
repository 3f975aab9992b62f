"""The README's commands, run as they are written."""

import json
import re
import socket
import subprocess

import pytest

from tests.kubernetes.programs import running
from tests.support.server import Server, wait_for
from tests.support.shared import ROOT

BLOCKS = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
SERVE, TEST, *OTHERS = (line for block in BLOCKS for line in block.replace("\\\n", "").splitlines())
MOST_TOKENS = 64  # a few seconds on a slow CPU


def test_ci_runs_the_test_command():
    assert TEST.partition("#")[0].strip() in (ROOT / ".ci/run").read_text().splitlines()


@pytest.mark.slow
def test_each_command_gives_a_short_answer(tmp_path):
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", 8080))
        except OSError:
            pytest.skip("the README's port 8080 is taken")
    with running(["sh", "-c", SERVE], tmp_path / "log", cwd=ROOT) as process:
        server = Server("readme", "http://127.0.0.1:8080", "", process, tmp_path / "log")
        wait_for(lambda: server.answers("/v2/health/ready"), "readiness", seconds=500)
        for command in OTHERS:
            before = server.metric("kserve_llm_generated_tokens_total")
            output = subprocess.run(["sh", "-c", command], cwd=ROOT, capture_output=True, check=True).stdout
            assert output, command
            if command.startswith("curl"):
                assert "error" not in json.loads(output), command
                # The limit is in the command, so that no model can write for minutes.
                assert int(re.search(r'"max_(?:new_)?tokens": (\d+)', command)[1]) <= MOST_TOKENS
                assert 0 < server.metric("kserve_llm_generated_tokens_total") - before <= MOST_TOKENS
