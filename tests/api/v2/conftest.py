import pytest

from tests.api.v2.kit import PLUGINS, connect
from tests.support.server import serve


@pytest.fixture(scope="session")
def v2_server(tiny_model):
    with serve(tiny_model, "--kv-cache-size=64Mi", "--model_alias", "org/alias", *PLUGINS) as server:
        yield server


@pytest.fixture
def client(v2_server):
    with connect(v2_server) as client:
        yield client


@pytest.fixture(scope="session")
def tokenizer():
    from tests.support.tiny import tiny_tokenizer

    return tiny_tokenizer()
