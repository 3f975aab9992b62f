"""API keys and whose they are, for REST and gRPC. Their files are read again when they change."""

import asyncio
import hashlib
import logging
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from kserve_llm.errors import StartupError, Unauthorized
from kserve_llm.service.catalog import Catalog
from kserve_llm.service.tenants.file import parse_tenants
from kserve_llm.service.tenants.limits import limiter_of
from kserve_llm.storage.text import read_text
from kserve_llm.system.threads import Pool
from kserve_llm.tenant import DEFAULT_TENANT, Tenant

logger = logging.getLogger(__name__)
_VARIABLE = "KSERVE_LLM_API_KEYS"
_POLL_SECONDS = 1.0  # a Secret changes by a swap of links, and network file systems send no events
_COMMENT = re.compile(r"(^|\s)(#|//|;)")
_READER = Pool("read-keys")


class Caller(NamedTuple):
    """Who sent a request."""

    tenant: Tenant = DEFAULT_TENANT
    owner: bytes = b""  # of stored responses: a named tenant, or else the key, since strangers may hold such keys


def _lines(text: str) -> dict[str, Tenant]:
    lines = (line.strip() for line in text.split("\n"))
    return {line: DEFAULT_TENANT for line in lines if line and not line.startswith("#")}


def _words(text: str) -> dict[str, Tenant]:
    return dict.fromkeys(text.replace(",", " ").split(), DEFAULT_TENANT)


@dataclass
class _Source:
    """A file or the variable, and the keys that it last held when it was sound."""

    flag: str
    path: str | None
    parse: Callable[[str], dict[str, Tenant]]
    keys: dict[str, Tenant] = field(default_factory=dict, repr=False)
    text: str | None = field(default=None, repr=False)  # that `keys` came from
    seen: str | None = field(default=None, repr=False)  # at the last look

    def __post_init__(self) -> None:
        self.watched = self.path is not None and os.path.isfile(self.path)  # a pipe gives its text only once

    @property
    def name(self) -> str:
        return f"{self.flag} {self.path}" if self.path else self.flag

    def read(self) -> str:
        return os.environ[self.flag] if self.path is None else read_text(self.path, self.flag)

    def take(self, text: str) -> None:
        try:
            keys = self.parse(text)
        except ValueError as error:
            raise StartupError(f"{self.name} {error}") from None
        if not keys:
            raise StartupError(f"{self.name} holds no key; add one, or leave it unset to serve without keys")
        for number, key in enumerate(keys, 1):
            if not (key.isascii() and key.isprintable()):
                problem = "holds a key that is not printable ASCII, which no header can carry"
                raise StartupError(f"{self.name} {problem}: key number {number}")
        for number, key in enumerate(keys, 1):  # only once all are sound, as a refused text comes again every second
            if _COMMENT.search(key):
                effect = "is part of the key" if self.path else "makes keys of its words"
                logger.warning("%s seems to have a comment at key number %d, which %s", self.name, number, effect)
        self.keys, self.text = keys, text

    def refresh(self) -> bool:
        """Whether it has new keys. A text must be seen twice, as a file that is being written may parse."""
        text, before = self.read(), self.seen
        self.seen = text
        if changed := text == before != self.text:
            self.take(text)
        return changed


class ApiKeys:
    """The valid keys. With none, every request passes. A source that is set but empty stops the start."""

    def __init__(self, catalog: Catalog) -> None:
        configs = [service.config for service in catalog.services]
        self._sources = [_Source(_VARIABLE, None, _words)] if _VARIABLE in os.environ else []
        for flag, parse in (("api_key_file", _lines), ("tenants_file", parse_tenants)):
            paths = dict.fromkeys(getattr(config, flag) for config in configs)
            self._sources += [_Source(f"--{flag}", path, parse) for path in paths if path is not None]
        for source in self._sources:
            source.take(source.read())
        self._problems: list[str] = []
        self._adopt(self._combined())

    @property
    def required(self) -> bool:
        return bool(self._sources)

    @property
    def stale(self) -> bool:
        return bool(self._problems)

    def check(self, headers: Mapping[str, str]) -> Caller:
        if not self.required:
            return Caller()
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for key in (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            # Only digests are compared, so the time tells nothing of a key.
            if caller := self._callers.get(_digest(key)):
                return caller
        raise Unauthorized("a valid API key is needed, as `Authorization: Bearer <key>`", code="invalid_api_key")

    async def watch(self) -> None:
        while any(source.watched for source in self._sources):
            await asyncio.sleep(_POLL_SECONDS)
            await self.reload()

    async def reload(self) -> None:
        if callers := await _READER.run(self._refresh):
            self._adopt(callers)
            logger.info("The keys have changed: %d are valid now", len(callers))

    def _refresh(self) -> dict[bytes, Caller] | None:
        """The callers, if they have changed. A bad file holds up no other file's change."""
        problems, changed, callers = [], False, None
        for source in self._sources:
            try:
                changed |= source.watched and source.refresh()
            except StartupError as error:
                problems.append(str(error))
        try:
            callers = self._combined() if changed or self._problems else None
        except StartupError as error:
            problems.append(str(error))
        for problem in problems:
            if problem not in self._problems:
                logger.error("The old keys stay valid, because %s", problem)
        self._problems = problems
        return None if callers == self._callers else callers

    def _combined(self) -> dict[bytes, Caller]:
        callers, tenants = dict[bytes, Caller](), dict[str, Tenant]()
        for source in self._sources:
            for key, tenant in source.keys.items():
                caller = Caller(tenant, _digest(key) if tenant is DEFAULT_TENANT else tenant.name.encode())
                if (other := callers.setdefault(_digest(key), caller).tenant).name != tenant.name:
                    raise StartupError(f"{source.name} gives {tenant.name} a key that {other.name} has too")
                if tenants.setdefault(tenant.name, tenant) != tenant:
                    raise StartupError(f"{source.name} gives {tenant.name} other settings than another file does")
        return callers

    def _adopt(self, callers: dict[bytes, Caller]) -> None:
        self._callers = callers
        for tenant, _ in callers.values():
            limiter_of(tenant).tenant = tenant


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
