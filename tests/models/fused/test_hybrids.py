"""Models with recurrent layers: adapters, quantized weights, 16-bit types, odd shapes and refusals."""

import contextlib
import logging
import re

import pytest

from benchmarks import architectures
from kserve_llm.config import EngineConfig
from kserve_llm.errors import StartupError
from kserve_llm.models.ranks import Rank
from kserve_llm.runtime.loader import Loader
from tests.gpu import recurrent_checks
from tests.models.fused.test_experts import PROMPTS, assert_close_by_default, assert_matches, assert_sized, slow
from tests.support.adapters import install, peft_model, save_adapter
from tests.support.checkpoints.families import save_family
from tests.support.checkpoints.quantized import save_quantized
from tests.support.runner import largest_error, load, reference_logprobs, runner_logprobs

MIXERS = r".*\.(self_attn|linear_attn|conv|mamba)\.\w*proj\w*"


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        ("qwen3-next", 1),
        *(slow(family, ranks) for family in ("qwen3.5", "lfm2", "granite4-moe") for ranks in (1, 2)),
        slow("qwen3-next", 2),
    ],
)
def test_an_adapter_reaches_every_projection_of_its_own_sequences(tmp_path, family, ranks, monkeypatch):
    # peft refuses Mamba's out_proj, which its fused kernels would skip. They are not in use here.
    monkeypatch.setattr("peft.tuners.tuners_utils._check_lora_target_modules_mamba", lambda *_: None)
    folder = save_family(tmp_path / "model", family)
    adapter = save_adapter(folder, tmp_path / "adapter", target_modules=MIXERS, use_dora=True, spread=0.04)
    adapted, plain = (reference_logprobs(each, PROMPTS) for each in (peft_model(folder, adapter), folder))
    assert largest_error(adapted, plain) > 0.1
    with contextlib.closing(load(folder, enable_adapter_routes=True, tensor_parallel_size=ranks)) as runner:
        ours = runner_logprobs(runner, PROMPTS, adapters=[install(runner, adapter), None, None])
    assert largest_error(ours, [adapted[0], *plain[1:]]) < 5e-4


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        slow("qwen3.5", "w4a16"),
        slow("qwen3-next", "w8a8"),
        ("lfm2", "awq"),
        slow("granite4", "gptq-ordered"),
        slow("granite4", "fp8-blocks"),
    ],
)
def test_quantized_checkpoints(tmp_path, family, kind):
    small, wide = save_quantized(tmp_path, kind, family, **{"num_experts": 0} if family == "qwen3-next" else {})
    assert_sized(small, assert_matches(small, wide))
    assert_close_by_default(small, wide, 0.05)


@pytest.mark.slow
@pytest.mark.parametrize(("quantize", "error"), [("int8", 0.02), ("int4", 0.15)])
@pytest.mark.parametrize("family", ["qwen3.5", "qwen3-next", "lfm2", "granite4"])
def test_the_flag_quantizes_them(tmp_path, family, quantize, error):
    folder = save_family(tmp_path, family, initializer_range=0.05)
    assert_close_by_default(folder, folder, error, quantize=quantize)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3.5", "lfm2", "granite4"])
@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_bfloat16_is_as_close_as_transformers(kernels, family):
    recurrent_checks.half_precision_is_as_close_as_transformers("cpu", family, kernels=kernels)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["linear_attention", "full_attention"])
def test_all_layers_may_be_of_one_kind(tmp_path, kind):
    settings = {"layer_types": [kind] * 3, "position_embedding_type": "rope", "use_cache": False}
    folder = save_family(tmp_path, "granite4", **settings)
    recurrent_checks.assert_replies_as_transformers(folder, "cpu")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"linear_num_key_heads": 1, "linear_num_value_heads": 3}, "does not divide the model's recurrent heads, 3"),
        ({"linear_num_key_heads": 3}, "neither divides the model's recurrent key heads, 3,"),
    ],
)
def test_ranks_must_divide_the_heads(tmp_path, settings, message):
    config = EngineConfig(model_id=save_family(tmp_path, "qwen3.5", **settings), device="cpu")
    with pytest.raises(StartupError, match=message):
        Loader(config, Rank(0, 2), print)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"time_step_limit": (0.0, 1.0)}, "time_step_limit"), ({"hidden_act": "gelu_new"}, "layers is gelu_new")],
)
def test_what_the_kernels_lack_is_left_to_transformers(tmp_path, caplog, settings, reason):
    with caplog.at_level(logging.INFO, "kserve_llm"):
        assert load(save_family(tmp_path, "granite4", **settings)).info.path == "fallback"
    assert reason in caplog.text


@pytest.mark.slow
def test_the_benchmark_of_architectures_runs(monkeypatch, capsys):
    monkeypatch.setattr(architectures, "measure_limits", lambda: (1.0, 1.0))
    architectures.main(["--toy"])
    printed = capsys.readouterr().out
    *ratios, gemma = map(float, re.findall(r"([\d.]+) times", printed))
    assert (len(re.findall(r"\d+% of the limit", printed)), len(ratios)) == (4, 4)
    assert gemma >= 4  # it counts tokens, and times nothing
