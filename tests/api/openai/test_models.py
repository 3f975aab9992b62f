import httpx
import openai
import pytest

from tests.api.openai.kit import HELLO, post, refusal


def test_models_are_listed_for_openai_and_for_kserve(server, client):
    cards = [(card.id, card.root, card.parent, card.max_model_len) for card in client.models.list()]
    assert cards == [
        ("tiny", "tiny", None, 2048),
        ("gpt-3.5-turbo-instruct", "tiny", None, 2048),
        ("pirate", "pirate", "tiny", 2048),
        ("tuned", "tuned", "tiny", 2048),
    ]
    for prefix in ("/v1", "/openai/v1"):
        assert httpx.get(f"{server.url}{prefix}/models").json()["models"] == [card[0] for card in cards]


def test_one_model(client):
    card = client.models.retrieve("pirate")
    assert (card.id, card.name, card.ready) == ("pirate", "pirate", True)
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("nobody")


def test_the_name_picks_the_base_model_or_an_adapter(server):
    def answer(name):
        reply = post(server, "/v1/completions", model=name, prompt="the fox", temperature=0, ignore_eos=True)
        return reply["model"], reply["choices"][0]["text"]

    [(base, text)] = {answer(name) for name in (None, "tiny", "tgi", "dummy", "gpt-3.5-turbo-instruct")}
    adapter, other_text = answer("pirate")
    assert (base, adapter) == ("tiny", "pirate")
    assert text != other_text


@pytest.mark.parametrize("prefix", ["", "/v1", "/openai/v1"])
def test_tokenize_and_back(server, prefix):
    reply = post(server, f"{prefix}/tokenize", prompt="hello 🦊", return_token_strs=True)
    assert (reply["token_strs"][:2], reply["count"], reply["max_model_len"]) == (["<s>", "▁hello"], 7, 2048)
    bare = post(server, f"{prefix}/tokenize", prompt="hello 🦊", add_special_tokens=False)["tokens"]
    assert bare == reply["tokens"][1:]
    assert post(server, f"{prefix}/detokenize", tokens=bare) == {"prompt": "hello 🦊"}
    info = httpx.get(f"{server.url}{prefix}/tokenizer_info").json()
    assert (info["bos_token"], info["eos_token"], "<think>" in info["chat_template"]) == ("<s>", "</s>", True)


def test_tokenize_speaks_tgi_to_a_body_with_inputs(server):
    assert [token["text"] for token in post(server, "/tokenize", inputs="hello world")] == ["", "hello", " world"]
    assert httpx.post(f"{server.url}/tokenize", json={"inputs": 1}).json()["error_type"] == "validation"


def test_the_tokenizer_routes_name_the_field(server):
    assert refusal(server, "/tokenize")["param"] == "prompt"
    assert refusal(server, "/tokenize", prompt="a", messages=HELLO)["param"] == "messages"
    assert refusal(server, "/detokenize", tokens=[-1])["param"] == "tokens"


def test_a_chat_without_a_template_names_the_flag(bare_server):
    assert "--chat_template" in refusal(bare_server, "/v1/chat/completions", messages=HELLO)["message"]


def test_the_operators_and_the_models_defaults_come_before_openais(bare_server):
    reply = post(bare_server, "/v1/completions", model="any-name", prompt="a", n=3, ignore_eos=True)
    assert reply["usage"]["completion_tokens"] == 15
    assert len({choice["text"] for choice in reply["choices"]}) == 1
    asked = post(bare_server, "/v1/completions", prompt="a", n=3, ignore_eos=True, temperature=1, max_tokens=9, seed=0)
    assert (asked["usage"]["completion_tokens"], len({choice["text"] for choice in asked["choices"]})) == (27, 3)


def test_the_playground_can_be_turned_off(bare_server):
    assert httpx.get(f"{bare_server.url}/playground").status_code == 404
