"""Token masks from llguidance, which is imported on first use."""

from __future__ import annotations

import functools
import itertools
import json
import os
import re
import string
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from kserve_llm.errors import GenerationFailed
from kserve_llm.sampling.budget import ThoughtCounter
from kserve_llm.sampling.lanes import Lane, when_done
from kserve_llm.storage.gguf import is_gguf
from kserve_llm.storage.tokenizer import read_tokenizer
from kserve_llm.types import GrammarSpec, ThinkingBudget

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

T = TypeVar("T")
STACK_BYTES = 32 * 2**20  # llguidance recurses over a grammar, and an overflow ends the process
MAX_FORCED_BYTES = 4096  # each mask tokenizes all the text that is forced from there on
_CACHED_BYTES = 128 * 2**20
_MOST_GROWTH = 32 * 2**20  # bytes that a lexer may gain with use, before a new one takes its place
# llguidance does not tell a grammar's size. These are above what was measured, for its source and for its lexer's work.
_BYTES_A_GRAMMAR, _BYTES_A_CHARACTER, _BYTES_A_FUEL = 2**18, 150, 48
_BYTES_A_FORCED_BYTE = 600  # each is a state of the lexer, which shows in its fuel only after the forced text
_FUEL = re.compile(r'\nParser: \{[^}]*"lexer_cost": (\d+)')
_MEASURED_EVERY = 0.005  # CPU seconds of masks
_COMPILE_THREADS = 16
# An optional property takes 4 items of a row. Slow masks hold up no step, so these are well above llguidance's own.
_LIMITS: dict[str, Any] = {"max_items_in_row": 20_000, "step_max_items": 1_000_000, "step_lexer_fuel": 1_000_000}


class _CompiledGrammar:
    """A grammar's first matcher. Its copies share one lexer, which grows with use and fails for all at its limit."""

    def __init__(self, vocabulary: LLTokenizer, source: str, on_growth: Callable[[], None]) -> None:
        self.vocabulary, self._source, self._on_growth = vocabulary, source, on_growth
        self.lane = Lane()
        self.renew()

    @property
    def nbytes(self) -> int:
        return compiled_bytes(self._source) + _BYTES_A_FUEL * self._fuel + _BYTES_A_FORCED_BYTE * self._forced

    def renew(self) -> None:
        # The compiler has held the grammar to the first limit. What is left of that pays for catching up with a reply.
        matcher = new_matcher(self.vocabulary, self._source, verbose=True, initial_lexer_fuel=2**60)
        self._fuel = self._first_fuel = _fuel_spent(matcher)
        self.matcher, self._unmeasured, self._forced = matcher, 0.0, 0

    def note_forcing(self, count: int) -> None:
        if count > self._forced:
            self._forced = count
            self._on_growth()

    def note_use(self, matcher: LLMatcher, seconds: float) -> None:
        self._unmeasured += seconds
        if self._unmeasured >= _MEASURED_EVERY:
            self._fuel, self._unmeasured = max(self._fuel, _fuel_spent(matcher)), 0.0
            if (self._fuel - self._first_fuel) * _BYTES_A_FUEL > _MOST_GROWTH:
                self.renew()
            self._on_growth()


