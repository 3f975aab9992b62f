"""Constraints, tools and processors on a real server. Its model is random, so only enforcement makes a reply valid."""

import ast
import contextlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import jsonschema
import openai
import pytest

from tests.api.v2.kit import wait_for_load
from tests.support.server import serve
from tests.support.shared import ROOT
from tests.support.tiny import CHAT_TEMPLATE, EOS, SECOND_EOS

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "level": {"type": "integer", "minimum": 1, "maximum": 5},
    },
    "required": ["name", "level"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("save", "load")]
IMPORTABLE = {"PYTHONPATH": str(ROOT)}
MESSAGES = [{"role": "user", "content": "say hello"}]
# A script as users write them, with no guard around its start: the engine must not run it again.
SCRIPT = """
import sys
import kserve
from kserve_llm import LLMModel, LogitsProcessor, mount

class Say(LogitsProcessor):
    '''Wants a text, a character a token, and then to end. A grammar still has the last word.'''
    def __init__(self, tokenizer, text: str):
        self.wanted = [tokenizer.convert_tokens_to_ids(f"<0x{byte:02X}>") for byte in text.encode()]
        self.tokenizer, self.eos = tokenizer, tokenizer.eos_token_id
    def accept(self, token):
        piece = self.tokenizer.convert_ids_to_tokens(token)
        del self.wanted[: 1 if piece.startswith("<0x") else len(piece)]
    def apply(self, logits):
        logits[self.wanted[0] if self.wanted else self.eos] += 1000
        return logits

class Model(LLMModel):
    logits_processors = [Say]

flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
model = Model("tiny", flags["--model_id"], logits_processors=ENTRIES, **SETTINGS)
server = kserve.ModelServer(http_port=int(flags["--http_port"]), enable_grpc=False)
mount(server, host=flags["--host"])
server.start([model])
"""


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    entries = [f"{ROOT}/tests/sampling/plugins.py:{name}" for name in ("Count", "Broken")]
    entries += [f"{ROOT}/tests/support/plugins.py:Slow", f"{ROOT}/examples/custom_processor.py:Lipogram"]
    template = CHAT_TEMPLATE + "{{ thought | default('<think></think>') }}"
    # The cache is so small that a few long sequences preempt each other.
    settings = {"chat_template": template, "kv_cache_size": "1Mi", "max_model_len": 1536}
    script = tmp_path_factory.mktemp("script") / "serve.py"
    script.write_text(SCRIPT.replace("ENTRIES", repr(entries)).replace("SETTINGS", repr(settings)))
    with serve(tiny_model, program=[script], env=IMPORTABLE) as started:
        yield started


def post(server, path, body):
    return httpx.post(server.url + path, json=body, timeout=300)


def chat(server, **options):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    body = {"max_tokens": 400, "seed": 0} | options
    return client.chat.completions.create(model="tiny", messages=MESSAGES, extra_body=body)


def saying(text):
    return {"logits_processors": [{"name": "Say", "arguments": {"text": text}}], "temperature": 0}


def v2(server, **parameters):
    body = {"text_input": "say", "parameters": {"max_tokens": 400, "details": True} | parameters}
    return post(server, "/v2/models/tiny/generate", body)


def tgi(server, **parameters):
    return post(server, "/generate", {"inputs": "say", "parameters": {"max_new_tokens": 400} | parameters})


@contextlib.contextmanager
def an_unharmed_neighbour(server, release):
    """A request runs from before the block until after it, and must give the reply that it gives alone."""
    asked = {"seed": 1, "ignore_eos": True}
    alone = v2(server, **asked).json()["text_output"]
    with ThreadPoolExecutor() as pool:
        wait_for_load(server, 0)
        slow = {"name": "Slow", "arguments": {"until": str(release)}}
        neighbour = pool.submit(v2, server, logits_processors=[slow], **asked)
        try:
            wait_for_load(server, 1)
            yield
            assert not neighbour.done()
        finally:
            release.touch()
    assert neighbour.result().json()["text_output"] == alone


