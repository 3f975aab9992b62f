"""From an adapter's name to its weights in the engine. No file or network is touched on the event loop."""

import asyncio
import contextlib
import hashlib
import importlib
import json
import os
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

from kserve_llm.config import Config
from kserve_llm.errors import (
    Forbidden,
    InvalidRequest,
    NotFound,
    Overloaded,
    RequestError,
    StartupError,
    Unavailable,
    excerpt,
)
from kserve_llm.service.adapters.files import Contents, read_contents, signature
from kserve_llm.service.adapters.residency import Lease, Residency
from kserve_llm.service.adapters.sources import ONLY_VERSION, Found, Place, Sources, download, is_name
from kserve_llm.service.request import AdapterRef
from kserve_llm.types import AdapterLoaded, AdapterSpec, Command, ModelInfo

K = TypeVar("K")
T = TypeVar("T")
_REMEMBERED = 4096  # folders whose digests are kept, downloads, and names given by the load routes
_MOST_DOWNLOADS = 64


class AdapterCard(NamedTuple):
    name: str
    versions: list[str]  # oldest first
    resident: bool


class _Once(Generic[T]):
    """Slow work on threads of its own, done once for all who ask at the same time."""

    def __init__(self, name: str) -> None:
        self._threads = ThreadPoolExecutor(4, name)
        self.running: dict[Hashable, asyncio.Future[T]] = {}

    async def __call__(self, key: Hashable, work: Callable[[], T]) -> T:
        if key not in self.running:
            self.running[key] = asyncio.get_running_loop().run_in_executor(self._threads, work)
            self.running[key].add_done_callback(lambda _: self.running.pop(key).exception())
        return await asyncio.shield(self.running[key])


