"""Settings as people write them."""

import pytest

from kserve_llm.config import Config, parse_size
from kserve_llm.errors import StartupError


def test_sizes_read_as_kubernetes_writes_them():
    assert [parse_size(size) for size in (5, "512Mi", "1.5GiB", "2G", " 4 kb")] == [
        5,
        2**29,
        3 * 2**29,
        2 * 10**9,
        4000,
    ]
    with pytest.raises(StartupError, match="--kv_cache_size must be a size"):
        Config(kv_cache_size="lots")
