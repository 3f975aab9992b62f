"""How a model writes tool calls, and how tools, calls and results get into its prompt."""

import functools
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kserve_llm.errors import InvalidRequest, excerpt
from kserve_llm.service.request import Chat, Message, Tool, ToolCall

_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")
_PROMPT = """\
You can call these functions:
<tools>
{tools}
</tools>
To call one, write:
<tool_call>
{{"name": "the function's name", "arguments": {{its arguments}}}}
</tool_call>
{rule}"""


@dataclass(frozen=True)
class CallFormat:
    """Calls are: opener, lead, NAME, middle, ARGUMENTS, close; for each further one `again`, NAME and so on; end.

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
    choice, call_format = chat.tool_choice, _own_format(template) or HERMES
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


def template_inputs(
    chat: Chat, template: str, plan: ToolPlan | None
) -> tuple[list[dict[str, Any]], list[dict[str, Any]] | None]:
    """The `messages` and `tools` of `apply_chat_template`."""
    own = _own_format(template)
    history = chat.messages
    if not (own and "tool_calls" in template):
        history = _as_text(history, keep_results=bool(own), tagged=bool(own or plan))
    if own is LLAMA:  # its template takes one call a message
        history = [one for message in history for one in _one_call_each(message)]
    # Mistral's templates take only ids of nine characters.
    messages = [_message(message, short_ids="[TOOL_CALLS]" in template) for message in history]
    if plan is None:
        return messages, None
    if own:
        return messages, [{"type": "function", "function": _function(tool)} for tool in chat.tools]
    return _with_prompt(messages, _tool_prompt(plan), template), None


@functools.lru_cache(maxsize=8)
def _own_format(template: str) -> CallFormat | None:
    """None where the template ignores tools, or writes calls in a way that we cannot enforce."""
    if not re.search(r"\btools\b", template):
        return None
    if "[TOOL_CALLS]" in template:
        return MISTRAL_ARGS if "[ARGS]" in template else MISTRAL_SPACED if "[TOOL_CALLS] [" in template else MISTRAL
    if "<tool_call>" in template and "<function=" not in template and "<arg_key>" not in template:
        return HERMES
    return LLAMA if "ipython" in template and '"parameters"' in template else None


def _as_text(messages: Sequence[Message], keep_results: bool, tagged: bool) -> list[Message]:
    """Write calls and results into the content. Results join in one user turn, since turns may have to alternate.

    A model copies what it sees, so tags are for one that may call again, and plain words for one that must answer.
    """
    result = "<tool_response>\n{}\n</tool_response>" if tagged else "The function returned: {}"
    turns: list[tuple[Message, list[str]]] = []
    after_result = False
    for message in messages:
        parts = [message.content, *(_call_text(call, tagged) for call in message.tool_calls)]
        is_result = message.role == "tool" and not keep_results
        if is_result:
            message, parts = Message("user"), [result.format(message.content)]
        if after_result and message.role == "user":
            turns[-1][1].extend(parts)
        else:
            turns.append((message, parts))
        after_result = is_result
    return [replace(message, content="\n".join(filter(None, parts)), tool_calls=()) for message, parts in turns]


def _call_text(call: ToolCall, tagged: bool) -> str:
    name, arguments = json.dumps(call.name, ensure_ascii=False), call.arguments.strip() or "{}"
    if not tagged:
        return f"Calling {call.name} with {arguments}"
    return f'<tool_call>\n{{"name": {name}, "arguments": {arguments}}}\n</tool_call>'


def _one_call_each(message: Message) -> list[Message]:
    return [replace(message, tool_calls=[call]) for call in message.tool_calls] or [message]


def _message(message: Message, short_ids: bool) -> dict[str, Any]:
    def call_id(given: str) -> str:
        return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9] if short_ids else given

    calls = [
        {"id": call_id(call.id), "type": "function", "function": {"name": call.name, "arguments": _arguments(call)}}
        for call in message.tool_calls
    ]
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id and call_id(message.tool_call_id),
    }
    return {"role": message.role, "content": message.content} | {key: item for key, item in optional.items() if item}


def _arguments(call: ToolCall) -> Any:
    """Templates want an object. A call that was cut short stays text, so that its chat can go on."""
    try:
        parsed = json.loads(call.arguments.strip() or "{}")
        json.dumps(parsed, ensure_ascii=False).encode()  # an escape may stand for half a character
        return parsed
    except (ValueError, RecursionError):
        return call.arguments


def _function(tool: Tool) -> dict[str, Any]:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    return {"name": tool.name, "description": tool.description or "", "parameters": parameters}


def _tool_prompt(plan: ToolPlan) -> str:
    tools = "\n".join(json.dumps(_function(tool), ensure_ascii=False) for tool in plan.tools.values())
    rule = "Answer with a call." if plan.required else "If you need no call, or have its result, answer in plain words."
    return _PROMPT.format(tools=tools, rule=rule)


def _with_prompt(messages: list[dict[str, Any]], prompt: str, template: str) -> list[dict[str, Any]]:
    first = messages[0] if messages else None
    if first and first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{prompt}"}, *messages[1:]]
    takes_system = "system" in template and "system role not supported" not in template.lower()
    if first and first["role"] == "user" and not takes_system:
        return [first | {"content": f"{prompt}\n\n{first['content']}"}, *messages[1:]]
    return [{"role": "system", "content": prompt}, *messages]
