"""What the sampler is told about each row of logits."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kserve_llm.parameters import Sampling
from kserve_llm.sampling.processors import ProcessorList


class History:
    """The tokens that a sequence's penalties count."""

    def __init__(self, prompt: Sequence[int] | NDArray[np.int32]) -> None:
        self.prompt = np.unique(prompt) if isinstance(prompt, Sequence) else prompt  # an array has no token twice
        self.reply: Counter[int] = Counter()
        self.on_device = False  # whether a GPU holds these counts in the sequence's slot, and keeps them up


class BadWords:
    """Runs of tokens that a reply must not hold. A run's last token is banned wherever the rest has just come."""

    def __init__(self, words: Iterable[tuple[int, ...]]) -> None:
        self._endings = defaultdict[tuple[int, ...], set[int]](set)
        for word in words:
            self._endings[word[:-1]].add(word[-1])
        self._lengths = set(map(len, self._endings))
        self.reach = max(self._lengths)  # how many of the reply's last tokens matter

    def banned_after(self, reply: tuple[int, ...]) -> frozenset[int]:
        tails = (reply[len(reply) - length :] for length in self._lengths if length <= len(reply))
        return frozenset().union(*(self._endings.get(tail, ()) for tail in tails))


@dataclass(slots=True)
class Row:
    """All that decides how a token is sampled from one row of logits."""

    sampling: Sampling
    choice: int
    position: int  # in the reply
    eos_token_ids: frozenset[int]
    history: History | None = None
    draft: Sequence[int] = ()  # tokens taken to come between the history and this row; the rows before it sample them
    mask: NDArray[np.int32] | None = None  # a grammar's, one bit a token
    processors: ProcessorList | None = None
    banned: frozenset[int] = frozenset()
    adapter: str | None = None
    slot: int = 0  # its sequence's
    state: int = 0  # its place in the forward pass's result
    error: str | None = None  # set where a processor fails
