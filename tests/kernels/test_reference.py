"""The plain torch kernels."""

from unittest import mock

import pytest
import torch

from kserve_llm.kernels import check as trials
from kserve_llm.kernels import reference
from kserve_llm.kernels.base import AttentionSpec


@pytest.mark.parametrize("window", [None, 9])
def test_the_reference_attends_in_pieces_of_bounded_size(window, monkeypatch):
    kernels, spec = reference.Kernels(torch.device("cpu"), torch.float32), AttentionSpec(0.2, window)
    whole = trials.attention(kernels, spec)
    monkeypatch.setattr(reference, "_SCORES_AT_ONCE", 2000)
    with mock.patch.object(reference, "_attend", wraps=reference._attend) as attend:
        torch.testing.assert_close(trials.attention(kernels, spec), whole)
    assert max(call.args[0].shape[:2].numel() * len(call.args[1]) for call in attend.call_args_list) <= 2000
