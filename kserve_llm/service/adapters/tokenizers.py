"""The text pipelines of adapters. Those that ship the same tokenizer share it, with each other and with the model."""

import asyncio
import copy
import hashlib
import tempfile
import weakref
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from cachetools import LRUCache, TTLCache

from kserve_llm.config import Config
from kserve_llm.errors import InvalidRequest, excerpt
from kserve_llm.service.adapters import sandbox
from kserve_llm.service.adapters.tokenizer_files import TokenizerFiles
from kserve_llm.service.constraints.cache import Constraints
from kserve_llm.service.pipeline import TextPipeline
from kserve_llm.service.text.prompt import Prompts
from kserve_llm.service.text.vocabulary import Vocabulary
from kserve_llm.storage.adapter import TOKENIZER, naming_file
from kserve_llm.storage.text import decode_lines
from kserve_llm.storage.tokenizer import make_stateless
from kserve_llm.system.threads import Pool, SingleFlight
from kserve_llm.types import ModelInfo

_TEMPLATES = 64  # that are kept for each tokenizer
_LOADER = Pool("load-tokenizer")


@dataclass
class _Tokenizer:
    """A tokenizer with its end tokens. This takes much memory, while a template on top of it takes little."""

    tokenizer: Any
    info: ModelInfo  # with those end tokens
    vocabulary: Vocabulary
    constraints: Constraints
    pipelines: LRUCache[object, TextPipeline] = field(default_factory=lambda: LRUCache(_TEMPLATES))


