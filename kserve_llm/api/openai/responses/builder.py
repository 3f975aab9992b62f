"""A response's output items, built from chunks, and the events that tell of each change."""

from collections.abc import Iterable, Sequence
from typing import Any

import pydantic_core

from kserve_llm.api.http.sse import event
from kserve_llm.api.openai.replies import TokenLogprob, new_id, token_logprob
from kserve_llm.api.openai.responses.output import ModelResponse, OutputPart, Status
from kserve_llm.api.openai.responses.tools import OfferedTool
from kserve_llm.errors import RequestError
from kserve_llm.service.generation import Generation
from kserve_llm.service.request import Chunk
from kserve_llm.types import FinishReason


class ResponseBuilder:
    """Builds a response from chunks, one item at a time. Events are serialized at once, as items go on changing."""

    def __init__(
        self,
        response: ModelResponse,
        generation: Generation,
        tools: Sequence[OfferedTool],
        logprobs: bool,
        streamed: bool,
    ) -> None:
        self.response = response
        self._generation, self._logprobs, self._streamed = generation, logprobs, streamed
        self._items, self._tools = response["output"], {tool.function.name: tool for tool in tools}
        self._arguments = ""  # of an open call that is not a function's, as JSON
        self._pieces: list[str] = []  # of the open item
        self._place: dict[str, Any] = {}  # how events name it
        self._unsent: list[TokenLogprob] = []  # of tokens whose text is held back
        self._events: list[bytes] = []
        self._sequence_number = 0
        self._emit("created", response=response)
        self._emit("in_progress", response=response)

    def take_events(self) -> bytes:
        """The events since the last call."""
        events, self._events = self._events, []
        return b"".join(events)

    def add(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            self._add(chunk)

    def fail(self, error: RequestError) -> None:
        """Codex reads a failure only from this event."""
        self.response["status"] = "failed"
        self.response["error"] = {"code": "server_error", "message": str(error)}
        self._emit("failed", response=self.response)

    def _add(self, chunk: Chunk) -> None:
        if self._logprobs and chunk.token is not None:
            self._unsent.append(token_logprob(chunk.token))
        if chunk.reasoning:
            self._add_reasoning(chunk.reasoning)
        if chunk.text:
            self._add_text(chunk.text)
        elif chunk.reasoning or chunk.tool_deltas:
            self._unsent = []
        for delta in chunk.tool_deltas:
            if delta.id is not None and delta.name is not None:
                self._open_call(delta.id, delta.name)
            if delta.arguments:
                self._add_arguments(delta.arguments)
        if chunk.finish is not None:
            self._finish("incomplete" if chunk.finish is FinishReason.LENGTH else "completed")

    def _add_reasoning(self, text: str) -> None:
        if not self._items or self._items[-1]["type"] != "reasoning":
            self._open("reasoning", "rs_", {"type": "reasoning_text", "text": ""}, summary=[], content=[])
        self._delta("reasoning_text", text)

    def _add_text(self, text: str) -> None:
        if not self._items or self._items[-1]["type"] != "message":
            part: OutputPart = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
            self._open("message", "msg_", part, role="assistant", content=[])
        self._items[-1]["content"][0]["logprobs"] += self._unsent
        self._delta("output_text", text, logprobs=self._unsent)
        self._unsent = []

    def _open_call(self, call_id: str, name: str) -> None:
        tool = self._tools.get(name)  # where calls are not enforced, the model may make a name up
        fields = {"call_id": call_id, "name": tool.name if tool else name}
        if tool and tool.namespace:
            fields["namespace"] = tool.namespace
        if tool is None or tool.call_type == "function_call":
            self._open("function_call", "fc_", None, **fields, arguments="")
        elif tool.call_type == "custom_tool_call":
            self._open(tool.call_type, "ctc_", None, **fields, input="")
        else:
            self._open(tool.call_type, "tsc_", call_id=call_id, execution="client", arguments={})
        self._arguments = ""

    def _add_arguments(self, text: str) -> None:
        if self._items[-1]["type"] == "function_call":
            return self._delta("function_call_arguments", text)
        self._arguments += text
        if self._streamed and self._items[-1]["type"] == "custom_tool_call":
            self._add_input()

    def _add_input(self) -> None:
        """A custom tool's input is the text inside the one argument of the function that stands for it."""
        item, text = self._items[-1], str(_object_so_far(self._arguments).get("input", ""))
        if new := text[len(item["input"]) :]:
            item["input"] = text
            self._delta("custom_tool_call_input", new)

    def _finish(self, status: Status) -> None:
        if not self._items or (self._unsent and self._items[-1]["type"] == "message"):
            self._add_text("")
        self._close(status)
        read, wrote = self._generation.prompt_tokens, self._generation.completion_tokens
        self.response["status"] = status
        self.response["incomplete_details"] = {"reason": "max_output_tokens"} if status == "incomplete" else None
        self.response["usage"] = {
            "input_tokens": read,
            "output_tokens": wrote,
            "total_tokens": read + wrote,
            "input_tokens_details": {"cached_tokens": self._generation.cached_tokens, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": self._generation.reasoning_tokens},
        }
        self._emit("completed", response=self.response)

    def _open(self, kind: str, prefix: str, part: OutputPart | None = None, **fields: Any) -> None:
        if self._items:
            self._close("completed")
        item: Any = {"type": kind, "id": new_id(prefix), "status": "in_progress", **fields}
        self._pieces, self._place = [], {"output_index": len(self._items), "item_id": item["id"]}
        self._emit("output_item.added", output_index=len(self._items), item=item)
        self._items.append(item)
        if part is not None:
            item["content"].append(part)
            self._place["content_index"] = 0
            self._emit("content_part.added", **self._place, part=part)

    def _delta(self, kind: str, text: str, **fields: Any) -> None:
        self._pieces.append(text)
        self._emit(f"{kind}.delta", **self._place, delta=text, **fields)

    def _close(self, status: Status) -> None:
        item, text = self._items[-1], "".join(self._pieces)
        item["status"] = status
        if item["type"] == "function_call":
            item["arguments"] = text
            self._emit("function_call_arguments.done", **self._place, name=item["name"], arguments=text)
        elif item["type"] == "custom_tool_call":
            self._add_input()
            self._emit("custom_tool_call_input.done", **self._place, input=item["input"])
        elif item["type"] == "tool_search_call":
            item["arguments"] = _object_so_far(self._arguments)
        else:
            part = item["content"][0]
            part["text"] = text
            logprobs = {"logprobs": part["logprobs"]} if "logprobs" in part else {}
            self._emit(f"{part['type']}.done", **self._place, text=text, **logprobs)
            self._emit("content_part.done", **self._place, part=part)
        self._emit("output_item.done", output_index=len(self._items) - 1, item=item)

    def _emit(self, kind: str, **fields: Any) -> None:
        if self._streamed:
            name = f"response.{kind}"
            self._events.append(event({"type": name, "sequence_number": self._sequence_number, **fields}, name))
            self._sequence_number += 1


def _object_so_far(arguments: str) -> dict[str, Any]:
    """A call's arguments, which may be cut off anywhere."""
    try:
        value = pydantic_core.from_json(arguments, allow_partial="trailing-strings", allow_inf_nan=False)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
