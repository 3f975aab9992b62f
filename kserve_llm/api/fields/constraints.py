"""Every dialect's form of a constraint or a logits processor, turned into one."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from kserve_llm.api.fields.base import PlainObject, RequestSchema
from kserve_llm.api.http.body import parse_json
from kserve_llm.config import Config
from kserve_llm.errors import InvalidRequest, excerpt
from kserve_llm.service.request import Constraint
from kserve_llm.types import ProcessorSpec

JsonSchema = dict[str, Any] | bool | str
Kind = Literal["json", "regex", "choice", "lark"]

_VLLM_KINDS: dict[str, Kind] = {"json": "json", "regex": "regex", "choice": "choice", "grammar": "lark"}
_TEXT_KINDS: dict[str, Kind] = {"regex": "regex", "choice": "choice", "lark": "lark", "grammar": "lark"}
_MAX_PROCESSORS = 16
_MAX_PROCESSOR_CHARACTERS = 2**16  # the engine copies the arguments for each sequence
_JSON_TYPES = ("json", "json_object", "json_schema")
_ANNOTATIONS = ("type", "name", "description", "strict")
# The keys that are read or refused. One of a schema's own, such as `properties`, shows a schema in the wrong place.
_FORMAT_KEYS = frozenset([*_ANNOTATIONS, *_TEXT_KINDS, "json_schema", "schema", "value", "properties", "items"])
_VLLM_KEYS = frozenset([*_VLLM_KINDS, "json_object", "disable_fallback", "structural_tag", "whitespace_pattern"])
_VLLM_KEYS |= {"disable_any_whitespace", "disable_additional_properties"}


class ConstraintFields(RequestSchema):
    """A request's constraint, of which it may have one, and its logits processors."""

    grammar: dict[str, Any] | None = None
    """TGI's form: {type, value}, where the type is json, json_schema, regex, choice or lark."""
    schema_: JsonSchema | None = Field(None, alias="schema")
    """A JSON Schema, as an object or a string."""
    response_format: dict[str, Any] | None = None
    """OpenAI's and LoRAX's form: its type is text, json_object, json_schema or regex."""
    structured_outputs: dict[str, Any] | str | None = None
    """vLLM's form: one of json, json_object, regex, choice and grammar."""
    guided_json: JsonSchema | None = Field(None, description="A JSON Schema, as an object or a string.")
    guided_regex: str | None = Field(None, description="A regular expression that the whole reply matches.")
    guided_choice: list[str] | None = Field(None, description="Strings, of which the reply is one.")
    guided_grammar: str | None = Field(None, description="A Lark grammar.")
    guided_whitespace_pattern: str | None = Field(None, description="Not supported: whitespace is always bounded.")
    logits_processors: list[str | dict[str, Any]] | None = None
    """Processors that the operator registered, each as a name or as {name, arguments}."""

    def plain_objects(self) -> Iterator[PlainObject]:
        yield from format_objects(self.grammar, "grammar")
        yield from format_objects(self.response_format, "response_format")
        if isinstance(self.structured_outputs, dict):
            yield "structured_outputs.", _VLLM_KEYS, self.structured_outputs

    def constraint(self, config: Config) -> Constraint | None:
        if self.guided_whitespace_pattern is not None:
            raise InvalidRequest("is not supported", field="guided_whitespace_pattern")
        given = [
            constraint_from_format(self.grammar, "grammar"),
            constraint_from_format(self.response_format, "response_format"),
            _given("json", self.schema_, "schema"),
            *_structured_outputs(self.structured_outputs, config),
            *(_given(kind, getattr(self, f"guided_{key}"), f"guided_{key}") for key, kind in _VLLM_KINDS.items()),
        ]
        found = [constraint for constraint in given if constraint]
        if len(found) > 1:
            raise InvalidRequest(f"cannot be combined with `{found[0].field}`", field=found[1].field)
        return with_parsed_schema(found[0], config) if found else None

    def processors(self) -> list[ProcessorSpec]:
        entries = self.logits_processors or []
        if len(entries) > _MAX_PROCESSORS:
            raise InvalidRequest(f"must hold at most {_MAX_PROCESSORS}, got {len(entries)}", field="logits_processors")
        if (size := len(json.dumps(entries))) > _MAX_PROCESSOR_CHARACTERS:
            message = f"must be at most {_MAX_PROCESSOR_CHARACTERS} characters as JSON, got {size}"
            raise InvalidRequest(message, field="logits_processors")
        return [_processor(entry, f"logits_processors[{index}]") for index, entry in enumerate(entries)]


