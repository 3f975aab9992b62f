"""The routes that list, load and unload adapters: V2's repository extension, and vLLM's pair."""

from typing import Any, Literal

from pydantic import Field
from starlette.responses import PlainTextResponse, Response

from kserve_llm.api.fields.base import Model, RequestSchema, ResponseSchema
from kserve_llm.api.http.routing import Call
from kserve_llm.api.openai.replies import OPENAI, under_v1
from kserve_llm.api.v2.routes import V2
from kserve_llm.errors import Forbidden, InvalidRequest
from kserve_llm.service.catalog import Catalog
from kserve_llm.service.generate import Service
from kserve_llm.service.request import AdapterRef
from kserve_llm.tenant import CALLER


class RepositoryIndexRequest(RequestSchema):
    """What to list."""

    ready: bool = False
    """List only what can serve requests now."""


class RepositoryEntry(ResponseSchema):
    """A model, or one version of an adapter."""

    name: str
    """The name of a model or of an adapter."""
    version: str
    """One of its versions. Each has an entry."""
    state: Literal["READY", "UNAVAILABLE"]
    """An adapter is ready whenever its model is, since it loads on demand."""
    reason: str
    """Why it is unavailable. Empty when it is ready."""


class RepositoryParameters(RequestSchema):
    """The options of a load or an unload."""

    unload_dependents: bool = False
    """tritonclient always sends it. Nothing depends on an adapter."""


class RepositoryRequest(RequestSchema):
    """The body of a load or an unload, which may be left out."""

    parameters: RepositoryParameters | None = None
    """Options, which change nothing."""


class LoadResponse(ResponseSchema):
    """The adapter is in memory."""

    name: str
    """The name that was asked for."""
    load: bool
    """Always true: a failure is an error."""


class UnloadResponse(ResponseSchema):
    """The adapter leaves memory once its requests have finished."""

    name: str
    """The name that was asked for."""
    unload: bool
    """Always true: a failure is an error."""


class UnloadLoraRequest(RequestSchema):
    """An adapter to unload."""

    lora_name: str = Field(min_length=1)
    """The name under which requests reach the adapter."""


class LoadLoraRequest(UnloadLoraRequest):
    """An adapter to load, and the name to give it."""

    lora_path: str = Field(min_length=1, max_length=1024)
    """A folder in --adapter_dir, a path of --lora_modules, or a hub name that --allow_hub_adapters allows."""
    load_inplace: bool = False
    """Replace the adapter that has this name. Requests in flight finish on the old one."""


async def repository_index(catalog: Catalog, ready_only: bool = False) -> list[RepositoryEntry]:
    """One entry for each model, and for each version of each adapter."""
    entries = []
    for service in catalog.services:
        listed = [(service.name, service.config.model_version)]
        listed += [(card.name, version) for card in await service.adapters.cards() for version in card.versions]
        status: Any = {"state": "READY", "reason": ""}
        if not service.ready:
            status = {"state": "UNAVAILABLE", "reason": service.state.value}
        if service.ready or not ready_only:
            entries += [RepositoryEntry(name=name, version=version, **status) for name, version in listed]
    return entries


async def load_adapter(catalog: Catalog, name: str) -> None:
    """The model itself is always loaded, so its name changes nothing."""
    service, adapter = await _owner(catalog, name)
    if not catalog.base(name):
        await service.adapters.load(adapter)


async def unload_adapter(catalog: Catalog, name: str) -> None:
    service, adapter = await _owner(catalog, name)
    if catalog.base(name):
        raise Forbidden(f"{service.name} is a base model, which cannot be unloaded")
    await service.adapters.unload(adapter)


async def _owner(catalog: Catalog, name: str) -> tuple[Service, str]:
    """The model that `<base>:<adapter>` names, or that has the adapter, or else the default; and the adapter."""
    CALLER.get().require_manager()
    prefix, colon, adapter = name.partition(":")
    service = catalog.base(prefix) if colon else None
    if service is None:
        adapter, service = name, catalog.base(name)
    for other in catalog.services[1:]:
        if service is None and await other.adapters.find(AdapterRef(name, source="local")):
            service = other
    service = service or catalog.default
    if not service.config.enable_adapter_routes:
        raise Forbidden("loading and unloading are off: start the server with --enable_adapter_routes")
    service.require_ready()
    return service, adapter


async def _optional_body(call: Call, schema: type[Model]) -> Model:
    return await call.body(schema) if call.raw.strip() else schema()


async def _index(call: Call) -> list[RepositoryEntry]:
    """List the models and their adapters."""
    return await repository_index(call.catalog, (await _optional_body(call, RepositoryIndexRequest)).ready)


async def _load(call: Call) -> LoadResponse:
    """Bring an adapter into memory."""
    await _optional_body(call, RepositoryRequest)
    await load_adapter(call.catalog, call.path["name"])
    return LoadResponse(name=call.path["name"], load=True)


async def _unload(call: Call) -> UnloadResponse:
    """Take an adapter out of memory."""
    await _optional_body(call, RepositoryRequest)
    await unload_adapter(call.catalog, call.path["name"])
    return UnloadResponse(name=call.path["name"], unload=True)


async def _load_lora(call: Call) -> Response:
    """Load an adapter, and give it a name."""
    body = await call.body(LoadLoraRequest)
    service, name = await _owner(call.catalog, body.lora_name)
    if call.catalog.base(name):
        raise InvalidRequest("must not be a name of the base model", field="lora_name")
    await service.adapters.load_as(name, body.lora_path, replace_existing=body.load_inplace)
    return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")


async def _unload_lora(call: Call) -> Response:
    """Unload an adapter, and forget its name."""
    name = (await call.body(UnloadLoraRequest)).lora_name
    await unload_adapter(call.catalog, name)
    return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")


ROUTES = [
    V2.post(["/v2/repository/index"], _index, RepositoryIndexRequest | None, list[RepositoryEntry]),
    V2.post(["/v2/repository/models/{name:path}/load"], _load, RepositoryRequest | None, LoadResponse),
    V2.post(["/v2/repository/models/{name:path}/unload"], _unload, RepositoryRequest | None, UnloadResponse),
    OPENAI.post(under_v1("/load_lora_adapter"), _load_lora, LoadLoraRequest, str),
    OPENAI.post(under_v1("/unload_lora_adapter"), _unload_lora, UnloadLoraRequest, str),
]
