"""Quantized weights on the pretend GPU: which matmul serves them, graphs and memory."""

import pytest
import torch

from kserve_llm.config import EngineConfig
from kserve_llm.models.ranks import Rank
from kserve_llm.runtime.loader import Loader
from tests.gpu import quantized_checks as checks
from tests.gpu.checks import unchecked
from tests.support.checkpoints.grouped import KINDS, random_grouped
from tests.support.pretend import pretend_gpu

pytest.importorskip("triton")
pytestmark = pytest.mark.pretend


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def unchecked_layers(monkeypatch):
    monkeypatch.setattr("kserve_llm.kernels.check.compare", lambda *_: None)


@pytest.mark.parametrize(
    ("kind", "inputs", "layer"),
    [
        ("fp8-blocks", 200, "Fp8Linear"),
        slow("fp8-rows", 200, "Fp8Linear"),
        slow("act-order", 1024, "TritonGroupedLinear"),
        slow("q6_k", 300, "TritonGroupedLinear"),
    ],
)
def test_a_layer_passes_its_check_and_replays(kind, inputs, layer):
    with pretend_gpu():
        checks.passes_its_check_and_replays("cuda", "float16", kind, 16, inputs, layer)


@pytest.mark.filterwarnings("ignore:All-NaN slice")
@pytest.mark.parametrize("kind", ["fp8-rows", "fp8-blocks"])
def test_torchs_fp8_matmul_rounds_each_token_by_itself(kind, unchecked_layers):
    with pretend_gpu():
        checks.torchs_fp8_matmul_rounds_each_token_by_itself("cuda", "float16", kind, 32, 300)


def test_a_failing_fp8_matmul_gives_way_to_tritons():
    with pretend_gpu():
        checks.a_failing_fp8_matmul_gives_way_to_tritons("cuda")


@pytest.mark.parametrize(
    ("capability", "settings", "served"),
    [
        ((8, 0), ["bfloat16"], []),
        ((8, 9), ["bfloat16"], ["fp8-rows"]),
        ((9, 0), ["float16"], ["fp8-rows", "fp8-blocks"]),
        ((10, 0), ["bfloat16"], ["fp8-rows"]),
        ((9, 0), ["float32"], []),
        ((9, 0), ["bfloat16", True], []),
    ],
)
def test_what_torchs_fp8_matmul_serves(capability, settings, served, unchecked_layers):
    weights = {kind: random_grouped(kind, 16, 384) for kind in ("int8-rows", "fp8-rows", "fp8-blocks")}
    weights["odd outputs"] = random_grouped("fp8-rows", 24, 384)
    weights["cut inside a block"] = weights["fp8-blocks"].split(slice(None), slice(192, 384))
    with pretend_gpu(capability=capability):
        kernels = unchecked("cuda", *settings)
        layers = {kind: kernels.linear(weight) for kind, weight in weights.items()}
    assert [kind for kind, layer in layers.items() if type(layer).__name__ == "Fp8Linear"] == served


@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_stays_packed_and_states_its_scratch(kind, unchecked_layers):
    weight = random_grouped(kind, 128, 1024)
    with pretend_gpu(runs_kernels=False) as gpu:
        layer = unchecked("cuda", "float16").linear(weight)
        slack = 8 * 512  # the allocator rounds each tensor up
        assert gpu.allocated - slack < layer.nbytes <= min(gpu.allocated, 1.07 * weight.nbytes)
        x, out = (torch.empty(301, width, dtype=torch.float16, device="cuda") for width in (1024, 128))
        torch.cuda.reset_peak_memory_stats()
        with gpu.watch():  # which allows no wait
            for rows in (1, 64, 301):
                layer(x[:rows], out[:rows])
        stated = layer.scratch_bytes(301, torch.float16)
        assert stated / 2 < gpu.peak - gpu.allocated < stated + slack


def test_the_loader_leaves_room_for_the_scratch(tiny_model, unchecked_layers, monkeypatch):
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 8, "max_model_len": 32}
    config = EngineConfig(model_id=str(tiny_model), device="cuda", dtype="float16", quantize="fp8", **sizes)
    monkeypatch.setattr("torch.testing.assert_close", lambda *_, **__: None)
    with pretend_gpu(runs_kernels=False):
        loader = Loader(config, Rank(), print)
        network, spare = loader.read_network(), []
        for row_bytes in (0, 0, 2**20):  # the first step leaves the decoder's buffers behind
            stated = "kserve_llm.kernels.cuda.fp8.Fp8Linear.scratch_bytes"
            monkeypatch.setattr(stated, lambda _, rows, dtype, row_bytes=row_bytes: rows * row_bytes)
            spare.append(loader._spare_after_a_step(network, None))
    assert spare[1] - spare[2] == pytest.approx(8 * 2**20, rel=0.01)
