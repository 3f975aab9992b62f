"""On a GPU: embedders, classifiers and encoder-decoders give what transformers gives on a CPU."""

import pytest
import torch

from tests.models.pooling.test_pooling import GROUPED, TEXTS, load, states, vectors
from tests.support.engine import job
from tests.support.tasks import save_model

pytestmark = pytest.mark.gpu
each_precision = pytest.mark.parametrize(
    ("settings", "tolerance"), [({"dtype": "float32"}, 1e-3), ({}, 0.1), ({"quantize": "int8"}, 0.1)], ids=str
)


@each_precision
@pytest.mark.parametrize(
    ("kind", "pool"),
    [
        ("BertModel", lambda rows: rows.mean(0)),
        ("Qwen3Model", lambda rows: rows[-1]),
        ("BertForSequenceClassification", torch.clone),
    ],
)
def test_packed_texts_and_a_long_one(tmp_path, kind, pool, settings, tolerance):
    model = save_model(tmp_path, kind, **GROUPED, intermediate_size=128)
    engine = load(tmp_path, device="cuda", model_path="packed", max_num_batched_tokens=32, **settings)
    expected = torch.stack([pool(states(model, text)) for text in TEXTS])
    assert (vectors(engine) - expected).norm() < tolerance * expected.norm()


@each_precision
def test_an_encoder_decoder(tmp_path, settings, tolerance):
    model = save_model(tmp_path, "T5ForConditionalGeneration", decoder_start_token_id=0)
    engine = load(tmp_path, device="cuda", kv_cache_size="16Mi", **settings)
    for text, reply in zip(TEXTS, engine.generate([job(*each, 8) for each in enumerate(TEXTS)]), strict=True):
        tokens = [token.id for token in reply]
        logits = model(input_ids=torch.tensor([text]), decoder_input_ids=torch.tensor([[0, *tokens[:-1]]])).logits
        expected = logits[0].log_softmax(-1)[range(8), tokens].tolist()
        assert [token.logprob for token in reply] == pytest.approx(expected, abs=tolerance)
