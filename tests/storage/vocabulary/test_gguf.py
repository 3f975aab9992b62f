"""The tokenizer in a GGUF file gives the ids of the checkpoint that it was converted from."""

import json
from unicodedata import is_normalized

import gguf
import pytest
from huggingface_hub import hf_hub_download
from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2
from tokenizers import Tokenizer
from transformers import GemmaTokenizer, GPT2Tokenizer, Qwen2Tokenizer, Qwen3_5Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter

from kserve_llm.errors import StartupError
from kserve_llm.service.text.formats.choose import choose_format
from kserve_llm.storage.tokenizer import read_tokenizer, tokenizer_eos_ids
from kserve_llm.storage.vocabulary.byte_level import RULES, SPELLING, Rule, byte_level
from kserve_llm.storage.vocabulary.pieces import merges_by_score
from tests.support.checkpoints import converter
from tests.support.checkpoints.vocabularies import assert_serves, texts, train_sentencepiece
from tests.support.server import SMOL

NORMAL, CONTROL, USER_DEFINED, UNUSED = 1, 3, 4, 5
BYTES = [SPELLING[byte] for byte in range(256)]


def write(path, architecture="llama", template=None, **metadata):
    writer = gguf.GGUFWriter(path := path / "model.gguf", architecture)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(f"tokenizer.ggml.{key}", value, gguf.GGUFValueType.get_type(value))
    if template:
        writer.add_chat_template(template)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def bytes_and(added):
    """Metadata for a vocabulary of the bytes, `ab`, and from id 257 these tokens with their types."""
    tokens, kinds = [*BYTES, "ab", *added], [NORMAL] * 257 + [*added.values()]
    return {"model": "gpt2", "pre": "qwen2", "tokens": tokens, "token_type": kinds, "merges": ["a b"]}


def from_sentencepiece(raw, controls=()):
    """As llama.cpp's converter writes it, with plain spaces in user-defined tokens."""
    own = sentencepiece_model_pb2.ModelProto.FromString(raw).pieces
    tokens = [one.piece.replace("▁", " ") if one.type == USER_DEFINED else one.piece for one in own]
    scores, kinds = [one.score for one in own], [int(one.type) for one in own]
    more = len(controls)
    return {
        "model": "llama",
        "tokens": [*tokens, *controls],
        "scores": scores + [-1000.0] * more,
        "token_type": kinds + [CONTROL] * more,
    }


def test_ids_are_those_of_smollm2s_tokenizer_json(tmp_path):
    own = Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json"))
    model, added = json.loads(own.to_str())["model"], own.get_added_tokens_decoder()
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    kinds = [CONTROL if index in added else NORMAL for index in range(len(tokens))]
    merges = [*map(" ".join, model["merges"])]
    file = write(tmp_path, model="gpt2", pre="smollm", tokens=tokens, token_type=kinds, merges=merges, eos_token_id=2)
    ours = read_tokenizer(file, False)
    assert [
        text for text in ["x\n\n1", *texts(1000, ["<|im_end|>"])] if ours.encode(text) != own.encode(text).ids
    ] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma-4", "qwen2", "qwen35", "llama-bpe", "llama-spm", "phi-3", "starcoder"])
def test_a_published_vocabulary_gives_the_ids_that_llama_cpp_recorded(name):
    """Texts that are not in NFC are left out: Qwen's own tokenizer composes them first, and llama.cpp does not."""
    if not (file := converter.FOLDER / f"models/ggml-vocab-{name}.gguf").exists():
        pytest.skip("llama.cpp's vocabularies are not installed: see .ci/install-tools")
    mark = "\n__ggml_vocab_test__\n"
    samples = file.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(mark).split(mark)
    recorded = [[*map(int, line.split())] for line in file.with_suffix(".gguf.out").read_text().splitlines()]
    expected = {text: ids for text, ids in zip(samples, recorded, strict=True) if is_normalized("NFC", text)}
    assert len(expected) > 40
    assert read_tokenizer(file, False)([*expected], add_special_tokens=False).input_ids == [*expected.values()]


@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("gpt-2", lambda: GPT2Tokenizer().backend_tokenizer),
        ("qwen2", lambda: Qwen2Tokenizer().backend_tokenizer),
        ("qwen35", lambda: Qwen3_5Tokenizer().backend_tokenizer),
        ("llama-bpe", lambda: byte_level([], [], Rule((TikTokenConverter().pattern,)))),
    ],
)
def test_a_rule_splits_as_its_family_does_in_transformers(name, own):
    def words(core):
        normalize = core.normalizer.normalize_str if core.normalizer else str
        return [core.pre_tokenizer.pre_tokenize_str(normalize(text)) for text in texts()]

    assert words(byte_level([], [], RULES[name])) == words(own())


def test_deepseeks_rule_keeps_numbers_ideographs_and_punctuation_apart():
    core, text = byte_level([], [], RULES["deepseek-v3"]), "a.b 12345中文かなx {[y]} ~z!?\n"
    words = [text[start:stop] for _, (start, stop) in core.pre_tokenizer.pre_tokenize_str(text)]
    assert words == ["a", ".b", " ", "123", "45", "中文かな", "x", " {[", "y", "]}", " ~", "z", "!?\n"]


