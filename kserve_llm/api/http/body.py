"""From a request's bytes to a schema, with errors that name the field."""

from typing import Annotated, Any, TypeVar

import numpy as np
import orjson
from pydantic import BaseModel, BeforeValidator, ConfigDict, GetCoreSchemaHandler, ValidationError, model_validator

from kserve_llm.config import Config
from kserve_llm.errors import InvalidRequest, excerpt
from kserve_llm.storage.text import decode

Model = TypeVar("Model", bound=BaseModel)
_OBJECT_COST = 10  # in values: an object may become a model, which takes far more time and memory than a number


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


Int = Annotated[int, BeforeValidator(_not_boolean)]
Float = Annotated[float, BeforeValidator(_not_boolean)]


def _fail_fast(schema: Any) -> Any:
    """Make every list and map stop at its first wrong item. A million errors take seconds, with the GIL held."""
    if isinstance(schema, dict) and schema.get("type") in ("list", "dict"):
        schema["fail_fast"] = True
    for part in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list | tuple) else ():
        _fail_fast(part)
    return schema


class Schema(BaseModel):
    """A request or a part of one. Null means not set, and a field that would be ignored is refused."""

    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, protected_namespaces=()
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        given = {name: value for name, value in fields.items() if value is not None}
        if len(given) > 256:
            raise ValueError(f"must have at most 256 fields, got {len(given)}")
        return given

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        return _fail_fast(handler(source))


class Answer(BaseModel):
    """A reply or a part of one."""

    model_config = ConfigDict(use_attribute_docstrings=True, protected_namespaces=())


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


def validated(schema: type[Model], value: Any, within: str | None = None) -> Model:
    """`within` is the field that held the value, where it is not the whole body."""
    try:
        return schema.model_validate(value)
    except ValidationError as failure:
        # Of a union's errors, the deepest is from the member that the client meant.
        errors = [
            (_path(value, error["loc"], error["type"] == "missing"), error)
            for error in failure.errors(include_url=False, include_context=False)
        ]
        path, error = max(errors, key=lambda pair: (len(pair[0]), pair[1]["type"] == "value_error"))
    field = ".".join([within, *path] if within else path)[:200] or None
    if error["type"] == "missing":
        problem = "is required"
    elif error["type"] == "extra_forbidden":
        problem = "is not a field that this server supports"
    elif error["type"] in ("model_type", "model_attributes_type"):
        problem = f"must be a JSON object, got {excerpt(error['input'])}"
    elif error["type"] == "value_error":
        problem = error["msg"].removeprefix("Value error, ")
    else:
        rule = error["msg"].replace("Input should", "must", 1)
        problem = f"{rule if rule.startswith('must') else 'is invalid: ' + rule}, got {excerpt(error['input'])}"
    raise InvalidRequest(problem if field else f"the body {problem}", field=field)


def _path(value: Any, location: tuple[int | str, ...], missing: bool) -> list[str]:
    """An error's location, less the names that pydantic gives to a union's members."""
    path = []
    for step in location[:-1] if missing else location:
        if (isinstance(value, dict) and step in value) or (
            isinstance(value, list) and isinstance(step, int) and step < len(value)
        ):
            value = value[step]  # type: ignore[index]
            path.append(str(step))
    return [*path, str(location[-1])] if missing else path
