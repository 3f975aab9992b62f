"""Rearranges a chat's messages into turns that its template takes, without losing any."""

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from kserve_llm.service.request import Message, ToolCall

WriteCalls = Callable[[Message], str]  # a reply with calls, as one text


@dataclass(frozen=True, kw_only=True)
class Habits:
    """What a chat template takes and shows. The defaults describe one that takes everything as clients send it."""

    parts: bool = False  # it reads content only as a list of parts
    system: Literal["always", "before_a_user_turn", "never"] = "always"  # when it shows the first system message
    later_system: bool = True  # it shows any other system message where it stands
    any_first_turn: bool = True  # a chat need not start with a user's turn
    needs_user: bool = False  # a chat must have a user's turn somewhere
    repeated_roles: bool = True  # a user or an assistant may have two turns in a row
    empty_replies: bool = True  # an assistant's turn may be empty
    tools: bool = True  # it describes the tools
    calls: bool = True  # it writes an assistant's calls
    arguments: Literal["json", "string", "other"] = "other"  # an object shown as JSON, a string, or an object
    ids: Literal["any", "nine", "named"] = "any"  # Mistral's have nine characters, and Kimi's hold the tool's name
    parallel_calls: bool = True
    call_opening: str | None = None  # what precedes a call's name, where the text before a call is lost or moved
    results: bool = True  # it has a role for tools' results
    named_results: bool = False  # a result needs its tool's name
    lone_results: bool = True  # a result need not follow a call
    user_after_result: bool = True
    thinking: str = "reasoning_content"  # the key of an earlier thought, or "parts" for a part of the content


def arrange(messages: Sequence[Message], habits: Habits, write_calls: WriteCalls | None) -> list[Message]:
    """`write_calls` is for a template that does not write them. Without it, calls and results are plain words.

    A model copies what it sees, so tags are for one that may call again, and plain words for one that must answer.
    """
    turns = _link_results(messages, habits)
    if not habits.calls:
        turns = [_calls_as_text(message, write_calls or _calls_in_words) for message in turns]
    elif not habits.parallel_calls:
        turns = list(_one_call_a_turn(turns))
    turns = _results_as_text(turns, habits, tagged=write_calls is not None)
    return _alternate(_place_system_messages(turns, habits), habits)


def joined(*texts: str | None, separator: str = "\n\n") -> str:
    return separator.join(filter(None, texts))


def _link_results(messages: Sequence[Message], habits: Habits) -> list[Message]:
    """Give calls the ids that the template needs, and each result its call's. Among equal ids, order decides."""
    turns, numbers = [], itertools.count()
    unanswered: dict[str, list[ToolCall]] = {}  # by the client's id
    for message in messages:
        if message.tool_calls:
            calls = [
                ToolCall(_call_id(call, next(numbers), habits), call.name, call.arguments.strip() or "{}")
                for call in message.tool_calls
            ]
            unanswered = {}
            for given, call in zip(message.tool_calls, calls, strict=True):
                unanswered.setdefault(given.id, []).append(call)
            message = replace(message, tool_calls=calls)
        elif message.role == "tool":
            given_id = message.tool_call_id or ""
            lone = ToolCall(given_id, message.name or "unknown", "")
            waiting = unanswered.get(given_id)
            call = waiting.pop(0) if waiting else replace(lone, id=_call_id(lone, 0, habits))
            name = message.name or (call.name if habits.named_results else None)
            message = replace(message, tool_call_id=call.id, name=name)
        turns.append(message)
    return turns


def _call_id(call: ToolCall, number: int, habits: Habits) -> str:
    """An id that the model itself could have written is kept."""
    head, _, count = call.id.rpartition(":")  # not a pattern with the name in it, which `re` would keep
    if habits.ids == "named" and not (head == f"functions.{call.name}" and count.isdecimal()):
        return f"functions.{call.name}:{number}"
    if habits.ids == "nine" and not re.fullmatch("[A-Za-z0-9]{9}", call.id):
        return hashlib.sha256((call.id or str(number)).encode(errors="replace")).hexdigest()[:9]
    return call.id


def _calls_as_text(message: Message, write: WriteCalls) -> Message:
    return replace(message, content=write(message), tool_calls=()) if message.tool_calls else message


