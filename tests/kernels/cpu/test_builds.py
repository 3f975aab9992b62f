"""The kernel tests again on special builds, and what the package's build makes."""

import os
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.cpu_kernels import BUILDS_VARIABLE, NATIVE

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800), pytest.mark.skipif(not NATIVE, reason="needs AVX2")]

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
SANITIZERS = ["-g1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


@pytest.mark.parametrize(
    ("name", "sanitized"),
    [("avx2", True), ("avx512", "avx512" in NATIVE)],
    ids=["avx2-sanitized", "avx512-sanitized" if "avx512" in NATIVE else "avx512-emulated"],
)
def test_the_kernel_tests_pass_on_a_special_build(name, sanitized, tmp_path):
    build = runpy.run_path(str(ROOT / "setup.py"))
    flags = f"{build['FLAGS']} {build['INSTRUCTION_SETS'][name if name in NATIVE else 'avx2']}".split()
    flags += ["-O1", *SANITIZERS] if sanitized else ["-O1", "-Wno-psabi", f"-I{HERE / 'emulated'}"]
    library = tmp_path / "kernels.so"
    source = ROOT / build["SOURCES"] / f"{name}.cpp"
    subprocess.run(["g++", *flags, "-shared", "-fPIC", source, "-o", library], check=True)

    environment = os.environ | {BUILDS_VARIABLE: f"{name}={library}"}
    if sanitized:
        runtimes = (subprocess.getoutput(f"g++ -print-file-name={file}") for file in ("libasan.so", "libstdc++.so"))
        environment |= {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    tests = [HERE / "test_ops.py", HERE / "test_binding.py"]
    subprocess.run([sys.executable, "-m", "pytest", "-qsx", *tests], cwd=ROOT, env=environment, check=True)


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
    assert libraries == ({"_avx2.abi3.so", "_avx512.abi3.so"} if compiler == "g++" else set())
    assert {"kserve_llm/py.typed", "kserve_llm/api/playground.html", "kserve_llm/kernels/cpu/native.py"} <= files
