import pytest
import torch


@pytest.fixture(autouse=True)
def needs_a_gpu(request):
    """Among the other tests these skip. Asked for by their mark, they must not pass where nothing ran."""
    if request.node.get_closest_marker("gpu") and not torch.cuda.is_available():
        (pytest.fail if request.config.option.markexpr == "gpu" else pytest.skip)("needs a CUDA device")
