"""The log's two formats. A record's `fields` become key=value pairs in text, and keys in JSON."""

import json
import logging
import os
import re
from datetime import UTC, datetime
from typing import Any

_PLAIN = re.compile(r"[\w./:+-]+", re.ASCII)


def _word(value: Any) -> str:
    """Anything but a plain word is quoted and escaped, so that a client's text cannot forge a line."""
    return value if isinstance(value, str) and _PLAIN.fullmatch(value) else json.dumps(value, separators=(",", ":"))


class _Text(logging.Formatter):
    """A line of text, with the fields as key=value pairs."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        pairs = (f"{key}={_word(value)}" for key, value in getattr(record, "fields", {}).items())
        return " ".join([self.formatTime(record, "%Y-%m-%d %H:%M:%S"), record.levelname, record.message, *pairs])


class _Json(logging.Formatter):
    """A line of JSON, with the fields as keys."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname, "logger": record.name, "message": record.getMessage()}
        if trace := (self.formatException(record.exc_info) if record.exc_info else record.exc_text):
            line["exception"] = trace
        return json.dumps(line | getattr(record, "fields", {}))


def configure_logging(as_json: bool) -> None:
    """Where the program has set up logging itself, only `as_json` changes anything."""
    ours = logging.getLogger("kserve_llm")
    if not ours.level:
        ours.setLevel(os.environ.get("KSERVE_LOGLEVEL", "INFO").upper())
    if not ours.hasHandlers():
        logging.root.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(_Text())
    if as_json:
        logging.captureWarnings(True)
        for name in ("", "kserve_llm", "kserve", "kserve.trace", "uvicorn"):
            for each in logging.getLogger(name).handlers:
                each.setFormatter(_Json())
