"""Reads replies as a server does, with no model."""

import contextlib
import functools
import json
import re
from typing import NamedTuple

from transformers.utils.chat_template_utils import render_jinja_template

from kserve_llm.service.request import Token, Tool
from kserve_llm.service.text.detokenize import Detokenizer
from kserve_llm.service.text.formats.families import FORMATS
from kserve_llm.service.text.formats.reader import ReplyReader
from kserve_llm.service.text.vocabulary import Vocabulary
from tests.support.text.grammars import MARKERS

FAMILIES = [name for name, row in FORMATS.items() if row.calls]
_TURN_ENDS = ["<|im_end|>", "<|eot_id|>", "<|call|>", "<turn|>", "<|tool_response>", "<｜end▁of▁sentence｜>"]
_AT_MARKERS = re.compile(f"({'|'.join(map(re.escape, MARKERS))})")


class Read(NamedTuple):
    content: str = ""
    reasoning: str = ""
    calls: list = []  # noqa: RUF012  each is a name and its arguments as JSON

    @property
    def parsed(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


def tool(name, required=(), **properties):
    schemas = {key: {"type": one} if isinstance(one, str | list) else one for key, one in properties.items()}
    return Tool(name, parameters={"type": "object", "properties": schemas, "required": list(required)})


def encode(kit, text):
    """The tokens that a model writes for this text: each marker is one token, where the tokenizer has it."""
    added = kit.tokenizer.get_added_vocab()
    pieces = filter(None, _AT_MARKERS.split(text))
    return [token for piece in pieces for token in ([added[piece]] if piece in added else kit.spell(piece))]


def bytewise(kit, ids):
    """The same reply with one token for each byte of its text."""
    added = set(kit.tokenizer.get_added_vocab().values())
    first_byte = kit.id("<0x00>")
    return [one for token in ids for one in ([token] if token in added else [first_byte + b for b in kit.raw(token)])]


@functools.cache
def _vocabulary(kit):
    return Vocabulary(kit.tokenizer, frozenset(kit.vocabulary.eos_tokens))


def tokens_of(kit, ids):
    detokenizer = Detokenizer(_vocabulary(kit), verbatim=True)
    return [detokenizer.token(token, None) for token in ids]


def joined(plan, tokens, cuts=()):
    """The text between markers as one piece, except where `cuts` has a token's place."""
    pieces, open_piece = [], False
    for place, token in enumerate(tokens):
        is_text = token.id not in plan.format.markers.stand_ins
        if is_text and open_piece and place not in cuts:
            pieces[-1] = pieces[-1]._replace(text=pieces[-1].text + token.text)
        else:
            pieces.append(token)
        open_piece = is_text
    return pieces


def read(reader, tokens):
    """Everything that a reader releases for these tokens and an end token."""
    content, reasoning, calls, ids, finished = "", "", [], set(), []
    end = Token(-1, "", None, True, b"")
    for token in [*tokens, end]:
        parsed = reader.read(token, token is not end, token is end)
        content, reasoning = content + parsed.content, reasoning + parsed.reasoning
        finished += [(call.name, call.arguments) for call in parsed.finished]
        for delta in parsed.deltas:
            assert (delta.id is not None) == (delta.name is not None) == (delta.index == len(calls))
            if delta.id:
                calls.append((delta.name, ""))
                ids.add(delta.id)
            calls[delta.index] = (calls[delta.index][0], calls[delta.index][1] + delta.arguments)
    assert len(ids) == len(calls)
    assert finished == (calls if reader.called_tools else calls[:-1])
    return Read(content, reasoning, calls)


def enforced_and_read(kit, plan, text, kind=None, value=None):
    """What the parser makes of a reply, or None if the grammar does not admit it."""
    enforcement = kit.enforcement(kind, value, plan)
    ids = encode(kit, text) if isinstance(text, str) else text
    if not kit.accepts(enforcement.grammar, ids):
        return None
    return read(ReplyReader(plan, bool(kind), enforcement.types), tokens_of(kit, ids))


def admits_what_the_template_writes(kit, template, name):
    """Have a template write a call with every kind of value, and hold the text to the format's grammar and parser."""
    rows = {"type": "array", "items": {"type": "object", "properties": {"z": {"type": "string"}, "a": {}}}}
    offered = tool("do_it", ["text"], text="string", digits="string", n="number", on="boolean", no=["null"], rows=rows)
    arguments = {"rows": [{"a": [1, True], "z": "é"}], "digits": "24", "n": -1.5, "on": False, "no": None}
    arguments["text"] = 'San "Jo"\n  sé <b>'
    plan, tools = (
        kit.plan(name, tools=[offered]),
        [{"type": "function", "function": vars(offered) | {"description": "A"}}],
    )
    for given in (arguments, json.dumps(arguments)):
        call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "do_it", "arguments": given}}
        messages = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "", "tool_calls": [call]}]
        with contextlib.suppress(TypeError):  # DeepSeek's takes only text
            reply = render_jinja_template([messages], tools=tools, chat_template=template, bos_token="", eos_token="")[
                0
            ][0]
            break
    reply = reply.rpartition("Go.")[2]
    start = re.search(f'{re.escape(plan.calls.opener or " to=")}|{{"name"', reply).start()
    ends = [reply.find(end, start) for end in _TURN_ENDS if end in reply[start:]]
    reply = reply[start : min(ends, default=None)]
    result = enforced_and_read(kit, plan, reply)
    assert result is not None, reply
    assert result.parsed == [("do_it", arguments)], reply
