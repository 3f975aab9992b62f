"""Fixtures that every area shares. Nothing here imports the web stack, which a GPU machine may lack."""

import os
import socket
from pathlib import Path

import pytest

from tests.support.server import SMOL, serve

# Tests run several engines on few cores, where spinning threads would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` must not import the other tests."""
    if config.option.markexpr == "gpu" and "gpu" not in collection_path.relative_to(Path(__file__).parent).parts:
        return True
    return None


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support.tiny import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_server(tiny_model):
    with serve(tiny_model, "--kv_cache_size", "64Mi") as server:
        yield server


@pytest.fixture(scope="session")
def smol_server():
    with serve(SMOL, "--kv_cache_size", "1Gi", name="smol") as server:
        yield server


@pytest.fixture
def only_loopback(monkeypatch):
    """Some clients look a model up on the hub, whatever URL they were given."""
    resolve = socket.getaddrinfo

    def resolve_loopback(host, *args, **kwargs):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            raise socket.gaierror(f"tests reach only loopback, not {host}")
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture(scope="session")
def adapter(tiny_model, tmp_path_factory):
    """Of rank 4 on every linear layer of the tiny model. Tests copy it, and never change it."""
    from tests.support.adapters import save_adapter

    return save_adapter(tiny_model, tmp_path_factory.mktemp("adapter"))


@pytest.fixture(scope="session")
def kits(tmp_path_factory):
    from tests.support.grammars import Kit

    return {markers: Kit(tmp_path_factory.mktemp(markers), markers) for markers in ("text", "added", "special")}


@pytest.fixture(scope="session")
def kit(kits):
    return kits["text"]
