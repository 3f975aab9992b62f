"""SentencePiece's models, from their pieces and scores."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Literal

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

SPACE = "▁"
# Where a space is put before the text: `always` is after each added token too.
Prefix = Literal["never", "first", "always"]


class Kind(IntEnum):
    """A token's type. GGUF took these numbers from SentencePiece."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def from_pieces(
    pieces: Sequence[str],
    scores: Sequence[float],
    kinds: Sequence[int],
    prefix: Prefix,
    cleaning: Sequence[normalizers.Normalizer] = (),
    unigram: bool = False,
    merges: list[tuple[str, str]] | None = None,
) -> Tokenizer:
    """The control and user-defined tokens are for the caller to add."""
    unknown, has_bytes = kinds.index(Kind.UNKNOWN) if Kind.UNKNOWN in kinds else None, Kind.BYTE in kinds
    if unigram:
        core = Tokenizer(models.Unigram(list(zip(pieces, scores, strict=True)), unknown, has_bytes))
    else:
        ids = {piece: index for index, piece in enumerate(pieces)}
        if merges is None:
            merges = merges_by_score({piece: scores[at] for piece, at in ids.items() if kinds[at] == Kind.NORMAL})
        name = None if unknown is None else pieces[unknown]
        core = Tokenizer(models.BPE(ids, merges, unk_token=name, fuse_unk=True, byte_fallback=has_bytes))
    before = [normalizers.Prepend(SPACE)] if prefix == "always" else []
    core.normalizer = normalizers.Sequence([*cleaning, *before, normalizers.Replace(" ", SPACE)])
    if prefix == "first":
        core.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, "first", split=False)
    strip = [] if prefix == "never" else [decoders.Strip(" ", left=1)]
    core.decoder = decoders.Sequence([decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip])
    return core


def added_token(text: str, kind: int, normalized: bool = False, rstrip: bool = False) -> AddedToken:
    return AddedToken(text, special=kind != Kind.USER_DEFINED, normalized=normalized, rstrip=rstrip)


def merges_by_score(scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """SentencePiece and tiktoken have no merges: they join whichever neighbours make the best token."""
    if len(set(scores.values())) == 1:  # a converter had no scores, and the ids are in their order
        scores = {piece: -rank for rank, piece in enumerate(scores)}
    # Of equal scores SentencePiece takes the leftmost, so a run of spaces grows from its start.
    ranked = sorted(
        (-score, -cut, piece)
        for piece, score in scores.items()
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    )
    return [(piece[:-cut], piece[-cut:]) for _, cut, piece in ranked]


def distinct(tokens: list[str]) -> list[str]:
    """tokenizers needs a text of its own for every id, so one that is empty or repeated gets a placeholder."""
    first = {token: index for index, token in reversed(list(enumerate(tokens)))}
    return [token if token and first[token] == index else f"[PAD{index}]" for index, token in enumerate(tokens)]
