import json
import math
from collections import defaultdict

import aiohttp
import httpx
import openai
import pytest

from tests.api.openai.kit import post, refusal, say
from tests.support.server import wait_for

PATH = "/v1/completions"
WORDS = ["Say", "this", "is", "a", "test"]
GREEDY = {"temperature": 0, "ignore_eos": True}


def texts(events):
    joined = defaultdict(str)
    for choice in (choice for event in events for choice in event["choices"]):
        joined[choice["index"]] += choice["text"]
    return [joined[index] for index in range(len(joined))]


def test_greedy_text_is_transformers_own(server, client, reference):
    ids = post(server, "/tokenize", prompt="hello world")["tokens"]
    prompt_tokens = len(ids)
    for _ in range(16):
        ids.append(reference(ids)[-1].argmax().item())
    options = {"ignore_eos": True, "skip_special_tokens": False}
    reply = client.completions.create(model="tiny", prompt="hello world", temperature=0, extra_body=options)
    assert "<s>hello world" + reply.choices[0].text == post(server, "/detokenize", tokens=ids)["prompt"]
    assert (reply.choices[0].finish_reason, reply.object, reply.model) == ("length", "text_completion", "tiny")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (prompt_tokens, 16)


def test_each_form_of_prompt_gives_the_same_text(server):
    ids = post(server, "/tokenize", prompt="the fox")["tokens"]
    forms = ["the fox", ["the fox"], ids, [ids]]
    replies = [post(server, path, prompt=form, **GREEDY) for form in forms for path in (PATH, "/openai" + PATH)]
    assert len({(texts([reply])[0], reply["usage"]["prompt_tokens"]) for reply in replies}) == 1


def test_five_prompts_with_echo_give_five_choices_streamed_too(server):
    whole = texts([post(server, PATH, prompt=WORDS, echo=True, **GREEDY)])
    assert whole == [word + texts([post(server, PATH, prompt=word, **GREEDY)])[0] for word in WORDS]
    events = post(server, PATH, prompt=WORDS, echo=True, stream=True, **GREEDY)
    assert texts(events) == whole
    indexes = [event["choices"][0]["index"] for event in events]
    assert indexes != sorted(indexes)
    assert len({event["id"] for event in events}) == 1
    assert sum(event["choices"][0]["finish_reason"] == "length" for event in events) == 5
    assert not any("usage" in event for event in events)


def test_seeded_choices_differ_and_repeat(server):
    first, second = (texts([post(server, PATH, prompt="the", n=4, seed=7, ignore_eos=True)]) for _ in range(2))
    assert first == second
    assert len(set(first)) == 4


