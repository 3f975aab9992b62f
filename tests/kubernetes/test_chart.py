"""What the chart renders, and what it refuses."""

import json

import pytest
import yaml

from tests.kubernetes.programs import CHART, pod_of, render, template

HUB = {"model": {"uri": "hf://org/name"}}
MODES = ["kserve", "deployment"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (HUB | {"image": ""}, "docker build --target cpu"),
        ({}, "model.uri is required"),
        ({"model": {"uri": "org/name"}}, "uri"),
        (HUB | {"replica": 2}, "replica"),
        (HUB | {"gpu": {"cuont": 1}}, "cuont"),
        (HUB | {"resources": {"limit": {}}}, "limit"),
        (HUB | {"mode": "runtime"}, "serves no model, so model.uri"),
        ({"mode": "runtime", "nodeSelector": {"gpu": "h100"}}, "so nodeSelector would do nothing"),
        ({"mode": "runtime", "adapters": {"routes": True}}, "so adapters.routes would do nothing"),
        ({"mode": "runtime", "model": {"ggufFile": "Q4_K_M"}}, "so model.ggufFile would do nothing"),
        ({"mode": "runtime", "model": {"quantize": "fp8"}}, "so model.quantize would do nothing"),
        ({"model": {"uri": "hf://org/name", "quantize": "int3"}}, "quantize"),
        ({"mode": "runtime", "replicas": 2}, "so replicas would do nothing"),
        (HUB | {"gpu": {"count": 1}, "tensorParallelSize": 2}, "at most gpu.count"),
        (HUB | {"gpu": {"kernelCache": "pvc://kernels"}}, "so it needs gpu.count"),
        (HUB | {"draftModel": {"ggufFile": "Q8_0"}}, "needs draftModel.uri"),
        (HUB | {"draftModel": {"uri": "s3://bucket/a"}}, "uri"),
        ({"mode": "runtime", "draftModel": {"uri": "hf://org/small"}}, "so draftModel.uri would do nothing"),
        (HUB | {"logitsProcessors": {"names": ["a.py:B"]}}, "needs logitsProcessors.configMap"),
        ({"mode": "runtime", "tenants": {"secret": "teams"}}, "so tenants.secret would do nothing"),
        (HUB | {"apiKeys": {"asFile": True}}, "needs apiKeys.secret"),
        ({"mode": "runtime", "priorityClassName": "high"}, "so priorityClassName would do nothing"),
        (HUB | {"podLabels": {"app.kubernetes.io/name": "a"}}, "podLabels cannot set app.kubernetes.io/name"),
        (HUB | {"volumes": [{"name": "kserve-pvc-source", "emptyDir": {}}]}, "kserve-pvc-source, which is taken"),
        (HUB | {"volumeMounts": [{"name": "a", "mountPath": "/a"}]}, "names a, which is not in volumes"),
        (HUB | {"autoscaling": {"enabled": True}}, "autoscaling.prometheus is required"),
        (HUB | {"autoscaling": {"enabled": True}, "mode": "deployment"}, "needs mode=kserve"),
    ],
)
def test_bad_values_are_refused(values, message):
    assert message in template("llm", values, fails=True)


@pytest.mark.parametrize("values", [HUB, HUB | {"mode": "deployment"}, {"mode": "runtime"}])
def test_an_upgrade_that_reuses_values_needs_none_of_the_later_ones(values):
    """`helm upgrade --reuse-values` leaves out the new chart's defaults, as null does."""
    later = "deploymentMode knative tenants podLabels podSecurityContext securityContext volumes volumeMounts"
    assert render("llm", values | dict.fromkeys(later.split())) == render("llm", values)


def test_the_schema_and_the_values_name_the_same_settings():
    schema = json.loads((CHART / "values.schema.json").read_text())["properties"]
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    assert set(schema) == {*values, "global"}
    for name, value in values.items():
        if "properties" in schema[name]:
            assert set(schema[name]["properties"]) == set(value)


