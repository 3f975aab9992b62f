"""Find a model's files: in a folder, on the hub, or in KServe's storage. This imports no torch."""

import atexit
import glob
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from kserve_llm.config import EngineConfig
from kserve_llm.errors import StartupError
from kserve_llm.storage.gguf import choose_gguf, gguf_models, is_gguf, split_names
from kserve_llm.storage.hollow import save_hollow
from kserve_llm.storage.text import decode, is_plain_utf8, json_object
from kserve_llm.types import TASK_NAMES, Task

logger = logging.getLogger(__name__)
_SAFE, _PICKLED = "model.safetensors", "pytorch_model.bin"
_INDEX = ".index.json"
_WEIGHTS = (_SAFE, _SAFE + _INDEX, _PICKLED, _PICKLED + _INDEX)
_SMALL_FILE = re.compile(r"[^/]+\.(json|txt|model|tiktoken|jinja)|additional_chat_templates/[^/]+\.jinja")
_MODULE_FILE = re.compile(r"\d+_\w+/(config\.json|model\.safetensors)")  # of sentence-transformers
_HEADLESS = re.compile(r"(?!.*(LMHead|MTModel|EncoderDecoder)).*Model")
_TOKENIZER_FILE = re.compile(
    r"tokenizer.*|.*vocab.*|merges.txt|.*tokens(_map)?.json|chat_template.*|.+\.(model|tiktoken)"
)
_REPOSITORY = r"(?P<model_id>\w[\w.-]*/\w[\w.-]*)"
# How a hub model is written for KServe, in a browser, and for llama.cpp, Ollama or vLLM. Each group is a setting.
_HUB_SPELLINGS = (
    rf"hf://{_REPOSITORY}(?::(?P<model_revision>[\w./-]+))?",
    rf"https://huggingface\.co/{_REPOSITORY}(?:/tree/(?P<model_revision>[\w.-]+))?/?",
    rf"https://huggingface\.co/{_REPOSITORY}/(?:blob|resolve)/(?P<model_revision>[\w.-]+)/(?P<gguf_file>.+\.gguf)",
    rf"(?:hf\.co/)?{_REPOSITORY}/(?P<gguf_file>.+\.gguf)",
    rf"(?:hf\.co/)?{_REPOSITORY}:(?P<gguf_file>[\w.-]+)",
    rf"hf\.co/{_REPOSITORY}",
)
_VOCABULARIES = ("tokenizer.json", "*.model", "vocab.*", "*.tiktoken")


def is_on_its_way(config: EngineConfig) -> bool:
    """KServe's sidecar links an oci:// model into place, maybe after this server has started."""
    return os.environ.get("MODEL_INIT_MODE") == "async" and config.source[:1] == "/" and not _is_linked(config.source)


def _is_linked(path: str) -> bool:
    return os.path.lexists(path) or any(map(os.path.islink, Path(path).parents))


def fetch_model(config: EngineConfig, hollow: bool = False) -> Path:
    """The model's folder, or its GGUF file, downloaded first if need be. Of a split model, it is the first file.

    With `hollow`, weights that would have to be downloaded are stood in for by their headers.
    """
    config = _with_plain_hub_name(config)
    source = config.source
    folder = Path(source).expanduser()
    try:
        if "://" in source:
            if hollow and not source.startswith("file://"):
                raise StartupError("only a folder or a hub model can be checked: copy its small files to a folder")
            folder = _from_storage(source)
        elif config.model_id and not folder.exists() and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source):
            folder = _from_cache(config) or _from_hub(config, hollow)
            if config.tokenizer_revision and not is_gguf(folder):
                folder = _with_other_tokenizer(folder, config)
        if is_gguf(folder):
            return _whole_gguf(choose_gguf(split_names(str(folder.absolute()))[:1], config.gguf_file, source))
        if not folder.is_dir():
            raise StartupError(f"{source} is not a folder or a GGUF file: give --model_id one of those, or a hub name")
        if gguf := _gguf_to_serve(_files_in(folder), config):
            return _whole_gguf(folder.absolute() / gguf)
        return _as_utf8(folder.absolute())
    except OSError as error:
        in_sidecar = isinstance(error, PermissionError) and os.environ.get("MODEL_INIT_MODE") == "async"
        advice = "; an oci:// model can be read only with its sidecar's user and group" if in_sidecar else ""
        raise StartupError(f"cannot read {config.shown_source}: {one_line(error)}{advice}") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json_object(path.read_bytes())
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise StartupError(f"{path} {error}") from None


def weight_files(folder: Path, allow_pickle: bool) -> list[Path]:
    """The checkpoint's shards, every one of which exists."""
    for name in (_SAFE, _PICKLED):
        if files := [folder / shard for shard in _shards(folder, name)]:
            if name == _PICKLED and not allow_pickle:
                raise _pickle_refused(folder)
            for file in files:
                if not file.is_file():
                    raise StartupError(f"the weights are incomplete: {file} is missing")
            return files
    raise StartupError(f"{folder} has no weights: expected {_SAFE} or {_SAFE}{_INDEX}")


