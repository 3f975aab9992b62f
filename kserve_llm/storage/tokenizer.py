"""Loads a model's tokenizer. Prompts, grammars and logits processors all get theirs here, so their ids agree."""

from pathlib import Path
from typing import Any

from tokenizers import models

from kserve_llm.errors import StartupError
from kserve_llm.storage.gguf import is_gguf
from kserve_llm.storage.model import one_line, read_json
from kserve_llm.storage.vocabulary.files import convert, vocabulary_file
from kserve_llm.storage.vocabulary.gguf import GgufVocabulary


def read_tokenizer(folder: str | Path, trust_remote_code: bool, name: str | None = None) -> Any:
    """A transformers tokenizer that encoding never changes, so that threads may share it.

    `folder` may be a GGUF file. Errors call it `name`.
    """
    try:
        tokenizer = _read(Path(folder), trust_remote_code)
        make_stateless(tokenizer)
        usable = bool(tokenizer.encode("a", add_special_tokens=False))
    except Exception as error:  # each class fails in its own way
        raise StartupError(f"cannot load the tokenizer of {name or folder}: {one_line(error)}") from None
    if not usable:
        raise StartupError(f"{name or folder} has no tokenizer files, such as tokenizer.json")
    return tokenizer


def make_stateless(tokenizer: Any) -> None:
    """Turn off whatever would let one request's encoding leave a trace for the next."""
    if tokenizer.is_fast:
        core = tokenizer.backend_tokenizer
        # A file may hold these from training, and the first call would turn them off.
        core.no_truncation()
        core.no_padding()
        # The cache of words has no bound in bytes: each thread may keep 120 MB, even after the tokenizer has gone.
        if isinstance(core.model, models.BPE | models.Unigram):
            core.model._resize_cache(0)


def tokenizer_eos_ids(folder: str | Path, trust_remote_code: bool) -> frozenset[int]:
    """The tokenizer's end token, which a fine-tune's config may not name. An engine can run without a tokenizer."""
    try:
        if is_gguf(folder):
            return GgufVocabulary(Path(folder)).end_ids()
        return frozenset({read_tokenizer(folder, trust_remote_code).eos_token_id} - {None})
    except (StartupError, ValueError):
        return frozenset()


def _read(folder: Path, trust_remote_code: bool) -> Any:
    """AutoTokenizer builds some tokenizers anew from their class, and loses what tokenizer.json says besides."""
    import transformers  # slow to import, so not before the probes answer

    def automatic() -> Any:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)

    if is_gguf(folder):
        core, settings = GgufVocabulary(folder).build()
        return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **settings)
    settings_file = folder / "tokenizer_config.json"
    settings = read_json(settings_file) if settings_file.is_file() else {}
    if trust_remote_code and "auto_map" in settings:
        return automatic()
    if not (folder / "tokenizer.json").is_file():
        file = None if "auto_map" in settings or (folder / "vocab.json").is_file() else vocabulary_file(folder)
        return _converted(file) if file else automatic()
    if settings.get("tokenizer_class") in ("T5Tokenizer", "T5TokenizerFast") and not settings.get("chat_template"):
        return automatic()  # Flan-T5's file makes a token of trailing white space, which its training never did
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    if tokenizer.chat_template is None and (of_processor := folder / "chat_template.json").is_file():
        tokenizer.chat_template = read_json(of_processor).get("chat_template")  # as models with a tower keep it
    if tokenizer.eos_token is None and (folder / "config.json").is_file():
        # Old checkpoints, such as GPT-2, leave it to the class to name their special tokens.
        known = tokenizer.get_vocab()
        named = {role: token for role, token in automatic().special_tokens_map.items() if str(token) in known}
        # By its name alone, a token would lose its rules, such as taking the space before it.
        added = {str(token): token for token in tokenizer.added_tokens_decoder.values()}
        tokenizer.add_special_tokens({role: added.get(str(token), token) for role, token in named.items()})
    return tokenizer


def _converted(file: Path) -> Any:
    from transformers import TokenizersBackend

    class Converted(TokenizersBackend):
        @classmethod
        def convert_to_native_format(cls, trust_remote_code: bool = False, **settings: Any) -> dict[str, Any]:
            """transformers calls this once it has read the folder's special tokens and templates."""
            return convert(file, settings)

    return Converted.from_pretrained(file.parent)
