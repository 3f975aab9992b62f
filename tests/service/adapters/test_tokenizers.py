"""Adapters' own tokenizers, chat templates and end tokens, without a server."""

import asyncio
import gc
import json
import os
from pathlib import Path

import pytest

from kserve_llm.errors import InvalidRequest
from kserve_llm.service.request import AdapterRef, Chat, Message
from tests.support.adapters import CHATML, save_chatml_tokenizer
from tests.support.memory import held_bytes, long_words
from tests.support.tiny import BOS, CHAT_TEMPLATE, EOS, SECOND_EOS, tiny_tokenizer

CHAT = Chat(messages=[Message("user", "fox")])
TEMPLATE, SETTINGS, TOKENIZER = "chat_template.jinja", "tokenizer_config.json", "tokenizer.json"
LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


async def pipeline_of(store, *names):
    return (await store.resolve([AdapterRef(name) for name in names])).pipeline


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_bytes()) | changes))


def with_template(folder, template):
    (folder / TEMPLATE).write_text(template)
    return folder


async def test_a_copy_of_the_models_tokenizer_costs_nothing_however_it_was_saved(open_store, copy):
    store, tokenizer = await open_store(), tiny_tokenizer()
    tokenizer.pad_token = "<unk>"
    tokenizer(["a", "a fox"], padding=True, truncation=True, max_length=2)  # training leaves these in the file
    tokenizer.save_pretrained(folder := copy("trained"))
    copy("bare")
    assert json.loads((folder / TOKENIZER).read_text())["truncation"]
    assert await pipeline_of(store, "trained") is await pipeline_of(store, "bare") is store._tokenizers._model


async def test_the_tokenizer_the_template_and_the_end_tokens_go_together(open_store, copy):
    store = await open_store(chat_template="{{ messages }}")
    save_chatml_tokenizer(folder := copy())
    (folder / "generation_config.json").write_text('{"eos_token_id": [9], "temperature": 9}')
    pipeline, fox = await pipeline_of(store, "a"), tiny_tokenizer().encode("fox", add_special_tokens=False)
    ids = await pipeline.tokenize(CHAT)
    assert await pipeline.detokenize(ids) == "<s><|im_start|>user\nfox<|im_end|><|im_start|>assistant\n"
    assert (ids[:2], ids.count(7)) == ([BOS, 4], 1)
    assert await pipeline.tokenize("fox") == [BOS, *fox]
    assert pipeline.prompts.eos_token_ids == {EOS, SECOND_EOS, 7, 9}
    copy("bare")
    assert await pipeline_of(store, "a", "bare") is pipeline


async def test_an_adapters_tokenizer_keeps_none_of_the_words_that_it_has_read(open_store, copy):
    store = await open_store()
    save_chatml_tokenizer(copy())
    tokenizer, words = (await pipeline_of(store, "a")).prompts.tokenizer, long_words()
    before = held_bytes()
    for word in words:
        tokenizer.encode(word)
    assert held_bytes() - before < 8e6


async def test_the_operators_template_replaces_only_a_copy_of_the_models(open_store, copy):
    store = await open_store(chat_template="{{ messages[0].content }}!")
    with_template(copy("same"), CHAT_TEMPLATE.replace("\n", "\r\n"))
    with_template(copy("own"), "{{ bos_token }}{{ messages[0].content }}?")
    prompts = [(await pipeline_of(store, name)).prompts.encode(CHAT, None).text for name in ("same", "own")]
    assert prompts == ["fox!", "<s>fox?"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_files_as_editors_and_older_libraries_save_them(open_store, copy, encoding):
    store, folder = await open_store(), save_chatml_tokenizer(copy("old"))
    save_chatml_tokenizer(copy("new"))
    (folder / TEMPLATE).unlink()
    edit(folder / SETTINGS, chat_template=[{"name": "default", "template": CHATML}], eos_token=None, add_bos_token=True)
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "<|im_end|>"}}))
    for file in folder.glob("*.json"):
        file.write_text(file.read_text(), encoding, newline="\r\n")
    assert await pipeline_of(store, "old") is await pipeline_of(store, "new")


