"""The grammar and the parser agree, and the parser does not care how a reply is cut."""

import itertools
import json
import random

import jsonschema
import pytest

from kserve_llm.service.request import Tool
from kserve_llm.service.text.formats.plan import Stage
from kserve_llm.service.text.formats.reader import ReplyReader
from tests.support.text.formats import FAMILIES, bytewise, encode, joined, read, tokens_of, tool

TREE = {"type": "object", "properties": {"leaf": {"enum": [1, "a", None]}, "more": {"$ref": "#/$defs/tree"}}}
TOOLS = [
    tool("get", ["text", "n"], text="string", n={"type": "integer", "minimum": 3}, on="boolean"),
    tool("get:all", unit={"enum": ["c", "null", None]}, note=["string", "null"], code={"pattern": "^[a-c]+$|7"}),
    tool("put", ["rows"], rows={"type": "array", "items": {"type": "string", "maxLength": 3}, "maxItems": 2}, what={}),
    Tool("tree", parameters={"properties": {"at": {"$ref": "#/$defs/tree"}}, "$defs": {"tree": TREE}}),
    Tool("ping"),
]
SCHEMAS = {one.name: one.parameters or {"const": {}} for one in TOOLS}
CALLS = [
    ("get", {"n": 24, "text": 'San "Jo"\\\nsé 🦊 }</tool', "on": True}),
    ("put", {"rows": ["a", ""], "what": {"k": [1.5, None, {}]}}),
    ("get:all", {"note": None, "unit": "c"}),
    ("ping", {}),
]
CONSTRAINTS = {
    None: (None, lambda text: True),
    "json": ({"type": "array"}, lambda text: isinstance(json.loads(text), list)),
    "regex": (r"(?s:.{9,20})", lambda text: 9 <= len(text) <= 20),
}


def phrases(plan):
    """Pieces of the format's own replies, and pieces that nearly are."""
    row = plan.format
    own = [row.thinking.open, row.thinking.close, *row.answer, *(row.calls.write([call]) for call in CALLS)]
    closers = [closing for _, closing in row.calls.arguments.quotes]
    halves = [text[: len(text) * part // 4] for text in own for part in (1, 2)]
    return [
        *own,
        *own,
        *closers * 4,
        row.thinking.close,
        *halves,
        "\n",
        "\n\n",
        " ",
        '\\"',
        "\\",
        "}",
        "{",
        "'",
        ")",
        "🦊",
    ]


@pytest.mark.parametrize("name", FAMILIES)
def test_whatever_the_grammar_admits_is_read_as_valid(format_kit, name):
    kit, rng, seen = format_kit, random.Random(0), set()
    scripts = [encode(kit, phrase) for phrase in phrases(kit.plan(name))]
    for stage, kind, choice in itertools.product(Stage, CONSTRAINTS, ["none", "auto", "required"]):
        if (choice == "none" and not kind) or (choice == "required" and kind):
            continue
        plan = kit.plan(name, stage, tools=TOOLS, tool_choice=choice, parallel_tool_calls=rng.random() < 0.7)
        value, is_valid = CONSTRAINTS[kind]
        enforcement = kit.enforcement(kind, value, plan)
        for ids in filter(None, [kit.wander(enforcement.grammar, rng, scripts) for _ in range(2)]):
            reader, text = ReplyReader(plan, bool(kind), enforcement.types), (stage, kind, choice, kit.text(ids))
            result = read(reader, tokens_of(kit, ids))
            assert reader.called_tools == bool(result.calls), text
            assert len(result.calls) <= 1 or plan.tools.parallel, text
            for called, arguments in result.parsed:
                assert jsonschema.Draft202012Validator(SCHEMAS[called]).is_valid(arguments), text
            if choice == "required":
                assert result.calls, text
                assert not result.content, text
            elif result.content or not result.calls:
                assert is_valid(result.content), text
            seen |= {"calls" if result.calls else "text", "thought" if result.reasoning else "none"}
    assert seen == {"calls", "text", "thought", "none"}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_reply_reads_the_same_wherever_it_is_cut(format_kit, name):
    kit, rng = format_kit, random.Random(0)
    plan = kit.plan(name, tools=TOOLS)
    types, row = kit.enforcement(plan=plan).types, plan.format
    calls = CALLS if row.calls.again is not None else CALLS[:1]
    text = "Sure." if not row.answer else f"{row.answer[-1]}Sure.{row.thinking.close}"
    ids = encode(kit, f"{row.thinking.open}\nHmm é.\n{row.thinking.close}{text}{row.calls.write(calls)}")
    tokens = tokens_of(kit, bytewise(kit, ids))
    whole = read(ReplyReader(plan, types=types), joined(plan, tokens))
    assert (whole.content, whole.reasoning, whole.parsed) == ("Sure.", "Hmm é.", calls)
    assert read(ReplyReader(plan, types=types), tokens) == whole
    for cut in range(len(tokens)):
        assert read(ReplyReader(plan, types=types), joined(plan, tokens, {cut})) == whole

    words = phrases(plan)
    for _ in range(20):  # what no grammar would admit, too
        plan = kit.plan(
            name, rng.choice(list(Stage)), tools=TOOLS, tool_choice=rng.choice(["none", "auto", "required"])
        )
        text, constrained = "".join(rng.choices(words, k=rng.randrange(8))), rng.random() < 0.3
        tokens = tokens_of(kit, bytewise(kit, encode(kit, text)))
        splits = tokens, joined(plan, tokens), joined(plan, tokens, set(rng.choices(range(300), k=30)))
        first, *others = (read(ReplyReader(plan, constrained, types), split) for split in splits)
        assert others == [first, first], (plan.stage, text)
