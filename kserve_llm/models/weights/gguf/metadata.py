"""The keys under a GGUF file's architecture."""

from pathlib import Path
from typing import Any

from kserve_llm.errors import StartupError, excerpt
from kserve_llm.storage.gguf import Header

_REQUIRED: Any = object()


class Metadata:
    """Each is checked as it is read."""

    def __init__(self, path: Path, header: Header) -> None:
        self.path, self.tensors = path, header.tensors
        self.prefix = prefix = f"{header.metadata['general.architecture']}."
        self.stated = {key[len(prefix) :]: value for key, value in header.metadata.items() if key.startswith(prefix)}

    def pattern(self, key: str, period: int, depth: int) -> list[bool]:
        """A flag for each layer, from a list, or from a period whose last layer alone is false."""
        stated = self.stated.get(key, period)
        if isinstance(stated, list) and len(stated) == depth:
            return [bool(flag) for flag in stated]
        if type(stated) is not int:
            raise self._invalid(key, f"a period or {depth} flags")
        return [not stated or (index + 1) % stated != 0 for index in range(depth)]

    def count(self, key: str, default: Any = _REQUIRED) -> Any:
        return self._positive(key, default, (int,), "a positive integer, the same for every layer")

    def number(self, key: str, default: Any = _REQUIRED) -> Any:
        value = self._positive(key, default, (int, float), "a positive number")
        return None if value is None else float(value)

    def _positive(self, key: str, default: Any, types: tuple[type, ...], rule: str) -> Any:
        """Converters write zero for a setting that a model does not have."""
        value = self.stated.get(key)
        if isinstance(value, list) and value and value.count(value[0]) == len(value):
            value = value[0]
        if not value and default is not _REQUIRED:
            return default
        if value is None or type(value) not in types or not 0 < value < 2**31:
            raise self._invalid(key, rule)
        return value

    def _invalid(self, key: str, rule: str) -> StartupError:
        return StartupError(f"{self.prefix}{key} in {self.path} must be {rule}, got {excerpt(self.stated.get(key))}")
