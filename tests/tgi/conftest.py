import socket

import pytest

from tests.support.adapters import save_adapter
from tests.support.server import serve


@pytest.fixture(scope="session")
def tgi_server(tiny_model, tmp_path_factory):
    adapters = tmp_path_factory.mktemp("adapters")
    save_adapter(tiny_model, adapters / "tuned", spread=0.3)
    flags = ["--kv_cache_size=64Mi", "--adapter_dir", adapters, "--logits_processors=tests/tgi/failing.py:Failing"]
    with serve(tiny_model, *flags) as server:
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
