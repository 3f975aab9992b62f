import asyncio
import tracemalloc

import httpx
import openai
import pytest

from kserve_llm.api.openai.responses.routes import _ITEM, _to_store
from kserve_llm.api.openai.responses.store import ResponseStore, StoredItem, StoredResponse
from kserve_llm.config import Config
from tests.api.openai.kit import HELLO, WEATHER, call_text, post, refusal, say
from tests.support.server import KEYS, wait_for

PATH = "/v1/responses"
SHORT = {"max_output_tokens": 6, "temperature": 0, "ignore_eos": True}
TOOLS = [{"type": "function", **WEATHER}]


def outcome(response):
    return response["usage"]["input_tokens"], response["output"][0]["content"]


def reference(item):
    return {"type": "item_reference", "id": item["id"]}


@pytest.mark.parametrize("stream", [False, True])
def test_a_conversation_is_the_same_by_id_by_reference_or_resent(server, stream):
    script = say("<think>hm</think>\n\nwait\n" + call_text("Oslo"))
    first = post(server, PATH, input=HELLO, instructions="not inherited", tools=TOOLS, stream=stream, **script)
    first = first[-1]["response"] if stream else first
    assert httpx.get(f"{server.url}{PATH}/{first['id']}").json() == first
    result = {"type": "function_call_output", "call_id": first["output"][-1]["call_id"], "output": "rain"}
    resent = post(server, PATH, input=[*HELLO, *first["output"], result], tools=TOOLS, **SHORT)
    referred = post(server, PATH, input=[*HELLO, *map(reference, first["output"]), result], tools=TOOLS, **SHORT)
    chained = post(server, PATH, input=[result], previous_response_id=first["id"], tools=TOOLS, **SHORT)
    assert outcome(resent) == outcome(referred) == outcome(chained)
    assert (chained["previous_response_id"], chained["store"]) == (first["id"], True)

    httpx.delete(f"{server.url}{PATH}/{first['id']}").raise_for_status()  # a later response has its own copy
    third = post(server, PATH, input="more", previous_response_id=chained["id"], **SHORT)
    everything = [*HELLO, *first["output"], result, *chained["output"], {"role": "user", "content": "more"}]
    assert outcome(third) == outcome(post(server, PATH, input=everything, **SHORT))


def test_the_openai_client_retrieves_lists_and_deletes(client):
    first = client.responses.create(model="tiny", input="one", extra_body=say("two"))
    more = [{"role": "user", "content": "three"}, {"role": "assistant", "content": "four"}, *HELLO]
    second = client.responses.create(model="tiny", input=more, previous_response_id=first.id, extra_body=say("five"))
    assert client.responses.retrieve(second.id) == second
    texts = ["one", "two", "three", "four", "hello world"]
    for order, expected in [("asc", texts), ("desc", texts[::-1])]:
        pages = client.responses.input_items.list(second.id, limit=2, order=order)
        assert (len(pages.data), [item.content[0].text for item in pages]) == (2, expected)
    with pytest.raises(openai.BadRequestError, match="`stream` must be"):
        client.responses.retrieve(second.id, stream=True)

    client.responses.delete(second.id)
    for ask in (client.responses.retrieve, client.responses.delete, client.responses.input_items.list):
        with pytest.raises(openai.NotFoundError):
            ask(second.id)
    with pytest.raises(openai.NotFoundError, match=r"input\.0\.id"):
        client.responses.create(model="tiny", input=[{"id": second.output[0].id}])


def assert_unknown(http, response):
    url = f"{PATH}/{response['id']}"
    assert {http.get(url).status_code, http.get(f"{url}/input_items").status_code, http.delete(url).status_code} == {
        404
    }
    chained = http.post(PATH, json={"input": "a", "previous_response_id": response["id"]})
    assert (chained.status_code, chained.json()["error"]["code"]) == (400, "previous_response_not_found")
    assert http.post(PATH, json={"input": [reference(response["output"][0])]}).status_code == 404
    return chained.json()["error"]["message"]


