import json

import openai
import pydantic
import pytest

from tests.api.openai.kit import HELLO, WEATHER, call_text, post, refusal, rendered, say

PATH = "/v1/chat/completions"
TOOLS = [{"type": "function", "function": WEATHER}]


@pytest.fixture(params=["whole", "streamed"])
def chat(request, client):
    """A reply, either as it came or as openai's stream helper put it together."""

    def send(messages=HELLO, **fields):
        if request.param == "whole":
            return client.chat.completions.create(model="tiny", messages=messages, extra_body=fields)
        fields["stream_options"] = {"include_usage": True}
        with client.chat.completions.stream(model="tiny", messages=messages, extra_body=fields) as stream:
            return stream.until_done().current_completion_snapshot

    return send


def test_a_chat_is_the_completion_of_its_template(server, chat):
    fields = {"temperature": 0, "ignore_eos": True, "max_tokens": 12}
    expected = post(server, "/v1/completions", prompt="<s><|user|>hello world<|end|><|assistant|>", **fields)
    reply = chat(**fields)
    assert (reply.choices[0].message.role, reply.choices[0].finish_reason) == ("assistant", "length")
    assert reply.choices[0].message.content == expected["choices"][0]["text"]
    assert reply.usage.prompt_tokens == expected["usage"]["prompt_tokens"]


def test_the_templates_bos_is_the_only_one(server):
    assert post(server, "/tokenize", messages=HELLO)["tokens"].count(1) == 1


def test_every_chunk_has_the_id_and_only_a_choices_first_the_role(server):
    events = post(server, PATH, messages=HELLO, n=2, stream=True, **say("a 🦊"))
    assert len({(event["id"], event["created"]) for event in events}) == 1
    for index in range(2):
        deltas = [choice["delta"] for event in events for choice in event["choices"] if choice["index"] == index]
        assert ["role" in delta for delta in deltas] == [True] + [False] * (len(deltas) - 1)
        assert "".join(delta["content"] for delta in deltas) == "a 🦊"


def test_stop_and_eos_are_both_called_stop_and_leave_no_text(chat):
    for fields, text in [({}, "one two"), ({"stop": [" tw"]}, "one")]:
        [choice] = chat(**say("one two"), **fields).choices
        assert (choice.message.content, choice.finish_reason) == (text, "stop")


def test_max_completion_tokens_wins(chat):
    assert chat(max_tokens=9, max_completion_tokens=3, ignore_eos=True, n=2).usage.completion_tokens == 6


def test_a_second_turn_reads_the_first_from_the_cache(chat, request):
    messages, salt = [{"role": "user", "content": "the fox " * 40}], request.node.name
    assert chat(messages, max_tokens=1, cache_salt=salt).usage.prompt_tokens_details.cached_tokens == 0
    assert chat(messages + HELLO, max_tokens=1, cache_salt=salt).usage.prompt_tokens_details.cached_tokens == 80


def test_logprobs_have_each_tokens_own_bytes(server, chat, reference):
    content = chat(logprobs=True, top_logprobs=3, **say("鬱")).choices[0].logprobs.content
    assert [bytes(entry.bytes) for entry in content] == [b"\xe9", b"\xac", b"\xb1", b"</s>"]
    expected = reference(post(server, "/tokenize", messages=HELLO)["tokens"])[-1]
    assert content[0].logprob == pytest.approx(expected[8 + 0xE9].item(), abs=1e-3)
    assert [top.logprob for top in content[0].top_logprobs] == pytest.approx(expected.topk(3).values.tolist(), abs=1e-3)


def test_prompt_logprobs(server):
    reply = post(server, PATH, messages=HELLO, prompt_logprobs=0, max_tokens=1)
    ids = post(server, "/tokenize", messages=HELLO)["tokens"]
    assert [list(entry) for entry in reply["prompt_logprobs"][1:]] == [[str(token)] for token in ids[1:]]


