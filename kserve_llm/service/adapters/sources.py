"""Where adapters are kept: named folders, --adapter_dir and the hub. Nearly everything here blocks."""

import fnmatch
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from kserve_llm.config import Config
from kserve_llm.errors import (
    Forbidden,
    InvalidRequest,
    NotFound,
    StartupError,
    Unavailable,
    excerpt,
    is_out_of_descriptors,
)
from kserve_llm.storage.adapter import CONFIG, TOKENIZER_FILES, WEIGHTS, size_limits

ONLY_VERSION = "1"  # of an adapter that has no folders of versions
_MARKS = (CONFIG, WEIGHTS, "adapter_model.bin")  # any of them makes a folder an adapter, if maybe a broken one
_HUB_REPOSITORY = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_HUB_REVISION = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95}){0,3}", re.ASCII)


class Folder(NamedTuple):
    """A folder that holds an adapter, or its versions."""

    path: Path
    root: Path | None = None  # no link may lead out of it. None where the operator chose the folder

    def allows(self, path: Path) -> bool:
        return self.root is None or Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self.root))

    def child(self, name: str) -> "Folder":
        return Folder(self.path / name, self.root)

    def children(self) -> list[str]:
        """In natural order, so that v10 follows v9."""
        try:
            names = os.listdir(self.path) if self.allows(self.path) else []
        except OSError as error:
            if is_out_of_descriptors(error):
                raise
            return []
        return sorted(filter(is_name, names), key=_natural_order)

    def is_adapter(self) -> bool:
        return any(os.path.lexists(self.path / mark) for mark in _MARKS) and self.allows(self.path)

    def versions(self) -> dict[str | None, "Folder"]:
        """Oldest first. None stands for the folder itself, and there are none if it holds no adapter."""
        if self.is_adapter():
            return {None: self}
        return {name: self.child(name) for name in self.children() if self.child(name).is_adapter()}


class Adapter(NamedTuple):
    """One version of a named adapter, and where its files are."""

    name: str
    version: str | None
    folder: Folder


def is_name(text: str) -> bool:
    """One step of a path. Hidden folders are left out, so that a copy can be made there and then renamed."""
    return 0 < len(text) <= 255 and text.isprintable() and not text.startswith(".") and "/" not in text


def _natural_order(name: str) -> list[str | int]:
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"([0-9]+)", name))]


def one_version(in_name: str | None, version: str | None) -> str | None:
    if in_name is not None and version not in (None, in_name):
        raise InvalidRequest(f"the adapter's version is given as both {excerpt(in_name)} and {excerpt(version)}")
    return version if in_name is None else in_name


class Sources:
    """Finds the folder that an adapter's name stands for."""

    def __init__(self, config: Config) -> None:
        self._patterns = config.allow_hub_adapters
        root = Path(config.adapter_dir).expanduser().absolute() if config.adapter_dir else None
        self.directory = None if root is None else Folder(root, root)
        self.preloads: dict[str, str] = {}
        for module in config.lora_modules:
            name, _, path = module.partition("=")
            if not (path and all(map(is_name, name.split("/")))) or name in self.preloads:
                raise StartupError(f"--lora_modules takes name=path, each name once, got {module!r}")
            self.preloads[name] = path
        # The load routes change these.
        self.named = {name: Folder(Path(path).expanduser().absolute()) for name, path in self.preloads.items()}

    def find(self, name: str, version: str | None, visible: Callable[[str], bool]) -> Adapter | None:
        """Among the server's own adapters."""
        if not visible(name) or (versions := self._versions(name)) is None:
            name, _, in_name = name.rpartition("/")
            if not visible(name) or (versions := self._versions(name)) is None:
                return None
            version = one_version(in_name, version)
        if version is None or (version == ONLY_VERSION and None in versions):
            version = [*versions][-1]
        if version not in versions:
            known = ", ".join(each or ONLY_VERSION for each in [*versions][-20:])
            message = f"the adapter {name} has no version {excerpt(version)}; it has {known}"
            raise NotFound(message, code="model_not_found")
        return Adapter(name, version, versions[version])

    def listing(self) -> dict[str, list[str]]:
        names = sorted({*self.named, *(self.directory.children() if self.directory else ())}, key=_natural_order)
        found = {name: self._versions(name) for name in names}
        return {name: [each or ONLY_VERSION for each in versions] for name, versions in found.items() if versions}

    def _versions(self, name: str) -> dict[str | None, Folder] | None:
        folder = self.named.get(name)
        if folder is None and self.directory and is_name(name):
            folder = self.directory.child(name)
        return (folder.versions() or None) if folder else None

    def allowed_folder(self, path: str, visible: Callable[[str], bool]) -> Folder | None:
        """For a path that a client gives: absolute, or relative to --adapter_dir. It must be of a visible adapter."""
        if any(path == each and visible(name) for name, each in self.preloads.items()):
            return Folder(Path(path).expanduser().absolute())
        if self.directory and path.isprintable() and self.directory.allows((folder := self.directory.child(path)).path):
            inner = os.path.relpath(os.path.realpath(folder.path), os.path.realpath(self.directory.path))
            return folder if visible(inner.partition("/")[0]) else None
        return None

    def on_hub(self, name: str, version: str | None, visible: Callable[[str], bool]) -> tuple[str, str | None] | None:
        """The repository and the revision, if a pattern allows them."""
        steps = name.split("/", 2)
        repository = "/".join(steps[:2])
        if not _HUB_REPOSITORY.fullmatch(repository) or ".." in repository or "--" in repository:
            return None
        if not visible(repository) or not any(fnmatch.fnmatchcase(repository, each) for each in self._patterns):
            return None
        revision = one_version(steps[2] if steps[2:] else None, version)
        if revision is not None and not _HUB_REVISION.fullmatch(revision):
            raise NotFound(f"the adapter {repository} has no version {excerpt(revision)}", code="model_not_found")
        return repository, None if revision == ONLY_VERSION else revision


def download(repository: str, revision: str | None, largest: int) -> Folder | None:
    """The files that are needed, from one commit. None if there is no such repository."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

    subject, commit = f"the adapter {repository}", revision
    try:
        for file, limit in size_limits(largest).items():
            try:
                size = get_hf_file_metadata(hf_hub_url(repository, file, revision=commit)).size or 0
            except errors.RemoteEntryNotFoundError:
                if file in TOKENIZER_FILES:
                    continue
                raise
            if size > limit:
                raise InvalidRequest(f"{subject} cannot be served: {file} must be at most {limit} bytes, got {size}")
            folder = Path(hf_hub_download(repository, file, revision=commit).removesuffix(file))
            commit = folder.name
    except InvalidRequest:
        raise
    except errors.GatedRepoError:
        raise Forbidden(f"{subject} is gated, and the server's HF_TOKEN does not open it") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        return None
    except errors.RevisionNotFoundError:
        raise NotFound(f"{subject} has no version {excerpt(revision)}", code="model_not_found") from None
    except errors.RemoteEntryNotFoundError:
        reason = ", and only safetensors load" if file == WEIGHTS else ""
        raise InvalidRequest(f"{subject} cannot be served: it has no {file}{reason}") from None
    except Exception as error:  # the hub's HTTP library, and so its errors, differ between versions
        if isinstance(earlier := try_to_load_from_cache(repository, WEIGHTS, revision=revision), str):
            return Folder(Path(earlier).parent)
        raise Unavailable(f"{subject} could not be fetched from the hub ({type(error).__name__})") from None
    return Folder(folder)
