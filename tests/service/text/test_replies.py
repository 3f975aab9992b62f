"""The grammar and the reader agree: whatever the one admits, the other reads as valid calls or valid text."""

import itertools
import json
import random
import re

import jsonschema
import pytest

from kserve_llm.errors import InvalidRequest
from kserve_llm.service.request import Tool
from kserve_llm.service.text import tools
from kserve_llm.service.text.reply import Reasoning, ReplyReader, reasoning_of
from kserve_llm.service.text.tools import ToolPlan
from tests.support.grammars import MARKERS

FORMATS = {name: getattr(tools, name) for name in ("HERMES", "LLAMA", "MISTRAL", "MISTRAL_SPACED", "MISTRAL_ARGS")}
SCHEMAS = {
    "get": {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]},
    "get_all": {"properties": {"at": {"$ref": "#/$defs/at"}}, "$defs": {"at": {"type": "object", "maxProperties": 1}}},
    "ping": None,
}
TOOLS = dict(enumerate(Tool(name, parameters=schema) for name, schema in SCHEMAS.items()))
PHRASES = [*MARKERS, *MARKERS, "\n", "\n\n", '{"name": "', '\\"', "\\\\", "}", "{", "<tool", "</thi", "🦊"]
CONSTRAINTS = {
    None: (None, lambda text: True),
    "json": ({"type": "array"}, lambda text: isinstance(json.loads(text), list)),
    "regex": (r"(?s:.{9,20})", lambda text: 9 <= len(text) <= 20),
}


def plan_for(form=tools.HERMES, required=False, parallel=True):
    return ToolPlan(form, TOOLS, required, parallel)


def read(pieces, plan=None, reasoning=Reasoning.NONE, constrained=False):
    reader = ReplyReader(plan, reasoning, constrained)
    content, thought, calls, ids = "", "", [], set()
    for index, piece in enumerate(pieces, 1):
        text, more, deltas = reader.feed(piece, index == len(pieces))
        content, thought = content + text, thought + more
        for delta in deltas:
            assert (delta.id is not None) == (delta.name is not None) == (delta.index == len(calls))
            if delta.id:
                calls.append([delta.name, ""])
                ids.add(delta.id)
            calls[delta.index][1] += delta.arguments
    assert len(ids) == len(calls)
    return content, thought, calls, reader.called_tools, reader.constrained


def splits(text, rng):
    yield [*text, ""]
    for _ in range(3):
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(8)))
        yield [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]


@pytest.mark.parametrize("markers", ["text", "added", "special"])
@pytest.mark.parametrize("form", [None, *FORMATS])
def test_whatever_the_grammar_admits_is_read_as_valid(kits, form, markers):
    kit, rng, seen = kits[markers], random.Random(0), set()
    for reasoning, kind, required in itertools.product(Reasoning, CONSTRAINTS, [False, True]):
        plan = plan_for(FORMATS[form], required, parallel=rng.random() < 0.7) if form else None
        if not plan and not kind:
            continue
        value, is_valid = CONSTRAINTS[kind]
        spec = kit.spec(kind, value, plan, reasoning)
        for tokens in filter(None, [kit.wander(spec, rng, PHRASES, limit=250) for _ in range(6)]):
            text = kit.text(tokens)
            content, thought, calls, called, _ = read([text], plan, reasoning, constrained=bool(kind))
            assert called == bool(calls), text
            assert len(calls) <= 1 or plan.parallel, text
            for name, arguments in calls:
                jsonschema.validate(json.loads(arguments), SCHEMAS[name] or {"const": {}})
            if plan and (required or (kind and calls)):
                assert calls, text
                assert not content, text
            elif not calls:
                assert is_valid(content), text
            seen |= {"calls" if calls else "text", "thought" if thought else "none"}
    assert seen == {"text", "thought", "none"} | ({"calls"} if form else set())


