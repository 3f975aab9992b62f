"""Which kernels load, and what is said when the fast ones cannot."""

import logging
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kserve_llm.errors import StartupError
from kserve_llm.kernels import select
from kserve_llm.kernels.cpu.backend import CpuKernels
from kserve_llm.kernels.cpu.native import Op
from kserve_llm.kernels.weight import FORMATS, Format
from tests.kernels.cpu.kit import NATIVE, load

pytestmark = pytest.mark.skipif(not NATIVE, reason="no C++ kernels")
PLAINEST = "neon" if "neon" in NATIVE else "avx2"


def test_auto_takes_the_best_that_the_processor_has(caplog):
    kernels = select.select_kernels("auto", torch.device("cpu"), torch.bfloat16)
    assert (kernels.name, kernels.dtype, kernels.activation_dtype) == (NATIVE[0], torch.bfloat16, torch.float32)
    assert kernels.batch_invariant
    assert kernels.captures
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_new_format_on_an_existing_layout_passes_the_start_up_check(monkeypatch):
    def three_levels(floats):
        scales = floats.abs().amax(dim=1).float()
        return (floats / scales[:, None]).round().to(torch.int8), scales

    monkeypatch.setitem(FORMATS, "ternary", Format("int8", 1.0, 1, 4, three_levels))
    assert select.select_kernels("auto", torch.device("cpu"), torch.bfloat16).name == NATIVE[0]


@pytest.mark.parametrize(
    ("features", "tried", "reason"),
    [
        ("fp asimd crc32 atomics asimdrdm asimddp sve svei8mm svebf16 i8mm bf16", ["i8mm", "neon"], "was not built"),
        ("fp asimd crc32 atomics asimdrdm asimddp i8mm", ["neon"], "was not built"),
        ("fp asimd crc32 atomics asimdrdm asimddp", ["neon"], "was not built"),
        ("fp asimd crc32", ["neon"], "does not report asimddp, atomics"),
    ],
)
def test_an_arm_processor_is_offered_what_its_features_allow(features, tried, reason, monkeypatch, tmp_path, caplog):
    (tmp_path / "cpuinfo").write_text(f"processor\t: 0\nBogoMIPS\t: 50.00\nFeatures\t: {features}\n")
    monkeypatch.setattr(select, "_CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(select.platform, "machine", lambda: "aarch64")
    not_built(monkeypatch, tmp_path)
    select.select_kernels("auto", torch.device("cpu"), torch.bfloat16)
    assert re.findall(r"THE (\w+) KERNELS ARE OFF", caplog.text) == tried
    assert reason in caplog.messages[-1]


def old_processor(patch, folder):
    (folder / "cpuinfo").write_text("processor\t: 0\nflags\t\t: fpu sse2 avx f16c asimd atomics\n")
    patch.setattr(select, "_CPU_INFO", folder / "cpuinfo")


def other_system(patch, folder):
    patch.setattr(select, "_CPU_INFO", folder / "absent")


def not_built(patch, folder):
    patch.setattr(select, "_FOLDER", folder)


def damaged(patch, folder):
    not_built(patch, folder)
    (folder / f"_{PLAINEST}.abi3.so").write_text("half a file")


def miscompiled(patch, folder):
    right = CpuKernels.gated_activation
    patch.setattr(CpuKernels, "gated_activation", lambda self, x, *others: right(self, x.flip(1), *others))


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (old_processor, "does not report (avx2, fma|asimddp)$"),
        (other_system, "does not report (avx2, f16c, fma|asimd, asimddp, atomics)$"),
        (not_built, "was not built"),
        (damaged, "does not work"),
        (miscompiled, "wrong results in gated_activation$"),
    ],
)
def test_auto_steps_down_and_a_forced_choice_is_refused(fault, reason, monkeypatch, tmp_path, caplog):
    fault(monkeypatch, tmp_path)
    assert select.select_kernels("auto", torch.device("cpu"), torch.bfloat16).name == "reference"
    assert caplog.records[-1].levelno == logging.WARNING
    assert re.search(f"reference kernels.*{reason}", caplog.messages[-1])
    with pytest.raises(StartupError, match=f"--kernels {PLAINEST} cannot run: .*{reason}"):
        select.select_kernels(PLAINEST, torch.device("cpu"), torch.bfloat16)


def test_a_library_from_other_sources_refuses_the_tape():
    with pytest.raises(RuntimeError, match="build it again"):
        load(PLAINEST, torch.float32)._library.run(Op.LINEAR, [0, 0])


def test_the_kernels_share_the_threads_of_torch():
    script = """
import os, torch
from kserve_llm.kernels.select import select_kernels
torch.set_num_threads(3)
torch.ones(10**6).sum()
before = len(os.listdir("/proc/self/task"))
assert "reference" != select_kernels("auto", torch.device("cpu"), torch.bfloat16).name
copies = {line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line}
print(len(os.listdir("/proc/self/task")) - before, len(copies))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[3]).split() == [
        b"0",
        b"1",
    ]
