"""Checks a finished call against its whole schema. A pattern can take for ever, so this runs where compiles do."""

import json
from collections.abc import Iterator
from typing import Any

import regex
from jsonschema import Draft202012Validator, FormatChecker, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry
from referencing.exceptions import Unresolvable

from kserve_llm.errors import excerpt
from kserve_llm.service.constraints.schema import parse_schema
from kserve_llm.service.request import Tool


def misfit(tool: Tool, arguments: str) -> str:
    """Why these arguments do not fit the tool's schema, or nothing if they do."""
    try:
        value = json.loads(arguments)
    except ValueError:
        return "they are not JSON"
    schema = parse_schema(tool.parameters or {})
    draft = validators.validator_for(schema, default=Draft202012Validator)
    follow = draft.VALIDATORS["$ref"]

    def reference(*args: Any) -> Iterator[ValidationError]:
        try:
            yield from follow(*args)
        except Unresolvable:  # nothing is fetched, so it allows anything
            return

    schema.pop("$schema", None)  # or a `$ref` to the root would go back to the library's own keywords
    checker = validators.extend(draft, {"$ref": reference, "pattern": _pattern})
    error = best_match(checker(schema, registry=Registry(), format_checker=FormatChecker()).iter_errors(value))
    return f"`{error.validator}` fails at {excerpt(error.json_path)}" if error else ""


def _pattern(validator: Any, pattern: str, instance: Any, schema: Any) -> Iterator[ValidationError]:
    r"""The standard library's regexes lack parts of JSON Schema's, such as \p{L}."""
    if isinstance(instance, str) and not regex.search(pattern, instance):
        yield ValidationError("does not match")
