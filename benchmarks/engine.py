"""The engine alone, beside transformers and beside what the device can do, on random weights of a real shape.

python -m benchmarks.engine [--shape Qwen3-0.6B] [--quantize int8] [--batch_invariant]

It needs neither the web stack nor a network.
"""

import argparse
import gc
import random
import statistics
import sys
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
    """So many streams at once, each with a prompt and a reply of these lengths."""

    streams: int
    prompt: int
    reply: int

    @property
    def counted(self) -> int:
        return self.streams * (self.prompt if self.reply == 1 else self.reply)


WORKLOADS = {"single": Workload(1, 128, 256), "prefill": Workload(4, 2048, 1), "busy": Workload(256, 128, 128)}
SMALL_WORKLOADS = {"single": Workload(1, 16, 8), "prefill": Workload(2, 64, 1), "busy": Workload(8, 16, 8)}
# On an H100, with the 8B shape in bfloat16: the least that each rate may be, over that of another row of the table.
H100_TARGETS = {"single": (0.80, "limit"), "prefill": (0.65, "limit"), "busy": (2.0, "batching")}
ENGINE_OPTIONS = ("device", "dtype", "quantize", "kv_cache_dtype", "batch_invariant")


def shape_config(shape: str, **changes):
    settings = dict(zip(FIELDS, SHAPES[shape], strict=True))
    settings |= {"max_position_embeddings": 8192, "eos_token_id": None, "pad_token_id": 0}
    return AutoConfig.for_model(**settings | changes)


def free_the_device() -> None:
    """Of the last model, which no name may hold any more."""
    gc.collect()
    torch.cuda.empty_cache()


def load_engine(folder: str, options: argparse.Namespace, **settings) -> Engine:
    free_the_device()
    chosen = {name: getattr(options, name) for name in ENGINE_OPTIONS}
    config = EngineConfig(model_id=folder, random_weights=True, **chosen | settings)
    start = time.perf_counter()
    engine = Engine(load_runner(config), config)
    info, took = engine.info, time.perf_counter() - start
    print(
        f"The {info.path} path on the {info.kernels} kernels, with {info.num_blocks:,} blocks, started in {took:.0f} s"
    )
    return engine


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
    engine = load_engine(
        folder, options, speculation=False
    )  # a random model repeats itself, which drafts would exploit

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


def run_shape(shape: str, options: argparse.Namespace, limits: tuple[float, float]) -> dict[str, list[float]]:
    device, size = torch.device(options.device), getattr(torch, options.dtype).itemsize
    workloads = SMALL_WORKLOADS if shape == "tiny" else WORKLOADS
    config = shape_config(shape)
    print(f"\n{shape}")
    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        for name, start in (("kserve-llm", ours), ("generate", plain_generate), ("batching", continuous_batching)):
            generate = None  # it holds the last model, and the next one needs the whole device
            free_the_device()
            try:
                with start(folder, options) as generate:
                    rows[name] = rates(generate, workloads, config.vocab_size, device, 3 if start is ours else 1)
            except Exception as error:  # the other results are still worth having
                if start is ours:
                    raise
                print(f"transformers' {name} failed: {error!r}")
    sizes = {None: size, "int4": 4.625 / 8}.get(options.quantize, 1), 1 if options.kv_cache_dtype == "fp8" else size
    rows["limit"] = [work.counted / limit_seconds(config, work, *sizes, *limits) for work in workloads.values()]
    print(f"{'tokens/s (ours over it)':<24}", *(f"{name:>22}" for name in workloads))
    for name, row in rows.items():
        cells = (f"{rate:,.0f} ({own / rate:.2f}x)" for rate, own in zip(row, rows["kserve-llm"], strict=True))
        print(f"{name:<24}", *(f"{cell:>22}" for cell in cells), flush=True)
    return rows


def missed_targets(rows: dict[str, list[float]]) -> list[str]:
    misses = []
    for column, workload in enumerate(WORKLOADS):
        target, other = H100_TARGETS[workload]
        if other not in rows:
            misses.append(f"{workload} could not be compared with {other}")
        elif (ratio := rows["kserve-llm"][column] / rows[other][column]) < target:
            misses.append(f"{workload} is {ratio:.2f} times {other}, below {target:.2f}")
    return misses


def parse_options(description: str, arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, nargs="+", help="by default Llama-3.1-8B, or tiny on a CPU")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    parser.add_argument("--quantize", choices=("int8", "int4", "fp8"), help="for the engine alone")
    parser.add_argument("--kv_cache_dtype", choices=("auto", "fp8"), default="auto", help="for the engine alone")
    parser.add_argument("--batch_invariant", action="store_true")
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("There is no usable GPU here. --device cpu runs a tiny shape, which only shows that this works.")
    options.shape = options.shape or ["tiny" if options.device == "cpu" else "Llama-3.1-8B"]
    return options


def main(arguments: list[str] | None = None) -> None:
    options = parse_options(__doc__, arguments)
    device = torch.device(options.device)
    bandwidth, flops = limits = measure_limits(device, getattr(torch, options.dtype))
    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{name}: {bandwidth / 1e9:,.0f} GB/s, and {flops / 1e12:,.3f} TFLOP/s in torch's {options.dtype} matmul")
    results = {shape: run_shape(shape, options, limits) for shape in options.shape}
    plain = [getattr(options, name) for name in ENGINE_OPTIONS] == ["cuda", "bfloat16", None, "auto", False]
    if not ("H100" in name and plain and "Llama-3.1-8B" in results):
        print("The targets are for an H100 and the default options, so they were not checked.")
    elif misses := missed_targets(results["Llama-3.1-8B"]):
        sys.exit(f"The H100's targets are missed: {'; '.join(misses)}")
    else:
        print("The H100's targets are met.")


if __name__ == "__main__":
    main()
