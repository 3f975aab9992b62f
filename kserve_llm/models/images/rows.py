"""The part of a sequence's images that one step reads."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


class ImageRows(NamedTuple):
    """The image tokens among one sequence's tokens in a step. It is all on the host."""

    rows: NDArray[np.int64]  # their indexes among those tokens
    features: Tensor  # [rows, 1 + layers, hidden]: the embedding, then what is added after each of the first layers
    positions: NDArray[np.int64] | None  # [3, all of those tokens]: time, row and column, where the model has them
