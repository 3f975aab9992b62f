"""What the routes' replies have in common: errors, usage, logprobs, and how choices are sent."""

import secrets
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

import orjson
from pydantic import Field
from starlette.responses import Response

from kserve_llm.api.fields.base import ResponseDict, ResponseSchema
from kserve_llm.api.http import large
from kserve_llm.api.http.routing import Dialect, json_response
from kserve_llm.api.http.sse import DONE, EventStream, event
from kserve_llm.api.openai.fields import StreamOptions
from kserve_llm.config import Config
from kserve_llm.errors import RequestError
from kserve_llm.service.generation import Generation, reply_of
from kserve_llm.service.request import Chunk, Reply, Token
from kserve_llm.types import FinishReason

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 424: "server_error", 429: "rate_limit_error"}


class ErrorDetail(ResponseSchema):
    """Why a request was refused or failed."""

    message: str
    """What went wrong, for a person."""
    type: str
    """The kind of error, such as `invalid_request_error`."""
    param: str | None
    """The field at fault."""
    code: str | None
    """Such as `context_length_exceeded` or `model_not_found`."""


class OpenAIError(ResponseSchema):
    """The body of every error, and of the `error` event that ends a stream which fails."""

    error: ErrorDetail
    """Why the request was refused or failed."""


def _render_error(error: RequestError) -> tuple[int, Any]:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    # litellm and langchain know this error by the words "prompt is too long", not by its code.
    hint = " (the reply or the prompt is too long)" if error.code == "context_length_exceeded" else ""
    detail = {"message": f"{error}{hint}", "type": kind, "param": error.field, "code": error.code}
    return 400 if error.status == 422 else error.status, {"error": detail}


OPENAI = Dialect("openai", OpenAIError, _render_error, ("/v1/", "/openai/"), lenient=True)


def under_v1(path: str) -> list[str]:
    """KServe's own runtimes have OpenAI's routes under /openai."""
    return [f"/v1{path}", f"/openai/v1{path}"]


class PromptTokensDetails(ResponseDict):
    """What the prefix cache saved."""

    cached_tokens: int
    """Prompt tokens that came from the prefix cache."""


class OutputTokensDetails(ResponseDict):
    """How the output tokens were spent."""

    reasoning_tokens: int
    """Tokens of thinking, which are counted among the output tokens."""


class Usage(ResponseDict):
    """The tokens that a request read and wrote."""

    prompt_tokens: int
    """Each prompt counts once, however many choices it has."""
    completion_tokens: int
    """Over all choices."""
    total_tokens: int
    """The two together."""
    prompt_tokens_details: PromptTokensDetails
    """What the cache saved."""
    completion_tokens_details: OutputTokensDetails
    """What went to thinking."""


class Envelope(ResponseSchema):
    """The fields around the choices, in a reply and in each event of a stream."""

    id: str
    """Names the reply."""
    created: int
    """Unix time, in seconds."""
    model: str
    """The model or adapter that answered."""
    system_fingerprint: str
    """Names the server."""
    usage: Usage | None = None
    """The tokens read and written. In a stream, only by `stream_options`."""


class Alternative(ResponseDict):
    """A token that the model weighed."""

    # A TypedDict's subclass inherits a `Field`, but not a docstring.
    token: Annotated[str, Field(description="Its text, or `bytes:` and escapes where it is part of a character.")]
    logprob: Annotated[float, Field(description="The model's own, before temperature, penalties and masks.")]
    bytes: Annotated[list[int], Field(description="Its own bytes.")]


class TokenLogprob(Alternative):
    """A generated token, and its alternatives."""

    top_logprobs: list[Alternative]
    """The likeliest tokens in its place."""


class RankedLogprob(ResponseDict):
    """A token in vLLM's `prompt_logprobs`."""

    logprob: float | None
    """The model's own."""
    rank: int | None
    """1 for the likeliest token. Null for a prompt's token that is not among the alternatives."""
    decoded_token: str
    """Its text."""


PromptLogprobs = list[dict[str, RankedLogprob] | None]


def token_name(token: Token) -> str:
    try:
        return token.raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.raw)


def _alternative(token: Token) -> Alternative:
    return {"token": token_name(token), "logprob": token.logprob or 0.0, "bytes": list(token.raw)}


def token_logprob(token: Token) -> TokenLogprob:
    return {**_alternative(token), "top_logprobs": [_alternative(each) for each in token.top]}


def ranked(token: Token, alternatives: int, name: Callable[[Token], str] = token_name) -> dict[str, RankedLogprob]:
    """A token and its alternatives by id, as vLLM gives them. Its own rank is known only where it is among them."""
    return {
        str(each.id): {"logprob": each.logprob, "rank": rank or None, "decoded_token": name(each)}
        for rank, each in enumerate((token, *token.top[:alternatives]))
    }


def prompt_logprobs(tokens: Sequence[Token], alternatives: int) -> PromptLogprobs:
    return [None, *(ranked(token, alternatives) for token in tokens[1:])]


def finish_reason(finish: FinishReason) -> Literal["stop", "length"]:
    return "length" if finish is FinishReason.LENGTH else "stop"


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)


def envelope(prefix: str, kind: str, model: str) -> dict[str, Any]:
    names = {"id": new_id(prefix), "object": kind, "model": model, "system_fingerprint": "kserve-llm"}
    return names | {"created": int(time.time())}


def _usage(generation: Generation, completion_tokens: int) -> Usage:
    return {
        "prompt_tokens": generation.prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": generation.prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": min(generation.reasoning_tokens, completion_tokens)},
    }


def stream_choices(
    generation: Generation, head: Mapping[str, Any], choice: Callable[[Chunk], Any], options: StreamOptions
) -> EventStream:
    """An event for each token."""
    continuous, sent = options.include_usage and options.continuous_usage_stats, 0

    def write(chunks: list[Chunk]) -> bytes:
        nonlocal sent
        events = []
        for chunk in chunks:
            payload = {**head, "choices": [choice(chunk)]}
            if continuous:
                sent += chunk.token is not None
                payload["usage"] = _usage(generation, sent)
            events.append(event(payload))
        return b"".join(events)

    async def writes() -> AsyncIterator[bytes]:
        echoes = generation.request.describe_prompt
        async for chunks in generation:
            if echoes and any(chunk.prompt for chunk in chunks):
                for chunk in chunks:  # each may repeat a long prompt
                    yield await large.WRITERS.run(write, [chunk], size=large.size_of([chunk]))
            else:
                yield write(chunks)
        usage = _usage(generation, generation.completion_tokens)
        yield (event({**head, "choices": [], "usage": usage}) if options.include_usage else b"") + DONE

    return EventStream(writes())


async def collect_choices(
    generation: Generation,
    config: Config,
    head: Mapping[str, Any],
    choice: Callable[[Reply], Any],
    extra: Callable[[Reply], Mapping[str, Any]] = lambda _: {},
) -> Response:
    """`extra` gives more top-level fields, from the first choice."""

    def write(chunks: list[list[Chunk]]) -> Response:
        replies, usage = [reply_of(each) for each in chunks], _usage(generation, generation.completion_tokens)
        # orjson keeps the GIL until it returns, so it gets one choice at a time.
        choices = [orjson.Fragment(orjson.dumps(choice(reply))) for reply in replies]
        return json_response({**head, "choices": choices, "usage": usage, **extra(replies[0])})

    return await large.collect(generation, config, write)
