"""Adapters through a real server, which has room for three."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import psutil
import pytest
import torch
import tritonclient.http

from tests.service.adapters.hub import mock_hub
from tests.support.adapters import CONFIG, WEIGHTS, peft_model, save_chatml_tokenizer, save_variant
from tests.support.runner import reference_logprobs
from tests.support.server import serve, wait_for
from tests.support.shared import shared_file
from tests.support.tiny import tiny_tokenizer

PROMPT = "this is a test of the fox and the world " * 5  # several blocks, so that the prefix cache takes part
LENGTH = 8


@pytest.fixture(scope="module")
def root(adapter, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate(["one", "two/4", "two/12"]):
        save_variant(adapter, root / name, seed)
    return root


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with mock_hub(tmp_path_factory.mktemp("hub")) as hub:
        yield hub


@pytest.fixture(scope="module")
def server(tiny_model, adapter, root, hub, tmp_path_factory):
    flags = ["--adapter_dir", root, "--lora_modules", f"preloaded={adapter}", "--allow_hub_adapters", "acme/*"]
    flags += ["--enable_adapter_routes", "--max_adapters", 3, "--kv_cache_size", "64Mi"]
    home = tmp_path_factory.mktemp("hub-cache")
    env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(home), "HF_HUB_CACHE": str(home), "HF_HUB_OFFLINE": "0"}
    with serve(tiny_model, *flags, env=env | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}) as server:
        yield server


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.url, timeout=300) as client:
        yield client


@pytest.fixture(scope="module")
def expected(tiny_model):
    def greedy(*folders, weights=None):
        model, tokens = peft_model(tiny_model, *folders, weights=weights), tiny_tokenizer().encode(PROMPT)
        for _ in range(LENGTH):
            tokens.append(int(reference_logprobs(model, [tokens])[0][-1].argmax()))
        return tokens[-LENGTH:]

    return greedy


def body_of(prompt=PROMPT, **parameters):
    usual = {"max_tokens": LENGTH, "temperature": 0, "ignore_eos": True, "details": True}
    return {"text_input": prompt, "parameters": usual | parameters}


def ask(http, model="tiny", **parameters):
    return http.post(f"/v2/models/{model}/generate", json=body_of(**parameters))


def tokens(response):
    assert response.status_code == 200, response.text
    return [token["id"] for token in response.json()["details"]["logprobs"]]


def refusal(response):
    return response.status_code, response.json()["error"]


def test_every_spelling_reaches_its_adapter(http, server, expected, root, adapter):
    one, old, new = (expected(root / name) for name in ("one", "two/4", "two/12"))
    base = tokens(ask(http))
    assert len({tuple(each) for each in (base, one, old, new)}) == 4
    assert tokens(ask(http, adapter_id="")) == tokens(ask(http, adapter_id="tiny", adapter_source="hub")) == base
    assert tokens(ask(http, "one")) == tokens(ask(http, "one/versions/1")) == tokens(ask(http, lora_name="one")) == one
    assert tokens(ask(http, adapter_id="two", adapter_source="local")) == tokens(ask(http, "two")) == new
    assert tokens(ask(http, adapter_id="two", adapter_version=4, adapter_source="pbase", api_token="")) == old
    assert tokens(ask(http, adapter_id="two/4")) == tokens(reply := ask(http, "two/versions/4")) == old
    assert (reply.json()["model_name"], reply.json()["model_version"]) == ("two", "4")
    assert tokens(ask(http, "preloaded")) == expected(adapter)

    parameters = {"adapter_id": "two", "adapter_version": "4", "max_new_tokens": LENGTH, "details": True}
    details = http.post("/generate", json={"inputs": PROMPT, "parameters": parameters}).json()["details"]
    assert [token["id"] for token in details["tokens"]] == old

    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    for model, route in {"one": "one", "tiny:two/4": "two/versions/4", "tiny:two": "two"}.items():
        completion = client.completions.create(model=model, prompt=PROMPT, max_tokens=LENGTH, temperature=0)
        assert completion.choices[0].text == ask(http, route, ignore_eos=False).json()["text_output"]


def test_merged_adapters(http, expected, root):
    merged = {"ids": ["one", "two/4"], "weights": [0.8, -0.5], "merge_strategy": "linear", "density": 0.2}
    assert tokens(ask(http, merged_adapters=merged)) == expected(root / "one", root / "two/4", weights=[0.8, -0.5])


def test_adapters_are_listed(http, server):
    cards = {card.id: card for card in openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").models.list()}
    assert {cards[name].parent for name in ("one", "two", "preloaded")} == {"tiny"}
    index = tritonclient.http.InferenceServerClient(server.url.removeprefix("http://")).get_model_repository_index()
    listed = {(entry["name"], entry["version"], entry["state"]) for entry in index}
    assert listed >= {("tiny", "1", "READY"), ("one", "1", "READY"), ("two", "4", "READY"), ("two", "12", "READY")}


def test_an_unknown_name_or_version_is_404(http):
    responses = [ask(http, model) for model in ("three", "two/versions/5", "one/versions/2", "tiny:three")]
    responses += [ask(http, adapter_id="three"), ask(http, adapter_id="two", adapter_version=5)]
    responses += [ask(http, adapter_id="one", adapter_source="hub"), ask(http, merged_adapters={"ids": ["one", "x"]})]
    responses += [http.post("/v1/completions", json={"model": "tiny:two/5", "prompt": "a", "stream": True})]
    responses += [http.post("/generate_stream", json={"inputs": "a", "parameters": {"adapter_id": "three"}})]
    assert [response.status_code for response in responses] == [404] * len(responses)


@pytest.mark.parametrize(
    ("model", "parameters", "field"),
    [
        ("tiny", {"adapter_id": "one", "lora_name": "two"}, "lora_name"),
        ("one", {"adapter_id": "two"}, "adapter_id"),
        ("two/versions/4", {"adapter_version": 12}, "adapter_version"),
        ("tiny", {"adapter_version": 1}, "adapter_version"),
        ("tiny", {"adapter_id": "one", "adapter_source": "s3"}, "adapter_source"),
        ("tiny", {"adapter_id": "one", "merged_adapters": {"ids": ["two"]}}, "merged_adapters"),
        ("tiny", {"merged_adapters": {"ids": ["one", "two"], "weights": [1]}}, "merged_adapters.weights"),
        ("tiny", {"merged_adapters": {"ids": ["one"], "merge_strategy": "ties"}}, "merge_strategy"),
        ("tiny", {"merged_adapters": {"ids": ["one"] * 17}}, "merged_adapters.ids"),
        ("tiny", {"merged_adapters": {"ids": ["one"], "weights": [1e308]}}, "too large"),
        ("tiny", {"api_token": "hf_secret"}, "api_token"),
        ("tiny", {"api_token": ["hf_secret"]}, "api_token"),
    ],
)
def test_a_conflict_is_refused_by_name(http, server, model, parameters, field):
    status, message = refusal(ask(http, model, **parameters))
    assert status == 422
    assert field in message
    assert "hf_secret" not in message + server.log()


def test_no_cached_prefix_crosses_to_another_adapter_or_to_new_weights(http, server, expected, root, adapter):
    def hits_of(name):
        before = server.metric("kserve_llm_prefix_hit_tokens_total")
        assert tokens(ask(http, name, cache_salt="crossing")) == expected(root / name)
        return server.metric("kserve_llm_prefix_hit_tokens_total") - before

    folder = save_variant(adapter, root / "replaced", 10)
    tokens(ask(http, cache_salt="crossing"))
    assert hits_of("one") == hits_of("replaced") == 0
    assert hits_of("replaced") > 0
    save_variant(adapter, folder, 11)
    assert hits_of("replaced") == 0


def test_a_half_copied_adapter_works_once_the_copy_ends(http, expected, root, adapter):
    whole = (save_variant(adapter, root / "slow", 12) / WEIGHTS).read_bytes()
    (root / "slow" / WEIGHTS).write_bytes(whole[:-1000])
    status, message = refusal(ask(http, "slow"))
    assert status == 422
    assert "half-copied" in message
    (root / "slow" / WEIGHTS).write_bytes(whole)
    assert tokens(ask(http, "slow")) == expected(root / "slow")


def test_more_adapters_than_room_each_give_their_solo_reply(http, server, root, adapter):
    names = [save_variant(adapter, root / f"crowd{seed}", 100 + seed).name for seed in range(10)]
    with ThreadPoolExecutor(24) as clients:
        together = list(clients.map(lambda name: tokens(ask(http, name)), ["tiny", *names] * 4))
    assert together == [tokens(ask(http, name, cache_salt="solo")) for name in ["tiny", *names]] * 4
    assert len({tuple(each) for each in together}) == 11
    assert server.metric("kserve_llm_resident_adapters") == 3


def test_requests_in_flight_finish_on_the_weights_that_were_unloaded(http, server, expected, root, adapter):
    old = expected(folder := save_variant(adapter, root / ".staged", 20))
    assert http.post("/v1/load_lora_adapter", json={"lora_name": "named", "lora_path": str(folder)}).is_success
    resident = server.metric("kserve_llm_resident_adapters")
    (engine,) = [each for each in psutil.Process(server.process.pid).children() if "engine" in str(each.cmdline())]
    engine.suspend()
    try:
        with http.stream("POST", "/v2/models/named/generate_stream", json=body_of()) as stream:
            assert http.post("/openai/v1/unload_lora_adapter", json={"lora_name": "named"}).is_success
            shutil.rmtree(folder)
            assert ask(http, "named").status_code == 404
            assert server.metric("kserve_llm_resident_adapters") == resident
            engine.resume()
            events = [json.loads(line[5:]) for line in stream.iter_lines() if line.startswith("data:")]
    finally:
        engine.resume()
    assert [event["token"]["id"] for event in events] == old
    wait_for(lambda: server.metric("kserve_llm_resident_adapters") == resident - 1, "the adapter to leave")


def test_vllms_routes(http, expected, root, tmp_path, adapter):
    def load(path, name="sql", **more):
        return http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(path), **more}).status_code

    assert [load("absent"), load(shutil.copytree(adapter, tmp_path / "outside")), load("one", "tiny")] == [
        404,
        403,
        400,
    ]
    assert [load("two/4"), load("one")] == [200, 400]
    (save_variant(adapter, root / ".broken", 0) / CONFIG).write_text("{")
    assert load(".broken", load_inplace=True) == 400
    assert tokens(ask(http, "sql")) == expected(root / "two/4")
    assert load(root / "one", load_inplace=True) == 200
    assert tokens(ask(http, "sql")) == expected(root / "one")
    unloads = [http.post("/v1/unload_lora_adapter", json={"lora_name": name}) for name in ("sql", "sql", "tiny")]
    assert [response.status_code for response in unloads] == [200, 404, 403]


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_the_repository_routes(http, server, protocol):
    def resident_after(*call):
        address = server.grpc if protocol == "grpc" else server.url.removeprefix("http://")
        script = Path(__file__).with_name("triton_repository.py")
        subprocess.run([sys.executable, script, protocol, address, *call], check=True)
        return server.metric("kserve_llm_resident_adapters")

    resident = resident_after("load", "one")
    assert resident_after("unload", "one") == resident - 1
    assert resident_after("load", "one") == resident
    assert resident_after("unload", "tiny", "cannot be unloaded") == resident
    assert resident_after("load", "three", "there is no adapter") == resident
    assert ask(http).is_success


def test_a_server_without_adapters_says_so(tiny_server):
    with httpx.Client(base_url=tiny_server.url, timeout=60) as http:
        status, message = refusal(ask(http, adapter_id="one"))
        assert status == 404
        assert "--adapter_dir" in message
        closed = [http.post(f"/v2/repository/models/tiny/{verb}") for verb in ("load", "unload")]
        closed += [http.post("/v1/load_lora_adapter", json={"lora_name": "a", "lora_path": "a"})]
        closed += [http.post("/v1/unload_lora_adapter", json={"lora_name": "a"})]
        assert all(each.status_code == 403 and "--enable_adapter_routes" in each.text for each in closed)
        assert [entry["name"] for entry in http.post("/v2/repository/index").json()] == ["tiny"]


@pytest.fixture(params=["folder", "hub"])
def chatml(request, http, root, hub, adapter):
    """The name of an adapter with a tokenizer of its own, in which Q and Z have traded their ids."""
    name, folder = ("chatml", root / "chatml") if request.param == "folder" else ("acme/ml", hub.root / "acme/ml/main")
    save_chatml_tokenizer(save_variant(adapter, folder, 50), swapped="QZ")
    yield name
    assert http.post(f"/v2/repository/models/{name}/unload").is_success
    shutil.rmtree(folder)


def test_an_adapters_tokenizer_reads_and_writes_its_text(http, chatml):
    q, z, end = *tiny_tokenizer().convert_tokens_to_ids(["Q", "Z"]), 7

    def chat(model, bias, **fields):
        body = {"model": model, "messages": [{"role": "user", "content": "Q"}], "max_tokens": 4, "temperature": 0}
        reply = http.post("/v1/chat/completions", json=body | {"logit_bias": {bias: 100}} | fields)
        assert reply.status_code == 200, reply.text
        choice = reply.json()["choices"][0]
        return choice["message"]["content"], choice["finish_reason"], reply.json()["usage"]["completion_tokens"]

    assert [chat(model, q) for model in ("tiny", chatml)] == [("QQQQ", "length", 4), ("ZZZZ", "length", 4)]
    assert chat(chatml, q, stop="ZZ") == ("", "stop", 2)
    assert [chat(model, end)[1:] for model in ("tiny", chatml)] == [("length", 4), ("stop", 1)]
    assert chat(chatml, end, min_tokens=2)[1:] == ("stop", 3)
    for model, ids in (("tiny", [q, q, z]), (chatml, [z, z, q, end])):
        drawn = tokens(ask(http, model, guided_regex="QQZ", ignore_eos=False, logit_bias={end: 100}))
        assert drawn[: len(ids)] == ids

    body = {"model": chatml, "messages": [{"role": "user", "content": "Q"}]}
    ids = http.post("/tokenize", json=body).json()["tokens"]
    assert (ids.count(z), ids.count(q), ids.count(end)) == (1, 0, 1)
    text = http.post("/detokenize", json={"model": chatml, "tokens": ids}).json()["prompt"]
    assert text == "<s><|im_start|>user\nQ<|im_end|><|im_start|>assistant\n"
    assert http.post("/tokenize", json={"inputs": "Q", "parameters": {"adapter_id": chatml}}).json()[-1]["id"] == z


def test_an_adapters_template_chooses_its_reply_format(http, root, adapter):
    folder = save_variant(adapter, root / "coder", 52)
    shutil.copy(shared_file("data/templates/qwen3_5_think.jinja"), folder / "chat_template.jinja")
    schema = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    body = {"messages": [{"role": "user", "content": "a"}], "tool_choice": "required", "parallel_tool_calls": False}
    body |= {"tools": [{"type": "function", "function": {"name": "light", "parameters": schema}}]}
    body |= {"model": "coder", "max_tokens": 150, "temperature": 0, "logprobs": True, "reasoning_effort": "none"}
    choice = http.post("/v1/chat/completions", json=body).json()["choices"][0]
    shutil.rmtree(folder)
    assert "<function=light>" in "".join(each["token"] for each in choice["logprobs"]["content"])
    assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]).keys() == {"on"}


def test_a_hub_adapters_tokenizer_files_have_their_limits_too(http, hub, adapter):
    folder = save_variant(adapter, hub.root / "acme/wordy/main", 51)
    (folder / "chat_template.jinja").write_text("messages" * 2**18)
    assert "chat_template.jinja must be at most 1048576 bytes" in refusal(ask(http, "acme/wordy"))[1]
    assert ("GET", "chat_template.jinja") not in [(how, Path(at).name) for how, at in hub.requests if "wordy" in at]


def test_a_hub_adapter_is_downloaded_once(http, hub, expected, adapter):
    main, tagged = (save_variant(adapter, hub.root / "acme/sql" / tag, 30 + len(tag)) for tag in ("main", "v2"))
    with ThreadPoolExecutor(6) as clients:
        replies = list(clients.map(lambda _: tokens(ask(http, adapter_id="acme/sql", adapter_source="hub")), range(6)))
    assert replies == [expected(main)] * 6
    fetched = [path.rpartition("/")[2] for method, path in hub.requests if method == "GET" and "/acme/sql/" in path]
    assert fetched == [CONFIG, WEIGHTS]
    assert tokens(ask(http, "acme/sql/versions/v2")) == tokens(ask(http, "tiny:acme/sql/v2")) == expected(tagged)
    assert "acme/sql" in [card["id"] for card in http.get("/v1/models").json()["data"]]

    save_variant(adapter, main, 39)
    assert tokens(ask(http, "acme/sql/versions/1")) == replies[0]
    assert http.post("/v2/repository/models/acme/sql/load").is_success
    assert tokens(ask(http, "acme/sql")) == expected(main)
    assert http.post("/v1/load_lora_adapter", json={"lora_name": "fetched", "lora_path": "acme/sql/v2"}).is_success
    assert tokens(ask(http, "fetched")) == expected(tagged)


def test_the_hub_is_not_asked_for_what_no_pattern_allows(http, hub, adapter):
    save_variant(adapter, hub.root / "other/sql/main", 0)
    before = len(hub.requests)
    for name in ("other/sql", "acme/../other/sql", "acme/sql/../../other/sql", "acme/sql?x", "acme", "acme/a%2Fb"):
        assert ask(http, adapter_id=name).status_code == 404
    assert ask(http, adapter_id="acme/sql", adapter_source="local").status_code == 404
    assert len(hub.requests) == before


def test_the_hubs_refusals(http, hub, expected, adapter):
    folder = save_variant(adapter, hub.root / "acme/pickled/main", 40)
    torch.save({}, folder / "adapter_model.bin")
    (folder / WEIGHTS).unlink()
    assert [ask(http, name).status_code for name in ("acme/absent", "acme/pickled/v9", "acme/gated")] == [404, 404, 403]
    status, message = refusal(ask(http, "acme/pickled"))
    assert status == 422
    assert "only safetensors" in message
    assert not any(path.endswith(".bin") for _, path in hub.requests)
    save_variant(adapter, folder, 40)
    assert tokens(ask(http, "acme/pickled")) == expected(folder)

    assert http.post("/v2/repository/models/acme/pickled/unload").is_success
    hub.down = True
    try:
        assert tokens(ask(http, "acme/pickled")) == expected(folder)  # from the cache on disk
        assert ask(http, "acme/new").status_code == 503
    finally:
        hub.down = False
