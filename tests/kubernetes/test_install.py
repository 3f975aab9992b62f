"""Helm and kubectl against a real API server. It checks schemas only: no controller runs, and no pod starts."""

import gzip
import json
import os
import secrets
import shutil
import subprocess

import pytest
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.kubernetes.programs import CHART, EXAMPLES, program, run, running
from tests.support.server import free_port, wait_for
from tests.support.shared import shared_file

MONITORING = {"PodMonitor", "PrometheusRule", "ConfigMap"}
KINDS = {
    "kserve": {"ServingRuntime", "InferenceService", "PodDisruptionBudget", *MONITORING},
    "runtime": {"ClusterServingRuntime", "PodMonitor"},
    "knative": {"ServingRuntime", "InferenceService", "PodDisruptionBudget", *MONITORING},
    "knative-runtime": {"ServingRuntime"},
    "deployment": {"Deployment", "Service", "PodDisruptionBudget", *MONITORING},
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Runs helm or kubectl against the API server, and against no cluster of the user's."""
    definitions = sorted(shared_file("data/crds").glob("*.yaml.gz"))
    etcd, apiserver, kubectl, _ = map(program, ("etcd", "kube-apiserver", "kubectl", "helm"))
    folder, token = tmp_path_factory.mktemp("cluster"), secrets.token_hex()
    store, peer, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    (folder / "key").write_bytes(ec.generate_private_key(ec.SECP256R1()).private_bytes(*form))
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    address = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "apiserver.crt")}
    config = {
        "clusters": [{"name": "test", "cluster": address}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "config").write_text(json.dumps(config))
    (folder / "config").chmod(0o600)
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "KUBECONFIG": str(folder / "config")}
    etcd_flags = f"""--data-dir=etcd --unsafe-no-fsync --listen-client-urls={store} --advertise-client-urls={store}
        --listen-peer-urls={peer} --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}"""
    apiserver_flags = f"""--etcd-servers={store} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
        --endpoint-reconciler-type=none --secure-port={port} --cert-dir=. --token-auth-file=tokens
        --authorization-mode=RBAC --service-account-key-file=key --service-account-signing-key-file=key
        --service-account-issuer=https://kubernetes.default.svc --service-cluster-ip-range=10.0.0.0/24
        --disable-admission-plugins=ServiceAccount --feature-gates=ImageVolume=true"""

    def call(*command, **options):
        return run(*command, env=env, **options)

    def lists(resources):
        assert process.poll() is None, (folder / "apiserver.log").read_text()
        done = subprocess.run([kubectl, "get", resources], env=env, capture_output=True)
        if done.returncode:
            shutil.rmtree(folder / ".kube", ignore_errors=True)  # kubectl remembers which kinds there are
        return not done.returncode

    with (
        running([etcd, *etcd_flags.split()], folder / "etcd.log", cwd=folder),
        running([apiserver, *apiserver_flags.split()], folder / "apiserver.log", cwd=folder) as process,
    ):
        # Each look starts kubectl, which would take a whole core from the API server.
        wait_for(lambda: lists("namespace/default"), "the API server", seconds=300, every=0.5)
        for file in definitions:
            call("kubectl", "create", "--validate=false", "-f", "-", input=gzip.decompress(file.read_bytes()).decode())
        wait_for(lambda: lists(",".join(file.name.partition(".")[0] for file in definitions)), "the definitions")
        call("kubectl", "label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted")
        yield call


def test_each_mode_has_a_values_file():
    modes = json.loads((CHART / "values.schema.json").read_text())["properties"]["mode"]["enum"]
    assert {file.name for file in (CHART / "ci").iterdir()} == {f"{mode}-values.yaml" for mode in KINDS}
    assert {*modes, "knative", "knative-runtime"} == set(KINDS)


@pytest.mark.parametrize("mode", KINDS)
def test_install_and_upgrade(cluster, mode):
    release = [mode, CHART, "-f", CHART / f"ci/{mode}-values.yaml"]
    cluster("helm", "install", *release)
    cluster("helm", "upgrade", *release, "--set", "image=registry.example/kserve-llm:next")
    manifest = cluster("helm", "get", "manifest", mode)
    live = json.loads(cluster("kubectl", "get", "-o", "json", "-f", "-", input=manifest))
    assert {each["kind"] for each in live.get("items", [live])} == KINDS[mode]
    assert "kserve-llm:next" in json.dumps(live)
    # Helm 3 only warns of a field that the API server does not know, and no Helm installs the test pod.
    manifest += cluster("helm", "get", "hooks", mode)
    cluster("kubectl", "apply", "--dry-run=server", "--validate=strict", "-f", "-", input=manifest)


def test_the_pod_meets_the_restricted_security_standard(cluster):
    manifest = cluster("helm", "template", "strict", CHART, "-f", CHART / "ci/deployment-values.yaml")
    (deployment,) = (each for each in yaml.safe_load_all(manifest) if each["kind"] == "Deployment")
    pod = deployment["spec"]["template"] | {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "strict"}}
    create = ["kubectl", "create", "--dry-run=server", "-f", "-"]
    cluster(*create, input=json.dumps(pod))
    del pod["spec"]["containers"][0]["securityContext"]
    assert "violates PodSecurity" in cluster(*create, input=json.dumps(pod), fails=True)


def test_a_deployment_mounts_an_oci_model_as_an_image_volume(cluster):
    values = ["-f", CHART / "ci/deployment-values.yaml", "--set", "model.uri=oci://registry.example/smol:1"]
    manifest = cluster("helm", "template", "oci", CHART, *values, "--show-only", "templates/deployment.yaml")
    create = ["kubectl", "create", "--dry-run=server", "--validate=strict", "-o", "yaml", "-f", "-"]
    assert "reference: registry.example/smol:1" in cluster(*create, input=manifest)


@pytest.mark.parametrize("mode", ["kserve", "runtime", "deployment"])
def test_a_misspelt_field_in_a_template_fails(cluster, mode, tmp_path):
    if run("helm", "version", "--short").startswith("v3"):
        pytest.skip("Helm 3 only warns of unknown fields")
    chart = shutil.copytree(CHART, tmp_path / "chart")
    file = chart / "templates/_pod.tpl"
    file.write_text(file.read_text().replace("livenessProbe", "livelinessProbe"))
    error = cluster("helm", "install", f"typo-{mode}", chart, "-f", CHART / f"ci/{mode}-values.yaml", fails=True)
    assert "livelinessProbe" in error


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda file: file.stem)
def test_example(cluster, example):
    apply = ["kubectl", "apply", "--validate=strict", "-f", "-"]
    misspelt = example.read_text().replace("resources:", "resorces:")
    assert "resorces" in cluster(*apply, input=misspelt, fails=True)
    assert "created" in cluster(*apply, input=example.read_text())
