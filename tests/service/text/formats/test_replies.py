"""Replies as each family writes them: what the grammar admits, and what the parser makes of it."""

import re

import pytest

from kserve_llm.service.request import Chat, Message, Token, Tool
from kserve_llm.service.text.formats.plan import Stage, plan_reply
from kserve_llm.service.text.formats.reader import ReplyReader
from tests.support.text.formats import FAMILIES, Read, encode, enforced_and_read, read, tokens_of, tool

TOOLS = [tool("get", ["text"], text="string", n="integer"), tool("get_all", on=["boolean", "null"]), Tool("ping")]
GET, PING = ("get", {"text": "}</a>", "n": 2}), ("ping", {})
# Each is GET and then PING, or GET alone where a reply has room for one call.
WRITTEN = [
    (
        "hermes",
        '<tool_call>\n{"name": "get", "arguments": {"text": "}</a>", "n": 2}}\n</tool_call>\n'
        '<tool_call>{"name":"ping","arguments":{}}</tool_call>\n',
    ),
    ("llama3", '{"name": "get", "parameters": {"text": "}</a>", "n": 2}}; {"name": "ping", "parameters": {}}'),
    (
        "llama3",
        '<|python_tag|>{"type": "function", "name": "get", "parameters": {\n  "n": 2,\n  "text": "}</a>"\n}};'
        '{"name":"ping","parameters":{}}',
    ),
    (
        "mistral",
        '[TOOL_CALLS] [{"name": "get", "arguments": {"text": "}</a>", "n": 2}, "id": "a1b2c3d4e"}, '
        '{"name": "ping", "arguments": {}}]',
    ),
    ("mistral_v11", '[TOOL_CALLS]get[ARGS]{"text": "}</a>", "n": 2}[TOOL_CALLS]ping[CALL_ID]a1b2c3d4e[ARGS]{}'),
    (
        "qwen3_coder",
        "<tool_call>\n<function=get>\n<parameter=text>\n}</a>\n</parameter>\n<parameter=n>2</parameter>\n</function>\n"
        "</tool_call>\n<tool_call><function=ping></function></tool_call>",
    ),
    (
        "glm",
        "<tool_call>get\n<arg_key>text</arg_key>\n<arg_value>}</a></arg_value><arg_key>n</arg_key><arg_value>2"
        "</arg_value>\n</tool_call><tool_call>ping</tool_call>",
    ),
    (
        "deepseek_v3",
        '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get\n```json\n{"text": "}</a>", "n": 2}\n```'
        "<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>ping\n```json\n{}\n```<｜tool▁call▁end｜>"
        "<｜tool▁calls▁end｜>",
    ),
    (
        "deepseek_v31",
        '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>get<｜tool▁sep｜>{"text": "}</a>", "n": 2}<｜tool▁call▁end｜>'
        "<｜tool▁call▁begin｜>ping<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "kimi_k2",
        '<|tool_calls_section_begin|><|tool_call_begin|>functions.get:7<|tool_call_argument_begin|>{"text": "}</a>", '
        '"n": 2}<|tool_call_end|><|tool_call_begin|>functions.ping:8<|tool_call_argument_begin|>{}<|tool_call_end|>'
        "<|tool_calls_section_end|>",
    ),
    (
        "qwen3_coder",
        "<tool_call>\n<function=get>\n<parameter=text>}</a>\n</parameter>\n<parameter=n>2\n</parameter>\n</function>\n"
        "</tool_call>\n<tool_call>\n<function=ping>\n</function>\n</tool_call>",
    ),
    ("gemma4", '<|tool_call>call:get{n:2,text:<|"|>}</a><|"|>}<tool_call|><|tool_call>call:ping{}<tool_call|>'),
    ("lfm2", "<|tool_call_start|>[get(text='}</a>', n=2), ping()]<|tool_call_end|>"),
    ("harmony", '<|channel|>commentary to=functions.get <|constrain|>json<|message|>{"text":"}</a>","n":2}'),
    ("harmony", ' to=functions.get<|channel|>commentary json<|message|>{"text": "}</a>", "n": 2}'),
]
SOME = [name for name in FAMILIES if name != "harmony"]  # whose replies are not a series of messages


