"""An `ImageReader` for a tiny Qwen3-VL, without its engine."""

from types import SimpleNamespace

import pytest

from kserve_llm.config import Config
from kserve_llm.service.images.marks import image_mark
from kserve_llm.service.images.reader import ImageReader
from tests.support.images import save_seeing_model


@pytest.fixture(scope="session")
def seeing_model(tmp_path_factory):
    return save_seeing_model(tmp_path_factory.mktemp("seeing"), "qwen3_vl")


@pytest.fixture
def read(seeing_model):
    """The images of some URLs, under some settings."""

    async def read(*urls, detail=None, **settings):
        reader = ImageReader(Config(**settings), SimpleNamespace(folder=seeing_model, image_tokens=600))
        _, images = await reader.read(["".join(image_mark(url, detail) for url in urls)])
        return images

    return read