def has_weights(folder: Path) -> bool:
    return is_gguf(folder) or any(
        (folder / shard).is_file() for name in (_SAFE, _PICKLED) for shard in _shards(folder, name)
    )


def one_line(error: BaseException, limit: int = 300) -> str:
    return " ".join(str(error).split())[:limit] or type(error).__name__


def _with_plain_hub_name(config: EngineConfig) -> EngineConfig:
    """A name in a folder of this machine is a path, even where the file is missing."""
    source = config.model_id or ""
    named = next(filter(None, (re.fullmatch(spelling, source) for spelling in _HUB_SPELLINGS)), None)
    if named is None or os.path.exists(source) or os.path.isdir(os.path.dirname(source)):
        return config
    settings: dict[str, Any] = {name: value for name, value in named.groupdict().items() if value}
    for name, value in settings.items():
        if name != "model_id" and getattr(config, name) not in (None, value):
            raise StartupError(f"{source} names {value}, but --{name} is {getattr(config, name)}")
    return replace(config, **settings)


def _whole_gguf(first: str | Path) -> Path:
    """A split model is known by its first part, which need not be the one that was found."""
    for part in split_names(str(first)):
        if not os.path.isfile(part):
            raise StartupError(f"the weights are incomplete: {part} is missing")
    return Path(first)


def _files_in(folder: Path) -> list[str]:
    """Those at the top. GGUF files and adapters may be two folders down, in one for each type, name or version."""
    patterns = ("*", "*/*.gguf", "*/*/*.gguf", "*/adapter_config.json", "*/*/adapter_config.json")
    return [name for pattern in patterns for name in glob.glob(pattern, root_dir=folder) if (folder / name).is_file()]


def _gguf_to_serve(files: Collection[str], config: EngineConfig) -> str | None:
    """None stands for transformers' format, which comes first unless --gguf_file is given."""
    source, models = config.shown_source, gguf_models(files)
    complete = "config.json" in files and (config.random_weights or any(name in files for name in _WEIGHTS))
    if config.gguf_file or (models and not complete):
        return choose_gguf(models, config.gguf_file, source)
    if "adapter_config.json" in files and not complete:
        advice = "serve its base model, and add --lora_modules"
        raise StartupError(f"{source} holds a LoRA adapter, not a model: {advice} NAME={source}")
    if "config.json" not in files:
        if any(name.endswith("/adapter_config.json") for name in files):
            raise StartupError(f"{source} holds LoRA adapters: serve their base model, and give it to --adapter_dir")
        raise StartupError(f"{source} has no config.json and no GGUF file, so it is not a model")
    return None


def _shards(folder: Path, name: str) -> list[str]:
    if (folder / name).is_file():
        return [name]
    index = folder / (name + _INDEX)
    if not index.is_file():
        return []
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict):
        raise StartupError(f"{index} has no weight_map")
    return sorted({str(shard) for shard in shards.values()})


def _pickle_refused(source: object) -> StartupError:
    return StartupError(f"{source} has only pickled weights, which can run code: pass --allow_pickle if you trust it")


def _from_cache(config: EngineConfig) -> Path | None:
    """A complete earlier download. The hub is not asked for a newer one, so that a start does not wait on it."""
    from huggingface_hub import try_to_load_from_cache

    if config.gguf_file:
        return _cached_gguf(config)
    try:
        found = try_to_load_from_cache(config.source, "config.json", revision=config.model_revision)
        if not isinstance(found, str):
            return None
        folder = Path(found).parent
        if not config.random_weights:
            weight_files(folder, config.allow_pickle)
    except (StartupError, ValueError):
        return None
    if config.trust_remote_code and "auto_map" in read_json(Path(found)) and not any(folder.glob("*.py")):
        return None
    if not any(any(folder.glob(pattern)) for pattern in _VOCABULARIES):
        return None
    return None if _lacks_modules(folder, config) else folder


