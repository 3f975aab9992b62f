"""Which calls a request allows."""

import pytest

from kserve_llm.errors import InvalidRequest
from kserve_llm.service.request import Chat, Tool
from kserve_llm.service.text.formats.families import FORMATS
from kserve_llm.service.text.formats.plan import plan_tools

WEATHER = Tool("weather", "Tells the weather")


def test_a_named_choice_is_one_call_of_that_tool():
    chat = Chat(messages=[], tools=[Tool("other"), WEATHER], tool_choice=Tool("weather"))
    plan = plan_tools(chat, FORMATS["prompted"])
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
        plan_tools(Chat(messages=[], **options), FORMATS["prompted"])
    assert message in str(caught.value)
