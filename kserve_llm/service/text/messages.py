"""A chat's messages and tools, as its template takes them."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kserve_llm.service.request import Chat, Message, Tool, ToolCall
from kserve_llm.service.text.formats.base import ReplyFormat
from kserve_llm.service.text.formats.plan import ToolPlan

_TOOL_PROMPT = """\
You can call these functions:
<tools>
{tools}
</tools>
To call one, write:
<tool_call>
{{"name": "the function's name", "arguments": {{its arguments}}}}
</tool_call>
{rule}"""


def template_inputs(
    chat: Chat, template: str, reply_format: ReplyFormat, plan: ToolPlan | None
) -> tuple[list[dict[str, Any]], list[dict[str, Any]] | None]:
    """The `messages` and `tools` of `apply_chat_template`."""
    own = reply_format.name != "prompted" and not (plan and plan.prompted)
    history = chat.messages
    if not (own and "tool_calls" in template):
        history = _as_text(history, keep_results=bool(own), tagged=bool(own or plan))
    if reply_format.name == "llama3":  # its template takes one call a message
        history = [one for message in history for one in _one_call_each(message)]
    # Mistral's templates take only ids of nine characters.
    messages = [_message(message, short_ids="[TOOL_CALLS]" in template) for message in history]
    if plan is None:
        return messages, None
    if own:
        return messages, [{"type": "function", "function": _function(tool)} for tool in chat.tools]
    return _with_prompt(messages, _tool_prompt(plan), template), None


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
    return _TOOL_PROMPT.format(tools=tools, rule=rule)


def _with_prompt(messages: list[dict[str, Any]], prompt: str, template: str) -> list[dict[str, Any]]:
    first = messages[0] if messages else None
    if first and first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{prompt}"}, *messages[1:]]
    takes_system = "system" in template and "system role not supported" not in template.lower()
    if first and first["role"] == "user" and not takes_system:
        return [first | {"content": f"{prompt}\n\n{first['content']}"}, *messages[1:]]
    return [{"role": "system", "content": prompt}, *messages]