class AdapterStore:
    def __init__(self, config: Config, send: Callable[[Command], None]) -> None:
        self._config = config
        self._sources = Sources(config)
        self._residency = Residency(send, config.max_adapters)
        self._contents: OrderedDict[Place, Contents] = OrderedDict()
        self._downloads: OrderedDict[tuple[str, str | None], Place] = OrderedDict()
        self._read, self._download = _Once[Contents]("read-adapter"), _Once[Place | None]("download-adapter")
        self._list = _Once[dict[str, list[str]]]("list-adapters")
        self._largest_file = self._value_bytes = 0  # until the model has loaded

    async def start(self, info: ModelInfo) -> None:
        config = self._config
        if not config.serves_adapters:
            return
        if self._sources.directory and not await asyncio.to_thread(os.path.isdir, self._sources.directory.folder):
            raise StartupError(f"--adapter_dir {config.adapter_dir} is not a folder")
        await asyncio.to_thread(importlib.import_module, "peft")
        self._residency.max_bytes = info.adapter_memory
        self._value_bytes = 4 if info.dtype == "float32" else 2
        # Saved in a wider type, and with copies of the embeddings, a file is larger than what becomes resident.
        self._largest_file = 4 * (info.adapter_memory * config.tensor_parallel_size + info.weight_bytes)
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
        listing = dict(await self._list(None, self._sources.listing))
        for repository, revision in self._downloads:
            listing[repository] = [*listing.get(repository, ()), revision or ONLY_VERSION]
        resident = self._residency.loaded_names()
        return [AdapterCard(name, versions, name in resident) for name, versions in listing.items()]

    async def acquire(self, refs: Sequence[AdapterRef]) -> Lease:
        """Several are merged. The result is resident until the lease is released."""
        return await self._acquire([(await self._require(ref), ref.weight) for ref in refs])

    async def load(self, name: str) -> None:
        """Make an adapter resident ahead of its first request."""
        if name in self._sources.preloads and name not in self._sources.named:
            return await self.load_as(name, self._sources.preloads[name], replace_existing=True)
        self._forget_downloads(name)
        (await self.acquire([AdapterRef(name)])).release()

    async def load_as(self, name: str, path: str, *, replace_existing: bool) -> None:
        """Make the adapter at `path` resident, and only if that works, give it a name."""
        if len(name) > 255 or not all(map(is_name, name.split("/"))):
            raise InvalidRequest("must be printable, at most 255 characters, and not like a path", field="lora_name")
        if name not in self._sources.named and len(self._sources.named) >= _REMEMBERED:
            raise InvalidRequest(f"at most {_REMEMBERED} adapters may be given names: unload some")
        if not replace_existing and name in self._sources.named:
            raise InvalidRequest("names an adapter already: set `load_inplace` to replace it", field="lora_name")
        place = await asyncio.to_thread(self._sources.allowed_place, path)
        versions = await asyncio.to_thread(place.versions) if place else {}
        if not versions and self._sources.on_hub(path, None):
            self._forget_downloads(path)
            place = (await self._require(AdapterRef(path, source="hub"))).place
            versions = {None: place}
        if place is None:
            message = "must lie in --adapter_dir, be a path of --lora_modules, or match --allow_hub_adapters"
            raise Forbidden(message, field="lora_path")
        if not versions:
            raise NotFound(f"there is no adapter in {excerpt(path)}", code="model_not_found")
        (await self._acquire([(Found(name, *versions.popitem()), 1.0)])).release()
        self._sources.named[name] = place

    async def unload(self, name: str) -> None:
        """Free an adapter once its requests have finished, and forget its name if `load_as` gave it."""
        if self._sources.named.pop(name, None) is None and not self._forget_downloads(name):
            name = (await self._require(AdapterRef(name, source="local"))).name
        self._residency.unload(name)

    def on_loaded(self, event: AdapterLoaded) -> None:
        self._residency.on_loaded(event)

    def fail(self, error: RequestError) -> None:
        self._residency.fail(error)

    def names_of(self, keys: Iterable[str]) -> list[str]:
        return sorted({name for key in keys for name in self._residency.names(key)})

    async def _find(self, ref: AdapterRef) -> Found | None:
        if not self._config.serves_adapters or len(ref.name) > 1024:
            return None
        unknown_version = None
        if ref.source != "hub":
            try:
                if found := await asyncio.to_thread(self._sources.find, ref.name, ref.version):
                    return found
            except NotFound as error:  # <owner>/<repository> reads as <name>/<version> too
                unknown_version = error
        address = self._sources.on_hub(ref.name, ref.version) if ref.source in (None, "hub") else None
        if address and (place := await self._fetch(*address)):
            return Found(*address, place)
        if unknown_version:
            raise unknown_version
        return None

    async def _require(self, ref: AdapterRef) -> Found:
        if found := await self._find(ref):
            return found
        hint = ""
        if not self._config.serves_adapters:
            hint = ": the server was started without --adapter_dir, --lora_modules or --allow_hub_adapters"
        elif ref.source == "hub":
            hint = " on the hub, or --allow_hub_adapters does not allow it"
        raise NotFound(f"there is no adapter {excerpt(ref.name)}{hint}", code="model_not_found")

    async def _fetch(self, repository: str, revision: str | None) -> Place | None:
        address = repository, revision
        if place := self._downloads.get(address):
            return place
        if not self._largest_file:
            raise Unavailable("the model is still loading")
        if address not in self._download.running and len(self._download.running) >= _MOST_DOWNLOADS:
            raise Overloaded(f"at most {_MOST_DOWNLOADS} adapters may be downloading; try again")
        if place := await self._download(address, lambda: download(repository, revision, self._largest_file)):
            _remember(self._downloads, address, place)
        return place

    def _forget_downloads(self, repository: str) -> bool:
        """The hub is then asked again, and may have a newer commit."""
        addresses = [address for address in self._downloads if address[0] == repository]
        for address in addresses:
            del self._downloads[address]
        return bool(addresses)

    async def _acquire(self, members: list[tuple[Found, float]]) -> Lease:
        parts, values = [], 0
        for found, weight in members:
            with self._blaming([found]):
                contents = await self._current_contents(found.place)
            parts.append(replace(contents.part, weight=weight))
            values = max(values, contents.values)
        key = hashlib.sha256(json.dumps([(part.config, part.digest, part.weight) for part in parts]).encode())
        name = "+".join(found.name for found, _ in members)
        estimate = values * self._value_bytes // self._config.tensor_parallel_size
        with self._blaming([found for found, _ in members]):
            if estimate > (limit := self._residency.max_bytes):
                raise InvalidRequest(f"it needs {estimate} bytes, but adapters may hold {limit} (--adapter_memory)")
            return await self._residency.acquire(AdapterSpec(key.hexdigest(), tuple(parts)), name, estimate)

    async def _current_contents(self, place: Place) -> Contents:
        current = await asyncio.to_thread(signature, place, self._largest_file)
        contents = self._contents.get(place)
        if contents is None or contents.signature != current:
            contents = await self._read(
                (place, current), lambda: read_contents(place, self._config, self._largest_file)
            )
        _remember(self._contents, place, contents)
        return contents

    @contextlib.contextmanager
    def _blaming(self, adapters: list[Found]) -> Iterator[None]:
        """Name the adapter in a refusal, and forget what is known of it, so that it works once it is mended."""
        try:
            yield
        except InvalidRequest as error:
            for found in adapters:
                self._contents.pop(found.place, None)
                self._downloads.pop((found.name, found.version), None)
            names = " + ".join(f"{name}/{version}" if version else name for name, version, _ in adapters)
            raise InvalidRequest(f"the adapter {names} cannot be served: {error}") from None


def _remember(memory: OrderedDict[K, T], key: K, value: T) -> None:
    memory[key] = value
    memory.move_to_end(key)
    if len(memory) > _REMEMBERED:
        memory.popitem(last=False)