@pytest.mark.parametrize(
    ("mode", "uri", "flags", "storage"),
    [
        ("kserve", "hf://org/name:v2", ["--model_id=org/name", "--model_revision=v2"], None),
        ("deployment", "hf://org/name", ["--model_id=org/name"], None),
        ("kserve", "s3://bucket/a", ["--model_dir=/mnt/models"], "s3://bucket/a"),
        ("deployment", "s3://bucket/a", ["--model_id=s3://bucket/a"], None),
        ("kserve", "pvc://claim/a", ["--model_dir=/mnt/models"], "pvc://claim/a"),
        ("kserve", "oci://registry.example/a:1", ["--model_dir=/mnt/models"], "oci://registry.example/a:1"),
        ("deployment", "oci://registry.example/a:1", ["--model_dir=/mnt/image/models"], None),
        ("deployment", "pvc://claim/a", ["--model_dir=/mnt/models"], None),
    ],
)
def test_model_sources(mode, uri, flags, storage):
    (container,) = pod_of(render("llm", {"mode": mode, "model": {"uri": uri}}))["containers"]
    assert [flag for flag in container["args"] if flag.startswith("--model_")] == ["--model_name=llm", *flags]
    assert container.get("storageUri") == storage


@pytest.mark.parametrize("mode", MODES)
def test_a_draft_model_comes_from_the_hub_or_a_volume(mode):
    def container(**draft):
        return pod_of(render("llm", HUB | {"mode": mode, "draftModel": draft}))["containers"][0]

    flags = {"--draft_model=org/small", "--draft_revision=v2", "--draft_gguf_file=Q8_0"}
    assert flags <= set(container(uri="hf://org/small:v2", ggufFile="Q8_0")["args"])
    mounted = container(uri="pvc://claim/small")
    (mount,) = [mount for mount in mounted["volumeMounts"] if mount["name"] == "draft"]
    assert f"--draft_model={mount['mountPath']}" in mounted["args"]
    assert (mount["subPath"], mount["readOnly"]) == ("small", True)


@pytest.mark.parametrize("mode", MODES)
def test_a_gguf_file_and_a_quantization_are_chosen(mode):
    model = {"uri": "hf://org/name-GGUF", "ggufFile": "BF16", "quantize": "int4"}
    (container,) = pod_of(render("llm", {"mode": mode, "model": model}))["containers"]
    assert {"--model_id=org/name-GGUF", "--gguf_file=BF16", "--quantize=int4"} <= set(container["args"])


@pytest.mark.parametrize("mode", MODES)
def test_gpus_and_time_limits(mode):
    seconds = {"request": 3000, "drain": 3000}
    pod = pod_of(render("llm", HUB | {"mode": mode, "gpu": {"count": 4}, "seconds": seconds}))
    (container,) = pod["containers"]
    assert {"--tensor_parallel_size=4", "--device=cuda", "--grace_period=3000"} <= set(container["args"])
    assert container["resources"]["limits"]["nvidia.com/gpu"] == 4
    assert pod["terminationGracePeriodSeconds"] > 3000 + int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert mode == "deployment" or pod["timeout"] > 3000


@pytest.mark.parametrize(
    ("limits", "on_gpu"),
    [({"nvidia.com/gpu": 1}, True), ({"nvidia.com/mig-3g.40gb": "1"}, True), ({"nvidia.com/gpu": 0}, False)],
)
def test_a_gpu_among_the_resources_asks_for_cuda(limits, on_gpu):
    (container,) = pod_of(render("llm", HUB | {"resources": {"limits": limits}}))["containers"]
    assert ("--device=cuda" in container["args"]) == on_gpu


@pytest.mark.parametrize("mode", MODES)
def test_compiled_kernels_are_kept_on_the_one_volume_that_may_be_written(mode):
    values = {"gpu": {"count": 1, "kernelCache": "pvc://cache/triton"}, "adapters": {"uri": "pvc://adapters"}}
    pod = pod_of(render("llm", HUB | {"mode": mode} | values))
    (container,) = pod["containers"]
    mounts = {mount["name"]: mount for mount in container["volumeMounts"]}
    claims = {volume["name"]: volume.get("persistentVolumeClaim") for volume in pod["volumes"]}
    assert {"name": "TRITON_CACHE_DIR", "value": mounts["kernels"]["mountPath"]} in container["env"]
    assert (mounts["kernels"]["subPath"], claims["kernels"]) == ("triton", {"claimName": "cache", "readOnly": False})
    assert (mounts["kernels"]["readOnly"], mounts["adapters"]["readOnly"]) == (False, True)


