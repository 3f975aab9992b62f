"""Each task on a trained model, through real clients, against sentence-transformers or transformers."""

import asyncio
import json
import socket
import subprocess
import sys

import httpx
import numpy as np
import pytest
import torch

from kserve_llm.config import EngineConfig
from kserve_llm.storage.model import fetch_model
from kserve_llm.storage.tokenizer import read_tokenizer
from tests.support.server import ROOT, serve, wait_for

pytestmark = pytest.mark.slow
MINILM, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
E5, SST2 = "intfloat/e5-small-v2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
FLAN = "google/flan-t5-small"
TEXTS = ["Paris is the capital of France.", "What a dull, awful film!", "", "Ünïcode 🦊 [SEP] 漢字\r\n", "A fox. " * 70]
QUERY, LONG = "Which city is the capital of France?", "The quick brown fox jumps over the lazy dog. " * 80
TRITON = """
import json, sys, numpy, tritonclient.grpc as triton
texts = numpy.array([each.encode() for each in json.loads(sys.argv[2])], object)
given = triton.InferInput("texts", [len(texts)], "BYTES").set_data_from_numpy(texts)
print(triton.InferenceServerClient(sys.argv[1]).infer("embedder", [given]).as_numpy("output-0").tolist())
"""


@pytest.fixture(scope="module")
def three(tiny_model):
    with serve(tiny_model, program=[ROOT / "examples/three_models.py"], env={"PYTHONPATH": str(ROOT)}) as server:
        yield server


def openai_client(server):
    import openai

    return openai.OpenAI(base_url=f"{server.url}/openai/v1", api_key="none", max_retries=0)


def embed(server, texts, **options):
    reply = openai_client(server).embeddings.create(input=texts, **{"model": "embedder"} | options)
    return np.array([each.embedding for each in reply.data])


def reference(name, **options):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(name, device="cpu", **options)


def kserve_infer(server, protocol, texts, name):
    """Through KServe's own clients."""
    import kserve

    async def ask():
        request = kserve.InferRequest(name, [kserve.InferInput("text", [len(texts)], "BYTES", texts)])
        if protocol == "grpc":
            async with kserve.InferenceGRPCClient(server.grpc) as client:
                return (await client.infer(request)).outputs[0].as_numpy()
        client = kserve.InferenceRESTClient(kserve.RESTConfig(protocol=protocol))
        reply = await client.infer(server.url, {"instances": texts} if protocol == "v1" else request, name)
        await client.close()
        return np.array(reply["predictions"]) if protocol == "v1" else reply.outputs[0].as_numpy()

    return asyncio.run(ask())


def test_minilm_on_every_route(three):
    from langchain_openai import OpenAIEmbeddings

    model = reference(MINILM)
    expected = model.encode(TEXTS)
    langchain = OpenAIEmbeddings(base_url=f"{three.url}/v1", api_key="none", model="embedder")
    langchain.check_embedding_ctx_length = False  # or it sends the ids of OpenAI's tokenizer
    answers = [embed(three, TEXTS), embed(three, TEXTS, encoding_format="float"), langchain.embed_documents(TEXTS)]
    answers += [kserve_infer(three, protocol, TEXTS, "embedder") for protocol in ("v1", "v2", "grpc")]
    answers += [json.loads(subprocess.check_output([sys.executable, "-c", TRITON, three.grpc, json.dumps(TEXTS)]))]
    for answer in answers:
        np.testing.assert_allclose(answer, expected, atol=1e-5)
    cut = model.encode(TEXTS, truncate_dim=64, normalize_embeddings=True)
    np.testing.assert_allclose(embed(three, TEXTS, dimensions=64), cut, atol=1e-5)
    assert np.array_equal(embed(three, TEXTS[0])[0], answers[0][0])  # the same bits alone


