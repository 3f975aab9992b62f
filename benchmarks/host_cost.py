"""What a decode step costs the host on the CUDA path, with the device's work stubbed out. It needs no GPU.

python -m benchmarks.host_cost

The real engine loads on the tests' pretend GPU. From then on a call on a device tensor gives only a shape, and its time
is left out, so launches and copies are free. What is left is the CPU time of Python, numpy and torch on the host, on
one thread, with the pickling of the step's report to the server.
"""

import argparse
import contextlib
import gc
import pickle
import statistics
import tempfile
import time
from unittest import mock

import numpy as np
import torch
import triton
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from kserve_llm.engine.loop import Engine
from kserve_llm.types import Step
from tests.support.engine import job, load_engine
from tests.support.pretend.cuda import patch_torch_cuda
from tests.support.pretend.device import DEVICE, Device, place_of
from tests.support.pretend.graph import Graph
from tests.support.pretend.modes import CUDA, modes, tensors_in
from tests.support.tiny import save_tiny_model

SEQUENCES, PROMPT, REPLY, LONG, VOCABULARY = 256, 1000, 500, 100_000, 128_000
TIMED_STEPS = 96  # around the 500th token of the replies; a multiple of a block, since full blocks are hashed
SAMPLING = {"temperature": 1.0, "top_p": 0.9, "repetition_penalty": 1.1, "frequency_penalty": 0.2}
_RANDOM = np.random.default_rng(0)


def words(count: int) -> np.ndarray:
    """Token ids that repeat as words do, by Zipf's law."""
    return (VOCABULARY ** _RANDOM.random(count)).astype(np.int64)


def nothing(*args, **kwargs) -> None:
    """Stands for a launch. A mock would cost more, as it keeps every call."""


def on_device(tensor: Tensor) -> bool:
    return tensor.is_meta or place_of(tensor) == DEVICE


class FreeDevice(TorchFunctionMode):
    """Runs calls for the device on meta tensors, and counts the time that is not the host's own."""

    left_out = 0.0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        began, kwargs = time.thread_time(), kwargs or {}
        names_device = any(isinstance(each, torch.device) and each.type == "cuda" for each in (*args, *kwargs.values()))
        if names_device or any(map(on_device, tensors_in(args, kwargs))):
            result = self._for_device(func, args, kwargs)
            self.left_out += time.thread_time() - began
            return result
        self.left_out += time.thread_time() - began
        if func is Tensor.pin_memory:
            return args[0].clone()
        return func(*args, **kwargs)

    def _for_device(self, func, args, kwargs):
        if func == Tensor.device.__get__:
            return CUDA
        if func == Tensor.is_cuda.__get__:
            return True
        if func is Tensor.to and args[1] == "cpu":  # the step's tokens, each beside its logprob
            table = torch.full(args[0].shape, -1.0, dtype=torch.float64)
            table[:, 0, 0] = torch.from_numpy(words(len(table)))
            return table
        args, kwargs = tree_map_only(Tensor, lambda one: one.to("meta") if on_device(one) else one, (args, kwargs))
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("meta"), (args, kwargs))
        return func(*args, **kwargs)


@contextlib.contextmanager
def engine_without_a_device():
    """No kernel runs, so the checks of their results at start-up are passed over."""
    gpu = Device(memory=80 * 2**30)
    gpu.wait_for_event = nothing
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    sizes = {"max_num_seqs": SEQUENCES, "max_num_batched_tokens": 8192, "kv_cache_size": "64Mi"}
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(triton.JITFunction, "run", nothing),
        mock.patch.object(Graph, "replay", nothing),
        mock.patch("torch.testing.assert_close"),
        mock.patch("kserve_llm.runtime.stepper.Stepper._replays_faithfully"),
        mock.patch("kserve_llm.sampling.gpu.GpuSampler._replays_faithfully"),
    ):
        save_tiny_model(folder, num_hidden_layers=1, vocab_size=VOCABULARY, max_position_embeddings=2**17, **shape)
        with patch_torch_cuda(gpu):
            with modes(gpu):
                engine = load_engine(folder, device="cuda", dtype="float16", threads=1, **sizes)
            assert engine.info.kernels == "triton"
            gc.freeze()  # as the engine's process does
            yield engine
            gc.unfreeze()


def step_ms(engine: Engine, longest: int) -> float:
    """The mean, so that what only some steps do is counted."""
    prompts = [words(length).tolist() for length in [longest] + [PROMPT] * (SEQUENCES - 1)]
    engine.submit([job(index, prompt, 2 * REPLY, seed=index, **SAMPLING) for index, prompt in enumerate(prompts)])
    with FreeDevice() as device:
        generated = 0
        while generated < SEQUENCES * (REPLY - TIMED_STEPS // 2):
            outputs = engine.step()
            assert not any(output.error for output in outputs)
            generated += len(outputs)
        device.left_out, began = 0.0, time.thread_time()
        for _ in range(TIMED_STEPS):
            outputs = engine.step()
            pickle.dumps(Step(outputs, engine.stats()), pickle.HIGHEST_PROTOCOL)
            assert len(outputs) == SEQUENCES
        seconds = time.thread_time() - began - device.left_out
        assert all(len(output.tokens) == 1 for output in outputs)
        engine.cancel(list(range(SEQUENCES)))
        engine.step()
    return 1e3 * seconds / TIMED_STEPS


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    count = parser.parse_args(arguments).rounds
    with engine_without_a_device() as engine:
        rounds = [(step_ms(engine, PROMPT), step_ms(engine, LONG)) for _ in range(count)]
    short, long = (statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"{SEQUENCES} sequences of {PROMPT} + {REPLY} tokens: {short:.2f} ms a step")
    print(f"With one of them at {LONG} tokens: {long:.2f} ms, {long / short:.2f} times that")
    print("Each round:", ", ".join(f"{first:.2f} and {second:.2f}" for first, second in rounds))


if __name__ == "__main__":
    main()
