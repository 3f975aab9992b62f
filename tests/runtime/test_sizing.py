"""The limits and the cache's size follow the model, the device and its memory."""

import logging

import pytest
import torch
from transformers import AutoConfig

from kserve_llm.config import EngineConfig
from kserve_llm.errors import StartupError
from kserve_llm.runtime.sizing import Limits, choose_limits, divide_memory

GI = 2**30
CPU, CUDA = torch.device("cpu"), torch.device("cuda")


def test_limits_come_from_the_model_and_the_device():
    def limits(model_type="llama", device=CPU, model=None, **settings):
        return choose_limits(EngineConfig(**settings), AutoConfig.for_model(model_type, **model or {}), device)

    assert limits() == (2048, 64, 512)
    assert limits(device=CUDA) == (2048, 256, 8192)
    assert limits(max_num_seqs=1000) == (2048, 1000, 1000)
    assert limits(max_num_batched_tokens=8) == (2048, 8, 8)
    assert limits("gpt2").max_model_len == 1024
    assert limits("bloom", max_model_len=5000).max_model_len == 5000
    yarn = {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}}
    assert limits(model=yarn).max_model_len == 8192
    dynamic = {"rope_scaling": {"type": "dynamic", "factor": 4.0}}
    with pytest.raises(StartupError, match="at most the model's 2048 tokens, got 2049"):
        limits(model=dynamic, max_model_len=2049)


def test_memory_is_divided(caplog):
    def divide(spare, device=CPU, **settings):
        return divide_memory(EngineConfig(**settings), Limits(8192, 64, 512), spare, 2**16, device)  # 1 MiB a block

    assert divide(8 * GI) == (4096, 8192, 0)
    assert divide(8 * GI, CUDA) == (8192 - 256, 8192, 0)
    assert divide(1000 * GI).blocks == 64 * 512
    assert divide(10 * GI, enable_adapter_routes=True) == (4096, 8192, 2 * GI)
    with caplog.at_level(logging.WARNING):
        assert divide(8 * GI, kv_cache_size="64Mi") == (64, 1024, 0)
    assert "The context is 1024 tokens, not the model's 8192" in caplog.text
    assert divide(8 * GI, kv_cache_size="64Mi", max_model_len=8192) == (64, 8192, 0)
    for spare, settings, message in [
        (GI, {"kv_cache_size": "2Gi"}, "--kv_cache_size is 2.0 GiB, but only 1.0 GiB is free"),
        (GI, {"kv_cache_size": 100}, "at least 1048576 bytes"),
        (GI, {"enable_adapter_routes": True, "adapter_memory": "1Gi"}, "no memory is left .* and adapters"),
    ]:
        with pytest.raises(StartupError, match=message):
            divide(spare, **settings)
