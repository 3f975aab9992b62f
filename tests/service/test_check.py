"""`kserve-llm check` says what loading then does."""

import shutil
import subprocess
import sys

import pytest

from kserve_llm.config import Config
from kserve_llm.engine.start import forecast
from kserve_llm.errors import StartupError
from kserve_llm.service.check import check
from tests.support.checkpoints.families import FAMILIES, save_family
from tests.support.runner import load
from tests.support.server import SMOL
from tests.support.shared import ROOT

QUICK = ("llama", "gemma2")
SAME = ("architecture", "task", "path", "device", "dtype", "max_model_len", "cache_bytes", "cache_tokens")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FAMILIES]
)
def test_a_forecast_is_what_loads(name, tmp_path):
    settings = {"model_id": str(save_family(tmp_path, name)), "device": "cpu", "kv_cache_size": "1Mi"}
    plan, info = forecast(Config(**settings).engine(), print), load(tmp_path, **settings).info
    assert [getattr(plan, field) for field in SAME] == [getattr(info, field) for field in SAME]
    assert plan.weight_bytes == pytest.approx(info.weight_bytes, rel=0.3)  # tiny matrices are padded


def test_a_config_and_a_tokenizer_are_enough(tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    whole, bare = (check(Config(model_id=str(each), kv_cache_size="1Mi")) for each in (tiny_model, tmp_path))
    assert "config.json" in bare.pop("note")
    assert (bare, whole["path"]) == (whole, "fused")
    with pytest.raises(StartupError, match="--chat_template must be"):
        check(Config(model_id=str(tmp_path), chat_template="{{ nothing }}"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ([SMOL], 0, ["LlamaForCausalLM", "fused", "256.5 MiB", "8,192 tokens", "format"]),
        (["openai-community/gpt2"], 0, ["transformers' own code", "1,024 tokens", "no chat template"]),
        (["sentence-transformers/all-MiniLM-L6-v2"], 0, ["text_embedding", "256 tokens"]),
        (["hf://google/flan-t5-small"], 0, ["text2text_generation", "path     fallback", "512 tokens"]),
        (["openai/whisper-tiny"], 1, ["would not start here", "not one from text to text"]),
        (["dslim/bert-base-NER"], 1, ["would not start here", "token_classification"]),
        ([SMOL, "--kv-cache-size=1000Ti"], 1, ["would not start here: --kv_cache_size is"]),
    ],
)
def test_the_command_downloads_no_weights(words, status, said, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    done = subprocess.run(
        [sys.executable, "-m", "kserve_llm", "check", *words], capture_output=True, text=True, cwd=ROOT
    )
    answer = done.stderr if status else done.stdout
    assert (done.returncode, [text for text in said if text in answer]) == (status, said), done.stdout + done.stderr
    assert "Fetching" not in done.stderr
    assert sum(file.lstat().st_size for file in tmp_path.rglob("*")) < 16 * 2**20
