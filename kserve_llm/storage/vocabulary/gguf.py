"""The tokenizer in a GGUF file's metadata: its tokens, its special tokens and its chat templates."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from kserve_llm.errors import excerpt
from kserve_llm.storage.gguf import read_header
from kserve_llm.storage.vocabulary.byte_level import RULES, byte_level
from kserve_llm.storage.vocabulary.pieces import SPACE, Kind, Prefix, added_token, distinct, from_pieces

_GGML, _TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
_ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_ADDED = (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)
# The file lacks generation_config.json's list of end tokens. Gemma 2 and Phi-3 end a turn with one that it never names.
_ENDS = {"<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>"}
_ENDS |= {"<eos>", "<turn|>", "<|tool_response>"}  # Gemma 4's
_ENDS |= {"<|eot|>", "<|eom|>", "<|return|>", "<|call|>"}  # Llama 4's and gpt-oss's
_PREFIXES: dict[str, Prefix] = {"never": "never", "first": "first", "always": "always"}


class GgufVocabulary:
    """Raises `ValueError` for metadata that is damaged, or that describes a tokenizer which is not known."""

    def __init__(self, path: Path) -> None:
        self._metadata: Mapping[str, Any] = read_header(path, vocabulary=True).metadata
        self._tokens = self._list("tokens", str)
        self._kinds = self._for_each_token("token_type", int, Kind.NORMAL)
        while self._kinds and self._kinds[-1] == Kind.UNUSED:  # these only pad the list to the embedding's size
            del self._kinds[-1], self._tokens[-1]

    def end_ids(self) -> frozenset[int]:
        added = {self._tokens[index]: index for index in self._added()}
        names = _ENDS - {"<|end|>"} if "<|return|>" in added else _ENDS  # in Harmony, a reply goes on after it
        stated = (self._id(role) for role in ("eos", "eot", "eom"))
        return frozenset(index for index in (*stated, *map(added.get, names)) if index is not None)

    def build(self) -> tuple[Tokenizer, dict[str, Any]]:
        """The tokenizer, and the settings that tokenizer_config.json would hold."""
        model = self._value("model", str, None)
        if model not in ("gpt2", "llama", "gemma4"):
            raise ValueError(f"its {_GGML}model is {excerpt(model)}, and only gpt2, llama and gemma4 are read")
        core, adds_bos = self._byte_level() if model == "gpt2" else (self._sentencepiece(), True)
        settings: dict[str, Any] = {"chat_template": self._templates()}
        for role, usual in (("bos", adds_bos), ("eos", False)):
            settings[f"add_{role}_token"] = self._value(f"add_{role}_token", bool, usual) and self._id(role) is not None
        for role, name in _ROLES.items():
            index, needed = self._id(role), role == "eos" or settings.get(f"add_{name}")
            # Converters give a spare role to plain text, such as a comma, which would then be split as a special token.
            if index is not None and (needed or self._kinds[index] in _ADDED):
                settings[name] = core.id_to_token(index)
        return core, settings

    def _byte_level(self) -> tuple[Tokenizer, bool]:
        name = self._value("pre", str, "default")
        if name == "default":
            raise ValueError(
                f"it names no splitting rule in {_GGML}pre: convert the model again with a newer llama.cpp"
            )
        if name not in RULES:
            raise ValueError(f"its splitting rule ({_GGML}pre) is {excerpt(name)}, not one of {', '.join(RULES)}")
        tokens = distinct(self._tokens)
        core = byte_level(tokens, self._merges(tokens), RULES[name])
        core.add_tokens([added_token(tokens[index], self._kinds[index]) for index in self._added()])
        return core, RULES[name].adds_bos

    def _merges(self, tokens: list[str]) -> list[tuple[str, str]]:
        merges, known = [merge.partition(" ")[::2] for merge in self._list("merges", str)], set(tokens)
        for left, right in merges:  # tokenizers panics at some of these
            if not (left in known and right in known and left + right in known):
                raise ValueError(f"its merge {excerpt(f'{left} {right}')} is not among its tokens")
        return merges

    def _sentencepiece(self) -> Tokenizer:
        prefix, kinds = self._prefix(), self._kinds
        # Gemma's runs of spaces are user-defined, and converters write those with plain spaces.
        spaced = {index for index in self._added() if not self._tokens[index].strip(SPACE + " ") and prefix == "never"}
        tokens = distinct([SPACE * len(text) if index in spaced else text for index, text in enumerate(self._tokens)])
        merges = self._merges(tokens) if self._value("model", str, None) == "gemma4" else None  # its scores say nothing
        core = from_pieces(tokens, self._for_each_token("scores", float, 0.0), kinds, prefix, merges=merges)
        # Phi-3's own tokens swallow the white space after them, which the file has no way to say.
        strips = self._metadata.get("general.architecture") == "phi3"
        kept = ("<unk>", "<s>", "<|endoftext|>")
        core.add_tokens(
            [
                added_token(tokens[index], kinds[index], index in spaced, strips and tokens[index] not in kept)
                for index in self._added()
            ]
        )
        return core

    def _prefix(self) -> Prefix:
        if not self._value("add_space_prefix", bool, True):
            return "never"
        # Where [INST] is a token, as since Mistral 0.3, the template writes the space after it.
        usual = "first" if any(self._tokens[index] == "[INST]" for index in self._added()) else "always"
        if (scheme := self._value("metaspace.prepend_scheme", str, usual)) not in _PREFIXES:
            raise ValueError(f"its {_GGML}metaspace.prepend_scheme is {excerpt(scheme)}")
        return _PREFIXES[scheme]

    def _templates(self) -> str | dict[str, str] | None:
        named = {
            key.removeprefix(_TEMPLATE).removeprefix(".") or "default": template
            for key, template in self._metadata.items()
            if key == _TEMPLATE or key.startswith(_TEMPLATE + ".")
        }
        if not all(isinstance(template, str) for template in named.values()):
            raise ValueError(f"its {_TEMPLATE} is not text")
        return named if named.keys() - {"default"} else named.get("default")

    def _added(self) -> list[int]:
        return [index for index, kind in enumerate(self._kinds) if kind in _ADDED]

    def _id(self, role: str) -> int | None:
        usual = {"unknown": 0, "bos": 1, "eos": 2}.get(role) if self._value("model", str, None) == "llama" else None
        index = self._value(f"{role}_token_id", int, usual)
        return index if index in range(len(self._tokens)) else None  # configs write -1 for none

    def _value(self, key: str, kind: type, default: Any) -> Any:
        value = self._metadata.get(_GGML + key, default)
        if value is not default and type(value) is not kind:
            raise ValueError(f"its {_GGML}{key} must be of the type {kind.__name__}, got {excerpt(value)}")
        return value

    def _list(self, key: str, kind: type) -> list[Any]:
        values = self._metadata.get(_GGML + key)
        if not isinstance(values, list) or (
            values and not isinstance(values[0], (kind, int) if kind is float else kind)
        ):
            raise ValueError(f"it has no list of {kind.__name__} in {_GGML}{key}")
        return values

    def _for_each_token(self, key: str, kind: type, default: Any) -> list[Any]:
        count = len(self._tokens)
        values = self._list(key, kind) if _GGML + key in self._metadata else [default] * count
        if len(values) < count:
            raise ValueError(f"its {_GGML}{key} has {len(values):,} entries for {count:,} tokens")
        return values[:count]
