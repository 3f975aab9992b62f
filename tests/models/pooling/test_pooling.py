"""Embedders and classifiers give what transformers gives for each text alone."""

import json
import random

import pytest
import torch
from safetensors.torch import save_file

from kserve_llm.config import EngineConfig
from kserve_llm.engine.start import load_engine
from kserve_llm.errors import StartupError
from kserve_llm.types import Task
from tests.support.engine import finish, job
from tests.support.tasks import add_modules, save_model
from tests.support.tiny import EOS

TEXTS = [random.Random(length).choices(range(8, 300), k=length) for length in (9, 1, 40, 3, 17)]
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}


def load(folder, **settings):
    return load_engine(EngineConfig(**{"model_id": str(folder), "device": "cpu", "threads": 1} | settings), print)


def vectors(engine, texts=TEXTS):
    engine.submit([job(index, text, 0) for index, text in enumerate(texts)])
    return torch.stack(
        [torch.frombuffer(bytearray(each.vector), dtype=torch.float32) for each in sorted(finish(engine))]
    )


def states(model, text):
    return model(input_ids=torch.tensor([text]))[0][0]


@pytest.mark.parametrize(
    ("kind", "settings", "path", "last"),
    [
        ("BertModel", {}, "fused", False),
        ("BertModel", {"hidden_act": "relu"}, "packed", False),
        ("XLMRobertaModel", {}, "fused", False),
        ("CamembertModel", {}, "fused", False),
        ("ElectraModel", {"embedding_size": 16}, "fused", False),
        ("ModernBertModel", {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2}, "packed", False),
        ("Gemma3TextModel", GROUPED | {"use_bidirectional_attention": True, "sliding_window": 8}, "packed", False),
        ("Qwen3Model", GROUPED, "packed", True),
        ("MistralModel", GROUPED | {"sliding_window": 8}, "packed", True),
        ("MPNetModel", {}, "fallback", False),
        ("T5EncoderModel", {}, "fallback", False),
    ],
)
def test_a_model_with_no_head_is_an_embedder(tmp_path, kind, settings, path, last):
    model, engine = save_model(tmp_path, kind, **settings), load(tmp_path)
    assert (engine.info.task, engine.info.path) == (Task.EMBEDDING, path)
    texts = [*TEXTS, [9, 0, 9], [9] * engine.info.max_model_len]  # RoBERTa counts no position for padding's token
    expected = [states(model, text)[-1] if last else states(model, text).mean(0) for text in texts]
    torch.testing.assert_close(vectors(engine, texts), torch.stack(expected), atol=1e-4, rtol=1e-4)
    assert engine.stats().steps == 1


@pytest.mark.parametrize(
    ("family", "settings"), [("Bert", {}), ("DistilBert", {}), ("Roberta", {}), ("Qwen3", GROUPED | {"num_labels": 1})]
)
def test_a_classifier_is_packed_and_keeps_its_own_head(tmp_path, family, settings):
    model = save_model(tmp_path, f"{family}ForSequenceClassification", **settings)
    expected = torch.stack([states(model, text) for text in TEXTS])
    for path in ("packed",) if family == "Qwen3" else ("packed", "fused"):
        torch.testing.assert_close(vectors(load(tmp_path, model_path=path)), expected, atol=1e-4, rtol=1e-4)


def test_an_encoder_decoder_classifies_one_text_at_a_time(tmp_path):
    model, texts = save_model(tmp_path, "BartForSequenceClassification"), [[*text, EOS] for text in TEXTS]
    expected = torch.stack([states(model, text) for text in texts])
    torch.testing.assert_close(vectors(load(tmp_path), texts), expected, atol=1e-4, rtol=1e-4)


def test_a_causal_checkpoint_follows_its_modules(tmp_path):
    model = save_model(tmp_path, "Qwen3ForCausalLM", **GROUPED)
    add_modules(tmp_path, {"pooling_mode_lasttoken": True, "pooling_mode_max_tokens": True}, "Dense")
    weight = torch.randn(5, 64)
    (tmp_path / "2_Dense").mkdir()
    (tmp_path / "2_Dense/config.json").write_text(json.dumps({"in_features": 64, "out_features": 5, "bias": False}))
    save_file({"linear.weight": weight}, tmp_path / "2_Dense/model.safetensors")
    pooled = torch.stack(
        [torch.cat([each.amax(0), each[-1]]) for each in (states(model.model, text) for text in TEXTS)]
    )
    torch.testing.assert_close(vectors(load(tmp_path)), (pooled @ weight.T).tanh(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "settings", [{"dtype": "bfloat16"}, {"dtype": "bfloat16", "kernels": "reference"}, {"quantize": "int8"}]
)
def test_narrow_weights_stay_close(tmp_path, settings):
    save_model(tmp_path, "BertModel", intermediate_size=128)
    wide, narrow = load(tmp_path), load(tmp_path, **settings)
    assert narrow.info.weight_bytes < wide.info.weight_bytes
    assert torch.cosine_similarity(vectors(wide), vectors(narrow)).min() > 0.995


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("BertModel", {}), ("BertForSequenceClassification", {}), ("Qwen3Model", {"batch_invariant": True})],
)
def test_the_same_bits_alone_or_together(tmp_path, kind, settings):
    save_model(tmp_path, kind, **GROUPED)
    engine = load(tmp_path, **settings)
    assert engine.info.batch_invariant
    assert torch.equal(vectors(engine), torch.cat([vectors(engine, [text]) for text in TEXTS]))


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("BertForMaskedLM", {}, "is a model for fill_mask, which is not served: pass --task text_embedding"),
        ("BertForTokenClassification", {}, "is a model for token_classification"),
        ("BertModel", {"task": "time_series_forecast"}, "--task time_series_forecast is not an LLM server's job"),
        ("BertModel", {"task": "dance"}, "--task must be one of"),
        ("BertModel", {"task": "sequence_classification"}, "lacks 2 of the model's weights, such as classifier"),
        ("BertModel", {"task": "text_generation"}, "cannot generate text"),
        ("LlamaModel", {"task": "generate"}, "lm_head.weight is missing"),
        ("BertModel", {"adapter_dir": "."}, "Serving adapters is for text generation"),
        ("BertModel", {"return_probabilities": True}, "are for classifiers"),
        ("BertModel", {"max_model_len": 65}, "at most the model's 64"),
        ("MPNetModel", {"model_path": "fused"}, "--model_path fused cannot run MPNetModel: its layers are not"),
        ("MPNetModel", {"model_path": "packed"}, "--model_path packed cannot run MPNetModel"),
    ],
)
def test_refusal(tmp_path, kind, settings, message):
    save_model(tmp_path, kind)
    with pytest.raises(StartupError, match=message):
        load(tmp_path, **settings)


def test_a_module_that_is_not_known_is_refused_and_not_skipped(tmp_path):
    save_model(tmp_path, "BertModel")
    add_modules(tmp_path, {}, "LayerNorm")
    with pytest.raises(StartupError, match="lists Transformer, Pooling, LayerNorm"):
        load(tmp_path)


def test_a_masked_model_embeds_when_it_is_told_to(tmp_path):
    model = save_model(tmp_path, "BertForMaskedLM")
    expected = torch.stack([states(model.bert, text).mean(0) for text in TEXTS])
    torch.testing.assert_close(vectors(load(tmp_path, task="text_embedding")), expected, atol=1e-4, rtol=1e-4)
