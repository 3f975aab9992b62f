"""Stand-ins for weights on the hub: each has its file's header and length, and a hole where the tensors would be."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from kserve_llm.storage.gguf import MAX_HEADER_BYTES, parse_header


def save_hollow(repository: str, revision: str | None, name: str, path: Path) -> None:
    from huggingface_hub import hf_hub_url

    url, settings = hf_hub_url(repository, name, revision=revision), []
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        with _download(url, file) as stream:
            if name.endswith(".safetensors"):
                stream.read(min(int.from_bytes(stream.read(8), "little"), MAX_HEADER_BYTES))
            else:  # GGUF keeps a few settings as tensors
                settings = [info for key, info in parse_header(path, stream).tensors.items() if key.startswith("rope_")]
        for info in settings:
            with _download(url, file, info.offset) as stream:
                stream.read(info.offset + info.nbytes - file.tell())


class _Copying(io.RawIOBase):
    """A download that writes all that is read of it to a file."""

    def __init__(self, chunks: Iterator[bytes], file: BinaryIO) -> None:
        self._chunks, self._file, self._chunk = chunks, file, io.BytesIO()

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._file.fileno()

    def readinto(self, buffer: Any) -> int:
        if count := self._chunk.readinto(buffer):
            return count
        self._file.write(chunk := next(self._chunks, b""))
        self._chunk = io.BytesIO(chunk)
        return self._chunk.readinto(buffer)


@contextlib.contextmanager
def _download(url: str, file: BinaryIO, start: int = 0) -> Iterator[BinaryIO]:
    """It ends with the block, however little was read. A mirror that knows no ranges starts from 0."""
    from huggingface_hub import get_session
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    headers = build_hf_headers() | {"accept-encoding": "identity"} | ({"range": f"bytes={start}-"} if start else {})
    with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=60) as response:
        hf_raise_for_status(response)
        file.seek(start if response.status_code == 206 else 0)
        file.truncate(file.tell() + int(response.headers["content-length"]))
        yield io.BufferedReader(_Copying(response.iter_bytes(), file))
