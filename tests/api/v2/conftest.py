import pytest

from tests.api.v2.kit import connect


@pytest.fixture(scope="session")
def v2_server(tiny_server):
    return tiny_server


@pytest.fixture
def client(v2_server):
    with connect(v2_server) as client:
        yield client


@pytest.fixture(scope="session")
def tokenizer():
    from tests.support.tiny import tiny_tokenizer

    return tiny_tokenizer()
