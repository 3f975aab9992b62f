"""From an adapter's name to its weights in the engine. No file or network is touched on the event loop."""

import contextlib
import hashlib
import importlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from cachetools import LRUCache

from kserve_llm.config import Config
from kserve_llm.errors import Forbidden, InvalidRequest, NotFound, RequestError, StartupError, Unavailable, excerpt
from kserve_llm.service.adapters.files import AdapterFiles, read_files, signature
from kserve_llm.service.adapters.residency import Lease, Residency
from kserve_llm.service.adapters.sources import ONLY_VERSION, Adapter, Folder, Sources, download, is_name
from kserve_llm.service.adapters.tokenizers import AdapterTokenizers
from kserve_llm.service.pipeline import TextPipeline
from kserve_llm.service.request import AdapterRef
from kserve_llm.system.threads import SHARED, Pool, SingleFlight
from kserve_llm.tenant import CALLER
from kserve_llm.types import AdapterSpec, Command, ModelInfo

_REMEMBERED = 4096  # folders whose digests are kept, downloads, and names given by the load routes
_READERS, _DOWNLOADERS, _LISTER = Pool("read-adapter", 4), Pool("download-adapter", 4), Pool("list-adapters")


class AdapterCard(NamedTuple):
    """An adapter as the listing routes show it."""

    name: str
    versions: list[str]  # oldest first
    resident: bool


class Resolved(NamedTuple):
    """A request's adapters as their files were at one moment, so that its weights and its tokenizer go together."""

    members: list[tuple[Adapter, AdapterFiles, float]]  # each with its weight in the merge
    pipeline: TextPipeline


