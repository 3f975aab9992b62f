"""The kernel tests again on special builds, and what the package's build makes."""

import os
import platform
import runpy
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.kernels.cpu.kit import BUILDS_VARIABLE, NATIVE

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800), pytest.mark.skipif(not NATIVE, reason="no C++ kernels")]

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
SANITIZERS = ["-g1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
BUILD = runpy.run_path(str(ROOT / "setup.py"))
CROSS_COMPILER, QEMU = "aarch64-linux-gnu-g++", "qemu-aarch64"


def compile_library(compiler, name, flags, folder):
    (source,), library = ROOT.glob(f"{BUILD['SOURCES']}/**/{name}.cpp"), folder / "kernels.so"
    subprocess.run([compiler, *BUILD["FLAGS"].split(), *flags, "-shared", "-fPIC", source, "-o", library], check=True)
    return library


def run_kernel_tests(name, build, **variables):
    tests = [HERE / f"test_{part}.py" for part in ("ops", "groups", "experts", "encoder", "recurrent", "binding")]
    environment = os.environ | {BUILDS_VARIABLE: f"{name}={build}"} | variables
    subprocess.run([sys.executable, "-m", "pytest", "-qsx", *tests], cwd=ROOT, env=environment, check=True)


@pytest.mark.skipif("avx2" not in NATIVE, reason="needs AVX2")
@pytest.mark.parametrize(
    ("name", "sanitized"),
    [("avx2", True), ("avx512", "avx512" in NATIVE)],
    ids=["avx2-sanitized", "avx512-sanitized" if "avx512" in NATIVE else "avx512-emulated"],
)
def test_the_kernel_tests_pass_on_a_special_build(name, sanitized, tmp_path):
    flags = BUILD["INSTRUCTION_SETS"][name if name in NATIVE else "avx2"].split()
    flags += ["-O1", *SANITIZERS] if sanitized else ["-O1", "-Wno-psabi", f"-I{HERE / 'emulated'}"]
    variables = {}
    if sanitized:
        runtimes = (subprocess.getoutput(f"g++ -print-file-name={file}") for file in ("libasan.so", "libstdc++.so"))
        variables = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    run_kernel_tests(name, compile_library("g++", name, flags, tmp_path), **variables)


@pytest.mark.skipif(not all(map(shutil.which, (CROSS_COMPILER, QEMU))), reason=f"needs {CROSS_COMPILER} and {QEMU}")
@pytest.mark.parametrize(("name", "processor"), [("neon", "neoverse-n1"), ("i8mm", "max,sve=off")])
def test_the_kernel_tests_pass_on_an_emulated_arm_processor(name, processor, tmp_path):
    """The Neoverse N1 is the core of Graviton 2 and Ampere Altra, so it refuses any instruction that they lack."""
    library = compile_library(CROSS_COMPILER, name, BUILD["INSTRUCTION_SETS"][name].split(), tmp_path)
    player, script = tmp_path / "player", tmp_path / "player.sh"
    subprocess.run([CROSS_COMPILER, HERE / "emulated/player.cpp", library, "-o", player], check=True)
    system = Path(subprocess.getoutput(f"{CROSS_COMPILER} -print-file-name=libc.so.6")).resolve().parents[1]
    script.write_text(f'exec {shlex.join([QEMU, "-cpu", processor, "-L", str(system), str(player)])} "$@"')
    run_kernel_tests(name, script)


@pytest.mark.parametrize("compiler", ["g++", "false"])
def test_a_wheel_builds_from_the_source_archive_even_without_a_compiler(compiler, tmp_path):
    tree = tmp_path / "tree"
    shutil.copytree(ROOT / "kserve_llm", tree / "kserve_llm", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for file in ("setup.py", "setup.cfg", "MANIFEST.in", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, tree)
    environment = os.environ | {"CC": compiler, "CXX": compiler}
    subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=tree, env=environment, check=True)

    (wheel,) = tree.glob("dist/*-cp311-abi3-*.whl")
    files = set(zipfile.ZipFile(wheel).namelist())
    libraries = {Path(file).name for file in files if file.endswith(".so")}
    assert libraries == {f"_{name}.abi3.so" for name in BUILD["MACHINES"][platform.machine()] if compiler == "g++"}
    assert {"kserve_llm/py.typed", "kserve_llm/api/playground/page.js", "kserve_llm/kernels/cpu/native.py"} <= files
