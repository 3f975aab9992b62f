import json

import httpx
import pytest

from kserve_llm.api.fields.base import validated
from kserve_llm.api.openai.responses.items import found_tools, messages_of
from kserve_llm.api.openai.responses.request import ResponseRequest
from kserve_llm.api.openai.responses.tools import offered_tools
from tests.api.openai.kit import HELLO, WEATHER, post, refusal, say

PATH = "/v1/responses"
FUNCTION = {"type": "function", **WEATHER}
NAMESPACE = {"type": "namespace", "name": "maps", "description": "About places", "tools": [FUNCTION]}
PATCH = {"type": "custom", "name": "patch", "description": "Edit a file"}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": WEATHER["parameters"]}


def calling(name, **arguments):
    return say(f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>")


def conversation(**fields):
    """The functions that a request offers, and its messages."""
    body = validated(ResponseRequest, {"input": "a"} | fields)
    offered, _ = offered_tools(body.tools, found_tools(body.items), body.tool_choice)
    return {each.function.name: each.function for each in offered}, messages_of(body.items)


def test_a_namespaced_call_has_its_bare_name_and_can_be_sent_back(client):
    fields = {"model": "tiny", "input": "a", "tools": [FUNCTION, NAMESPACE]}
    [inner] = client.responses.create(**fields, extra_body=calling("maps__weather", city="Oslo")).output
    [outer] = client.responses.create(**fields, extra_body=calling("weather", city="Oslo")).output
    assert [(call.name, call.namespace) for call in (inner, outer)] == [("weather", "maps"), ("weather", None)]
    tools, [_, turn] = conversation(input=[*HELLO, inner.to_dict(), outer.to_dict()], tools=fields["tools"])
    assert [call.name for call in turn.tool_calls] == ["maps__weather", "weather"]
    assert tools["maps__weather"].description == "About places\nThe weather in a city"


def test_a_custom_tool_gets_its_text_whole_and_in_pieces(server, client):
    text = 'line "one"\n\\ é 🦊\n'
    fields = {"input": "a", "tools": [PATCH]}
    [call] = client.responses.create(model="tiny", **fields, extra_body=calling("patch", input=text)).output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", text)
    events = post(server, PATH, **fields, stream=True, **calling("patch", input=text))
    pieces = [each["delta"] for each in events if each["type"] == "response.custom_tool_call_input.delta"]
    assert ("".join(pieces), len(pieces) > 3, events[-2]["item"]["input"]) == (text, True, text)

    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "done"}
    _, [turn, answer] = conversation(input=[call.to_dict(), result])
    assert json.loads(turn.tool_calls[0].arguments) == {"input": text}
    assert (answer.role, answer.content, answer.tool_call_id) == ("tool", "done", call.call_id)


@pytest.mark.parametrize(("syntax", "definition"), [("lark", 'start: "go " /[ab]/ "\\n"'), ("regex", "go [ab]\n")])
def test_a_custom_tools_grammar_is_enforced(server, syntax, definition):
    tool = PATCH | {"format": {"type": "grammar", "syntax": syntax, "definition": definition}}
    fields = {"input": "a", "tool_choice": {"type": "custom", "name": "patch"}, "max_output_tokens": 200}
    fields |= calling("patch", input="go z")
    assert post(server, PATH, tools=[tool], **fields)["output"][-1]["input"] in ("go a\n", "go b\n")
    tool["format"]["definition"] = "("
    assert refusal(server, PATH, tools=[tool], **fields)["param"] == "tools.0.format"


def test_a_hosted_tool_is_left_out_and_named(server):
    def ask(*tools):
        body = {"input": "a", "tools": tools, "max_output_tokens": 1}
        return httpx.post(server.url + PATH, json=body, timeout=300)

    plain, hosted = ask(FUNCTION), ask({"type": "mcp", "authorization": "hidden"}, FUNCTION, {"type": "web_search"})
    assert hosted.json()["usage"]["input_tokens"] == plain.json()["usage"]["input_tokens"]
    assert hosted.headers["x-ignored-fields"] == "tools.0 (mcp), tools.2 (web_search)"
    ask()  # the line of the request before is written by now
    assert "tools.2 (web_search)" in server.log()
    assert "hidden" not in hosted.text


def test_the_clients_search_finds_deferred_tools(client):
    tools = [SEARCH, FUNCTION | {"defer_loading": True}]
    [call] = client.responses.create(
        model="tiny", input="a", tools=tools, extra_body=calling("tool_search", city="Oslo")
    ).output
    assert (call.type, call.execution, call.arguments) == ("tool_search_call", "client", {"city": "Oslo"})
    found = {"type": "tool_search_output", "call_id": call.call_id, "execution": "client", "tools": [NAMESPACE]}
    offered, [_, answer] = conversation(input=[call.to_dict(), found], tools=tools)
    assert list(offered) == ["tool_search", "maps__weather"]
    assert (answer.role, "maps__weather" in answer.content) == ("tool", True)
    assert list(conversation(tools=[{"type": "tool_search"}, tools[1]])[0]) == ["weather"]  # nothing could find it


def test_allowed_tools():
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "patch"}]}
    assert list(conversation(tools=[FUNCTION, PATCH, NAMESPACE], tool_choice=choice)[0]) == ["patch"]
    choice["tools"] = [{"type": "namespace", "name": "maps"}]
    assert list(conversation(tools=[FUNCTION, PATCH, NAMESPACE], tool_choice=choice)[0]) == ["maps__weather"]


def test_an_output_need_not_answer_a_call():
    note = {"type": "function_call_output", "name": "goal_objective", "namespace": "agent", "output": "Find it"}
    _, messages = conversation(input=[*HELLO, note])
    assert [(message.role, message.content) for message in messages[1:]] == [("tool", "Find it")]