async def test_tokenizers_are_shared_and_their_number_is_bounded(open_store, copy):
    store = await open_store(max_adapter_tokenizers=1)
    for name in "abc":
        with_template(save_chatml_tokenizer(copy(name)), CHATML + name)
    edit(store._sources.directory.path / "c" / SETTINGS, eos_token="<|im_start|>")
    first, second = await asyncio.gather(pipeline_of(store, "a"), pipeline_of(store, "b"))
    assert first is not second
    assert first.constraints is second.constraints
    assert first.prompts.vocabulary is second.prompts.vocabulary
    file = first.constraints._tokenizer_file
    await pipeline_of(store, "c")
    assert os.path.exists(file)  # requests may still use it
    del first, second
    await asyncio.sleep(0)
    gc.collect()
    assert not os.path.exists(file)
    assert await (await pipeline_of(store, "a")).tokenize("<|im_end|>", False) == [7]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (LOOP, "too much time"),
        ("{{ 'a' * (messages[0].content | length * 10**9) }}", "too much memory"),
        ("{{ 'a' * (messages[0].content | length * 10**6) }}", "may write"),
    ],
)
async def test_a_template_that_runs_wild_fails_only_its_own_request(open_store, copy, code, message):
    store = await open_store()
    with_template(copy(), f"{{% if messages[0].content == 'wild' %}}{code}{{% endif %}}{CHAT_TEMPLATE}")
    pipeline, model = await pipeline_of(store, "a"), store._tokenizers._model
    with pytest.raises(InvalidRequest, match=f"^`messages` .*{message}"):
        await pipeline.tokenize(Chat(messages=[Message("user", "wild")]))
    assert await pipeline.tokenize(CHAT) == await model.tokenize(CHAT)


def write(name, text):
    return lambda folder: (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())


def link_out(folder):
    (folder / TEMPLATE).unlink()
    (folder / TEMPLATE).symlink_to(Path(__file__))


def enlarge(folder):
    layout = json.loads((folder / TOKENIZER).read_bytes())
    layout["model"]["vocab"]["far"] = 10**9
    edit(folder / TOKENIZER, **layout)


FAULTS = {
    "takes too much time": write(TEMPLATE, LOOP + CHAT_TEMPLATE),
    "invalid Jinja in line 2": write(TEMPLATE, "{{ messages }}\n{% if %}"),
    "must be Jinja that reads `messages`": write(TEMPLATE, "{{ .Prompt }}"),
    "at most 131072 characters": write(TEMPLATE, "messages" * 20000),
    "chat_template.jinja must be at most 1048576 bytes": write(TEMPLATE, "messages" * 200000),
    "chat_template.jinja is not UTF-8": write(TEMPLATE, "messages é".encode("latin-1")),
    "chat_template.jinja is a link that leads out": link_out,
    "tokenizer_config.json is not plain JSON": write(SETTINGS, '{"eos'),
    "tokenizer.json is not usable": write(TOKENIZER, '{"version": "1.0"'),
    "Git LFS pointer": write(TOKENIZER, "version https://git-lfs.github.com/spec/v1\n"),
    "1000000001 tokens.*another base model": enlarge,
    "eos_token, '<.im_end.>', is not in the tokenizer: save its": lambda folder: (folder / TOKENIZER).unlink(),
    "must be the text of one token": lambda folder: edit(folder / SETTINGS, eos_token=7),
    "invalid eos_token_id": write("generation_config.json", '{"eos_token_id": "7"}'),
    "end tokens must have ids from 0 to": write("generation_config.json", '{"eos_token_id": -1}'),
}


async def test_each_fault_is_named_and_works_once_mended(open_store, copy, root):
    store = await open_store()
    for number, (cause, damage) in enumerate(FAULTS.items()):
        damage(folder := save_chatml_tokenizer(copy(str(number))))
        with pytest.raises(InvalidRequest, match=f"^the adapter {number} cannot be served: .*{cause}") as refusal:
            await pipeline_of(store, str(number))
        assert str(root) not in str(refusal.value)
        for name in (TEMPLATE, "generation_config.json"):
            (folder / name).unlink(missing_ok=True)
        save_chatml_tokenizer(folder)
        assert 7 in (await pipeline_of(store, str(number))).prompts.eos_token_ids
