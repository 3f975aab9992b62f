"""The engine alone, beside transformers and beside what the device can do, on random weights of a real shape.

python -m benchmarks.engine [--shape Llama-3.1-8B] [--quantize int8] [--batch_invariant]

It needs neither the web stack nor a network.
"""

import argparse
import gc
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from kserve_llm.config import EngineConfig
from kserve_llm.engine.loop import Engine
from kserve_llm.parameters import Sampling
from kserve_llm.runtime.start import load_runner
from kserve_llm.types import Job

FIELDS = ("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
FIELDS += ("num_attention_heads", "num_key_value_heads", "head_dim", "tie_word_embeddings")
SHAPES = {
    "Qwen3-0.6B": ("qwen3", 151_936, 1024, 3072, 28, 16, 8, 128, True),
    "Llama-3.1-8B": ("llama", 128_256, 4096, 14_336, 32, 32, 8, 128, False),
    "tiny": ("llama", 512, 64, 128, 2, 4, 2, 16, False),
}

Generate = Callable[[list[list[int]], int], int]  # prompts and the length of a reply, to the tokens that were made


class Workload(NamedTuple):
    streams: int
    prompt: int
    reply: int

    @property
    def counted(self) -> int:
        return self.streams * (self.prompt if self.reply == 1 else self.reply)


WORKLOADS = {"single": Workload(1, 128, 256), "prefill": Workload(4, 2048, 1), "busy": Workload(256, 128, 128)}
SMALL_WORKLOADS = {"single": Workload(1, 16, 8), "prefill": Workload(2, 64, 1), "busy": Workload(8, 16, 8)}


def seconds(work: Callable[[], object], device: torch.device, runs: int) -> float:
    """The median, after one run to warm up."""
    times = []
    for _ in range(1 + runs):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def measure_limits(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """Bytes and floating-point operations a second."""
    words, side, repeats = (2**29, 8192, 10) if device.type == "cuda" else (2**25, 256, 1)

    def rate(work: Callable[[], object]) -> float:
        return repeats / seconds(lambda: [work() for _ in range(repeats)], device, 5)

    source, target = torch.ones(2, words, device=device)
    bandwidth = source.nbytes * max(rate(source.sum), 2 * rate(lambda: target.copy_(source)))
    left, right, out = torch.randn(3, side, side, device=device, dtype=dtype)
    return bandwidth, 2 * side**3 * rate(lambda: torch.mm(left, right.T, out=out))


def limit_seconds(config, work: Workload, weight_size: int, cache_size: int, bandwidth: float, flops: float) -> float:
    """Each step takes the longer of reading its weights and cache once, and of multiplying."""
    layers, queries = config.num_hidden_layers, config.num_attention_heads * config.head_dim
    keys = config.num_key_value_heads * config.head_dim
    body = layers * config.hidden_size * (2 * queries + 2 * keys + 3 * config.intermediate_size)
    head = config.vocab_size * config.hidden_size

    def step(new: int, context: int) -> float:
        read = (body + head) * weight_size + work.streams * context * layers * 2 * keys * cache_size
        pairs = new * (context - (new - 1) / 2)
        return max(read / bandwidth, work.streams * (2 * (body * new + head) + 4 * layers * queries * pairs) / flops)

    return step(work.prompt, work.prompt) + sum(step(1, work.prompt + made) for made in range(1, work.reply))


@contextmanager
def ours(folder: str, options: argparse.Namespace) -> Iterator[Generate]:
    config = EngineConfig(
        model_id=folder,
        random_weights=True,
        speculation=False,  # a random model repeats itself, which drafts would exploit
        **{name: getattr(options, name) for name in ("device", "dtype", "quantize", "batch_invariant")},
    )
    engine = Engine(load_runner(config), config)
    print(f"The {engine.info.path} path on the {engine.info.kernels} kernels")

    def generate(prompts: list[list[int]], reply: int) -> int:
        sampling = Sampling(reply, ignore_eos=True)
        return sum(map(len, engine.generate([Job(index, prompt, sampling) for index, prompt in enumerate(prompts)])))

    yield generate


def transformers_model(folder: str, options: argparse.Namespace):
    with torch.device(options.device):
        config = AutoConfig.from_pretrained(folder)
        return AutoModelForCausalLM.from_config(config, dtype=getattr(torch, options.dtype)).eval()


@contextmanager
def plain_generate(folder: str, options: argparse.Namespace) -> Iterator[Generate]:
    model = transformers_model(folder, options)

    def generate(prompts: list[list[int]], reply: int) -> int:
        ids = torch.tensor(prompts, device=model.device)
        result = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=reply, do_sample=False)
        return result.numel() - ids.numel()

    yield generate


@contextmanager
def continuous_batching(folder: str, options: argparse.Namespace) -> Iterator[Generate]:
    """A manager that is started once, so that its cache and its graphs are not part of the time."""
    from transformers import ContinuousBatchingConfig

    model = transformers_model(folder, options)
    small = {"num_blocks": 64, "max_batch_tokens": 256} if model.device.type == "cpu" else {}
    manager = model.init_continuous_batching(
        generation_config=GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0),
        continuous_batching_config=ContinuousBatchingConfig(**small),
    )
    manager.start()

    def generate(prompts: list[list[int]], reply: int) -> int:
        made, waiting = 0, len(manager.add_requests(inputs=prompts, max_new_tokens=reply))
        while waiting and manager.is_running():
            result = manager.get_result(timeout=1)
            if result and result.error:
                raise RuntimeError(result.error)
            if result and result.is_finished():
                made, waiting = made + len(result.generated_tokens), waiting - 1
        return made

    try:
        yield generate
    finally:
        manager.stop(block=True, timeout=30)


