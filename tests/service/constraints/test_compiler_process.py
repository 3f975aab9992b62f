"""Constraints that would hang or abort a process, against the real one."""

import asyncio
import gc
import os
import signal
import socket
import weakref
from types import SimpleNamespace

import psutil
import pytest

from kserve_llm.config import Config
from kserve_llm.errors import InvalidRequest, Overloaded
from kserve_llm.service.constraints import cache as module
from kserve_llm.service.constraints.cache import Constraints
from kserve_llm.service.request import Chat, Constraint, Tool
from kserve_llm.service.text.formats.families import FORMATS
from kserve_llm.service.text.formats.plan import ReplyPlan, plan_tools
from tests.support.server import wait_for
from tests.support.text.grammars import ENDS

# Each pair of patterns is checked for overlap.
SLOW = Constraint("json", {"patternProperties": {f"^[a-z]*x{n}y$": {} for n in range(10000)}}, "slow")
CHAIN = {str(link): {"type": "array", "items": {"$ref": f"#/$defs/{link + 1}"}} for link in range(9000)}


def start(kit, eos=ENDS, **settings):
    return Constraints(
        Config(**settings), SimpleNamespace(vocab_size=len(kit.tokenizer), eos_token_ids=eos), kit.tokenizer
    )


@pytest.fixture(scope="module")
def constraints(kit):
    return start(kit, constraint_timeout=100)


async def ask(constraints, constraint, tools=()):
    plan = ReplyPlan(FORMATS["hermes"], tools=plan_tools(Chat(messages=[], tools=tools), FORMATS["hermes"]))
    return (await constraints.enforcement(constraint, plan)).grammar


async def test_a_grammar_is_compiled_once(constraints, kit):
    assert await ask(constraints, None) is None
    first, second = await asyncio.gather(*(ask(constraints, Constraint("choice", ["a"])) for _ in range(2)))
    assert first is second is await ask(constraints, Constraint("choice", ["a"]))
    assert kit.accepts(first, "a")


async def test_the_order_of_keys_makes_another_grammar(constraints):
    schemas = [{"properties": dict.fromkeys(names, True)} for names in ("ab", "ba")]
    assert len({await ask(constraints, Constraint("json", schema)) for schema in schemas}) == 2


async def test_a_client_that_leaves_does_not_take_the_compile_from_another(constraints):
    leaving, staying = (asyncio.create_task(ask(constraints, Constraint("regex", "shared"))) for _ in range(2))
    await asyncio.sleep(0)
    leaving.cancel()
    assert await staying


@pytest.mark.parametrize(
    "constraint",
    [
        Constraint("json", {"$ref": "#/$defs/0", "$defs": CHAIN | {"9000": {}}}, "deep"),
        Constraint(
            "lark", "start: T0\n" + "".join(f'T{n}: T{n + 1} "a"?\n' for n in range(30000)) + 'T30000: "b"', "deep"
        ),
    ],
    ids=["schema", "lark"],
)
async def test_a_stack_overflow_is_a_refusal(constraints, constraint):
    with pytest.raises(InvalidRequest, match="`deep` is too large or too deeply nested"):
        await ask(constraints, constraint)
    assert await ask(constraints, Constraint("regex", f"after {constraint.kind}"))


async def test_size_limits(constraints):
    with pytest.raises(InvalidRequest, match=r"`guided_regex` must be at most 1048576 bytes .*--max_schema_size"):
        await ask(constraints, Constraint("regex", "é" * 2**19, "guided_regex"))
    tools = [Tool(name, parameters={"title": "a" * 2**19}) for name in "ab"]
    with pytest.raises(InvalidRequest, match="`tools` must be at most 1048576 bytes"):
        await ask(constraints, None, tools)


