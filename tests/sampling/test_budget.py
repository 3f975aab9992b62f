"""A thought is closed when it has used its tokens, and the reply goes on."""

import pytest

from kserve_llm.service.request import Tool
from kserve_llm.service.text.formats.plan import Stage
from tests.support.text.formats import encode
from tests.support.text.grammars import Kit, allowed
from tests.support.tiny import EOS


@pytest.fixture(scope="module", params=["text", "special"])
def kit(request, tmp_path_factory):
    return Kit(tmp_path_factory.mktemp("budget"), request.param, {EOS})


def write(kit, spec, wanted, draft=0):
    """What a model that wants these tokens gets to write. It skips a token that is masked."""
    matcher, tokens = kit.grammars.compile(spec).result(), []
    while wanted:
        for mask in matcher.masks(wanted[:draft])[: len(wanted)]:
            options, token = allowed(mask), wanted.pop(0)
            tokens.append(token if token in options else options[0])
            matcher.accept(tokens[-1])
            if tokens[-1] != token:
                break
    return kit.text(tokens)


@pytest.mark.parametrize("name", ["hermes", "gemma4", "harmony"])
@pytest.mark.parametrize("tools", [[], [Tool("f")]], ids=["no tools", "tools"])
def test_a_thought_ends_at_its_budget(kit, name, tools):
    for stage, budget, draft in [(Stage.START, 5, 0), (Stage.START, 0, 4), (Stage.START, 7, 4), (Stage.THOUGHT, 3, 9)]:
        plan = kit.plan(name, stage, budget, tools=tools)
        thinking = plan.format.thinking
        opener = thinking.open * (stage is Stage.START)
        wanted = encode(kit, opener + "x" * (budget + len(encode(kit, thinking.close))))
        assert write(kit, kit.spec(plan=plan), wanted, draft) == opener + "x" * budget + thinking.close


def test_the_answer_is_not_counted(kit):
    for text in ("<think>x</think>" + "y" * 30, "y" * 30, "y<think>" + "y" * 30):
        assert write(kit, kit.spec(plan=kit.plan(budget=12)), encode(kit, text), draft=3) == text
