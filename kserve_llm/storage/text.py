"""Bytes into text, as editors and clients write it: UTF-8, -16 or -32, with or without a BOM."""

import json
import os
from pathlib import Path
from typing import Any

from kserve_llm.errors import StartupError


def decode(raw: bytes, errors: str = "strict") -> str:
    return raw.decode(json.detect_encoding(raw), errors)


def decode_lines(raw: bytes) -> str:
    """Text with plain line endings. Raises `ValueError`, with a message that continues the file's name."""
    try:
        return decode(raw).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeError:
        raise ValueError("is not UTF-8 or UTF-16 text; save it as UTF-8") from None


def is_plain_utf8(file: Path) -> bool:
    with file.open("rb") as stream:
        return json.detect_encoding(stream.read(4)) == "utf-8"


def json_object(raw: bytes) -> dict[str, Any]:
    """Raises `ValueError`, with a message that continues the file's name."""
    text = decode_lines(raw)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not plain JSON, or is half-copied: {error}") from None
    if not isinstance(content, dict):
        raise ValueError("must hold a JSON object")
    return content


def read_text(path: str, flag: str) -> str:
    try:
        return decode_lines(Path(path).read_bytes())
    except OSError as error:
        raise StartupError(f"{flag}: cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise StartupError(f"{flag}: {path} {error}") from None


def text_or_file(value: str, flag: str) -> str:
    """JSON and Jinja have a brace, and a path has none."""
    return value if "{" in value and not os.path.isfile(value) else read_text(value, flag)