async def test_nothing_is_fetched(constraints, tmp_path):
    (tmp_path / "schema.json").write_text('{"type": "null"}')
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for uri in (f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json", (tmp_path / "schema.json").as_uri()):
            with pytest.raises(InvalidRequest, match=r"`\$ref` points outside the schema"):
                await ask(constraints, Constraint("json", {"$ref": uri}))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


async def test_the_backlog_is_bounded(constraints, monkeypatch):
    monkeypatch.setattr(constraints._pending, "limit", 2)
    asked = [ask(constraints, Constraint("regex", f"backlog {number}")) for number in range(3)]
    assert [type(result) is Overloaded for result in await asyncio.gather(*asked, return_exceptions=True)] == [0, 0, 1]


async def test_slow_compiles_hold_up_no_other_and_are_dropped_when_their_clients_leave(constraints, monkeypatch):
    tries, release, real = [], asyncio.Event(), constraints._ask

    async def stalling(arguments, seconds, niceness):
        if not arguments[1].value.startswith("slow"):
            return await real(arguments, 100)
        tries.append(seconds)
        if seconds > module._SHORT_TRY:
            await release.wait()
        raise TimeoutError

    monkeypatch.setattr(constraints, "_ask", stalling)
    slow = [asyncio.create_task(ask(constraints, Constraint("regex", f"slow {number}"))) for number in range(20)]
    await asyncio.sleep(0)
    assert await asyncio.wait_for(ask(constraints, Constraint("regex", "quick")), 100)
    assert not any(task.done() for task in slow)
    compiles = [*constraints._pending.tasks.values()]
    for task in slow:
        task.cancel()
    await asyncio.wait(slow)
    release.set()
    await asyncio.wait(compiles)
    assert (tries.count(100), constraints._pending.tasks) == (module._LONG_TRIES, {})


async def test_what_misses_the_short_try_gets_the_long_one(constraints, kit, monkeypatch):
    monkeypatch.setattr(module, "_IDLE_TRY", 1e-5)
    monkeypatch.setattr(module, "_SHORT_TRY", 1e-5)
    assert kit.accepts(await ask(constraints, Constraint("regex", "second try")), "second try")


async def test_the_check_of_a_finished_call_does_not_wait_for_an_idle_core(constraints, monkeypatch):
    tries, real = [], constraints._ask
    monkeypatch.setattr(constraints, "_ask", lambda *given: tries.append(given[-1]) or real(*given))
    await constraints.check_call(Tool("f", "", {"type": "object"}), "{}")
    assert set(tries) == {0}


async def test_the_first_try_takes_only_idle_cores(constraints, monkeypatch):
    await ask(constraints, Constraint("regex", "loaded"))
    monkeypatch.setattr(module, "_IDLE_TRY", 100)
    compiling, compiler = asyncio.create_task(ask(constraints, SLOW)), psutil.Process(constraints._process.pid)

    def idle_forks():
        forks = [each.as_dict(["nice", "pid"]) for each in compiler.children()]
        return [each["pid"] for each in forks if each["nice"] == 19]

    await asyncio.to_thread(wait_for, idle_forks, "a fork of the lowest priority")
    assert compiler.nice() == os.nice(0)
    os.kill(idle_forks()[0], 9)
    with pytest.raises(InvalidRequest):
        await compiling


async def test_a_slow_compile_is_refused_and_ends(kit):
    constraints = start(kit, constraint_timeout=0.2)
    with pytest.raises(InvalidRequest, match=r"`slow` takes more than 0\.2 s .*--constraint_timeout"):
        await ask(constraints, SLOW)
    wait_for(lambda: not psutil.Process(constraints._process.pid).children(), "the fork to end")
    constraints._process.stdin.close()  # as when the server dies
    assert constraints._process.wait(120) == 0


async def test_a_compiler_that_died_is_replaced(constraints):
    await ask(constraints, Constraint("regex", "before"))
    os.kill(constraints._process.pid, 9)
    constraints._process.wait()
    assert await ask(constraints, Constraint("regex", "after"))


async def test_a_compiler_that_stops_answering_is_replaced(constraints, monkeypatch):
    await ask(constraints, Constraint("regex", "before it stops"))
    monkeypatch.setattr(module, "_SILENCE", 0.2)
    (stopped := constraints._process).send_signal(signal.SIGSTOP)
    assert all(await asyncio.gather(*(ask(constraints, Constraint("regex", f"stopped {at}")) for at in range(3))))
    assert stopped.wait(120) == -signal.SIGKILL
    stopped = weakref.ref(stopped)
    gc.collect()
    assert stopped() is None, "its descriptors are still held"


async def test_a_fork_that_stops_is_ended(constraints, monkeypatch):
    answer_of, forks = module._answer_of, []

    def stopping(fork, reader, writer, question, seconds):
        forks.append(psutil.Process(fork))
        forks[-1].suspend()
        monkeypatch.setattr(module, "_SILENCE", 0.1)
        return answer_of(fork, reader, writer, question, 0)

    monkeypatch.setattr(module, "_answer_of", stopping)
    with pytest.raises(TimeoutError):
        await constraints._ask(("compile", SLOW, None), 100)
    wait_for(lambda: not forks[0].is_running(), "the fork to end")


async def test_a_model_without_eos_is_refused(kit):
    constraints = start(kit, eos=frozenset())
    with pytest.raises(InvalidRequest, match="an EOS token"):
        await ask(constraints, Constraint("regex", "a"))
