"""Triton's stop_words and bad_words."""

import pytest

from tests.api.openai.kit import say
from tests.api.v2.kit import body, generate

TEXT = " one two three\nfox"
SCRIPT = say(TEXT) | {"max_tokens": 12}


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"stop_words": "", "bad_words": ""}, TEXT),
        ({"stop_words": [""], "bad_words": [""]}, TEXT),
        ({"stop_words": "two"}, " one "),
        ({"stop_words": "", "stop": "three"}, " one two "),
        ({"stop_words": ["", "fox"], "stop": "three"}, " one two "),
        ({"bad_words": "two one"}, TEXT),  # each of its tokens is written, but not in this order
    ],
)
def test_at_the_top_level_and_as_tensors(client, fields, text):
    assert client.post("generate", json=body(**SCRIPT) | fields).json()["text_output"] == text
    values = {name: [value] if isinstance(value, str) else value for name, value in fields.items()}
    inputs = [
        {"name": name, "datatype": "BYTES", "shape": [1, len(data)], "data": data}
        for name, data in (values | {"text_input": ["hello"]}).items()
    ]
    assert client.post("infer", json={"inputs": inputs, "parameters": SCRIPT}).json()["outputs"][0]["data"] == [text]


@pytest.mark.parametrize(
    ("word", "before", "banned"),
    [
        ("two", " one", " two"),
        (" two", " one", " two"),
        ("two three", " one two", " three"),
        ("fox", " one two three\nfo", "x"),
    ],
)
def test_a_bad_words_last_token_is_banned_behind_its_others(client, word, before, banned):
    def following(**fields):
        tokens = generate(client, details=True, **fields, **SCRIPT)["details"]["logprobs"]
        return next(token for at, token in enumerate(tokens) if "".join(one["text"] for one in tokens[:at]) == before)

    usual = following()
    assert usual["text"] == banned
    assert following(bad_words=["", word])["id"] != usual["id"]  # the same text may come as a byte's token


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"bad_words": ["a"] * 257}, "`bad_words` must hold at most 256 strings, got 257"),
        ({"bad_words": "q" * 100}, "`bad_words` must hold strings of under 64 tokens"),
        ({"stop_words": ["a"] * 65}, "`stop_words` must hold at most 64 strings"),
    ],
)
def test_limits(client, fields, message):
    assert client.post("generate", json=body(**fields)).json()["error"].startswith(message)
