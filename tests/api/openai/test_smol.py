"""The examples, and structured output and tools through real clients, on a real model."""

import subprocess
import sys
from typing import Literal

import pydantic
import pytest

from tests.support.shared import ROOT

EXPECTED = {"openai_chat.py": "Paris", "openai_responses.py": "Oslo", "openai_score.py": "Paris"}


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("openai_*.py")), ids=lambda path: path.name)
def test_example(smol_server, example):
    run = subprocess.run([sys.executable, example, smol_server.url], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert EXPECTED[example.name] in run.stdout.splitlines()[0]


class City(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=20)
    continent: Literal["Africa", "America", "Asia", "Europe"]


class Country(pydantic.BaseModel):
    capital: City


def test_parse_with_nested_models(smol_server):
    import openai

    client = openai.OpenAI(base_url=f"{smol_server.url}/v1", api_key="-")
    messages = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
    reply = client.chat.completions.parse(model="smol", messages=messages, response_format=Country, temperature=0)
    assert reply.choices[0].message.parsed.capital.name == "Paris"


def test_a_langchain_tool_loop(smol_server):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    @tool
    def weather(city: Literal["Oslo", "Rome"]) -> str:
        """The weather in a city."""
        return f"It is snowing in {city}."

    model = ChatOpenAI(model="smol", base_url=f"{smol_server.url}/v1", api_key="-", temperature=0, max_tokens=64)
    history = [("user", "What is the weather in Oslo?")]
    history.append(model.bind_tools([weather], tool_choice="required", parallel_tool_calls=False).invoke(history))
    [call] = history[-1].tool_calls
    assert call["args"] == {"city": "Oslo"}
    history.append(weather.invoke(call))
    assert "snow" in model.bind_tools([weather], tool_choice="none").invoke(history).text
