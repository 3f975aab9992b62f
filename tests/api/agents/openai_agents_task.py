"""Run a task with OpenAI's Agents SDK. Arguments: the model, the task, and `stream` or `whole`."""

import asyncio
import sys
from pathlib import Path

from agents import Agent, Runner, function_tool


@function_tool
def read_file(path: str) -> str:
    """Read a text file."""
    return Path(path).read_text()


async def main(model, task, mode):
    agent = Agent(name="reader", model=model, instructions=Path("instructions.txt").read_text(), tools=[read_file])
    if mode == "stream":
        result = Runner.run_streamed(agent, task)
        async for _ in result.stream_events():
            pass
    else:
        result = await Runner.run(agent, task)
    print(result.final_output)


asyncio.run(main(*sys.argv[1:]))
