import json
import math
import subprocess
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
import yaml

from tests.api.v2.kit import body, connect, generate, joined, scripted, stream
from tests.support.server import ROOT
from tests.support.shared import shared_file
from tests.support.tiny import BOS

GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}


def ids_of(reply):
    return [token["id"] for token in reply["details"]["logprobs"]]


def draw(client, prompt="hello", **parameters):
    return ids_of(generate(client, prompt, **{"details": True, "ignore_eos": True} | parameters))


def conforms(value, name, document):
    jsonschema.validate(value, {"$ref": f"#/components/schemas/{name}", "components": document["components"]})


@pytest.mark.parametrize("whose", ["the protocol's", "ours"])
def test_replies_fit_the_schema(client, whose):
    ours = whose == "ours"
    file = ROOT / "openapi/v2.json" if ours else shared_file("data/specs/generate_rest.yaml")
    document = yaml.safe_load(file.read_text())
    flags = {f"return_{name}": True for name in ("finish_reason", "logprobs", "cumulative_logprob", "num_input_tokens")}
    for parameters in ({}, {"details": True}, {"top_logprobs": 2, "prompt_logprobs": 1}, flags):
        conforms(generate(client, **parameters), "GenerateResponse", document)
        for event in stream(client, **parameters):
            conforms(event, "GenerateStreamResponse", document)
    refusal = client.post("generate", json={}).json()
    conforms(refusal, "ErrorResponse" if ours else "GenerateErrorResponse", document)


def test_the_defaults_are_the_protocols(client):
    assert generate(client).keys() == {"text_output", "model_name", "model_version"}
    assert len(draw(client, seed=1)) == 20
    assert draw(client, seed=1) == draw(client, seed=1, temperature=1) != draw(client, seed=1, temperature=0)


def test_versions_and_names(client):
    for path in ("tiny", "tiny/versions/1", "org/alias", "org/alias/versions/1"):
        reply = client.post(f"{client.root}/v2/models/{path}/generate", json=body(**GREEDY)).json()
        assert reply == generate(client, **GREEDY) | {"model_name": "tiny", "model_version": "1"}
        assert client.get(f"{client.root}/v2/models/{path}/ready").json() == {"name": "tiny", "ready": True}
        assert client.get(f"{client.root}/v2/models/{path}").json()["versions"] == ["1"]
    for path, hint in (("tiny/versions/2", "it has 1"), ("other", "there are: tiny")):
        response = client.post(f"{client.root}/v2/models/{path}/generate_stream", json=body())
        assert response.status_code == 404
        assert hint in response.json()["error"]


def test_a_stream_has_a_token_in_each_event_and_details_in_the_last(client):
    whole, events = generate(client, details=True, seed=3, **GREEDY), stream(client, seed=3, **GREEDY)
    assert [event["token"] for event in events] == whole["details"].pop("logprobs")
    assert joined(events) == whole["text_output"]
    assert ["details" in event for event in events] == [False] * 5 + [True]
    assert events[-1]["details"] == whole["details"] | {"token": events[-1]["token"]}
    assert whole["details"] == {"finish_reason": "length", "prompt_tokens": 2, "generated_tokens": 6, "seed": 3}


def test_logprobs_are_the_models_own(client, tiny_model, tokenizer):
    from tests.support.runner import reference_logprobs

    prompt = tokenizer.encode("this is a test")
    asked = {"temperature": 0.5, "logit_bias": {"300": 8}, "top_k": 3, "top_logprobs": 3, "prompt_logprobs": 2}
    details = generate(client, "this is a test", max_tokens=5, ignore_eos=True, seed=0, **asked)["details"]
    first, *scored = details["prompt_logprobs"] + details["logprobs"]
    assert (first["id"], first["logprob"]) == (BOS, None)
    assert [token["id"] for token in details["prompt_logprobs"]] == prompt
    (expected,) = reference_logprobs(tiny_model, [[BOS] + [token["id"] for token in scored]])
    for position, (token, row) in enumerate(zip(scored, expected[:-1], strict=True)):
        assert token["logprob"] == pytest.approx(row[token["id"]].item(), abs=1e-3)
        top = row.topk(2 if position < len(prompt) - 1 else 3).indices.tolist()
        assert [each["id"] for each in token["top_logprobs"]] == top
    assert stream(client, "this is a test", **asked)[-1]["details"]["prompt_logprobs"] == details["prompt_logprobs"]


