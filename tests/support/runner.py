"""Drive a `Runner` without the engine, and get the same numbers from transformers."""

import itertools
import random

import torch

from kserve_llm.config import EngineConfig
from kserve_llm.models.batch import Batch, BatchEntry
from kserve_llm.runtime.start import load_runner
from kserve_llm.types import BLOCK_SIZE


def load(model, **settings):
    return load_runner(EngineConfig(**{"model_id": str(model), "device": "cpu", "kv_cache_size": "32Mi"} | settings))


def random_prompts(lengths, vocab_size=300, seed=0):
    generator = random.Random(seed)
    return [[generator.randrange(4, vocab_size) for _ in range(length)] for length in lengths]


def make_batch(pieces, *, long_rope=None, adapters=None, scored_rows=None, keeps_slots=False):
    """Each piece is (sequence id, its new tokens, their first position, its blocks). By default every row is scored.

    With `keeps_slots`, a sequence's id is its slot and the row of its recurrent state.
    """
    entries, row = [], 0
    for index, (sequence_id, tokens, first, blocks) in enumerate(pieces):
        scored = [at for at in range(len(tokens)) if scored_rows is None or row + at in scored_rows]
        adapter, long = adapters and adapters[index], bool(long_rope and long_rope[index])
        entry = BatchEntry(sequence_id, tokens, first, blocks, scored, adapter, long)
        if keeps_slots:
            reads, writes = [sequence_id if first else -1], [(len(tokens) - 1, sequence_id)]
            entry = entry._replace(slot=sequence_id, state_reads=reads, state_writes=writes)
        entries.append(entry)
        row += len(tokens)
    return Batch.build(entries)


def runner_logprobs(runner, prompts, *, chunk=24, decode=3, adapters=None):
    """For each prompt, `[tokens, vocabulary]` logprobs of what follows each token.

    All the prompts share each step, `chunk` tokens at a time, and their last `decode` tokens one at a time. Their
    blocks are scattered over the cache.
    """
    needs = [-(-len(prompt) // BLOCK_SIZE) * len(runner.info.cache_groups) for prompt in prompts]
    free = iter(random.Random(0).sample(range(runner.info.num_blocks), sum(needs)))
    blocks = [list(itertools.islice(free, need)) for need in needs]
    adapters = adapters or [None] * len(prompts)
    switch = runner.info.rope_switch
    done, results = [0] * len(prompts), [[] for _ in prompts]
    while active := [index for index, prompt in enumerate(prompts) if done[index] < len(prompt)]:
        pieces = []
        for index in active:
            size = max(1, min(chunk, len(prompts[index]) - decode - done[index]))
            pieces.append((index, prompts[index][done[index] : done[index] + size], done[index], blocks[index]))
            done[index] += size
        long_rope = [switch is not None and len(prompts[index]) > switch for index in active]
        own = [adapters[index] for index in active]
        states = runner.forward(make_batch(pieces, long_rope=long_rope, adapters=own, keeps_slots=True))
        logits = runner.logits(states, [adapters[index] for index, tokens, *_ in pieces for _ in tokens])
        for index, rows in zip(active, logits.split([len(tokens) for _, tokens, *_ in pieces]), strict=True):
            results[index].append(rows.log_softmax(-1).cpu())
    for index in range(len(prompts)):
        runner.release(index)
    return [torch.cat(rows) for rows in results]


def reference_logprobs(model, prompts, dtype=torch.float32):
    """The same from transformers' eager attention, a prompt at a time. `model` is a name, a folder or a module."""
    from transformers import AutoModelForCausalLM

    if not isinstance(model, torch.nn.Module):
        model = AutoModelForCausalLM.from_pretrained(model, dtype=dtype, attn_implementation="eager")
    with torch.no_grad():
        return [model.eval()(input_ids=torch.tensor([prompt])).logits[0].float().log_softmax(-1) for prompt in prompts]


def largest_error(ours, theirs):
    return torch.cat([(a - b).abs().flatten() for a, b in zip(ours, theirs, strict=True)]).max().item()
