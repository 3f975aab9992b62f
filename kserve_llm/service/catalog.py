"""From the name that a client gives to a model, or to one of its adapters."""

from dataclasses import replace
from typing import Any, NamedTuple

from kserve_llm.config import Config
from kserve_llm.errors import NotFound, excerpt
from kserve_llm.service.generate import Service
from kserve_llm.service.pipeline import TextPipeline
from kserve_llm.service.request import AdapterRef, Use
from kserve_llm.service.validate import uses_of

_PLACEHOLDERS = (None, "", "tgi", "dummy")  # what clients send when they were given only a URL
_NAMES_LISTED = 20
_GUARDS = ["max_body_size", "max_json_depth", "max_json_values", "client_timeout", "playground", "strict_fields"]
_GUARDS += ["store_responses", "response_store_size", "response_store_ttl", "max_connections"]


def guards_of(config: Config) -> dict[str, Any]:
    """The settings that the operator has changed, of those that apply before a request's model is known."""
    return {name: getattr(config, name) for name in _GUARDS if getattr(config, name) != getattr(Config(), name)}


class Target(NamedTuple):
    """What a name stands for: a model, and maybe one of its adapters."""

    service: Service
    adapters: tuple[AdapterRef, ...] = ()  # each with its version, where it has versions; several are merged

    @property
    def name(self) -> str:
        return "+".join(adapter.name for adapter in self.adapters) or self.service.name

    @property
    def version(self) -> str:
        return "+".join(adapter.version or "1" for adapter in self.adapters) or self.service.config.model_version

    async def pipeline(self) -> TextPipeline:
        return await self.service.pipeline(self.adapters)


class Catalog:
    """The server's language models. The first is the default. Of the server-wide limits, the strictest holds."""

    def __init__(self, services: list[Service]) -> None:
        self.services = services
        asked = [guards_of(service.config) for service in services]
        strictest = {name: min(each[name] for each in asked if name in each) for name in set().union(*asked)}
        self.config = replace(services[0].config, **strictest)
        self._is_body_size_set = "max_body_size" in strictest

    @property
    def max_body_size(self) -> int:
        """Unless the operator has set it, it has room for a request's images too, in base64."""
        seeing = (each for each in self.services if hasattr(each, "info") and each.info.image_tokens)
        room = 0 if self._is_body_size_set else max((each.config.max_image_bytes for each in seeing), default=0)
        return self.config.max_body_size + room * 4 // 3

    @property
    def default(self) -> Service:
        return self.services[0]

    def first_that(self, use: Use) -> str | None:
        """The name of the model that answers a request which names none."""
        return next((each.name for each in self.services if each.ready and use in uses_of(each.info)), None)

    def base(self, name: str | None) -> Service | None:
        for service in self.services:
            if name in (service.name, service.config.model_id, *service.config.model_alias) and name is not None:
                return service
        return self.default if name in _PLACEHOLDERS else None

    async def find(self, name: str | None, version: str | None = None) -> Target:
        """`name` is a model, an alias, an adapter, or Predibase's `<base>:<adapter>[/<version>]`."""
        service = self.base(name)
        if service is None and name is not None:
            if target := await self._adapter(name, version):
                return target
            service = next((each for each in self.services if "*" in each.config.model_alias), None)
        if service is None:
            names = await self.names()
            listed = ", ".join(names[:_NAMES_LISTED]) + (", ..." if len(names) > _NAMES_LISTED else "")
            raise NotFound(f"there is no model {excerpt(name)}; there are: {listed}", code="model_not_found")
        if version not in (None, service.config.model_version):
            message = f"{service.name} has no version {excerpt(version)}; it has {service.config.model_version}"
            raise NotFound(message, code="model_not_found")
        return Target(service)

    async def _adapter(self, name: str, version: str | None) -> Target | None:
        prefix, colon, rest = name.partition(":")
        if colon and (service := self.base(prefix)):
            return Target(service, (await service.adapters.require(AdapterRef(rest, version)),))
        for service in self.services:
            if found := await service.adapters.find(AdapterRef(name, version)):
                return Target(service, (found,))
        return None

    async def names(self) -> list[str]:
        names = [name for each in self.services for name in (each.name, *each.config.model_alias) if name != "*"]
        return names + [card.name for each in self.services for card in await each.adapters.cards()]
