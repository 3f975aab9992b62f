"""What an adapter's folder holds, read again only when its files change. Everything here blocks."""

import hashlib
import math
import os
import stat
import time
from dataclasses import dataclass

from kserve_llm.config import Config
from kserve_llm.errors import InvalidRequest
from kserve_llm.service.adapters.config import read_options
from kserve_llm.service.adapters.sources import Folder
from kserve_llm.service.adapters.tokenizer_files import TokenizerFiles, read_tokenizer_files
from kserve_llm.storage.adapter import CONFIG, TOKENIZER_FILES, WEIGHTS, is_in_tower, read_header, size_limits
from kserve_llm.types import AdapterPart

_COARSEST_CLOCK = 2.0  # seconds between a file system's timestamps


@dataclass(frozen=True, slots=True)
class AdapterFiles:
    """What was read from an adapter's folder."""

    part: AdapterPart
    values: int  # numbers that will be resident
    tokenizer: TokenizerFiles
    signature: object  # None while the files are so new that another write could leave it the same
    changes_tower: bool = False  # those weights are left out, so it serves only text


def signature(folder: Folder, largest: int) -> tuple[tuple[str, int, int, int, int], ...]:
    """Changes when any of its files does."""
    found = []
    for name, limit in size_limits(largest).items():
        if name in TOKENIZER_FILES and not os.path.lexists(folder.path / name):
            continue
        if not folder.allows(folder.path / name):
            raise InvalidRequest(f"{name} is a link that leads out of --adapter_dir")
        try:
            status = os.stat(folder.path / name)
        except FileNotFoundError:
            pickled = name == WEIGHTS and os.path.lexists(folder.path / "adapter_model.bin")
            reason = "only safetensors load, as a pickle can run code" if pickled else "is it half-copied?"
            raise InvalidRequest(f"it has no {name}: {reason}") from None
        except OSError as error:
            raise InvalidRequest(f"{name} cannot be read: {error.strerror}") from None
        if not stat.S_ISREG(status.st_mode):
            raise InvalidRequest(f"{name} is not a plain file")
        if status.st_size > limit:
            raise InvalidRequest(f"{name} must be at most {limit} bytes, got {status.st_size}")
        found.append((name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return tuple(found)


def read_files(folder: Folder, config: Config, largest: int) -> AdapterFiles:
    now, before = time.time(), signature(folder, largest)
    try:
        options = read_options((folder.path / CONFIG).read_bytes(), config)
        with (folder.path / WEIGHTS).open("rb") as stream:
            tensors = read_header(stream, os.fstat(stream.fileno()).st_size)
            stream.seek(0)
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
        tokenizer = read_tokenizer_files(folder.path)
    except OSError as error:
        raise InvalidRequest(f"its files cannot be read: {error.strerror}") from None
    if signature(folder, largest) != before:
        raise InvalidRequest("its files changed while they were read: try again")
    # peft may add copies of the base model's own embeddings, which are not kept.
    saved = tuple(f"{module}.weight" for module in options["modules_to_save"] or ())
    kept = [name for name in tensors if (".lora_" in name or name.endswith(saved)) and not is_in_tower(name)]
    values = sum(math.prod(tensors[name].shape) for name in kept)
    settled = all(abs(now - changed / 1e9) > _COARSEST_CLOCK for *_, changed in before)
    part = AdapterPart(str(folder.path), options, digest)
    return AdapterFiles(part, values, tokenizer, before if settled else None, any(map(is_in_tower, tensors)))
