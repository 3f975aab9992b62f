"""On a GPU: images, whose tower has a stream of its own beside the steps."""

import pytest
import torch

from tests.support.engine import job, load_engine

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "qwen3_5"])
def test_logprobs_are_transformers_while_a_stream_runs(tmp_path, monkeypatch, family):
    from tests.support import images

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # the tower begins with a convolution
    model = images.save_seeing_model(tmp_path, family)
    limits = {"max_num_seqs": 8, "max_num_batched_tokens": 32, "max_model_len": 512}
    engine = load_engine(model, device="cuda", dtype="float32", **limits)
    make, reference = images.Jobs(engine.info), images.Reference(model)
    jobs = [make(index, parts, 12, temperature=0) for index, parts in enumerate(images.CHATS)]
    outputs = images.run(engine, job(99, range(10, 20), 400), *jobs)
    for parts, given in zip(images.CHATS, jobs, strict=True):
        images.assert_as_transformers(reference, parts, given, outputs, 2e-3)
