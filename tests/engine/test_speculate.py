"""The drafter's guesses, against a plain search of the text."""

import random
from array import array
from itertools import pairwise

import pytest

from kserve_llm.engine import speculate
from kserve_llm.engine.speculate import Drafter


@pytest.fixture(autouse=True)
def every_guess_is_a_draft(monkeypatch):
    monkeypatch.setattr(speculate, "_WORTH_A_ROW", 0)


def searched(tokens, most):
    for length in (8, 3, 2):
        for end in range(len(tokens) - 1, length - 1, -1):
            if tokens[end - length : end] == tokens[-length:]:
                return (tokens[end:].tolist() * most)[:most]
    return []


def test_a_draft_is_what_followed_the_latest_longest_match():
    rng, drafter, tokens = random.Random(0), Drafter(), array("i")
    while len(tokens) < 600:
        tokens.extend(rng.choices(range(3), k=rng.randint(1, 4)))
        drafter.look_ahead(tokens, [], 5)
        assert drafter.draft(5, None) == searched(tokens, 5)


@pytest.mark.parametrize(
    ("in_flight", "draft"), [(None, [3, 4, 5]), ([], [4, 5, 6]), ([3, 4, 5], [7, 8, 9]), ([3, 0, 5], [5, 6, 7])]
)
def test_a_draft_goes_on_from_where_the_step_in_flight_would_end(in_flight, draft):
    drafter = Drafter()
    drafter.look_ahead(array("i", [*range(1, 12), 1, 2]), [], 3)
    assert drafter.draft(3, in_flight) == draft


def test_a_long_text_is_indexed_a_piece_a_step_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(speculate, "_SEARCH_WINDOW", 1000)
    drafter, tokens, sizes = Drafter(), array("i", range(50_000)), [0]
    for step in range(30):
        tokens.extend(range(60_000 + 100 * step, 60_100 + 100 * step))
        drafter.look_ahead(tokens, [], 1)
        sizes.append(len(drafter._after))
    assert max(after - before for before, after in pairwise(sizes)) == 3 * 256
    assert max(sizes) < 7000
    tokens.extend([62_500, 62_501])
    for _ in range(4):
        drafter.look_ahead(tokens, [], 1)
    assert drafter.draft(1, None) == [62_502]