class AdapterTokenizers:
    """Gives the pipeline for an adapter's files, and keeps those that were used last. Making this blocks."""

    def __init__(self, model: TextPipeline, config: Config, info: ModelInfo) -> None:
        self._model, self._config, tokenizer = model, config, model.prompts.tokenizer
        info = replace(info, eos_token_ids=model.prompts.eos_token_ids)
        self._base = _Tokenizer(tokenizer, info, model.prompts.vocabulary, model.constraints)
        self._tokenizers = LRUCache[object, _Tokenizer](config.max_adapter_tokenizers)
        # Saving a tokenizer again changes its file, so tokenizers are compared by a digest of their normal form.
        self._base_form = _digest(tokenizer.backend_tokenizer.to_str().encode()) if tokenizer.is_fast else ""
        self._base_file = _digest(file.read_bytes()) if (file := Path(info.folder, TOKENIZER)).is_file() else None
        self._forms = LRUCache[str | None, str](4096)  # by the file's digest
        self._refused = TTLCache[TokenizerFiles, str](64, ttl=60)  # finding a fault may have taken seconds
        self._loading, self._turn = SingleFlight[TextPipeline](64, "tokenizers may be loading"), asyncio.Lock()

    async def pipeline(self, folder: Path, files: TokenizerFiles) -> TextPipeline:
        if (shared := self._tokenizer_for(files)) and (pipeline := shared.pipelines.get(_template_key(files))):
            return pipeline
        # Not shared with another folder of the same bytes, which may be overwritten meanwhile.
        return await self._loading.run((folder, files), lambda: self._load(folder, files))

    def _form(self, files: TokenizerFiles) -> str | None:
        return self._base_form if files.digest in (None, self._base_file) else self._forms.get(files.digest)

    def _key(self, files: TokenizerFiles) -> object:
        end = dict(files.named_tokens).get("eos_token", self._base.tokenizer.eos_token)
        return self._form(files), end, files.eos_token_ids - self._base.info.eos_token_ids

    def _tokenizer_for(self, files: TokenizerFiles) -> _Tokenizer | None:
        key = self._key(files)
        return self._base if key == self._key(TokenizerFiles()) else self._tokenizers.get(key)

    async def _load(self, folder: Path, files: TokenizerFiles) -> TextPipeline:
        if reason := self._refused.get(files):
            raise InvalidRequest(reason)
        async with self._turn:  # the one before may be loading the same tokenizer
            layout, form = None, self._form(files)
            try:
                if form is None or (form != self._base_form and self._tokenizer_for(files) is None):
                    layout = await _LOADER.run(self._read_layout, folder, files)
                    self._forms[files.digest] = await _LOADER.run(_digest, layout)
                if (shared := self._tokenizer_for(files)) is None:
                    own_layout = None if self._form(files) == self._base_form else layout
                    shared = await _LOADER.run(self._new_tokenizer, own_layout, files)
                if (pipeline := shared.pipelines.get(_template_key(files))) is None:
                    pipeline = await _LOADER.run(self._new_pipeline, shared, files)
            except sandbox.OverLimit as limit:
                reason = f"its tokenizer or chat template takes too much {limit}"
                if limit.__cause__ is None:  # or else the system is at fault, which may pass
                    self._refused[files] = reason
                raise InvalidRequest(reason) from None
            shared.pipelines[_template_key(files)] = pipeline
            if shared is not self._base:
                self._tokenizers[self._key(files)] = shared
            return pipeline

    def _read_layout(self, folder: Path, files: TokenizerFiles) -> bytes:
        with naming_file(TOKENIZER):
            if _digest(raw := (folder / TOKENIZER).read_bytes()) != files.digest:
                raise ValueError("changed while it was read: try again")
            if raw.startswith(b"version "):
                raise ValueError("is a Git LFS pointer: run git lfs pull")
            layout = decode_lines(raw)
            try:
                return sandbox.normalize_tokenizer(layout, self._base.info.vocab_size).encode()
            except ValueError as error:
                raise ValueError(f"is not usable: {excerpt(str(error), 200)}") from None

    def _new_tokenizer(self, layout: bytes | None, files: TokenizerFiles) -> _Tokenizer:
        """Without a `layout` it is the model's tokenizer, with other end tokens."""
        from transformers import PreTrainedTokenizerFast

        tokenizer, info, path = self._base.tokenizer, self._base.info, None
        if layout is not None:
            file = tempfile.NamedTemporaryFile(prefix="kserve-llm-", suffix=".json")  # noqa: SIM115  the engine reads it
            file.write(layout)
            file.flush()
            tokenizer = PreTrainedTokenizerFast(tokenizer_file=(path := file.name))
            make_stateless(tokenizer)
        tokenizer = self._with_named_tokens(tokenizer, files)
        ends = info.eos_token_ids | files.eos_token_ids | ({tokenizer.eos_token_id} - {None})
        if wrong := [token for token in ends if not 0 <= token < info.vocab_size]:
            raise InvalidRequest(f"its end tokens must have ids from 0 to {info.vocab_size - 1}, got {wrong[0]}")
        info = replace(info, eos_token_ids=ends)
        constraints = Constraints(self._config, info, tokenizer, path)
        if layout is not None:
            weakref.finalize(constraints, file.close)  # which deletes it, once no request needs it
        return _Tokenizer(tokenizer, info, Vocabulary(tokenizer, ends), constraints)

    def _with_named_tokens(self, tokenizer: Any, files: TokenizerFiles) -> Any:
        """A copy that shares the vocabulary. Where the adapter names no such token, it is the model's, by its id."""
        tokenizer, base, own = copy.copy(tokenizer), self._base.tokenizer, dict(files.named_tokens)
        tokenizer._special_tokens_map = dict(tokenizer._special_tokens_map)
        for name in tokenizer.SPECIAL_TOKENS_ATTRIBUTES:
            if name not in own:
                setattr(tokenizer, f"{name}_id", getattr(base, f"{name}_id"))
                continue
            setattr(tokenizer, name, own[name] or None)
            token = getattr(tokenizer, f"{name}_id")
            if own[name] and (token is None or tokenizer.convert_ids_to_tokens(token) != own[name]):
                hint = "" if files.digest else f": save its {TOKENIZER} too"
                raise InvalidRequest(f"its {name}, {excerpt(own[name])}, is not in the tokenizer{hint}")
        return tokenizer

    def _new_pipeline(self, shared: _Tokenizer, files: TokenizerFiles) -> TextPipeline:
        config, base = self._config, self._base.tokenizer
        tokenizer, templates = self._with_named_tokens(shared.tokenizer, files), dict(files.templates)
        own = base.chat_template if isinstance(base.chat_template, dict) else {"default": base.chat_template}
        # A copy of the model's template is as trusted as the model, and --chat_template replaces it as well.
        if all(own.get(kind) == template for kind, template in templates.items()):
            if shared is self._base and tokenizer.special_tokens_map == base.special_tokens_map:
                return self._model
            tokenizer.chat_template = base.chat_template
        else:
            config, tokenizer.chat_template = replace(config, chat_template=None), templates
            tokenizer.apply_chat_template = _SandboxedTemplates(tokenizer.special_tokens_map | dict(files.named_tokens))
            for template in templates.values():
                _check_syntax(template)
        prompts = Prompts(tokenizer, config, shared.info, shared.vocabulary)
        return TextPipeline(prompts, shared.constraints, self._model.images, of_adapter=True)


@dataclass
class _SandboxedTemplates:
    """Takes the place of a tokenizer's `apply_chat_template`, so that no caller can run a template in the server."""

    named_tokens: dict[str, Any]

    def __call__(self, messages: Any, *, tools: Any, chat_template: str, tokenize: bool, **variables: Any) -> str:
        return sandbox.render(chat_template, messages, tools, self.named_tokens | variables)


def _check_syntax(template: str) -> None:
    try:
        sandbox.render(template, [{"role": "user", "content": "a"}], None, {})
    except ValueError as error:  # for any other reason, a template may well refuse this conversation
        if str(error).startswith("invalid Jinja"):
            raise InvalidRequest(f"its chat template has {str(error)[:200]}") from None


def _template_key(files: TokenizerFiles) -> object:
    return files.templates, files.named_tokens


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
