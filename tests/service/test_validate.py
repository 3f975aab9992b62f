import codecs
from dataclasses import replace
from types import SimpleNamespace

import pytest

from kserve_llm.config import Config
from kserve_llm.errors import InvalidRequest, StartupError
from kserve_llm.parameters import Parameters
from kserve_llm.service import validate
from kserve_llm.service.pipeline import _LARGE_PROMPT, _size_of
from kserve_llm.service.request import Chat, Message, Tool, ToolCall

INFO = SimpleNamespace(encoder_len=None, max_model_len=100, cache_tokens=800)


def sampling(asked, default=None, prompt_tokens=10, info=INFO):
    return validate.sampling_for(validate.merged(asked, Parameters(max_tokens=default)), asked, prompt_tokens, info)


@pytest.mark.parametrize(
    ("asked", "default", "prompt_tokens", "expected"),
    [
        (Parameters(), None, 10, 90),
        (Parameters(), 20, 10, 20),
        (Parameters(), 20, 95, 5),
        (Parameters(min_tokens=30), 20, 10, 30),
        (Parameters(max_tokens=90), 20, 10, 90),
        (Parameters(max_tokens=0), 20, 100, 0),
    ],
)
def test_a_default_token_limit_gives_way(asked, default, prompt_tokens, expected):
    assert sampling(asked, default, prompt_tokens).max_tokens == expected


@pytest.mark.parametrize(
    ("asked", "prompt_tokens", "blocks", "message"),
    [
        (Parameters(max_tokens=91), 10, 50, "`max_tokens` must be at most 90, got 91"),
        (Parameters(min_tokens=91), 10, 50, "`min_tokens` must be at most 90, got 91"),
        (Parameters(max_tokens=3, min_tokens=4), 10, 50, "`min_tokens` must be at most the token limit, 3, got 4"),
        (Parameters(), 100, 50, "`prompt` has 100 tokens, but the model's context holds 100"),
        (Parameters(max_tokens=30), 10, 2, r"at most 22, got 30: .* the KV cache \(--kv_cache_size\) holds 32"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_limit(asked, prompt_tokens, blocks, message):
    with pytest.raises(InvalidRequest, match=message):
        sampling(
            asked,
            prompt_tokens=prompt_tokens,
            info=SimpleNamespace(encoder_len=None, max_model_len=100, cache_tokens=16 * blocks),
        )


@pytest.mark.parametrize(
    ("asked", "default", "expected"),
    [({}, None, 99), ({}, 20, 80), ({}, 4096, 50), ({"max_tokens": 70}, 20, 30), ({"min_tokens": 30}, 20, 70)],
)
def test_truncating_to_what_fits_leaves_room_for_both_prompt_and_reply(asked, default, expected):
    asked = Parameters(truncate=-1, **asked)
    assert validate.kept_tokens(validate.merged(asked, Parameters(max_tokens=default)), asked, INFO) == expected


@pytest.mark.parametrize("text", ["a" * 100, "a" * 40000], ids=len)
def test_every_part_of_a_chat_counts_towards_the_lane_of_large_prompts(text):
    prompts = [
        text,
        [1] * len(text),
        Chat(messages=[Message("user", text)]),
        Chat(messages=[Message("assistant", reasoning=text)]),
        Chat(messages=[Message("assistant", tool_calls=[ToolCall("a", "b", text)])]),
        Chat(messages=[], tools=[Tool("a", text)]),
        Chat(messages=[], tools=[Tool("a", parameters={"properties": {text: {}}})]),
        Chat(messages=[], template_kwargs={"documents": [*text]}),
    ]
    assert [_size_of([prompt]) > _LARGE_PROMPT for prompt in prompts] == [len(text) > 100] * len(prompts)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_generation_defaults_load_as_editors_save_them(tmp_path, encoding):
    path = tmp_path / "defaults.json"
    path.write_bytes(codecs.encode('{\r\n"max_new_tokens": 7, "stop": "é", "top_p": null\r\n}\r\n', encoding))
    defaults = validate.operator_defaults(Config(generation_defaults=str(path)))
    assert replace(defaults, stop=list(defaults.stop)) == Parameters(max_tokens=7, stop=["é"])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ('{"temprature": 1}', "has no 'temprature'"),
        ('{"top_p": 2}', "`top_p` must be from 0 to 1"),
        ('{"top_k": "many"}', "`top_k`"),
        ("{temperature: 1}", "line 1 column 2"),
        ('```json\n{"top_k": 1}\n```', "remove the lines of backticks"),
        ('{"top_k": 1 // few\n}', "remove the comment"),
        ('{"top_k": 1,\n}', "remove the last comma"),
        ("missing.json", "cannot read missing.json"),
    ],
)
def test_bad_generation_defaults_stop_the_start(given, message):
    with pytest.raises(StartupError, match=message):
        validate.operator_defaults(Config(generation_defaults=given))


def test_a_model_gives_its_sampling_settings_but_not_its_lengths():
    settings = {"temperature": 0.6, "top_k": 20.0, "top_p": None, "max_new_tokens": 5, "repetition_penalty": -1}
    assert validate.model_defaults(settings) == Parameters(temperature=0.6, top_k=20)
    assert validate.model_defaults(settings | {"do_sample": False}).temperature == 0
