"""The routes of embedders, rerankers, classifiers and encoder-decoders, on tiny models in this process."""

import asyncio
import base64
import random
from types import SimpleNamespace

import numpy as np
import orjson
import pytest
import torch
from tokenizers import Tokenizer

from kserve_llm.api.http import large
from kserve_llm.service.pooling import _cut_pair
from tests.support.inline import serving
from tests.support.tasks import add_modules, save_model

TEXTS, LONG = ["hello world", "this is a test of the fox", ""], "the fox " * 60


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in ("embedder", "reranker", "guard", "t5")}
    models = {
        "embedder": save_model(folders["embedder"], "BertModel"),
        "reranker": save_model(folders["reranker"], "BertForSequenceClassification", num_labels=1),
        "guard": save_model(folders["guard"], "BertForSequenceClassification", num_labels=3),
        "t5": save_model(folders["t5"], "T5ForConditionalGeneration", decoder_start_token_id=0),
    }
    prompts = {"prompts": {"query": "say one ", "passage": "say two "}}
    add_modules(folders["embedder"], {"pooling_mode": "mean", "include_prompt": False}, "Normalize", **prompts)
    settings = {name: {"model_id": str(folders[name])} for name in ("t5", "embedder", "reranker", "guard")}
    settings["t5"] |= {"kernels": "reference", "kv_cache_size": "1Mi"}
    settings["embedder"]["max_inputs"], settings["reranker"]["max_reply_tokens"] = 4, 20
    settings["stock"] = settings["guard"] | {"backend": "huggingface", "return_probabilities": True}
    settings["logits"] = settings["reranker"] | {"return_raw_logits": True, "disable_special_tokens": True}
    tokenizer = Tokenizer.from_file(str(folders["guard"] / "tokenizer.json"))
    tokenizer.enable_truncation(64)

    def own(name, *texts, special=True):
        tokens = tokenizer.encode(*texts, add_special_tokens=special)
        return models[name](torch.tensor([tokens.ids]), token_type_ids=torch.tensor([tokens.type_ids]))[0][0]

    with asyncio.Runner() as runner:
        client = runner.run((context := serving(**settings)).__aenter__())
        send = lambda method, path, body=None: runner.run(client.request(method, path, json=body))  # noqa: E731
        post = lambda path, **body: send("POST", path, body)  # noqa: E731
        yield SimpleNamespace(send=send, post=post, own=own, tokenizer=tokenizer)
        runner.run(context.__aexit__(None, None, None))


def embed(app, **body):
    return np.array([each["embedding"] for each in app.post("/v1/embeddings", **body).json()["data"]])


def unit(vector):
    return pytest.approx((vector / vector.norm()).tolist(), abs=1e-5)


def infer(app, name, texts, **more):
    tensor = {"name": "any", "datatype": "BYTES", "shape": [len(texts)], "data": texts}
    return app.post(f"/v2/models/{name}/infer", inputs=[tensor], **more)


def test_embeddings_in_every_form(app):
    reply = app.post("/openai/v1/embeddings", model="embedder", input=TEXTS, dimensions=None).json()
    ids, vectors = [app.tokenizer.encode(text).ids for text in TEXTS], [each["embedding"] for each in reply["data"]]
    assert vectors == [unit(app.own("embedder", text).mean(0)) for text in TEXTS]
    assert (reply["object"], reply["usage"]["total_tokens"]) == ("list", sum(map(len, ids)))
    packed = [np.frombuffer(base64.b64decode(each), "<f4") for each in embed(app, input=ids, encoding_format="base64")]
    assert np.allclose(packed, vectors)
    assert np.allclose(embed(app, input=ids[0]), vectors[:1], atol=1e-6)
    assert np.allclose(app.post("/v1/models/embedder:predict", inputs=TEXTS).json()["predictions"], vectors)
    (output,) = infer(app, "embedder", TEXTS).json()["outputs"]
    assert (output["name"], output["datatype"], output["shape"]) == ("output-0", "FP64", [3, 32])
    assert np.allclose(output["data"], np.ravel(vectors))
    binary = infer(app, "embedder", TEXTS, parameters={"binary_data_output": True})
    assert np.frombuffer(binary.content[-96 * 8 :], "<f8").tolist() == output["data"]
    assert app.send("GET", "/v2/models/embedder").json()["outputs"][0]["shape"] == [-1, 32]


