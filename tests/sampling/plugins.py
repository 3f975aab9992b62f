"""Logits processors for the tests to load."""

from __future__ import annotations

from dataclasses import dataclass

from outlines.processors import OutlinesLogitsProcessor

from kserve_llm.sampling.processors import LogitsProcessor


def only(logits, token):
    logits[..., :token] = logits[..., token + 1 :] = float("-inf")
    return logits


@dataclass
class Count(LogitsProcessor):
    """Writes the ids from `first` upwards, and fails unless it sees each once, in order."""

    first: int

    def __post_init__(self):
        if self.first < 0:
            raise ValueError("first must not be negative")

    def start(self, prompt):
        self.seen = self.applied = 0

    def accept(self, token):
        assert token == self.first + self.seen
        self.seen += 1

    def apply(self, logits):
        assert self.applied == self.seen
        self.applied += 1
        return only(logits, self.first + self.seen)


class Spell(LogitsProcessor):
    def __init__(self, tokenizer, pieces: list[str]):
        self.tokenizer, self.pieces = tokenizer, pieces

    def apply(self, logits):
        return only(logits, self.tokenizer.convert_tokens_to_ids(self.pieces.pop(0)))


class Broken(LogitsProcessor):
    def __init__(self, how: str):
        if how == "constructor":
            raise OSError("/secret/path")
        self.how = how

    def apply(self, logits):
        if self.how == "exit":
            raise SystemExit("/secret/path")
        results = {"shape": logits[1:], "batch": logits[None], "none": None, "ints": logits.long()}
        if self.how in results:
            return results[self.how]
        logits[slice(None) if self.how == "-inf" else 7] = float(self.how)
        return logits


class Repeat(OutlinesLogitsProcessor):
    def process_logits(self, input_ids, logits):
        return only(logits, input_ids[0, -1])
