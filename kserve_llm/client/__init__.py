"""A client for the V2 routes. It needs only httpx and pydantic."""

from kserve_llm.client.clients import AsyncClient, Client
from kserve_llm.client.errors import (
    AccessError,
    ClientError,
    DeadlineError,
    GenerationError,
    InvalidRequestError,
    NotFoundError,
    OutputError,
    OverloadedError,
    TransportError,
    UnavailableError,
)
from kserve_llm.client.schemas import Details, Event, Model, Parameters, Reply, Token

__all__ = [
    "AccessError",
    "AsyncClient",
    "Client",
    "ClientError",
    "DeadlineError",
    "Details",
    "Event",
    "GenerationError",
    "InvalidRequestError",
    "Model",
    "NotFoundError",
    "OutputError",
    "OverloadedError",
    "Parameters",
    "Reply",
    "Token",
    "TransportError",
    "UnavailableError",
]
