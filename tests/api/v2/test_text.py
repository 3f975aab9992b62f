"""From tokens to text, with the tokens chosen by the test."""

import pytest

from tests.api.v2.kit import generate, joined, scripted, stream
from tests.support.tiny import BOS, EOS, SECOND_EOS


@pytest.fixture
def write(client, tokenizer):
    """Have the model write these pieces. Returns the events, once they are seen to agree with the whole reply."""

    def write(*pieces, **parameters):
        ids = [piece if isinstance(piece, int) else tokenizer.convert_tokens_to_ids(piece) for piece in pieces]
        parameters = {"max_tokens": len(ids), **scripted(ids), **parameters}
        events, whole = stream(client, **parameters), generate(client, details=True, **parameters)
        assert joined(events) == whole["text_output"]
        assert [event["token"] for event in events] == whole["details"]["logprobs"]
        assert [event["token"]["id"] for event in events] == ids[: len(events)]
        return events

    return write


def ending(events):
    return joined(events), events[-1]["details"]["finish_reason"], len(events)


def bytes_of(text):
    return [f"<0x{byte:02X}>" for byte in text.encode()]


def test_a_character_of_several_tokens_comes_whole(write):
    assert [event["text_output"] for event in write(*bytes_of("🦊鬱"))] == ["", "", "", "🦊", "", "", "鬱"]


def test_line_breaks_of_every_kind_stay_inside_their_event(write):
    assert joined(write(*bytes_of("\u2028\x85\r\n\n"))) == "\u2028\x85\r\n\n"


def test_the_space_after_the_prompt_survives(write):
    assert [event["text_output"] for event in write("▁world", "▁", "▁fox")] == [" world", " ", " fox"]


@pytest.mark.parametrize(("eos", "marker"), [(EOS, "</s>"), (SECOND_EOS, "<|end|>")])
def test_each_eos_ends_the_reply_and_stays_out_of_its_text(write, eos, marker):
    events = write("▁fox", eos, "▁one")
    assert ending(events) == (" fox", "eos_token", 2)
    assert (events[-1]["token"]["text"], events[-1]["token"]["special"]) == (marker, True)


def test_ignore_eos_ignores_all(write):
    assert ending(write(EOS, SECOND_EOS, "▁one", ignore_eos=True)) == (" one", "length", 3)
    assert joined(write(EOS, "▁one", ignore_eos=True, skip_special_tokens=False)) == "</s> one"


def test_min_tokens_holds_eos_off(client):
    details = generate(client, min_tokens=5, logit_bias={EOS: 100}, details=True)["details"]
    assert (details["generated_tokens"], details["finish_reason"]) == (6, "eos_token")


def test_a_stop_string_is_cut_inside_tokens(write):
    pieces = ("▁hello", "▁world", "▁fox")
    assert ending(write(*pieces, stop=["lo wo"])) == (" hel", "stop_sequence", 2)
    assert joined(write(*pieces, stop="lo wo", include_stop_str_in_output=True)) == " hello wo"


def test_the_start_of_a_stop_string_is_held_and_then_released(write):
    events = write("▁one", "▁two", "▁fox", "▁one", stop=[" one two three"])
    assert [event["text_output"] for event in events] == ["", "", " one two fox", " one"]
    assert ending(write("a", "▁one", "▁two", "▁three", "b", stop=[" one two three"])) == ("a", "stop_sequence", 4)


def test_a_stop_token_ends_the_reply(write, tokenizer):
    events = write("▁one", "▁two", "▁fox", stop_token_ids=[tokenizer.convert_tokens_to_ids("▁two")])
    assert ending(events)[1:] == ("stop_sequence", 2)


def test_the_prompt_has_one_bos(client):
    def prompt_ids(prompt, **parameters):
        tokens = generate(client, prompt, prompt_logprobs=0, **parameters)["details"]["prompt_logprobs"]
        return [token["id"] for token in tokens]

    assert prompt_ids("") == [BOS]
    assert prompt_ids("hello").count(BOS) == prompt_ids("<s>hello", add_special_tokens=False).count(BOS) == 1
