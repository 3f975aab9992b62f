"""scripts/setup chooses a Python that the dependencies support, or says in one line that there is none."""

import re
import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.support.shared import ROOT

# It reports another version, and ends the script where the venv would be made.
PYTHON = """#!/bin/sh
case "$1" in
  -c) exec {real} -S -c "import sys; sys.version_info = {version}; $2";;
  -m) echo "$0"; exit 7;;
esac
"""


def set_up(folder, pythons, **env):
    (folder / "scripts").mkdir()
    (folder / "kserve_llm").mkdir()
    for name in ("scripts/setup", "pyproject.toml", "setup.py", "setup.cfg", "constraints.txt"):
        shutil.copy(ROOT / name, folder / name)
    for name in ("bash", "cat", "cksum", "dirname", "find", "sort"):
        (folder / name).symlink_to(shutil.which(name))
    for name, version in pythons.items():
        (folder / name).write_text(PYTHON.format(real=sys.executable, version=version))
        (folder / name).chmod(0o755)
    return subprocess.run([folder / "scripts/setup"], env={"PATH": str(folder)} | env, capture_output=True, text=True)


def bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return [int(minor) for minor in re.findall(r"3\.(\d+)", project["requires-python"])]


@pytest.mark.parametrize("minor", range(10, 16))
def test_it_takes_the_default_python_only_where_that_works(tmp_path, minor):
    done = set_up(tmp_path, {"python3": (3, minor, 1), "python3.12": (3, 12, 1)})
    assert done.stdout.strip() == str(tmp_path / ("python3" if minor in range(*bounds()) else "python3.12"))


@pytest.mark.parametrize(("others", "env"), [({}, {}), ({"python3.12": (3, 12, 1)}, {"PYTHON": "python3"})])
def test_without_one_it_says_so_in_one_line(tmp_path, others, env):
    done = set_up(tmp_path, {"python3": (3, 14, 0)} | others, **env)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, "needs Python 3.11, 3.12 or 3.13" in line) == (1, True)
