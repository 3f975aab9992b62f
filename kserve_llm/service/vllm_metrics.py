"""The series that vLLM's dashboards and autoscalers' queries read, under its names."""

from collections.abc import Iterable, Iterator

from prometheus_client import Counter, Histogram
from prometheus_client.core import HistogramMetricFamily, Metric

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
_REASONS = {"eos_token": "stop", "stop_sequence": "stop", "cancelled": "abort"}
# From each of vLLM's names to our family that counts the same.
_COPIES = {
    "vllm:prompt_tokens": "kserve_llm_prompt_tokens",
    "vllm:generation_tokens": "kserve_llm_generated_tokens",
    "vllm:prefix_cache_queries": "kserve_llm_prefix_queried_tokens",
    "vllm:prefix_cache_hits": "kserve_llm_prefix_hit_tokens",
    "vllm:num_preemptions": "kserve_llm_preemptions",
    "vllm:spec_decode_num_draft_tokens": "kserve_llm_drafted_tokens",
    "vllm:spec_decode_num_accepted_tokens": "kserve_llm_accepted_draft_tokens",
    "vllm:request_queue_time_seconds": "kserve_llm_queue_seconds",
    "vllm:time_to_first_token_seconds": "kserve_llm_time_to_first_token_seconds",
    "vllm:inter_token_latency_seconds": "kserve_llm_token_gap_seconds",
    "vllm:e2e_request_latency_seconds": "kserve_llm_request_seconds",
    # Older dashboards have these two.
    "vllm:time_per_output_token_seconds": "kserve_llm_token_gap_seconds",
    "vllm:gpu_cache_usage_perc": "vllm:kv_cache_usage_perc",
}


def _histogram(name: str, text: str) -> Histogram:
    buckets = SECONDS if name.endswith("_seconds") else _TOKENS
    return Histogram(f"vllm:request_{name}", text, ["model_name"], buckets=buckets)


_SUCCESS = Counter("vllm:request_success", "Sequences that ended.", ["model_name", "finished_reason"])
_PROMPT = _histogram("prompt_tokens", "Tokens in a finished sequence's prompt.")
_REPLY = _histogram("generation_tokens", "Tokens in a finished sequence's reply.")
_PREFILL = _histogram("prefill_time_seconds", "From a sequence's start to its first token.")
_DECODE = _histogram("decode_time_seconds", "From a sequence's first token to its last.")
_INFERENCE = _histogram("inference_time_seconds", "From a sequence's start to its last token.")
_PER_TOKEN = _histogram("time_per_output_token_seconds", "A sequence's mean time between tokens.")
_LONGEST = _histogram("max_num_generation_tokens", "Tokens in the longest of a request's replies.")


def usual_reason(reason: str) -> str:
    """Why a sequence ended, as vLLM and OpenTelemetry say it."""
    return _REASONS.get(reason, str(reason))


class VllmMetrics:
    """One model's series, of those that none of our own has the figures for."""

    def __init__(self, model: str) -> None:
        self._ended = {reason: _SUCCESS.labels(model, reason) for reason in ("stop", "length", "abort", "error")}
        self._whole = [each.labels(model) for each in (_PROMPT, _REPLY, _PREFILL, _DECODE, _INFERENCE)]
        self._per_token, self.longest_reply = _PER_TOKEN.labels(model), _LONGEST.labels(model)

    def finished(self, reason: str) -> None:
        self._ended[usual_reason(reason)].inc()

    def measure(self, prompt_tokens: int, reply_tokens: int, prefill: float, decode: float) -> None:
        """A sequence that ran to its end, and its seconds before and after its first token."""
        values = (prompt_tokens, reply_tokens, prefill, decode, prefill + decode)
        for histogram, value in zip(self._whole, values, strict=True):
            histogram.observe(value)
        if reply_tokens > 1:
            self._per_token.observe(decode / (reply_tokens - 1))


def under_vllm_names(families: Iterable[Metric]) -> Iterator[Metric]:
    """Copies that are made at a scrape, so that no token is counted twice over."""
    ours = {family.name: family for family in families}
    if "kserve_llm_steps" not in ours:  # there is no model yet
        return
    for name, source in _COPIES.items():
        copy = Metric(name, ours[source].documentation, ours[source].type)
        samples = (sample for sample in ours[source].samples if sample.name != f"{source}_created")
        copy.samples = [sample._replace(name=name + sample.name.removeprefix(source)) for sample in samples]
        yield copy

    def totals(name: str) -> dict[str, float]:
        return {each.labels["model_name"]: each.value for each in ours[name].samples if each.name == f"{name}_total"}

    steps = HistogramMetricFamily("vllm:iteration_tokens_total", "Steps, and their tokens.", labels=["model_name"])
    prompts, replies = totals("kserve_llm_prompt_tokens"), totals("kserve_llm_generated_tokens")
    for model, count in totals("kserve_llm_steps").items():
        steps.add_metric([model], [("+Inf", count)], prompts[model] + replies[model])
    yield steps
