"""The base classes of requests and responses, and validation with errors that name the field."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    ValidationError,
    model_validator,
    with_config,
)
from pydantic.fields import FieldInfo
from typing_extensions import TypedDict

from kserve_llm.errors import InvalidRequest, excerpt

T = TypeVar("T")
Model = TypeVar("Model", bound=BaseModel)
PlainObject = tuple[str, frozenset[str], dict[str, Any]]  # its path, the keys that mean something, and its fields
_NO_EFFECT = "Accepted, with no effect."


class UnknownField(InvalidRequest):
    """The request has a field that its schema lacks, and maybe other faults too."""


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def only_false(advice: str) -> BeforeValidator:
    """For an option that we lack, and that clients send switched off."""

    def check(value: Any) -> Any:
        if str(value).lower() not in ("false", "0", "0.0", "f", "n", "no", "off"):  # as pydantic reads any boolean
            raise ValueError(f"is not supported: {advice}")
        return False

    return BeforeValidator(check)


def asks_for_nothing(value: Any) -> bool:
    return value is False or value in (None, "", [], {})


def _nothing(value: Any) -> None:
    if not asks_for_nothing(value):
        raise ValueError("is not supported")


def is_ignored(field: FieldInfo) -> bool:
    return field.description == _NO_EFFECT


Unsupported = Annotated[None, BeforeValidator(_nothing), Field(description="Not supported.")]
Off = Annotated[Literal[False], only_false("it must be false"), Field(description="Only false is accepted.")]
Kind = Annotated[T, Field(description="The kind of object.")]
Ignored = Annotated[Any, Field(description=_NO_EFFECT)]
Metadata = Annotated[dict[str, Any] | None, Field(description=_NO_EFFECT)]
Int = Annotated[int, BeforeValidator(_not_boolean)]
Float = Annotated[float, BeforeValidator(_not_boolean)]


def _fail_fast(schema: Any) -> Any:
    """Make every list and map stop at its first wrong item. A million errors take seconds, with the GIL held."""
    if isinstance(schema, dict) and schema.get("type") in ("list", "frozenset", "dict"):
        schema["fail_fast"] = True
    for part in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list | tuple) else ():
        _fail_fast(part)
    return schema


class RequestSchema(BaseModel):
    """A request or a part of one. Null means not set. An unknown field is refused, except by `unknown.py`."""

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

    def plain_objects(self) -> Iterator[PlainObject]:
        """The objects in a request that have no schema of their own, and are read key by key."""
        yield from ()


class ResponseSchema(BaseModel):
    """A response or a part of one."""

    model_config = ConfigDict(use_attribute_docstrings=True, protected_namespaces=())


@with_config(ConfigDict(use_attribute_docstrings=True))
class ResponseDict(TypedDict):
    """A response or a part of one as a plain dict, for where a model for each token would cost too much."""


def validated(schema: type[Model], value: Any, within: str | None = None, *, keep_unknown: bool = False) -> Model:
    """`within` is the field that held the value, where it is not the whole body."""
    try:
        return schema.model_validate(value, extra="allow" if keep_unknown else None)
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
    kind = UnknownField if any(each["type"] == "extra_forbidden" for _, each in errors) else InvalidRequest
    raise kind(problem if field else f"the body {problem}", field=field)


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
