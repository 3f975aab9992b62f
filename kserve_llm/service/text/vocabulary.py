"""Each token's own bytes, which make detokenizing exact and cheap."""

import re
from typing import Any

from kserve_llm.service.request import Token
from kserve_llm.storage.vocabulary.byte_level import SPELLING

_BYTE_OF = {character: byte for byte, character in SPELLING.items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Vocabulary:
    """The bytes of each token id, and which ids are special tokens."""

    def __init__(self, tokenizer: Any, eos_token_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._added = {index: token.content for index, token in tokenizer.added_tokens_decoder.items()}
        flagged = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.special = frozenset(flagged | set(tokenizer.all_special_ids) | eos_token_ids)
        self._pieces = {index: piece for piece, index in tokenizer.get_vocab().items()}
        self.longest = max(map(len, self._pieces.values()))
        self._byte_level = "ByteLevel" in _decoder_description(tokenizer)
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self._raw: dict[int, bytes] = {}
        self.adds_space = b"".join(map(self.raw, self._anchor)).startswith(b" ") and self._decode([]) == "a"

    def raw(self, token: int) -> bytes:
        raw = self._raw.get(token)
        if raw is None:
            raw = self._raw[token] = self._find_raw(token)
        return raw

    def token(self, token: int, logprob: float | None) -> Token:
        """A token out of context, where part of a character reads as U+FFFD."""
        raw = self.raw(token)
        return Token(token, raw.decode(errors="replace"), logprob, token in self.special, raw)

    def _find_raw(self, token: int) -> bytes:
        piece = self._pieces.get(token)
        if piece is None:  # many models have more logits than tokens
            return b""
        if token in self._added and (token in self.special or self._byte_level):
            return str(self._added[token]).encode()
        if self._byte_level and all(character in _BYTE_OF for character in piece):
            return bytes(_BYTE_OF[character] for character in piece)
        if match := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(match[1])
        # After another token, so that the decoder keeps a leading space.
        return self._decode([token])[len(self._decode([])) :].encode()

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(self._anchor + ids, clean_up_tokenization_spaces=False))


def _decoder_description(tokenizer: Any) -> str:
    decoder = getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None)
    if decoder is None:
        return "ByteLevel" if hasattr(tokenizer, "byte_decoder") else ""
    return str(decoder.__getstate__())