def test_logprobs_under_a_mask_are_finite(client):
    reply = generate(client, guided_choice=["fox"], top_logprobs=20)
    assert reply["text_output"] == "fox"
    tokens = reply["details"]["logprobs"]
    assert all(math.isfinite(each["logprob"]) for token in tokens for each in (token, *token["top_logprobs"]))


def test_a_reply_is_the_same_alone_and_among_others(client):
    asks = [{"seed": 7}, {"temperature": 0, "seed": 0}]

    def ask(parameters):
        return generate(client, "say one two", details=True, max_tokens=40, ignore_eos=True, **parameters)

    alone = [ask(parameters) for parameters in asks]
    with ThreadPoolExecutor(12) as pool:
        replies = list(pool.map(ask, [{}, *asks] * 8))
    assert [replies[1::3], replies[2::3]] == [[reply] * 8 for reply in alone]
    assert len({reply["text_output"] for reply in replies[::3]}) == 8
    assert ask({"seed": replies[0]["details"]["seed"]}) == replies[0]


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 0.001}, {"min_p": 1}])
def test_the_narrowest_draw_is_greedy(client, narrowing):
    assert draw(client, seed=1, **narrowing) == draw(client, temperature=0)


def test_a_typical_draw_differs(client):
    assert draw(client, seed=1, typical_p=0.01) != draw(client, seed=1)


@pytest.mark.parametrize("penalty", [{"repetition_penalty": 50}, {"presence_penalty": 2}, {"frequency_penalty": 2}])
def test_penalties_lessen_repeats(client, penalty):
    plain, penalized = (set(draw(client, temperature=0, max_tokens=100, **each)) for each in ({}, penalty))
    assert len(penalized) > len(plain)


def test_truncate_keeps_the_end(client):
    for spelling in ("truncate", "truncate_prompt_tokens"):
        tokens = generate(client, "one two three fox", prompt_logprobs=0, **{spelling: 3})["details"]["prompt_logprobs"]
        assert len(tokens) == 3
        assert tokens[-1]["text"] == " fox"


@pytest.mark.parametrize(
    "request_body",
    [
        {"text_input": ["hello"], "stream": True, **GREEDY},
        {"text_input": "hello", "max_tokens": 99, "parameters": GREEDY},
        {"text_input": "hello", "sampling_parameters": GREEDY, "parameters": {"sampling_parameters": {"top_p": 1}}},
        {"text_input": "hello", "parameters": {"max_tokens": 99}, "sampling_parameters": json.dumps(GREEDY)},
        {"text_input": "hello", "parameters": {"sampling_parameters": GREEDY | {"temperature": "0"}}},
        body(**GREEDY | {"max_tokens": 2000, "max_completion_tokens": 6}),
        body(**GREEDY, top_p=None, stop=[], n=1, adapter_id=None, unknown=None, exclude_input_in_output=True),
    ],
)
def test_tritons_spellings(client, request_body):
    assert client.post("generate", json=request_body).json() == generate(client, **GREEDY)


def test_a_constraint_nested_as_json_in_json(client):
    inner = json.dumps({"structured_outputs": json.dumps({"regex": "[0-9]{3}"})})
    text = client.post("generate", json={"text_input": "a", "sampling_parameters": inner}).json()["text_output"]
    assert (len(text), text.isdigit()) == (3, True)


@pytest.mark.parametrize("flag", [{"return_full_text": True}, {"exclude_input_in_output": False}])
def test_the_prompt_is_prepended_on_request(client, flag):
    expected = "hello" + generate(client, **GREEDY)["text_output"]
    assert generate(client, **GREEDY, **flag)["text_output"] == joined(stream(client, **GREEDY, **flag)) == expected


