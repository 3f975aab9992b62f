"""Encodes images on a thread beside the steps, one at a time, and keeps their features for a repeat."""

import contextlib
from collections import defaultdict
from collections.abc import Callable
from concurrent import futures
from typing import NamedTuple

from cachetools import LRUCache
from torch import Tensor

from kserve_llm.engine.sequence import Sequence
from kserve_llm.models.images.tower import Tower
from kserve_llm.system.hardware import free_memory
from kserve_llm.types import Stats

_IDLE_WAIT = 0.01  # seconds that an engine with nothing else to do waits for an image, before it looks for commands
_MOST_DEFAULT_BYTES = 4 * 2**30


class _Encoding(NamedTuple):
    """The image that is in the tower, and the sequence whose turn it was."""

    sequence: Sequence
    digest: bytes
    features: futures.Future[Tensor]


class ImageQueue:
    """Gives sequences their images' features. Tenants take turns, and so do the requests of each, an image at a time.

    As in the prefix cache, only requests with the same `cache_salt` share features.
    """

    def __init__(
        self, tower: Tower, cache_size: int | None, stats: Stats, fail: Callable[[Sequence, Exception], None]
    ) -> None:
        self._tower, self._stats, self._fail = tower, stats, fail
        size = cache_size or max(1, min(free_memory() // 8, _MOST_DEFAULT_BYTES))
        self._cache = LRUCache[tuple[str, bytes], Tensor](size, getsizeof=lambda features: features.nbytes)
        self._encoding: _Encoding | None = None
        self._unstarted: list[Sequence] = []  # those with images that have yet to run, in the order of their turns

    def add(self, sequence: Sequence) -> None:
        assert sequence.images is not None
        for digest in list(sequence.images.missing):
            if (features := self._cache.get((sequence.job.cache_salt, digest))) is not None:
                sequence.images.take(digest, features)
        self._unstarted.append(sequence)

    def poll(self, sequences: int) -> None:
        """Take in the image that is done, and begin the next. `sequences` is how many the engine has in all."""
        if not (self._unstarted or self._encoding):
            return
        self._unstarted = [each for each in self._unstarted if each.start is None and not each.done]
        if (encoding := self._encoding) is not None:
            is_idle = sequences == sum(each.awaits_images for each in self._unstarted)
            if not futures.wait([encoding.features], _IDLE_WAIT if is_idle else 0).done:
                return
            self._encoding = None
            self._finish(encoding)
        if (sequence := self._next()) is not None and sequence.images is not None:
            digest, image = next(iter(sequence.images.missing.items()))
            # The thread ends with the image. Its OpenMP team would outnumber the cores, and then no team spins.
            thread = futures.ThreadPoolExecutor(1, "images")
            self._encoding = _Encoding(sequence, digest, thread.submit(self._tower.encode, image))
            thread.shutdown(wait=False)

    def _finish(self, encoding: _Encoding) -> None:
        job, digest = encoding.sequence.job, encoding.digest
        takers = {
            each: each.images
            for each in self._unstarted
            if each.images and digest in each.images.missing and each.job.cache_salt == job.cache_salt
        }
        self._unstarted.sort(key=lambda each: (each.job.share.tenant == job.share.tenant, each in takers))
        try:
            features = encoding.features.result()
        except Exception as error:
            for sequence in takers:
                self._fail(sequence, error)
            return
        self._stats.encoded_images += 1
        with contextlib.suppress(ValueError):  # it is larger than the whole cache
            self._cache[job.cache_salt, digest] = features
        for images in takers.values():
            images.take(digest, features)

    def _next(self) -> Sequence | None:
        """A tenant's waiting sequences may hold as many features as the cache. Past that, only its oldest gets more."""
        by_tenant = defaultdict[str, list[Sequence]](list)
        for sequence in self._unstarted:
            if not sequence.done:
                by_tenant[sequence.job.share.tenant].append(sequence)
        for own in by_tenant.values():
            if not (wanting := [each for each in own if each.awaits_images]):
                continue
            held = {id(one): one.nbytes for each in own if each.images for one in each.images.features.values()}
            if sum(held.values()) < self._cache.maxsize:
                return wanting[0]
            if len(wanting) == len(own):  # else one is ready, and makes room when it starts
                return min(own, key=lambda each: each.job.id)
        return None