class GrammarMatcher:
    """One sequence's place in its grammar. Matchers with the same `lane` must not be used at the same time."""

    def __init__(self, compiled: _CompiledGrammar, vocab_size: int, budget: ThinkingBudget | None) -> None:
        self._compiled, self.lane = compiled, compiled.lane
        self._origin = compiled.matcher
        self._matcher = self._origin.deep_copy()
        self._tokens: list[int] = []
        self._thoughts = budget and ThoughtCounter(budget, compiled.vocabulary.decode_bytes)
        self._eos = compiled.vocabulary.eos_tokens
        self._words = -(-compiled.vocabulary.vocab_size // 32)  # a tokenizer may have more ids than its model
        self._vocab_size, self._model_words = vocab_size, -(-vocab_size // 32)

    def accept(self, token: int) -> None:
        self._checked(lambda: self._consume(token))
        self._tokens.append(token)
        if self._thoughts:
            self._thoughts.accept(token)

    def masks(self, draft: list[int]) -> NDArray[np.int32]:
        """Bitmasks for the next token, then for the one after each leading draft token that the grammar allows."""
        began = time.thread_time()
        masks = self._checked(lambda: self._masks(draft))
        self._compiled.note_use(self._matcher, time.thread_time() - began)
        return masks

    def forced(self) -> list[int]:
        """A draft runs before its mask is known, so it must hold only tokens that the model has."""
        self._checked(self._limit_forcing)
        tokens = self._checked(lambda: self._matcher.compute_ff_tokens())
        return list(itertools.takewhile(lambda token: token < self._vocab_size, tokens))

    def _consume(self, token: int) -> None:
        if self.lane.is_slow:  # only this call lets go of the GIL, and only for two matchers or more
            _executor().consume_token_par([(self._matcher, token), (_failed_copy(self._origin), token)])
        else:
            self._matcher.consume_token(token)

    def _limit_forcing(self) -> None:
        self._compiled.note_forcing(count := len(self._matcher.compute_ff_bytes()))
        if count > MAX_FORCED_BYTES:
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
        self._matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
        self._limit_forcing()  # the mask has found the forced text, without holding the GIL
        # A grammar can name an EOS token in its middle, and an EOS token can be ordinary text.
        if any(_allows(mask, token) for token in self._eos) and not self._matcher.is_accepting():
            for token in self._eos:
                mask[token // 32] &= ~np.uint32(1 << token % 32)
            if not mask.any() and not self._matcher.is_error():
                raise GenerationFailed("the constraint failed: it allows no token here")

    def _checked(self, step: Callable[[], T], may_renew: bool = True) -> T:
        """A matcher never raises. In its error state it allows only EOS, which would look like a clean end."""
        if moves := self._origin is not self._compiled.matcher and not self._matcher.is_error():
            self._move_on()
        result = step()
        if not self._matcher.is_error():
            return result
        error = self._matcher.get_error().partition("\n")[0]
        # Other sequences may have filled the lexer, or left it too little fuel to catch up, which any error can mean.
        if may_renew and (moves or "lexer error" in error):
            self._compiled.renew()
            self._move_on()
            return self._checked(step, may_renew=False)
        raise GenerationFailed(f"the constraint failed: {error[:200]}")

    def _move_on(self) -> None:
        """To the grammar's new lexer."""
        self._origin = self._compiled.matcher
        self._matcher = self._origin.deep_copy()
        for token in self._tokens:
            self._consume(token)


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
        self._cache = OrderedDict[tuple[str, str], Future[_CompiledGrammar]]()  # the least recently used first
        self._caching = threading.Lock()
        self._pool = ThreadPoolExecutor(_COMPILE_THREADS, "grammar")
        threading.stack_size(STACK_BYTES)  # for every later thread: masks are computed on the caller's

    def compile(self, spec: GrammarSpec, tenant: str = "") -> Future[GrammarMatcher]:
        """Tenants share no grammar, since a grammar's sequences take turns at their masks."""
        source, eos = key = spec.tokenizer_file or self._source, spec.eos_token_ids or self._eos
        if key != (self._source, self._eos):
            if key not in self._others:
                self._others[key] = Grammars(source, self._vocab_size, eos, self._trust_remote_code)
            return self._others[key].compile(spec, tenant)
        with self._caching:
            compiled = self._cache.pop((tenant, spec.source), None)
            if is_new := compiled is None or (compiled.done() and not _succeeded(compiled)):
                compiled = self._pool.submit(lambda: _CompiledGrammar(self.vocabulary(), spec.source, self._trim))
            assert compiled is not None
            self._cache[tenant, spec.source] = compiled
        if is_new:
            compiled.add_done_callback(lambda _: self._trim())
        matcher: Future[GrammarMatcher] = Future()
        when_done(compiled, lambda done: self._deliver(done, matcher, spec.budget))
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
                _fill_word_cache(self._vocabulary)
            return self._vocabulary

    def _trim(self) -> None:
        with self._caching:
            sizes = [each.result().nbytes if _succeeded(each) else _BYTES_A_GRAMMAR for each in self._cache.values()]
            while sum(sizes) > _CACHED_BYTES:
                self._cache.popitem(last=False)
                del sizes[0]

    def _deliver(
        self, compiled: Future[_CompiledGrammar], matcher: Future[GrammarMatcher], budget: ThinkingBudget | None
    ) -> None:
        if error := compiled.exception():
            matcher.set_exception(GenerationFailed(f"the constraint did not compile: {type(error).__name__}"))
        else:
            matcher.set_result(GrammarMatcher(compiled.result(), self._vocab_size, budget))


def compiled_bytes(source: str) -> int:
    """What a grammar takes before its lexer has grown with use."""
    return _BYTES_A_GRAMMAR + _BYTES_A_CHARACTER * len(source)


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


def _fill_word_cache(vocabulary: LLTokenizer) -> None:
    """It keeps the first 10,000 words that it tokenizes, and cannot be turned off. Clients' words could take 120 MB."""
    for letters in itertools.product(string.ascii_lowercase, repeat=3):
        vocabulary.tokenize_str("".join(letters))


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


def new_matcher(vocabulary: LLTokenizer, source: str, verbose: bool = False, **limits: Any) -> LLMatcher:
    from llguidance import LLMatcher, LLParserLimits

    return LLMatcher(vocabulary, source, log_level=0, limits=LLParserLimits(verbose_errors=verbose, **_LIMITS | limits))


def _fuel_spent(matcher: LLMatcher) -> int:
    """The work that its lexer had done at its last mask, which llguidance tells only in a verbose error."""
    found = _FUEL.search(_failed_copy(matcher).get_error())
    return int(found[1]) if found else 0


def _failed_copy(matcher: LLMatcher) -> LLMatcher:
    copy = matcher.deep_copy()
    copy.consume_token(2**31)
    return copy


@functools.cache
def _executor() -> LLExecutor:
    from llguidance import LLExecutor

    return LLExecutor(num_threads=4)


def _succeeded(compiled: Future[_CompiledGrammar]) -> bool:
    return compiled.done() and compiled.exception() is None


def _allows(mask: NDArray[np.uint32], token: int) -> bool:
    return bool(mask.item(token // 32) >> token % 32 & 1)
