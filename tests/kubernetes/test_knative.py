"""The chart in Knative mode, held to the rules of Knative's webhook (pkg/apis/serving in knative/serving)."""

import pytest
import yaml

from tests.kubernetes.programs import CHART, pod_of, render, template

HUB = {"model": {"uri": "hf://org/name"}}
KNATIVE = HUB | {"deploymentMode": "Knative"}
# The predictor's fields that KServe keeps out of the pod.
KSERVES = "model annotations labels minReplicas maxReplicas scaleMetric scaleTarget timeout canaryTrafficPercent"
KSERVES += " modelFormat runtime protocolVersion storageUri"
POD = "serviceAccountName containers volumes imagePullSecrets enableServiceLinks automountServiceAccountToken"
GATED = "affinity topologySpreadConstraints nodeSelector runtimeClassName tolerations securityContext priorityClassName"
CONTAINER = "name args command env workingDir envFrom image imagePullPolicy livenessProbe ports readinessProbe"
CONTAINER += " resources securityContext startupProbe terminationMessagePath terminationMessagePolicy volumeMounts"
SECURITY = "capabilities readOnlyRootFilesystem runAsUser runAsGroup runAsNonRoot allowPrivilegeEscalation"
SECURITY += " seccompProfile"
CLAIMS, WRITING = "kubernetes.podspec-persistent-volume-claim", "kubernetes.podspec-persistent-volume-write"


def faults(pod, features=(), max_timeout=600):
    """What Knative would refuse. KServe mounts a `storageUri` only later, in the pod."""

    def others(fields, allowed):
        return set(fields) - {*allowed.split(), *KSERVES.split()}

    (container,) = pod["containers"]
    gated = [name for name in GATED.split() if f"kubernetes.podspec-{name.lower()}" in features]
    found = others(pod, " ".join([POD, *gated])) | others(container, CONTAINER)
    found |= others(container["securityContext"], SECURITY)
    if pod.get("timeout", 300) > max_timeout:
        found.add("timeout")
    ports = container.get("ports", [])
    if len(ports) > 1 or any(port.get("name") not in (None, "http1", "h2c") for port in ports):
        found.add("ports")
    for variable in container["env"]:
        if "kubernetes.podspec-fieldref" not in features:
            found |= others(variable.get("valueFrom", {}), "secretKeyRef configMapKeyRef")
    for volume in pod["volumes"]:
        mounts = [mount for mount in container["volumeMounts"] if mount["name"] == volume["name"]]
        if volume["name"] != "kserve-pvc-source":
            found |= others(volume, "name secret configMap projected emptyDir persistentVolumeClaim")
            claim = volume.get("persistentVolumeClaim")
            found |= {CLAIMS, *([] if claim.get("readOnly") else [WRITING])} - {*features} if claim else set()
        writable = {"emptyDir", "persistentVolumeClaim"} & set(volume)
        if not mounts or not (writable or all(mount.get("readOnly") for mount in mounts)):
            found.add(f"mounts of {volume['name']}")
    return found


def test_a_standard_pod_breaks_the_rules():
    refused = {"ports", "lifecycle", "terminationGracePeriodSeconds", "timeout", "deploymentStrategy"}
    assert faults(pod_of(render("llm", HUB))) == refused


@pytest.mark.parametrize("protocol", ["http", "grpc"])
@pytest.mark.parametrize("uri", ["hf://org/name", "pvc://models/a", "oci://registry.example/a"])
def test_a_knative_pod_needs_no_feature(uri, protocol):
    values = {"model": {"uri": uri}, "knative": {"protocol": protocol}, "gpu": {"count": 1}, "apiKeys": {"secret": "a"}}
    objects = render("llm", KNATIVE | values | {"logitsProcessors": {"configMap": "a"}})
    pod = pod_of(objects)
    (container,) = pod["containers"]
    assert faults(pod) == set()
    assert f"--request_timeout={pod['timeout'] - 10}" in container["args"]
    probes = [container[f"{kind}Probe"] for kind in ("startup", "readiness", "liveness")]
    ports = {probe["grpc" if protocol == "grpc" else "httpGet"]["port"] for probe in probes}
    assert ports == {container["ports"][0]["containerPort"]}
    assert objects["ServingRuntime"]["spec"]["annotations"]["serving.knative.dev/progress-deadline"] == "2400s"


