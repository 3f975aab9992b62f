"""Keeps text from becoming control tokens, so that a message or a tool cannot open a turn of its own.

A control token in such text gets `ESCAPE` after its first character. Then neither the template nor the tokenizer's
search for added tokens finds it, and the escape is taken out again before the text is split into tokens.
"""

import functools
import itertools
import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

from kserve_llm.service.request import Chat, Message, Tool, ToolCall


def private_mark() -> str:
    """A text that no client can send. It is digits, since a template's `tojson`, `upper` and `trim` keep those."""
    return str(10**19 + secrets.randbelow(9 * 10**19))


ESCAPE = private_mark()
_MAX_COMPARED = 48  # characters of a token, each of which nests the regex deeper
_RESULT_TAGS = ("<tool_response>", "</tool_response>")


def unescape(text: str) -> str:
    return text.replace(ESCAPE, "")


def find_control_tokens(tokenizer: Any, special: Collection[int], markup: str) -> dict[int, str]:
    """The special tokens, and other added ones that are markers, such as <think>. Indentation, HTML and words are not.

    `markup` holds every marker that the template or the model writes.
    """
    added = {index: token.content for index, token in tokenizer.added_tokens_decoder.items()}
    return {
        index: text
        for index, text in added.items()
        if index in special or text.startswith(("<|", "<｜")) or (text.startswith(("<", "[", "◁")) and text in markup)
    }


class Escaper:
    """Escapes some tokens wherever they occur."""

    def __init__(self, tokens: Iterable[str]) -> None:
        beginnings = {token[:_MAX_COMPARED] for token in tokens if len(token.strip()) > 1}
        starts = [f"{re.escape(first)}(?={_any_of(rest)})" for first, rest in _by_first(beginnings).items()]
        self._start = re.compile("|".join(starts) or "(?!)")

    def text(self, text: str) -> str:
        return self._start.sub(lambda first: first[0] + ESCAPE, text)

    def count(self, text: str) -> int:
        return len(self._start.findall(text))

    def data(self, value: Any) -> Any:
        """A copy of parsed JSON, with every string and key escaped."""
        if isinstance(value, dict):
            escaped = {self._key(key): self.data(item) for key, item in value.items()}
            if isinstance(required := value.get("required"), list):  # templates look keys up in a schema's list
                escaped["required"] = [self._key(key) if isinstance(key, str) else self.data(key) for key in required]
            return escaped
        if isinstance(value, list):
            return [self.data(item) for item in value]
        return self.text(value) if isinstance(value, str) else value

    def _key(self, key: str) -> str:
        """Some templates write a key as a tag, which would make a control token of `|im_end|`."""
        is_tag = self._start.match(f"<{key}>") or self._start.match(f"</{key}>")
        return self.text(key[:1] + ESCAPE + key[1:] if is_tag else key)


class ControlTokens:
    """A tokenizer's control tokens: escapes them in a chat, and encodes what was escaped as plain text.

    `turns` is a text that holds those which open and close a turn.
    """

    def __init__(self, tokenizer: Any, tokens: Mapping[int, str], turns: str) -> None:
        self._tokenizer, self._ids = tokenizer, tokens
        self.escaper = Escaper(self._ids.values())
        self._in_results = Escaper(set(self._ids.values()) - set(_RESULT_TAGS))
        # Clients send back thinking and calls as the model wrote them, but a reply never holds a whole turn.
        self._in_replies = Escaper(token for token in self._ids.values() if token in turns)

    def escape(self, chat: Chat) -> Chat:
        messages = [self._message(message) for message in chat.messages]
        return replace(chat, messages=messages, tools=[self._tool(tool) for tool in chat.tools])

    def _tool(self, tool: Tool) -> Tool:
        name, description, parameters = self.escaper.data([tool.name, tool.description, dict(tool.parameters or {})])
        return replace(tool, name=name, description=description, parameters=parameters)

    def _message(self, message: Message) -> Message:
        if message.role == "system":
            return message
        escaper = self._in_replies if message.role == "assistant" else self.escaper
        text = message.content.strip()
        if message.role == "user" and text.startswith(_RESULT_TAGS[0]) and text.endswith(_RESULT_TAGS[1]):
            escaper = self._in_results  # a client that writes results itself, as Qwen's templates expect
        escape = self.escaper.data
        return replace(
            message,
            content=escaper.text(message.content),
            reasoning=escaper.data(message.reasoning),
            name=escape(message.name),
            tool_calls=[ToolCall(*escape([call.id, call.name, call.arguments])) for call in message.tool_calls],
            tool_call_id=escape(message.tool_call_id),
        )

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        encode = functools.partial(self._tokenizer.encode, verbose=False)
        if ESCAPE not in text or self.escaper.count(text) == self.escaper.count(unescape(text)):
            return list(encode(unescape(text), add_special_tokens=add_special_tokens))
        if not self._tokenizer.is_fast:
            first, *rest = text.split(ESCAPE)
            later = (token for piece in rest for token in encode(piece, add_special_tokens=False))
            return [*encode(first, add_special_tokens=add_special_tokens), *later]
        # Unlike `encode`, this lets other threads run.
        (encoding,) = self._unescaping.encode_batch([text], add_special_tokens=add_special_tokens)
        ids = []
        for position, token in enumerate(encoding.ids):
            span = encoding.token_to_chars(position) if token in self._ids else None
            # SentencePiece keeps its control tokens in the model too, where plain text can be merged into one.
            ids += self._spelled(token) if span and ESCAPE in text[slice(*span)] else [token]
        return ids

    def _spelled(self, token: int) -> list[int]:
        model = self._unescaping.model
        return [piece.id for character in model.id_to_token(token) for piece in model.tokenize(character)]

    @functools.cached_property
    def _unescaping(self) -> Tokenizer:
        """The tokenizer, sharing its model, with a normalizer that runs after the control tokens were found."""
        original = self._tokenizer.backend_tokenizer
        twin = Tokenizer(original.model)
        twin.pre_tokenizer, twin.post_processor = original.pre_tokenizer, original.post_processor
        own = [] if original.normalizer is None else [original.normalizer]
        twin.normalizer = normalizers.Sequence([normalizers.Replace(ESCAPE, ""), *own])
        added = sorted(original.get_added_tokens_decoder().items())  # in this order they get the same ids
        twin.add_tokens([_unnormalized(token) if index in self._ids else token for index, token in added])
        return twin


def _unnormalized(token: AddedToken) -> AddedToken:
    settings: dict[str, Any] = token.__getstate__()
    settings["normalized"] = False
    return AddedToken(**settings)


def _by_first(texts: Iterable[str]) -> dict[str, list[str]]:
    groups = itertools.groupby(sorted(texts), lambda text: text[0])
    return {first: [text[1:] for text in group] for first, group in groups}


def _any_of(texts: list[str]) -> str:
    """A regex shaped as a trie, whose time does not grow with the number of texts.

    A text that the string's end cuts short counts too, since whatever the template writes next might complete it.
    """
    if "" in texts:
        return ""
    branches = [re.escape(first) + _any_of(rest) for first, rest in _by_first(texts).items()]
    return "(?:" + "|".join([*branches, r"\s*\Z"]) + ")"