def format_objects(value: Any, field: str) -> Iterator[PlainObject]:
    if isinstance(value, dict):
        yield f"{field}.", _FORMAT_KEYS, value
        if isinstance(wrapper := value.get("json_schema"), dict):
            yield f"{field}.json_schema.", _FORMAT_KEYS, wrapper


def with_parsed_schema(constraint: Constraint, config: Config) -> Constraint:
    """A schema may come as a string of JSON, which is held to the same limits as the body."""
    if constraint.kind == "json" and isinstance(constraint.value, str):
        return replace(constraint, value=parse_json(constraint.value, config, constraint.field))
    return constraint


def constraint_from_format(value: Any, field: str) -> Constraint | None:
    """Read a {type, ...} object: `grammar`, `response_format` or `text.format`."""
    if value is None:
        return None
    options = _options(value, field)
    kind = options.get("type")
    if kind == "text":
        _refuse_others(options, _ANNOTATIONS, field)
        return None
    if kind in _JSON_TYPES:
        return _json_format(options, field)
    if not isinstance(kind, str) or kind not in _TEXT_KINDS:
        known = ", ".join(["text", *_JSON_TYPES, *_TEXT_KINDS])
        raise InvalidRequest(f"must be one of {known}, got {excerpt(kind)}", field=f"{field}.type")
    key = kind if kind in options else "value"
    _refuse_others(options, ("type", key), field)
    if key not in options:
        raise InvalidRequest(f"is required with the type {kind}", field=f"{field}.value")
    return Constraint(_TEXT_KINDS[kind], options[key], f"{field}.{key}")


def _json_format(options: dict[str, Any], field: str) -> Constraint:
    key = next((key for key in ("json_schema", "schema", "value") if key in options), None)
    _refuse_others(options, (*_ANNOTATIONS, key), field)
    if key is None:
        if options["type"] == "json_schema":
            raise InvalidRequest("needs a schema with the type json_schema", field=field)
        return Constraint("json_object", field=field)
    value, field = options[key], f"{field}.{key}"
    # OpenAI and TGI wrap the schema as {name, schema}. No schema has a keyword called `schema`.
    if key == "json_schema" or (key == "value" and isinstance(value, dict) and "schema" in value):
        wrapper = _options(value, field)
        if "schema" not in wrapper:
            raise InvalidRequest("is required", field=f"{field}.schema")
        _refuse_others(wrapper, (*_ANNOTATIONS, "schema"), field)
        value, field = wrapper["schema"], f"{field}.schema"
    return Constraint("json", value, field)


def _structured_outputs(value: Any, config: Config) -> list[Constraint | None]:
    field = "structured_outputs"
    if value is None:
        return []
    if isinstance(value, str):  # Triton's parameters hold only scalars
        value = parse_json(value, config, field)
    # vLLM's own client types send every option, with false for those that are off.
    options = {key: item for key, item in _options(value, field).items() if item is not False or key in _VLLM_KINDS}
    _refuse_others(options, (*_VLLM_KINDS, "json_object", "disable_fallback"), field)
    if options.get("json_object", True) is not True:
        raise InvalidRequest("must be true or false", field=f"{field}.json_object")
    return [
        Constraint("json_object", field=f"{field}.json_object") if "json_object" in options else None,
        *(_given(kind, options.get(key), f"{field}.{key}") for key, kind in _VLLM_KINDS.items()),
    ]


def _processor(entry: str | dict[str, Any], field: str) -> ProcessorSpec:
    options: dict[str, Any] = {"name": entry} if isinstance(entry, str) else _options(entry, field)
    _refuse_others(options, ("name", "arguments"), field)
    if not isinstance(options.get("name"), str):
        raise InvalidRequest("must be the name of a registered processor", field=f"{field}.name")
    arguments = options.get("arguments", {})
    if not isinstance(arguments, dict):
        raise InvalidRequest(f"must be an object, got {excerpt(arguments)}", field=f"{field}.arguments")
    return ProcessorSpec(options["name"], arguments)


def _given(kind: Kind, value: Any, field: str) -> Constraint | None:
    return None if value is None else Constraint(kind, value, field)


def _options(value: Any, field: str) -> dict[str, Any]:
    """An object without its nulls, which clients send for what is unset."""
    if not isinstance(value, dict):
        raise InvalidRequest(f"must be an object, got {excerpt(value)}", field=field)
    return {key: item for key, item in value.items() if item is not None}


def _refuse_others(options: dict[str, Any], known: tuple[str | None, ...], field: str) -> None:
    for key in options:
        if key not in known:
            raise InvalidRequest(f"does not support {excerpt(key)}", field=field)
