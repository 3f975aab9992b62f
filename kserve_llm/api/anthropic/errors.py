"""Errors in Anthropic's shape, with its types and statuses."""

from typing import Any, Literal

from kserve_llm.api.fields.base import Kind, ResponseSchema
from kserve_llm.errors import Overloaded, PromptTooLong, RequestError

NO_THREADS = "thread_unsupported_request"  # the code on which Anthropic's SDK tries again without `thread`
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    424: "api_error",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
    529: "overloaded_error",
}


class ErrorDetail(ResponseSchema):
    """Why a request was refused or failed."""

    type: str
    """The kind of error, such as `invalid_request_error`."""
    message: str
    """What went wrong, with the field and the limit."""
    details: dict[str, str] | None = None
    """Only where `thread` is refused: the `error_code` that Anthropic's SDK acts on."""


class AnthropicError(ResponseSchema):
    """The body of every error, and of the `error` event that ends a stream which fails."""

    type: Kind[Literal["error"]]
    error: ErrorDetail
    """Why the request was refused or failed."""


def render_error(error: RequestError) -> tuple[int, Any]:
    status = 529 if isinstance(error, Overloaded) else 400 if error.status == 422 else error.status
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    message = str(error)
    # Claude Code compacts its conversation when it reads these very words, by as much as the numbers say.
    if isinstance(error, PromptTooLong):
        message = f"prompt is too long: {error.tokens} tokens > {error.limit} maximum"
    elif error.code == "context_length_exceeded":
        message = f"prompt is too long: {message}"
    details = {"details": {"error_code": error.code}} if error.code == NO_THREADS else {}
    return status, {"type": "error", "error": {"type": kind, "message": message, **details}}