@pytest.mark.parametrize(
    ("opened", "text"), [(False, "<think>one two</think>\n\nthree"), (True, "one two</think>three")]
)
def test_thinking_is_split_off(chat, opened, text):
    message = chat(chat_template_kwargs={"enable_thinking": opened}, **say(text)).choices[0].message
    assert (message.reasoning, message.reasoning_content, message.content) == ("one two", "one two", "three")


def test_parts_null_content_and_earlier_calls_all_render(server):
    call = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]},
        {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None, "reasoning": "hm"},
        {"role": "tool", "tool_call_id": "c", "content": "rain"},
    ]
    assert rendered(server, messages=messages) == (
        '<s><|system|>one\ntwo<|end|><|assistant|>hmCalling weather with {"city": "Oslo"}<|end|>'
        "<|user|>The function returned: rain<|end|><|assistant|>"
    )


def test_the_last_message_can_be_continued(server):
    messages = [*HELLO, {"role": "assistant", "content": "one"}]
    assert rendered(server, messages=messages, continue_final_message=True).endswith("<|end|><|assistant|>one")


def test_an_image_is_refused_by_name(server):
    part = {"type": "image_url", "image_url": {"url": "data:,"}}
    error = refusal(server, PATH, messages=[{"role": "user", "content": [part]}])
    assert error["param"] == "messages"
    assert "this model takes only text" in error["message"]


def test_parallel_calls_and_sending_them_back(chat):
    [choice] = chat(tools=TOOLS, **say(call_text("Oslo", "Rome"))).choices
    calls = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
    assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == [
        ("weather", {"city": "Oslo"}),
        ("weather", {"city": "Rome"}),
    ]
    assert calls[0].id != calls[1].id
    results = [{"role": "tool", "tool_call_id": call.id, "content": "rain"} for call in calls]
    for sent_back in (choice.message, choice.message.model_dump()):
        assert chat([*HELLO, sent_back, *results], tools=TOOLS, **say("wet")).choices[0].message.content == "wet"


def test_arguments_stream_in_pieces(server):
    events = post(server, PATH, messages=HELLO, tools=TOOLS, stream=True, **say(call_text("Oslo")))
    first, *rest = [piece for event in events for piece in event["choices"][0]["delta"].get("tool_calls", [])]
    assert (first["type"], first["function"]["name"]) == ("function", "weather")
    assert len(rest) > 3
    assert all(piece.keys() == {"index", "function"} and "name" not in piece["function"] for piece in rest)


@pytest.mark.parametrize(
    ("fields", "calls"),
    [
        ({"tool_choice": "none"}, 0),
        ({"tool_choice": "required"}, 2),
        ({"tool_choice": {"type": "function", "function": {"name": "weather"}}}, 1),
        ({"parallel_tool_calls": False}, 1),
    ],
)
def test_tool_choice(server, fields, calls):
    reply = post(server, PATH, messages=HELLO, tools=TOOLS, **say(call_text("Oslo", "Rome")), **fields)
    assert len(reply["choices"][0]["message"].get("tool_calls", [])) == calls


def test_a_call_or_json_that_is_cut_says_length(chat):
    assert chat(tools=TOOLS, max_tokens=55, **say(call_text("O" * 50))).choices[0].finish_reason == "length"
    json_mode = {"type": "json_object"}
    assert chat(response_format=json_mode, max_tokens=4, **say('{"a": 1}')).choices[0].finish_reason == "length"


class Light(pydantic.BaseModel):
    on: bool


class Room(pydantic.BaseModel):
    light: Light


def test_parse_and_sending_the_parsed_message_back(client):
    arguments = {"model": "tiny", "response_format": Room, "seed": 1}
    message = client.chat.completions.parse(messages=HELLO, **arguments).choices[0].message
    assert isinstance(message.parsed.light, Light)
    assert client.chat.completions.parse(messages=[*HELLO, message, *HELLO], **arguments).choices[0].message.parsed


def test_a_failure_raises_streamed_or_not(chat):
    with pytest.raises(openai.APIError, match="Script"):
        chat(**say("one", fail=True))
