"""A pretend GPU, on which the engine's CUDA branches run on a CPU. It holds them to four rules of a real one.

1. Host and device tensors do not mix.
2. No call makes the host wait for the device, except on an event that has later work queued behind it.
3. A replay repeats the captured launches with frozen arguments, and keeps none of its tensors alive.
4. A pinned buffer is not written again before its copy is known to be done.

    with pretend_gpu() as gpu:
        engine = load_engine(model, device="cuda", dtype="float32")
        with gpu.watch() as work:
            engine.step()
        assert work.count("graph") == 1

Triton's interpreter runs the kernels, so bfloat16 gives wrong numbers. Races, NCCL, cuBLAS and speed do not show.
"""

import contextlib
import threading
from unittest import mock

from tests.support.pretend.cuda import patch_torch_cuda, patch_triton
from tests.support.pretend.device import Breach, Device
from tests.support.pretend.modes import modes

__all__ = ["Breach", "pretend_gpu"]


@contextlib.contextmanager
def pretend_gpu(**card):
    """Yields the `Device`, which takes the keywords. On the way out, raises `Breach` if a rule was broken."""
    device, start = Device(**card), threading.Thread.start

    def start_on_the_device(thread):  # torch keeps its modes for each thread
        run = thread.run

        def run_in_modes():
            with modes(device):
                run()

        thread.run = run_in_modes
        start(thread)

    with (
        mock.patch.object(threading.Thread, "start", start_on_the_device),
        patch_triton(device),
        patch_torch_cuda(device),
        modes(device),
    ):
        yield device
    device.finish_copies(device.position)
    device.raise_breaches()
