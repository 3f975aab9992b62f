"""Everything that a call can raise."""

import httpx


class ClientError(Exception):
    """The base of every error that a call raises. Its attributes are None where no response came."""

    def __init__(self, message: str, response: httpx.Response | None = None) -> None:
        super().__init__(message)
        headers = httpx.Headers() if response is None else response.headers
        self.status: int | None = None if response is None else response.status_code
        self.request_id: str | None = headers.get("x-request-id")
        wait = headers.get("retry-after", "")
        self.retry_after: int | None = int(wait) if wait.isdecimal() else None  # seconds


class InvalidRequestError(ClientError):
    """The request was refused, and would be again."""


class AccessError(ClientError):
    """The API key is missing or wrong, or the operator has not opened the route."""


class NotFoundError(ClientError):
    """There is no such model, version or adapter."""


class OverloadedError(ClientError):
    """The queue is full, or the tenant is at one of its limits."""


class UnavailableError(ClientError):
    """The model is loading, shutting down or dead."""


class GenerationError(ClientError):
    """The request was valid, but failed while it ran."""


class DeadlineError(ClientError):
    """The server's time limit, or the client's, ran out."""


class TransportError(ClientError):
    """The connection failed, a stream was cut, or what answered is not this server."""


class OutputError(ClientError):
    """The reply given to `parse` was cut short, or its type refused it."""

    text = ""  # what the model wrote
