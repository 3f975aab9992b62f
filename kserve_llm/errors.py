"""The server's errors. Their messages are written for the person who caused them."""

import errno
from collections.abc import Iterator


class StartupError(Exception):
    """The server cannot start. The message is one line that says what to change."""


class RequestError(Exception):
    """A request was refused or failed. The message is safe to send to the client."""

    status = 500
    error_type = "incomplete_generation"
    retry_after = 1  # seconds, where the status says to try again

    def __init__(self, message: str, *, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.field = field
        self.code = code

    def __str__(self) -> str:
        return f"`{self.field}` {self.message}" if self.field else self.message


class InvalidRequest(RequestError):
    """With a `field`, the message continues its name: "must be at most 20, got 50"."""

    status = 422
    error_type = "validation"


class PromptTooLong(InvalidRequest):
    """The prompt leaves no room for a reply."""

    def __init__(self, message: str, *, tokens: int, limit: int) -> None:
        super().__init__(message, field="prompt", code="context_length_exceeded")
        self.tokens, self.limit = tokens, limit


class Unauthorized(RequestError):
    """The API key is missing or wrong."""

    status = 401
    error_type = "unauthorized"


class Forbidden(RequestError):
    """The operator has not allowed this."""

    status = 403
    error_type = "forbidden"


class NotFound(RequestError):
    """There is no such model, version, adapter or route."""

    status = 404
    error_type = "not_found"


class RequestTimeout(RequestError):
    """The client took too long to send its request."""

    status = 408
    error_type = "timeout"


class TooLarge(RequestError):
    """The body is over its limit."""

    status = 413
    error_type = "validation"


class GenerationFailed(RequestError):
    """The request was valid, but its grammar, processor or step failed."""

    status = 424
    error_type = "generation"


class Overloaded(RequestError):
    """A queue is full, so the client should try again later."""

    status = 429
    error_type = "overloaded"


class RateLimited(RequestError):
    """The tenant is at one of its own limits."""

    status = 429
    error_type = "rate_limited"

    def __init__(self, message: str, *, retry_after: int = 1) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Unavailable(RequestError):
    """The model is loading, draining or dead."""

    status = 503
    error_type = "unavailable"


class DeadlineExceeded(RequestError):
    """The request ran past its time limit."""

    status = 504
    error_type = "timeout"


def with_causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error, then the one during which it was raised, even `from None`, and so on."""
    while error is not None:
        yield error
        error = error.__context__


def is_out_of_descriptors(error: BaseException) -> bool:
    return any(getattr(each, "errno", None) in (errno.EMFILE, errno.ENFILE) for each in with_causes(error))


def is_out_of_memory(error: BaseException) -> bool:
    """torch has a class of error for a GPU's memory, and only a message for the host's."""
    return type(error).__name__.endswith("MemoryError") or "allocate memory" in str(error)


def excerpt(value: object, limit: int = 80) -> str:
    """Quote a client's value in a message: escaped, and short however long it was."""
    text = repr(value[: limit + 1] if isinstance(value, str) else value)
    return text if len(text) <= limit else f"{text[:limit]}..."
