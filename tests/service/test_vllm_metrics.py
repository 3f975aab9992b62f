"""The series of vLLM's dashboards count what happened."""

import httpx
import pytest

from tests.api.v2.kit import wait_until_idle


def test_a_request_moves_each_series_by_its_own_figures(tiny_server):
    wait_until_idle(tiny_server)
    prompt = httpx.post(f"{tiny_server.url}/tokenize", json={"prompt": "one two"}).json()["count"]
    expected = {
        "prompt_tokens_total": prompt,
        "generation_tokens_total": 10,
        'request_success_total{finished_reason="length"': 2,
        'request_success_total{finished_reason="stop"': 0,
        "request_prompt_tokens_sum": 2 * prompt,
        "request_generation_tokens_sum": 10,
        "request_max_num_generation_tokens_sum": 5,
        "iteration_tokens_total_sum": prompt + 10,
        "e2e_request_latency_seconds_count": 1,
        "time_to_first_token_seconds_count": 2,
        'request_queue_time_seconds_bucket{le="+Inf"': 2,
        "request_time_per_output_token_seconds_count": 2,
    }
    phases = [f"request_{phase}_time_seconds_sum" for phase in ("prefill", "decode", "inference")]
    names = [*expected, *phases, "e2e_request_latency_seconds_sum"]
    before = {name: tiny_server.metric(f"vllm:{name}") for name in names}
    body = {"prompt": "one two", "n": 2, "max_tokens": 5, "ignore_eos": True}
    assert httpx.post(f"{tiny_server.url}/v1/completions", json=body, timeout=120).is_success
    moved = {name: tiny_server.metric(f"vllm:{name}") - before[name] for name in names}
    assert {name: moved[name] for name in expected} == expected
    prefill, decode, inference = (moved[name] for name in phases)
    assert 0 < prefill + decode == pytest.approx(inference)
    assert inference <= 2 * moved["e2e_request_latency_seconds_sum"]