@pytest.mark.parametrize("family", ["llama", "gemma"])
def test_ids_are_those_of_the_sentencepiece_model(tmp_path, family):
    like_gemma = {"add_dummy_prefix": False, "user_defined_symbols": ["<b>", "▁▁", "▁▁▁", "\n", "\n\n"]}
    raw = train_sentencepiece(**like_gemma if family == "gemma" else {})
    file = write(tmp_path, **from_sentencepiece(raw), add_space_prefix=False if family == "gemma" else None)
    ours, own = read_tokenizer(file, False), SentencePieceProcessor(model_proto=raw, add_bos=True)
    assert [text for text in texts() if ours.encode(text) != own.encode(text)] == []
    assert_serves(file)


def test_gemma4s_ids_follow_its_merges_and_not_its_scores(tmp_path):
    stated = from_sentencepiece(train_sentencepiece(add_dummy_prefix=False), ["<turn|>"])
    ids = {token: index for index, token in enumerate(stated["tokens"])}
    merges = merges_by_score({token: -len(token) - index % 7 for token, index in ids.items() if "<" not in token})
    own = GemmaTokenizer(ids, merges).backend_tokenizer
    stated |= {"model": "gemma4", "merges": [*map(" ".join, merges)], "add_space_prefix": False, "bos_token_id": 1}
    file = write(tmp_path, "gemma4", **stated, eos_token_id=2)
    ours, plain = read_tokenizer(file, False), [text for text in texts() if "<" not in text]
    assert [text for text in plain if ours.encode(text) != [1, *own.encode(text, add_special_tokens=False).ids]] == []
    assert tokenizer_eos_ids(file, False) == {2, ids["<turn|>"]}


@pytest.mark.parametrize(
    ("architecture", "marker", "text", "pieces"),
    [
        ("llama", "<|user|>", "the", ["▁the"]),
        ("llama", "[INST]", " the", ["▁the"]),
        ("llama", "[INST]", "the", ["the"]),
        ("phi3", "<|user|>", "\nthe", ["▁the"]),
    ],
)
def test_the_space_after_a_marker_is_as_the_family_has_it(tmp_path, architecture, marker, text, pieces):
    file = write(tmp_path, architecture, **from_sentencepiece(train_sentencepiece(), [marker]))
    tokenizer = read_tokenizer(file, False)
    assert tokenizer.convert_ids_to_tokens(tokenizer.encode(marker + text)) == ["<s>", marker, *pieces]


def test_special_tokens_and_named_templates(tmp_path):
    added = {"<s>": CONTROL, "</s>": CONTROL, "<tool_call>": USER_DEFINED, "<think>": USER_DEFINED, "[PAD261]": UNUSED}
    templates = {"default": "{{ bos_token }}{{ messages[0].content }}", "tool_use": "<tool_call>{{ eos_token }}"}
    named = [{"name": name, "template": template} for name, template in templates.items()]
    ids = {"bos_token_id": 257, "eos_token_id": 258, "padding_token_id": ord("a"), "add_bos_token": True}
    tokenizer = read_tokenizer(file := write(tmp_path, template=named, **bytes_and(added), **ids), False)
    assert (tokenizer.chat_template, len(tokenizer)) == (templates, 261)
    assert tokenizer.apply_chat_template([{"content": "ab"}])["input_ids"] == tokenizer.encode("ab") == [257, 256]
    assert tokenizer.decode(tokenizer.encode("<think></s>"), skip_special_tokens=True) == "<think>"
    assert_serves(file)
    reply_format = choose_format(None, tokenizer, "hermes")
    assert reply_format.thinking.open == "<think>"
    assert "('<tool_call>', 259)" in repr(reply_format.markers)


def test_a_turn_ends_on_tokens_that_the_file_does_not_name(tmp_path):
    added = dict.fromkeys(["<eos>", "<eom>", "<end_of_turn>", "<|end|>", "<start_of_turn>"], CONTROL)
    ids = {"eos_token_id": 257, "eom_token_id": 258, "eot_token_id": -1}
    assert tokenizer_eos_ids(write(tmp_path, **bytes_and(added), **ids), False) == {257, 258, 259, 260}
    harmony = dict.fromkeys(["<|end|>", "<|return|>", "<|call|>"], CONTROL)
    assert tokenizer_eos_ids(write(tmp_path, **bytes_and(harmony), eos_token_id=258), False) == {258, 259}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"pre": "novel"}, "'novel', not one of gpt-2"),
        ({"pre": None}, "names no splitting rule"),
        ({"model": "rwkv"}, "'rwkv', and only"),
        ({"tokens": None}, "tokenizer.ggml.tokens"),
        ({"merges": [1]}, "tokenizer.ggml.merges"),
        ({"merges": ["ab ab"]}, "merge 'ab ab'"),
        ({"token_type": [1]}, "1 entries for 257 tokens"),
        ({"eos_token_id": "2"}, "eos_token_id must be"),
    ],
)
def test_metadata_that_is_damaged_or_unknown_is_refused_by_name(tmp_path, change, words):
    with pytest.raises(StartupError, match=rf"model\.gguf: .*{words}"):
        read_tokenizer(write(tmp_path, **bytes_and({}) | change), False)
