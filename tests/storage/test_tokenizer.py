"""Token ids are those of the checkpoint's own files."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from kserve_llm.errors import StartupError
from kserve_llm.storage.tokenizer import read_tokenizer, tokenizer_eos_ids
from tests.support.memory import held_bytes, long_words
from tests.support.server import SMOL
from tests.support.tiny import EOS, tiny_tokenizer

OWN_CODE = """
from transformers import PreTrainedTokenizerFast

class Own(PreTrainedTokenizerFast):
    pass
"""


def copy_files(model, folder, *names):
    for name in ("config.json", "tokenizer_config.json", *names):
        shutil.copyfile(hf_hub_download(model, name), folder / name)
    return folder


def test_digits_are_split_as_tokenizer_json_says(tmp_path):
    own = Tokenizer.from_file(str(copy_files(SMOL, tmp_path, "tokenizer.json") / "tokenizer.json"))
    assert read_tokenizer(tmp_path, False).encode("x\n\n1.") == own.encode("x\n\n1.").ids


@pytest.mark.parametrize("files", [["tokenizer.json"], ["vocab.json", "merges.txt"]])
def test_an_old_checkpoint_gets_its_special_tokens_from_its_class(tmp_path, files):
    tokenizer = read_tokenizer(copy_files("openai-community/gpt2", tmp_path, *files), False)
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.encode("Hello world")) == (
        50256,
        50256,
        [15496, 995],
    )


def test_a_tokenizer_with_its_own_code_runs_only_when_trusted(tmp_path, tiny_model):
    tiny_tokenizer().save_pretrained(tmp_path)
    shutil.copy(Path(tiny_model, "config.json"), tmp_path)
    (tmp_path / "own.py").write_text(OWN_CODE)
    settings = json.loads((file := tmp_path / "tokenizer_config.json").read_text())
    file.write_text(json.dumps(settings | {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}))
    assert [type(read_tokenizer(tmp_path, trusted)).__name__ == "Own" for trusted in (False, True)] == [False, True]


def test_settings_left_from_training_are_off_before_any_thread_encodes(tmp_path):
    saved = tiny_tokenizer()
    saved.backend_tokenizer.enable_truncation(3)
    saved.save_pretrained(tmp_path)
    assert read_tokenizer(tmp_path, False).backend_tokenizer.truncation is None
    assert tokenizer_eos_ids(tmp_path, False) == {EOS}


@pytest.mark.parametrize("model", [SMOL, "google/flan-t5-small"])  # BPE and Unigram
def test_a_tokenizer_keeps_none_of_the_words_that_it_has_read(tmp_path, model):
    tokenizer, words = read_tokenizer(copy_files(model, tmp_path, "tokenizer.json"), False), long_words()
    before = held_bytes()
    for word in words:
        tokenizer.encode(word)
    assert held_bytes() - before < 8e6


def test_a_folder_without_a_tokenizer_is_refused_by_name(tmp_path):
    with pytest.raises(StartupError, match="org/model"):
        read_tokenizer(tmp_path, False, "org/model")
    assert tokenizer_eos_ids(tmp_path, False) == frozenset()