def test_every_dialect_enforces_a_schema(server):
    named = {"name": "a", "schema": SCHEMA}
    responses = {"model": "tiny", "input": "say", "text": {"format": {"type": "json_schema", **named}}}
    completions = {"model": "tiny", "prompt": "say", "max_tokens": 400, "guided_json": json.dumps(SCHEMA)}
    texts = [
        v2(server, grammar={"type": "json", "value": SCHEMA}).json()["text_output"],
        v2(server, structured_outputs=json.dumps({"json": SCHEMA})).json()["text_output"],
        tgi(server, grammar={"type": "json", "value": json.dumps(SCHEMA)}).json()["generated_text"],
        tgi(server, schema=SCHEMA).json()["generated_text"],
        tgi(server, response_format={"type": "json_object", "schema": SCHEMA}).json()["generated_text"],
        chat(server, response_format={"type": "json_schema", "json_schema": named}).choices[0].message.content,
        post(server, "/v1/completions", completions).json()["choices"][0]["text"],
        post(server, "/v1/responses", responses).json()["output"][0]["content"][0]["text"],
    ]
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)


def test_a_schema_of_unknown_keywords_is_refused_and_neighbours_are_unharmed(server, tmp_path):
    body = {"inputs": "say", "parameters": {"grammar": {"type": "json", "value": {"abc": "def"}}}}
    with an_unharmed_neighbour(server, tmp_path / "release"):
        for path in ("/generate", "/generate_stream"):
            response = post(server, path, body)
            assert response.status_code == 422
            assert "'abc'" in response.json()["error"]


def test_a_lark_arithmetic_grammar_gives_valid_output_that_ends(server):
    grammar = 'start: sum\nsum: atom | sum ("+" | "*") atom\natom: NUMBER | "(" sum ")"\nNUMBER: /[1-9][0-9]?/'
    for choice in chat(server, guided_grammar=grammar, n=6, logit_bias={EOS: 3}).choices:
        assert choice.finish_reason == "stop"
        assert re.fullmatch(r"[\d+*()]+", choice.message.content)
        ast.parse(choice.message.content, mode="eval")


@pytest.mark.parametrize("prompt", ["say", "<s>"])
def test_a_leading_space_and_a_special_tokens_text_survive(server, prompt):
    body = {"inputs": prompt, "parameters": {"guided_choice": [" the</s> fox"]}}
    assert post(server, "/generate", body).json()["generated_text"] == " the</s> fox"


@pytest.mark.parametrize(
    "options",
    [
        {"logit_bias": {EOS: 100, SECOND_EOS: 100}},
        {"min_tokens": 300},
        {"ignore_eos": True},
        {"repetition_penalty": 2, "frequency_penalty": 2, "presence_penalty": 2},
        {"temperature": 2, "top_k": 1, "top_p": 0.01},
        saying("not JSON"),
    ],
    ids=lambda options: next(iter(options)),
)
def test_no_parameter_makes_a_reply_invalid(server, options):
    for choice in chat(server, guided_json=SCHEMA, n=3, **options).choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)


def test_a_reply_that_is_cut_says_length(server, kit):
    for cut in ({"max_tokens": 3}, {"stop": ["level"]}, {"stop": ["}"]}, {"stop_token_ids": [kit.id("l")]}):
        assert chat(server, guided_json=SCHEMA, **cut).choices[0].finish_reason == "length"
        assert chat(server, tools=TOOLS, tool_choice="required", **cut).choices[0].finish_reason == "length"
        assert v2(server, guided_json=SCHEMA, **cut).json()["details"]["finish_reason"] == "length"


def test_the_constraint_starts_after_the_thinking(server):
    for thought, text in (("", "<think>\nno\n</think>"), ("<think>\n", "no\n</think>")):
        options = {"chat_template_kwargs": {"thought": thought}} | saying(text)
        message = chat(server, guided_json=SCHEMA, **options).choices[0].message
        assert message.reasoning_content == "no"
        jsonschema.validate(json.loads(message.content), SCHEMA)