def test_embedding_options(app):
    mean = app.own("embedder", "the fox").mean(0)
    assert embed(app, input="the fox", dimensions=5)[0] == unit(mean[:5])
    assert embed(app, input="the fox", normalize=False)[0] == pytest.approx(mean.tolist(), abs=1e-5)
    assert embed(app, input="the fox", use_activation=False)[0] == pytest.approx(mean.tolist(), abs=1e-5)
    assert embed(app, input=LONG, truncate_prompt_tokens=4)[0] == unit(mean)
    assert embed(app, input=LONG * 999, truncate=True)[0] == unit(app.own("embedder", LONG).mean(0))
    # The prompt ends in a space, which is a token of its own only while nothing follows it.
    assert embed(app, input="the fox", prompt_name="query")[0] == unit(
        app.own("embedder", "say one the fox")[4:].mean(0)
    )
    assert embed(app, input="a", input_type="document")[0] == pytest.approx(
        embed(app, input="a", prompt_name="passage")[0]
    )


def test_rerank(app):
    documents = [*TEXTS[:2], LONG]
    scores = [float(app.own("reranker", "a fox", each).sigmoid()) for each in documents]
    body = {"query": "a fox", "documents": [{"text": TEXTS[0]}, *documents[1:]], "truncate_prompt_tokens": -1}
    assert app.post("/v1/rerank", **body).json()["results"] == [
        {"index": at, "relevance_score": pytest.approx(scores[at], abs=1e-5), "document": {"text": documents[at]}}
        for at in np.argsort(scores)[::-1]
    ]
    (raw,) = app.post("/v1/rerank", query="a fox", documents=TEXTS[:1], use_activation=False).json()["results"]
    assert raw["relevance_score"] == pytest.approx(float(app.own("reranker", "a fox", TEXTS[0])), abs=1e-5)
    cut = app.post(
        "/v2/rerank", query="a fox", documents=[LONG] * 2, max_tokens_per_doc=2, top_n=1, return_documents=False
    )
    score = float(app.own("reranker", "a fox", "the fox").sigmoid())
    assert cut.json()["results"] == [{"index": 0, "relevance_score": pytest.approx(score, abs=1e-5)}]


def test_a_pair_is_cut_as_the_tokenizer_cuts_it(app):
    draw = random.Random(0)
    for _ in range(200):
        sizes = draw.randint(1, 80), draw.randint(1, 80)
        parts = app.tokenizer.encode(*(" ".join(["the"] * size) for size in sizes)).sequence_ids
        assert [len(each) for each in _cut_pair(*([0] * size for size in sizes), 61)] == [
            parts.count(0),
            parts.count(1),
        ]


def test_classes_probabilities_and_logits(app):
    logits = torch.stack([app.own("guard", text) for text in [*TEXTS, LONG]])
    classes = logits.argmax(1).tolist()[:3]
    assert app.post("/v1/models/guard:predict", instances=TEXTS).json() == {"predictions": classes}
    output = {"name": "output-0", "datatype": "INT64", "shape": [3], "data": classes}
    assert infer(app, "guard", TEXTS).json()["outputs"] == [output]
    rows = app.post("/v1/models/stock:predict", instances=[*TEXTS, LONG]).json()["predictions"]
    assert rows == [pytest.approx(dict(zip("012", row, strict=True)), abs=1e-4) for row in logits.softmax(1).tolist()]
    assert infer(app, "stock", TEXTS[:1]).json()["outputs"][0]["data"] == [str(dict(enumerate(rows[0].values())))]
    reward = float(app.own("reranker", "a fox", special=False))
    reply = app.post("/v1/models/logits:predict", instances=["a fox"]).json()
    assert reply["predictions"] == [{"0": pytest.approx(reward, abs=1e-5)}]