def calls_in_tags(message: Message) -> str:
    form = '<tool_call>\n{{"name": {}, "arguments": {}}}\n</tool_call>'
    calls = (form.format(json.dumps(call.name, ensure_ascii=False), call.arguments) for call in message.tool_calls)
    return joined(message.content, *calls, separator="\n")


def _calls_in_words(message: Message) -> str:
    calls = (f"Calling {call.name} with {call.arguments}" for call in message.tool_calls)
    return joined(message.content, *calls, separator="\n")


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Each call is followed by its result, since such a template takes a result to answer the last call."""
    waiting = messages[::-1]
    while waiting:
        message = waiting.pop()
        if len(message.tool_calls) < 2:
            yield message
            continue
        results: dict[str, list[Message]] = {}
        while waiting and waiting[-1].role == "tool":
            result = waiting.pop()
            results.setdefault(result.tool_call_id or "", []).append(result)
        for call in message.tool_calls:
            yield replace(message, tool_calls=[call])
            message = Message(message.role, name=message.name)  # its text and thinking come once
            if answers := results.get(call.id) or results.get(""):
                yield answers.pop(0)
        yield from itertools.chain.from_iterable(results.values())


def _results_as_text(messages: list[Message], habits: Habits, tagged: bool) -> list[Message]:
    """Results that the template would not show become a user's turn, which the user's next words join."""
    form = "<tool_response>\n{}\n</tool_response>" if tagged else "The function returned: {}"
    turns: list[tuple[Message, list[str]]] = []
    after_call = after_text = False
    for message in messages:
        as_text = message.role == "tool" and not (habits.results and (after_call or habits.lone_results))
        after_call = bool(message.tool_calls) or (after_call and message.role == "tool")
        if as_text:
            message = Message("user", form.format(message.content))
        if after_text and message.role == "user":
            turns[-1][1].append(message.content)
        else:
            turns.append((message, [message.content]))
        after_text = as_text
    return [replace(message, content=joined(*texts, separator="\n")) for message, texts in turns]


def _place_system_messages(messages: list[Message], habits: Habits) -> list[Message]:
    """A later system message stays where it is, since moving it to the front would void the cached prefix."""
    if not habits.later_system:
        runs = [(role, list(run)) for role, run in itertools.groupby(messages, lambda message: message.role)]
        messages = []
        for role, run in runs:
            if role != "system":
                messages += run
            elif not messages:
                messages.append(_merged(run))
            elif messages[-1].role == "tool":
                # A user's turn here would start a new question, and many templates then drop the thinking so far.
                messages[-1] = _merged([messages[-1], *run])
            else:
                messages.append(Message("user", _merged(run).content))
    shown = habits.system == "always" or (habits.system == "before_a_user_turn" and messages[-1].role == "user")
    if shown or messages[0].role != "system":
        return messages
    system, *rest = messages
    users = [index for index, message in enumerate(rest) if message.role == "user"]
    if not users:
        return [Message("user", system.content), *rest]
    index = users[0 if habits.system == "never" else -1]  # the latter is where the template had put it
    rest[index] = replace(rest[index], content=joined(system.content, rest[index].content))
    return rest


def _alternate(messages: list[Message], habits: Habits) -> list[Message]:
    runs: list[list[Message]] = []
    for message in messages:
        last = runs[-1][-1] if runs else None
        if (
            last
            and message.role == "user"
            and not habits.user_after_result
            and (last.role == "tool" or last.tool_calls)
        ):
            runs.append([Message("assistant", "OK.")])
        elif last and last.role == message.role != "tool" and not (habits.repeated_roles or last.tool_calls):
            runs[-1].append(message)
            continue
        runs.append([message])
    turns = [_merged(run) for run in runs]
    first = int(turns[0].role == "system")
    roles = [turn.role for turn in turns[first:]]
    if (habits.needs_user and "user" not in roles) or (not habits.any_first_turn and roles[:1] != ["user"]):
        turns.insert(first, Message("user"))
    if habits.empty_replies:
        return turns
    return [replace(turn, content=" ") if turn == Message("assistant") else turn for turn in turns]


def _merged(run: list[Message]) -> Message:
    """One turn in place of several. Only the last may have calls."""
    content, reasoning = joined(*(turn.content for turn in run)), joined(*(turn.reasoning for turn in run))
    return replace(run[0], content=content, reasoning=reasoning or None, tool_calls=tuple(run[-1].tool_calls))
