"""From an output type to the constraint that asks for it, and from the reply back to a value."""

import datetime
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from kserve_llm.client.errors import OutputError
from kserve_llm.client.schemas import Reply
from kserve_llm.types import FinishReason

_MAX_TOKENS = 1024  # V2's default of 20 would cut most values short


class _ClosedSchema(GenerateJsonSchema):
    """Forbids the keys that pydantic would drop, on which a model could spend all its tokens."""

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        return _closed(super().model_schema(schema))

    def dataclass_schema(self, schema: Any) -> JsonSchemaValue:
        return _closed(super().dataclass_schema(schema))

    def typed_dict_schema(self, schema: Any) -> JsonSchemaValue:
        return _closed(super().typed_dict_schema(schema))


def _closed(schema: JsonSchemaValue) -> JsonSchemaValue:
    return {"additionalProperties": False, **schema} if "properties" in schema else schema


class Output(NamedTuple):
    """The parameters that ask for a type, and the function that reads the reply as it."""

    parameters: dict[str, Any]
    read: Callable[[str], Any]

    @classmethod
    def of(cls, output_type: Any) -> "Output":
        if any(base.__module__.startswith("outlines.") for base in type(output_type).__mro__):
            constraint, read = _of_term(output_type)
        elif isinstance(output_type, dict):
            constraint, read = {"schema": output_type}, json.loads
        else:
            adapter: TypeAdapter[Any] = TypeAdapter(output_type)
            constraint, read = {"schema": adapter.json_schema(schema_generator=_ClosedSchema)}, adapter.validate_json
        return cls({"max_tokens": _MAX_TOKENS, **constraint}, read)

    def value(self, reply: Reply) -> Any:
        try:
            # A cut reply may still parse, as 12 does for 123.
            if reply.details.finish_reason is FinishReason.LENGTH:
                raise ValueError(f"it was cut short after {reply.details.generated_tokens} tokens; raise max_tokens")
            return self.read(reply.text)
        except ValueError as cause:
            error = OutputError(f"the reply is not a valid value: {cause}")
            error.text = reply.text
            raise error from cause


def _of_term(term: Any) -> tuple[dict[str, Any], Callable[[str], Any]]:
    from outlines import types  # the caller has it, as the term is one of its own
    from outlines.types.dsl import to_regex

    if isinstance(term, types.JsonSchema):
        return {"schema": term.schema, "guided_whitespace_pattern": term.whitespace_pattern}, json.loads
    if isinstance(term, types.CFG):
        return {"guided_grammar": term.definition}, str
    if isinstance(term, types.Choice) and all(isinstance(item, str | int | float) for item in term.items):
        items = {str(item): item for item in term.items}
        return {"guided_choice": list(items)}, items.__getitem__
    readers: list[tuple[Any, Callable[[str], Any]]] = [
        (types.integer, int),
        (types.number, float),
        (types.boolean, lambda text: text == "True"),
        (types.date, datetime.date.fromisoformat),
        (types.time, datetime.time.fromisoformat),
        (types.datetime, datetime.datetime.fromisoformat),
    ]
    return {"guided_regex": to_regex(term)}, next((read for known, read in readers if known is term), str)
