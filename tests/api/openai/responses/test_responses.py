import json

import openai
import pydantic
import pytest

from tests.api.openai.kit import HELLO, WEATHER, call_text, post, refusal, say

PATH = "/v1/responses"
TOOLS = [{"type": "function", **WEATHER}]


@pytest.fixture(params=["whole", "streamed"])
def respond(request, client):
    def send(items="hello world", **fields):
        if request.param == "whole":
            return client.responses.create(model="tiny", input=items, extra_body=fields)
        with client.responses.stream(model="tiny", input=items, extra_body=fields) as stream:
            return stream.get_final_response()

    return send


def test_a_response_is_the_chats_reply(server, respond):
    fields, system = {"temperature": 0, "ignore_eos": True}, {"role": "system", "content": "say one"}
    expected = post(server, "/v1/chat/completions", messages=[system, *HELLO], max_tokens=9, **fields)
    parts = [{"role": "user", "content": [{"type": "input_text", "text": "hello world"}]}]
    for items in ("hello world", parts):
        response = respond(items, instructions="say one", max_output_tokens=9, store=False, **fields)
        assert response.output_text == expected["choices"][0]["message"]["content"]
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert (response.usage.input_tokens, response.usage.output_tokens) == (expected["usage"]["prompt_tokens"], 9)


def test_an_empty_response_still_has_a_message(respond):
    response = respond(**say(""))
    assert (response.status, [item.type for item in response.output], response.output_text) == (
        "completed",
        ["message"],
        "",
    )


def test_thinking_text_and_calls_are_items_that_can_be_sent_back(server, respond):
    response = respond(tools=TOOLS, **say("<think>hm</think>\n\nwait\n" + call_text("Oslo", "Rome")))
    thought, _, *calls = response.output
    assert (thought.content[0].text, response.output_text) == ("hm", "wait")
    assert [json.loads(call.arguments)["city"] for call in calls] == ["Oslo", "Rome"]
    assert response.usage.output_tokens_details.reasoning_tokens == 2
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "rain"} for call in calls]
    second = respond([*HELLO, *response.output, *results], tools=TOOLS, max_output_tokens=9, temperature=0)

    earlier = [{"id": call.call_id, "function": {"name": call.name, "arguments": call.arguments}} for call in calls]
    messages = [*HELLO, {"role": "assistant", "reasoning": "hm", "content": "wait", "tool_calls": earlier}]
    messages += [{"role": "tool", "content": "rain"}] * 2
    as_chat = post(
        server, "/v1/chat/completions", messages=messages, tools=[{"function": WEATHER}], max_tokens=9, temperature=0
    )
    assert second.usage.input_tokens == as_chat["usage"]["prompt_tokens"]
    assert second.output_text == as_chat["choices"][0]["message"]["content"]


def test_events_come_in_order_and_add_up(server):
    events = post(server, PATH, input="a", tools=TOOLS, stream=True, **say("wait\n" + call_text("Oslo")))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    kinds = [event["type"].removeprefix("response.") for event in events]
    assert [kind for kind, before in zip(kinds, [None, *kinds], strict=False) if kind != before] == [
        *("created", "in_progress"),
        *("output_item.added", "content_part.added", "output_text.delta", "output_text.done", "content_part.done"),
        *("output_item.done", "output_item.added", "function_call_arguments.delta", "function_call_arguments.done"),
        *("output_item.done", "completed"),
    ]
    message, call = events[-1]["response"]["output"]
    for item, text in [(message, message["content"][0]["text"]), (call, call["arguments"])]:
        assert "".join(event.get("delta", "") for event in events if event.get("item_id") == item["id"]) == text


def test_a_named_call_that_is_cut_is_incomplete(respond):
    choice = {"type": "function", "name": "weather"}
    response = respond(tools=TOOLS, tool_choice=choice, max_output_tokens=60, **say(call_text("O" * 50)))
    assert (response.status, response.output[-1].type, response.output[-1].status) == (
        "incomplete",
        "function_call",
        "incomplete",
    )


def test_logprobs(respond):
    [part] = respond(include=["message.output_text.logprobs"], top_logprobs=2, **say("é!")).output[0].content
    assert [bytes(entry.bytes) for entry in part.logprobs] == [b"\xc3", b"\xa9", b"!", b"</s>"]
    assert {len(entry.top_logprobs) for entry in part.logprobs} == {2}


def test_parse(client):
    class Light(pydantic.BaseModel):
        on: bool

    response = client.responses.parse(model="tiny", input="a", text_format=Light, extra_body={"seed": 1})
    assert isinstance(response.output_parsed, Light)
    assert client.responses.create(model="tiny", input=[*response.output, *HELLO], max_output_tokens=1).output


def test_truncation(server):
    body = {"input": "the fox " * 2000, "max_output_tokens": 8}
    assert refusal(server, PATH, **body)["param"] == "input"
    assert post(server, PATH, truncation="auto", **body)["usage"]["input_tokens"] == 2040


def test_a_failure_raises_streamed_or_not(respond):
    with pytest.raises(openai.APIError, match="Script"):
        respond(**say("one", fail=True))
