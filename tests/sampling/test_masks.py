import random
import re
import threading

import llguidance
import outlines
import pytest

from kserve_llm.errors import GenerationFailed, InvalidRequest
from kserve_llm.sampling import grammar
from kserve_llm.service.request import Tool
from kserve_llm.service.text.formats.plan import Stage
from kserve_llm.types import GrammarSpec
from tests.support.memory import held_bytes, long_words
from tests.support.text.grammars import ENDS, MARKERS, Kit, allowed
from tests.support.tiny import EOS


@pytest.mark.parametrize(
    "pattern", [r"\d{3}-\w+", r"^(yes|no)$", r"a/b\.c", r"(?i)ab+", r"[^a]{2}\n", "a\nb", "é+ 🦊", r"x.*?y", ""]
)
def test_a_regex_matches_the_whole_reply(kit, pattern):
    spec, rng = kit.spec("regex", pattern), random.Random(0)
    replies = [kit.text(tokens) for _ in range(20) if (tokens := kit.wander(spec, rng)) is not None]
    assert replies
    assert all(re.fullmatch(pattern, reply, re.ASCII) for reply in replies)


def test_choices_are_taken_literally(kit):
    choices = ["a", "ab", "a.b|c", "", " x ", "\\d", "1/2", "é\n\t#&~-", '"', "</s>", "<a>", "\0"]
    spec, rng = kit.spec("choice", choices), random.Random(0)
    assert {kit.text(kit.wander(spec, rng)) for _ in range(300)} == set(choices)


def test_outlines_arithmetic_grammar_ends_on_an_expression(kit):
    spec = kit.spec("lark", "\ufeff" + outlines.grammars.arithmetic.replace("\n", "\r\n"))
    assert kit.accepts(spec, "(1 + 2) * -3")
    assert not kit.accepts(spec, "(1 + 2")


@pytest.mark.parametrize(
    ("kind", "value", "reason"),
    [
        ("regex", "(", "unclosed group"),
        ("regex", r"(a)\1", "backreferences"),
        ("regex", 5, "must be a string"),
        ("regex", "\ud800", "malformed"),
        ("choice", [], "at least one string"),
        ("choice", ["a", 1], "at least one string"),
        ("lark", "start: missing", "missing"),
        ("lark", "", "cannot be enforced"),
        ("lark", '{"grammars": [{"lark_grammar": "start: /a/"}]}', "cannot be enforced"),
        ("lark", 'start: a "b"\na[max_tokens=2]: /[a-z]{40}/', "`max_tokens`"),
        ("lark", "start: a\na[capture, temperature=0.5]: /a/", "`temperature`"),
        ("lark", 'start: %json {"x-guidance": {"lenient": true}, "not": {}}', "not"),
    ],
)
def test_refusals(kit, kind, value, reason):
    for plan in (None, kit.plan(stage=Stage.THOUGHT)):
        with pytest.raises(InvalidRequest, match="`grammar`") as caught:
            kit.spec(kind, value, plan)
        assert reason in caught.value.message


def test_every_eos_is_allowed_only_where_the_text_is_complete(kit):
    guide = kit.guide("json_object")
    for token in kit.spell('{"a":"b"}'):
        assert not ENDS & set(allowed(guide.masks([])[0]))
        guide.accept(token)
    assert set(allowed(guide.masks([])[0])) == ENDS


def test_an_eos_that_is_ordinary_text_cannot_end_a_string(kit, tmp_path):
    letter = kit.id("q")
    guide = Kit(tmp_path, eos={EOS, letter}).guide("json", {"type": "string"})
    guide.accept(kit.id('"'))
    assert kit.id("p") in allowed(guide.masks([])[0])
    assert letter not in allowed(guide.masks([])[0])


def test_a_grammar_that_needs_eos_in_its_middle_fails(kit):
    guide = kit.guide("lark", f'start: "a" <[{EOS}]> "b"')
    guide.accept(kit.id("a"))
    with pytest.raises(GenerationFailed):
        guide.masks([])


