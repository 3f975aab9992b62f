"""Every chat reaches the prompt whole, under small templates with one habit each and under the model makers' own."""

import functools
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kserve_llm.errors import InvalidRequest
from kserve_llm.service.request import Message, Tool, ToolCall
from tests.support.memory import held_bytes
from tests.support.shared import shared_file
from tests.support.text.prompts import encode, prompts_for

WEATHER = Tool("weather", "Tells the weather", {"type": "object", "properties": {"city": {"type": "string"}}})
CALLS = [ToolCall(f"call_{city}", "weather", f'{{"city": "{city}"}}') for city in ("Oslo", "Köln")]
HISTORY = [
    Message("user", "Is it cold?"),
    Message("assistant", tool_calls=CALLS),
    Message("tool", "snow", tool_call_id="call_Oslo"),
    Message("tool", "rain", tool_call_id="call_Köln"),
    Message("user", "Thanks"),
]
JSON_CALL = "<tool_call>\n{{ call.function | tojson }}\n</tool_call>"


def template(check="", call=JSON_CALL, content="{{ m.content }}", tools="{{ tools | tojson if tools }}"):
    calls = "{% for call in m.tool_calls %}" + call + "{% endfor %}"
    return tools + "{% for m in messages %}" + check + "{{ m.role }}:" + content + calls + ";{% endfor %}"


def refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('Not supported') }}{% endif %}"


PLAIN = (
    "{% for m in messages %}{% if m.role in ['system', 'user', 'assistant'] %}{{ m.content }}{% endif %}{% endfor %}"
)
ALTERNATING = (
    "{% for m in messages %}" + refuse("m.role != loop.cycle('user', 'assistant')") + "{{ m.content }}{% endfor %}"
)
NINE = refuse("m.role == 'tool' and m.tool_call_id | length != 9")
WITHOUT_TOOLS = {
    "plain": PLAIN,
    "alternating": ALTERNATING,
    "parts": "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}",
}
WITH_TOOLS = {
    "hermes": template(),
    "one call": template(refuse("m.tool_calls | length > 1")),
    "nine": template(NINE, "[TOOL_CALLS][{{ call.function | tojson }}]"),
    "nine, spaced": template(NINE, "[TOOL_CALLS] [{{ call.function | tojson }}]"),
    "strings": template(NINE, "[TOOL_CALLS]{{ call.function.name + '[ARGS]' + call.function.arguments }}"),
    "named ids": template(call="<|tool_call_begin|>{{ call.id }}{{ call.function.arguments | tojson }}"),
    "named results": template(refuse("m.role == 'tool' and not m.name")),
    "calls in place of text": template(content="{{ m.content if not m.tool_calls }}"),
    "one system message": template(refuse("m.role == 'system' and not loop.first")),
    "no user after a result": template(refuse("m.role == 'user' and not loop.first and loop.previtem.role == 'tool'")),
    "no empty reply": template(refuse("m.role == 'assistant' and not m.content and not m.tool_calls")),
}
REAL = [
    "deepseekv3",
    "diffusion_gemma",
    "gemma3",
    "glm4moe",
    "gptoss",
    "idefics3",
    "llama3_1",
    "qwen3",
    "qwen3_5_think",
]
THINKING = ["diffusion_gemma", "glm4moe", "gptoss", "qwen3", "qwen3_5_think"]
SMALL = WITHOUT_TOOLS | WITH_TOOLS


@functools.cache
def load(name):
    return prompts_for(SMALL.get(name) or shared_file(f"data/templates/{name}.jinja").read_text())


def render(name, messages=HISTORY, **options):
    return encode(load(name), messages, **{"tools": [WEATHER]} | options).text


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("options", [{}, {"tool_choice": "none"}, {"tools": []}])
def test_calls_and_results_reach_the_prompt_on_every_template(name, options):
    prompt = render(name, **options)
    for text in ("Is it cold?", '{"city": "Oslo"}', '{"city": "Köln"}', "snow", "rain", "Thanks"):
        assert prompt.count(text) == 1
    assert prompt.count("Tells the weather") == (not options)
    assert ("You can call" in prompt) == ("<tool_response>" in prompt) == (not options and name in WITHOUT_TOOLS)


def chat_of(steps):
    """Messages whose every text is a numbered word, and those words."""
    messages, words = [], []

    def word():
        words.append(f"W{len(words)}W")
        return words[-1]

    for step in steps:
        if step in ("system", "user", "assistant", "tool"):
            messages.append(Message(step, word()))
        elif step == "empty":
            messages.append(Message("assistant"))
        else:
            text = word() if step == "text and call" else ""
            ids = [f"call_{len(words)}_{index}" for index in range(1 + (step == "two calls"))]
            calls = [ToolCall(id, "weather", json.dumps({"city": word()}, separators=",:")) for id in ids]
            messages.append(Message("assistant", text, reasoning="Hmm.", tool_calls=calls))
            messages += [Message("tool", word(), tool_call_id=id) for id in ids if step != "unanswered call"]
    return messages, words


