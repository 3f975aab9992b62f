"""One log line for each request, REST or gRPC, and with it the error count and the trace."""

import logging
import re
import time
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from kserve_llm.api.http.access import Caller
from kserve_llm.api.http.tracing import Tracing
from kserve_llm.errors import InvalidRequest, RequestError, with_causes
from kserve_llm.service.catalog import Catalog
from kserve_llm.service.generation import Generation
from kserve_llm.service.tenants.limits import Limiter, limiter_of
from kserve_llm.system.hardware import FreedMemory
from kserve_llm.tenant import CALLER, DEFAULT_TENANT

logger = logging.getLogger("kserve_llm.requests")
_UNSAFE = re.compile(r"[^\w.:/=+@-]", re.ASCII)
_MAX_ID_LENGTH = 128
_MAX_TEXT_LENGTH = 200
_MAX_LIST_LENGTH = 1024  # proxies refuse a response whose headers pass a few kilobytes
HEADERS = ("X-Request-Id", "X-Ignored-Fields", "X-Unenforced-Keywords")
_COUNTED = ("stop", "bad_words", "stop_token_ids", "logit_bias")  # may be long, or hold the client's text


@dataclass
class RequestRecord:
    """What the log, the metrics and the trace are told of one request."""

    method: str
    path: str
    headers: Mapping[str, str]
    probe: bool = False
    route: str | None = None  # the path's template
    status: int | str = 499  # until a reply starts: the client left
    model: str | None = None  # as the client named it, and once it is found, the base model
    generation: Generation | None = None
    error: RequestError | None = None
    abandoned: bool = False  # the client left, or stopped reading
    ignored: list[str] = field(default_factory=list)  # unknown fields, and tools that were left out
    caller: Caller | None = None  # once its key has passed
    size: int = 0  # bytes of its body
    _counted_by: Limiter | None = None
    started: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        self.id = _UNSAFE.sub("_", self.headers.get("x-request-id", "")[:_MAX_ID_LENGTH]) or uuid.uuid4().hex

    @property
    def owner(self) -> bytes:
        return self.caller.owner if self.caller else b""

    def admit(self, caller: Caller, counted: bool) -> None:
        """The task goes on with the caller's rights, and if `counted`, as one of its tenant's concurrent requests."""
        self.caller, limiter = caller, limiter_of(caller.tenant)
        CALLER.set(caller.tenant)
        if counted:
            limiter.enter()
            self._counted_by = limiter

    def answered(self) -> None:
        """Call it before the last write, since the client may send its next request the moment it has read that."""
        if self._counted_by:
            self._counted_by.leave()
            self._counted_by = None

    def limit_headers(self) -> dict[str, str]:
        """What is left of the tenant's limits, and when to try again."""
        headers = limiter_of(self.caller.tenant).headers() if self.caller else {}
        if self.error and self.error.status in (429, 503):
            headers["retry-after"] = str(self.error.retry_after)
        return headers

    def response_headers(self) -> dict[str, str]:
        """The request's id, what the server did not do as asked, and the limits."""
        values = (self.id, _listed(self.ignored), _listed(self.generation.unenforced if self.generation else ()))
        return {name: value for name, value in zip(HEADERS, values, strict=True) if value} | self.limit_headers()


