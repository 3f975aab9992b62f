"""GET /v1/models. KServe's V1 protocol and Anthropic have the same paths, so each reply has the keys of all three."""

import time
from datetime import UTC, datetime
from typing import Literal

from kserve_llm.api.fields.base import Kind, ResponseDict
from kserve_llm.api.http.routing import Call
from kserve_llm.service.generate import Service

_STARTED = int(time.time())


class ModelCard(ResponseDict):
    """A model, an alias or an adapter."""

    id: str
    """What a request gives as `model`."""
    object: Kind[Literal["model"]]
    created: int
    """When the server started, in Unix time."""
    owned_by: str
    """Names the server."""
    root: str
    """The name behind an alias; otherwise the id."""
    parent: str | None
    """An adapter's base model."""
    max_model_len: int | None
    """Most tokens in a prompt plus its reply. Null while loading."""
    input_modalities: list[Literal["text", "image"]] | None
    """What a prompt may hold. Null while loading."""
    name: str
    """KServe's name for the id."""
    ready: bool
    """Whether it takes requests."""
    type: Literal["model"]
    """Anthropic's name for `object`."""
    display_name: str
    """Anthropic's name for the id."""
    created_at: str
    """Anthropic's form of `created`, as in RFC 3339."""
    max_input_tokens: int | None
    """Anthropic's name for `max_model_len`."""
    lifecycle: Literal["active"]
    """Anthropic's word for a model that is not retired."""


class ModelList(ResponseDict):
    """The models, then their adapters."""

    object: Kind[Literal["list"]]
    data: list[ModelCard]
    """OpenAI's list."""
    models: list[str]
    """KServe's list, which also has the server's models that are not language models."""
    has_more: Literal[False]
    """Tells Anthropic's clients that the list has one page."""


def _card(service: Service, name: str, adapter: bool) -> ModelCard:
    context = (service.info.encoder_len or service.info.max_model_len) if service.ready else None
    return {
        "id": name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "kserve-llm",
        "root": name if adapter else service.name,
        "parent": service.name if adapter else None,
        "max_model_len": context,
        "input_modalities": (["text", "image"] if service.info.image_tokens else ["text"]) if service.ready else None,
        "name": name,
        "ready": service.ready,
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(_STARTED, UTC).isoformat(),
        "max_input_tokens": context,
        "lifecycle": "active",
    }


async def list_models(call: Call) -> ModelList:
    """List the models and their adapters."""
    services = call.catalog.services
    cards = [_card(each, name, False) for each in services for name in (each.name, *each.config.model_alias)]
    cards = [card for card in cards if card["id"] != "*"]
    cards += [_card(each, adapter.name, True) for each in services for adapter in await each.adapters.cards()]
    names = [*(card["id"] for card in cards), *call.other_models]
    return {"object": "list", "data": cards, "models": names, "has_more": False}


async def show_model(call: Call) -> ModelCard:
    """Describe a model or an adapter."""
    target = await call.find(call.path["name"])
    target.service.require_ready()
    return _card(target.service, call.path["name"], bool(target.adapters))
