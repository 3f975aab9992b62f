"""The routes on the wire, against TGI's own OpenAPI document and against transformers."""

import json

import httpx
import jsonschema
import pytest
import torch
from pydantic import TypeAdapter
from transformers import AutoModelForCausalLM, AutoTokenizer

from kserve_llm.api.http.routing import ErrorResponse
from kserve_llm.api.tgi import schemas
from tests.support.adapters import peft_model
from tests.support.server import KEYED
from tests.support.shared import shared_file

PROMPT = "this is a test of the"


@pytest.fixture
def http(tgi_server):
    with httpx.Client(base_url=tgi_server.url, timeout=120) as client:
        yield client


def post(http, path="/generate", inputs=PROMPT, **parameters):
    return http.post(path, json={"inputs": inputs, "parameters": {"max_new_tokens": 12} | parameters})


def generate(http, **parameters):
    return post(http, **parameters).raise_for_status().json()


def events(response):
    assert response.headers["content-type"].startswith("text/event-stream")
    return [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: ")]


def greedy(model, tokenizer):
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids
    return model.generate(input_ids=prompt, max_new_tokens=12, do_sample=False)[0].tolist(), prompt.shape[1]


def with_nulls(schema):
    """OpenAPI 3.0's `nullable`, as JSON Schema."""
    if isinstance(schema, list):
        return [with_nulls(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    converted = {key: with_nulls(value) for key, value in schema.items()}
    return {"anyOf": [converted, {"type": "null"}]} if schema.get("nullable") else converted


def test_replies_are_valid_against_tgis_openapi_and_ours(http):
    components = with_nulls(json.loads(shared_file("data/specs/tgi_openapi.json").read_text())["components"])

    types = vars(schemas) | {"TokenizeResponse": list[schemas.SimpleToken], "ErrorResponse": ErrorResponse}

    def check(name, value):
        schema = {"$ref": f"#/components/schemas/{name}", "components": components}
        jsonschema.Draft7Validator(schema).validate(value)
        ours = TypeAdapter(types[name])
        assert ours.dump_python(ours.validate_python(value), exclude_unset=True) == value

    rich = {"details": True, "top_n_tokens": 2, "return_k_alternatives": 3, "do_sample": True}
    for parameters in ({}, {"details": True}, rich, rich | {"best_of": 2, "decoder_input_details": True}):
        check("GenerateResponse", generate(http, **parameters))
        (listed,) = generate(http, path="/", **parameters)
        check("GenerateResponse", listed)
    for parameters in ({}, rich):
        for event in events(post(http, "/generate_stream", **parameters)):
            check("StreamResponse", event)
    check("Info", http.get("/info").json())
    check("TokenizeResponse", generate(http, path="/tokenize"))
    check("ErrorResponse", post(http, top_p=2).json())
    with pytest.raises(jsonschema.ValidationError):
        check("GenerateResponse", {"generated_text": "", "details": {}})


def test_tokens_and_logprobs_are_those_of_transformers(http, tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    ids, length = greedy(model, AutoTokenizer.from_pretrained(tiny_model))
    with torch.no_grad():
        expected = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    response = post(http, decoder_input_details=True, top_n_tokens=3, return_k_alternatives=2)
    details = response.json()["details"]
    first, *scored = details["prefill"] + details["tokens"]
    assert [token["id"] for token in (first, *scored)] == ids
    assert first["logprob"] is None
    assert [token["logprob"] for token in scored] == pytest.approx(
        [expected[position, token].item() for position, token in enumerate(ids[1:])], abs=1e-3
    )
    top = expected[length - 1 : -1].topk(3).indices.tolist()
    assert [[token["id"] for token in tokens] for tokens in details["top_tokens"]] == top
    assert [[each["id"] for each in token["alternative_tokens"]] for token in details["tokens"]] == [t[:2] for t in top]
    assert (details["prompt_tokens"], details["generated_tokens"], details["seed"]) == (length, len(ids) - length, None)
    headers = {name: float(value) for name, value in response.headers.items() if "time" in name or "tokens" in name}
    assert (headers["x-prompt-tokens"], headers["x-generated-tokens"]) == (length, len(ids) - length)
    parts = sum(headers[f"x-{part}-time"] for part in ("validation", "queue", "inference"))
    assert parts == pytest.approx(headers["x-total-time"], abs=3)


def test_an_adapter_by_each_spelling(http, served_adapters, tiny_model):
    ids, length = greedy(peft_model(tiny_model, served_adapters / "tuned/2"), AutoTokenizer.from_pretrained(tiny_model))
    assert [token["id"] for token in generate(http, details=True)["details"]["tokens"]] != ids[length:]
    for spelling in (
        {"adapter_id": "tuned"},
        {"path": "/acme/deployments/v2/llms/tiny/generate", "adapter_id": "tuned", "adapter_source": "pbase"},
        {"path": "/acme/deployments/v2/llms/tuned/generate"},
    ):
        assert [token["id"] for token in generate(http, details=True, **spelling)["details"]["tokens"]] == ids[length:]


@pytest.mark.parametrize(
    ("parameters", "samples"),
    [
        ({}, False),
        ({"watermark": 0, "apply_chat_template": "false"}, False),
        ({"seed": 3, "do_sample": False, "watermark": False, "stop": [], "top_k": None, "api_token": None}, False),
        ({"temperature": 1, "top_p": 1}, False),
        ({"temperature": 0, "do_sample": True, "top_k": 5}, False),
        ({"do_sample": True}, True),
        ({"do_sample": False, "temperature": 0.9}, True),
        ({"top_k": 50}, True),
        ({"top_p": 0.9}, True),
        ({"typical_p": 0.9}, True),
    ],
)
def test_when_tgi_samples(http, parameters, samples):
    reply = generate(http, details=True, **parameters)
    seed = reply["details"]["seed"]
    assert (seed is not None) == samples
    assert (reply["generated_text"] != generate(http)["generated_text"]) == samples
    assert generate(http, details=True, **parameters | {"seed": seed}) == reply


def test_defaults_come_from_the_request_the_operator_then_tgi(guarded_server):
    with httpx.Client(base_url=guarded_server.url, headers=KEYED, timeout=120) as http:
        details = generate(http, max_new_tokens=None, ignore_eos_token=True, details=True)["details"]
        assert details["generated_tokens"] == 3
        assert details["seed"] is not None
        assert generate(http, do_sample=False, details=True)["details"]["seed"] is None


def test_the_default_length_is_the_rest_of_the_context(http):
    details = generate(http, inputs="the " * 2000, max_new_tokens=None, ignore_eos_token=True, details=True)["details"]
    assert details["prompt_tokens"] + details["generated_tokens"] == http.get("/info").json()["max_total_tokens"]


def test_best_of_returns_the_likeliest(http):
    reply = generate(http, best_of=4, do_sample=True, seed=1, details=True, return_full_text=True)
    sequences = [reply["details"], *reply["details"]["best_of_sequences"]]
    means = [sum(token["logprob"] for token in each["tokens"]) / each["generated_tokens"] for each in sequences]
    assert len(set(means)) == 4
    assert means == sorted(means, reverse=True)
    assert all(each["generated_text"].startswith(PROMPT) for each in (reply, *sequences[1:]))


@pytest.mark.parametrize("seed", range(8))
def test_a_stream_joins_to_the_reply_and_keeps_the_stop_text(http, seed):
    drawn = {"do_sample": True, "seed": seed, "max_new_tokens": 40, "details": True, "ignore_eos_token": True}
    text = generate(http, **drawn)["generated_text"]
    stop = text[len(text) // 2 :][:2]
    drawn["stop"] = [stop, text[:3] + "never"]
    reply, streamed = generate(http, **drawn), events(post(http, "/generate_stream", **drawn))
    assert reply["generated_text"] == text[: text.index(stop) + 2] == streamed[-1]["generated_text"]
    assert "".join(event["token"]["text"] for event in streamed) == reply["generated_text"]
    assert [event["index"] for event in streamed] == list(range(1, len(streamed) + 1))
    assert streamed[-1]["details"]["finish_reason"] == reply["details"]["finish_reason"] == "stop_sequence"
    for event, token in zip(streamed[:-1], reply["details"]["tokens"][:-1], strict=True):
        assert event["generated_text"] is event["details"] is None
        assert event["token"] == token | ({"text": ""} if token["special"] else {})


def test_the_end_marker_is_in_the_details_and_never_in_the_text(http):
    asked = {"grammar": {"type": "regex", "value": "🦊"}, "details": True}
    reply, streamed = generate(http, **asked), events(post(http, "/generate_stream", **asked))
    assert reply["generated_text"] == "".join(event["token"]["text"] for event in streamed) == "🦊"
    assert reply["details"]["finish_reason"] == "eos_token"
    assert reply["details"]["tokens"][-1]["text"] in ("</s>", "<|end|>")
    assert streamed[-1]["token"]["special"]


@pytest.mark.parametrize("path", ["/", "/generate", "/acme/deployments/v2/llms/tiny/generate_stream"])
def test_the_stream_flag(http, path):
    body = {"inputs": PROMPT, "parameters": {"max_new_tokens": 12, "return_full_text": True}, "stream": True}
    assert events(http.post(path, json=body))[-1]["generated_text"] == PROMPT + generate(http)["generated_text"]


@pytest.mark.parametrize(
    ("parameters", "named"),
    [
        ({"max_new_tokens": 0}, "max_new_tokens`"),
        ({"max_new_tokens": 5000}, "`max_new_tokens` must be at most"),
        ({"inputs": "the " * 3000}, "`inputs` has"),
        ({"inputs": ["a"]}, "`inputs`"),
        ({"top_n_tokens": 21}, "`top_n_tokens`"),
        ({"return_k_alternatives": 21, "top_n_tokens": 1}, "`return_k_alternatives`"),
        ({"best_of": 0}, "`best_of`"),
        ({"best_of": 2}, "`best_of`"),
        ({"seed": -1}, "seed`"),
        ({"temperature": True}, "temperature`"),
        ({"watermark": True}, "watermark`"),
        ({"apply_chat_template": True}, "/v1/chat/completions"),
        ({"api_token": "hf_secret"}, "api_token`"),
        ({"max_tokens": 3}, "max_tokens` is not a field"),
        ({"grammar": {"type": "json", "value": {"abc": "def"}}}, "abc"),
    ],
)
@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
def test_bad_requests_are_refused_by_name(http, path, parameters, named):
    response = post(http, path, **parameters)
    assert (response.status_code, response.json()["error_type"]) == (422, "validation")
    assert named in response.json()["error"]
    assert "hf_secret" not in response.text


@pytest.mark.parametrize("parameters", [{"best_of": 2, "do_sample": True}, {"decoder_input_details": True}])
def test_what_a_stream_cannot_carry_is_refused(http, parameters):
    response = post(http, "/generate_stream", **parameters)
    assert response.status_code == 422
    assert "in a stream" in response.json()["error"]


def test_unknown_names(http):
    for response in (post(http, adapter_id="absent"), post(http, "/acme/deployments/v2/llms/absent/generate")):
        assert (response.status_code, response.json()["error_type"]) == (404, "not_found")


def test_an_error_in_a_stream_is_its_last_event(http):
    failing = {"logits_processors": ["Failing"], "ignore_eos_token": True}
    *tokens, last = events(post(http, "/generate_stream", **failing))
    assert (len(tokens), last["error_type"]) == (3, "generation")
    assert post(http, **failing).status_code == 424


def test_tokenize(http, tiny_model):
    text = "hello é🦊 world"
    tokens = generate(http, path="/tokenize", inputs=text)
    assert [token["id"] for token in tokens] == AutoTokenizer.from_pretrained(tiny_model)(text).input_ids
    assert tokens[-1] | {"id": 0} == {"id": 0, "text": " world", "start": 8, "stop": 14}
    for inputs in (5, "a" * 2**20):
        refusal = http.post("/tokenize", json={"inputs": inputs})
        assert refusal.status_code == 422
        assert refusal.json()["error"].startswith("`inputs`")


def test_info_and_health(http):
    assert http.get("/health").status_code == http.get("/ping").status_code == 200
    info = http.get("/info").json()
    assert info["model_id"] == "tiny"  # and not its folder
    for tokens, status in ((info["max_input_tokens"], 200), (info["max_input_tokens"] + 1, 422)):
        assert post(http, inputs="the " * 3000, truncate=tokens, max_new_tokens=1).status_code == status


def test_one_greedy_prompt_gives_one_text_in_every_dialect(http):
    text, options = generate(http)["generated_text"], {"max_tokens": 12, "temperature": 0}
    v2, openai = {"text_input": PROMPT, "parameters": options}, {"prompt": PROMPT, **options}
    tensor = {"name": "text_input", "shape": [1], "datatype": "BYTES", "data": [PROMPT]}
    infer = http.post("/v2/models/tiny/infer", json={"inputs": [tensor], "parameters": options})
    chunks = http.post("/v1/completions", json=openai | {"stream": True}).text.split("\n\n")[:-2]
    assert text
    assert {
        "".join(event["token"]["text"] for event in events(post(http, "/generate_stream"))),
        http.post("/v2/models/tiny/generate", json=v2).json()["text_output"],
        "".join(event["text_output"] for event in events(http.post("/v2/models/tiny/generate_stream", json=v2))),
        infer.json()["outputs"][0]["data"][0],
        http.post("/v1/completions", json=openai).json()["choices"][0]["text"],
        "".join(json.loads(chunk[6:])["choices"][0]["text"] for chunk in chunks),
    } == {text}