def test_it_scales_to_zero():
    values = yaml.safe_load((CHART / "ci/knative-values.yaml").read_text())
    objects = render("llm", values)
    pod, service = pod_of(objects), objects["InferenceService"]
    assert faults(pod, values["knative"]["features"]) == set()
    assert service["metadata"]["annotations"] == {"serving.kserve.io/deploymentMode": "Knative"}
    assert (pod["minReplicas"], pod["maxReplicas"], pod["scaleTarget"], pod["canaryTrafficPercent"]) == (0, 3, 32, 10)
    assert "KServeLLMDown" not in yaml.dump(objects["PrometheusRule"])
    assert objects["PodMonitor"]["spec"]["podMetricsEndpoints"][0]["port"] == "user-port"
    assert pod_of(render("llm", KNATIVE | {"replicas": 0}))["maxReplicas"] == 1  # to KServe, 0 is no limit


@pytest.mark.parametrize(
    ("values", "features"),
    [
        ({"nodeSelector": {"a": "b"}, "tolerations": [{"key": "a"}]}, "nodeselector tolerations"),
        ({"affinity": {"nodeAffinity": {}}, "podSecurityContext": {"fsGroup": 1}}, "affinity securitycontext"),
        ({"priorityClassName": "a", "runtimeClassName": "a"}, "priorityclassname runtimeclassname"),
        ({"topologySpreadConstraints": [{"maxSkew": 1}]}, "topologyspreadconstraints"),
        ({"extraEnv": [{"name": "A", "valueFrom": {"fieldRef": {"fieldPath": "a"}}}]}, "fieldref"),
        ({"gpu": {"count": 1, "kernelCache": "pvc://a"}}, "persistent-volume-claim persistent-volume-write"),
    ],
)
def test_a_value_that_needs_a_feature_names_it(values, features):
    features = [f"kubernetes.podspec-{name}" for name in features.split()]
    error = template("llm", KNATIVE | values, fails=True)
    assert [name for name in features if f"needs {name}" in error] == features
    pod = pod_of(render("llm", KNATIVE | values | {"knative": {"features": features}}))
    assert faults(pod, features) == set()
    assert all(faults(pod, set(features) - {name}) for name in features)


MOUNTED = KNATIVE | {"volumeMounts": [{"name": "a", "mountPath": "/a"}]}
READ_ONLY = {"claimName": "a", "readOnly": True}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (HUB | {"replicas": 0}, "replicas=0 needs deploymentMode=Knative"),
        (HUB | {"knative": {"protocol": "grpc"}}, "knative.protocol needs deploymentMode=Knative"),
        (KNATIVE | {"mode": "deployment"}, "needs mode=kserve or mode=runtime"),
        (KNATIVE | {"autoscaling": {"enabled": True, "prometheus": "a"}}, "KEDA, which needs deploymentMode=Standard"),
        (KNATIVE | {"seconds": {"preStop": 30}}, "seconds.preStop needs deploymentMode=Standard"),
        (KNATIVE | {"seconds": {"request": 601}}, "max-revision-timeout-seconds"),
        (KNATIVE | {"ports": {"http": 8012}}, "which Knative's proxy has"),
        (KNATIVE | {"podSecurityContext": {"fsGroupChangePolicy": "Always"}}, "fsGroupChangePolicy needs deploym"),
        (KNATIVE | {"securityContext": {"privileged": True}}, "securityContext.privileged needs deploymentMode"),
        (KNATIVE | {"extraEnv": [{"name": "PORT", "value": "1"}]}, "cannot set PORT, which Knative sets"),
        (KNATIVE | {"volumeMounts": [{"name": "tmp", "mountPath": "/dev/shm/"}]}, "the runtime has one there"),
        (MOUNTED | {"volumes": [{"name": "a", "persistentVolumeClaim": READ_ONLY}]}, "needs readOnly: true"),
        (KNATIVE | {"volumes": [{"name": "a", "emptyDir": {}}]}, "needs a mount of the volume a"),
        (MOUNTED | {"volumes": [{"name": "a", "secret": {"secretName": "a"}}]}, "needs readOnly: true"),
        (MOUNTED | {"volumes": [{"name": "a", "nfs": {"path": "/"}}]}, "is nfs, which needs deploymentMode=Standard"),
    ],
)
def test_a_value_that_needs_the_other_mode_says_so(values, message):
    assert message in template("llm", values, fails=True)
