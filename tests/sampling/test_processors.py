import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import NoRepeatNGramLogitsProcessor

from kserve_llm.errors import GenerationFailed, InvalidRequest, StartupError
from kserve_llm.sampling.processors import Processors, entry_for
from kserve_llm.types import ProcessorSpec
from tests.support.shared import ROOT

PLUGINS = Path(__file__).with_name("plugins.py")
ENTRIES = [f"{PLUGINS}:{name}" for name in ("Count", "Spell", "Broken", "Repeat")]
ENTRIES += ["no_repeat=transformers:NoRepeatNGramLogitsProcessor"]


@pytest.fixture(scope="module")
def processors(tiny_model):
    return Processors(ENTRIES, tiny_model, False)


def start(processors, name, prompt=(1,), **arguments):
    processors.check(spec := ProcessorSpec(name, arguments))
    return processors.start([spec], list(prompt))


def test_names(processors):
    assert processors.names == ("Count", "Spell", "Broken", "Repeat", "no_repeat")


def test_sequences_share_no_state_even_through_their_arguments(processors, kit):
    spec = ProcessorSpec("Spell", {"pieces": ["a", "b"]})
    first, second = (processors.start([spec], [1]) for _ in range(2))
    drawn = [chain.apply(torch.zeros(400)).argmax() for chain in (first, first, second)]
    assert kit.text(map(int, drawn)) == "aba"


def test_a_transformers_processor_sees_the_prompt_and_the_reply(processors):
    chain, ids, logits = start(processors, "no_repeat", [1, 2, 3], ngram_size=2), [1, 2, 3], torch.arange(8.0)
    for token in (1, 4, 1):
        chain.accept(token)
        ids.append(token)
        result = chain.apply(logits.clone())
        assert torch.equal(result, NoRepeatNGramLogitsProcessor(2)(torch.tensor([ids]), logits[None])[0])
    assert result.isinf().nonzero().flatten().tolist() == [2, 4]


def test_an_outlines_processor(processors):
    assert start(processors, "Repeat", [1, 5]).apply(torch.zeros(8)).argmax() == 5


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("nan", "returned nan"),
        ("inf", "returned inf"),
        ("-inf", "banned every token"),
        ("/secret/path", "raised ValueError"),
        ("exit", "raised SystemExit"),
        *((how, "must return a tensor of 8 floats") for how in ("shape", "batch", "none", "ints")),
    ],
)
def test_a_fault_names_the_processor_and_no_more(processors, how, message):
    with pytest.raises(GenerationFailed, match=f"^logits processor Broken {message}$"):
        start(processors, "Broken", how=how).apply(torch.zeros(8))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("os:system", {}, "names 'os:system', but this server has: Count, Spell"),
        ("Count", {}, "missing a required argument: 'first'"),
        ("Count", {"first": 1, "last": 2}, "unexpected keyword argument 'last'"),
        ("Count", {"first": "1"}, "first: Input should be a valid integer, got '1'"),
        ("Count", {"first": -1}, "first must not be negative"),
        ("Spell", {"pieces": [1]}, "pieces: Input should be a valid string"),
        ("Spell", {"pieces": [], "tokenizer": "mine"}, "tokenizer is set by the server"),
        ("no_repeat", {"ngram_size": 0}, "strictly positive"),
        ("Broken", {"how": "constructor"}, "could not build Broken: OSError$"),
    ],
)
def test_bad_arguments(processors, name, arguments, message):
    with pytest.raises(InvalidRequest, match=message):
        processors.check(ProcessorSpec(name, arguments))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (["Count"], "takes file.py:Name"),
        (["missing.py:Count"], "No such file"),
        ([f"{PLUGINS}:Missing"], "has no attribute 'Missing'"),
        (["math:pi"], "must be a logits processor"),
        (["pathlib:Path"], "must be a logits processor"),
        (ENTRIES[:1] * 2, "two logits processors are called Count"),
    ],
)
def test_what_cannot_load_stops_the_start(entries, message):
    with pytest.raises(StartupError, match=message):
        Processors(entries, "", False)


def test_a_class_of_a_script_loads_without_running_the_script():
    assert entry_for(NoRepeatNGramLogitsProcessor).endswith("logits_process:NoRepeatNGramLogitsProcessor")
    script = (
        "import sys\n"
        "from kserve_llm.sampling.processors import LogitsProcessor, Processors, entry_for\n"
        "FACTOR = 2\n"
        "class Scale(LogitsProcessor):\n"
        "    def apply(self, logits): return logits * FACTOR\n"
        "Processors([entry_for(Scale)], '', False)\n"
        "assert 'torch' not in sys.modules\n"
        "print(entry_for(Scale))\n"
    )
    entry = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).strip()
    assert start(Processors([entry], "", False), "Scale").apply(torch.ones(2)).tolist() == [2, 2]
