"""What the sampler is told about each row of logits, and how small arrays reach the device."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kserve_llm.parameters import Sampling
from kserve_llm.sampling.processors import ProcessorList


class History:
    """The tokens that a sequence's penalties count."""

    def __init__(self, prompt: Sequence[int]) -> None:
        self.prompt = np.unique(prompt)
        self.reply: Counter[int] = Counter()


@dataclass(slots=True)
class Row:
    """All that decides how a token is sampled from one row of logits."""

    sampling: Sampling
    choice: int
    position: int  # in the reply
    history: History | None = None
    draft: Sequence[int] = ()  # tokens taken to come between the history and this row
    mask: NDArray[np.int32] | None = None  # a grammar's, one bit a token
    processors: ProcessorList | None = None
    error: str | None = None  # set where a processor fails


def upload(values: Any, dtype: type[np.generic], device: torch.device) -> Tensor:
    """Pinned, so that the copy does not wait for the forward pass ahead of it."""
    tensor = torch.from_numpy(np.asarray(values, dtype))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
