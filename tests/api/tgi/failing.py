"""A logits processor that fails in the middle of a reply."""

from kserve_llm import LogitsProcessor


class Failing(LogitsProcessor):
    accepted = 0

    def accept(self, token):
        self.accepted += 1

    def apply(self, logits):
        if self.accepted == 3:
            raise RuntimeError("on purpose")
        return logits
