"""A stand-in has a real file's header and length, and little else of it."""

import os

import pytest
from safetensors import safe_open

from kserve_llm.models.weights.gguf.config import read_config
from kserve_llm.storage.gguf import read_header
from kserve_llm.storage.hollow import save_hollow
from tests.service.adapters.hub import mock_hub
from tests.support.checkpoints.families import save_family
from tests.support.checkpoints.gguf_files import Source


@pytest.fixture
def hollow(tmp_path, monkeypatch, only_loopback):
    """From a file to its stand-in, by way of a hub."""

    def of(file):
        (folder := tmp_path / "hub/org/model/main").mkdir(parents=True)
        os.link(file, folder / file.name)
        with mock_hub(tmp_path / "hub") as hub:
            template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
            monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
            save_hollow("org/model", None, file.name, copy := tmp_path / "copy" / file.name)
        assert copy.stat().st_size == file.stat().st_size
        return copy

    return of


def test_safetensors(hollow, tmp_path):
    file = tmp_path / "model/model.safetensors"
    save_family(file.parent, "llama", intermediate_size=4096)
    with safe_open(file, "pt") as whole, safe_open(copy := hollow(file), "pt") as stand_in:
        assert stand_in.keys() == whole.keys()
    assert not any(copy.read_bytes()[2**18 :])
    assert file.stat().st_size > 2**20


def test_gguf_keeps_the_tensors_that_are_settings(hollow, tmp_path):
    Source(save_family(tmp_path / "source", "llama3")).write(file := tmp_path / "model.gguf", "Q8_0")
    copy = hollow(file)
    assert "rope_freqs.weight" in read_header(copy).tensors
    assert read_header(copy, vocabulary=True).metadata == read_header(file, vocabulary=True).metadata
    assert read_config(copy).to_dict() == read_config(file).to_dict()