@pytest.mark.parametrize("form", [None, *FORMATS])
def test_any_text_in_any_split_reads_the_same(form):
    rng, plan = random.Random(0), plan_for(FORMATS[form]) if form else None
    words = [*PHRASES, "a", " ", '"', "\\", '{"a": "}"}']
    if plan:
        form = plan.format
        words += [f"{opener}{lead}get{form.middle}{{" for opener, lead in form.openers.items()] * 4
        words += [f"}}{form.close}{form.again}ping{form.middle}{{", form.close] * 3
    for _ in range(600):
        text = "".join(rng.choices(words, k=rng.randrange(12)))
        options = plan, rng.choice(list(Reasoning)), rng.random() < 0.3
        whole = read([text], *options)
        for pieces in splits(text, rng):
            assert read(pieces, *options) == whole, pieces
        if plan is None and options[1] is Reasoning.NONE:
            assert whole[0] == text


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (
            "HERMES",
            '<tool_call>\n{"name": "get", "arguments": {"text": "}</tool_call>"}}\n</tool_call>\n'
            '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>',
        ),
        ("LLAMA", '{"name": "get", "parameters": {"text": "}</tool_call>"}}; {"name": "ping", "parameters": {}}'),
        (
            "MISTRAL",
            '[TOOL_CALLS][{"name": "get", "arguments": {"text": "}</tool_call>"}}, {"name": "ping", "arguments": {}}]',
        ),
        ("MISTRAL_ARGS", '[TOOL_CALLS]get[ARGS]{"text": "}</tool_call>"}[TOOL_CALLS]ping[ARGS]{}'),
    ],
)
def test_each_family_is_read_and_enforced_in_auto_too(kit, form, text):
    plan = plan_for(FORMATS[form])
    assert read([text], plan) == ("", "", [["get", '{"text": "}</tool_call>"}'], ["ping", "{}"]], True, False)
    spec = kit.spec(plan=plan)
    assert kit.accepts(spec, text)
    assert kit.accepts(spec, "No call is needed.")
    for wrong in (text.replace("ping", "pong"), text.replace('"text"', '"other"'), text[:40], text + "more"):
        assert not kit.accepts(spec, wrong)
    assert not kit.accepts(kit.spec(plan=plan_for(FORMATS[form], parallel=False)), text)
    assert not kit.accepts(kit.spec(plan=plan_for(FORMATS[form], required=True)), "No call is needed.")


def test_markers_that_are_tokens_are_used(kits):
    kit = kits["added"]
    call = kit.spell('\n{"name": "ping", "arguments": {}}\n')
    tokens = [kit.id("<think>"), *kit.spell("\nhm\n"), kit.id("</think>"), *kit.spell("\n\nSure.\n\n")]
    tokens += [kit.id("<tool_call>"), *call, kit.id("</tool_call>")]
    assert kit.accepts(kit.spec(plan=plan_for(), reasoning=Reasoning.POSSIBLE), tokens)
    assert read([kit.text(tokens)], plan_for(), Reasoning.POSSIBLE) == ("Sure.", "hm", [["ping", "{}"]], True, False)


def test_the_constraint_starts_after_the_thought(kit):
    spec = kit.spec("choice", ["yes"], reasoning=Reasoning.OPEN)
    assert kit.accepts(spec, "perhaps no\n</think>\n\nyes")
    assert not kit.accepts(spec, "perhaps no\n</think>\n\nno")
    assert not kit.accepts(spec, "yes")
    assert kit.accepts(kit.spec("choice", ["yes"], reasoning=Reasoning.POSSIBLE), "yes")


def test_arguments_stream_and_a_cut_call_is_not_whole():
    reader = ReplyReader(plan_for(), Reasoning.NONE, False)
    assert reader.feed("Let me look.\n<tool", False) == ("Let me look.", "", [])
    assert not reader.constrained
    (first,) = reader.feed('_call>\n{"name": "get", "arguments": {"te', False)[2]
    assert (first.index, first.name, first.arguments) == (0, "get", '{"te')
    assert re.fullmatch(r"call_\w+", first.id)
    assert reader.feed('xt": "', True)[2] == [(0, 'xt": "', None, None)]
    assert reader.constrained
    assert not reader.called_tools


def test_what_only_looked_like_a_marker_is_flushed():
    assert read(["a\n<tool_ca", ""], plan_for())[0] == "a\n<tool_ca"
    assert read(["<thi", ""], reasoning=Reasoning.POSSIBLE)[0] == "<thi"
    assert read(['Say {"name": "x"}'], plan_for(tools.LLAMA))[0] == 'Say {"name": "x"}'
    assert read(['{"name": "x"}'], plan_for(tools.LLAMA), constrained=True)[0] == '{"name": "x"}'


def test_reasoning_is_told_from_the_template_and_the_end_of_the_prompt():
    assert reasoning_of("{{ x }}", "<think>") is reasoning_of(None, "<think>") is Reasoning.NONE
    assert reasoning_of("<think>", "user: <think> assistant:") is Reasoning.POSSIBLE
    assert reasoning_of("<think>", "assistant: <think>\n") is Reasoning.OPEN
    assert reasoning_of("<think>", "assistant: <think>\n\n</think>\n\n") is Reasoning.NONE


@pytest.mark.parametrize(
    ("parameters", "reason"),
    [({"type": "string"}, "must describe an object"), ({"abc": 1}, "abc"), ({"not": {"required": ["a"]}}, "`not`")],
)
def test_a_bad_tool_is_named(kit, parameters, reason):
    with pytest.raises(InvalidRequest, match=reason) as caught:
        kit.spec(plan=ToolPlan(tools.HERMES, TOOLS | {3: Tool("bad", parameters=parameters)}, False, True))
    assert caught.value.field == "tools[3].parameters"
