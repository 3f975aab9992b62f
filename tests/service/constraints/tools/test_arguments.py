"""What a tool's schema does to its calls, in each notation."""

import itertools
import json
import random

import pytest

from kserve_llm.errors import InvalidRequest
from kserve_llm.service.constraints.schema import as_arguments, parse_schema
from kserve_llm.service.constraints.tools.check import misfit
from kserve_llm.service.request import Constraint, Tool
from kserve_llm.service.text.formats.reader import ReplyReader
from tests.support.shared import shared_file
from tests.support.text.formats import encode, read, tokens_of, tool

NOTATIONS = pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "glm", "gemma4", "lfm2"])
PATCH = """
start: "*** Begin" LF hunk+ "*** End" LF?  // as coding agents send it
hunk: "Add " NAME LF line~1..2
    | "Drop "i NAME LF -> drop
line: ("+" | "-") /(.*)/ LF
NAME: ("a".."z" | "/")+
%import common.LF
"""


@pytest.fixture
def kit(kits):
    return kits["added"]


class Caller:
    """Calls one tool in one format."""

    def __init__(self, kit, name, offered):
        self.kit, self.plan = kit, kit.plan(name, tools=[offered], tool_choice=offered)
        self.enforcement = kit.enforcement(plan=self.plan)
        self.unenforced = self.enforcement.unenforced.get(offered.name, [])

    def written(self, arguments):
        return self.plan.calls.write([("f", arguments)])

    def admits(self, arguments):
        """Whatever is admitted must also come through unchanged."""
        ids = encode(self.kit, arguments if isinstance(arguments, str) else self.written(arguments))
        if not self.kit.accepts(self.enforcement.grammar, ids):
            return False
        ((_, self.parsed),) = read(
            ReplyReader(self.plan, types=self.enforcement.types), tokens_of(self.kit, ids)
        ).parsed
        assert isinstance(arguments, str) or self.parsed == arguments
        return True


@NOTATIONS
def test_arguments_come_in_any_order_and_each_required_one_once(kit, name):
    inner = tool("", ["x"], x="integer", y="integer").parameters
    caller = Caller(kit, name, tool("f", ["a", "b"], a="integer", b="integer", c=inner))
    for order in itertools.permutations([("a", 1), ("b", 2), ("c", {"y": 1, "x": 2})]):
        assert caller.admits(dict(order))
    for wrong in ({"a": 1}, {"b": 1, "c": {"x": 1}}, {"a": 1, "b": 2, "c": {"y": 1}}, {"a": 1, "b": 2, "d": 3}):
        assert not caller.admits(wrong)
    assert not caller.admits(caller.written({"a": 1, "b": 2, "Q": 3}).replace("Q", "a"))
    assert caller.unenforced == []


@pytest.mark.parametrize(("required", "unenforced"), [(3, []), (64, []), (90, ["required"])])
def test_many_properties_make_a_small_grammar(kit, required, unenforced):
    names = [f"p{number}" for number in range(100)]
    caller = Caller(kit, "hermes", tool("f", names[:required], **dict.fromkeys(names, "integer")))
    assert len(caller.enforcement.grammar.source) < 200 * len(names)
    assert caller.unenforced == unenforced
    assert caller.admits(dict.fromkeys(reversed(names), 1))
    for missing in (names[0], names[required - 1]):
        assert not caller.admits({name: 1 for name in names if name != missing})


@NOTATIONS
@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "string"}, ["24", "", "\n a\n", "null", "<p>", "x</parameter>y", "é\\n'"], []),
        ({"type": "string", "minLength": 2, "maxLength": 10**5}, ["ab", "a\n", "a line\n" * 300], ["", "a"]),
        ({"type": ["integer", "null"], "maximum": 5}, [5, None], [6, "a"]),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, ["24", None, "a" * 50], []),
        ({}, [24, "a", [1, {"b c": None}], True, "[a"], []),
        ({"enum": ["a", "ab", 3, [1], {"k": False}]}, ["a", "ab", 3, [1], {"k": False}], ["b", 4, [], {"k": True}]),
        ({"type": "string", "pattern": "^a|b$", "maxLength": 3}, ["ax", "xb"], ["xa", "axxx"]),
        ({"type": "string", "format": "date"}, ["2024-02-29"], ["2023-02-29"]),
        (
            {"type": "array", "prefixItems": [{"const": 1}], "items": {"const": 2}, "minItems": 2},
            [[1, 2, 2]],
            [[1], [2, 2]],
        ),
        (
            {"type": "object", "additionalProperties": {"type": "integer"}, "maxProperties": 1},
            [{}, {"a": 1}],
            [{"a": 1, "b": 2}],
        ),
        ({"type": "object", "patternProperties": {"^n": {"type": "integer"}}}, [{"n1": 1}], [{"n1": True}]),
        ({"type": "object", "properties": {"a:b": {"const": 1}, "c": False}}, [{"d": 2}], [{"c": 1}]),
        (
            {"allOf": [tool("", ["a"], a="integer").parameters, tool("", ["b"], a={"minimum": 2}, b={}).parameters]},
            [{"b": 1, "a": 2}],
            [{"b": 1, "a": 1}, {"a": 2}],
        ),
    ],
)
def test_values(kit, name, schema, valid, invalid):
    caller = Caller(kit, name, tool("f", ["v"], v=schema))
    assert [value for value in valid if not caller.admits({"v": value})] == []
    assert [value for value in invalid if caller.admits({"v": value})] == []


def test_a_long_bound_is_not_counted_where_the_closing_quote_is_spelled_out(kit):
    offered = tool("f", v={"type": "string", "maxLength": 10**5})
    assert [Caller(kit, name, offered).unenforced for name in ("qwen3_coder", "glm")] == [["maxLength"], []]


