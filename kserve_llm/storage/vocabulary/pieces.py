"""SentencePiece's BPE, which has no merges: it joins whichever neighbours make the piece with the best score."""

from collections.abc import Sequence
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


def from_pieces(pieces: Sequence[str], scores: Sequence[float], kinds: Sequence[int], prefix: Prefix) -> Tokenizer:
    """The control and user-defined tokens are for the caller to add."""
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    unknown = pieces[kinds.index(Kind.UNKNOWN)] if Kind.UNKNOWN in kinds else None
    merges = _merges({piece: scores[index] for piece, index in vocabulary.items() if kinds[index] == Kind.NORMAL})
    core = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=Kind.BYTE in kinds))
    if prefix == "first":
        core.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, "first", split=False)
    else:
        before = [normalizers.Prepend(SPACE)] if prefix == "always" else []
        core.normalizer = normalizers.Sequence([*before, normalizers.Replace(" ", SPACE)])
    strip = [] if prefix == "never" else [decoders.Strip(" ", left=1)]
    core.decoder = decoders.Sequence([decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip])
    return core


def added_token(text: str, kind: int, normalized: bool = False, rstrip: bool = False) -> AddedToken:
    return AddedToken(text, special=kind != Kind.USER_DEFINED, normalized=normalized, rstrip=rstrip)


def _merges(scores: dict[str, float]) -> list[tuple[str, str]]:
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
