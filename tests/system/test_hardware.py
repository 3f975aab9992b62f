"""Threads and memory follow the cgroup, and the defaults follow those."""

import logging
import os

import pytest
import torch
from transformers import AutoConfig

from kserve_llm.config import EngineConfig
from kserve_llm.errors import StartupError
from kserve_llm.runtime.sizing import Limits, choose_limits, divide_memory
from kserve_llm.system.hardware import cpu_count, free_memory

GI = 2**30
CPU, CUDA = torch.device("cpu"), torch.device("cuda")
V1 = "5:cpu,cpuacct:/pods/a\n4:memory:/pods/a\n0::/\n"
V2 = "0::/pods/a\n"


def machine(root, cgroup, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {"proc/self/cgroup": cgroup, "proc/meminfo": f"MemTotal: 1 kB\nMemAvailable:  {100 * 2**20} kB\n"}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}")
    return root


@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        (V2, {"pods/a/cpu.max": "400000 100000\n"}, 4),
        (V2, {"pods/a/cpu.max": "max 100000\n"}, 64),
        (V2, {"pods/a/cpu.max": "800000 100000\n", "pods/cpu.max": "250000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "50000 100000\n"}, 1),
        (V2, {"pods/a/cpu.max": "12800000 100000\n"}, 64),
        (V1, {"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        (V1, {"cpu/pods/a/cpu.cfs_quota_us": "-1\n", "cpu/pods/a/cpu.cfs_period_us": "100000\n"}, 64),
        ("", {}, 64),
    ],
)
def test_threads_follow_the_quota_and_the_affinity(tmp_path, monkeypatch, cgroup, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    assert cpu_count(machine(tmp_path, cgroup, files)) == expected


@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        (V2, {"pods/a/memory.max": "max\n"}, 100),
        (V2, {"pods/a/memory.max": "max\n", "pods/memory.max": 8 * GI, "pods/memory.current": GI}, 7),
        (
            "0::/\n",
            {"memory.max": 8 * GI, "memory.current": 5 * GI, "memory.stat": f"active_file {GI}\ninactive_file {GI}\n"},
            5,
        ),
        (V1, {"memory/pods/a/memory.limit_in_bytes": 2**63 - 4096}, 100),
        (
            V1,
            {
                "memory/memory.limit_in_bytes": 4 * GI,
                "memory/memory.usage_in_bytes": 3 * GI,
                "memory/memory.stat": f"total_inactive_file {2 * GI}\n",
            },
            3,
        ),
    ],
)
def test_free_memory_follows_the_limit_and_counts_cached_files(tmp_path, cgroup, files, expected):
    assert free_memory(machine(tmp_path, cgroup, files)) == expected * GI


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
