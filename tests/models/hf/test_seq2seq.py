"""Encoder-decoder models give each token the logprob that transformers gives it."""

import pytest
import torch

from tests.support.engine import job, load_engine
from tests.support.tasks import save_model

PROMPTS = [list(range(20, 20 + length)) for length in (31, 1, 12, 2, 3, 64)]
MODELS = {
    "T5ForConditionalGeneration": {"decoder_start_token_id": 0, "initializer_factor": 3.0},
    "BartForConditionalGeneration": {"decoder_start_token_id": 2, "init_std": 0.5, "forced_eos_token_id": None},
}


@pytest.mark.parametrize("kind", MODELS)
def test_replies_survive_chunked_prompts_and_preemption(tmp_path, kind):
    model, forced = save_model(tmp_path, kind, **MODELS[kind]), kind.startswith("Bart")
    if forced:
        model.generation_config.forced_bos_token_id = 1
        model.final_logits_bias.normal_()
        model.save_pretrained(tmp_path)
    size = load_engine(str(tmp_path), kernels="reference").info.cache_groups[0].token_bytes * 128
    engine = load_engine(str(tmp_path), kernels="reference", max_num_batched_tokens=10, kv_cache_size=size, threads=1)
    options = {"repetition_penalty": 1.3}
    replies = engine.generate([job(index, prompt, 30, **options) for index, prompt in enumerate(PROMPTS)])
    assert engine.stats().preemptions > 0
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        tokens = [token.id for token in reply]
        opening = [model.config.decoder_start_token_id, *[1] * forced]
        logits = model(input_ids=torch.tensor([prompt]), decoder_input_ids=torch.tensor([opening + tokens[:-1]])).logits
        expected = logits[0, -30:].log_softmax(-1)[range(30), tokens]
        assert [token.logprob for token in reply] == pytest.approx(expected.tolist(), abs=2e-3)


@pytest.mark.parametrize(
    "settings", [{"dtype": "bfloat16"}, {"dtype": "bfloat16", "kernels": "reference"}, {"quantize": "int8"}]
)
def test_narrow_weights_stay_close(tmp_path, settings):
    save_model(tmp_path, "T5ForConditionalGeneration", decoder_start_token_id=0, d_ff=128)
    wide, narrow = (
        load_engine(str(tmp_path), threads=1, **each).generate([job(0, PROMPTS[0], 1)])[0][0] for each in ({}, settings)
    )
    assert narrow.logprob == pytest.approx(wide.logprob, abs=0.1)
