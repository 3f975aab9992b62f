import pytest

from tests.support.text.grammars import Kit
from tests.support.tiny import EOS


@pytest.fixture(scope="session")
def format_kits(tmp_path_factory):
    """With one end token, since the tiny tokenizer's second is one of Harmony's markers."""
    return {markers: Kit(tmp_path_factory.mktemp(markers), markers, {EOS}) for markers in ("text", "added", "special")}


@pytest.fixture(params=["text", "special"])
def format_kit(request, format_kits, name):
    """The markers of the format `name` are spelled out, or are tokens."""
    if request.param == "text" and "deepseek" in name:  # SentencePiece cannot spell the ▁ in theirs
        return format_kits["added"]
    return format_kits[request.param]
