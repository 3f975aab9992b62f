"""Byte-level BPE. Its files hold the tokens and the merges, but only name the rule that splits a text into words."""

from collections.abc import Sequence
from typing import NamedTuple

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers


class Rule(NamedTuple):
    patterns: tuple[str, ...]  # each splits what the one before it left
    composes: bool = False  # whether a text is brought to NFC first
    whole_words: bool = False  # whether a word that is a token is taken as it is, without merges
    adds_bos: bool = False  # where the file does not say


_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_DEEPSEEK_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES


def _by_letters(number: str, letter: str = r"\p{L}") -> tuple[str]:
    return (rf"{_ENDINGS}|{_LEAD}[{letter}]+|{number}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _by_case(number: str, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_RULES = {
    ("gpt-2", "phi-2"): Rule((_GPT2,)),
    ("mpt", "olmo"): Rule((_GPT2,), composes=True),
    ("smollm", "starcoder", "refact"): Rule((_DIGIT, _GPT2)),
    ("command-r",): Rule((_DIGIT, _GPT2), composes=True),
    ("llama-bpe", "llama3", "llama-v3", "lfm2"): Rule(_by_letters(_DIGITS), whole_words=True, adds_bos=True),
    ("smaug-bpe", "glm4"): Rule(_by_letters(_DIGITS), whole_words=True),  # the first is SmolLM3's
    ("dbrx",): Rule(_by_letters(_DIGITS)),  # Phi-4, Granite 4
    ("qwen2", "deepseek-r1-qwen"): Rule(_by_letters(_DIGIT), composes=True),
    ("qwen35",): Rule(_by_letters(_DIGIT, r"\p{L}\p{M}"), composes=True),
    ("tekken", "pixtral"): Rule(_by_case(_DIGIT), whole_words=True, adds_bos=True),
    ("gpt-4o", "llama4"): Rule(_by_case(_DIGITS, f"{_ENDINGS}?")),  # Phi-4-mini
    ("deepseek-coder",): Rule((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)),
    ("deepseek-v3",): Rule((_DIGITS, "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK_WORDS)),
}
RULES = {name: rule for names, rule in _RULES.items() for name in names}  # by GGUF's tokenizer.ggml.pre

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
# A token spells a printable byte as itself, and the others as U+0100 onwards.
SPELLING = {byte: chr(byte) for byte in _PRINTABLE} | {
    byte: chr(0x100 + rank) for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


def spelled(raw: bytes) -> str:
    return raw.decode("latin-1").translate(SPELLING)


def byte_level(tokens: Sequence[str], merges: Sequence[tuple[str, str]], rule: Rule) -> Tokenizer:
    vocabulary = {token: index for index, token in enumerate(tokens)}
    core = Tokenizer(models.BPE(vocabulary, list(merges), ignore_merges=rule.whole_words))
    if rule.composes:
        core.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence([*splits, to_bytes]), decoders.ByteLevel()
    return core
