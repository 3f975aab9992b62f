"""Fixtures that every area shares. Nothing here imports the web stack, which a GPU machine may lack."""

import functools
import gc
import os
import socket
import ssl
from pathlib import Path

import pytest

pytest_plugins = ["tests.support.servers"]

# Tests run several engines on few cores, where spinning threads would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# The tests start dozens of processes, and each would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # or importing litellm fetches it
# Every new HTTP client would read all the root certificates, which takes longer than most requests.
ssl.create_default_context = functools.cache(ssl.create_default_context)
gc.set_threshold(50_000)  # at the default of 700, importing the large libraries sets off many full collections


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` must not import the other tests."""
    if config.option.markexpr == "gpu" and "gpu" not in collection_path.relative_to(Path(__file__).parent).parts:
        return True
    return None


def worker_group(item):
    """Under `--dist loadgroup`, one worker runs all that use a server, or else a whole file, so none starts twice."""
    if {"tiny_server", "full_server", "bare_server", "guarded_server"} & set(item.fixturenames):
        return "tiny"
    return "smol" if "smol_server" in item.fixturenames else f"{item.path.parent.name}.{item.path.stem}"


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            item.add_marker(pytest.mark.xdist_group(worker_group(item)))
    yield
    items.sort(key=lambda item: item.get_closest_marker("ends_server") is not None)


def pytest_collection_finish():
    gc.freeze()  # later collections skip all that the imports made


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports leaks at exit


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support.tiny import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def only_loopback(monkeypatch):
    """Some clients look a model up on the hub, whatever URL they were given."""
    resolve = socket.getaddrinfo

    def resolve_loopback(host, *args, **kwargs):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            raise socket.gaierror(f"tests reach only loopback, not {host}")
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture(scope="session")
def adapter(tiny_model, tmp_path_factory):
    """Of rank 4 on every linear layer of the tiny model. Tests copy it, and never change it."""
    from tests.support.adapters import save_adapter

    return save_adapter(tiny_model, tmp_path_factory.mktemp("adapter"))


@pytest.fixture(scope="session")
def kits(tmp_path_factory):
    from tests.support.text.grammars import Kit

    return {markers: Kit(tmp_path_factory.mktemp(markers), markers) for markers in ("text", "added", "special")}


@pytest.fixture(scope="session")
def kit(kits):
    return kits["text"]
