"""Regexes of a whole text, from JSON Schema's patterns and from Lark grammars that have no recursion."""

import json
import re

from llguidance import LLMatcher, regex_to_lark

from kserve_llm.service.constraints.rules import ANY_TEXT
from kserve_llm.service.constraints.schema import Unfit
from kserve_llm.service.text.formats.base import escape

_REGEX_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)
_STRING = r'"(?:\\.|[^"\\])*"'
_LARK_PIECE = re.compile(
    rf"(?P<skip>(?://|#).*|->[ \t]*[\w-]+|[ \t\r]+)|{_STRING}(?:\.\.{_STRING}|i)?|/(?:\\.|[^/\\])+/[a-z]*"
    r"|~[ \t]*\d+(?:\.\.\d+)?|\{[\d, ]+\}|%.*|[\w-]+|(?s:.)"
)
_COMMON = {  # of what `%import common` offers
    "LF": r"\n",
    "CR": r"\r",
    "NEWLINE": r"(?:\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "DIGIT": "[0-9]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
}
_OPERATORS = {"(": "(?:", "[": "(?:", "]": ")?", **{one: one for one in ")|*+?"}}
_MAX_LENGTH = 2**16  # of a regex, which can be exponential in its grammar's


def whole_text_regex(pattern: str) -> str:
    """A schema's pattern may match anywhere in a text. The result matches all of such a text, and fits in Lark."""
    alternatives: list[list[str]] = [[]]
    depth = 0
    for piece in _REGEX_PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and depth == 0:
            alternatives.append([])
        else:
            alternatives[-1].append(piece)
    whole = []
    for pieces in alternatives:
        starts, ends = pieces[:1] == ["^"], pieces[-1:] == ["$"]
        whole.append(
            f"{ANY_TEXT * (not starts)}(?:{''.join(pieces[starts : len(pieces) - ends])}){ANY_TEXT * (not ends)}"
        )
    regex = regex_to_lark("|".join(whole), "dw")
    if LLMatcher.validate_grammar(f"start: /{regex}/"):  # an anchor inside a group, for one
        raise Unfit("has a pattern that cannot be enforced")
    return regex


def regex_of_lark(grammar: str) -> str:
    """The regex of a valid grammar. A grammar cannot be enforced inside a JSON string, but a regex can."""
    lines: list[list[str]] = [[]]
    for found in _LARK_PIECE.finditer(grammar.removeprefix("\ufeff")):
        if found[0] == "\n":
            lines.append([])
        elif not found["skip"]:
            lines[-1].append(found[0])
    definitions: dict[str, list[str]] = {}
    current: list[str] = []
    for line in filter(None, lines):
        if line[0] == "|":
            current += line
        elif not line[0].startswith("%import"):
            line = line[line[0] in "?!" :]
            if line[1:2] != [":"]:
                raise Unfit("has a directive or a rule option")
            current = definitions[line[0]] = line[2:]
    return _expand("start", definitions, dict(_COMMON.items() - {(name, _COMMON.get(name)) for name in definitions}))


def _expand(name: str, definitions: dict[str, list[str]], regexes: dict[str, str]) -> str:
    if name not in regexes:
        if name not in definitions:  # it is being expanded, or is no name that we know
            raise Unfit("is not regular")
        regexes[name] = "".join(_translate(piece, definitions, regexes) for piece in definitions.pop(name))
        if len(regexes[name]) > _MAX_LENGTH:
            raise Unfit("is too large as a regex")
    return regexes[name]


def _translate(piece: str, definitions: dict[str, list[str]], regexes: dict[str, str]) -> str:
    if piece in _OPERATORS:
        return _OPERATORS[piece]
    if piece[0] == '"':
        texts = [escape(json.loads(text)) for text in re.findall(_STRING, piece)]
        return f"[{texts[0]}-{texts[1]}]" if len(texts) == 2 else f"(?{'i' * piece.endswith('i')}:{texts[0]})"
    if piece[0] == "/":
        body, _, flags = piece[1:].rpartition("/")
        return f"(?{flags}:{body})"
    if piece[0] in "~{" and len(piece) > 1:
        bounds = piece.strip("~{}").replace("..", ",").replace(" ", "")
        return f"{{{'0' * bounds.startswith(',')}{bounds}}}"
    return f"(?:{_expand(piece, definitions, regexes)})"