def test_an_encoder_decoder_has_a_context_for_each_side(app):
    reply = app.post("/v1/completions", prompt=LONG, truncate_prompt_tokens=-1, max_tokens=63, ignore_eos=True).json()
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (64, 63)
    info = app.send("GET", "/info").json()
    assert (info["model_pipeline_tag"], info["max_input_tokens"]) == ("text2text-generation", 64)


@pytest.mark.parametrize("shape", [(1,), (2**17 + 1,), (3, 2**16 + 1), (300, 500)])
def test_an_array_is_the_same_in_pieces(shape):
    values = np.random.default_rng(0).random(shape, np.float32)
    assert orjson.dumps(large.in_pieces(values)) == orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY)


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        (
            "/v1/embeddings",
            {"input": ["a", LONG]},
            "`input` must have at most 64 tokens in an item, but item 1 has 123",
        ),
        ("/v1/embeddings", {"input": "a" * 9000}, "item 0 has 9000 characters"),
        ("/v1/embeddings", {"input": []}, "`input` must not be an empty list"),
        ("/v1/embeddings", {"input": [[]]}, "item 0 has no tokens"),
        ("/v1/embeddings", {"input": ["1", 2]}, "`input.1` must be a valid string"),
        ("/v1/embeddings", {"input": [-1]}, "`input` must hold token ids from 0"),
        ("/v1/embeddings", {"input": ["a"] * 5}, "at most 4 texts (--max_inputs)"),
        ("/v1/embeddings", {"input": "a", "dimensions": 33}, "`dimensions` must be from 1 to the model's 32"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "b"}, "among the model's prompts, query, passage"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "must be from 3 to 64"),
        ("/v1/embeddings", {"input": "a", "model": "t5"}, "t5 cannot embed: its task is text2text_generation"),
        ("/v1/completions", {"prompt": "a", "model": "embedder"}, "cannot generate: its task is text_embedding; POST"),
        ("/v2/models/guard/generate", {"text_input": "a"}, "POST to /v1/models/guard:predict"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "model": "guard"}, "with 3 labels, not one"),
        ("/v1/rerank", {"query": "a", "documents": [LONG]}, "`documents` must have at most 64 tokens"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "rank_fields": ["title"]}, "`rank_fields` must be"),
        ("/v1/rerank", {"query": "a fox", "documents": ["b"] * 11}, "`query` must have at most 20 tokens"),
        ("/v1/rerank", {"query": LONG, "documents": ["b"]}, "`query` must have at most 64 tokens"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "instruction": "c"}, "`instruction` is not supported"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "`embed_dtype` must be 'float32'"),
        ("/v1/embeddings", {"input": "a", "truncation_side": "left"}, "`truncation_side` must be 'right'"),
        ("/v1/embeddings", {"input": "a", "task": "retrieval.query"}, "`task` is not supported"),
        ("/v1/embeddings", {"input": "a", "priority": -1}, "`priority` must be from 0"),
        ("/v1/models/guard:predict", {}, "`instances` is required"),
        ("/v1/models/guard:predict", {"instances": ["a"], "dimensions": 2}, "`dimensions` is for embedding models"),
        ("/v2/models/guard/infer", {"inputs": []}, "must be one BYTES tensor"),
        ("/v1/completions", {"prompt": LONG}, "the model's encoder takes 64"),
        ("/v1/completions", {"prompt": "a", "max_tokens": 64}, "`max_tokens` must be from 0 to 63"),
        ("/v1/completions", {"prompt": "a", "echo": True, "logprobs": 1}, "cannot be scored"),
    ],
)
def test_refusal(app, path, body, message):
    response = app.post(path, **body)
    assert response.status_code in (400, 422)
    assert message in response.text
