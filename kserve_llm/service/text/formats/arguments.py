"""Turns a call's arguments, in any notation, into JSON as they arrive.

Each reader returns whether the arguments were whole. They rely on the grammar for the rest.
"""

import json
from collections.abc import Mapping
from typing import NoReturn

from kserve_llm.service.text.formats.base import PYTHON_ESCAPE, CallSyntax, Markers, Notation, split_space
from kserve_llm.service.text.formats.stream import Emit, Reading, Stream

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_LONGEST_SCALAR = 32  # characters. A longer value that may be a string is one, unless it starts with a bracket
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def read_arguments(
    stream: Stream, calls: CallSyntax, markers: Markers, types: Mapping[str | None, frozenset[str]], emit: Emit
) -> Reading[bool]:
    notation = calls.arguments
    if notation.values == "tagged":
        return (yield from _tagged(stream, calls, markers, types, emit))
    if notation.values != "json":
        return (yield from _literal(stream, notation, markers, emit))
    yield from stream.skip_space()
    return bool((yield from stream.peek(r"\{"))) and (yield from _json(stream, emit))


def _json(stream: Stream, emit: Emit) -> Reading[bool]:
    """An object or an array, passed on as it is."""
    depth, in_string = 0, False
    while found := (yield from stream.until(r'(?s)\\.|"' if in_string else r'["{}\[\]]', emit)):
        emit(found[0])
        if found[0] == '"':
            in_string = not in_string
        elif not in_string:
            depth += 1 if found[0] in "{[" else -1
            if depth == 0:
                return True
    return False


def _literal(stream: Stream, notation: Notation, markers: Markers, emit: Emit) -> Reading[bool]:
    """An object that is already open. It has JSON's shape, but bare keys and quotes of its own, as Python has."""
    quotes = markers.quote(notation.quotes[0][0]) if notation.quotes else "[\"']"
    closers, wants_key = ["}"], True
    emit("{")
    while True:
        yield from stream.skip_space()
        if found := (yield from stream.take(r"[{(\[]")):
            wants_key = found[0] != "["
            closers.append("}" if wants_key else "]")
            emit("{" if wants_key else "[")
        elif (yield from stream.take(r"[})\]]")):
            emit(closers.pop())
            if not closers:
                return True
        elif found := (yield from stream.take("[,:=]")):
            wants_key = found[0] == "," and closers[-1] == "}"
            emit(", " if found[0] == "," else ": ")
        elif found := (yield from stream.take(quotes)):
            whole = yield from _raw_string(stream, quotes, emit) if notation.quotes else _python(stream, found[0], emit)
            if not whole:
                return False
        else:
            pieces: list[str] = []
            if not (yield from stream.until("(?=[:=])" if wants_key else r"(?=[\s,})\]])", pieces.append)):
                return False
            word = "".join(pieces)
            if not word:  # whitespace that the grammar does not allow
                return False
            emit(json.dumps(word, ensure_ascii=False) if wants_key else _PYTHON_WORDS.get(word, word))


def _raw_string(stream: Stream, close: str, emit: Emit) -> Reading[bool]:
    emit('"')
    if whole := bool((yield from stream.until(close, lambda text: emit(_escaped(text))))):
        emit('"')
    return whole


def _python(stream: Stream, quote: str, emit: Emit) -> Reading[bool]:
    """A string in Python's syntax, after its opening quote."""
    emit('"')
    while found := (yield from stream.until(f"{PYTHON_ESCAPE}|{quote}", lambda text: emit(_escaped(text)))):
        if (text := found[0]) == quote:
            emit('"')
            return True
        if text[1] in 'u"\\/bfnrt':  # JSON has the same escape
            emit(text)
        elif text[1] in "xU":
            emit(json.dumps(chr(int(text[2:], 16)))[1:-1])
        else:  # Python keeps the backslash of an escape that it does not know
            emit(_escaped({"\\'": "'", "\\\n": ""}.get(text, text)))
    return False


def _tagged(
    stream: Stream, calls: CallSyntax, markers: Markers, types: Mapping[str | None, frozenset[str]], emit: Emit
) -> Reading[bool]:
    """Keys and values between tags. They end where the call closes."""
    notation = calls.arguments
    before, after = notation.keys[0]
    after, space = split_space(after)
    key_open, key_close, call_close = (markers.regex(one.lstrip("~\n")) for one in (before, after, calls.close[0]))
    separator = ""
    emit("{")
    while True:
        yield from stream.skip_space()
        if not (yield from stream.take(key_open)):
            break
        pieces: list[str] = []
        if not (yield from stream.until(key_close, pieces.append)):
            return False
        key = "".join(pieces)
        emit(f'{separator}"{_escaped(key)}": ')
        separator = ", "
        if space:
            yield from stream.skip_space()
        if not (yield from _tagged_value(stream, notation, markers, types.get(key) or types.get(None), emit)):
            return False
    if whole := bool((yield from stream.peek(call_close))):
        emit("}")
    return whole


def _tagged_value(
    stream: Stream, notation: Notation, markers: Markers, types: frozenset[str] | None, emit: Emit
) -> Reading[bool]:
    for opening, closing in notation.quotes:
        if (yield from stream.take(markers.quote(opening))):
            close = markers.quote(closing)
            break
    else:
        return False
    types = types or frozenset(["string"])
    bracket = bool(types & {"array", "object"} and (yield from stream.peek(r"[{\[]")))
    if bracket and "string" not in types:
        return (yield from _json(stream, emit)) and bool((yield from stream.take(close)))
    if "string" in types and not bracket:
        short = len(types) > 1 and (yield from stream.peek(f"(?s).{{0,{_LONGEST_SCALAR}}}?{close}"))
        if not short:
            return (yield from _raw_string(stream, close, emit))
    pieces: list[str] = []
    if whole := bool((yield from stream.until(close, pieces.append))):
        emit(_typed("".join(pieces), types, notation.python_words))
    return whole


def _typed(text: str, types: frozenset[str], python_words: bool) -> str:
    """The JSON of a value whose type only the schema tells. It is a string where it is nothing else that is allowed."""
    literal = _PYTHON_WORDS.get(text, text) if python_words else text
    if "string" not in types:
        return literal
    try:
        kind = _JSON_TYPES.get(type(json.loads(literal, parse_constant=_refuse)), "null")
    except (ValueError, RecursionError):
        kind = "string"
    allowed = kind in types or (kind == "integer" and "number" in types)
    return literal if allowed and kind != "string" else f'"{_escaped(text)}"'


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
