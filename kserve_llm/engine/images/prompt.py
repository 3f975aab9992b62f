"""The images in one sequence's prompt."""

from collections import defaultdict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kserve_llm.models.batch import BatchEntry
from kserve_llm.models.images.rows import ImageRows
from kserve_llm.types import BLOCK_SIZE, Image


class PromptImages:
    """Where a sequence's images stand, and their features, which it keeps in case it is preempted.

    Where positions have rows and columns, text goes on from an image's largest position, and so lags behind its index.
    """

    def __init__(self, images: tuple[Image, ...]) -> None:
        self._images = images
        self.missing = {image.digest: image for image in images}
        self.features: dict[bytes, Tensor] = {}
        self.block_digests = defaultdict[int, bytes](bytes)  # by the block of an image's first token
        for image in images:
            self.block_digests[image.places[0] // BLOCK_SIZE] += image.digest + image.places[0].to_bytes(4)
        self._grids = [image for image in images if image.columns]

    def take(self, digest: bytes, features: Tensor) -> None:
        del self.missing[digest]
        self.features[digest] = features

    def added_to(self, entry: BatchEntry) -> BatchEntry:
        shift = sum(_span(image) - len(image.places) for image in self._grids if image.places[-1] < entry.start)
        return entry._replace(images=self._rows(entry.start, entry.start + len(entry.tokens)), rope_shift=shift)

    def _rows(self, start: int, end: int) -> ImageRows | None:
        """The images' share of the tokens from `start` up to `end`, if they have one."""
        rows, features = [], []
        for image in self._images:
            if start <= image.places[-1] and image.places[0] < end:
                places = np.asarray(image.places)
                own = slice(*places.searchsorted([start, end]))
                rows.append(places[own].astype(np.int64) - start)
                features.append(self.features[image.digest][own])
        if not sum(map(len, rows)):
            return None
        return ImageRows(
            np.concatenate(rows), torch.cat(features), self._positions(start, end) if self._grids else None
        )

    def _positions(self, start: int, end: int) -> NDArray[np.int64]:
        indexes = np.arange(start, end)
        positions = np.tile(indexes, (3, 1))
        for image in self._grids:
            cells, count = indexes - image.places[0], len(image.places)
            inside = (cells >= 0) & (cells < count)
            row, column = np.divmod(cells[inside], image.columns)
            positions[:, inside] += np.stack([np.zeros_like(row), row, column]) - cells[inside]
            positions[:, cells >= count] += _span(image) - count
        return positions


def _span(image: Image) -> int:
    """How many positions an image takes."""
    return max(image.columns, len(image.places) // image.columns)
