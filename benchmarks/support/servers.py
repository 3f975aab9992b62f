"""The servers that benchmarks start, on loopback."""

import contextlib
import os
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

from tests.support.server import Server, free_port, serve, wait_for

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
NAME = "model"


def ours(*flags: object, model: str = MODEL, **options: object) -> contextlib.AbstractContextManager[Server]:
    return serve(model, *flags, name=NAME, **options)


@contextlib.contextmanager
def llama_cpp(program: str, gguf: str, flags: list[str]) -> Iterator[Server]:
    port, threads = free_port(), len(os.sched_getaffinity(0))
    command = [program, "-m", gguf, "--host", "127.0.0.1", "--port", port, "-t", threads]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen([*map(str, command), *flags], stdout=log, stderr=log)
        server = Server(NAME, f"http://127.0.0.1:{port}", "", process, Path(log.name))
        try:
            wait_for(lambda: server.answers("/health"), "llama-server")
            yield server
        finally:
            process.kill()
            process.wait()


def memory_mb(pid: int) -> int:
    """Summed PSS of a process and its children, so that what they share counts once."""
    root = psutil.Process(pid)
    total = root.memory_full_info().pss
    for child in root.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):  # each constraint compiles in a short-lived one
            total += child.memory_full_info().pss
    return round(total / 1e6)


@contextlib.contextmanager
def peak_memory(pid: int) -> Iterator[list[int]]:
    """Samples in MB, few and far apart, as reading a process's pages slows it."""
    samples, done = [memory_mb(pid)], threading.Event()

    def watch() -> None:
        with contextlib.suppress(psutil.Error):
            while not done.wait(10):
                samples.append(memory_mb(pid))
            samples.append(memory_mb(pid))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()
