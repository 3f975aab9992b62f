"""A real server process on a free loopback port."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from tests.support.shared import ROOT

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLUGINS = ["--logits_processors"]
PLUGINS += [f"{ROOT}/tests/support/plugins.py:{name}" for name in ("Script", "Failing", "Slow", "Mark")]
KEYS = ("first-secret", "second-secret", "third-secret")
KEYED = {"authorization": f"Bearer {KEYS[0]}"}
ORIGIN = "https://app.example"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, what, seconds=120, every=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(every)
    return result


@dataclass
class Server:
    name: str
    url: str
    grpc: str
    process: subprocess.Popen
    log_file: Path

    def log(self):
        return self.log_file.read_text()

    def answers(self, path):
        assert self.process.poll() is None, f"the server exited:\n{self.log()}"
        try:
            with urllib.request.urlopen(self.url + path, timeout=10):
                return True
        except OSError:
            return False

    def metric(self, name):
        """The sum of the series that start with `name`, which may include the start of their labels."""
        with urllib.request.urlopen(f"{self.url}/metrics") as response:
            lines = response.read().decode().splitlines()
        prefixes = name if "{" in name else (name + " ", name + "{")
        return sum(float(line.rsplit(" ", 1)[1]) for line in lines if line.startswith(prefixes))


def engine_of(server):
    import psutil  # comes with kserve, which a GPU machine may lack

    def engines():
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(server.process.pid).children()
            return [child for child in children if "kserve_llm.engine.process.worker" in child.cmdline()]

    return wait_for(engines, "the engine's process")[0]


def wait_until_gone(process):
    import psutil

    def gone():
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    wait_for(gone, "the process to end")


@contextlib.contextmanager
def serve(
    model,
    *flags,
    name="tiny",
    env=None,
    wait=True,
    program=("-m", "kserve_llm"),
    python=sys.executable,
    cwd=ROOT,
    stderr=None,
):
    http, grpc = free_port(), free_port()
    command = [python, *program, "--model_id", model, "--model_name", name, "--host", "127.0.0.1"]
    command += ["--http_port", http, "--grpc_port", grpc, *flags]
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(
            [str(word) for word in command],
            stdout=log,
            stderr=stderr or log,
            cwd=cwd,
            env=os.environ | (env or {}),
            start_new_session=True,
        )
        server = Server(name, f"http://127.0.0.1:{http}", f"127.0.0.1:{grpc}", process, Path(log.name))
        try:
            if wait:
                wait_for(lambda: server.answers("/v2/health/ready"), "readiness", seconds=400)
            yield server
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
