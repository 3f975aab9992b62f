import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from kserve_llm.service.text.detokenize import Detokenizer, StopStrings, describe
from kserve_llm.service.text.vocabulary import Vocabulary
from tests.support.server import SMOL
from tests.support.tiny import tiny_tokenizer

seeded = settings(derandomize=True, deadline=None, max_examples=300, database=None)
TEXTS = st.lists(st.sampled_from(["🦊", "鬱", "é", " ", "  ", "\n", "hello", " world", " .", "n't", "\u2028", "\0"]))


@pytest.fixture(scope="module", params=["sentencepiece", SMOL, "openai-community/gpt2"])
def pair(request):
    tokenizer = tiny_tokenizer() if request.param == "sentencepiece" else AutoTokenizer.from_pretrained(request.param)
    return tokenizer, Vocabulary(tokenizer, frozenset())


def decode(tokenizer, ids):
    return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


@seeded
@given(pieces=TEXTS, cut=st.integers(0, 30))
def test_a_reply_continues_its_prompt_wherever_the_prompt_ends(pair, pieces, cut):
    tokenizer, vocabulary = pair
    ids = tokenizer.encode("".join(pieces))
    detokenizer = Detokenizer(vocabulary, ids[:cut])
    tokens = describe(vocabulary, ids[:cut]) + [detokenizer.token(token, 0.0) for token in ids[cut:]]
    assert "".join(token.text for token in tokens if not token.special) == decode(tokenizer, ids)


def test_a_token_inside_a_character_has_its_own_bytes_and_no_text(pair):
    tokenizer, vocabulary = pair
    tokens = describe(vocabulary, tokenizer.encode("a🦊"))[len(tokenizer.encode("a")) :]
    assert [token.text for token in tokens] in (["", "", "🦊"], ["", "", "", "🦊"])
    assert b"".join(token.raw for token in tokens) == "🦊".encode()


def test_a_constrained_reply_owes_nothing_to_a_prompt_that_ends_inside_a_character(pair):
    tokenizer, vocabulary = pair
    ids = tokenizer.encode("a🦊{", add_special_tokens=False)
    assert Detokenizer(vocabulary, ids[:-2], verbatim=True).token(ids[-1], 0.0).text == "{"


def test_every_token_reads_as_the_tokenizer_reads_it(pair):
    tokenizer, vocabulary = pair
    first = tokenizer.encode("a", add_special_tokens=False)
    for token in set(range(0, len(tokenizer), 1 + len(tokenizer) // 4000)) - vocabulary.special:
        assert "a" + vocabulary.token(token, None).text == decode(tokenizer, [*first, token])
    assert vocabulary.raw(len(tokenizer) + 5) == b""


@seeded
@given(
    pieces=st.lists(st.text("abc", max_size=4), min_size=1, max_size=12),
    stops=st.lists(st.text("abc", min_size=1, max_size=5), min_size=1, max_size=3),
    keep=st.booleans(),
)
def test_text_is_cut_at_the_first_stop_string_however_it_is_split(pieces, stops, keep):
    whole = expected = "".join(pieces)
    for end in range(len(whole), 0, -1):
        if ending := [stop for stop in stops if whole[:end].endswith(stop)]:
            expected = whole[: end if keep else end - max(map(len, ending))]
    matcher, sent = StopStrings(stops, keep), ""
    for count, piece in enumerate(pieces, 1):
        if not matcher.matched:
            sent += matcher.feed(piece, True, count == len(pieces))
    assert (sent, matcher.matched in stops) == (expected, any(stop in whole for stop in stops))


def test_text_is_held_only_while_in_doubt_and_an_early_stop_is_plain_text():
    matcher = StopStrings(["END"], keep=False)
    assert [matcher.feed(piece, False, False) for piece in ("a E", "Nd", " END", " E")] == ["a ", "ENd", " END", " "]
    assert (matcher.feed("ND!", True, False), matcher.matched) == ("", "END")
