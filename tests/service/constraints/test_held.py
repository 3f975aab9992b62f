"""The grammars of a tenant's unfinished requests are bounded in bytes."""

import asyncio

import pytest

from kserve_llm.config import Config
from kserve_llm.errors import Overloaded
from kserve_llm.parameters import Parameters
from kserve_llm.service.constraints.held import HeldGrammars
from kserve_llm.service.generate import Service
from kserve_llm.service.request import Constraint, Request


def test_only_a_new_grammar_of_a_tenant_at_its_limit_is_refused():
    held, (first, second, third) = HeldGrammars(), ({letter * 1_500_000} for letter in "abc")
    for sources in (first, first, second):
        held.hold("full", sources)
    held.hold("other", third)
    held.hold("large", {"d" * 9_000_000})
    for sources in (second, set()):
        held.hold("full", sources)
    for _ in range(2):
        with pytest.raises(Overloaded, match="512"):
            held.hold("full", third)
        held.release("full", first)
    held.hold("full", third)


@pytest.mark.slow
async def test_a_request_holds_its_grammar_until_it_ends(tiny_model, monkeypatch):
    def ask(pattern):
        parameters, constraint = Parameters(max_tokens=100, ignore_eos=True), Constraint("regex", pattern)
        return service.generate(Request(prompts=["hello"], parameters=parameters, constraint=constraint))

    service = Service("held", Config(model_id=tiny_model, kv_cache_size="16Mi", grace_period=0))
    await service.start()
    try:
        for pattern in ("a+", "b+"):  # so that no later request waits for the compiler
            (await ask(pattern)).close()
        await asyncio.sleep(0)
        monkeypatch.setattr("kserve_llm.service.constraints.held._MOST_BYTES", 1)
        with monkeypatch.context() as patch:  # one that fails unexpectedly holds nothing
            patch.setattr("kserve_llm.service.generate.Choice", None)
            with pytest.raises(TypeError):
                await ask("b+")
        first = await ask("a+")
        with pytest.raises(Overloaded, match="unfinished requests"):
            await ask("b+")
        first.close()
        await asyncio.sleep(0)
        assert await anext(await ask("b+"))
    finally:
        await service.drain()