STEPS = ["system", "user", "assistant", "tool", "empty", "call", "two calls", "text and call", "unanswered call"]


@pytest.mark.parametrize("name", [*SMALL, *REAL])
@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(steps=st.lists(st.sampled_from(STEPS), min_size=1, max_size=6), tools=st.sampled_from([[], [WEATHER]]))
def test_no_order_of_messages_is_refused_and_nothing_is_dropped(name, steps, tools):
    messages, words = chat_of(steps)
    prompt = render(name, messages, tools=tools)
    assert sorted(re.findall(r"W\d+W", prompt)) == sorted(words)
    assert "'thinking'" not in prompt


@pytest.mark.parametrize("name", [*SMALL, *REAL])
@pytest.mark.parametrize("last", [["call"], ["assistant", "user"], ["assistant"]])
def test_a_later_system_message_stays_in_place(name, last):
    messages, words = chat_of(["user", *last, "system", "assistant", "user"])
    assert re.findall(r"W\d+W", render(name, messages)) == words


@pytest.mark.parametrize("name", REAL)
def test_a_chat_that_the_template_takes_is_rendered_as_transformers_renders_it(name):
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Bye")]
    given = [{"role": role, "content": [{"type": "text", "text": t}] if name == "idefics3" else t} for role, t in turns]
    expected = load(name).tokenizer.apply_chat_template(given, add_generation_prompt=True)["input_ids"]
    assert encode(load(name), [Message(*turn) for turn in turns]).ids == expected


@pytest.mark.parametrize("name", REAL)
def test_any_valid_tool_is_described(name):
    odd = {
        "level": {"type": "integer", "enum": [1, 2], "default": 1},
        "any": True,
        "either": {"type": ["string", "null"]},
    }
    prompt = render(name, HISTORY[:1], tools=[Tool("undescribed"), Tool("tune", None, {"properties": odd})])
    assert all(word in prompt for word in ("undescribed", "tune", "level", "either"))


def test_a_template_that_ignores_tools_is_shown_its_own_format():
    prompt = render("deepseekv3", HISTORY[:1])
    assert "Tells the weather" in prompt
    assert "<｜tool▁sep｜>function_name" in prompt


def test_each_result_follows_its_call_where_calls_come_one_at_a_time():
    shuffled = [*HISTORY[:2], HISTORY[3], HISTORY[2]]
    assert re.findall("Oslo|Köln|snow|rain", render("one call", shuffled)) == ["Oslo", "snow", "Köln", "rain"]


def test_ids_are_what_the_template_needs():
    assert re.findall(r"functions\.weather:\d", render("named ids")) == ["functions.weather:0", "functions.weather:1"]
    prompts = prompts_for(template(NINE + "({{ m.tool_call_id }})", JSON_CALL + "({{ call.id }})"))
    calls = [ToolCall(id, "weather", "{}") for id in ("Ab3456789", "too long to be taken")]
    results = [Message("tool", tool_call_id=call.id) for call in calls]
    prompt = encode(prompts, [HISTORY[0], Message("assistant", tool_calls=calls), *results]).text
    first, second, *answered = re.findall(r"\((\w+)\)", prompt)
    assert (first, answered) == ("Ab3456789", [first, second])


def test_a_named_id_is_kept_only_if_it_fits_its_call_and_nothing_remembers_the_name():
    def rendered(name, *ids):
        calls = [ToolCall(id, name, "{}") for id in ids]
        return render("named ids", [HISTORY[0], Message("assistant", tool_calls=calls)])

    text = rendered("a:b", "functions.a:b:7", "functions.c:8", "functions.a:b:x")
    assert re.findall(r"functions\.\S+?:\w(?={)", text) == ["functions.a:b:7", "functions.a:b:1", "functions.a:b:2"]
    before = held_bytes()
    for number in range(20):
        rendered(f"{number}{'a' * 100_000}", "")
    assert held_bytes() - before < 8e6


def test_the_tool_prompt_follows_the_system_message():
    assert render("plain", [Message("system", "Be brief."), HISTORY[0]]) == (
        "Be brief.\n\nYou can call these functions:\n<tools>\n"
        '{"name": "weather", "description": "Tells the weather", "parameters": '
        '{"type": "object", "properties": {"city": {"type": "string"}}}}\n</tools>\nTo call one, write:\n<tool_call>\n'
        '{"name": "the function\'s name", "arguments": {its arguments}}\n</tool_call>\n'
        "If you need no call, or have its result, answer in plain words.Is it cold?"
    )


