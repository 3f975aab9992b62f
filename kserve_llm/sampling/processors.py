"""The operator's logits processors: their interface, their loading, and one sequence's list of them."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import importlib
import importlib.util
import inspect
import logging
import math
import pickle
import sys
import typing
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from kserve_llm.errors import GenerationFailed, InvalidRequest, StartupError, excerpt
from kserve_llm.storage.tokenizer import read_tokenizer
from kserve_llm.types import ProcessorSpec

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)
_FIELD = "logits_processors"
_BY_VALUE = "pickle:"


class LogitsProcessor:
    """Changes the logits of one sequence. Each sequence has its own instance.

    A request's `arguments` are the constructor's keywords, checked against its annotations. The constructor also runs
    once before the request is queued: a ValueError from it refuses the request, with its message. A parameter called
    `tokenizer` gets the model's tokenizer.
    """

    def start(self, prompt: Sequence[int]) -> None:
        """Called once, before anything else."""

    def accept(self, token: int) -> None:
        """Called once for each token of the reply, in order."""

    def apply(self, logits: Tensor) -> Tensor:
        """Return the next token's logits: one for each token id, on the model's device. -inf bans a token."""
        return logits


class _BatchProcessor(LogitsProcessor):
    """A processor of transformers or outlines: both are called with a batch of ids and a batch of logits."""

    def __init__(self, call: Callable[[Tensor, Tensor], Tensor]) -> None:
        self._call = call
        self._ids: Tensor | None = None
        self._new: list[int] = []

    def start(self, prompt: Sequence[int]) -> None:
        self._new += prompt

    def accept(self, token: int) -> None:
        self._new.append(token)

    def apply(self, logits: Tensor) -> Tensor:
        import torch

        new = torch.tensor([self._new], dtype=torch.long, device=logits.device)
        self._ids, self._new = new if self._ids is None else torch.cat([self._ids, new], dim=1), []
        return self._call(self._ids, logits[None]).squeeze(0)


class ProcessorList:
    """One sequence's processors, in the request's order."""

    def __init__(self, processors: list[tuple[str, LogitsProcessor]]) -> None:
        self._processors = processors

    def accept(self, token: int) -> None:
        for name, processor in self._processors:
            with _reporting_errors(name):
                processor.accept(token)

    def apply(self, logits: Tensor) -> Tensor:
        import torch

        result = logits
        for name, processor in self._processors:
            with _reporting_errors(name):
                result = processor.apply(result)
            if not isinstance(result, torch.Tensor) or result.shape != logits.shape or not result.is_floating_point():
                raise GenerationFailed(f"logits processor {name} must return a tensor of {len(logits)} floats")
            with _reporting_errors(name):
                result = result.detach().to(logits)
                best = result.max().item()  # NaN if any is
            if not math.isfinite(best):
                fault = "banned every token" if best < 0 else f"returned {best}"
                raise GenerationFailed(f"logits processor {name} {fault}")
        return result


class Processors:
    """The processors that requests may name."""

    def __init__(self, entries: Sequence[str], folder: str, trust_remote_code: bool) -> None:
        self._factories: dict[str, Callable[..., Any]] = {}
        for entry in entries:
            name, factory = _load(entry)
            if name in self._factories:
                raise StartupError(f"two logits processors are called {name}; rename one, as alias=file.py:Name")
            self._factories[name] = factory
        self.names = tuple(self._factories)
        self._supplied: dict[str, Any] = {"tensor_library_name": "torch", "tokenizer": None}  # the first is outlines'
        if any("tokenizer" in inspect.signature(factory).parameters for factory in self._factories.values()):
            self._supplied["tokenizer"] = read_tokenizer(folder, trust_remote_code)

    def check(self, spec: ProcessorSpec) -> None:
        if spec.name not in self._factories:
            known = ", ".join(self.names) or "none"
            raise InvalidRequest(f"names {excerpt(spec.name)}, but this server has: {known}", field=_FIELD)
        try:
            if reserved := self._supplied.keys() & spec.arguments.keys():
                raise ValueError(f"{min(reserved)} is set by the server")
            _check_types(self._factories[spec.name], spec)
            self._build(spec)
        except (ValueError, TypeError) as error:
            raise InvalidRequest(f"has bad arguments for {spec.name}: {str(error)[:300]}", field=_FIELD) from None
        except (Exception, SystemExit) as error:
            logger.exception("Logits processor %s could not be built", spec.name)
            raise InvalidRequest(f"could not build {spec.name}: {type(error).__name__}", field=_FIELD) from None

    def start(self, specs: Sequence[ProcessorSpec], prompt: list[int]) -> ProcessorList:
        processors = []
        for spec in specs:
            with _reporting_errors(spec.name):
                processor = self._build(spec)
                processor.start(tuple(prompt))
            processors.append((spec.name, processor))
        return ProcessorList(processors)

    def _build(self, spec: ProcessorSpec) -> LogitsProcessor:
        factory = self._factories[spec.name]
        signature = inspect.signature(factory)
        # The choices of one request share their spec. `deepcopy` is too slow for the engine's thread.
        arguments = pickle.loads(pickle.dumps(dict(spec.arguments)))
        arguments |= {key: value for key, value in self._supplied.items() if key in signature.parameters}
        signature.bind(**arguments)
        processor = factory(**arguments)
        if isinstance(processor, LogitsProcessor):
            return processor
        if not callable(processor):
            raise TypeError(f"it gave a {type(processor).__name__}, which is not a logits processor")
        return _BatchProcessor(processor)


def entry_for(cls: type) -> str:
    """How the engine's process can load a class that this process holds."""
    if cls.__module__ != "__main__" and "<locals>" not in cls.__qualname__:
        return f"{cls.__module__}:{cls.__qualname__}"
    # Importing the user's script would run it again, so the class crosses by value.
    import cloudpickle  # type: ignore[import-untyped]

    try:
        return f"{cls.__name__}={_BY_VALUE}{base64.b64encode(cloudpickle.dumps(cls)).decode()}"
    except Exception as error:
        raise StartupError(f"move the logits processor {cls.__name__} to a module of its own: {error}") from None


