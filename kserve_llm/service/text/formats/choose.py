"""Finds a model's reply format from its chat template and its tokenizer."""

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kserve_llm.errors import StartupError, excerpt
from kserve_llm.service.text.formats.base import MARKER, CallSyntax, Markers, ReplyFormat, Thinking
from kserve_llm.service.text.formats.families import FORMATS, MISTRAL_THINK, PROMPTED, THINK
from kserve_llm.service.text.formats.response_template import THINKING_FIELDS, usable_response_template

logger = logging.getLogger(__name__)
Render = Callable[[list[dict[str, Any]], list[dict[str, Any]]], str]  # from messages and tools to a prompt
_OFFERED, _CALLED, _QUESTION = "offered_tool", "called_tool", "Please call it."


def choose_format(
    template: str | None, tokenizer: Any, name: str = "auto", render: Render | None = None
) -> ReplyFormat:
    """`name` overrides the choice. `render` runs the template, by default as the tokenizer does."""

    def by_tokenizer(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> str:
        return str(tokenizer.apply_chat_template(messages, tools=tools, chat_template=template, tokenize=False))

    if name != "auto" and name not in FORMATS:
        raise StartupError(f"--reply_format must be auto or one of {', '.join(FORMATS)}, got {excerpt(name)}")
    added = tokenizer.added_tokens_decoder
    row = FORMATS.get(name) or _recognize(template or "", _probe(render or by_tokenizer) if template else "")
    sources = (template or "", [token.content for token in added.values()])
    found = (one for source in sources for one in (THINK, MISTRAL_THINK) if one.open in source or one.close in source)
    row = replace(row, thinking=row.thinking or next(found, None))
    if name == "auto" and not row.sign and (own := usable_response_template(tokenizer)):
        row = replace(row, response_template=own, thinking=_thinking_of(own) or row.thinking)
        row = replace(row, name="response_template") if row.calls is None else row
    if row.name == "unknown":
        logger.warning("The chat template writes tool calls in a way that is not known. Try --reply_format")
    # llguidance takes these for special tokens, which no text of a grammar can match.
    special = {token.content: index for index, token in added.items() if token.special or _in_brackets(token.content)}
    markers = set(MARKER.findall(repr((row.calls, row.thinking, row.answer, PROMPTED))))
    return replace(row, markers=Markers(tuple((one, special[one]) for one in sorted(markers & special.keys()))))


def _probe(render: Render) -> str:
    """The prompt of a chat in which one tool is offered and another is called, or nothing if the template refuses."""
    parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}, "required": ["a"]}
    tools = [{"type": "function", "function": {"name": _OFFERED, "description": "A", "parameters": parameters}}]
    question = {"role": "user", "content": _QUESTION}
    for turns in (
        [_calling({"a": "b"})],
        [_calling('{"a": "b"}')],  # some templates take arguments only as text
        [],
    ):
        try:
            return render([question, *turns], tools)
        except Exception:  # a template's own checks, or its surprise at a value
            continue
    return ""


def _calling(arguments: Any) -> dict[str, Any]:
    call = {"id": "123456789", "type": "function", "function": {"name": _CALLED, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _recognize(template: str, probe: str) -> ReplyFormat:
    """A family's sign in the template is enough, unless the template writes the probe's call in another way."""
    reply = probe.rpartition(_QUESTION)[2]
    for row in FORMATS.values():
        signed = row.sign and re.search(row.sign, template)
        if signed and row.calls and (_CALLED not in reply or _holds_call(reply, row.calls)):
            return row
    return FORMATS["unknown" if _OFFERED in probe else "prompted"]


def _holds_call(reply: str, calls: CallSyntax) -> bool:
    regex = Markers().regex
    lead = "" if calls.bare else calls.opener + calls.section
    reply = re.sub(r"\s+", " ", reply)  # templates leak their indentation
    return any(re.search(regex(before) + _CALLED + regex(after), reply) for before, after in calls.heads(lead))


def _thinking_of(response_template: dict[str, Any]) -> Thinking | None:
    for name in THINKING_FIELDS:
        field = response_template["fields"].get(name, {})
        if isinstance(field.get("open"), str) and isinstance(field.get("close"), str):
            return Thinking(field["open"].strip(), field["close"].strip(), lead="")
    return None


def _in_brackets(text: str) -> bool:
    return text.startswith("<") and text.endswith(">")
