"""The requests that every family is given, and their comparison with transformers."""

from contextlib import nullcontext

import torch

from tests.support.checkpoints.families import FAMILIES, save_family
from tests.support.engine import job, load_engine
from tests.support.runner import random_prompts, reference_logprobs

# These differ from another row only in settings that no kernel, graph or rank has to know of.
_VARIANTS = ("llama3", "llama-dynamic", "qwen2", "qwen3-yarn", "smollm3", "granite", "phi3-partial", "gemma", "gemma3")
DISTINCT = [name for name in FAMILIES if name not in (*_VARIANTS, "gemma4-unified", "deepseek-v3-plain", "granite-moe")]
LOOP = {30: 12.0, 31: 11.0}  # a reply that mostly repeats itself, so that some drafts hit and some miss


def make_jobs(max_tokens=24):
    """Three that outgrow their first block together, and two that share a prefix. None crosses LongRoPE's switch."""
    *short, first, second = random_prompts([15, 14, 13, 1, 55, 41])
    prompts = enumerate([*short, second, first, first[:35] + second[:12]])
    return [job(at, ids, max_tokens, top_logprobs=3, logit_bias=LOOP if at in (3, 5) else {}) for at, ids in prompts]


def assert_as_transformers(model, jobs, replies, tolerance=2e-4):
    texts = [each.prompt + [token.id for token in reply] for each, reply in zip(jobs, replies, strict=True)]
    for each, reply, expected in zip(jobs, replies, reference_logprobs(model, texts), strict=True):
        for token, logprobs in zip(reply, expected[len(each.prompt) - 1 : -1], strict=True):
            ids, found = zip((token.id, token.logprob), *token.top, strict=True)
            torch.testing.assert_close(torch.tensor(found), logprobs[list(ids)], rtol=0, atol=tolerance)


def runs_in_graphs(folder, family, device=nullcontext):
    model, jobs = save_family(folder, family), make_jobs(10)[5:1:-3]
    with device():
        settings = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "max_model_len": 80, "kv_cache_size": "2Mi"}
        engine = load_engine(model, device="cuda", dtype="float32", **settings)
        assert engine.runner.graph_states is not None
        replies = engine.generate(jobs) + engine.generate(jobs[:1])
        assert (engine.runner.kernels.replaced, engine.stats().prefix_hit_tokens >= 16) == ([], True)
    assert_as_transformers(model, [*jobs, jobs[0]], replies, 1e-3)
