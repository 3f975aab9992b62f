"""Settings that are given as text, or as the file that holds it."""

import json
import os
from pathlib import Path

from kserve_llm.errors import StartupError


def read_text(path: str, flag: str) -> str:
    """A file as editors save it: UTF-8, -16 or -32, with or without a BOM, with any line ending."""
    try:
        raw = Path(path).read_bytes()
        return raw.decode(json.detect_encoding(raw)).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise StartupError(f"{flag}: cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise StartupError(f"{flag}: {path} is not UTF-8 or UTF-16 text; save it as UTF-8") from None


def text_or_file(value: str, flag: str) -> str:
    """JSON and Jinja have a brace, and a path has none."""
    return value if "{" in value and not os.path.isfile(value) else read_text(value, flag)