def test_escapes(kit):
    opened = Tool("f", parameters={"properties": {"age": {"type": "integer"}}, "additionalProperties": True})
    caller = Caller(kit, "hermes", opened)
    assert not caller.admits(caller.written(r'{"\u0061ge": "old"}'))
    assert caller.admits(caller.written(r'{"city": "Malm\u00f6"}'))
    assert caller.parsed == {"city": "Malmö"}
    caller = Caller(kit, "lfm2", tool("f", a="string", b={}))
    assert caller.admits(caller.written(r"""a='it\'s \x41\u00f6\U0001f98a\n\d', b={'k': [True, null]})"""))
    assert caller.parsed == {"a": "it's Aö🦊\n\\d", "b": {"k": [True, None]}}


@NOTATIONS
def test_what_cannot_be_enforced_is_named_and_the_rest_is_enforced(kit, name):
    ids = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    to = {"type": "string", "pattern": r"^(?!\.)[a-z.]+$"}
    offered = tool("f", ids=ids, to=to, far={"$ref": "http://127.0.0.1:9/schema.json"})
    caller = Caller(kit, name, offered)
    assert caller.unenforced == ["$ref", "pattern", "uniqueItems"]
    assert caller.admits({"ids": [1, 1], "to": ".a", "far": 1})
    assert not caller.admits({"ids": ["a"]})
    assert not caller.admits({"to": "A"})
    assert misfit(offered, '{"ids": [1, 2], "to": "a.", "far": 1}') == ""
    assert misfit(offered, '{"ids": [1, 1], "far": 1}') == "`uniqueItems` fails at '$.ids'"
    assert misfit(offered, '{"to": ".a"}') == "`pattern` fails at '$.to'"


def test_a_tool_that_has_no_grammar_takes_any_arguments_and_spoils_no_other(kit):
    impossible = tool("f", ["a"], a={"enum": []})
    endless = Tool("g", parameters={"properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"$ref": "#/$defs/a"}}})
    found = kit.enforcement(plan=kit.plan(tools=[impossible, endless, tool("h", a="integer")])).unenforced
    assert found.keys() == {"f", "g"}


@pytest.mark.parametrize(
    ("parameters", "reason"),
    [
        ({"type": "string"}, "must describe an object"),
        ({"abc": 1}, "abc"),
        ({"properties": {"a": {"type": "x"}}}, "valid"),
    ],
)
def test_a_malformed_tool_is_named(kit, parameters, reason):
    with pytest.raises(InvalidRequest, match=reason) as caught:
        kit.spec(plan=kit.plan(tools=[Tool("good"), Tool("bad", parameters=parameters)]))
    assert caught.value.field == "tools[1].parameters"


@NOTATIONS
def test_a_custom_tools_input_follows_its_grammar(kit, name):
    def custom(kind, value):
        parameters = tool("f", ["input"], input="string").parameters
        return Caller(kit, name, Tool("f", parameters=parameters, grammar=Constraint(kind, value)))

    caller = custom("lark", PATCH)
    assert caller.unenforced == []
    assert caller.admits({"input": '*** Begin\nAdd a/b\n+say "é"\n-\ndROP c\n*** End'})
    for wrong in ("*** Begin\n*** End", "*** Begin\nAdd a\n+\n+\n+\n*** End", "*** Begin\nAdd A\n+\n*** End"):
        assert not caller.admits({"input": wrong})
    assert [custom("regex", r"\d+|x").admits({"input": text}) for text in ("12", "x", "1x")] == [True, True, False]
    assert custom("lark", 'start: "(" start ")" | "x"').unenforced == ["grammar"]
    with pytest.raises(InvalidRequest, match=r"tools\[0\].format"):
        custom("lark", "start: missing")


@pytest.mark.parametrize("name", ["hermes", "glm"])
def test_a_key_may_hold_a_backslash(kit, name):
    names = {"type": "object", "additionalProperties": True}
    beside = names | {"properties": {"a\\b": {"type": "integer"}}}
    caller = Caller(kit, name, tool("f", [], names=names, beside=beside))
    assert caller.admits({"names": {"Vendor\\Namespace\\": "src\\"}})
    assert caller.admits({"beside": {"a\\b": 1}})
    assert not caller.admits({"beside": {"a\\b": "text"}})


def shuffled(value, rng):
    if isinstance(value, dict):
        return {key: shuffled(value[key], rng) for key in rng.sample(list(value), len(value))}
    return [shuffled(item, rng) for item in value] if isinstance(value, list) else value


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hermes", "gemma4"])
def test_real_schemas_as_tools_with_their_keys_shuffled(kit, name):
    rng, rejected, accepted, valid = random.Random(0), [], [], 0
    for case in map(json.loads, shared_file("data/schemas.jsonl").read_text().splitlines()):
        offered = Tool("f", parameters=case["schema"])
        try:
            caller = Caller(kit, name, offered)
        except InvalidRequest as error:
            assert "must describe an object" in error.message or "constrains nothing" in error.message  # noqa: PT017
            continue
        closed = Tool("f", parameters=as_arguments(parse_schema(case["schema"])))  # it takes only what it lists
        for value in filter(lambda one: not misfit(closed, json.dumps(one)), case["valid"]):
            valid += 1
            rejected += [case["name"]] * (not caller.admits(shuffled(value, rng)))
        for value in filter(lambda one: isinstance(one, dict), case["invalid"]):
            if caller.admits(value):
                accepted += [case["name"]] * (not (caller.unenforced and misfit(offered, json.dumps(value))))
    assert valid > 380
    assert (accepted, rejected) == ([], [])
