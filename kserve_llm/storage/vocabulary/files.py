"""A tokenizer that comes only as a SentencePiece model or as tiktoken's ranks. Both are often named tokenizer.model.

transformers gives other ids: its `LlamaTokenizer` ranks merges by id and not by score, and it splits every tiktoken
vocabulary as Llama 3's.
"""

import base64
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers

from kserve_llm.storage.vocabulary.byte_level import RULES, byte_level, spelled
from kserve_llm.storage.vocabulary.pieces import (
    SPACE,
    Kind,
    Prefix,
    added_token,
    distinct,
    from_pieces,
    merges_by_score,
)

logger = logging.getLogger(__name__)
MAX_FILE_BYTES = 64 * 2**20
MAX_SKIPPED_IDS = 1024  # between the file's last token and the added ones
_PATTERNS = ("tokenizer.model", "tiktoken.model", "*.tiktoken")
_FIRST_RANK = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")
# A file of ranks does not hold its splitting rule, but the well-known vocabularies differ in size.
_RULE_BY_SIZE = {
    50_256: "gpt-2",  # r50k_base
    50_280: "gpt-2",  # p50k_base
    100_256: "dbrx",  # cl100k_base
    128_000: "llama-bpe",
    151_643: "qwen2",
    199_998: "gpt-4o",  # o200k_base
    200_000: "llama4",
}
_UNIGRAM, _BPE = 1, 2


def vocabulary_file(folder: Path) -> Path | None:
    return next((file for pattern in _PATTERNS for file in sorted(folder.glob(pattern))), None)


def convert(file: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The `settings` that transformers read from the folder, with the tokenizer. Errors name the file."""
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        if (raw := file.read_bytes()).startswith(b"version https://git-lfs"):
            raise ValueError("is a Git LFS pointer, so run git lfs pull")
        # These are found before the text gets its leading space.
        added = {
            index: AddedToken(**token.__getstate__() | {"normalized": False})
            for index, token in settings["added_tokens_decoder"].items()
        }
        core, defaults = _tiktoken(raw, added) if _FIRST_RANK.match(raw) else _sentencepiece(raw, added, settings)
    except ValueError as error:
        raise ValueError(f"{file.name} {error}") from None
    return {**defaults, **settings, "added_tokens_decoder": added, "tokenizer_object": core}


def _tiktoken(raw: bytes, added: Mapping[int, AddedToken]) -> tuple[Tokenizer, dict[str, Any]]:
    """tiktoken's own reader keeps a copy of each path that it has read, and would not see the file change."""
    ranked = {}
    for number, line in enumerate(raw.rstrip().splitlines(), 1):
        try:
            token, rank = line.split()
            ranked[int(rank)] = spelled(base64.b64decode(token, validate=True))
        except ValueError:
            raise ValueError(f"is cut short or damaged: line {number:,} is not a token and its rank") from None
    ranks = {token: -rank for rank, token in ranked.items()}
    if len(ranks) != number or min(ranked) < 0 or not ranks.keys() >= {*spelled(bytes(range(256)))}:
        raise ValueError("is cut short or damaged: it must rank all 256 bytes, and use each token and rank once")
    tokens = _with_added(ranked, added)
    if (name := _RULE_BY_SIZE.get(len(ranked))) is None:
        logger.warning("A tiktoken file of %d tokens is not known, so text is split as for Llama 3", len(ranked))
    rule = RULES[name or "llama-bpe"]._replace(whole_words=True)
    return byte_level(tokens, merges_by_score(ranks), rule), {"add_bos_token": name in ("llama-bpe", "llama4")}


def _sentencepiece(
    raw: bytes, added: Mapping[int, AddedToken], settings: Mapping[str, Any]
) -> tuple[Tokenizer, dict[str, Any]]:
    model = _parse(raw)
    rules, trainer = model.normalizer_spec, model.trainer_spec
    pieces = _with_added({index: piece.piece for index, piece in enumerate(model.pieces)}, added)
    extra = len(pieces) - len(model.pieces)
    scores = [piece.score for piece in model.pieces] + [0.0] * extra
    kinds = [piece.type for piece in model.pieces] + [Kind.UNUSED] * extra
    prefix: Prefix = "first" if settings.get("legacy") is False else "always"
    if not rules.add_dummy_prefix or settings.get("add_prefix_space") is False:
        prefix = "never"
    core = from_pieces(pieces, scores, kinds, prefix, _cleaning(rules), unigram=trainer.model_type == _UNIGRAM)
    core.add_tokens(
        [added_token(pieces[i], kind) for i, kind in enumerate(kinds) if kind in (Kind.UNKNOWN, Kind.CONTROL)]
    )
    # A user-defined piece is taken whole, and unlike an added token, it gives the text after it no leading space.
    whole = [
        pieces[i]
        for i, kind in enumerate(kinds)
        if kind == Kind.USER_DEFINED and (i not in added or SPACE in pieces[i])
    ]
    if whole:
        longest_first = "|".join(map(re.escape, sorted(whole, key=len, reverse=True)))
        split = pre_tokenizers.Split(Regex(longest_first), "isolated")
        core.pre_tokenizer = pre_tokenizers.Sequence([core.pre_tokenizer, split]) if prefix == "first" else split
        if trainer.model_type == _BPE:
            core.model.ignore_merges = True
    roles = {"bos_token": trainer.bos_id, "eos_token": trainer.eos_id, "unk_token": trainer.unk_id}
    named = {role: pieces[index] for role, index in roles.items() if index in range(len(pieces))}
    return core, named | {"add_bos_token": "bos_token" in named}  # as for Llama and Gemma


def _parse(raw: bytes) -> Any:
    from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

    try:
        SentencePieceProcessor().LoadFromSerializedProto(raw)  # which checks the pieces and the normalizer's table
        model = sentencepiece_model_pb2.ModelProto.FromString(raw)  # type: ignore[attr-defined]
    except Exception:
        model = None
    if model is None or not model.HasField("normalizer_spec"):  # that comes last
        raise ValueError("is cut short or damaged: it is neither a SentencePiece model nor a tiktoken file")
    if model.trainer_spec.model_type not in (_UNIGRAM, _BPE):
        raise ValueError("is a SentencePiece model of words or characters, and only BPE and unigram are read")
    if model.trainer_spec.treat_whitespace_as_suffix or not model.normalizer_spec.escape_whitespaces:
        raise ValueError(f"is a SentencePiece model that does not start its words with {SPACE}, which is not read")
    return model


def _cleaning(rules: Any) -> list[normalizers.Normalizer]:
    table = [normalizers.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
    spare_spaces = normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), "")
    return [*table, spare_spaces] if rules.remove_extra_whitespaces else [*table]


def _with_added(own: Mapping[int, str], added: Mapping[int, AddedToken]) -> list[str]:
    """Every id's text. An added token may replace a spare one, or leave a gap before it."""
    texts = {**own, **{index: token.content for index, token in added.items()}}
    if (skipped := max(texts) + 1 - len(texts)) > MAX_SKIPPED_IDS:
        raise ValueError(f"may be cut short: {skipped:,} ids have no token, and the limit is {MAX_SKIPPED_IDS:,}")
    return distinct([texts.get(index, "") for index in range(max(texts) + 1)])