@pytest.mark.parametrize("mode", MODES)
def test_files_of_keys_are_mounted_so_that_they_follow_their_secrets(mode):
    values = {"mode": mode, "tenants": {"secret": "teams"}, "apiKeys": {"secret": "plain", "asFile": True}}
    pod = pod_of(render("llm", HUB | values))
    (container,) = pod["containers"]
    secrets = {volume["name"]: volume["secret"]["secretName"] for volume in pod["volumes"] if "secret" in volume}
    folders = {
        secrets.get(each["name"]): each["mountPath"] for each in container["volumeMounts"] if "subPath" not in each
    }
    flags = {f"--tenants_file={folders['teams']}/tenants.yaml", f"--api_key_file={folders['plain']}/API_KEYS"}
    assert flags <= set(container["args"])
    assert "KSERVE_LLM_API_KEYS" not in [variable["name"] for variable in container["env"]]


@pytest.mark.parametrize("mode", MODES)
def test_selectors_pick_the_server_and_not_the_test_pod(mode):
    objects = render("llm", HUB | {"mode": mode, "monitoring": {"podMonitor": True}})
    if mode == "kserve":
        labels = objects["ServingRuntime"]["spec"]["labels"]
    else:
        labels = objects["Deployment"]["spec"]["template"]["metadata"]["labels"]
        assert objects["Service"]["spec"]["selector"].items() <= labels.items()
    for kind in ("PodMonitor", "PodDisruptionBudget"):
        assert objects[kind]["spec"]["selector"]["matchLabels"].items() <= labels.items()
    assert "labels" not in objects["Pod"]["metadata"]
    ports = [port["name"] for port in pod_of(objects)["containers"][0]["ports"]]
    assert objects["PodMonitor"]["spec"]["podMetricsEndpoints"][0]["port"] in ports


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("own", [[], [{"name": "own", "persistentVolumeClaim": {"claimName": "all"}}]])
def test_one_claim_is_one_volume(mode, own):
    values = {name: {"uri": f"pvc://all/{name}"} for name in ("model", "adapters", "draftModel")}
    values |= {"mode": mode, "gpu": {"count": 1, "kernelCache": "pvc://all/kernels"}, "volumes": own}
    pod = pod_of(render("llm", values))
    (volume,) = [volume for volume in pod["volumes"] if "persistentVolumeClaim" in volume]
    assert not volume["persistentVolumeClaim"].get("readOnly")
    mounts = [mount for mount in pod["containers"][0]["volumeMounts"] if mount["name"] == volume["name"]]
    assert {mount["mountPath"]: (mount["subPath"], mount["readOnly"]) for mount in mounts} == {
        "/mnt/models": ("model", True),
        "/mnt/adapters": ("adapters", True),
        "/mnt/draft": ("draftModel", True),
        "/mnt/kernels": ("kernels", False),
    }


@pytest.mark.parametrize("mode", MODES)
def test_the_usual_values_reach_the_pod(mode):
    same = {"priorityClassName": "high", "runtimeClassName": "nvidia"}
    volume, mount = {"name": "a", "emptyDir": {}}, {"name": "a", "mountPath": "/a"}
    values = HUB | same | {"mode": mode, "podLabels": {"team": "a"}, "volumes": [volume], "volumeMounts": [mount]}
    values["podSecurityContext"] = {"runAsUser": 7}
    values["securityContext"] = {"readOnlyRootFilesystem": False, "runAsGroup": None}
    pod = pod_of(objects := render("llm", values))
    (container,) = pod["containers"]
    assert (same | {"securityContext": {"runAsUser": 7}}).items() <= pod.items()
    assert (volume in pod["volumes"], mount in container["volumeMounts"]) == (True, True)
    assert (pod if mode == "kserve" else objects["Deployment"]["spec"]["template"]["metadata"])["labels"]["team"] == "a"
    context = container["securityContext"]
    assert (context["readOnlyRootFilesystem"], context["runAsNonRoot"]) == (False, True)
    assert not {"runAsUser", "runAsGroup"} & set(context)


@pytest.mark.parametrize(
    ("values", "group"),
    [(HUB, 1000), ({"model": {"uri": "oci://registry.example/a"}}, None), ({"mode": "runtime"}, None)],
)
def test_a_pod_that_may_get_a_sidecar_names_no_group(values, group):
    (container,) = render("llm", values)["ServingRuntime"]["spec"]["containers"]
    assert container["securityContext"].get("runAsGroup") == group
