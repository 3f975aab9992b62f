"""The GPU command without a GPU: it fails, and the code of each part runs at a toy size."""

import subprocess
import sys
from pathlib import Path

import pytest
import transformers.models.llama.modeling_llama  # noqa: F401 (it cannot be imported on the pretend device)

from benchmarks import engine, gpu, serving
from tests.gpu import real_widths
from tests.support.pretend import pretend_gpu
from tests.support.shared import ROOT
from tests.test_layers import WEB_STACK


@pytest.mark.parametrize("main", [gpu.main, engine.main, serving.main])
def test_it_fails_where_there_is_no_gpu(main, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(SystemExit, match="There is no usable GPU"):
        main([])


def test_every_file_of_gpu_tests_is_a_part_and_the_manual_lists_every_part():
    files = {str(path.relative_to(ROOT)) for path in ROOT.glob("tests/gpu/test_*.py") if path != Path(__file__)}
    assert {part[-1] for part in gpu.PARTS.values() if part[0] == "pytest"} == files
    manual = (ROOT / "docs/gpu.md").read_text().partition("\n## ")[0]
    assert [name for name in gpu.PARTS if f"`{name}`" not in manual or f"[{name}]" not in gpu.__doc__] == []


def test_a_part_that_fails_or_overruns_fails_the_command_after_the_others_ran(monkeypatch, capsys):
    statements = {"good": "pass", "bad": "raise ValueError", "late": "import time; time.sleep(60)"}
    monkeypatch.setattr(gpu, "PARTS", {name: ["timeit", "-n1", "-r1", code] for name, code in statements.items()})
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    gpu.main(["good"])
    with pytest.raises(SystemExit, match="1"):
        gpu.main(["bad", "good"])
    assert [line.split()[:2] for line in capsys.readouterr().out.splitlines()[-2:]] == [
        ["bad", "FAILED"],
        ["good", "passed"],
    ]
    monkeypatch.setattr(gpu, "PART_SECONDS", 0.2)
    assert gpu.run_part("late") == "TIMED OUT"


def test_a_rate_below_its_target_or_with_nothing_to_compare_to_is_a_miss():
    rows = {"kserve-llm": [81, 64, 200], "limit": [100, 100, 900], "batching": [1, 1, 100]}
    assert [miss.split()[0] for miss in engine.missed_targets(rows)] == ["prefill"]
    del rows["batching"]
    assert [miss.split()[0] for miss in engine.missed_targets(rows)] == ["prefill", "busy"]


def without_the_web_stack(script):
    blocked = [name for name in WEB_STACK if name != "llguidance"]
    command = [sys.executable, "-c", f"import sys; sys.modules.update(dict.fromkeys({blocked})); {script}"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


@pytest.mark.slow
def test_the_gpu_tests_import_without_the_web_stack_and_fail_without_a_gpu():
    paths = [part[-1] for part in gpu.PARTS.values() if part[0] == "pytest"]
    hidden = "import os, pytest; os.environ.update(CUDA_VISIBLE_DEVICES='', PYTEST_DISABLE_PLUGIN_AUTOLOAD='1')"
    result = without_the_web_stack(f"{hidden}; sys.exit(pytest.main(['-m', 'gpu', '-q', *{paths}]))")
    assert result.returncode == pytest.ExitCode.TESTS_FAILED, result.stdout + result.stderr
    assert all(f"ERROR {path}::" in result.stdout for path in paths)
    assert "needs a CUDA device" in result.stdout


@pytest.mark.slow
def test_the_benchmarks_run_on_a_cpu_without_the_web_stack():
    calls = "engine.main(['--device', 'cpu']); serving.main(['--device', 'cpu'])"
    result = without_the_web_stack(f"from benchmarks import engine, serving; {calls}")
    assert result.returncode == 0, result.stderr
    rows = {line[:24].strip() for line in result.stdout.splitlines()}
    assert {"kserve-llm", "generate", "batching", "limit", "A JSON schema", "8 adapters of rank 16"} <= rows


@pytest.mark.slow
@pytest.mark.pretend
@pytest.mark.parametrize("settings", [{}, {"kv_cache_dtype": "fp8"}], ids=str)
def test_the_accuracy_part_runs_on_the_pretend_device(tmp_path, settings):
    settings = settings | {"max_num_batched_tokens": 32, "kv_cache_size": "1Mi"}
    with pretend_gpu():
        real_widths.logprobs_match_transformers("cuda", "float16", tmp_path, "tiny", [140, 5], settings, 6, 2)


@pytest.mark.slow
def test_the_hosts_cost_is_measured_at_a_toy_size():
    sizes = "host_cost.SEQUENCES, host_cost.PROMPT, host_cost.REPLY, host_cost.LONG = 40, 20, 100, 9000"
    result = without_the_web_stack(f"from benchmarks import host_cost; {sizes}; host_cost.main(['--rounds', '1'])")
    assert result.returncode == 0, result.stderr
    assert "With one of them at 9000 tokens" in result.stdout
