"""Turns constraints into grammars that are known to compile."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jsonschema import SchemaError
from llguidance import LLMatcher, regex_to_lark
from outlines.types import Choice, JsonSchema
from outlines.types.dsl import to_regex

from kserve_llm.errors import InvalidRequest, excerpt
from kserve_llm.sampling.grammar import MAX_FORCED_BYTES, load_vocabulary, new_matcher
from kserve_llm.service.constraints.lark import ReplyGrammar
from kserve_llm.service.constraints.loosen import loosen_schema
from kserve_llm.service.constraints.rules import STAND_IN, Rules
from kserve_llm.service.constraints.schema import Unfit, as_arguments, fit_schema, parse_schema
from kserve_llm.service.constraints.strings import JSON_OPTIONS, Node
from kserve_llm.service.constraints.tools.regular import regex_of_lark
from kserve_llm.service.constraints.tools.values import ArgumentGrammar
from kserve_llm.service.request import Constraint, Tool
from kserve_llm.service.text.formats.plan import Enforcement, ReplyPlan, Stage
from kserve_llm.types import GrammarSpec, ThinkingBudget

Part = dict[str, Any]  # one of the grammars in llguidance's list
_BOUNDED_WHITESPACE = {"whitespace_pattern": r" |\n[ \t]{0,32}"} | JSON_OPTIONS
_ANY_TOKENS = {"lark_grammar": "start: <[*]>*"}
_RULE_OPTION = re.compile(r"^[ \t]*[?!]*[\w-]+[ \t]*\[.*?\b(stop|max_tokens|temperature)\s*=", re.MULTILINE)


class _Arguments(NamedTuple):
    """The schema that a tool's calls are held to, and the keywords of its own schema that this one lacks."""

    schema: Node
    unenforced: list[str]


_ANY_ARGUMENTS = _Arguments({"type": "object"}, ["parameters"])


class Compiler:
    """Writes and checks grammars for one tokenizer."""

    def __init__(self, tokenizer_json: str, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        self.vocabulary = load_vocabulary(tokenizer_json, vocab_size, eos_token_ids)

    def compile(self, constraint: Constraint | None, plan: ReplyPlan | None) -> Enforcement:
        body = None
        if constraint:
            with _naming(constraint.field):
                self._check([body := _body(constraint)])  # alone first: another branch could hide its fault
        if plan is None or not (plan.calls or (body and plan.format.thinking)):
            return Enforcement.without_calls(_spec([body or _ANY_TOKENS], self._budget(plan)), plan)
        tools = plan.tools.tools.items() if plan.tools and plan.calls else ()
        arguments = {tool.name: self._arguments(tool, f"tools[{index}]") for index, tool in tools}
        with _naming(constraint.field if constraint and not arguments else "tools"):
            with contextlib.suppress(Unfit, RecursionError):
                return self._reply(body, plan, arguments)
            # Rarely, a tool's grammar fails though its schema compiles, or all of them are too large together.
            arguments = {
                name: one if self._works(plan, name, one) else _ANY_ARGUMENTS for name, one in arguments.items()
            }
            with contextlib.suppress(Unfit):
                return self._reply(body, plan, arguments)
            return self._reply(body, plan, dict.fromkeys(arguments, _ANY_ARGUMENTS))

    def _reply(self, body: Part | None, plan: ReplyPlan, arguments: dict[str, _Arguments]) -> Enforcement:
        rules, calls = Rules(plan.format.markers), plan.calls
        tools = {name: ArgumentGrammar(rules, calls, one.schema) for name, one in arguments.items() if calls}
        lark = ReplyGrammar(rules, plan, {name: one.rule for name, one in tools.items()}, "@body" if body else None)
        parts = [{"lark_grammar": lark.write()}, *([body | {"name": "body"}] if body else [])]
        self._check(parts)
        unenforced = {name: sorted({*arguments[name].unenforced, *one.unenforced}) for name, one in tools.items()}
        return Enforcement(
            _spec(parts, self._budget(plan)),
            {name: keywords for name, keywords in unenforced.items() if keywords},
            {name: one.types for name, one in tools.items() if one.types},
        )

    def _works(self, plan: ReplyPlan, name: str, arguments: _Arguments) -> bool:
        try:
            return bool(self._reply(None, plan, {name: arguments}))
        except (Unfit, RecursionError):
            return False

    def _arguments(self, tool: Tool, field: str) -> _Arguments:
        """A schema that is malformed is refused. Any other is enforced as far as it can be."""
        with _naming(f"{field}.parameters"):
            schema, unenforced = as_arguments(parse_schema(tool.parameters or {"properties": {}})), []
        if tool.grammar:
            with _naming(f"{field}.format"):
                self._check([_body(tool.grammar)])
            try:
                regex = regex_of_lark(tool.grammar.value) if tool.grammar.kind == "lark" else tool.grammar.value
                schema.setdefault("properties", {})["input"] = {"type": "string", "pattern": f"^(?:{regex})$"}
            except Unfit:
                unenforced.append("grammar")
        with _naming(f"{field}.parameters"):
            loosened, dropped = loosen_schema(schema)
            if LLMatcher.validate_grammar(json.dumps({"grammars": [{"json_schema": loosened}]})):
                _check_meta_schema(loosened)
                return _ANY_ARGUMENTS
        return _Arguments(loosened, unenforced + [entry.partition(" ")[0] for entry in dropped])

    def _budget(self, plan: ReplyPlan | None) -> ThinkingBudget | None:
        if plan is None or plan.budget is None or plan.format.thinking is None:
            return None
        markers, thinking = plan.format.markers, plan.format.thinking

        def tokens(text: str) -> tuple[int, ...]:
            pieces = STAND_IN.split(markers.bind(text))
            spell = self.vocabulary.tokenize_str
            return tuple(
                token
                for at, piece in enumerate(pieces)
                for token in ([markers.token(piece)] if at % 2 else spell(piece))
            )

        is_open, repeats = plan.stage is Stage.THOUGHT, bool(plan.format.answer)
        return ThinkingBudget(plan.budget, tokens(thinking.open), tokens(thinking.close), is_open, repeats)

    def _check(self, parts: list[Part]) -> None:
        matcher = new_matcher(self.vocabulary, _spec(parts).source)
        warnings = matcher.get_grammar_warnings()  # each is something that would be ignored
        if len(matcher.compute_ff_bytes()) > MAX_FORCED_BYTES:
            raise Unfit(f"forces more than {MAX_FORCED_BYTES} bytes in a row")
        matcher.compute_bitmask()
        if not matcher.is_error() and not warnings:
            return
        if "json_schema" in parts[0]:
            _check_meta_schema(parts[0]["json_schema"])
        raise Unfit(f"cannot be enforced: {_reason(matcher.get_error() or warnings[0])}")


def _spec(parts: list[Part], budget: ThinkingBudget | None = None) -> GrammarSpec:
    return GrammarSpec(json.dumps({"grammars": parts}), budget)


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