def answer(plan, text):
    return "".join(plan.format.answer[:1]) + text


def thought(plan, text):
    return plan.format.thinking.open + text + plan.format.thinking.close


@pytest.mark.parametrize(("name", "text"), WRITTEN)
def test_each_family_is_read_and_enforced_in_auto_too(format_kit, name, text):
    kit, calls = format_kit, [GET] if name == "harmony" else [GET, PING]
    plan, required = kit.plan(name, tools=TOOLS), kit.plan(name, tools=TOOLS, tool_choice="required")
    for each in (plan, required):
        result = enforced_and_read(kit, each, text)
        assert (result.content, result.reasoning, result.parsed) == ("", "", calls)
    assert enforced_and_read(kit, plan, answer(plan, "No call is needed.")) == Read("No call is needed.")
    assert enforced_and_read(kit, required, answer(plan, "No call is needed.")) is None
    wrong = [re.sub(r"\btext\b", "other", text), text[: text.index("</a>")], text + "more"]
    for each in [*wrong, *([text.replace("ping", "pong")] if PING in calls else [])]:
        assert enforced_and_read(kit, plan, each) is None
    single = kit.plan(name, tools=TOOLS, parallel_tool_calls=False)
    assert (enforced_and_read(kit, single, text) is None) == (PING in calls)


@pytest.mark.parametrize("name", FAMILIES)
def test_arguments_stream_and_a_cut_call_is_not_whole(format_kits, name):
    kit, text = format_kits["special"], "a long text " * 5
    plan = kit.plan(name, tools=TOOLS)
    written = plan.format.calls.write([("get", {"text": text + "END"})])
    reader = ReplyReader(plan, types=kit.enforcement(plan=plan).types)
    assert not reader.unfinished
    tokens = tokens_of(kit, encode(kit, written.partition("END")[0]))
    deltas = [delta for token in tokens for delta in reader.read(token, True, False).deltas]
    assert re.fullmatch(r"call_\w+", deltas[0].id)
    assert (deltas[0].name, "".join(delta.arguments for delta in deltas)) == ("get", f'{{"text": "{text}')
    assert len(deltas) > 20
    assert reader.unfinished
    assert not reader.called_tools


@pytest.mark.parametrize("name", FAMILIES)
def test_the_constraint_starts_after_the_thought(format_kit, name):
    kit, plan = format_kit, format_kit.plan(name)
    for padding in ("", "\n", "\n\n"):
        text = thought(plan, "\nperhaps no\n") + padding + answer(plan, "yes")
        assert enforced_and_read(kit, plan, text, "choice", ["yes"]) == Read("yes", "perhaps no")
    assert enforced_and_read(kit, plan, answer(plan, "yes"), "choice", ["yes"]) == Read("yes")
    assert enforced_and_read(kit, plan, thought(plan, "yes") + answer(plan, "no"), "choice", ["yes"]) is None
    assert enforced_and_read(kit, kit.plan(name, Stage.THOUGHT), "yes", "choice", ["yes"]) is None


@pytest.mark.parametrize("name", SOME)
def test_a_call_counts_if_it_ends_the_thought(format_kits, name):
    kit = format_kits["special"]
    for choice in ("auto", "required"):
        plan = kit.plan(name, Stage.THOUGHT, tools=TOOLS, tool_choice=choice)
        close, get, ping = plan.format.thinking.close, plan.calls.write([GET]), plan.calls.write([PING])
        cases = [
            (get, [GET]),
            (f"{get}\n{close}", [GET]),
            (get + close + ping, [GET, PING]),
            (get + close + get, [GET]),
        ]
        for text, calls in cases:
            result = enforced_and_read(kit, plan, f"Hmm.\n{text}")
            assert (result.reasoning, result.parsed) == ("Hmm.", calls)
    plan = kit.plan(name, Stage.THOUGHT, tools=TOOLS)
    for musing in (f"I could write {get} but no.", f"The tag {plan.calls.opener} is not needed."):
        assert enforced_and_read(kit, plan, f"{musing}{close}Four.") == Read("Four.", musing)
    assert enforced_and_read(kit, plan, get.replace("2", "x") + close) is None


