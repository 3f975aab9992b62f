"""Logits processors that let a test choose what the model writes, and when."""

import os
import time
from pathlib import Path

from kserve_llm import LogitsProcessor


class Script(LogitsProcessor):
    """Writes `ids`, or else `text` and then EOS. With `fail` it raises at their end. A grammar has the last word."""

    def __init__(self, tokenizer, text: str | None = None, ids: list[int] | None = None, fail: bool = False):
        self.ids, self.text, self.fail = ids or [], text if text is None else text.encode(), fail
        self.eos = tokenizer.eos_token_id
        self.pieces = [
            bytes.fromhex(piece[3:5]) if piece.startswith("<0x") else piece.replace("▁", " ").encode()
            for piece in tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
        ]

    def accept(self, token):
        self.ids = self.ids[1:]
        self.text = self.text and self.text[len(self.pieces[token]) :]

    def apply(self, logits):
        if self.ids:
            logits[self.ids[0]] += 1000
        elif self.fail and not self.text:
            raise RuntimeError("the script ran out")
        elif self.text is not None:
            # The longest token that goes on with the text wins, and the highest id among equals.
            scores = [1000 * len(piece) * self.text.startswith(piece) + at for at, piece in enumerate(self.pieces)]
            scores[self.eos] += 0 if self.text else 1000
            return logits.new_tensor(scores)
        return logits


class Failing(LogitsProcessor):
    """Fails after three tokens."""

    accepted = 0

    def accept(self, token):
        self.accepted += 1

    def apply(self, logits):
        if self.accepted == 3:
            raise RuntimeError("on purpose")
        return logits


class Slow(LogitsProcessor):
    """Makes each step slow until the file `until` exists, so that a request is still running when a test looks."""

    def __init__(self, until: str = ""):
        self.until = until

    def apply(self, logits):
        if not os.path.exists(self.until):
            time.sleep(0.1)
        return logits


class Mark(LogitsProcessor):
    """Makes `file` when the server checks it, which is after the body is parsed and before the prompt is tokenized."""

    def __init__(self, file: str):
        Path(file).touch()

    def apply(self, logits):
        return logits
