import random
from collections import Counter

import numpy as np
import pytest
import torch
import transformers

from kserve_llm.kernels import sampling as twins
from kserve_llm.parameters import Sampling
from kserve_llm.sampling.adjust import adjust
from kserve_llm.sampling.draw import draw, top, uniforms
from kserve_llm.sampling.rows import BadWords, History, Row
from kserve_llm.sampling.sampler import sample
from kserve_llm.types import LOGPROB_FLOOR

EOS = frozenset({2})


def row(position=0, choice=0, mask=None, history=None, draft=(), **settings):
    return Row(Sampling(max_tokens=9, **settings), choice, position, EOS, history, draft, mask)


def bitmask(allowed, size):
    bits = np.zeros(-(-size // 32) * 32, np.uint8)
    bits[list(allowed)] = 1
    return np.packbits(bits, bitorder="little").view(np.int32)


def transformers_probabilities(logits, temperature, top_k=0, top_p=1.0, min_p=0.0, typical_p=1.0):
    steps = [transformers.TemperatureLogitsWarper(temperature)]
    steps += [transformers.TopKLogitsWarper(top_k)] if top_k else []
    steps += [transformers.TopPLogitsWarper(top_p)] if top_p < 1 else []
    steps += [transformers.MinPLogitsWarper(min_p)] if min_p else []
    steps += [transformers.TypicalLogitsWarper(typical_p)] if typical_p < 1 else []
    return transformers.LogitsProcessorList(steps)(None, logits[None])[0].softmax(-1)


def draw_as_a_gpu(logits, rows):
    settings = [(each.temperature, each.top_k, each.top_p, each.min_p) for each in (one.sampling for one in rows)]
    tokens = torch.empty(len(rows), dtype=torch.int64)
    twins.draw(logits, torch.tensor(np.column_stack((settings, uniforms(rows)))), None, tokens)
    return tokens


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 0.5, "min_p": 0.05},
        {"temperature": 1.3, "top_k": 5},
        {"temperature": 1.0, "top_k": 100, "top_p": 0.7},
        {"temperature": 2.0, "top_k": 1200},
        {"temperature": 0.8, "top_p": 0.6},
        {"temperature": 30.0, "top_p": 0.9},  # a nucleus wider than the first attempt sorts
        {"temperature": 1.0, "typical_p": 0.4},
        {"temperature": 1.5, "top_k": 40, "top_p": 0.95, "min_p": 0.02, "typical_p": 0.8},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_of_transformers(settings):
    logits, count = torch.randn(1500, generator=torch.Generator().manual_seed(1)) * 3, 3000
    expected = transformers_probabilities(logits, **settings)
    rows = [row(position, seed=7, **settings) for position in range(count)]
    for way in [draw] if "typical_p" in settings else [draw, draw_as_a_gpu]:
        tokens = way(logits.repeat(count, 1), rows)
        assert expected[tokens].min() > 0
        order = logits.argsort(descending=True)
        gap = (torch.bincount(tokens, minlength=1500) / count - expected)[order].cumsum(0).abs().max()
        assert gap < 1.63 / count**0.5  # Kolmogorov-Smirnov, at 1%


def test_a_row_gives_the_same_bits_alone_and_in_any_batch():
    rng = random.Random(3)
    logits = (torch.randn(48, 49152, generator=torch.Generator().manual_seed(3)) * 3).bfloat16().float()  # with ties
    rows = [
        row(
            rng.randrange(100),
            seed=rng.getrandbits(64),
            temperature=rng.choice([0, 0.7, 1, 4]),
            top_k=rng.choice([0, 0, 40, 300]),
            top_p=rng.choice([1, 0.9]),
            min_p=rng.choice([0, 0, 0.01]),
            typical_p=rng.choice([1, 1, 1, 0.8]),
            top_logprobs=rng.choice([0, 3, 20]),
        )
        for _ in logits
    ]
    alone = [sample(logits[index : index + 1].clone(), [each]).result()[0] for index, each in enumerate(rows)]
    assert sample(logits.clone(), rows).result() == alone


def test_every_part_of_the_key_changes_the_draw():
    keys = [row(position, choice, seed=seed) for seed in (-1, 0, 1, 2) for choice in range(4) for position in range(4)]
    assert len(set(uniforms(keys))) == 64


def test_top_equals_topk():
    logits = torch.randn(3, 49152, generator=torch.Generator().manual_seed(0))
    logits[1, 640:704] += 20  # all of them in one run
    for count in (1, 20, 64):
        values, ids = top(logits, count)
        assert torch.equal(values, logits.topk(count).values)
        assert torch.equal(logits.gather(1, ids), values)


def test_penalties_count_the_prompt_the_reply_and_the_draft():
    history = History([0, 1, 1])
    history.reply = Counter({1: 1, 3: 2})
    logits = torch.tensor([[2.0, -2.0, 1.0, 4.0, 6.0]])
    settings = {"repetition_penalty": 2, "presence_penalty": 0.5, "frequency_penalty": 0.25, "logit_bias": {2: 3.0}}
    adjust(logits, [row(history=history, draft=[4], **settings)])
    assert logits.tolist() == [[1.0, -4.75, 4.0, 1.0, 2.25]]


def test_a_bad_words_last_token_is_banned_only_after_the_rest():
    words = BadWords([(5,), (1, 2), (1, 3), (4, 1, 6)])
    assert [words.banned_after(reply) for reply in [(), (1,), (4, 1), (1, 4)]] == [{5}, {2, 3, 5}, {2, 3, 5, 6}, {5}]


def test_min_tokens_puts_off_every_way_to_end():
    logits = torch.tensor([0.0, 1.0, 9.0, 8.0]).repeat(2, 1)
    rows = [row(position, min_tokens=3, stop_token_ids=frozenset({3})) for position in (2, 3)]
    assert [each.id for each in sample(logits, rows).result()] == [1, 2]


def test_a_mask_beats_a_bias_and_min_tokens_and_leaves_logprobs_alone():
    logits = torch.arange(70.0).repeat(3, 1)
    logits[:, 5] = -torch.inf
    expected = logits[0].log_softmax(-1)
    rows = [
        row(mask=bitmask([1, 33], 70), logit_bias={69: 100.0}, top_logprobs=70),
        row(mask=bitmask([1, 2], 70), min_tokens=5),
        row(mask=bitmask([2], 70), min_tokens=5),
    ]
    results = sample(logits, rows).result()
    assert [(each.id, each.logprob) for each in results] == [(token, expected[token].item()) for token in (33, 1, 2)]
    assert results[0].top[0] == (69, expected[69].item())
    assert results[0].top[-1] == (5, LOGPROB_FLOOR)


@pytest.mark.parametrize("settings", [{}, {"temperature": 1}, {"temperature": 1, "top_p": 0.5, "typical_p": 0.5}])
def test_a_row_with_no_token_to_draw_fails_alone(settings):
    logits = torch.randn(3, 2048)
    logits[0, 7] = torch.nan
    rows = [row(**settings), row(mask=bitmask([], 2048), **settings), row(**settings)]
    assert [each is None for each in sample(logits, rows).result()] == [True, True, False]
