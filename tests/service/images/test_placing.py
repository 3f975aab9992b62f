"""Where an image's tokens stand in a prompt."""

import random
from types import SimpleNamespace

import pytest

from kserve_llm.errors import InvalidRequest
from kserve_llm.service.images.marks import MARK
from kserve_llm.service.request import Chat, Message, ToolCall
from kserve_llm.storage.images.processors import read_image_processor
from tests.support.images import Jobs, chat_of, picture, save_seeing_model
from tests.support.shared import shared_file
from tests.support.tiny import CHAT_TEMPLATE

WIDE, TALL = (chat_of([each]).messages[0].content for each in (picture(40, 24), picture(16, 32)))
PAD = "<|image_pad|>"


def jobs_for(folder, **settings):
    info = SimpleNamespace(
        folder=folder, image_tokens=99, eos_token_ids=frozenset(), vocab_size=999, max_model_len=9999
    )
    return Jobs(info, **settings)


@pytest.fixture(scope="module")
def jobs(seeing_model):
    return jobs_for(seeing_model)


def test_a_placeholder_in_text_takes_no_image(jobs):
    encoded = jobs.encode(Chat(messages=[Message("system", PAD), Message("user", f"{PAD}{WIDE}{PAD}{TALL}{PAD}")]))
    pad = jobs.prompts.tokenizer.convert_tokens_to_ids(PAD)
    system, *places = (index for index, token in enumerate(encoded.ids) if token == pad)
    assert [list(image.places) for image in encoded.images] == [places[:15], places[15:]]
    assert (system, len(places), [image.columns for image in encoded.images]) == (2, 23, [5, 2])


def test_truncation_drops_whole_images_and_never_a_part_of_one(jobs):
    whole, counts = jobs.encode(prompt := f"{WIDE}hello{TALL}world"), []
    for keep in range(2, len(whole.ids) + 1):
        try:
            images = jobs.encode(prompt, keep).images
        except InvalidRequest:
            continue
        counts.append(len(images))
        for kept, image in zip(images[::-1], whole.images[::-1], strict=False):
            assert (kept.digest, [at + len(whole.ids) - keep for at in kept.places]) == (image.digest, [*image.places])
    assert sorted(counts) == counts
    assert (set(counts), len(whole.ids) - 1 - len(counts)) == ({0, 1, 2}, 14 + 7)


def test_a_template_that_does_not_write_an_image_is_refused(seeing_model):
    with pytest.raises(InvalidRequest, match="the chat template does not write"):
        jobs_for(seeing_model, chat_template=CHAT_TEMPLATE).encode(chat_of([picture()]))


def test_a_templates_error_does_not_give_the_mark_away(seeing_model):
    template = "{{ raise_exception(messages | string) if 'image' in messages | string }}" + CHAT_TEMPLATE
    with pytest.raises(InvalidRequest, match="refused by the chat template") as refusal:
        jobs_for(seeing_model, chat_template=template).encode(chat_of([picture()]))
    assert MARK not in str(refusal.value)


def test_qwens_own_template_takes_a_tools_image(seeing_model):
    jobs = jobs_for(seeing_model, chat_template=str(shared_file("data/templates/qwen3_5_think.jinja")))
    call = Message("assistant", tool_calls=[ToolCall("a", "look", "{}")])
    encoded = jobs.encode(
        Chat(messages=[Message("user", f"{WIDE}hello"), call, Message("tool", TALL, tool_call_id="a")])
    )
    assert [len(image.places) for image in encoded.images] == [15, 8]
    assert f"user\n<|vision_start|>{PAD * 15}<|vision_end|>hello<|im_end|>" in encoded.text
    assert f"<|vision_start|>{PAD * 8}<|vision_end|>" in encoded.text.partition("<|im_start|>assistant")[2]


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_the_tokens_that_are_counted_from_a_size_are_those_of_the_pixels(tmp_path, family):
    processor, generator = read_image_processor(save_seeing_model(tmp_path, family)), random.Random(0)
    for _ in range(60):
        width, height = (generator.choice([1, 2, 23, 24, 25, generator.randint(1, 200)]) for _ in "wh")
        most = generator.choice([9, 20, 50, 2048])
        pixels, layout = (
            processor.pixels(picture(width, height), most)["pixel_values"],
            processor.layout(width, height, most),
        )
        assert layout.tokens == (pixels.shape[1] * 9 if family == "idefics3" else len(pixels) // 4)
        assert layout.tokens == layout.text.count(processor.placeholder)
