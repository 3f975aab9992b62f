"""Logits processors that let a test choose what the model writes, and when."""

import math
import os
import time

from kserve_llm import LogitsProcessor


class Script(LogitsProcessor):
    """Writes `ids`, then fails if `then_fail`."""

    def __init__(self, ids: list[int], then_fail: bool = False):
        self.ids, self.then_fail = ids, then_fail

    def accept(self, token):
        self.ids = self.ids[1:]

    def apply(self, logits):
        if self.ids:
            logits.fill_(-math.inf)[self.ids[0]] = 0
        elif self.then_fail:
            raise RuntimeError("the script has ended")
        return logits


class Slow(LogitsProcessor):
    """Makes each step slow until the file `until` exists, so that a request is still running when a test looks."""

    def __init__(self, until: str = ""):
        self.until = until

    def apply(self, logits):
        if not os.path.exists(self.until):
            time.sleep(0.1)
        return logits