class AdapterStore:
    """One model's adapters: it finds them by name, reads their files, and keeps those in use resident."""

    def __init__(self, config: Config, send: Callable[[Command], None]) -> None:
        self._config = config
        self._sources = Sources(config)
        self.residency = Residency(send, config.max_adapters)
        self._files = LRUCache[Folder, AdapterFiles](_REMEMBERED, _size_in_cache)
        self._downloads = LRUCache[tuple[str, str | None], Folder](_REMEMBERED)
        self._reading, self._listing = SingleFlight[AdapterFiles](), SingleFlight[dict[str, list[str]]]()
        self._downloading = SingleFlight[Folder | None](64, "adapters may be downloading")
        self._largest_file = self._value_bytes = 0  # until the model has loaded

    async def start(self, info: ModelInfo, pipeline: TextPipeline) -> None:
        config = self._config
        if not config.serves_adapters:
            return
        if self._sources.directory and not await SHARED.run(os.path.isdir, self._sources.directory.path):
            raise StartupError(f"--adapter_dir {config.adapter_dir} is not a folder")
        await SHARED.run(importlib.import_module, "peft")
        self._tokenizers = await SHARED.run(AdapterTokenizers, pipeline, config, info)
        self.residency.max_bytes = info.adapter_memory
        self._value_bytes, self._ranks = 4 if info.dtype == "float32" else 2, info.ranks
        # Saved in a wider type, and with copies of the embeddings, a file is larger than what becomes resident.
        self._largest_file = 4 * (info.adapter_memory * info.ranks + info.weight_bytes)
        for name, path in self._sources.preloads.items():
            try:
                await self.load_as(name, path, replace_existing=True)
            except RequestError as error:
                raise StartupError(f"--lora_modules {name}={path}: {error}") from None

    async def find(self, ref: AdapterRef) -> AdapterRef | None:
        """With the version filled in. An unknown name gives None, and a known name's unknown version `NotFound`."""
        found = await self._find(ref)
        return found and replace(ref, name=found.name, version=found.version)

    async def require(self, ref: AdapterRef) -> AdapterRef:
        found = await self._require(ref)
        return replace(ref, name=found.name, version=found.version)

    async def cards(self) -> list[AdapterCard]:
        if not self._config.serves_adapters:
            return []
        # Every 404 lists the names, so a burst of them shares one walk, away from the threads that requests need.
        listing = dict(await self._listing.run(None, lambda: _LISTER.run(self._sources.listing)))
        for repository, revision in self._downloads:
            listing[repository] = [*listing.get(repository, ()), revision or ONLY_VERSION]
        resident, visible = self.residency.loaded_names(), CALLER.get().may_use
        return [AdapterCard(name, versions, name in resident) for name, versions in listing.items() if visible(name)]

    async def resolve(self, refs: Sequence[AdapterRef]) -> Resolved:
        return await self._resolve([(await self._require(ref), ref.weight) for ref in refs])

    async def acquire(self, resolved: Resolved) -> Lease:
        """Several are merged. The result is resident until the lease is released."""
        adapters = [adapter for adapter, _, _ in resolved.members]
        parts = tuple(replace(files.part, weight=weight) for _, files, weight in resolved.members)
        key = hashlib.sha256(json.dumps([(part.config, part.digest, part.weight) for part in parts]).encode())
        values = max(files.values for _, files, _ in resolved.members)
        estimate = values * self._value_bytes // self._ranks
        with self._naming_in_errors(adapters):
            if estimate > (limit := self.residency.max_bytes):
                raise InvalidRequest(f"it needs {estimate} bytes, but adapters may hold {limit} (--adapter_memory)")
            name = "+".join(adapter.name for adapter in adapters)
            return await self.residency.acquire(AdapterSpec(key.hexdigest(), parts), name, estimate)

    async def load(self, name: str) -> None:
        """Make an adapter resident ahead of its first request."""
        if name in self._sources.preloads and name not in self._sources.named and CALLER.get().may_use(name):
            return await self.load_as(name, self._sources.preloads[name], replace_existing=True)
        self._forget_downloads(name)
        (await self.acquire(await self.resolve([AdapterRef(name)]))).release()

    async def load_as(self, name: str, path: str, *, replace_existing: bool) -> None:
        """Make the adapter at `path` resident, and only if that works, give it a name."""
        if len(name) > 255 or not all(map(is_name, name.split("/"))):
            raise InvalidRequest("must be printable, at most 255 characters, and not like a path", field="lora_name")
        if not (visible := CALLER.get().may_use)(name):
            raise Forbidden("must be among the tenant's `adapters` (--tenants_file)", field="lora_name")
        if name not in self._sources.named and len(self._sources.named) >= _REMEMBERED:
            raise InvalidRequest(f"at most {_REMEMBERED} adapters may be given names: unload some")
        if not replace_existing and name in self._sources.named:
            raise InvalidRequest("names an adapter already: set `load_inplace` to replace it", field="lora_name")
        folder = await SHARED.run(self._sources.allowed_folder, path, visible)
        versions = await SHARED.run(folder.versions) if folder else {}
        if not versions and self._sources.on_hub(path, None, visible):
            self._forget_downloads(path)
            folder = (await self._require(AdapterRef(path, source="hub"))).folder
            versions = {None: folder}
        if folder is None:
            message = "must lie in --adapter_dir, be a path of --lora_modules, or match --allow_hub_adapters"
            raise Forbidden(message, field="lora_path")
        if not versions:
            raise NotFound(f"there is no adapter in {excerpt(path)}", code="model_not_found")
        (await self.acquire(await self._resolve([(Adapter(name, *versions.popitem()), 1.0)]))).release()
        self._sources.named[name] = folder

    async def unload(self, name: str) -> None:
        """Free an adapter once its requests have finished, and forget its name if `load_as` gave it."""
        named = CALLER.get().may_use(name) and self._sources.named.pop(name, None) is not None
        if not named and not self._forget_downloads(name):
            name = (await self._require(AdapterRef(name, source="local"))).name
        self.residency.unload(name)

    async def _find(self, ref: AdapterRef) -> Adapter | None:
        if not self._config.serves_adapters or len(ref.name) > 1024:
            return None
        unknown_version, visible = None, CALLER.get().may_use  # another tenant's adapter is like one that is not there
        if ref.source != "hub":
            try:
                if found := await SHARED.run(self._sources.find, ref.name, ref.version, visible):
                    return found
            except NotFound as error:  # <owner>/<repository> reads as <name>/<version> too
                unknown_version = error
        address = self._sources.on_hub(ref.name, ref.version, visible) if ref.source in (None, "hub") else None
        if address and (folder := await self._fetch(*address)):
            return Adapter(*address, folder)
        if unknown_version:
            raise unknown_version
        return None

    async def _require(self, ref: AdapterRef) -> Adapter:
        if found := await self._find(ref):
            return found
        hint = ""
        if not self._config.serves_adapters:
            hint = ": the server was started without --adapter_dir, --lora_modules or --allow_hub_adapters"
        elif ref.source == "hub":
            hint = " on the hub, or --allow_hub_adapters does not allow it"
        raise NotFound(f"there is no adapter {excerpt(ref.name)}{hint}", code="model_not_found")

    async def _fetch(self, repository: str, revision: str | None) -> Folder | None:
        address = repository, revision
        if folder := self._downloads.get(address):
            return folder
        if not (largest := self._largest_file):
            raise Unavailable("the model is still loading")
        if folder := await self._downloading.run(address, lambda: _DOWNLOADERS.run(download, *address, largest)):
            self._downloads[address] = folder
        return folder

    def _forget_downloads(self, repository: str) -> bool:
        """The hub is then asked again, and may have a newer commit."""
        addresses = [
            address for address in self._downloads if address[0] == repository and CALLER.get().may_use(repository)
        ]
        for address in addresses:
            del self._downloads[address]
        return bool(addresses)

    async def _resolve(self, adapters: list[tuple[Adapter, float]]) -> Resolved:
        members = []
        for adapter, weight in adapters:
            with self._naming_in_errors([adapter]):
                members.append((adapter, await self._current_files(adapter.folder), weight))
        first, files, _ = members[0]  # a merge speaks as its first adapter
        with self._naming_in_errors([first]):
            return Resolved(members, await self._tokenizers.pipeline(first.folder.path, files.tokenizer))

    async def _current_files(self, folder: Folder) -> AdapterFiles:
        current, files = await SHARED.run(signature, folder, self._largest_file), self._files.get(folder)
        if files is None or files.signature != current:
            read = partial(_READERS.run, read_files, folder, self._config, self._largest_file)
            files = self._files[folder] = await self._reading.run((folder, current), read)
        return files

    @contextlib.contextmanager
    def _naming_in_errors(self, adapters: list[Adapter]) -> Iterator[None]:
        """Name the adapter in a refusal, and forget what is known of it, so that it works once it is mended."""
        try:
            yield
        except InvalidRequest as error:
            for found in adapters:
                self._files.pop(found.folder, None)
                self._downloads.pop((found.name, found.version), None)
            names = " + ".join(f"{name}/{version}" if version else name for name, version, _ in adapters)
            raise InvalidRequest(f"the adapter {names} cannot be served: {error}") from None


def _size_in_cache(files: AdapterFiles) -> int:
    """A long template counts as several folders."""
    return 1 + sum(len(template) for _, template in files.tokenizer.templates) // 16384
