"""What a sequence held is freed as it ends. A busy engine may make no full collection for minutes."""

import gc
import json
from collections import Counter

import pytest

from kserve_llm.sampling import grammar
from kserve_llm.types import GrammarSpec
from tests.support.engine import finish, job, load_engine
from tests.support.server import wait_for

KINDS = ("Sequence", "Guide", "GrammarMatcher", "_CompiledGrammar")


def alive():
    return Counter(name for each in gc.get_objects() if (name := type(each).__name__) in KINDS)


def regex(pattern):
    return GrammarSpec(json.dumps({"grammars": [{"lark_grammar": f"start: /{pattern}/"}]}))


@pytest.fixture
def no_collections():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("run_ahead", [False, True])
@pytest.mark.parametrize("cached", [0, 3])
def test_sequences_that_finish_fail_or_are_cancelled_leave_only_the_cached_grammars(
    tiny_model, monkeypatch, no_collections, run_ahead, cached
):
    if not cached:
        monkeypatch.setattr(grammar, "_CACHED_BYTES", 0)
    engine, before = load_engine(tiny_model, run_ahead), alive()
    patterns = ["[a-z]{50}", "[ab]x{5000}", "[0-9]{50}"]  # the second forces too much, and so fails
    engine.submit([job(number, [5, 6], grammar=regex(each)) for number, each in enumerate(patterns)])
    engine.submit([job(3, [5, 6], presence_penalty=1)])
    outputs = engine.step()
    engine.cancel([2])
    assert [each.id for each in outputs + finish(engine) if each.error] == [1]
    wait_for(lambda: alive() - before == +Counter(_CompiledGrammar=cached), "all else to be freed", seconds=10)
