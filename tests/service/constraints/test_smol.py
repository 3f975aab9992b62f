"""Real clients and the examples, on SmolLM2."""

import json
import re
import subprocess
import sys

import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from openai import OpenAI
from pydantic import BaseModel, Field

from benchmarks.schemas import check_masks, check_replies
from tests.support.server import SMOL
from tests.support.shared import ROOT, shared_file


class Pet(BaseModel):
    name: str = Field(max_length=20)
    legs: int = Field(ge=0, le=8)


class Owner(BaseModel):
    name: str = Field(max_length=20)
    pets: list[Pet] = Field(min_length=1, max_length=2)


def example(name, server):
    return subprocess.check_output([sys.executable, ROOT / "examples" / name, server.url], text=True)


def test_parse_with_nested_models(smol_server):
    client = OpenAI(base_url=f"{smol_server.url}/v1", api_key="none")
    prompt, options = "Tom has a dog called Rex. Describe Tom as JSON.", {"model": "smol", "temperature": 0}
    messages = [{"role": "user", "content": prompt}]
    parsed = (
        client.chat.completions.parse(messages=messages, response_format=Owner, **options).choices[0].message.parsed
    )
    assert parsed.name == "Tom"
    assert isinstance(parsed.pets[0], Pet)
    assert client.responses.parse(input=prompt, text_format=Owner, **options).output_parsed == parsed


def test_a_langchain_tool_loop(smol_server):
    asked = []

    @tool
    def get_weather(city: str) -> str:
        """Get the weather in a city."""
        asked.append(city)
        return "It is 21 degrees and sunny."

    model = ChatOpenAI(model="smol", base_url=f"{smol_server.url}/v1", api_key="none", temperature=0, max_tokens=64)
    messages = [HumanMessage("What is the weather in Paris?")]
    messages.append(model.bind_tools([get_weather], tool_choice="get_weather").invoke(messages))
    messages += [get_weather.invoke(call) for call in messages[-1].tool_calls]
    answer = model.bind_tools([get_weather]).invoke(messages)
    assert asked == ["Paris"]
    assert not answer.tool_calls
    assert "21" in answer.content


def test_the_examples(smol_server):
    assert re.match(r"Person\(name='Ada', age=36, address=Address\(", example("structured_schema.py", smol_server))
    assert re.fullmatch(r"[\d()]+( [-+*/] [\d()]+)+\n", example("structured_grammar.py", smol_server))
    call, answer = example("tool_call.py", smol_server).split("\n", 1)
    assert call == 'get_weather({"city": "Paris"})'
    assert "21" in answer
    assert "<tool" not in answer


@pytest.mark.parametrize("stride", [25, pytest.param(3, marks=pytest.mark.slow)])
def test_replies_to_real_schemas_validate(smol_server, stride):
    cases = [json.loads(line) for line in shared_file("data/schemas.jsonl").read_bytes().splitlines()[::stride]]
    counts, notes = check_replies(check_masks(cases, SMOL)[2], smol_server.url, max_tokens=96)
    assert not notes
    assert counts["replies valid"] >= len(cases) // 4


@pytest.mark.slow
def test_the_benchmark_runs(smol_server):
    command = [sys.executable, "-m", "benchmarks.constrained", smol_server.url, "smol", "--rounds=1", "--tokens=16"]
    command.append("--patterns=100")  # so that a busy machine compiles it within --constraint_timeout
    throughput, slow = map(json.loads, subprocess.check_output(command, cwd=ROOT).splitlines())
    assert throughput["throughput"]["ratio_of_medians"] > 0
    assert slow["slow_compile"].keys() == {"quiet", "compiling", "busy_core"}
