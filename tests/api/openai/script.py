"""A logits processor that makes the tiny model say what a test needs."""

import torch

from kserve_llm.sampling.processors import LogitsProcessor


class Script(LogitsProcessor):
    """Favours the longest token that goes on with `text`, then EOS. A grammar still has the last word."""

    def __init__(self, text: str, tokenizer, fail: bool = False):
        self.left, self.fail, self.eos = text.encode(), fail, tokenizer.eos_token_id
        self.pieces = [
            bytes.fromhex(piece[3:5]) if piece.startswith("<0x") else piece.replace("▁", " ").encode()
            for piece in tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
        ]

    def accept(self, token):
        self.left = self.left[len(self.pieces[token]) :]

    def apply(self, logits):
        if self.fail and not self.left:
            raise RuntimeError("the script ran out")
        scores = torch.tensor([1000.0 * len(piece) * self.left.startswith(piece) for piece in self.pieces])
        scores[self.eos] += 0 if self.left else 1000
        return scores + torch.arange(len(scores))