def test_a_call_that_starts_in_auto_is_enforced(server):
    choice = chat(server, tools=TOOLS, **saying('Yes.\n<tool_call>\n{"name": "erase"')).choices[0]
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Yes.")
    (call,) = choice.message.tool_calls
    assert call.function.name in ("save", "load")
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)


def test_tool_choice(server):
    plain = chat(server, tools=TOOLS, **saying("No call.")).choices[0]
    assert (plain.finish_reason, plain.message.content, plain.message.tool_calls) == ("stop", "No call.", None)
    none = chat(server, tools=TOOLS, tool_choice="none", **saying("<tool_call>x")).choices[0]
    assert (none.message.content, none.message.tool_calls) == ("<tool_call>x", None)
    for choice in chat(
        server, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "load"}}, n=3
    ).choices:
        assert [call.function.name for call in choice.message.tool_calls] == ["load"]


def test_parallel_calls_stream_as_deltas(server):
    arguments = '{"name": "é}", "level": 2}'
    text = "\n".join(
        f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>' for name in ("save", "load")
    )
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    with client.chat.completions.stream(
        model="tiny", messages=MESSAGES, tools=TOOLS, extra_body=saying(text)
    ) as stream:
        deltas = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        calls = stream.get_final_completion().choices[0].message.tool_calls
    assert [(call.function.name, call.function.arguments) for call in calls] == [
        ("save", arguments),
        ("load", arguments),
    ]
    assert len(deltas) > 10
    assert len(chat(server, tools=TOOLS, parallel_tool_calls=False, **saying(text)).choices[0].message.tool_calls) == 1
    flat = [{"type": "function", **tool["function"]} for tool in TOOLS]
    output = client.responses.create(model="tiny", input="say", tools=flat, extra_body=saying(text)).output
    assert [(item.name, item.arguments) for item in output] == [("save", arguments), ("load", arguments)]


def test_each_sequence_has_its_own_state_through_preemption(server):
    def preemptions():
        lines = httpx.get(f"{server.url}/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if re.match(r"[\w:]+preemptions_total", line))

    before = preemptions()
    body = {"model": "tiny", "prompt": "say", "n": 12, "max_tokens": 300, "logprobs": 0}
    counted = post(
        server, "/v1/completions", body | {"logits_processors": [{"name": "Count", "arguments": {"first": 40}}]}
    )
    assert counted.status_code == 200, counted.text  # the processor asserts what it sees
    assert counted.json()["usage"]["completion_tokens"] == 12 * 300
    assert len({choice["text"] for choice in counted.json()["choices"]}) == 1
    assert (between := preemptions()) > before
    for choice in post(server, "/v1/completions", body | {"guided_regex": r"(\d[a-c]){140}"}).json()["choices"]:
        assert re.fullmatch(r"(\d[a-c]){140}", choice["text"])
    assert preemptions() > between


def test_a_broken_processor_fails_its_own_request_alone(server, tmp_path):
    with an_unharmed_neighbour(server, tmp_path / "release"):
        for how in ("nan", "shape", "exit", "/secret/path"):
            response = v2(server, logits_processors=[{"name": "Broken", "arguments": {"how": how}}])
            assert response.status_code == 424
            assert "Broken" in response.text
            assert "secret" not in response.text


def test_a_processor_is_checked_before_it_is_queued(server):
    for entry in ("Missing", {"name": "Count", "arguments": {"first": "a"}}):
        body = {"text_input": "say", "parameters": {"logits_processors": [entry]}}
        assert post(server, "/v2/models/tiny/generate_stream", body).status_code == 422


def test_the_example_processor(server):
    command = [sys.executable, ROOT / "examples/custom_processor.py", server.url]
    text = subprocess.check_output(command, env=os.environ | IMPORTABLE, text=True)
    assert text.strip()
    assert "e" not in text
    for names, reply in (([], "ee"), (["Lipogram"], "oo")):
        options = saying("ee")
        options["logits_processors"] += names
        assert chat(server, guided_regex="ee|oo", **options).choices[0].message.content == reply
