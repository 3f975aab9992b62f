"""Requests and their answers, with no I/O, so that the sync and the async client share all their logic."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar
from urllib.parse import quote

import httpx
from pydantic import TypeAdapter, ValidationError

from kserve_llm.client import errors
from kserve_llm.client.output import Output
from kserve_llm.client.schemas import Event, Model, Reply

T = TypeVar("T")
_MODELS = TypeAdapter(list[Model])
_ERRORS: list[tuple[type[errors.ClientError], set[str | int]]] = [
    (errors.InvalidRequestError, {"validation", 400, 413, 422}),
    (errors.AccessError, {"unauthorized", "forbidden", 401, 403}),
    (errors.NotFoundError, {"not_found", 404}),
    (errors.OverloadedError, {"overloaded", "rate_limited", 429}),
    (errors.UnavailableError, {"unavailable", 502, 503}),
    (errors.GenerationError, {"generation", "incomplete_generation", 424, 500}),
    (errors.DeadlineError, {"timeout", 408, 504}),
]


class Exchange(NamedTuple, Generic[T]):
    """An HTTP request, and the function that reads its response."""

    method: str
    path: str
    body: Any
    read: Callable[[httpx.Response], T]


def http_options(url: str, api_key: str | None, timeout: float | None, options: dict[str, Any]) -> dict[str, Any]:
    headers = httpx.Headers(options.get("headers"))
    if api_key is not None:
        headers["authorization"] = f"Bearer {api_key.strip()}"  # one read from a file ends in a newline
    # The server has a queue, which sees more than a pool would.
    defaults = {"limits": httpx.Limits(max_connections=None, max_keepalive_connections=100)}
    return defaults | options | {"base_url": url, "headers": headers, "timeout": timeout}


def generate(model: str | None, prompt: str, parameters: Mapping[str, Any]) -> Exchange[Reply]:
    # The server reads the name "dummy" as its base model.
    path = f"/v2/models/{quote(model or 'dummy', safe='')}/generate"
    body = {"text_input": prompt, "parameters": {**parameters, "details": True}}
    return Exchange("POST", path, body, lambda response: Reply.model_validate_json(checked(response).content))


def parse(model: str | None, prompt: str, output_type: Any, parameters: Mapping[str, Any]) -> Exchange[Any]:
    output = Output.of(output_type)
    exchange = generate(model, prompt, {**output.parameters, **parameters})
    return Exchange("POST", exchange.path, exchange.body, lambda response: output.value(exchange.read(response)))


def ready() -> Exchange[bool]:
    return Exchange("GET", "/v2/health/ready", None, lambda reply: reply.status_code != 503 and bool(checked(reply)))


def models() -> Exchange[list[Model]]:
    return Exchange("POST", "/v2/repository/index", {}, lambda reply: _MODELS.validate_json(checked(reply).content))


def adapter(name: str, action: str) -> Exchange[httpx.Response]:
    return Exchange("POST", f"/v2/repository/models/{quote(name, safe='')}/{action}", {}, checked)


class Stream:
    """Reads a stream's lines. Only its last event has details, so one that ends without them was cut."""

    def __init__(self, model: str | None, prompt: str, parameters: Mapping[str, Any]) -> None:
        exchange = generate(model, prompt, parameters)
        self.path, self.body = f"{exchange.path}_stream", exchange.body
        self._failing = self._finished = False

    def read(self, line: str, response: httpx.Response) -> Event | None:
        field, _, value = line.partition(":")
        if field == "event":
            self._failing = value.strip() == "error"
        if field != "data":
            return None
        if self._failing:
            raise _error(value, response)
        event = Event.model_validate_json(value)
        self._finished = event.details is not None
        return event

    def end(self, response: httpx.Response) -> None:
        if not self._finished:
            raise errors.TransportError("the stream ended before its last event", response)


def checked(response: httpx.Response) -> httpx.Response:
    if not response.is_success:
        raise _error(response.text, response)
    return response


def _error(text: str, response: httpx.Response) -> errors.ClientError:
    """In a stream only the type tells the kind, and from a proxy only the status."""
    try:
        body = json.loads(text)
        message, kind = str(body["error"]), str(body.get("error_type"))
    except (ValueError, KeyError, TypeError):
        message, kind = f"status {response.status_code}: {text[:200]}", ""
    matches = (error for sign in (kind, response.status_code) for error, signs in _ERRORS if sign in signs)
    return next(matches, errors.TransportError)(message, response)


@contextlib.contextmanager
def own_errors() -> Iterator[None]:
    try:
        yield
    except (httpx.ReadTimeout, httpx.WriteTimeout) as error:
        raise errors.DeadlineError("the server did not answer within the client's timeout") from error
    except httpx.HTTPError as error:
        raise errors.TransportError(f"the connection failed: {str(error) or type(error).__name__}") from error
    except ValidationError as error:
        raise errors.TransportError(f"the answer is not one of kserve-llm's: {error}") from error