class RequestLog:
    """Writes each finished request to the log, the error counter and the trace."""

    def __init__(self, catalog: Catalog, enabled: bool) -> None:
        self._catalog, self._enabled, self._tracing = catalog, enabled, Tracing.from_environment()
        self._memory = FreedMemory()

    def write(self, record: RequestRecord) -> None:
        """The last step of every request."""
        record.answered()
        self._write(record)
        # A traceback's frames hold the body and the record, so they would wait for a full collection.
        for error in with_causes(record.error):
            error.__traceback__ = None
        self._memory.add(record.size)
        if not record.probe:
            self._memory.when_at_rest(lambda: any(service.busy for service in self._catalog.services))

    def _write(self, record: RequestRecord) -> None:
        generation, error, seconds = record.generation, record.error, time.monotonic() - record.started
        name = record.model or ""  # maybe <base>:<adapter>
        service = self._catalog.base(name) or self._catalog.base(name.partition(":")[0]) or self._catalog.default
        if error and not record.probe:
            service.metrics.failed(error)
            if record.caller:
                service.accounts.of(record.caller.tenant).failed(error)
        level = logging.INFO if (self._enabled or record.ignored) and not record.probe else logging.DEBUG
        traced = self._tracing if not record.probe else None
        if not traced and not logger.isEnabledFor(level):
            return
        fields: dict[str, Any] = {"request_id": record.id, "method": record.method}
        fields |= {"route": record.path[:_MAX_TEXT_LENGTH], "status": record.status, "total_ms": _ms(seconds)}
        if record.caller and record.caller.tenant is not DEFAULT_TENANT:
            fields["tenant"] = record.caller.tenant.name
        if generation:
            fields |= _generation_fields(generation)
        if record.ignored:
            fields["ignored"] = _listed(record.ignored)
        if record.abandoned:
            fields["client_left"] = True
        if error:
            fields["error_type"] = error.error_type
            if service.config.log_text or not isinstance(error, InvalidRequest):  # it may quote the prompt
                fields["error"] = str(error)
            elif error.field:
                fields["error_field"] = error.field[:_MAX_TEXT_LENGTH]
        if traced:
            span = f"{record.method} {record.route}" if record.route else record.method
            fields["trace_id"] = traced.record(span, record.headers, seconds, fields, generation, error)
        if generation and service.config.log_text:
            prompts = [choice.prompt for choice in generation.choices[:: generation.request.n]]
            fields["prompts"] = [prompt.ids if prompt.text is None else prompt.text for prompt in prompts]
            fields["outputs"] = generation.outputs
        logger.log(level, "request", extra={"fields": fields})

    def close(self) -> None:
        if self._tracing:
            self._tracing.close()


def _generation_fields(generation: Generation) -> dict[str, Any]:
    request, timings = generation.request, generation.timings()
    parameters: dict[str, Any] = {
        f"{name}_count" if name in _COUNTED else name: len(value) if name in _COUNTED else value
        for name, value in vars(generation.parameters).items()
        if value is not None and name != "seed"
    }
    extras = {
        "choices": len(generation.choices) if len(generation.choices) > 1 else None,
        "adapters": [ref.name + (f"/{ref.version}" if ref.version else "") for ref in request.adapters],
        "priority": request.priority,
        "constraint": request.constraint and request.constraint.kind,
        "logits_processors": [spec.name for spec in request.processors],
    }
    return {
        "model": generation.model,
        "parameters": parameters | {name: value for name, value in extras.items() if value},
        "seed": generation.seed,
        "prompt_tokens": generation.prompt_tokens,
        "cached_tokens": generation.cached_tokens,
        "generated_tokens": generation.completion_tokens,
        "finish_reason": _tally([choice.finish or "unfinished" for choice in generation.choices]),
        "validation_ms": _ms(timings.validation),
        "queue_ms": _ms(timings.queue),
        "inference_ms": _ms(timings.inference),
        "per_token_ms": _ms(timings.per_token),
    }


def _listed(names: Sequence[str]) -> str:
    """A client's names as one line of ASCII, percent-encoded. It ends in `...` where they do not all fit."""
    line = ", ".join(quote(name[:_MAX_TEXT_LENGTH], " *():[]/$") for name in names[:_MAX_LIST_LENGTH]).strip()
    return line if len(line) <= _MAX_LIST_LENGTH else line[: _MAX_LIST_LENGTH - 3] + "..."


def _tally(reasons: Sequence[str]) -> str:
    if len(reasons) == 1:
        return str(reasons[0])
    return "+".join(f"{reason}:{count}" for reason, count in Counter(reasons).items())


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 2)