def _load(entry: str) -> tuple[str, Callable[..., Any]]:
    alias, equals, target = entry.partition("=")
    if not equals or "/" in alias or ":" in alias:
        alias, target = "", entry
    source, _, attribute = target.rpartition(":")
    if not source or not attribute:
        raise StartupError(f"--logits_processors takes file.py:Name or package.module:Name, got {excerpt(entry)}")
    try:
        if target.startswith(_BY_VALUE):
            return alias, pickle.loads(base64.b64decode(attribute))
        factory: Any = _import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
        for part in attribute.split("."):
            factory = getattr(factory, part)
    except (Exception, SystemExit) as error:
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        raise StartupError(f"cannot load the logits processor {excerpt(entry, 200)}: {reason}") from error
    builds = inspect.isclass(factory) and (issubclass(factory, LogitsProcessor) or "__call__" in dir(factory))
    if not builds and not inspect.isfunction(factory):
        raise StartupError(f"{target} must be a logits processor's class, or a function that returns a processor")
    return alias or attribute.rpartition(".")[2], factory


def _import_file(path: Path) -> ModuleType:
    path = path.expanduser().resolve()
    name = f"_processors_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        if spec is None or spec.loader is None:
            raise ImportError(f"{path} is not a Python file")
        sys.modules[name] = importlib.util.module_from_spec(spec)  # dataclasses look their module up as it runs
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _check_types(factory: Callable[..., Any], spec: ProcessorSpec) -> None:
    import pydantic  # only the server's process checks

    function = factory.__init__ if inspect.isclass(factory) else factory
    annotations = getattr(function, "__annotations__", {})
    for key, value in spec.arguments.items():
        if key not in annotations:
            continue
        try:
            # One at a time: another parameter's annotation may name what only a type checker imports.
            holder = type("Holder", (), {"__annotations__": {key: annotations[key]}})
            hint = typing.get_type_hints(holder, localns=inspect.unwrap(function).__globals__, include_extras=True)[key]
        except NameError:
            continue
        config = pydantic.ConfigDict(arbitrary_types_allowed=True, strict=True)
        try:
            pydantic.TypeAdapter(list[hint], config=config).validate_python([value])  # type: ignore[valid-type]
        except pydantic.ValidationError as error:
            raise ValueError(f"{key}: {error.errors()[0]['msg']}, got {excerpt(value)}") from None


@contextlib.contextmanager
def _reporting_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        # The message may hold the server's paths or data, so only the log gets it.
        logger.exception("Logits processor %s failed", name)
        raise GenerationFailed(f"logits processor {name} raised {type(error).__name__}") from None
