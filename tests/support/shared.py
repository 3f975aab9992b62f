"""Other people's specs and data, which are kept beside the repository and not in it."""

from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def shared_file(relative):
    path = ROOT.parent / "shared" / relative
    if not path.exists():
        pytest.skip(f"../shared/{relative} is absent")
    return path