def test_streamed_usage_is_summed_with_each_prompt_once(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": [[1, 9, 10], [1, 11]], "n": 3, "max_tokens": 4, "ignore_eos": True}
    *events, last = post(server, PATH, stream=True, stream_options=options, **body)
    assert last["choices"] == []
    assert last["usage"] == post(server, PATH, **body)["usage"]
    assert (last["usage"]["prompt_tokens"], last["usage"]["total_tokens"]) == (5, 29)
    assert [event["usage"]["completion_tokens"] for event in events] == list(range(1, 25))


def test_prompts_and_choices_share_their_prefill(server):
    common = list(range(20, 180))
    before = server.metric("kserve_llm_prefix_hit_tokens_total")
    reply = post(server, PATH, prompt=[[*common, 200], [*common, 201]], n=3, max_tokens=2, cache_salt="shared")
    assert reply["usage"]["prompt_tokens_details"] == {"cached_tokens": 160}
    assert server.metric("kserve_llm_prefix_hit_tokens_total") - before == 5 * 160
    other_tenant = post(server, PATH, prompt=[*common, 200], max_tokens=1, cache_salt="other")
    assert other_tenant["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}


def test_one_invalid_prompt_queues_none(server):
    before = server.metric("kserve_llm_prompt_tokens_total")
    error = refusal(server, PATH, prompt=[[1, 9], [9] * 3000], stream=True)
    assert (error["param"], error["code"]) == ("prompt", "context_length_exceeded")
    post(server, PATH, prompt=[1], max_tokens=1)
    assert server.metric("kserve_llm_prompt_tokens_total") == before + 1


def test_all_choices_stop_when_the_client_leaves(server):
    cancelled = 'kserve_llm_finished_sequences_total{finish_reason="cancelled"'
    before = server.metric(cancelled)
    body = {"prompt": WORDS, "n": 2, "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with httpx.stream("POST", server.url + PATH, json=body, timeout=300) as response:
        next(response.iter_lines())
    wait_for(lambda: server.metric(cancelled) == before + 10, "all ten to be cancelled")


@pytest.mark.parametrize("stream", [False, True])
def test_echo_with_no_new_tokens_scores_the_prompt(server, reference, stream):
    ids = [1, *range(270, 310)]
    reply = post(server, PATH, prompt=ids, echo=True, logprobs=2, max_tokens=0, stream=stream)
    [choice] = (reply[0] if stream else reply)["choices"]
    logprobs, expected = choice["logprobs"], reference(ids)
    assert (logprobs["token_logprobs"][0], logprobs["top_logprobs"][0], choice["finish_reason"]) == (
        None,
        None,
        "length",
    )
    assert logprobs["token_logprobs"][1:] == pytest.approx(expected[range(40), ids[1:]].tolist(), abs=1e-3)
    best = [max(top.values()) for top in logprobs["top_logprobs"][1:]]
    assert best == pytest.approx(expected[:-1].max(-1).values.tolist(), abs=1e-3)


def test_scoring_as_lm_eval_does_gives_one_entry_more_than_the_prompt_even_for_eos(server):
    [choice] = post(server, PATH, prompt=[[9, 10, 11]], echo=True, logprobs=1, max_tokens=1, **say(""))["choices"]
    assert {len(column) for column in choice["logprobs"].values()} == {4}
    assert (choice["logprobs"]["tokens"][-1], choice["finish_reason"]) == ("</s>", "stop")


def test_offsets_point_into_the_text_and_streams_agree(server):
    body = {"prompt": "hello world", "echo": True, "logprobs": 0, **say(" the 🦊 is")}
    [choice] = post(server, PATH, **body)["choices"]
    logprobs = choice["logprobs"]
    assert choice["text"] == "hello world the 🦊 is"
    assert logprobs["tokens"][5:9] == ["bytes:\\xf0", "bytes:\\x9f", "bytes:\\xa6", "bytes:\\x8a"]
    assert logprobs["text_offset"] == [0, 0, 5, 11, 15, 16, 16, 16, 16, 17, 20]
    assert [list(top) for top in logprobs["top_logprobs"][1:]] == [[token] for token in logprobs["tokens"][1:]]
    pieces = [event["choices"][0]["logprobs"] for event in post(server, PATH, stream=True, **body)]
    assert {key: [item for piece in pieces for item in piece[key]] for key in logprobs} == logprobs


def test_prompt_logprobs_in_vllms_form(server, reference):
    ids = [1, 300, 301]
    [choice] = post(server, PATH, prompt=ids, prompt_logprobs=2, max_tokens=1)["choices"]
    first, _, last = choice["prompt_logprobs"]
    expected = reference(ids)[1]
    assert first is None
    assert last["301"]["logprob"] == pytest.approx(expected[301].item(), abs=1e-3)
    assert [last[str(token)]["rank"] for token in expected.topk(2).indices.tolist()] == [1, 2]


def test_prompt_logprobs_at_full_context(server):
    ids = [8 + index % 300 for index in range(2047)]
    reply = post(server, PATH, prompt=ids, echo=True, logprobs=20, max_tokens=1, n=2)
    assert [len(choice["logprobs"]["top_logprobs"]) for choice in reply["choices"]] == [2048, 2048]


def test_logprobs_stay_finite_where_tokens_are_masked(server):
    [choice] = post(server, PATH, prompt="a", guided_choice=["one"], logprobs=20)["choices"]
    assert choice["text"] == "one"
    assert all(math.isfinite(value) for top in choice["logprobs"]["top_logprobs"] for value in top.values())


def test_every_logprob_arrives_once_while_text_is_held_for_a_stop(server):
    events = post(server, PATH, prompt="a", stop="twice", logprobs=0, stream=True, **say(" two twice more"))
    assert texts(events) == [" two "]
    assert "".join(event["choices"][0]["logprobs"]["tokens"][0] for event in events) == " two twice"
    assert [event["choices"][0]["finish_reason"] for event in events][-2:] == [None, "stop"]


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({}, " one two three"),
        ({"skip_special_tokens": False}, " one<|tool|> two three"),
        ({"stop": ["wo"]}, " one t"),
        ({"stop": "wo", "include_stop_str_in_output": True}, " one two"),
        ({"stop_token_ids": [7]}, " one"),
        ({"stop": "", "suffix": "", "best_of": 1, "logit_bias": {}, "user": "u", "seed": None}, " one two three"),
    ],
)
def test_extra_fields(server, fields, text):
    assert texts([post(server, PATH, prompt="a", **say(" one<|tool|> two three"), **fields)]) == [text]


def test_truncation_and_bias(server):
    reply = post(
        server, PATH, prompt="the fox " * 2000, truncate_prompt_tokens=9, logit_bias={"265": 100}, max_tokens=3
    )
    assert (reply["usage"]["prompt_tokens"], texts([reply])) == (9, ["aaa"])


def test_an_error_after_the_200_makes_the_client_raise(client):
    lenient = client.copy(_extra_kwargs={"_strict_response_validation": False})  # its type forbids a null finish
    stream = lenient.completions.create(model="tiny", prompt="a", stream=True, extra_body=say(" one", fail=True))
    assert next(stream).choices[0].text == " one"
    with pytest.raises(openai.APIError, match="Script"):
        next(stream)


async def test_a_plain_reader_that_splits_on_blank_lines(server):
    text = " one\n\n鬱\u2028two"
    body = json.dumps({"prompt": "a", "stream": True, **say(text)})
    async with aiohttp.ClientSession() as session, session.post(server.url + PATH, data=body) as response:
        assert response.content_type == "text/event-stream"
        *blocks, done, rest = (await response.text()).split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(len(block.splitlines()) == 1 for block in blocks)
    assert texts(json.loads(block.removeprefix("data: ")) for block in blocks) == [text]
