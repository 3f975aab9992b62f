"""The whole engine against transformers, on a few layers of a real model's shape."""

import logging
import random
from pathlib import Path
from unittest import TestCase

import torch
from transformers import AutoModelForCausalLM

from benchmarks.engine import free_the_device, shape_config
from kserve_llm.config import EngineConfig
from kserve_llm.engine.loop import Engine
from kserve_llm.kernels.base import FP8
from kserve_llm.parameters import Sampling
from kserve_llm.runtime.start import load_runner
from kserve_llm.types import Job


def logprobs_match_transformers(device, dtype, folder, shape, lengths, settings, reply=24, layers=4):
    """Our error against float32 is at most 1.5 times transformers' own in `dtype`, or a little more with FP8."""
    config = shape_config(shape, num_hidden_layers=layers, max_position_embeddings=max(lengths) + reply)
    if not Path(folder, "config.json").exists():
        torch.manual_seed(0)
        with torch.device(device):
            AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).save_pretrained(folder)
    pick = random.Random(0)
    prompts = [pick.choices(range(config.vocab_size), k=length) for length in lengths]
    replies = _generate(device, dtype, folder, prompts, reply, settings)

    ours = torch.tensor([[logprob for _, logprob in token.top] for each in replies for token in each])
    (exact, spread), (theirs, _) = (
        _transformers(device, kind, folder, prompts, replies) for kind in ("float32", dtype)
    )
    error, their_error = (ours - exact).abs(), (theirs - exact).abs()
    print(f"\nmean error {error.mean():.4f}, transformers' {their_error.mean():.4f}, logits' spread {spread:.2f}")
    # FP8 keeps three bits of mantissa, which costs such a random model about a tenth of the spread.
    slack = 0.2 * spread if "kv_cache_dtype" in settings else 0
    assert error.mean() <= 1.5 * their_error.mean() + slack
    assert error.max() <= 3 * their_error.max() + 5 * slack


def _generate(device, dtype, folder, prompts, reply, settings):
    free_the_device()
    sizes = {"kv_cache_size": "512Mi", "max_num_seqs": len(prompts)}
    config = EngineConfig(model_id=str(folder), device=device, dtype=dtype, kernels="triton", **sizes | settings)
    with TestCase().assertNoLogs("kserve_llm", logging.WARNING):  # as every fallback would make
        engine = Engine(load_runner(config), config)
    # Greedy replies of a random model soon repeat, so that drafts are checked too.
    kinds = [
        Sampling(max_tokens=reply, temperature=warmth, seed=1, top_logprobs=20, ignore_eos=True) for warmth in (0, 1)
    ]
    replies = engine.generate([Job(index, prompt, kinds[index % 2]) for index, prompt in enumerate(prompts)])
    assert engine.runner.graph_states is not None
    assert (engine.runner.kernels.cache_dtype == FP8) == ("kv_cache_dtype" in settings)
    return replies


@torch.no_grad()
def _transformers(device, dtype, folder, prompts, replies):
    """Its logprobs for the tokens that we found likeliest, and the standard deviation of its logits."""
    free_the_device()
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype), use_kernels=False).to(device)
    rows = []
    for prompt, reply in zip(prompts, replies, strict=True):
        # A chunk at a time, since attention in float32 may hold a score for every head and pair of tokens.
        cache = None
        for chunk in torch.tensor([prompt[:-1]], device=device).split(1024, dim=1):
            cache = model(chunk, past_key_values=cache, logits_to_keep=1).past_key_values
        tokens = torch.tensor([[prompt[-1], *(token.id for token in reply[:-1])]], device=device)
        logprobs = model(tokens, past_key_values=cache).logits[0].float().log_softmax(-1).cpu()
        rows.append(logprobs.gather(1, torch.tensor([[index for index, _ in token.top] for token in reply])))
    return torch.cat(rows), float(logprobs.std())
