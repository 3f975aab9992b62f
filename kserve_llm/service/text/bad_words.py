"""From the words that a reply must not hold to the runs of tokens that the sampler bans."""

from collections.abc import Sequence
from typing import Any

from kserve_llm.errors import InvalidRequest, excerpt

_MAX_WORDS = 256
_MAX_TOKENS = 64  # in a word
_MAX_CHARACTERS = 1024


def bad_word_tokens(words: Sequence[str], tokenizer: Any, vocab_size: int) -> tuple[tuple[int, ...], ...]:
    """A word has other tokens after a space than at the start of a line, so each gives a run for both."""

    def encode(text: str) -> tuple[int, ...]:
        return tuple(tokenizer.encode(text, add_special_tokens=False, verbose=False))

    if len(words) > _MAX_WORDS:
        raise InvalidRequest(f"must hold at most {_MAX_WORDS} strings, got {len(words)}", field="bad_words")
    runs: dict[tuple[int, ...], None] = {}
    for given in words:
        word = given.lstrip(" ") or given
        if len(word) > _MAX_CHARACTERS or len(encode(word)) >= _MAX_TOKENS:
            problem = f"must hold strings of under {_MAX_TOKENS} tokens and at most {_MAX_CHARACTERS} characters"
            raise InvalidRequest(f"{problem}, got {excerpt(given)}", field="bad_words")
        # SentencePiece puts a space before a text, so the form without one is found only behind other text.
        line_break, on_a_line = encode("\n"), encode(f"\n{word}")
        bare = on_a_line[len(line_break) :] if on_a_line[: len(line_break)] == line_break else ()
        runs |= dict.fromkeys([encode(word), encode(f" {word}"), bare])
    # A tokenizer may know added tokens that the model lacks, and so cannot write.
    return tuple(run for run in runs if run and max(run) < vocab_size)