def test_tritons_additional_outputs(client):
    names = ("finish_reason", "cumulative_logprob", "logprobs", "num_input_tokens", "num_output_tokens")
    flags = {f"return_{name}": True for name in names}
    reply = client.post("generate", json={"id": "7", **flags, **body(logprobs=2, **GREEDY)}).json()
    tokens = reply["details"]["logprobs"]
    assert [reply[name] for name in ("id", "finish_reason", *names[3:])] == ["7", "length", 2, 6]
    assert reply["cumulative_logprob"] == pytest.approx(sum(token["logprob"] for token in tokens))
    first = {"logprob": tokens[0]["logprob"], "rank": 1, "decoded_token": tokens[0]["top_logprobs"][0]["text"]}
    assert json.loads(reply["logprobs"])[0][str(tokens[0]["id"])] == first
    events = stream(client, **flags, **GREEDY)
    assert [event["finish_reason"] for event in events] == ["None"] * 5 + ["length"]
    assert events[-1]["cumulative_logprob"] == reply["cumulative_logprob"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_body_as_people_save_it(client, encoding):
    text = json.dumps(body("héllo", **GREEDY), indent=1, ensure_ascii=False).replace("\n", "\r\n")
    assert client.post("generate/", content=text.encode(encoding)).json() == generate(client, "héllo", **GREEDY)


@pytest.mark.parametrize("route", ["generate", "generate_stream"])
@pytest.mark.parametrize(
    ("request_body", "message"),
    [
        ({}, "`text_input` is required"),
        ([], "the body must be a JSON object"),
        ({"text_input": 5}, "`text_input` must be a valid string"),
        ({"text_input": ["a", "b"]}, "`text_input` must be one string"),
        (body(mirostat=1), "`parameters.mirostat` is not a field"),
        (body() | {"mirostat": 1}, "`mirostat` is not a field"),
        (body(sampling_parameters='{"mirostat": 1}'), "`sampling_parameters.mirostat` is not a field"),
        (body(sampling_parameters="{"), "`sampling_parameters` is not valid JSON"),
        (body(sampling_parameters="[]"), "`sampling_parameters` must be a JSON object"),
        (body(max_tokens=0), "`parameters.max_tokens` must be greater than or equal to 1"),
        (body(max_tokens=True), "`parameters.max_tokens` must be a number"),
        (body(max_new_tokens=5000), "`max_new_tokens` must be at most 2046"),
        (body(temperature=-1), "`temperature` must be from 0"),
        (body(logprobs=21), "`logprobs` must be from 0 to 20"),
        (body(logit_bias={"99999": 1}), "`logit_bias` must name token ids"),
        (body(n=2), "`n` must be 1"),
        (body("fox " * 3000), "`text_input` has 3002 tokens"),
    ],
)
def test_an_invalid_request_is_a_real_422(client, route, request_body, message):
    response = client.post(route, json=request_body)
    assert (response.status_code, response.headers["content-type"]) == (422, "application/json")
    assert response.json()["error"].startswith(message)


def test_a_failure_after_the_start_is_the_last_event(client):
    failing = scripted([300, 301], then_fail=True)
    *tokens, last = stream(client, **failing)
    assert [event["token"]["id"] for event in tokens] == [300, 301]
    assert last["error_type"] == "generation"
    assert client.post("generate", json=body(**failing)).status_code == 424


def test_the_curl_example_on_a_real_model(smol_server):
    command = ["sh", ROOT / "examples/v2_curl.sh", smol_server.url, smol_server.name]
    whole, *lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split("\n")
    text = json.loads(whole)["text_output"]
    assert text.startswith(" Paris")
    assert joined(json.loads(line.removeprefix("data: ")) for line in lines if line) == text
    with connect(smol_server) as client:
        events = stream(client, "Animals:", guided_choice=[" 🦊 鬱"])
    assert joined(events) == " 🦊 鬱"
