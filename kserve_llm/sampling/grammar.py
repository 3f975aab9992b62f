"""Token masks from llguidance, which is imported on first use."""

from __future__ import annotations

import itertools
import json
import os
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from kserve_llm.errors import GenerationFailed
from kserve_llm.sampling.budget import ThoughtCounter
from kserve_llm.storage.gguf import is_gguf
from kserve_llm.storage.tokenizer import read_tokenizer
from kserve_llm.types import GrammarSpec, ThinkingBudget

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

T = TypeVar("T")
STACK_BYTES = 32 * 2**20  # llguidance recurses over a grammar, and an overflow ends the process
MAX_FORCED_BYTES = 4096  # each mask tokenizes all the text that is forced from there on, while the step waits
_CACHED_GRAMMARS = 128
_CACHED_CHARACTERS = 8 * 2**20
_COMPILE_THREADS = 16
_QUICK_COMPILE = 0.1  # CPU seconds that a step may be held up for


class _CompiledGrammar:
    """A grammar's first matcher. Its copies share one lexer, which grows with use and fails for all at its limit."""

    def __init__(self, vocabulary: LLTokenizer, source: str) -> None:
        self.vocabulary, self.source = vocabulary, source
        began = time.thread_time()
        self.matcher = new_matcher(vocabulary, source)
        self.quick = time.thread_time() - began < _QUICK_COMPILE
        self.spoiled = False