def test_a_long_text_is_refused_or_cut_as_sentence_transformers_cuts_it(three):
    import openai

    with pytest.raises(openai.BadRequestError, match="at most 256 tokens in an item, but item 0 has 802"):
        embed(three, LONG)
    cut = embed(three, LONG, extra_body={"truncate_prompt_tokens": -1})
    np.testing.assert_allclose(cut, reference(MINILM).encode([LONG]), atol=1e-5)


def test_the_reranker_through_each_client(three, request):
    import cohere
    import litellm
    from sentence_transformers import CrossEncoder

    documents = [*TEXTS[:2], *TEXTS[3:]]
    scores = CrossEncoder(RERANKER, device="cpu").predict([(QUERY, each) for each in documents])
    expected = [(index, pytest.approx(scores[index], abs=1e-4)) for index in np.argsort(-scores)[:3]]
    request.getfixturevalue("only_loopback")  # now that the reference has been downloaded
    asked = {"query": QUERY, "documents": documents, "top_n": 3}
    for kind in (cohere.Client, cohere.ClientV2):
        results = kind("none", base_url=three.url).rerank(model="reranker", **asked).results
        assert [(each.index, each.relevance_score) for each in results] == expected
    replies = [httpx.post(f"{three.url}/openai/v1/rerank", json=asked | {"model": "reranker"}).json()["results"]]
    for provider in ("jina_ai", "hosted_vllm"):
        replies += [litellm.rerank(f"{provider}/reranker", api_base=three.url, api_key="none", **asked).results]
    for results in replies:
        assert [(each["index"], each["relevance_score"]) for each in results] == expected
        assert results[0]["document"] == {"text": TEXTS[0]}


def test_the_language_model_answers_beside_them(three):
    client = openai_client(three)
    assert [each.id for each in client.models.list()] == ["tiny", "embedder", "reranker"]
    reply = client.completions.create(model="tiny", prompt="hello", max_tokens=3, extra_body={"ignore_eos": True})
    assert reply.usage.completion_tokens == 3


