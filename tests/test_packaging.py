"""Installed as users install it, the package serves a GGUF file from another folder, on the fast kernels."""

import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import httpx
import pytest

from tests.kernels.cpu.kit import NATIVE
from tests.support.checkpoints.gguf_files import Source
from tests.support.server import serve
from tests.support.shared import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not NATIVE, reason="no C++ kernels")]


@pytest.fixture(scope="module")
def gguf_file(tiny_model, tmp_path_factory):
    return Source(tiny_model).write(tmp_path_factory.mktemp("gguf") / "tiny.gguf", "Q8_0")


def run(*command, **options):
    subprocess.run([str(word) for word in command], check=True, **options)


def install(folder, requirement, **options):
    """A new venv that borrows this one's dependencies, but not its copy of the package. Returns its bin folder."""
    venv.create(folder)
    python = folder / "bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-deps", requirement, **options)
    (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin"


def log_of_a_reply(bin_folder, model, cwd):
    with serve(model, python=bin_folder / "kserve-llm", program=(), cwd=cwd) as server:
        body = {"text_input": "hello", "parameters": {"max_tokens": 3, "ignore_eos": True, "details": True}}
        reply = httpx.post(f"{server.url}/v2/models/tiny/generate", json=body, timeout=60)
        assert len(reply.json()["details"]["logprobs"]) == 3
        assert httpx.get(f"{server.url}/playground").status_code == 200
        where = [bin_folder / "python", "-c", "import kserve_llm; print(kserve_llm.__file__)"]
        assert Path(subprocess.check_output(where, cwd=cwd, text=True)).is_relative_to(bin_folder.parent)
        return server.log()


def test_a_wheel_built_from_the_source_archive(tmp_path, gguf_file):
    run("git", "clone", "-q", ROOT, tmp_path / "clone")
    run(sys.executable, "-m", "build", "--outdir", tmp_path, tmp_path / "clone")
    (wheel,) = tmp_path.glob("*-abi3-*.whl")
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"kserve_llm"}
    log = log_of_a_reply(install(tmp_path / "venv", wheel), gguf_file, tmp_path)
    assert f"{NATIVE[0]} kernels" in log


def test_an_install_from_git(tmp_path, gguf_file):
    log = log_of_a_reply(install(tmp_path / "venv", f"git+file://{ROOT}"), gguf_file, tmp_path)
    assert f"{NATIVE[0]} kernels" in log


def test_without_a_compiler_the_reference_kernels_serve_and_the_log_says_so(tmp_path, gguf_file):
    no_compiler = os.environ | {"CC": "false", "CXX": "false", "PIP_NO_CACHE_DIR": "1"}
    log = log_of_a_reply(install(tmp_path / "venv", f"git+file://{ROOT}", env=no_compiler), gguf_file, tmp_path)
    assert "reference kernels" in log
    assert "not built" in log
