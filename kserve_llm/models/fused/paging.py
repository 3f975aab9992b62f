"""Sort the attention layers into cache groups whose blocks are of one size, so that one pool serves them all.

The cache's memory is a number of lanes, each with a page for every block. Each group lays its own layers over the
lanes: one to a lane, or several where its heads are narrower than another group's.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from kserve_llm.kernels.base import LayerCache
from kserve_llm.kernels.reference import Kernels
from kserve_llm.types import BLOCK_SIZE, CacheGroup

_MOST_GROUPS = 16  # each has a block table that the host keeps and the device copies


class Past(NamedTuple):
    """What an attention layer keeps of each token, and how far back it looks."""

    kv_heads: int
    key_dim: int
    value_dim: int
    window: int | None = None
    chunked: bool = False

    @property
    def width(self) -> int:
        return self.kv_heads * (self.key_dim + self.value_dim)


class Paging:
    """Where each of these layers has its pages. Windows that are shorter than `longest` give back their blocks."""

    def __init__(self, layers: Sequence[Past], longest: int) -> None:
        self._layers = layers
        self._kinds = defaultdict[Past, list[int]](list)
        for index, layer in enumerate(layers):
            gives_back = layer.window is not None and layer.window < longest
            self._kinds[layer if gives_back else layer._replace(window=None, chunked=False)].append(index)
        self.group_of = [0] * len(layers)
        self._places: dict[int, tuple[int, int]] = {}  # by layer: its lane, and its place in that lane's page
        self._groups: list[Past] = []
        if any(kind.window for kind in self._kinds) and _can_share_lanes(list(self._kinds)):
            self._lay_out()

    def groups(self, itemsize: int) -> tuple[CacheGroup, ...]:
        if not self._groups:
            return (CacheGroup(sum(layer.width for layer in self._layers) * itemsize),)
        token_bytes = self._lanes * self._lane_width * itemsize
        return tuple(
            CacheGroup(token_bytes, True, kind.window, kind.chunked, self._in_a_lane(kind)) for kind in self._groups
        )

    def allocate(self, kernels: Kernels, blocks: int) -> list[LayerCache]:
        if not self._groups:
            return [kernels.new_cache(blocks, *layer[:3]) for layer in self._layers]
        first = self._layers[0]
        lanes = [kernels.new_cache(blocks * self._in_a_lane(first), *first[:3]) for _ in range(self._lanes)]
        caches = []
        for index, layer in enumerate(self._layers):
            (lane, place), like = self._places[index], kernels.new_cache(1, *layer[:3])
            keys = lanes[lane].keys.view(-1, *like.keys.shape[1:])
            values = lanes[lane].values.view(-1, *like.values.shape[1:])
            caches.append(replace(like, keys=keys[place:], values=values[place:]))
        return caches

    def _lay_out(self) -> None:
        """Choose the number of lanes that leaves the fewest of them empty, and then the fewest groups."""
        self._lane_width = math.lcm(*(kind.width for kind in self._kinds))

        def cost(lanes: int) -> tuple[int, int, int]:
            groups = sum(-(-len(own) // (lanes * self._in_a_lane(kind))) for kind, own in self._kinds.items())
            return max(groups, _MOST_GROUPS), groups * lanes, groups

        self._lanes = min(range(1, len(self._layers) + 1), key=cost)
        for kind, own in self._kinds.items():
            for rank, index in enumerate(own):
                place, lane = divmod(rank % (self._lanes * self._in_a_lane(kind)), self._lanes)
                if place == lane == 0:
                    self._groups.append(kind)
                self.group_of[index], self._places[index] = len(self._groups) - 1, (lane, place)

    def _in_a_lane(self, layer: Past) -> int:
        return self._lane_width // layer.width


def _can_share_lanes(kinds: list[Past]) -> bool:
    """Heads of different shapes can, if no backend pads them and their keys and values are alike."""
    unpadded = all(kind.key_dim == kind.value_dim and kind.key_dim % BLOCK_SIZE == 0 for kind in kinds)
    return unpadded or len({kind[:3] for kind in kinds}) == 1