@pytest.mark.parametrize("name", ["hermes", *REAL])
@pytest.mark.parametrize("arguments", ['{"city": "Os', "", '"\\ud800"', "[" * 5000, "[1]"], ids=range(5))
def test_arguments_that_are_not_whole_still_render(name, arguments):
    messages = [HISTORY[0], Message("assistant", tool_calls=[ToolCall("a", "forecast", arguments)])]
    assert b"forecast" in render(name, messages).encode()


@pytest.mark.parametrize("name", ["hermes", "strings", "deepseekv3", "gptoss", "llama3_1", "qwen3"])
def test_json_arguments_keep_their_order_and_spacing(name):
    arguments = '{"z":1.50,  "city":"K\\u00f6ln"}'
    assert arguments in render(name, [HISTORY[0], Message("assistant", tool_calls=[ToolCall("a", "f", arguments)])])


def test_a_built_in_tool_of_llama_keeps_its_own_notation():
    call = Message("assistant", tool_calls=[ToolCall("a", "search", '{"query":"fox"}')])
    prompt = render("llama3_1", [HISTORY[0], call], template_kwargs={"builtin_tools": ["search"]})
    assert 'search.call(query="fox")' in prompt


@pytest.mark.parametrize(
    "content",
    [
        *("{{ m." + key + " }}{{ m.content }}" for key in ("reasoning_content", "reasoning", "thinking")),
        "{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{{ part.thinking or part.text }}{% endfor %}{% endif %}",
    ],
)
def test_earlier_thinking_comes_under_the_name_that_the_template_reads(content):
    reply = Message("assistant", "Looking.", reasoning="Hmm.", tool_calls=CALLS)
    assert (
        "assistant:Hmm.Looking.<tool_call>" in encode(prompts_for(template(content=content)), [HISTORY[0], reply]).text
    )


@pytest.mark.parametrize("name", THINKING)
def test_a_call_keeps_its_thinking_and_then_its_text(name):
    reply = Message("assistant", "Looking.", reasoning="Hmm.", tool_calls=CALLS[:1])
    prompt = render(name, [HISTORY[0], reply, HISTORY[2]])
    assert re.findall(r"Hmm|Looking|Oslo|snow", prompt) == ["Hmm", "Looking", "Oslo", "snow"]


@pytest.mark.parametrize("name", [*THINKING, "deepseekv3"])
def test_a_final_message_is_continued_in_its_thinking_or_after_it(name):
    def continued(**last):
        messages = [HISTORY[0], Message("assistant", **last)]
        return render(name, messages, tools=[], continue_final_message=True, add_generation_prompt=False)

    thinking = load(name).format.thinking
    opening, closing = re.escape(thinking.open), re.escape(thinking.close)
    assert re.search(rf"{opening}\s*I should $", continued(reasoning="I should "))
    assert re.search(rf"{opening}\s*Hmm\.\s*{closing}.*It is$", continued(reasoning="Hmm.", content="It is"), re.S)
    assert continued(content="It is").endswith("It is")
    if name != "gptoss":  # whose markers also open turns, and so stay text
        assert continued(content=thinking.open + "I should ") == continued(reasoning="I should ")
        inline = f"{thinking.open}Hmm.{thinking.close}It is"
        assert continued(content=inline).endswith(f"Hmm.{thinking.close}It is")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("{{ enable_thinking }}", ["False", "True", "True", "True"]),
        ("{{ thinking }}", ["False", "True", "True", "True"]),
        ("{{ thinking_mode }}", ["chat", "thinking", "thinking", "thinking"]),
        ("{{ reasoning_effort }}", ["low", "low", "medium", "high"]),
        ("{{ 'high' if reasoning_effort == 'high' else 'max' }}", ["high", "high", "high", "max"]),
        ("{{ reasoning_effort if reasoning_effort in ['high', 'max'] }}", ["", "", "", "max"]),
        ("", ["", "", "", ""]),
    ],
)
def test_effort_becomes_what_the_template_offers(variables, expected):
    prompts = prompts_for(PLAIN + variables)
    efforts = ("none", "minimal", "medium", "max")
    assert [encode(prompts, [Message("user", "?")], effort=effort).text[1:] for effort in efforts] == expected


def test_the_templates_own_variables_come_before_the_effort():
    prompts = prompts_for(PLAIN + "{{ thinking if thinking is defined else enable_thinking }}")
    options = {"effort": "high", "template_kwargs": {"enable_thinking": False}}
    assert encode(prompts, [Message("user", "?")], **options).text == "?False"


def test_a_refusal_that_nothing_mends_quotes_the_template():
    with pytest.raises(InvalidRequest, match=re.escape("refused by the chat template: 'No <|end|> here'")):
        encode(prompts_for("{{ raise_exception('No ' + messages[0].content) }}"), [Message("user", "<|end|> here")])
