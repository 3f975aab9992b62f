"""A real Prometheus scrapes a loaded server, and runs every query that the chart and the examples hold."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import yaml

from tests.kubernetes.programs import program, render, running
from tests.support.server import free_port, serve, wait_for
from tests.support.shared import ROOT

SELECTOR = re.compile(r"[\w:]+\{[^}]*\}")
VALUES = {
    "model": {"uri": "hf://org/name"},
    "monitoring": {"podMonitor": True, "alerts": True, "dashboard": True},
    "autoscaling": {"enabled": True, "prometheus": "http://prometheus"},
}


def trigger(service):
    return service["spec"]["predictor"]["autoScaling"]["metrics"][0]["external"]["metric"]["query"]


@pytest.mark.slow
def test_every_query_runs_and_names_series_that_exist(tiny_model, tmp_path):
    command, objects, port = program("prometheus"), render("scaled", VALUES), free_port()
    (dashboard,) = map(json.loads, objects["ConfigMap"]["data"].values())
    panels = [each["expr"].replace("$__rate_interval", "5m") for p in dashboard["panels"] for each in p["targets"]]
    alerts = {rule["alert"]: rule["expr"] for rule in objects["PrometheusRule"]["spec"]["groups"][0]["rules"]}
    example = yaml.safe_load((ROOT / "examples/kubernetes/keda.yaml").read_text())
    triggers = [trigger(objects["InferenceService"]), trigger(example)]
    prometheus = httpx.Client(base_url=f"http://127.0.0.1:{port}/api/v1", timeout=60)

    def values(query):
        answer = prometheus.get("/query", params={"query": query})
        assert answer.status_code != 400, answer.text
        return [float(each["value"][1]) for each in answer.json()["data"]["result"]] if answer.is_success else []

    def scraped():
        try:
            return values("up == 1")
        except httpx.TransportError:
            assert process.poll() is None, (tmp_path / "log").read_text()

    def load(_):
        body = {"prompt": "one two three " * 20, "max_tokens": 400, "temperature": 0, "ignore_eos": True}
        return httpx.post(f"{server.url}/v1/completions", json=body, timeout=120).status_code

    def busy():
        assert set(pool.map(load, range(12))) <= {200, 429}
        seen = [f"max_over_time(({query})[5m:100ms])" for query in triggers]
        return all(any(values(query)) for query in (*seen, alerts["KServeLLMOverloaded"]))

    flags = ["--kv_cache_size=16Mi", "--max_num_seqs=2", "--max_queue=2"]
    with prometheus, ThreadPoolExecutor(12) as pool, serve(tiny_model, *flags, name="scaled") as server:
        # The Prometheus Operator adds these labels to what a PodMonitor finds.
        target = {"targets": [server.url.removeprefix("http://")], "labels": {"namespace": "default", "pod": "a"}}
        path = objects["PodMonitor"]["spec"]["podMetricsEndpoints"][0]["path"]
        config = {
            "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
            "rule_files": ["rules.yaml"],
            "scrape_configs": [{"job_name": "pods", "metrics_path": path, "static_configs": [target]}],
        }
        (tmp_path / "prometheus.yml").write_text(yaml.dump(config))
        (tmp_path / "rules.yaml").write_text(yaml.dump(objects["PrometheusRule"]["spec"]))
        with running([command, f"--web.listen-address=127.0.0.1:{port}"], tmp_path / "log", cwd=tmp_path) as process:
            wait_for(scraped, "a scrape")
            wait_for(busy, "the triggers and the overload alert to see load")
            wait_for(lambda: all(any(map(math.isfinite, values(query))) for query in panels), "data in every panel")
            for query in (*panels, *alerts.values(), *triggers):
                assert SELECTOR.findall(query)
                for selector in SELECTOR.findall(query):
                    assert values(selector), f"no series is {selector}"
            assert values(alerts["KServeLLMDown"]) == values(alerts["KServeLLMFailing"]) == []
            (group,) = prometheus.get("/rules").json()["data"]["groups"]
            assert {rule["name"]: rule["health"] for rule in group["rules"]} == dict.fromkeys(alerts, "ok")

            server.process.terminate()
            wait_for(lambda: values(alerts["KServeLLMDown"]), "the alert for no replicas")


def test_the_manual_lists_every_series(tiny_server):
    exported = re.findall(r"^# TYPE ((?:vllm:|kserve_llm_)\w+)", httpx.get(f"{tiny_server.url}/metrics").text, re.M)
    listed = re.findall(r"`((?:vllm:|kserve_llm_)\w+)`", (ROOT / "docs/kubernetes.md").read_text())
    assert set(listed) == {name for name in exported if not name.endswith("_created")}
