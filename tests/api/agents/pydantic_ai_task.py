"""Run a task with pydantic-ai. Arguments: the model, the task, and `stream` or `whole`."""

import sys
from pathlib import Path

from pydantic_ai import Agent

model, task, mode = sys.argv[1:]
agent = Agent(model, instructions=Path("instructions.txt").read_text())


@agent.tool_plain
def read_file(path: str) -> str:
    """Read a text file."""
    return Path(path).read_text()


async def read_events(context, events):
    async for _ in events:
        pass


print(agent.run_sync(task, event_stream_handler=read_events if mode == "stream" else None).output)