def _lacks_modules(folder: Path, config: EngineConfig) -> bool:
    """transformers caches an embedder without sentence-transformers' files, and it would then be pooled wrongly."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    name, commit, file = config.source, folder.name, folder / "modules.json"
    headless = _HEADLESS.fullmatch(str((read_json(folder / "config.json").get("architectures") or [""])[0]))
    embeds = headless if config.task == "auto" else TASK_NAMES[config.task] is Task.EMBEDDING
    if embeds and try_to_load_from_cache(name, file.name, revision=commit) is None:
        try:
            hf_hub_download(name, file.name, revision=commit)
        except errors.RemoteEntryNotFoundError:
            pass  # the cache remembers that too, so the hub is asked only once
        except Exception as error:  # the hub's HTTP library, and so its errors, differ between versions
            logger.warning(
                "The cache lacks the modules.json of %s, so its pooling may differ: %s", name, one_line(error)
            )
    return file.is_file() and b"Pooling" in file.read_bytes() and not any(folder.glob("*/config.json"))


def _cached_gguf(config: EngineConfig) -> Path | None:
    from huggingface_hub import snapshot_download

    name, revision = config.source, config.model_revision
    try:
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=[], local_files_only=True))
        chosen = choose_gguf(gguf_models(_files_in(folder)), config.gguf_file, name)
    except (StartupError, OSError, ValueError):
        return None
    return folder / chosen if all((folder / file).is_file() for file in split_names(chosen)) else None


def _from_hub(config: EngineConfig, hollow: bool = False) -> Path:
    from huggingface_hub import errors, list_repo_files, snapshot_download

    name, revision = config.source, config.model_revision

    def download(files: list[str]) -> Path:
        return Path(snapshot_download(name, revision=revision, allow_patterns=[*map(glob.escape, files)]))

    def download_weights(files: list[str], beside: Iterable[Path] = ()) -> Path:
        if not hollow:
            return download(files)
        mirror = _scratch_folder()
        for file in beside:
            if file.name not in files:
                (mirror / file.name).symlink_to(file)
        if outside := [file for file in files if file not in listed]:
            raise StartupError(f"the weights are incomplete: {name} has no {outside[0]}")
        readable = [file for file in files if not file.endswith(".bin")]  # a pickle has no header
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda file: save_hollow(name, revision, file, mirror / file), readable))
        return mirror

    try:
        listed = list_repo_files(name, revision=revision)
        if gguf := _gguf_to_serve(listed, config):
            return download_weights(split_names(gguf)) / gguf
        code = [file for file in listed if config.trust_remote_code and re.fullmatch(r"[^/]+\.py", file)]
        # The small files come first, so that complete weights mean a complete download.
        folder = download([*filter(_SMALL_FILE.fullmatch, listed), *filter(_MODULE_FILE.fullmatch, listed), *code])
        weights = next((file for file in (_SAFE, _PICKLED) if file in listed or file + _INDEX in listed), None)
        if config.random_weights or weights is None:
            return folder
        if weights == _PICKLED and not config.allow_pickle:
            raise _pickle_refused(name)
        return download_weights([weights] if weights in listed else _shards(folder, weights), folder.iterdir())
    except StartupError:
        raise
    except errors.GatedRepoError:
        raise StartupError(f"{name} is gated: accept its terms on huggingface.co, and set HF_TOKEN") from None
    except errors.RevisionNotFoundError:
        raise StartupError(f"{name} has no revision {revision!r}: check --model_revision") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise StartupError(
            f"{name} is neither a folder nor a model on the hub: check the name, and set HF_TOKEN if it is private"
        ) from None
    except Exception as error:  # the hub's HTTP library, and so its errors, differ between versions
        # Only the hub knows whether a cached GGUF file is its model's only one, so that is the last resort.
        if cached := _cached_gguf(config):
            return cached
        raise StartupError(f"{name} is not a folder, and downloading it failed: {one_line(error)}") from None


def _with_other_tokenizer(folder: Path, config: EngineConfig) -> Path:
    """A mirror of the folder, with the tokenizer's files of --tokenizer_revision."""
    other = replace(config, model_revision=config.tokenizer_revision, random_weights=True)
    try:
        tokenizer = _from_cache(other) or _from_hub(other)
    except StartupError as error:
        raise StartupError(str(error).replace("--model_revision", "--tokenizer_revision")) from None
    mirror = _scratch_folder()
    for source, of_tokenizer in ((folder, False), (tokenizer, True)):
        for file in source.iterdir():
            if bool(_TOKENIZER_FILE.fullmatch(file.name)) == of_tokenizer:
                (mirror / file.name).symlink_to(file)
    return mirror


def _from_storage(uri: str) -> Path:
    if uri.startswith("file://"):
        return Path(uri.removeprefix("file://"))
    scheme = uri.partition("://")[0]  # the rest may hold a signature, so no message repeats it
    try:
        from kserve_storage import Storage
    except ImportError:
        raise StartupError(f"{scheme}:// models need the storage extra: pip install 'kserve-llm[storage]'") from None
    try:
        return Path(Storage.download(uri, str(_scratch_folder())))
    except Exception as error:  # each cloud's library has errors of its own
        reason = one_line(error).replace(uri, "the address")
        raise StartupError(f"downloading the {scheme}:// model failed: {reason}") from None


def _as_utf8(folder: Path) -> Path:
    """transformers reads only UTF-8 with no BOM, so a folder with other text is served through a clean mirror."""
    texts = [file for file in folder.iterdir() if file.suffix in (".json", ".txt", ".jinja") and file.is_file()]
    if not (others := [file for file in texts if not is_plain_utf8(file)]):
        return folder
    mirror = _scratch_folder()
    for file in folder.iterdir():
        if file in others:
            (mirror / file.name).write_bytes(decode(file.read_bytes(), "replace").encode())
        else:
            (mirror / file.name).symlink_to(file)
    return mirror


def _scratch_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="kserve-llm-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
