"""Reads replies with the `response_template` of a checkpoint, for a family that has no row of ours."""

import json
import logging
from typing import Any

from kserve_llm.service.request import Token, ToolCall, ToolDelta
from kserve_llm.service.text.formats.plan import ReplyPlan
from kserve_llm.service.text.formats.reader import Parsed, new_call_id

logger = logging.getLogger(__name__)
THINKING_FIELDS = ("thinking", "reasoning", "reasoning_content")


def usable_response_template(tokenizer: Any) -> dict[str, Any] | None:
    template = getattr(tokenizer, "response_template", None)
    try:
        return dict(template) if template and _parser(template, "", []) else None
    except Exception as error:
        logger.warning("The tokenizer's response_template is not used, as transformers refuses it: %s", error)
        return None


class TemplateReader:
    """Does the job of `ReplyReader` through transformers' parser. Text streams, but a call comes whole as it closes."""

    unfinished = False  # nothing is enforced, so no cut leaves anything invalid

    def __init__(self, plan: ReplyPlan) -> None:
        tools = plan.tools.tools.values() if plan.tools else ()
        functions = [{"name": tool.name, "parameters": tool.parameters} for tool in tools]
        self._parser = _parser(plan.format.response_template, plan.prompt, functions)
        self._names = {tool.name for tool in tools}
        self._parallel = bool(plan.tools and plan.tools.parallel)
        self._calls = 0
        self._hidden: set[str] = set()
        self._region: list[str] = []  # the text of a field that is parsed only as a whole
        self._fresh = False  # the open field has had no text yet
        opened = [event for event in self._parser.initial_events if event["type"] != "region_chunk"]
        self.thinking = bool(opened) and opened[-1]["type"] == "region_open" and opened[-1]["field"] in THINKING_FIELDS

    @property
    def called_tools(self) -> bool:
        return self._calls > 0

    def read(self, token: Token, shown: bool, last: bool) -> Parsed:
        """The parser sees every token, since any may close a field. Those that are not `shown` are then taken out."""
        if not shown and token.special:
            self._hidden.add(token.text)
        text = token.text if shown or token.special else ""
        content = reasoning = ""
        calls: list[ToolCall] = []
        for event in self._events(text, last):
            piece = ""
            if event["type"] == "region_open":
                self.thinking, self._fresh, self._region = event["field"] in THINKING_FIELDS, True, []
            elif event["type"] == "region_chunk" and (event["dirty"] or event["field"] == "tool_calls"):
                self._region.append(event["text"])
            elif event["type"] == "region_chunk":
                piece = event["text"].lstrip() if self._fresh else event["text"]
                self._fresh = self._fresh and not piece
            else:
                found = self._calls_in(event["value"]) if event["field"] == "tool_calls" else []
                piece = "" if found else "".join(self._region)  # what is no call stays text
                calls, self._region, self.thinking = calls + found, [], False
            for hidden in self._hidden:
                piece = piece.replace(hidden, "")
            if event["field"] in THINKING_FIELDS:
                reasoning += piece
            else:
                content += piece
        calls = calls if self._parallel else calls[: 1 - self._calls]
        deltas = [ToolDelta(index, one.arguments, one.id, one.name) for index, one in enumerate(calls, self._calls)]
        self._calls += len(calls)
        return Parsed(content, reasoning, deltas, calls)

    def _events(self, text: str, last: bool) -> list[dict[str, Any]]:
        if self._parser is None:
            return [{"type": "region_chunk", "field": "content", "text": text, "dirty": False}]
        events: list[dict[str, Any]] = []
        try:
            events += self._parser.feed(text)
            text = ""  # it is in those events, even if the rest fails
            events += self._parser.finalize()[1] if last else []
        except Exception:  # the model wrote what the template cannot parse, so from here on all is text
            self._parser = None
            events += [{"type": "region_close", "field": "content", "value": None}, *self._events(text, last)]
        return events

    def _calls_in(self, value: Any) -> list[ToolCall]:
        calls = []
        for item in value if isinstance(value, list) else [value]:
            function = item.get("function", item) if isinstance(item, dict) else None
            if not isinstance(function, dict) or str(function.get("name")) not in self._names:
                return []
            arguments = function.get("arguments") or {}
            text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            calls.append(ToolCall(new_call_id(), function["name"], text.encode(errors="backslashreplace").decode()))
        return calls


def _parser(template: Any, prompt: str, functions: list[Any]) -> Any:
    from transformers.utils.chat_parsing import ResponseParser  # slow to import

    return ResponseParser(template, prefix=prompt, tools=functions)
