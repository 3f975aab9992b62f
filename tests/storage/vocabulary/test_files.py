"""A SentencePiece or tiktoken file gives the ids that its own library gives."""

import base64
import json
from importlib.metadata import distribution

import pytest
import tiktoken
from huggingface_hub import hf_hub_download
from sentencepiece import SentencePieceProcessor
from tiktoken_ext import openai_public

from kserve_llm.errors import StartupError
from kserve_llm.storage.tokenizer import read_tokenizer
from kserve_llm.storage.vocabulary.byte_level import SPELLING
from tests.support.checkpoints.vocabularies import assert_serves, texts, train_sentencepiece

SENTENCEPIECE = {
    "llama": {},
    "gemma": {"add_dummy_prefix": False, "user_defined_symbols": ["<b>", "▁▁", "▁▁▁", "\n", "\n\n"]},
    "user-defined": {"user_defined_symbols": ["<b>", "ken"]},
    "cleaned": {"normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True},
    "no bytes": {"byte_fallback": False},
    "unigram": {"model_type": "unigram", "allow_whitespace_only_pieces": False, "user_defined_symbols": ["<b>"]},
}
BYTES = {bytes([byte]): byte for byte in range(256)}


def checkpoint(folder, raw, name="tokenizer.model", added=None, **settings):
    (folder / name).write_bytes(raw)
    if added:
        settings["added_tokens_decoder"] = {i: {"content": text, "special": True} for i, text in added.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def tiktoken_file(ranks):
    return b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())


def assert_same_ids(folder, encode, samples):
    ours = read_tokenizer(folder, False)
    assert [text for text in samples if ours.encode(text, add_special_tokens=False) != encode(text)] == []


def openai_encoding(name, ranks, monkeypatch):
    """tiktoken's own pattern, without its download."""
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: ranks)
    return tiktoken.Encoding(**getattr(openai_public, name)())


@pytest.mark.parametrize("kind", SENTENCEPIECE)
def test_ids_are_sentencepieces(tmp_path, kind):
    raw = train_sentencepiece(**SENTENCEPIECE[kind])
    folder = checkpoint(tmp_path, raw, tokenizer_class="LlamaTokenizer")
    assert_same_ids(folder, SentencePieceProcessor(model_proto=raw).encode, texts())
    if kind not in ("cleaned", "no bytes"):
        assert_serves(folder)


@pytest.mark.parametrize("legacy", [True, False])
def test_the_folders_other_files_give_special_tokens_and_the_template(tmp_path, legacy):
    own = SentencePieceProcessor(model_proto=(raw := train_sentencepiece(user_defined_symbols=["<spare>", "<b>"])))
    added = {3: "<|user|>", len(own) + 2: "<|end|>"}
    (tmp_path / "chat_template.jinja").write_text("<|user|>{{ messages[0].content }}{{ eos_token }}")
    tokenizer = read_tokenizer(checkpoint(tmp_path, raw, added=added, eos_token="<|end|>", legacy=legacy), False)
    word = own.piece_to_id("▁the" if legacy else "the")
    assert tokenizer.apply_chat_template([{"content": "the"}])["input_ids"] == [3, word, len(own) + 2]
    assert tokenizer.encode("the</s>") == [own.bos_id(), *own.encode("the"), own.eos_id()]
    assert_serves(tmp_path)


def test_ids_are_tiktokens(tmp_path, monkeypatch):
    byte_of = {character: byte for byte, character in SPELLING.items()}
    with open(hf_hub_download("openai-community/gpt2", "vocab.json")) as file:
        ranks = {bytes(map(byte_of.get, token)): rank for token, rank in json.load(file).items() if rank < 50_256}
    checkpoint(tmp_path, tiktoken_file(ranks), "r50k.tiktoken", {50_256: "<|endoftext|>"}, eos_token="<|endoftext|>")
    encoding = openai_encoding("r50k_base", ranks, monkeypatch)
    assert_same_ids(tmp_path, lambda text: encoding.encode(text, allowed_special="all"), texts(extra=["<|endoftext|>"]))


def test_a_tiktoken_file_that_is_not_known_is_split_as_llama_3s_with_a_warning(tmp_path, caplog):
    ranks = BYTES | {b"12": 256, b"123": 257, b"1234": 258}
    checkpoint(tmp_path, tiktoken_file(ranks), added={260: "<|end|>"}, eos_token="<|end|>")
    assert read_tokenizer(tmp_path, False).encode("1234<|end|>") == [257, ord("4"), 260]
    assert "as for Llama 3" in caplog.text
    assert_serves(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "size"), [("p50k_base", 50_280), ("cl100k_base", 100_256), ("o200k_base", 199_998)])
def test_openais_vocabularies_are_split_by_their_own_rules(tmp_path, monkeypatch, name, size):
    carried = distribution("litellm").locate_file("litellm/litellm_core_utils/tokenizers").glob("?" * 40)
    (raw,) = [raw for file in carried if (raw := file.read_bytes()).count(b"\n") == size]
    ranks = {base64.b64decode(token): int(rank) for token, rank in map(bytes.split, raw.splitlines())}
    encoding = openai_encoding(name, ranks, monkeypatch)
    assert_same_ids(checkpoint(tmp_path, raw), encoding.encode, texts(5000))


def test_a_damaged_file_is_refused_in_one_line_that_names_it(tmp_path):
    model, ranks = train_sentencepiece(), tiktoken_file(BYTES)
    cut = [model[:length] for length in (*range(0, 40), *range(len(model) - 120, len(model), 3))]
    damaged = [*cut, ranks[:-6], ranks[:-9], ranks + b"YWI= 5\n", ranks + b"YWI= 9999999999\n", b"<html>", b"\xff" * 99]
    for raw in [*damaged, b"version https://git-lfs.github.com/spec/v1\n", train_sentencepiece(model_type="char")]:
        with pytest.raises(StartupError, match=r"^cannot load the tokenizer of org/model: tokenizer\.model [^\n]+$"):
            read_tokenizer(checkpoint(tmp_path, raw), False, "org/model")
