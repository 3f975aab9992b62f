"""The real programs that these tests run, which .ci/install-tools puts in .tools/bin."""

import contextlib
import json
import os
import shutil
import signal
import subprocess

import pytest
import yaml

from tests.support.server import Server, free_port
from tests.support.shared import ROOT

CHART = ROOT / "charts/kserve-llm"
EXAMPLES = sorted((ROOT / "examples/kubernetes").glob("*.yaml"))
NGINX = """
daemon off; master_process off; pid nginx.pid; events {}
user root root;  # ignored unless it is root already, and then its default group may not exist
http {
    access_log off;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    %s
    server { listen 127.0.0.1:%d; proxy_http_version 1.1; proxy_read_timeout 610s; %s }
}
"""


def program(name):
    path = shutil.which(name, path=f"{ROOT / '.tools/bin'}{os.pathsep}{os.environ['PATH']}")
    if path is None:
        pytest.skip(f"{name} is not installed: see .ci/install-tools")
    return path


def run(name, *arguments, fails=False, **options):
    """The output, or with `fails` the error."""
    done = subprocess.run([program(name), *map(str, arguments)], capture_output=True, text=True, **options)
    assert bool(done.returncode) == fails, done.stdout + done.stderr
    return done.stdout + done.stderr if fails else done.stdout


@contextlib.contextmanager
def running(command, log_file, **options):
    with open(log_file, "w") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, start_new_session=True, **options)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextlib.contextmanager
def nginx(folder, location, outside=""):
    """A gateway on a free port, with this `location` block, and `outside` beside its server."""
    port, log = free_port(), folder / "log"
    (folder / "nginx.conf").write_text(NGINX % (outside, port, location))
    with running([program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"], log) as process:
        yield Server("nginx", f"http://127.0.0.1:{port}", "", process, log)


def template(name, values, *flags, fails=False):
    values = json.dumps({"image": "registry.example/kserve-llm:cpu"} | values)
    return run("helm", "template", name, CHART, "-n", "default", "-f", "-", *flags, input=values, fails=fails)


def render(name, values):
    """The chart's objects, by kind."""
    return {each["kind"]: each for each in yaml.safe_load_all(template(name, values)) if each}


def pod_of(objects):
    """The Deployment's pod, or the runtime's and the InferenceService's, joined as KServe's controller joins them."""
    if "Deployment" in objects:
        return objects["Deployment"]["spec"]["template"]["spec"]
    service, runtime = objects["InferenceService"], objects["ServingRuntime"]["spec"]
    predictor = service["spec"]["predictor"]
    model, (container,) = predictor["model"], runtime["containers"]
    assert model["runtime"] == objects["ServingRuntime"]["metadata"]["name"]
    assert model["modelFormat"]["name"] in [each["name"] for each in runtime["supportedModelFormats"]]
    joined = model | container
    joined |= {key: container[key] + model.get(key, []) for key in ("args", "env", "volumeMounts")}
    joined["args"] = [word.replace("{{.Name}}", service["metadata"]["name"]) for word in joined["args"]]
    volumes = runtime["volumes"] + predictor.get("volumes", [])
    if model.get("storageUri", "").startswith("pvc://"):
        claim, _, folder = model["storageUri"].removeprefix("pvc://").partition("/")
        volumes.append({"name": "kserve-pvc-source", "persistentVolumeClaim": {"claimName": claim}})
        joined["volumeMounts"].append({"name": "kserve-pvc-source", "mountPath": "/mnt/models", "subPath": folder})
    return predictor | {"containers": [joined], "volumes": volumes}