def test_a_forbidden_token_fails_and_never_looks_like_an_end(kit):
    guide = kit.guide("regex", "a+")
    for step in (lambda: guide.accept(kit.id("b")), lambda: guide.masks([]), guide.forced):
        with pytest.raises(GenerationFailed):
            step()


@pytest.mark.parametrize("extra", [-40, 100])
def test_masks_are_as_wide_as_the_logits(kit, tmp_path, extra):
    size = len(kit.tokenizer) + extra
    masks = Kit(tmp_path, vocab_size=size).guide("regex", ".*").masks([])
    assert (masks.shape, masks.dtype) == ((1, -(-size // 32)), "int32")
    assert max(allowed(masks[0])) < len(kit.tokenizer)


def test_a_token_that_the_model_lacks_is_never_drafted(kit, tmp_path):
    size = len(kit.tokenizer)
    guide = Kit(tmp_path, "special", vocab_size=size).guide("lark", f'start: "c" <[{size + 2}]> "d"')
    assert [token < size for token in guide.forced()] == [True]


@pytest.mark.parametrize("speculating", [False, True])
def test_a_long_forced_text_is_refused_since_each_of_its_masks_is_slow(kit, speculating):
    with pytest.raises(InvalidRequest, match="forces more than 4096"):
        kit.spec("regex", "c{5000}")
    guide = kit.guide("regex", "[ab]c{5000}")
    guide.accept(kit.id("a"))
    with pytest.raises(GenerationFailed, match="forces more than 4096"):
        guide.forced() if speculating else guide.masks([])


def test_forced_tokens(kit):
    guide = kit.guide("regex", r"hello world is \d")
    assert kit.text(guide.forced()).startswith("hello world")
    assert kit.guide("regex", "a|b").forced() == []


@pytest.mark.parametrize("markers", ["text", "special"])
def test_drafts_give_the_masks_of_single_steps_and_change_nothing(kits, markers):
    kit, rng = kits[markers], random.Random(0)
    plan = kit.plan(tools=[Tool("f", parameters={"type": "object"})])
    for spec in (kit.spec("json", {}), kit.spec(plan=plan)):
        replies = list(filter(None, [kit.wander(spec, rng, MARKERS, limit=120) for _ in range(25)]))
        assert len(replies) >= 5
        for tokens in replies:
            plain, drafting, expected = kit.grammars.compile(spec).result(), kit.grammars.compile(spec).result(), []
            for token in tokens:
                expected.append(plain.masks([])[0].tolist())
                plain.accept(token)
            expected.append(plain.masks([])[0].tolist())
            for at, token in enumerate(tokens):
                draft = tokens[at : at + rng.randrange(6)]
                refused = rng.choice([EOS, kit.id("<unk>")])
                drafting.forced()
                assert drafting.masks([*draft, refused, token]).tolist() == expected[at : at + len(draft) + 1]
                drafting.masks([rng.randrange(len(kit.tokenizer)) for _ in range(3)])
                drafting.accept(token)


def test_other_sequences_cannot_use_up_a_grammar(kit, monkeypatch):
    limits = llguidance.LLParserLimits
    monkeypatch.setattr(llguidance, "LLParserLimits", lambda **rest: limits(max_lexer_states=400, **rest))
    spec, rng = kit.spec("regex", "[xy]*x[xy]{30}"), random.Random(0)

    def write(guide, count):
        for _ in range(count):
            guide.masks([])
            guide.accept(kit.id(rng.choice("xy")))

    neighbour = kit.grammars.compile(spec).result()
    write(neighbour, 10)
    with pytest.raises(GenerationFailed, match="too many states"):
        write(kit.grammars.compile(spec).result(), 2000)
    write(neighbour, 10)
    write(kit.grammars.compile(spec).result(), 10)


def test_a_grammar_compiles_once_and_a_slow_one_holds_up_no_other(tmp_path, monkeypatch):
    kit, release, compiled, new_matcher = Kit(tmp_path), threading.Event(), [], grammar.new_matcher
    slow, quick = GrammarSpec('start: "slow"'), GrammarSpec('start: "quick"')

    def held(vocabulary, source, **options):
        compiled.append(source)
        assert source != slow.source or release.wait(120)
        return new_matcher(vocabulary, source, **options)

    monkeypatch.setattr(grammar, "new_matcher", held)
    monkeypatch.setattr(grammar, "_CACHED_BYTES", 3 * grammar._BYTES_A_GRAMMAR)
    waiting = [kit.grammars.compile(slow) for _ in range(40)]
    assert kit.accepts(quick, "quick")
    assert not any(future.done() for future in waiting)
    release.set()
    assert len({id(future.result()) for future in waiting}) == 40
    assert compiled.count(slow.source) == 1
    assert kit.accepts(GrammarSpec('start: "third"'), "third")
    assert kit.accepts(slow, "slow")
    assert compiled.count(slow.source) == 2


def write_letters(kit, guide, count, rng):
    """The masks on the way."""
    masks = []
    for _ in range(count):
        masks.append(guide.masks([])[0].tolist())
        guide.accept(kit.id(rng.choice("abcdeiou")))
    return masks


def test_the_cache_counts_what_lexers_gain_with_use(tmp_path, monkeypatch):
    kit, most = Kit(tmp_path), 8 * 2**20
    monkeypatch.setattr(grammar, "_CACHED_BYTES", most)
    monkeypatch.setattr(grammar, "_MEASURED_EVERY", 0)
    for count in range(20, 28):
        write_letters(kit, kit.guide("regex", f"[a-z ]*[aeiou][a-z ]{{{count}}}x"), 100, random.Random(count))
    sizes = [each.result().nbytes for each in kit.grammars._cache.values()]
    assert (sum(sizes) <= most, 0 < len(sizes) < 8, min(sizes) > 2**20) == (True, True, True)


def test_the_cache_counts_text_that_is_forced_in_the_middle_of_a_reply(tmp_path, monkeypatch):
    kit, most = Kit(tmp_path), 8 * 2**20
    monkeypatch.setattr(grammar, "_CACHED_BYTES", most)
    kit.guide("regex", "loaded")
    before = held_bytes()
    for number in range(25):
        write_letters(kit, guide := kit.guide("regex", f"[a-z]x{{3900}}{number}"), 1, random.Random(0))
        assert guide.forced()
    assert held_bytes() - before < 2 * most


def test_the_vocabulary_keeps_none_of_the_words_that_grammars_force(tmp_path):
    vocabulary, words = Kit(tmp_path).grammars.vocabulary(), long_words()
    before = held_bytes()
    for word in words:
        vocabulary.tokenize_str(word)
    assert held_bytes() - before < 8e6


@pytest.mark.parametrize("slow", [False, True])
def test_a_lexer_that_has_grown_is_replaced_under_its_sequences(tmp_path, monkeypatch, slow):
    kit = Kit(tmp_path)
    spec = kit.spec("regex", "[a-z ]*[aeiou][a-z ]{20}x")
    expected = write_letters(kit, kit.grammars.compile(spec, "another").result(), 60, random.Random(0))
    monkeypatch.setattr(grammar, "_MOST_GROWTH", 2**18)
    monkeypatch.setattr(grammar, "_MEASURED_EVERY", 0)
    monkeypatch.setattr(grammar.Lane, "is_slow", slow)
    guide, sibling, rng = kit.grammars.compile(spec).result(), kit.grammars.compile(spec).result(), random.Random(0)
    first, masks = guide._origin, write_letters(kit, guide, 30, rng)
    write_letters(kit, sibling, 60, random.Random(1))
    assert masks + write_letters(kit, guide, 30, rng) == expected
    assert guide._origin is not first
