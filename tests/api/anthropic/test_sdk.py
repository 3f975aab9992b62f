"""Anthropic's own SDK, given only a URL and a key."""

import anthropic
import pydantic
import pytest

from tests.api.anthropic.kit import HELLO, WEATHER, saying
from tests.support.scripted import CONTEXT, FAIL, KEY, Hunt, call_text, script

pytestmark = pytest.mark.usefixtures("only_loopback")
THINKING = {"type": "adaptive"}


@pytest.fixture
def client(scripted_server):
    options = {"api_key": KEY, "max_retries": 0, "_strict_response_validation": True}
    with anthropic.Anthropic(base_url=scripted_server.url, **options) as client:
        yield client


@pytest.fixture(params=["whole", "stream"])
def ask(request, client):
    """Every reply must be the same whole and streamed."""

    def ask(messages, max_tokens=200, **options):
        options |= {"model": "scripted", "messages": messages, "max_tokens": max_tokens}
        if request.param == "whole":
            return client.messages.create(**options)
        with client.messages.stream(**options) as stream:
            return stream.get_final_message()

    return ask


def blocks(message):
    fields = {"text": ["text"], "thinking": ["thinking"], "tool_use": ["name", "input"]}
    return [(block.type, *(getattr(block, name) for name in fields[block.type])) for block in message.content]


@pytest.mark.parametrize("stream", [False, True])
def test_the_tool_runner_finishes_a_task(client, scripted_server, tmp_path, stream):
    hunt = Hunt(scripted_server, tmp_path / "work")

    @anthropic.beta_tool
    def read_file(path: str) -> str:
        """Read a text file."""
        return (hunt.folder / path).read_text()

    task = hunt.task(("read_file", {"path": "start"}), ("read_file", {"path": "CLUE"}))
    runner = client.beta.messages.tool_runner(
        model="scripted",
        max_tokens=2000,
        system=hunt.instructions,
        messages=[{"role": "user", "content": task}],
        tools=[read_file],
        thinking={"type": "enabled", "budget_tokens": 1024},
        stream=stream,
    )
    hunt.check(runner.until_done().content[-1].text)


def test_text(ask):
    message = ask(saying("Grüße\u2028 🙂"))
    assert (blocks(message), message.model) == ([("text", "Grüße\u2028 🙂")], "scripted")
    assert (message.stop_reason, message.stop_sequence) == ("end_turn", None)


def test_the_stop_sequence_that_matched_is_named(ask):
    message = ask(saying("one two three four"), stop_sequences=["four", "o thr", "zero"])
    assert (blocks(message), message.stop_reason) == ([("text", "one tw")], "stop_sequence")
    assert message.stop_sequence == "o thr"


def test_thinking_text_and_parallel_calls(ask):
    calls = "\n".join(call_text("weather", {"city": city}) for city in ("Oslo", "Köln"))
    message = ask(
        saying(f"<think>\nTwo cities.\n</think>\n\nI will look.\n{calls}"), tools=[WEATHER], thinking=THINKING
    )
    assert blocks(message) == [
        ("thinking", "Two cities."),
        ("text", "I will look."),
        ("tool_use", "weather", {"city": "Oslo"}),
        ("tool_use", "weather", {"city": "Köln"}),
    ]
    assert message.stop_reason == "tool_use"
    assert message.content[2].id != message.content[3].id
    assert 0 < message.usage.output_tokens_details.thinking_tokens < 10 < message.usage.output_tokens


def test_tool_choice(ask):
    tools = [WEATHER, {"name": "time", "input_schema": {"type": "object", "properties": {}}}]
    two_calls = saying("\n".join([call_text("weather", {"city": "Oslo"})] * 2))
    single = ask(two_calls, tools=tools, tool_choice={"type": "auto", "disable_parallel_tool_use": True})
    assert blocks(single) == [("tool_use", "weather", {"city": "Oslo"})]
    assert blocks(ask(two_calls, tools=tools, tool_choice={"type": "tool", "name": "time"})) == [
        ("tool_use", "time", {})
    ]
    assert ask(two_calls, tools=tools, tool_choice={"type": "none"}).stop_reason == "end_turn"
    assert blocks(ask(saying("No."), tools=tools[1:], tool_choice={"type": "any"})) == [("tool_use", "time", {})]


def test_a_call_that_is_cut_short_keeps_its_finished_arguments(ask):
    tool = {"name": "note", "input_schema": {"type": "object", "properties": {"id": {}, "text": {"type": "string"}}}}
    message = ask(saying(call_text("note", {"id": 2**70, "text": "word " * 100})), max_tokens=60, tools=[tool])
    assert (blocks(message), message.stop_reason) == ([("tool_use", "note", {"id": 2**70})], "max_tokens")


def test_the_thinking_budget_is_enforced(ask):
    message = ask(saying("<think>\n" + "word " * 100), thinking={"type": "enabled", "budget_tokens": 8})
    assert 0 < message.content[0].thinking.count("word") <= 8
    assert message.stop_reason == "end_turn"


def test_a_last_assistant_message_is_continued(ask, client):
    messages = [*saying(" blue."), {"role": "assistant", "content": "The sky is"}]
    assert blocks(ask(messages)) == [("text", " blue.")]


def test_max_tokens_0_only_fills_the_cache(ask, client):
    messages = [{"role": "user", "content": script("Yes") + f"{id(ask)} " + "word " * 200}]
    first, second = ask(messages, max_tokens=0), ask(messages)
    assert (first.content, first.stop_reason, first.usage.output_tokens) == ([], "max_tokens", 0)
    assert second.usage.cache_read_input_tokens > 200
    assert 0 < second.usage.input_tokens <= 16
    total = client.messages.count_tokens(model="scripted", messages=messages).input_tokens
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens == total


def test_parse(client):
    class Answer(pydantic.BaseModel):
        count: int

    def parsed(text):
        return client.messages.parse(model="scripted", max_tokens=50, messages=saying(text), output_format=Answer)

    assert parsed('{"count": 3}').parsed_output == Answer(count=3)
    assert parsed('{"count": 4, "more": true}').parsed_output == Answer(count=4)


def test_models(client):
    listed = list(client.models.list())
    assert [model.id for model in listed] == ["scripted", "gpt-5.5"]
    assert listed[0] == client.models.retrieve("scripted")
    assert (listed[0].display_name, listed[0].max_input_tokens) == ("scripted", CONTEXT)


def test_errors_become_the_right_exceptions(client, ask):
    with pytest.raises(anthropic.BadRequestError, match="`top_p` must be from 0 to 1"):
        ask(HELLO, extra_body={"top_p": 2})
    with pytest.raises(anthropic.APIStatusError, match="Actor raised RuntimeError") as failure:
        ask(saying(f"one two {FAIL}"))
    assert failure.value.body["error"]["type"] == "api_error"
    with pytest.raises(anthropic.NotFoundError, match="there is no model 'other'"):
        client.messages.create(model="other", max_tokens=1, messages=HELLO)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        client.messages.batches.list()
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        client.with_options(api_key="wrong").messages.count_tokens(model="scripted", messages=HELLO)
