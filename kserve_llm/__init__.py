"""An LLM server for KServe."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kserve_llm.host.model import LLMModel
    from kserve_llm.host.server import mount
    from kserve_llm.sampling.processors import LogitsProcessor
    from kserve_llm.types import FinishReason

__all__ = ["FinishReason", "LLMModel", "LogitsProcessor", "mount"]

# Imported on first use, so that the client and the engine load without kserve.
_HOMES = {
    "FinishReason": "types",
    "LLMModel": "host.model",
    "LogitsProcessor": "sampling.processors",
    "mount": "host.server",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