def test_store_false_keeps_nothing(server):
    response = post(server, PATH, input="a", store=False, **SHORT)
    assert response["store"] is False
    with httpx.Client(base_url=server.url) as http:
        assert_unknown(http, response)


def test_a_flag_turns_the_store_off(bare_server):
    error = refusal(bare_server, PATH, input="a", previous_response_id="resp_1")
    assert "--no_store_responses" in error["message"]


def test_a_response_is_private_to_the_key_that_wrote_it(guarded_server):
    def connect(headers):
        return httpx.Client(base_url=guarded_server.url, headers=headers, timeout=120)

    with connect({"x-api-key": KEYS[0]}) as writer, connect({"x-api-key": KEYS[1]}) as other:
        response = writer.post(PATH, json={"input": "a"}).json()
        assert "another replica, tenant or key" in assert_unknown(other, response)
    with connect({"authorization": f"Bearer {KEYS[0]}"}) as same:
        assert same.get(f"{PATH}/{response['id']}").json() == response


def test_an_id_that_a_client_chose_finds_nothing(server):
    post(server, PATH, input=[{"id": "msg_1", **HELLO[0]}], **SHORT)
    assert refusal(server, PATH, 404, input=[{"type": "item_reference", "id": "msg_1"}])["code"] == "item_not_found"


def test_references_cannot_multiply_a_request_past_the_body_limit(guarded_server):
    with httpx.Client(base_url=guarded_server.url, headers={"x-api-key": KEYS[0]}, timeout=120) as http:
        item = http.post(PATH, json={"input": "a"}).json()["output"][0]
        assert "--max_body_size" in http.post(PATH, json={"input": [reference(item)] * 2500}).text


def stored(name, size):
    return StoredResponse(b"{}", [], [StoredItem(f"msg_{name}", b"a" * size, findable=True)])


async def test_the_store_is_bounded_in_bytes(caplog):
    store = ResponseStore(Config(response_store_size=100_000))
    for name in "abcde":
        store.put(b"", name, stored(name, 30_000))
    store.put(b"", "f", stored("f", 100_000))
    assert [name for name in "abcdef" if store.get(b"", name)] == ["c", "d", "e"]
    assert [name for name in "abcdef" if store.item(b"", f"msg_{name}")] == ["c", "d", "e"]
    assert "--response_store_size" in caplog.text


@pytest.mark.parametrize("characters", [1, 5000])
async def test_a_full_store_takes_no_more_memory_than_its_limit(characters):
    store, text = ResponseStore(Config(response_store_size=1_000_000)), "a" * characters
    items = [_ITEM.validate_python({"role": "user", "content": text})]
    tracemalloc.start()
    try:
        for name in map(str, range(1000)):
            store.put(b"", name, _to_store({"id": name, "output": [{"id": f"msg_{name}", "text": text}]}, items))
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 500_000 < held <= 1_000_000


async def test_a_busy_owner_pushes_out_only_its_own_responses():
    store = ResponseStore(Config(response_store_size=100_000))
    store.put(b"quiet", "q", stored("q", 30_000))
    for name in "abcde":
        store.put(b"busy", name, stored(name, 30_000))
    assert store.get(b"quiet", "q")
    assert [name for name in "abcde" if store.get(b"busy", name)] == ["d", "e"]


async def test_an_idle_store_lets_go_of_what_has_expired(monkeypatch):
    import weakref

    monkeypatch.setattr("kserve_llm.api.openai.responses.store._SWEEP_SECONDS", 0.01)
    store = ResponseStore(Config(response_store_ttl=0.1))
    response = stored("a", 10)
    item = weakref.ref(response.output[0])
    store.put(b"", "a", response)
    del response
    assert item() is not None
    await asyncio.to_thread(wait_for, lambda: item() is None, "the item to be freed")
    assert (store.get(b"", "a"), store.item(b"", "msg_a")) == (None, None)
