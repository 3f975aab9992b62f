"""The image, as far as it can be checked with no container engine."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import yaml

from tests.kernels.cpu.kit import NATIVE
from tests.kubernetes.programs import CHART, program, run
from tests.support.server import serve
from tests.support.shared import ROOT

WORKFLOWS = ROOT / ".github/workflows"


def test_the_workflows_pass_actionlint():
    assert run("actionlint", *WORKFLOWS.iterdir()) == ""


def test_a_release_packs_a_chart_that_names_its_own_images(tmp_path):
    jobs = yaml.safe_load((WORKFLOWS / "release.yml").read_text())["jobs"]
    scripts = {step["id"]: step["run"] for job in jobs.values() for step in job.get("steps", ()) if "id" in step}
    shutil.copytree(CHART, tmp_path / "charts/kserve-llm")
    (tmp_path / "pyproject.toml").write_text('version = "1.2.3"\n')
    env = {"PATH": f"{Path(program('helm')).parent}{os.pathsep}{os.defpath}", "HOME": str(tmp_path)}
    env |= {"REGISTRY": "registry.example", "GITHUB_REPOSITORY_OWNER": "Some-One", "GITHUB_OUTPUT": "names"}

    def step(name, fails=False, **more):
        return run("bash", "-ec", scripts[name], cwd=tmp_path, env=env | more, fails=fails)

    assert "another version" in step("names", True, GITHUB_REF_NAME="v1.2.4")
    assert "repository variable" in step("names", True, GITHUB_REF_NAME="v1.2.3", REGISTRY="")
    step("names", GITHUB_REF_NAME="v1.2.3")
    names = (line.split("=") for line in (tmp_path / "names").read_text().split())
    step("package", **{name.upper(): value for name, value in names})
    for gpus, target in enumerate(["cpu", "cuda"]):
        values = f"model.uri=hf://a/b,gpu.count={gpus}"
        manifest = run("helm", "template", "llm", tmp_path / "kserve-llm-1.2.3.tgz", "--set", values)
        assert set(re.findall(r'image: "?([^"\s]+)', manifest)) == {
            f"registry.example/some-one/kserve-llm:1.2.3-{target}"
        }


@pytest.mark.slow
def test_the_dockerfile_passes_hadolint():
    assert run("hadolint", ROOT / "Dockerfile") == ""


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_install_steps_give_a_server_with_kernels(tiny_model, tmp_path):
    source, venv = tmp_path / "source", tmp_path / "venv"
    source.mkdir()
    for name in re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
        else:
            shutil.copy(ROOT / name, source)
    stage = (ROOT / "Dockerfile").read_text().replace("\\\n", "").split("\nFROM ")[1]
    env = dict(re.findall(r'^ARG (\w+)="?([^"\n]*)', stage, re.M)) | os.environ | {"VIRTUAL_ENV": str(venv)}
    env["PATH"] = os.pathsep.join([f"{venv}/bin", str(Path(sys.executable).parent), env["PATH"]])
    try:
        for step in re.findall(r"^RUN (.+)", stage, re.M):
            subprocess.run(["sh", "-c", step], cwd=source, env=env, check=True)
        shutil.rmtree(source)
        subprocess.run([venv / "bin/python", "-c", "import kserve_storage, opentelemetry.sdk"], check=True)
        flags = ["--kv_cache_size=16Mi", *(f"--kernels={name}" for name in NATIVE[-1:])]
        with serve(tiny_model, *flags, python=venv / "bin/python", cwd=tmp_path) as server:
            body = {"text_input": "hello", "parameters": {"guided_choice": ["world"]}}
            reply = httpx.post(f"{server.url}/v2/models/tiny/generate", json=body, timeout=120)
            assert reply.json()["text_output"] == "world"
            assert httpx.get(f"{server.url}/playground").is_success
    finally:
        shutil.rmtree(venv, ignore_errors=True)  # over a gigabyte, which pytest would keep
