"""On a GPU: a tiny model of each family against transformers, in graphs and across a cache hit."""

import pytest

from tests.support.family_checks import DISTINCT, runs_in_graphs

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("family", DISTINCT)
def test_a_family_runs_in_graphs(tmp_path, family):
    runs_in_graphs(tmp_path, family)
