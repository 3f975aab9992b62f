import pytest


@pytest.fixture(scope="session")
def kits(tmp_path_factory):
    from tests.constraints.kit import Kit

    return {markers: Kit(tmp_path_factory.mktemp(markers), markers) for markers in ("text", "added", "special")}


@pytest.fixture(scope="session")
def kit(kits):
    return kits["text"]
