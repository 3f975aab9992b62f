import pytest

from tests.support.adapters import save_adapter


@pytest.fixture(scope="session")
def adapter(tiny_model, tmp_path_factory):
    """Of rank 4 on every linear layer of the tiny model. Tests copy it, and never change it."""
    return save_adapter(tiny_model, tmp_path_factory.mktemp("adapter"))
