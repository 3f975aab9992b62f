"""Prometheus series. Labels hold the operator's names and fixed words, never a client's text."""

import time
from collections.abc import Callable, Iterable, Iterator

from prometheus_client import REGISTRY, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kserve_llm.errors import RequestError
from kserve_llm.service.adapters.residency import Residency
from kserve_llm.service.vllm_metrics import SECONDS, VllmMetrics, under_vllm_names
from kserve_llm.system.output import RELAYS
from kserve_llm.types import BLOCK_SIZE, FinishReason, ModelInfo, Stats

_MODEL = ["model_name"]
_QUEUE = Histogram("kserve_llm_queue_seconds", "Time that a sequence waited to start.", _MODEL, buckets=SECONDS)
_FIRST = Histogram("kserve_llm_time_to_first_token_seconds", "From arrival to a token.", _MODEL, buckets=SECONDS)
_GAP = Histogram("kserve_llm_token_gap_seconds", "Time between a sequence's tokens.", _MODEL, buckets=SECONDS)
_TOTAL = Histogram("kserve_llm_request_seconds", "From arrival to the last token.", _MODEL, buckets=SECONDS)
_PROMPT = Counter("kserve_llm_prompt_tokens", "Tokens in accepted prompts.", _MODEL)
_FINISHED = Counter("kserve_llm_finished_sequences", "Sequences that ended.", [*_MODEL, "finish_reason"])
_ERRORS = Counter("kserve_llm_errors", "Requests that were refused or failed.", [*_MODEL, "error_type"])
_TOTALS = {
    "steps": "Steps that the engine ran.",
    "preemptions": "Sequences that gave up their cache, to be computed again.",
    "prefix_queried_tokens": "Prompt tokens that were looked for in the cache.",
    "prefix_hit_tokens": "Prompt tokens that were found in the cache.",
    "drafted_tokens": "Tokens that speculation proposed.",
    "accepted_draft_tokens": "Proposed tokens that the model drew too.",
    "encoded_images": "Images that the vision tower encoded. A repeat is not counted.",
}


class Metrics:
    """One model's series."""

    def __init__(self, model: str, max_adapters: int, residency: Residency) -> None:
        self.model, self.max_adapters, self._residency = model, max_adapters, residency
        self.info: ModelInfo | None = None
        self.stats = Stats()
        self.generated_tokens = 0
        self.keys_are_stale: Callable[[], bool] = lambda: False  # the server's, once one has the model
        # A series that starts at zero lets `rate` see its first event.
        self.queue_seconds, self.first_token_seconds = _QUEUE.labels(model), _FIRST.labels(model)
        self.gap_seconds, self.request_seconds = _GAP.labels(model), _TOTAL.labels(model)
        self.prompt_tokens = _PROMPT.labels(model)
        self.vllm = VllmMetrics(model)
        for reason in (*FinishReason, "cancelled", "error"):
            _FINISHED.labels(model, reason)
        kinds: list[type[RequestError]] = [RequestError, *RequestError.__subclasses__()]
        for kind in kinds:
            _ERRORS.labels(model, kind.error_type)
        _COLLECTOR.models[model] = self

    def finished(self, reason: str) -> None:
        _FINISHED.labels(self.model, reason).inc()
        self.vllm.finished(reason)

    def failed(self, error: RequestError) -> None:
        """Called where a request is logged, as only the wire sees every error."""
        _ERRORS.labels(self.model, error.error_type).inc()

    def samples(self) -> Iterator[tuple[str, str, float, dict[str, str]]]:
        """Those named vllm: are what the Gateway API's endpoint pickers route by."""
        stats, blocks = self.stats, self.info.num_blocks if self.info else 0
        yield "vllm:num_requests_running", "Sequences in the batch.", stats.running, {}
        yield "vllm:num_requests_waiting", "Sequences in the queue.", stats.waiting, {}
        yield "vllm:kv_cache_usage_perc", "Share of the KV cache in use, 0 to 1.", stats.used_blocks / (blocks or 1), {}
        # Pickers multiply the two for the tokens that it holds, and here a token may take a block in several groups.
        held = self.info.cache_tokens // BLOCK_SIZE if self.info else 0
        cache = {"block_size": str(BLOCK_SIZE), "num_gpu_blocks": str(held)}
        yield "vllm:cache_config_info", "The KV cache's shape.", 1, cache
        adapters = {
            "max_lora": str(self.max_adapters),
            "running_lora_adapters": ",".join(self._residency.names_of(stats.running_adapters)),
            "waiting_lora_adapters": ",".join(self._residency.names_of(stats.waiting_adapters)),
        }
        yield "vllm:lora_requests_info", "Adapters in use. The value is the time.", time.time(), adapters
        resident = self._residency.loaded_sizes()
        yield "kserve_llm_resident_adapters", "Adapters in memory.", len(resident), {}
        yield "kserve_llm_resident_adapter_bytes", "Memory that adapters hold.", sum(resident), {}
        yield "kserve_llm_generated_tokens_total", "Tokens in replies.", self.generated_tokens, {}
        yield "kserve_llm_key_files_stale", "1 while a new file of keys is refused.", self.keys_are_stale(), {}
        dropped = sum(relay.dropped for relay in RELAYS)
        yield "kserve_llm_dropped_log_lines_total", "Lines that nothing read in time.", dropped, {}
        for name, text in _TOTALS.items():
            yield f"kserve_llm_{name}_total", text, getattr(stats, name), {}


class _EngineCollector(Collector):
    """Reads each engine's state at scrape time, so a step costs no updates and a changed label leaves no series."""

    def __init__(self) -> None:
        self.models: dict[str, Metrics] = {}

    def collect(self) -> Iterable[Metric]:
        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
        for model, metrics in self.models.items():
            for name, text, value, labels in metrics.samples():
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                family = families.setdefault(name, kind(name, text, labels=[*_MODEL, *labels]))
                family.add_metric([model, *labels.values()], value)
        counted = [family for each in (_QUEUE, _FIRST, _GAP, _TOTAL, _PROMPT) for family in each.collect()]
        return [*families.values(), *under_vllm_names([*families.values(), *counted])]


_COLLECTOR = _EngineCollector()
REGISTRY.register(_COLLECTOR)
