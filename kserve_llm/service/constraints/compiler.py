"""Turns constraints into grammars that are known to compile."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from jsonschema import SchemaError
from llguidance import regex_to_lark
from outlines.types import Choice, JsonSchema
from outlines.types.dsl import to_regex

from kserve_llm.errors import InvalidRequest, excerpt
from kserve_llm.sampling.grammar import MAX_FORCED_BYTES, load_vocabulary, new_matcher
from kserve_llm.service.constraints.lark import GrammarWriter, Part
from kserve_llm.service.constraints.schema import Unfit, as_arguments, fit_schema, parse_schema
from kserve_llm.service.constraints.strings import JSON_OPTIONS
from kserve_llm.service.request import Constraint, Tool
from kserve_llm.service.text.reply import Reasoning
from kserve_llm.service.text.tools import ToolPlan

_BOUNDED_WHITESPACE = {"whitespace_pattern": r" |\n[ \t]{0,32}"} | JSON_OPTIONS
_AS_TEMPLATES_WRITE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "} | JSON_OPTIONS
_RULE_OPTION = re.compile(r"^[ \t]*[?!]*[\w-]+[ \t]*\[.*?\b(stop|max_tokens|temperature)\s*=", re.MULTILINE)


class Compiler:
    """Writes and checks grammars for one tokenizer."""

    def __init__(self, tokenizer_json: str, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        self.vocabulary = load_vocabulary(tokenizer_json, vocab_size, eos_token_ids)
        added = {token["content"]: token["id"] for token in json.loads(tokenizer_json)["added_tokens"]}
        self._special = {text: token for text, token in added.items() if self.vocabulary.is_special_token(token)}

    def compile(self, constraint: Constraint | None, plan: ToolPlan | None, reasoning: Reasoning) -> str:
        body, arguments = None, {}
        if constraint:
            with _naming(constraint.field):
                body = _body(constraint)
                if plan or reasoning is not Reasoning.NONE:  # alone first: another branch could hide its fault
                    self._check_part(body)
        for index, tool in plan.tools.items() if plan else ():
            with _naming(f"tools[{index}].parameters"):
                arguments[index] = _arguments(tool)
                self._check_part(arguments[index])
        with _naming("tools" if plan or not constraint else constraint.field):
            source = GrammarWriter(self._special).write(body, plan, arguments, reasoning)
            self._check(source, body)
        return source

    def _check_part(self, part: Part) -> None:
        self._check(json.dumps({"grammars": [part]}), part)

    def _check(self, source: str, part: Part | None) -> None:
        matcher = new_matcher(self.vocabulary, source)
        warnings = matcher.get_grammar_warnings()  # each is something that would be ignored
        if len(matcher.compute_ff_bytes()) > MAX_FORCED_BYTES:
            raise Unfit(f"forces more than {MAX_FORCED_BYTES} bytes in a row")
        matcher.compute_bitmask()
        if not matcher.is_error() and not warnings:
            return
        if part and "json_schema" in part:
            _check_meta_schema(part["json_schema"])
        raise Unfit(f"cannot be enforced: {_reason(matcher.get_error() or warnings[0])}")


def _body(constraint: Constraint) -> Part:
    kind, value = constraint.kind, constraint.value
    if kind in ("json", "json_object"):
        schema = parse_schema(value) if kind == "json" else {"type": "object"}
        return {"json_schema": fit_schema(schema) | {"x-guidance": _BOUNDED_WHITESPACE}}
    if kind == "choice":
        if not isinstance(value, list | tuple) or not value or not all(isinstance(item, str) for item in value):
            raise Unfit(f"must be a list of at least one string, got {excerpt(value)}")
        value = to_regex(Choice(list(value)))
    if not isinstance(value, str):
        raise Unfit(f"must be a string, got {excerpt(value)}")
    if kind != "lark":
        return {"lark_grammar": f"start: /{regex_to_lark(value, 'dw') or '()'}/"}
    if option := _RULE_OPTION.search(value):  # llguidance takes these, but cannot honour them through masks
        raise Unfit(f"uses the rule option `{option[1]}`, which is not supported")
    return {"lark_grammar": value.removeprefix("\ufeff")}


def _arguments(tool: Tool) -> Part:
    schema = as_arguments(parse_schema(tool.parameters or {"properties": {}}))
    return {"json_schema": fit_schema(schema) | {"x-guidance": _AS_TEMPLATES_WRITE}}


def _check_meta_schema(schema: dict[str, Any]) -> None:
    """Slower than compiling, so it only explains a failure: it knows where in the schema a mistake is."""
    try:
        JsonSchema(schema)
    except SchemaError as error:
        if error.validator != "format":  # Python's regexes are not JSON Schema's
            path = "/".join(["#", *map(str, error.absolute_path)])
            raise Unfit(f"is not a valid JSON Schema at {excerpt(path, 200)}: {error.message[:200]}") from None


def _reason(error: str) -> str:
    if "coerce_one_of" in error:
        return "the branches of `oneOf` may overlap; use `anyOf`, or give each a required tag"
    if "retriev" in error:
        return "a `$ref` points outside the schema, and nothing is fetched"
    if error.startswith("NoExtension"):
        return "nothing matches it"
    # Leave out the lines that quote the grammar, which may be ours.
    lines = [line.strip() for line in error.splitlines() if not re.match(r"\s*(\d* *\||\^|<non-verbose/>)", line)]
    return " ".join(line[:200] for line in lines if line)[:400]


@contextlib.contextmanager
def _naming(field: str) -> Iterator[None]:
    try:
        yield
    except Unfit as error:
        raise InvalidRequest(str(error).encode(errors="backslashreplace").decode(), field=field) from None
    except RecursionError:
        raise InvalidRequest("is nested too deeply", field=field) from None
    except (TypeError, ValueError) as error:  # a keyword of the wrong type, or text that is not Unicode
        raise InvalidRequest(f"is malformed: {excerpt(str(error), 200)}", field=field) from None