@pytest.mark.parametrize("text", ['{"name": "demo-app"}', '{"name": "get", "version": 1}', 'Say {"name": "get", "p'])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_json_answer_is_no_call(format_kits, name, text):
    plan = format_kits["special"].plan(name, tools=TOOLS)
    assert enforced_and_read(format_kits["special"], plan, answer(plan, text)) == Read(text)


def test_beside_a_constraint_only_a_marker_starts_a_call(format_kits):
    kit, call = format_kits["special"], '{"name": "ping", "parameters": {}}'
    plan = kit.plan("llama3", tools=TOOLS)
    assert enforced_and_read(kit, plan, call, "json_object") == Read(call)
    assert enforced_and_read(kit, plan, f"<|python_tag|>{call}", "json_object").parsed == [PING]


def test_a_marker_that_has_a_token_is_text_when_it_is_spelled_out(format_kits):
    kit, call = format_kits["added"], '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>'
    plan = kit.plan(tools=TOOLS)
    spelled = [kit.id("<think>"), *kit.spell("a </think> b"), kit.id("</think>"), *kit.spell(call)]
    assert enforced_and_read(kit, plan, spelled) == Read(call, "a </think> b")
    assert enforced_and_read(kit, plan, f"<think>\nhm\n</think>\n\nSure.\n\n{call}") == (
        "Sure.",
        "hm",
        [("ping", "{}")],
    )


def test_harmony_has_preambles_and_several_thoughts(format_kits):
    kit = format_kits["special"]
    plan = kit.plan("harmony", tools=TOOLS)
    preamble = f"<|channel|>commentary<|message|>On it.{plan.format.thinking.close}"
    text = thought(plan, "One.") + thought(plan, "Two.") + preamble + plan.calls.write([PING])
    assert enforced_and_read(kit, plan, text) == ("On it.", "One.Two.", [("ping", "{}")])


def test_what_only_looked_like_a_marker_is_flushed(format_kits):
    for text in ("a\n<tool_ca", "<thi"):
        reader = ReplyReader(format_kits["text"].plan(tools=TOOLS))
        assert read(reader, [Token(0, text, None, False, b"")]) == Read(text)


@pytest.mark.parametrize(
    ("name", "prompt", "continued", "stage"),
    [
        ("hermes", "user: <think> assistant:", None, Stage.START),
        ("hermes", "assistant: <think>\n", None, Stage.THOUGHT),
        ("hermes", "assistant: <think></think>", None, Stage.AFTER_THOUGHT),
        ("hermes", "assistant: <think>\n\n</think>\n\n", None, Stage.ANSWER),
        ("hermes", "assistant: <think>\nI add", Message("assistant", "<think>\nI add"), Stage.THOUGHT),
        ("hermes", "assistant: <think>\nI add", Message("assistant", reasoning="I add"), Stage.THOUGHT),
        ("hermes", "assistant: It is", Message("assistant", "It is", reasoning="I add"), Stage.ANSWER),
        ("gemma4", "<|channel>thought\n", None, Stage.THOUGHT),
        ("harmony", "<|channel|>final<|message|>", Message("assistant"), Stage.ANSWER),
    ],
)
def test_the_end_of_the_prompt_tells_where_the_reply_starts(format_kits, name, prompt, continued, stage):
    chat = Chat(messages=[continued or Message("user", "a")], continue_final_message=bool(continued))
    assert plan_reply(chat, format_kits["text"].plan(name).format, None, prompt).stage is stage
