"""The rendered container's own command, arguments and environment, in a sandbox that stands in for the kubelet."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import yaml

from tests.kubernetes.programs import CHART, pod_of, program, render, run, running
from tests.support.adapters import save_adapter
from tests.support.server import Server, free_port, serve, wait_for
from tests.support.shared import ROOT
from tests.support.tasks import save_model

pytestmark = pytest.mark.slow
SECRETS = {("keys", "API_KEYS"): "first,second\n", ("teams", "tenants.yaml"): "tenants: {red: {keys: third}}"}
PROCESSOR = """
import os
from kserve_llm import LogitsProcessor

assert os.getuid() == 1000 and not os.access(os.getcwd(), os.W_OK)

class OnlyA(LogitsProcessor):
    def apply(self, logits):
        logits[8 + ord("a")] += 1000
        return logits
"""


def sandboxed(pod, folders, **overrides):
    """The command that runs a pod's container as its user, with its root, volumes and environment."""
    (container,) = pod["containers"]
    security, volumes = container["securityContext"], {each["name"]: each for each in pod.get("volumes", [])}
    words = [program("bwrap"), "--unshare-user", "--uid", security["runAsUser"], "--gid", security.get("runAsGroup", 0)]
    words += ["--ro-bind" if security["readOnlyRootFilesystem"] else "--bind", "/", "/", "--cap-drop", "ALL"]
    words += ["--dev", "/dev", "--tmpfs", "/mnt", "--die-with-parent"]
    if subprocess.run([*map(str, words), "true"]).returncode:
        pytest.skip("this machine allows no user namespaces")
    for mount in container.get("volumeMounts", []):
        volume = volumes[mount["name"]]
        if "emptyDir" in volume:
            words += ["--tmpfs", mount["mountPath"]]
        elif secret := volume.get("secret"):
            for item in secret["items"]:
                (file := folders["secrets"] / item["path"]).write_text(SECRETS[secret["secretName"], item["key"]])
                words += ["--ro-bind", file, f"{mount['mountPath']}/{item['path']}"]
        else:
            name = (
                volume["configMap"]["name"] if "configMap" in volume else volume["persistentVolumeClaim"]["claimName"]
            )
            words += ["--ro-bind", folders[name] / mount.get("subPath", ""), mount["mountPath"]]
    for folder in (ROOT, sys.prefix):  # a volume may have hidden them
        words += ["--ro-bind", folder, folder]
    env = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}", "OMP_WAIT_POLICY": "passive"}
    for variable in container["env"]:
        secret = variable.get("valueFrom", {}).get("secretKeyRef")
        env[variable["name"]] = SECRETS[secret["name"], secret["key"]] if secret else variable["value"]
    words += ["--clearenv", *(word for pair in (env | overrides).items() for word in ("--setenv", *pair))]
    return [*map(str, words), "--chdir", str(ROOT), *container["command"], *container.get("args", [])]


def notes(values, tmp_path):
    """Helm prints NOTES.txt only on installing, so it is rendered here as a ConfigMap's value."""
    text = (CHART / "templates/NOTES.txt").read_text()
    (tmp_path / "templates").mkdir(parents=True)
    for name in ("Chart.yaml", "values.yaml", "templates/_helpers.tpl"):
        (tmp_path / name).write_text((CHART / name).read_text())
    holder = '{{ define "notes" }}' + text + '{{ end }}\nnotes: {{ include "notes" . | toJson }}'
    (tmp_path / "templates/notes.yaml").write_text(holder)
    return yaml.safe_load(run("helm", "template", "llm", tmp_path, "-f", "-", input=yaml.dump(values)))["notes"]


