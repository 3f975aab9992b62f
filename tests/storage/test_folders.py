"""A folder that is not a model yet, or not at all."""

import shutil

import pytest

from kserve_llm.config import EngineConfig
from kserve_llm.errors import StartupError
from kserve_llm.storage.model import fetch_model, is_on_its_way


@pytest.mark.parametrize(
    ("place", "flag"), [(".", "--lora_modules NAME=/"), ("sql", "--adapter_dir"), ("sql/2", "--adapter_dir")]
)
def test_a_folder_of_adapters_is_told_which_flag_takes_it(adapter, tmp_path, place, flag):
    shutil.copytree(adapter, tmp_path / place, dirs_exist_ok=True)
    with pytest.raises(StartupError, match=f"holds (a )?LoRA adapter.*base model.*{flag}"):
        fetch_model(EngineConfig(model_id=str(tmp_path)))


def test_a_model_beside_an_adapters_config_is_a_model(tiny_model, adapter, tmp_path):
    for folder in (adapter, tiny_model):
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    assert fetch_model(EngineConfig(model_id=str(tmp_path))) == tmp_path


def test_no_message_has_the_secrets_of_an_address():
    config = EngineConfig(model_id="https://user:hunter2@host.example/a@b/model.zip?signature=hunter2")
    assert config.shown_source == "https://host.example/a@b/model.zip"


def test_only_a_sidecars_link_is_waited_for(tmp_path, monkeypatch):
    link = tmp_path / "models"
    configs = [EngineConfig(model_dir=str(link)), EngineConfig(model_id=f"{link}/a.gguf"), EngineConfig(model_id="a/b")]
    assert [*map(is_on_its_way, configs)] == [False, False, False]
    monkeypatch.setenv("MODEL_INIT_MODE", "async")
    assert [*map(is_on_its_way, configs)] == [True, True, False]
    link.symlink_to(tmp_path / "unreadable")  # then the start fails, and says why
    assert [*map(is_on_its_way, configs)] == [False, False, False]
