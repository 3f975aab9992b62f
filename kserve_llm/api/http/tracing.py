"""OpenTelemetry spans. They are made when a request has ended, from its timings, so a token costs nothing."""

import importlib
import os
import time
from collections.abc import Mapping
from typing import Any

from kserve_llm.errors import RequestError, StartupError
from kserve_llm.service.generation import Generation
from kserve_llm.service.request import Chat
from kserve_llm.service.vllm_metrics import usual_reason

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
_EXPORTERS = {"http/protobuf": "http", "grpc": "grpc"}  # from each protocol to its package
_SAMPLING = ("max_tokens", "temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty")
# From the log's fields to the names in OpenTelemetry's conventions.
_ATTRIBUTES = {
    "method": "http.request.method",
    "route": "url.path",
    "status": "http.response.status_code",
    "error_type": "error.type",
    "model": "gen_ai.request.model",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "generated_tokens": "gen_ai.usage.output_tokens",
    "request_id": "kserve_llm.request_id",
    "cached_tokens": "kserve_llm.cached_tokens",
    "finish_reason": "kserve_llm.finish_reason",
}
_GRPC_ATTRIBUTES = _ATTRIBUTES | {"method": "rpc.system", "route": "rpc.method", "status": "rpc.response.status_code"}


class Tracing:
    """Sends an OpenTelemetry span for each request."""

    @classmethod
    def from_environment(cls) -> "Tracing | None":
        variable = next((name for name in _ENDPOINTS if os.environ.get(name)), None)
        if variable is None or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
            return None
        protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
        if protocol and protocol not in _EXPORTERS:
            raise StartupError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be {' or '.join(_EXPORTERS)}, got {protocol}")
        try:
            return cls(protocol or "http/protobuf")
        except ImportError:
            raise StartupError(f"{variable} is set, which needs: pip install 'kserve-llm[tracing]'") from None

    def __init__(self, protocol: str) -> None:
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        exporter = importlib.import_module(f"opentelemetry.exporter.otlp.proto.{_EXPORTERS[protocol]}.trace_exporter")
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "kserve-llm"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter.OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("kserve_llm")

    def record(
        self,
        name: str,
        headers: Mapping[str, str],
        seconds: float,
        fields: Mapping[str, Any],
        generation: Generation | None,
        error: RequestError | None,
    ) -> str:
        """Send the request's span, with one for each phase under it, and return the trace's id."""
        from opentelemetry import propagate, trace

        end = time.time_ns()
        start = end - int(seconds * 1e9)
        names = _GRPC_ATTRIBUTES if fields["method"] == "grpc" else _ATTRIBUTES
        attributes = {names[key]: value for key, value in fields.items() if key in names}
        if generation:
            attributes |= _gen_ai_attributes(generation)
        span = self._tracer.start_span(name, propagate.extract(headers), trace.SpanKind.SERVER, attributes, None, start)
        if error and (generation or error.status >= 500):
            span.set_status(trace.StatusCode.ERROR, error.error_type)
        if generation:
            timings, parent, at = generation.timings(), trace.set_span_in_context(span), start
            for phase in ("validation", "queue", "inference"):
                child = self._tracer.start_span(phase, parent, start_time=at)
                child.end(at := min(end, at + int(getattr(timings, phase) * 1e9)))
        span.end(end)
        return trace.format_trace_id(span.get_span_context().trace_id)

    def close(self) -> None:
        self._provider.shutdown()


def _gen_ai_attributes(generation: Generation) -> dict[str, Any]:
    """What OpenTelemetry's GenAI conventions ask for beyond the log's fields, less all that holds a client's text."""
    request = generation.request
    served = {
        "gen_ai.provider.name": "kserve_llm",
        "gen_ai.response.model": "+".join(adapter.name for adapter in request.adapters) or generation.model,
    }
    if request.pooling:
        use = request.pooling.use  # the conventions have no name for reranking or classifying
        return served | {"gen_ai.operation.name": "embeddings" if use == "embed" else use}
    attributes = {f"request.{name}": getattr(generation.parameters, name) for name in _SAMPLING} | {
        "operation.name": "chat" if isinstance(request.prompts[0], Chat) else "text_completion",
        "request.choice.count": request.n,
        "request.seed": generation.seed if generation.seed < 2**63 else None,  # OTLP's integers are signed
        "response.finish_reasons": [usual_reason(choice.finish or "error") for choice in generation.choices],
        "usage.cache_read.input_tokens": generation.cached_tokens,
        "usage.reasoning.output_tokens": generation.reasoning_tokens,
    }
    return served | {f"gen_ai.{name}": value for name, value in attributes.items() if value is not None}
