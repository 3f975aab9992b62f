"""Other makers' agents: installed at pinned versions under .tools/agents, and run apart from the user's settings."""

import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest

from tests.support.shared import ROOT

TOOLS = ROOT / ".tools/agents"


def _installed(name, packages, install):
    """A folder is used again only if an install of these very packages ran to its end."""
    folder = TOOLS / name
    stamp = folder / "installed.txt"
    if not stamp.exists() or stamp.read_text().split() != list(packages):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        install(folder)
        stamp.write_text(" ".join(packages))
    return folder


def from_npm(name, *packages):
    """The folder that holds `node_modules`."""
    if not (shutil.which("node") and shutil.which("npm")):
        pytest.skip("node and npm are not installed")

    def install(folder):
        flags = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
        subprocess.run(["npm", "install", "--prefix", folder, *flags, *packages], check=True)

    return _installed(name, packages, install)


def from_pip(name, *packages):
    """The interpreter of a virtual environment that has the packages."""

    def install(folder):
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/python", "-m", "pip", "install", "-q", *packages], check=True)

    return _installed(name, packages, install) / "bin/python"


def run(command, folder, home, **variables):
    """What the program prints. It gets no variable of ours but PATH, and a proxy that refuses all but loopback."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
        proxies = {"http_proxy": proxy, "https_proxy": proxy, "all_proxy": proxy, "no_proxy": "127.0.0.1"}
        environment = {"PATH": os.environ["PATH"], "HOME": home, "TMPDIR": home, "DO_NOT_TRACK": "1"}
        environment |= proxies | {name.upper(): value for name, value in proxies.items()} | variables
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(
            command, cwd=folder, env=environment, text=True, start_new_session=True, **pipes
        ) as child:
            try:
                output, errors = child.communicate(timeout=300)
            except subprocess.TimeoutExpired:
                os.killpg(child.pid, signal.SIGKILL)  # these programs start others
                output, errors = child.communicate()
    assert child.returncode == 0, output[-3000:] + errors[-3000:]
    return output