def rates(generate: Generate, workloads: dict[str, Workload], vocab_size: int, device: torch.device, runs: int):
    pick = random.Random(0)

    def rate(work: Workload) -> float:
        # New prompts for each run, or a prefix cache would do the work.
        batches = [
            [pick.choices(range(vocab_size), k=work.prompt) for _ in range(work.streams)] for _ in range(runs + 1)
        ]

        def run() -> None:
            if (made := generate(batches.pop(), work.reply)) != work.streams * work.reply:
                raise RuntimeError(f"{made} tokens were made, not {work.streams * work.reply}")

        return work.counted / seconds(run, device, runs)

    return [rate(work) for work in workloads.values()]


def run_shape(shape: str, options: argparse.Namespace, limits: tuple[float, float]) -> None:
    device, size = torch.device(options.device), getattr(torch, options.dtype).itemsize
    workloads = SMALL_WORKLOADS if shape == "tiny" else WORKLOADS
    settings = dict(zip(FIELDS, SHAPES[shape], strict=True))
    config = AutoConfig.for_model(**settings, max_position_embeddings=8192, eos_token_id=None, pad_token_id=0)
    print(f"\n{shape}")
    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        for name, start in (("kserve-llm", ours), ("generate", plain_generate), ("batching", continuous_batching)):
            generate = None  # it holds the last model, and the next one needs the whole device
            gc.collect()
            torch.cuda.empty_cache()
            try:
                with start(folder, options) as generate:
                    rows[name] = rates(generate, workloads, config.vocab_size, device, 3 if start is ours else 1)
            except Exception as error:  # the other results are still worth having
                if start is ours:
                    raise
                print(f"transformers' {name} failed: {error!r}")
    sizes = 1 if options.quantize else size, size
    rows["limit"] = [work.counted / limit_seconds(config, work, *sizes, *limits) for work in workloads.values()]
    print(f"{'tokens/s (ours over it)':<24}", *(f"{name:>22}" for name in workloads))
    for name, row in rows.items():
        cells = (f"{rate:,.0f} ({own / rate:.2f}x)" for rate, own in zip(row, rows["kserve-llm"], strict=True))
        print(f"{name:<24}", *(f"{cell:>22}" for cell in cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, nargs="+", help="by default both real ones, or tiny on a CPU")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    parser.add_argument("--quantize", choices=("int8",), help="for the engine alone")
    parser.add_argument("--batch_invariant", action="store_true")
    options = parser.parse_args()
    device = torch.device(options.device)
    bandwidth, flops = limits = measure_limits(device, getattr(torch, options.dtype))
    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{name}: {bandwidth / 1e9:,.0f} GB/s, and {flops / 1e12:,.3f} TFLOP/s in torch's {options.dtype} matmul")
    for shape in options.shape or (
        ["tiny"] if device.type == "cpu" else [shape for shape in SHAPES if shape != "tiny"]
    ):
        run_shape(shape, options, limits)


if __name__ == "__main__":
    main()
