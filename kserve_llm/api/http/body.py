"""Parse a request's JSON, within the limits on its depth and its number of values."""

from typing import Any

import numpy as np
import orjson

from kserve_llm.config import Config
from kserve_llm.errors import InvalidRequest
from kserve_llm.storage.text import decode

_OBJECT_COST = 10  # in values: an object may become a model, which takes far more time and memory than a number


def parse_json(source: bytes | str, config: Config, field: str | None = None) -> Any:
    """Parse a body, or with `field` a JSON string inside one. Both have the same limits on depth and values."""
    try:
        raw = decode(source.encode() if isinstance(source, str) else source).encode()
        values, depth = _measure(raw, config)
        if depth > config.max_json_depth:
            problem = _too_deep(depth, config)
        elif values > config.max_json_values:
            problem = f"must hold at most {config.max_json_values} values (--max_json_values), got {values}"
            problem += f", with each object counted as {_OBJECT_COST}"
        elif not raw.strip():
            problem = "is empty, and must be JSON"
        else:
            return orjson.loads(raw)
    except UnicodeError as error:
        problem = f"must be UTF-8, but byte {getattr(error, 'start', 0)} is not"
    except orjson.JSONDecodeError as error:
        problem = f"is not valid JSON: {error}"
    raise InvalidRequest(problem if field else f"the body {problem}", field=field)


def check_depth(raw: bytes, config: Config) -> None:
    """For a body that another will parse, and that may not be JSON at all."""
    text = decode(raw, "replace").lstrip().encode()
    if text.startswith((b"{", b"[")) and (depth := _measure(text, config)[1]) > config.max_json_depth:
        raise InvalidRequest(f"the body {_too_deep(depth, config)}")


def _too_deep(depth: int, config: Config) -> str:
    return f"must be nested at most {config.max_json_depth} deep (--max_json_depth), got {depth}"


def _measure(raw: bytes, config: Config) -> tuple[int, int]:
    """The number of values and the depth, or bounds within the limits, without building anything."""
    openers = raw.count(b"[") + raw.count(b"{")
    if openers <= config.max_json_depth and len(raw) <= config.max_json_values:
        return len(raw), openers
    codes = np.frombuffer(raw.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    codes = codes[np.cumsum(codes == ord('"'), dtype=np.uint8) & 1 == 0]
    opens, closes = ((codes == pair[0]) | (codes == pair[1]) for pair in (b"[{", b"]}"))
    levels = np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int32)
    values = np.count_nonzero(opens | (codes == ord(","))) + (_OBJECT_COST - 1) * np.count_nonzero(codes == ord("{"))
    return int(values), int(levels.max(initial=0))