@pytest.mark.parametrize(("mode", "kind"), [("kserve", "Standard"), ("kserve", "Knative"), ("deployment", "Standard")])
def test_the_container_serves(mode, kind, tiny_model, tmp_path):
    import psutil

    save_adapter(tiny_model, tmp_path / "lora/tuned")
    (tmp_path / "only.py").write_text(PROCESSOR)
    folders = {"models": Path(tiny_model).parent, "adapters": tmp_path, "code": tmp_path, "secrets": tmp_path}
    values = {
        "mode": mode,
        "deploymentMode": kind,
        "knative": {"features": ["kubernetes.podspec-persistent-volume-claim"] if kind == "Knative" else []},
        "model": {"uri": f"pvc://models/{Path(tiny_model).name}", "aliases": ["one", "two"]},
        "apiKeys": {"secret": "keys"},
        "tenants": {"secret": "teams"},
        "adapters": {"uri": "pvc://adapters/lora", "preload": {"early": "/mnt/adapters/tuned"}},
        "logitsProcessors": {"configMap": "code", "names": ["only.py:OnlyA"]},
        "ports": {"http": free_port(), "grpc": free_port()},
        "extraArgs": ["--host=127.0.0.1", "--kv_cache_size=16Mi"],
    }
    objects, log = render("llm", values), tmp_path / "server.log"
    pod = pod_of(objects)
    (container,) = pod["containers"]
    with running(sandboxed(pod, folders), log) as process:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            get = container[probe]["httpGet"]
            server = Server("llm", f"http://127.0.0.1:{get['port']}", "", process, log)
            wait_for(lambda: server.answers(get["path"]), probe, seconds=400)  # noqa: B023

        assert subprocess.check_output(sandboxed(objects["Pod"]["spec"], folders, URL=server.url))
        refused = subprocess.run(sandboxed(objects["Pod"]["spec"], folders, URL=server.url, API_KEYS="wrong"))
        assert refused.returncode
        as_tenant = render("llm", values | {"apiKeys": {"secret": ""}})["Pod"]["spec"]
        assert subprocess.check_output(sandboxed(as_tenant, folders, URL=server.url))

        curl = "curl" + notes(values, tmp_path / "notes").partition("curl")[2].replace(
            "http://127.0.0.1:8080", server.url
        )
        env = os.environ | {"API_KEY": "second", "URL": server.url}
        assert b'"text_output"' in subprocess.check_output(["sh", "-c", curl], env=env)

        body = {"text_input": "hello", "parameters": {"max_tokens": 3, "logits_processors": ["OnlyA"]}}
        for name in ("one", "two", "tuned", "early"):
            url = f"{server.url}/v2/models/{name}/generate"
            assert (
                httpx.post(url, json=body, headers={"x-api-key": "first"}, timeout=120).json()["text_output"] == "aaa"
            )

        (main,) = psutil.Process(process.pid).children()
        main.send_signal(signal.SIGTERM)
        assert process.wait(120) == 0
    assert "Read-only file system" not in log.read_text()


def test_helms_test_passes_for_a_model_that_does_not_generate(tmp_path):
    save_model(tmp_path, "BertModel")
    pod = render("llm", {"model": {"uri": "hf://org/embedder"}})["Pod"]["spec"]
    with serve(tmp_path, name="llm") as server:
        assert subprocess.check_output(sandboxed(pod, {}, URL=server.url)).startswith(b'{"predictions"')


def test_a_model_is_read_through_a_sidecars_late_link(tiny_model, tmp_path):
    """The sidecar has the model at /models, where the server sees nothing. Both are a user that no image knows."""
    port, link, log = free_port(), tmp_path / "models", tmp_path / "log"
    user = [program("bwrap"), "--unshare-user", "--uid", "1010", "--gid", "0", "--die-with-parent"]
    if subprocess.run([*user, "--bind", "/", "/", "true"]).returncode:
        pytest.skip("this machine allows no user namespaces")
    system = [word for folder in ("/usr", "/bin", "/lib", "/lib64") for word in ("--ro-bind-try", folder, folder)]
    sidecar = [program("bwrap"), "--unshare-user", "--die-with-parent", *system, "--ro-bind", tiny_model, "/models"]
    sidecar += ["--bind", tmp_path, "/mnt", "sh", "-c", "ln -s /proc/$$/root/models /mnt/models && sleep infinity"]
    server = [sys.executable, "-m", "kserve_llm", f"--model_dir={link}", "--host=127.0.0.1", f"--http_port={port}"]
    server += ["--enable_grpc=false", "--kv_cache_size=16Mi"]
    script = f"{shlex.join(server)} & until grep -q Waiting {log}; do sleep 1; done; {shlex.join(map(str, sidecar))}"
    env = {"PATH": os.defpath, "HOME": str(tmp_path), "MODEL_INIT_MODE": "async", "OMP_WAIT_POLICY": "passive"}
    with running([*user, "--dev-bind", "/", "/", "sh", "-c", script], log, cwd=ROOT, env=env) as process:
        running_server = Server("model", f"http://127.0.0.1:{port}", "", process, log)
        wait_for(lambda: running_server.answers("/v2/health/ready") or "Cannot start" in log.read_text(), "it", 400)
        assert "Cannot start" not in log.read_text()
        body = {"text_input": "hello", "parameters": {"guided_choice": ["world"]}}
        reply = httpx.post(f"{running_server.url}/v2/models/model/generate", json=body, timeout=120)
        assert reply.json()["text_output"] == "world"
