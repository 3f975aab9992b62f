"""Small templates, each with the habits of one family's."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from kserve_llm.errors import InvalidRequest
from kserve_llm.service.request import Chat, Message, Tool, ToolCall
from kserve_llm.service.text import tools
from kserve_llm.service.text.messages import template_inputs
from kserve_llm.service.text.tools import plan_tools

WEATHER = Tool("weather", "Tells the weather", {"type": "object", "properties": {"city": {"type": "string"}}})
CALLS = [ToolCall(f"call_{city}", "weather", f'{{"city": "{city}"}}') for city in ("Oslo", "Köln")]
HISTORY = [
    Message("user", "Is it cold?"),
    Message("assistant", tool_calls=CALLS),
    Message("tool", "snow", tool_call_id="call_Oslo"),
    Message("tool", "rain", tool_call_id="call_Köln"),
    Message("user", "Thanks"),
]


def template(call, check=""):
    each = "{% for call in m.tool_calls %}" + call + "{% endfor %}"
    return (
        "{{ tools | tojson }}{% for m in messages %}" + check + "{{ m.role }}:{{ m.content }}" + each + "{% endfor %}"
    )


def refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('System role not supported, or the like') }}{% endif %}"


PLAIN = (
    "{% for m in messages %}{% if m.role in ['system', 'user', 'assistant'] %}{{ m.content }}{% endif %}{% endfor %}"
)
ALTERNATING = (
    "{% for m in messages %}" + refuse("m.role != loop.cycle('user', 'assistant')") + "{{ m.content }}{% endfor %}"
)
NINE = refuse("m.role == 'tool' and m.tool_call_id | length != 9")
OWN = {
    "HERMES": template("<tool_call>{{ call.function | tojson }}</tool_call>"),
    "LLAMA": template(
        '{# ipython #}"parameters": {{ call.function.arguments | tojson }}', refuse("m.tool_calls | length > 1")
    ),
    "MISTRAL": template("[TOOL_CALLS][{{ call.function | tojson }}]", NINE),
    "MISTRAL_SPACED": template("[TOOL_CALLS] [{{ call.function | tojson }}]", NINE),
    "MISTRAL_ARGS": template("[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}", NINE),
}
FOREIGN = template("<tool_call><function={{ call.function.name }}>")


def render(source, **options):
    chat = Chat(**{"messages": HISTORY, "tools": [WEATHER]} | options)
    messages, listed = template_inputs(chat, source, plan_tools(chat, source))
    return render_jinja_template([messages], tools=listed, chat_template=source)[0][0]


@pytest.mark.parametrize("source", [PLAIN, ALTERNATING, FOREIGN, *OWN.values()])
@pytest.mark.parametrize("options", [{}, {"tool_choice": "none"}, {"tools": []}])
def test_calls_and_results_reach_the_prompt_on_every_template(source, options):
    prompt = render(source, **options)
    for text in ("Is it cold?", '{"city": "Oslo"}', '{"city": "Köln"}', "snow", "rain", "Thanks"):
        assert prompt.count(text) == 1
    assert prompt.count("Tells the weather") == (not options)
    assert ("You can call" in prompt) == ("<tool_response>" in prompt) == (not options and source not in OWN.values())


@pytest.mark.parametrize("name", OWN)
def test_a_template_has_its_own_format(name):
    assert plan_tools(Chat(messages=[], tools=[WEATHER]), OWN[name]).format is getattr(tools, name)


def test_the_tool_prompt_follows_the_system_message():
    assert render(PLAIN, messages=[Message("system", "Be brief."), HISTORY[0]]).startswith("Be brief.\n\nYou can call")


@pytest.mark.parametrize("arguments", ['{"city": "Os', "", '"\\ud800"', "[" * 5000])
def test_arguments_that_are_not_whole_still_render(arguments):
    messages = [HISTORY[0], Message("assistant", tool_calls=[ToolCall("a", "weather", arguments)])]
    assert b"<tool_call>" in render(OWN["HERMES"], messages=messages).encode()


def test_a_named_choice_is_one_call_of_that_tool():
    plan = plan_tools(Chat(messages=[], tools=[Tool("other"), WEATHER], tool_choice=Tool("weather")), PLAIN)
    assert (plan.tools, plan.required, plan.parallel) == ({1: WEATHER}, True, False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [Tool('a"b')]}, "`tools[0].name` must be"),
        ({"tools": [Tool("a\n")]}, "`tools[0].name` must be"),
        ({"tools": [WEATHER, WEATHER]}, "`tools[1].name` repeats 'weather'"),
        ({"tools": [WEATHER], "tool_choice": Tool("news")}, "`tool_choice` names 'news'"),
        ({"tool_choice": "required"}, "there are no `tools`"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(InvalidRequest) as caught:
        plan_tools(Chat(messages=[], **options), PLAIN)
    assert message in str(caught.value)