class GrammarMatcher:
    """One sequence's place in its grammar."""

    def __init__(self, compiled: _CompiledGrammar, vocab_size: int, budget: ThinkingBudget | None) -> None:
        self._shared: _CompiledGrammar | None = compiled
        self._matcher = compiled.matcher.deep_copy()
        self._tokens: list[int] = []
        self._thoughts = budget and ThoughtCounter(budget, compiled.vocabulary.decode_bytes)
        self._eos = compiled.vocabulary.eos_tokens
        self._words = -(-compiled.vocabulary.vocab_size // 32)  # a tokenizer may have more ids than its model
        self._vocab_size, self._model_words = vocab_size, -(-vocab_size // 32)

    def accept(self, token: int) -> None:
        self._checked(lambda: self._matcher.consume_token(token))
        self._tokens.append(token)
        if self._thoughts:
            self._thoughts.accept(token)

    def masks(self, draft: list[int]) -> NDArray[np.int32]:
        """Bitmasks for the next token, then for the one after each leading draft token that the grammar allows."""
        return self._checked(lambda: self._masks(draft))

    def forced(self) -> list[int]:
        """A draft runs before its mask is known, so it must hold only tokens that the model has."""
        self._checked(self._limit_forcing)
        tokens = self._checked(lambda: self._matcher.compute_ff_tokens())
        return list(itertools.takewhile(lambda token: token < self._vocab_size, tokens))

    def _limit_forcing(self) -> None:
        if len(self._matcher.compute_ff_bytes()) > MAX_FORCED_BYTES:
            raise GenerationFailed(f"the constraint failed: it forces more than {MAX_FORCED_BYTES} bytes in a row")

    def _masks(self, draft: list[int]) -> NDArray[np.int32]:
        draft = self._thoughts.allowed_draft(draft) if self._thoughts else draft
        masks = np.empty((len(draft) + 1, self._words), np.uint32)
        self._fill(masks[0])
        # A thought cannot close in the middle of a character or of a call, so there the budget waits.
        if self._thoughts and (due := self._thoughts.due()) and _allows(masks[0], due[0]):
            masks[0] = 0
            masks[0, due[0] // 32] = 1 << due[0] % 32
        taken = 0
        for token in draft:
            if token in self._eos or not _allows(masks[taken], token):
                break
            self._matcher.consume_token(token)
            taken += 1
            self._fill(masks[taken])
        if taken:
            self._matcher.rollback(taken)
        return masks[: taken + 1, : self._model_words].view(np.int32)

    def _fill(self, mask: NDArray[np.uint32]) -> None:
        self._limit_forcing()
        self._matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
        # A grammar can name an EOS token in its middle, and an EOS token can be ordinary text.
        if any(_allows(mask, token) for token in self._eos) and not self._matcher.is_accepting():
            for token in self._eos:
                mask[token // 32] &= ~np.uint32(1 << token % 32)
            if not mask.any() and not self._matcher.is_error():
                raise GenerationFailed("the constraint failed: it allows no token here")

    def _checked(self, step: Callable[[], T]) -> T:
        """A matcher never raises. In its error state it allows only EOS, which would look like a clean end."""
        result = step()
        if not self._matcher.is_error():
            return result
        error, shared = self._matcher.get_error(), self._shared
        if shared and "lexer error" in error:  # perhaps through other sequences' use, so try again with our own
            shared.spoiled, self._shared = True, None
            if shared.quick:
                self._matcher = new_matcher(shared.vocabulary, shared.source)
                self._matcher.consume_tokens(self._tokens)
                return self._checked(step)
        raise GenerationFailed(f"the constraint failed: {error.splitlines()[0][:200]}")


class Grammars:
    """The engine's compiled grammars. Each is compiled once, on a worker thread."""

    def __init__(
        self, source: str, vocab_size: int, eos_token_ids: Collection[int], trust_remote_code: bool, max_others: int = 8
    ) -> None:
        """`source` is a model's folder, or a tokenizer's file. `max_others` bounds the tokenizers of adapters."""
        self._source, self._trust_remote_code = source, trust_remote_code
        self._others: LRUCache[object, Grammars] = LRUCache(max_others)
        self._vocab_size, self._eos = vocab_size, eos_token_ids
        self._vocabulary: LLTokenizer | None = None
        self._loading = threading.Lock()
        self._cache: LRUCache[str, Future[_CompiledGrammar]] = LRUCache(_CACHED_GRAMMARS)
        self._pool = ThreadPoolExecutor(_COMPILE_THREADS, "grammar")
        threading.stack_size(STACK_BYTES)  # for every later thread: masks are computed on the caller's

    def compile(self, spec: GrammarSpec) -> Future[GrammarMatcher]:
        source, eos = key = spec.tokenizer_file or self._source, spec.eos_token_ids or self._eos
        if key != (self._source, self._eos):
            if key not in self._others:
                self._others[key] = Grammars(source, self._vocab_size, eos, self._trust_remote_code)
            return self._others[key].compile(spec)
        compiled = self._cache.get(spec.source)
        if compiled is None or (compiled.done() and (compiled.exception() or compiled.result().spoiled)):
            compiled = self._pool.submit(lambda: _CompiledGrammar(self.vocabulary(), spec.source))
            self._cache[spec.source] = compiled
        while sum(map(len, self._cache)) > _CACHED_CHARACTERS:
            self._cache.popitem()
        matcher: Future[GrammarMatcher] = Future()
        compiled.add_done_callback(lambda done: self._deliver(done, matcher, spec.budget))
        return matcher

    def vocabulary(self) -> LLTokenizer:
        """Loading holds the GIL, for a time in proportion to the vocabulary's size, so a server asks at start-up."""
        with self._loading:
            if self._vocabulary is None:
                if os.path.isfile(self._source) and not is_gguf(self._source):  # an adapter's tokenizer.json
                    layout = Path(self._source).read_text("utf-8")
                else:
                    layout = read_tokenizer(self._source, self._trust_remote_code).backend_tokenizer.to_str()
                self._vocabulary = load_vocabulary(layout, self._vocab_size, self._eos)
            return self._vocabulary

    def _deliver(
        self, compiled: Future[_CompiledGrammar], matcher: Future[GrammarMatcher], budget: ThinkingBudget | None
    ) -> None:
        if error := compiled.exception():
            matcher.set_exception(GenerationFailed(f"the constraint did not compile: {type(error).__name__}"))
        else:
            matcher.set_result(GrammarMatcher(compiled.result(), self._vocab_size, budget))


def load_vocabulary(tokenizer_json: str, vocab_size: int, eos_token_ids: Collection[int]) -> LLTokenizer:
    """llguidance tokenizes the text that a grammar forces, so the tokenizer must keep every text as it is."""
    from llguidance import LLTokenizer

    layout = json.loads(tokenizer_json)
    normalizer = layout["normalizer"] or {}
    spaces = [step for step in normalizer.get("normalizers", [normalizer]) if step.get("pattern") == {"String": " "}]
    layout |= {"padding": None, "truncation": None, "normalizer": spaces[0] if spaces else None}
    _hide_special_tokens(layout)
    size = max(vocab_size, len(layout["model"]["vocab"]), *(token["id"] + 1 for token in layout["added_tokens"]))
    return LLTokenizer(json.dumps(layout), n_vocab=size, eos_token=sorted(eos_token_ids))


def _hide_special_tokens(layout: dict[str, Any]) -> None:
    """Rename what llguidance takes for special tokens, so that a forced "</s>" or "<table>" is spelled out."""
    model, names = layout["model"], {}
    if model["type"] != "BPE":
        return
    for token in layout["added_tokens"]:
        text = token["content"]
        if token["special"] or (text.startswith("<") and text.endswith(">")):
            token["content"] = names[text] = f"<\ufdd0{token['id']}>"
            if text in model["vocab"]:
                model["vocab"][names[text]] = model["vocab"].pop(text)
    model["unk_token"] = names.get(model["unk_token"], model["unk_token"])
    model["merges"] = [[a, b] for a, b in model["merges"] if not (a in names or b in names or a + b in names)]


def new_matcher(vocabulary: LLTokenizer, source: str) -> LLMatcher:
    from llguidance import LLMatcher, LLParserLimits

    return LLMatcher(vocabulary, source, log_level=0, limits=LLParserLimits(verbose_errors=False))


def _allows(mask: NDArray[np.uint32], token: int) -> bool:
    return bool(mask.item(token // 32) >> token % 32 & 1)
