"""Chat templates and prompts, read without a server."""

import json
from types import SimpleNamespace

import pytest

from kserve_llm.config import Config
from kserve_llm.errors import InvalidRequest, StartupError
from kserve_llm.parameters import Parameters
from kserve_llm.service.generate import Service
from kserve_llm.service.request import Chat, Message, Request
from kserve_llm.service.text.prompt import Prompts
from tests.support.tiny import BOS, tiny_tokenizer

INFO = SimpleNamespace(eos_token_ids=frozenset([2, 3]), max_model_len=2048, vocab_size=1000)
TEMPLATE = "{% for message in messages %}\né{{ message.content }}\n{% endfor %}\n"
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"]


def prompts(**settings):
    return Prompts(tiny_tokenizer(), Config(**settings), INFO)


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("text", [TEMPLATE, json.dumps({"chat_template": TEMPLATE}, indent=1)], ids=["jinja", "json"])
def test_a_chat_template_as_people_save_it(tmp_path, text, encoding):
    (file := tmp_path / "template").write_text(text, encoding, newline="\r\n")
    assert prompts(chat_template=str(file)).encode(Chat(messages=[Message("user", "fox")]), None).text == "éfox\n"


@pytest.mark.parametrize("text", ["", "{{ .Prompt }}", '{"model_type": "llama"}', '{"chat_template": null}'])
def test_a_file_that_is_no_chat_template_stops_the_start(tmp_path, text):
    (file := tmp_path / "template").write_text(text)
    with pytest.raises(StartupError, match="--chat_template must be one Jinja template"):
        prompts(chat_template=str(file))


@pytest.mark.parametrize(
    ("text", "prompt", "warned"),
    [
        (TEMPLATE, "éfox\n", None),
        (TEMPLATE + "\n\n", "éfox\n\n", "'\\n\\n' in line 4"),
        (TEMPLATE.replace("}}", "}} "), "éfox \n", "' ' in line 2"),
        (TEMPLATE.replace("messages %}", "messages -%} "), "éfox\n", None),
        (f"```jinja\n{TEMPLATE}```", "```jinja\néfox\n```", "'```jinja' in line 1"),
    ],
)
def test_stray_text_in_a_chat_template_stays_and_gets_a_warning(caplog, text, prompt, warned):
    assert prompts(chat_template=text).encode(Chat(messages=[Message("user", "fox")]), None).text == prompt
    assert caplog.messages == [f"--chat_template has {warned}, which becomes part of the prompt"] * bool(warned)


@pytest.mark.parametrize("words", [20, 2000])
def test_a_truncated_chat_keeps_its_bos_however_long_it_was(words):
    ids = prompts().encode(Chat(messages=[Message("user", "fox " * words)]), None, keep=8).ids
    assert (ids[0], ids.count(BOS), len(ids)) == (BOS, 1, 8)


def test_an_empty_prompt_is_refused_where_the_model_has_no_bos():
    service = SimpleNamespace(prompts=prompts(), info=INFO)
    service.prompts.tokenizer.bos_token = None
    with pytest.raises(InvalidRequest, match="this model has no BOS"):
        Service._encode(service, service.prompts, Request(prompts=[""], add_special_tokens=False), Parameters(), [])
