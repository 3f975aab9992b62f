"""What one request allows its reply to hold: which calls, and whether a thought. Parser and grammar both follow it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum

from kserve_llm.errors import InvalidRequest, excerpt
from kserve_llm.service.request import Chat, Tool
from kserve_llm.service.text.formats.base import NAME_CHARACTERS, CallSyntax, ReplyFormat
from kserve_llm.service.text.formats.families import PROMPTED
from kserve_llm.types import GrammarSpec

_NAME = re.compile(f"[{NAME_CHARACTERS}]{{1,128}}")
# For each tool whose values are tagged, the JSON types that each key may have. The key None stands for all others.
ValueTypes = Mapping[str, Mapping[str | None, frozenset[str]]]


@dataclass(frozen=True)
class ToolPlan:
    """The calls that one request allows, and how the model writes them."""

    syntax: CallSyntax | None  # None leaves the model free
    tools: Mapping[int, Tool]  # those that may be called, by their place in the request
    required: bool
    parallel: bool

    @property
    def prompted(self) -> bool:
        """Whether the server must describe the tools and their calls, and not the template."""
        return self.syntax == PROMPTED


class Stage(Enum):
    """Where in a reply the prompt ends."""

    START = "start"  # before all of it
    THOUGHT = "thought"  # inside a thought
    AFTER_THOUGHT = "after_thought"  # right behind the marker that closes one
    ANSWER = "answer"  # inside the answer


@dataclass(frozen=True)
class ReplyPlan:
    """All that the parser and the grammar need to know about a chat."""

    format: ReplyFormat
    stage: Stage = Stage.START
    tools: ToolPlan | None = None
    budget: int | None = None  # of thinking, where the reply may think
    prompt: str = ""  # only where a `response_template` needs it

    @property
    def calls(self) -> CallSyntax | None:
        """The syntax of the calls that are enforced, if any are."""
        return self.tools.syntax if self.tools else None

    @property
    def calls_in_thought(self) -> bool:
        """Whether a call can be told from a thought that only mentions one: something must mark its name's end."""
        calls = self.calls
        if calls is None or not calls.opener:
            return False
        return bool(calls.after_name[0]) or self.format.markers.is_token("<arg_key>")


@dataclass(frozen=True)
class Enforcement:
    """A reply's grammar, and what compiling it found out about each tool."""

    grammar: GrammarSpec | None = None
    unenforced: Mapping[str, Sequence[str]] = field(default_factory=dict)  # keywords, for the tools that have any
    types: ValueTypes = field(default_factory=dict)

    @staticmethod
    def without_calls(grammar: GrammarSpec | None, plan: ReplyPlan | None) -> "Enforcement":
        """Where tools are offered all the same, their format is not one of ours, and nothing holds their calls."""
        tools = plan.tools.tools.values() if plan and plan.tools else ()
        return Enforcement(grammar, {tool.name: ["parameters"] for tool in tools})


def plan_tools(chat: Chat, reply_format: ReplyFormat) -> ToolPlan | None:
    names: set[str] = set()
    for index, tool in enumerate(chat.tools):
        where = f"tools[{index}].name"
        if not _NAME.fullmatch(tool.name):
            raise InvalidRequest(f"must be 1 to 128 letters, digits or _.:/-, got {excerpt(tool.name)}", field=where)
        if tool.name in names:
            raise InvalidRequest(f"repeats {excerpt(tool.name)}", field=where)
        names.add(tool.name)
    choice, enforced = chat.tool_choice, reply_format.calls or PROMPTED
    if isinstance(choice, Tool):
        if choice.name not in names:
            raise InvalidRequest(f"names {excerpt(choice.name)}, which is not in `tools`", field="tool_choice")
        named = {index: tool for index, tool in enumerate(chat.tools) if tool.name == choice.name}
        return ToolPlan(enforced, named, required=True, parallel=False)
    if choice == "required" and not chat.tools:
        raise InvalidRequest("is 'required', but there are no `tools`", field="tool_choice")
    if choice == "none" or not chat.tools:
        return None
    syntax = enforced if choice == "required" else reply_format.calls
    return ToolPlan(syntax, dict(enumerate(chat.tools)), choice == "required", chat.parallel_tool_calls)


def plan_reply(chat: Chat, reply_format: ReplyFormat, tools: ToolPlan | None, prompt: str) -> ReplyPlan:
    stage = _stage(chat, reply_format, prompt)
    may_think = reply_format.thinking and (reply_format.answer or stage in (Stage.START, Stage.THOUGHT))
    budget = chat.thinking_budget if may_think else None
    return ReplyPlan(reply_format, stage, tools, budget, prompt if reply_format.response_template else "")


def _stage(chat: Chat, reply_format: ReplyFormat, prompt: str) -> Stage:
    """Only the prompt's very end counts: a user's message may hold the markers too."""
    thinking, last = reply_format.thinking, chat.messages[-1]
    if thinking is None:
        return Stage.START
    ending = prompt[-256:].rstrip()
    if ending.endswith(thinking.open) or (chat.continue_final_message and reply_format.open_thought(last) is not None):
        return Stage.THOUGHT
    if ending.endswith(thinking.close):
        return Stage.AFTER_THOUGHT if prompt.endswith(thinking.close) else Stage.ANSWER
    continues = chat.continue_final_message and bool(last.content or reply_format.answer)
    return Stage.ANSWER if continues else Stage.START
