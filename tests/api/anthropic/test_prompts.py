"""What the model reads for each kind of block."""

import json

import pytest

from tests.api.anthropic.kit import HELLO, WEATHER, post, prompt_of, saying, send
from tests.support.scripted import logged_request

CALL = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Oslo"}}
NO_THINKING = "<think>\n\n</think>\n\n"


def text(words, **more):
    return {"type": "text", "text": words, **more}


def turn(role, *content, **more):
    return {"role": role, "content": list(content), **more}


def result(content, **more):
    return {"type": "tool_result", "tool_use_id": "toolu_1", "content": content, **more}


def tools_in(prompt):
    lines = prompt.partition("<tools>\n")[2].partition("</tools>")[0].splitlines()
    return [json.loads(line)["function"]["name"] for line in lines]


def test_a_request_like_claude_codes(scripted_server):
    def request(version, reminder):
        cached = {"cache_control": {"type": "ephemeral"}}
        return send(
            scripted_server,
            "/v1/messages?beta=true",
            system=[text(f"x-anthropic-billing-header: cc_version={version};"), text("Be", **cached), text("brief.")],
            messages=[turn("user", text("Look:"), text("Hello")), {"role": "system", "content": reminder}],
            metadata={"user_id": "someone"},
            max_tokens=64000,
            thinking={"type": "adaptive", "display": "omitted"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            output_config={"effort": "high"},
        )

    for response in (request(1, [text("It is May.")]), request(2, "It is May.")):
        assert response.status_code == 200, response.text
        assert "x-ignored-fields" not in response.headers
        assert logged_request(scripted_server, response)["prompts"] == [
            "<|im_start|>system\nBe\nbrief.<|im_end|>\n<|im_start|>user\nLook:\nHello<|im_end|>\n"
            "<|im_start|>system\nIt is May.<|im_end|>\n<|im_start|>assistant\n"
        ]


def test_a_billing_header_that_was_joined_to_the_system_prompt(scripted_server):
    prompt = prompt_of(scripted_server, system="x-anthropic-billing-header: cch=1;\nBe brief.", messages=HELLO)
    assert prompt.startswith("<|im_start|>system\nBe brief.<|im_end|>")


def test_results_come_before_the_users_text_and_errors_say_so(scripted_server):
    answers = turn("user", text("And now?"), result("snow"), result([text("no"), text("city")], is_error=True))
    messages = [*HELLO, turn("assistant", text("Wait.")), turn("assistant", CALL, CALL), answers]
    prompt = prompt_of(scripted_server, messages=messages, tools=[WEATHER])
    assert 'assistant\nWait.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>' in prompt
    parts = ["<tool_response>\nsnow\n", "<tool_response>\nError: no\ncity\n", "user\nAnd now?"]
    assert sorted(parts, key=prompt.index) == parts


@pytest.mark.parametrize(
    ("options", "thinks"),
    [
        ({}, False),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "max"}}, False),
        ({"thinking": {"type": "adaptive"}}, True),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, True),
        ({"output_config": {"effort": "low"}}, True),
        ({"chat_template_kwargs": {"enable_thinking": True}}, True),
    ],
)
def test_thinking_is_off_unless_it_is_asked_for(scripted_server, options, thinks):
    assert prompt_of(scripted_server, messages=HELLO, **options).endswith(NO_THINKING) != thinks


def test_omitted_thinking_comes_back_in_its_signature(scripted_server):
    messages, thinking = saying("<think>\nA sécret.\n</think>\n\nYes"), {"type": "adaptive", "display": "omitted"}
    content = post(scripted_server, messages=messages, thinking=thinking)["content"]
    assert [block.get("thinking", block.get("text")) for block in content] == ["", "Yes"]
    events = post(scripted_server, messages=messages, thinking=thinking, stream=True)
    assert "cret" not in json.dumps(events)
    assert {"type": "signature_delta", "signature": content[0]["signature"]} in [each.get("delta") for each in events]
    foreign = [{"type": "thinking", "signature": "EqQB"}, {"type": "redacted_thinking", "data": "EmwK"}]
    prompt = prompt_of(scripted_server, messages=[*messages, turn("assistant", *foreign, *content), *HELLO])
    assert "assistant\n<think>\nA sécret.\n</think>\n\nYes<|im_end|>" in prompt


@pytest.mark.parametrize(
    ("last", "ending"),
    [
        ([text("The sky is")], "assistant\nThe sky is"),
        ([{"type": "thinking", "thinking": "Let me", "signature": ""}], "assistant\n<think>\nLet me"),
        ([text("")], "Hello<|im_end|>\n<|im_start|>assistant\n"),
        ([CALL], "</tool_call><|im_end|>\n<|im_start|>assistant\n"),
    ],
)
def test_a_last_assistant_message_is_left_open_unless_it_calls(scripted_server, last, ending):
    options = {"tools": [WEATHER], "thinking": {"type": "adaptive"}}
    assert prompt_of(scripted_server, messages=[*HELLO, turn("assistant", *last)], **options).endswith(ending)


def test_a_system_message_may_last_one_turn(scripted_server):
    messages = [*HELLO, turn("system", text("Whisper."), clear_at="next_user_message")]
    assert "Whisper." in prompt_of(scripted_server, messages=messages)
    assert "Whisper." not in prompt_of(scripted_server, messages=[*messages, turn("assistant", text("Hi")), *HELLO])


def test_a_deferred_tool_is_offered_once_it_is_found(scripted_server):
    tools = [WEATHER, {"name": "time", "defer_loading": True}]

    def offered(*later, more_tools=()):
        return tools_in(prompt_of(scripted_server, messages=[*HELLO, *later], tools=[*tools, *more_tools]))

    def change(kind, name):
        return turn("system", {"type": kind, "tool": {"type": "tool_reference", "name": name}})

    found = turn("user", result([{"type": "tool_reference", "tool_name": "time"}]))
    assert offered() == ["weather"]
    assert offered(turn("assistant", CALL), found) == ["weather", "time"]
    assert offered(change("tool_addition", "time"), change("tool_removal", "weather")) == ["time"]
    assert offered(more_tools=[{"type": "tool_search_tool_regex_20251119", "name": "search"}]) == ["weather", "time"]


def test_built_in_tools_and_unknown_fields_are_left_out_and_named(scripted_server):
    tools = [{"type": "web_search_20250305", "name": "web_search", "max_uses": 8}, WEATHER]
    response = send(scripted_server, messages=[turn("user", text("Hello", colour="red"))], tools=tools, max_tokens=1)
    record = logged_request(scripted_server, response)
    assert tools_in(record["prompts"][0]) == ["weather"]
    for name in ("web_search_20250305", "colour"):
        assert name in response.headers["x-ignored-fields"]
        assert name in str(record["ignored"])
