"""Threads and memory follow the cgroup."""

import os

import pytest

from kserve_llm.system.hardware import cpu_count, free_memory

GI = 2**30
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
