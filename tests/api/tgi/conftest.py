import pytest

from tests.support.adapters import save_adapter
from tests.support.server import serve


@pytest.fixture(scope="session")
def tgi_server(tiny_model, tmp_path_factory):
    adapters = tmp_path_factory.mktemp("adapters")
    save_adapter(tiny_model, adapters / "tuned", spread=0.3)
    flags = ["--kv_cache_size=64Mi", "--adapter_dir", adapters, "--logits_processors=tests/api/tgi/failing.py:Failing"]
    with serve(tiny_model, *flags) as server:
        yield server
