import pytest


@pytest.fixture(scope="session")
def tgi_server(full_server):
    return full_server
