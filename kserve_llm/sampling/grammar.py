"""Token masks from llguidance, which is imported on first use."""

from __future__ import annotations

import json
import threading
from collections import OrderedDict
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from kserve_llm.errors import GenerationFailed
from kserve_llm.types import GrammarSpec

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

STACK_BYTES = 32 * 2**20  # llguidance recurses over a grammar, and an overflow ends the process
_CACHED_GRAMMARS = 128
_CACHED_CHARACTERS = 8 * 2**20
_COMPILE_THREADS = 16


class Guide:
    """One sequence's place in its grammar."""

    def __init__(self, matcher: LLMatcher, width: int, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self._matcher = matcher
        self._words = -(-width // 32)
        self._vocab_size = vocab_size
        self._eos = eos_token_ids

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def masks(self, draft: list[int]) -> NDArray[np.int32]:
        """Bitmasks for the next token, then for the one after each leading draft token that the grammar allows."""
        masks = np.empty((len(draft) + 1, self._words), np.uint32)
        self._fill(masks[0])
        taken = 0
        for token in draft:
            if token in self._eos or not _allows(masks[taken], token):
                break
            self.accept(token)
            taken += 1
            self._fill(masks[taken])
        if taken:
            self._matcher.rollback(taken)
            self._check()
        return masks[: taken + 1, : -(-self._vocab_size // 32)].view(np.int32)

    def forced(self) -> list[int]:
        tokens = self._matcher.compute_ff_tokens()
        self._check()
        return tokens

    def _fill(self, mask: NDArray[np.uint32]) -> None:
        self._matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
        self._check()
        # A grammar can name an EOS token in its middle, and an EOS token can be ordinary text.
        if any(_allows(mask, token) for token in self._eos) and not self._matcher.is_accepting():
            for token in self._eos:
                mask[token // 32] &= ~np.uint32(1 << token % 32)
            if not mask.any():
                raise GenerationFailed("the constraint allows no token here")

    def _check(self) -> None:
        # A matcher never raises. In its error state it allows only EOS, which would look like a clean end.
        if self._matcher.is_error():
            raise GenerationFailed(f"the constraint failed: {self._matcher.get_error().splitlines()[0][:200]}")


class Grammars:
    """Compiles on worker threads, each grammar once."""

    def __init__(self, folder: str, vocab_size: int, eos_token_ids: Collection[int], trust_remote_code: bool) -> None:
        self._folder, self._trust_remote_code = folder, trust_remote_code
        self._vocab_size, self._eos = vocab_size, frozenset(eos_token_ids)
        self._vocabulary: LLTokenizer | None = None
        self._loading = threading.Lock()
        self._cache: OrderedDict[str, Future[LLMatcher]] = OrderedDict()
        self._pool = ThreadPoolExecutor(_COMPILE_THREADS, "grammar")
        threading.stack_size(STACK_BYTES)  # for every later thread: masks are computed on the caller's

    def compile(self, spec: GrammarSpec) -> Future[Guide]:
        compiled = self._cache.pop(spec.source, None) or self._pool.submit(self._matcher, spec.source)
        self._cache[spec.source] = compiled
        while len(self._cache) > _CACHED_GRAMMARS or sum(map(len, self._cache)) > _CACHED_CHARACTERS:
            self._cache.popitem(last=False)
        guide: Future[Guide] = Future()
        compiled.add_done_callback(lambda _: self._pool.submit(self._deliver, compiled, guide))
        return guide

    def vocabulary(self) -> LLTokenizer:
        with self._loading:
            if self._vocabulary is None:
                from transformers import AutoTokenizer

                tokenizer = AutoTokenizer.from_pretrained(self._folder, trust_remote_code=self._trust_remote_code)
                self._vocabulary = load_vocabulary(tokenizer.backend_tokenizer.to_str(), self._vocab_size, self._eos)
            return self._vocabulary

    def _matcher(self, source: str) -> LLMatcher:
        return new_matcher(self.vocabulary(), source)

    def _deliver(self, compiled: Future[LLMatcher], guide: Future[Guide]) -> None:
        if not guide.set_running_or_notify_cancel():
            return
        try:
            matcher = compiled.result().deep_copy()
            guide.set_result(Guide(matcher, self.vocabulary().vocab_size, self._vocab_size, self._eos))
        except BaseException as error:
            guide.set_exception(GenerationFailed(f"the constraint did not compile: {type(error).__name__}"))


def load_vocabulary(tokenizer_json: str, vocab_size: int, eos_token_ids: Collection[int]) -> LLTokenizer:
    from llguidance import LLTokenizer

    layout = json.loads(tokenizer_json) | {"padding": None, "truncation": None}
    size = max(vocab_size, len(layout["model"]["vocab"]), *(token["id"] + 1 for token in layout["added_tokens"]))
    return LLTokenizer(json.dumps(layout), n_vocab=size, eos_token=sorted(eos_token_ids))


def new_matcher(vocabulary: LLTokenizer, source: str) -> LLMatcher:
    from llguidance import LLMatcher, LLParserLimits

    return LLMatcher(vocabulary, source, log_level=0, limits=LLParserLimits(verbose_errors=False))


def _allows(mask: NDArray[np.uint32], token: int) -> bool:
    return bool(mask.item(token // 32) >> token % 32 & 1)
