"""Other people's clients, each used as its own manual says."""

import json

import pydantic
import pytest

from tests.api.openai.kit import HELLO, WEATHER, call_text, post, say

TOOLS = [{"type": "function", "function": WEATHER}]


class Light(pydantic.BaseModel):
    """Whether the light is on."""

    on: bool


@pytest.fixture(scope="module")
def greedy_text(server):
    reply = post(server, "/v1/chat/completions", messages=HELLO, temperature=0, max_tokens=12)
    return reply["choices"][0]["message"]["content"]


@pytest.mark.parametrize("responses", [False, True], ids=["chat", "responses"])
def test_langchain(server, greedy_text, responses):
    from langchain_core.exceptions import ContextOverflowError
    from langchain_core.messages import ToolMessage
    from langchain_openai import ChatOpenAI

    def model(**options):
        return ChatOpenAI(
            model="tiny", base_url=f"{server.url}/v1", api_key="-", use_responses_api=responses, **options
        )

    short = model(temperature=0, max_tokens=12, stream_usage=True)
    assert short.invoke(HELLO).text == greedy_text
    first, *rest = short.stream(HELLO)
    streamed = sum(rest, first)
    assert (streamed.text, streamed.usage_metadata["output_tokens"]) == (greedy_text, 12)
    as_call = '<tool_call>\n{"name": "Light", "arguments": {"on": true}}\n</tool_call>'
    for method, text in [("json_schema", '{"on": true}'), ("function_calling", as_call)]:
        assert model(extra_body=say(text)).with_structured_output(Light, method=method).invoke(HELLO) == Light(on=True)
    with pytest.raises(ContextOverflowError):
        model(max_tokens=5000).invoke(HELLO)

    first, *rest = (
        model(extra_body=say("<think>hm</think>\n\nwait" + call_text("Oslo"))).bind_tools(TOOLS).stream(HELLO)
    )
    asking = sum(rest, first)
    [call] = asking.tool_calls
    assert call["args"] == {"city": "Oslo"}
    history = [*HELLO, asking, ToolMessage("rain", tool_call_id=call["id"])]
    assert model(extra_body=say("wet")).bind_tools(TOOLS).invoke(history).text == "wet"


def test_langchain_completions(server):
    from langchain_openai import OpenAI

    model = OpenAI(base_url=f"{server.url}/v1", api_key="-", extra_body=say(" one two"))
    assert model.batch(["a", "the"]) == [" one two"] * 2
    assert "".join(model.stream("a")) == " one two"


def test_litellm(server, greedy_text):
    import litellm

    where = {"model": "openai/tiny", "api_base": f"{server.url}/v1", "api_key": "-", "temperature": 0}
    assert litellm.completion(messages=HELLO, max_tokens=12, top_k=5, **where).choices[0].message.content == greedy_text
    stream = litellm.completion(messages=HELLO, max_tokens=12, stream=True, **where)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == greedy_text
    assert litellm.responses(input=HELLO, max_output_tokens=16, **where).output_text.startswith(greedy_text)

    script = say("<think>hm</think>\n\n" + call_text("Oslo"))
    message = litellm.completion(messages=HELLO, tools=TOOLS, extra_body=script, **where).choices[0].message
    assert (message.reasoning_content, json.loads(message.tool_calls[0].function.arguments)) == ("hm", {"city": "Oslo"})
    history = [*HELLO, message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "rain"}]
    assert litellm.completion(messages=history, extra_body=say("wet"), **where).choices[0].message.content == "wet"

    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(messages=HELLO, max_tokens=5000, **where)
    with pytest.raises(Exception, match="Script"):
        list(litellm.completion(messages=HELLO, stream=True, extra_body=say("one", fail=True), **where))


def test_huggingface_hub(server, greedy_text):
    from huggingface_hub import InferenceClient

    chat = InferenceClient(base_url=server.url, api_key="-").chat_completion
    assert chat(HELLO, temperature=0, max_tokens=12).choices[0].message.content == greedy_text
    stream = chat(HELLO, stream=True, extra_body=say("one\u2028🦊"))
    assert "".join(chunk.choices[0].delta.content for chunk in stream) == "one\u2028🦊"
    schema = {"type": "json_schema", "json_schema": {"name": "light", "schema": Light.model_json_schema()}}
    Light.model_validate_json(chat(HELLO, response_format=schema, seed=1).choices[0].message.content)

    message = chat(HELLO, tools=TOOLS, extra_body=say(call_text("Oslo"))).choices[0].message
    history = [*HELLO, message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "rain"}]
    assert chat(history, tools=TOOLS, extra_body=say("wet")).choices[0].message.content == "wet"
    with pytest.raises(Exception, match="Script"):
        list(chat(HELLO, stream=True, extra_body=say("one", fail=True)))
