"""GGUF files from llama.cpp's own converter, which `.ci/install-tools slow` installs."""

import subprocess
import sys

import pytest

from tests.support.shared import ROOT

FOLDER = ROOT / ".tools/llama.cpp"
# It knows each family's real tokenizer by a hash, and the tiny one is of Llama's kind. Nothing else is changed.
_SCRIPT = """
import convert_hf_to_gguf as converter
find = converter.get_model_class
def with_llamas_tokenizer(*arguments, **options):
    model = find(*arguments, **options)
    model.set_vocab = model._set_vocab_llama_hf
    return model
converter.get_model_class = with_llamas_tokenizer
converter.main()
"""


def convert(folder, file, type="f32", *flags):
    """Write the tiny model in `folder` to `file`, and return that. It takes a process of its own, and some seconds."""
    if not (FOLDER / "convert_hf_to_gguf.py").exists():
        pytest.skip("llama.cpp's converter is not installed: see .ci/install-tools")
    command = [sys.executable, "-c", _SCRIPT, folder, "--outfile", file, "--outtype", type, *flags]
    done = subprocess.run(list(map(str, command)), cwd=FOLDER, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return file
