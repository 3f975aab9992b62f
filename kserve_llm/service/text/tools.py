"""How a model writes tool calls, and which of them a request allows."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from kserve_llm.errors import InvalidRequest, excerpt
from kserve_llm.service.request import Chat, Tool

_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")


@dataclass(frozen=True)
class CallFormat:
    """A family's call syntax: opener, lead, NAME, middle, ARGUMENTS, close; `again` and NAME for the next call; end.

    The grammar enforces these very strings, so the reader can count on them.
    """

    openers: Mapping[str, str]  # each way to start, with its lead. The first is a marker that no answer starts with
    middle: str
    close: str
    again: str
    end: str = ""
    anchored: bool = False  # calls come at the start of a reply or not at all
    markers: tuple[str, ...] = ()  # pieces of these strings that may be tokens of their own


HERMES = CallFormat(
    {"<tool_call>": '\n{"name": "'},
    middle='", "arguments": ',
    close="}\n</tool_call>",
    again='\n<tool_call>\n{"name": "',
    markers=("<tool_call>", "</tool_call>"),
)
LLAMA = CallFormat(
    {"<|python_tag|>": '{"name": "', '{"name": "': "", '{"type": "function", "name": "': ""},
    middle='", "parameters": ',
    close="}",
    again='; {"name": "',
    anchored=True,
    markers=("<|python_tag|>",),
)
MISTRAL = CallFormat(
    {"[TOOL_CALLS]": '[{"name": "'},
    middle='", "arguments": ',
    close="}",
    again=', {"name": "',
    end="]",
    markers=("[TOOL_CALLS]",),
)
MISTRAL_SPACED = replace(MISTRAL, openers={"[TOOL_CALLS]": ' [{"name": "'})
MISTRAL_ARGS = CallFormat(
    {"[TOOL_CALLS]": ""}, middle="[ARGS]", close="", again="[TOOL_CALLS]", markers=("[TOOL_CALLS]", "[ARGS]")
)


@dataclass(frozen=True)
class ToolPlan:
    """The calls that one request allows, and how the model writes them."""

    format: CallFormat
    tools: Mapping[int, Tool]  # those that may be called, by their place in the request
    required: bool
    parallel: bool

    def beside_constraint(self) -> "ToolPlan":
        """The reply is either calls or the constrained text, and only a marker at its start tells which."""
        first = dict([next(iter(self.format.openers.items()))])
        return self if self.required else replace(self, format=replace(self.format, openers=first, anchored=True))


def plan_tools(chat: Chat, template: str) -> ToolPlan | None:
    names: set[str] = set()
    for index, tool in enumerate(chat.tools):
        field = f"tools[{index}].name"
        if not _NAME.fullmatch(tool.name):
            raise InvalidRequest(f"must be 1 to 128 letters, digits or _.:/-, got {excerpt(tool.name)}", field=field)
        if tool.name in names:
            raise InvalidRequest(f"repeats {excerpt(tool.name)}", field=field)
        names.add(tool.name)
    choice, call_format = chat.tool_choice, own_format(template) or HERMES
    if isinstance(choice, Tool):
        if choice.name not in names:
            raise InvalidRequest(f"names {excerpt(choice.name)}, which is not in `tools`", field="tool_choice")
        named = {index: tool for index, tool in enumerate(chat.tools) if tool.name == choice.name}
        return ToolPlan(call_format, named, required=True, parallel=False)
    if choice == "required" and not chat.tools:
        raise InvalidRequest("is 'required', but there are no `tools`", field="tool_choice")
    if choice == "none" or not chat.tools:
        return None
    return ToolPlan(call_format, dict(enumerate(chat.tools)), choice == "required", chat.parallel_tool_calls)


@functools.lru_cache(maxsize=8)
def own_format(template: str) -> CallFormat | None:
    """None where the template ignores tools, or writes calls in a way that we cannot enforce."""
    if not re.search(r"\btools\b", template):
        return None
    if "[TOOL_CALLS]" in template:
        return MISTRAL_ARGS if "[ARGS]" in template else MISTRAL_SPACED if "[TOOL_CALLS] [" in template else MISTRAL
    if "<tool_call>" in template and "<function=" not in template and "<arg_key>" not in template:
        return HERMES
    return LLAMA if "ipython" in template and '"parameters"' in template else None