def test_a_client_that_leaves_frees_the_queue(three):
    def count(reason):
        return three.metric(f'kserve_llm_finished_sequences_total{{finish_reason="{reason}",model_name="embedder"')

    body, before = json.dumps({"input": [TEXTS[-1]] * 2048}), count("eos_token")
    with socket.create_connection(("127.0.0.1", httpx.URL(three.url).port)) as connection:
        connection.sendall(
            f"POST /v1/embeddings HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_for(lambda: count("eos_token") > before, "the first texts")
        assert len(embed(three, "A small request is not held up.")) == 1
        assert three.metric('vllm:num_requests_waiting{model_name="embedder"') > 1000
    wait_for(lambda: not three.metric("vllm:num_requests_waiting"), "an empty queue")
    assert count("cancelled") > 1000


def test_e5_with_the_stock_backend_and_a_tenant(tmp_path):
    import openai

    (tenants := tmp_path / "tenants.yaml").write_text("tenants:\n  search: {keys: none, tokens_per_minute: 1200}")
    texts = [f"query: {text}" for text in (*TEXTS, LONG)]
    flags = ["--task=text_embedding", "--backend=huggingface", "--tenants_file", tenants]
    with serve(E5, *flags, name="embedder") as server:
        assert httpx.post(f"{server.url}/v1/models/embedder:predict", json={"instances": ["a"]}).status_code == 401
        found = embed(server, texts)
        assert 512 < server.metric("kserve_llm_tenant_prompt_tokens_total") < 1200
        with pytest.raises(openai.RateLimitError):
            embed(server, [LONG] * 2)
    np.testing.assert_allclose(found, reference(E5).encode(texts), atol=1e-5)


def test_sst2_gives_the_stock_runtimes_shapes():
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    inputs = AutoTokenizer.from_pretrained(SST2)(TEXTS, padding=True, return_tensors="pt")
    expected = AutoModelForSequenceClassification.from_pretrained(SST2)(**inputs).logits.softmax(1).detach().numpy()
    with serve(SST2, name="sst2") as server:
        for protocol in ("v1", "v2", "grpc"):
            assert kserve_infer(server, protocol, TEXTS, "sst2").tolist() == expected.argmax(1).tolist()
    with serve(SST2, "--return_probabilities", name="sst2") as server:
        rows = kserve_infer(server, "v1", TEXTS, "sst2")
        np.testing.assert_allclose([[row["0"], row["1"]] for row in rows], expected, atol=1e-4)
        assert kserve_infer(server, "grpc", TEXTS[:1], "sst2").tolist() == [
            str(dict(enumerate(rows[0].values()))).encode()
        ]


def test_flan_t5_on_the_generate_and_completion_routes(request):
    from huggingface_hub import InferenceClient
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(FLAN), AutoModelForSeq2SeqLM.from_pretrained(FLAN)
    prompts = ["translate English to German: The house is wonderful.", f"{QUERY}\n", f"summarize: {LONG[:900]}"]
    with torch.no_grad():
        replies = [model.generate(**tokenizer(each, return_tensors="pt"), max_new_tokens=24)[0] for each in prompts]
    expected = tokenizer.batch_decode(replies, skip_special_tokens=True)
    with serve(FLAN, name="flan") as server:
        request.getfixturevalue("only_loopback")
        asked, client = {"model": "flan", "temperature": 0, "max_tokens": 24}, openai_client(server)
        choices = client.completions.create(prompt=prompts, **asked).choices
        assert [each.text for each in choices] == expected
        assert choices[0].finish_reason == "stop"
        stream = client.completions.create(prompt=prompts[0], stream=True, **asked)
        assert "".join(each.choices[0].text for each in stream) == expected[0]
        assert InferenceClient(server.url).text_generation(prompts[0], max_new_tokens=24) == expected[0]
        body = {"text_input": prompts[0], "parameters": {"temperature": 0}}
        assert httpx.post(f"{server.url}/v2/models/flan/generate", json=body).json()["text_output"] == expected[0]


@pytest.mark.parametrize("kind", ["BertModel", "Qwen3Model"])
@pytest.mark.parametrize("mode", ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"])
async def test_each_pooling_with_prompts_and_a_dense_layer(tmp_path, kind, mode):
    """On tiny models, in the files that sentence-transformers itself writes."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    from tests.support.inline import serving
    from tests.support.tasks import save_model

    save_model(tmp_path / "body", kind, num_key_value_heads=2, head_dim=8)
    steps = [modules.Transformer(str(tmp_path / "body")), modules.Pooling(32, mode, include_prompt=False)]
    prompts = {"prompts": {"query": "say one ", "document": "say two:"}, "default_prompt_name": "document"}
    model = SentenceTransformer(modules=[*steps, modules.Dense(32, 8)], device="cpu", truncate_dim=6, **prompts)
    model.save(str(tmp_path / "whole"))
    async with serving(tiny={"model_id": str(tmp_path / "whole")}) as client:
        for name in (None, "query"):
            reply = await client.post("/v1/embeddings", json={"input": TEXTS[:2], "prompt_name": name})
            found = [each["embedding"] for each in reply.json()["data"]]
            np.testing.assert_allclose(found, model.encode(TEXTS[:2], prompt_name=name), atol=1e-4)


@pytest.mark.parametrize(
    "name",
    [MINILM, FLAN, "sentence-transformers/all-mpnet-base-v2", "FacebookAI/roberta-base", "facebook/bart-large-cnn"],
)
def test_texts_get_the_tokens_that_transformers_gives_them(name):
    from transformers import AutoTokenizer

    folder = fetch_model(EngineConfig(model_id=name, random_weights=True))
    ours, theirs = read_tokenizer(folder, False), AutoTokenizer.from_pretrained(folder)
    for text in [*TEXTS, f"Paris is the {theirs.mask_token} of France."]:
        assert ours.encode(text) == theirs.encode(text)
