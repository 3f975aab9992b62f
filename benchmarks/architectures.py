"""Newer architectures on a CPU, with random bfloat16 weights of about 1B: beside the limit, and the general path.

python -m benchmarks.architectures [--shape Qwen3-MoE] [--toy]

The limit of a step is the longer of reading its weights and cache once, and of multiplying. Of the experts, only those
that the step's tokens chose count as read. Gemma-3 is not timed: it shows how many tokens its cache holds.
"""

import argparse
import gc
import random
import tempfile
import time
from typing import NamedTuple

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.support.limits import measure_limits
from benchmarks.support.workloads import SAMPLING, WORKLOADS, Workload
from kserve_llm.config import EngineConfig
from kserve_llm.engine.loop import Engine
from kserve_llm.models.batch import Batch
from kserve_llm.models.fused.feed_forward import RoutedMLP
from kserve_llm.parameters import Sampling
from kserve_llm.runtime.start import load_runner
from kserve_llm.system.hardware import format_size
from kserve_llm.types import Job


class Shape(NamedTuple):
    settings: dict
    general_path: str  # that runs it without the fused decoder
    state_bytes: int = 0  # of one sequence, in each layer that has no attention


SHAPES = {
    # Qwen3-30B-A3B at half its width. The vocabulary is cut too, or the head would be most of what a token reads.
    "Qwen3-MoE": Shape(
        {"model_type": "qwen3_moe", "vocab_size": 32_768, "hidden_size": 1024, "num_hidden_layers": 6}
        | {"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 128, "norm_topk_prob": True}
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 384},
        "packed",
    ),
    "Qwen3.5": Shape(  # Qwen3.5-0.8B, without its vision tower
        {"model_type": "qwen3_5_text", "vocab_size": 248_320, "hidden_size": 1024, "num_hidden_layers": 24}
        | {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256, "intermediate_size": 3584}
        | {"linear_num_key_heads": 16, "linear_num_value_heads": 16, "tie_word_embeddings": True},
        "fallback",
        state_bytes=4 * 16 * 128 * 128,
    ),
}
GEMMA = (  # Gemma-3-1B's attention, which is all that its cache depends on
    {"model_type": "gemma3_text", "num_hidden_layers": 26, "sliding_window": 512, "max_position_embeddings": 32_000}
    | {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256}
)
TOY = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 16}
TOY_LAYERS = {"num_hidden_layers": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
TIMED, ROUNDS = ("single", "busy"), 3
SHORTER = 8  # the paths are compared on prompts and replies so many times shorter, since the general one is slow


class Limit:
    """The least time that this machine could take for a step of one model."""

    def __init__(self, config, state_bytes: int) -> None:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config)
        sizes = {name: weight.numel() for name, weight in model.named_parameters() if ".layers." in name}
        routed = sum(size for name, size in sizes.items() if ".experts." in name)
        self.parameters = model.num_parameters()
        self._dense, self._head = sum(sizes.values()) - routed, config.vocab_size * config.hidden_size
        self._expert = 3 * config.hidden_size * config.moe_intermediate_size if routed else 0
        attentions = sum(name.endswith("self_attn.o_proj.weight") for name in sizes)
        self._queries = attentions * config.num_attention_heads * config.head_dim
        self._token_bytes = attentions * 2 * config.num_key_value_heads * config.head_dim * 2
        self._state_bytes = (config.num_hidden_layers - attentions) * state_bytes

    def measure(self) -> str:
        """The machine's rates move with its host's other load, so each round has its own."""
        gigabytes, gigaflops = measure_limits()
        self._bandwidth, self._rate = gigabytes * 1e9, gigaflops * 1e9
        return f"{gigabytes:.1f} GB/s and {gigaflops:.0f} GFLOP/s"

    def seconds(self, batch: Batch, rows_by_expert: torch.Tensor) -> float:
        new, contexts, scored = batch.starts[1:] - batch.starts[:-1], batch.context_lens, len(batch.scored_rows)
        weights = self._dense + self._head * (scored > 0) + self._expert * int(rows_by_expert.count_nonzero())
        read = 2 * weights + self._token_bytes * int(contexts.sum()) + self._state_bytes * len(contexts)
        products = self._dense * int(new.sum()) + self._head * scored + self._expert * int(rows_by_expert.sum())
        products += 2 * self._queries * float((new * (contexts - (new - 1) / 2)).sum())
        return max(read / self._bandwidth, 2 * products / self._rate)


def rows_by_expert(engine: Engine) -> torch.Tensor:
    """In the last step, for every layer's experts, as the C++ kernels sorted them."""
    layers = [part._experts for part in engine.runner._network._parts if isinstance(part, RoutedMLP)]
    return torch.stack([each._starts for each in layers]).diff() if layers else torch.zeros(0)


def run(engine: Engine, work: Workload, pick: random.Random, limit: Limit | None = None) -> tuple[float, float]:
    """Tokens a second, and their share of the limit. The clients all come at once, with new prompts."""
    batches, forward, seconds, least, tokens = [], engine.runner.forward, 0.0, 0.0, 0
    engine.runner.forward = lambda batch: (batches.append(batch), forward(batch))[1]
    for client in range(work.clients):
        prompt = pick.choices(range(engine.info.vocab_size), k=work.own_tokens)
        engine.submit([Job(client, prompt, Sampling(work.new_tokens, seed=client, **SAMPLING))])
    while engine.busy:
        start = time.perf_counter()
        outputs = engine.step()
        seconds += time.perf_counter() - start
        tokens += sum(len(output.tokens) for output in outputs)
        if limit and batches:
            least += limit.seconds(batches.pop(), rows_by_expert(engine))
    del engine.runner.forward
    if tokens != work.clients * work.new_tokens:
        raise RuntimeError(f"{tokens} tokens were made, not {work.clients * work.new_tokens}")
    return tokens / seconds, least / seconds


def shortened(work: Workload, times: int) -> Workload:
    return work._replace(own_tokens=work.own_tokens // times, new_tokens=work.new_tokens // times)


def load(folder: str, path: str) -> Engine:
    """Without drafts, which would exploit a random model's repeats."""
    gc.collect()
    settings = {"device": "cpu", "dtype": "bfloat16", "kv_cache_size": "2Gi", "max_num_seqs": 16, "speculation": False}
    config = EngineConfig(model_id=folder, random_weights=True, model_path=path, **settings)
    engine = Engine(load_runner(config), config)
    run(engine, shortened(WORKLOADS["single"], 32), random.Random(-1))  # to warm up
    return engine


def time_shape(name: str, toy: bool) -> None:
    shape, pick = SHAPES[name], random.Random(0)
    settings = (
        shape.settings | (TOY | TOY_LAYERS if toy else {}) | {"max_position_embeddings": 4096, "eos_token_id": None}
    )
    config = AutoConfig.for_model(**settings)
    limit, works = Limit(config, shape.state_bytes), [WORKLOADS[each] for each in TIMED]
    works = [shortened(work, 8) for work in works] if toy else works
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        engine = load(folder, "fused")
        print(f"\n{name}: {limit.parameters / 1e9:.2f}B parameters, on the {engine.info.kernels} kernels")
        rounds = []
        for _ in range(1 if toy else ROUNDS):
            rates = limit.measure()
            rounds.append([run(engine, work, pick, limit) for work in works])
            print(f"At {rates}:", ", ".join(f"{rate:.1f} ({share:.0%})" for rate, share in rounds[-1]), flush=True)
        for workload, (rate, share) in zip(TIMED, np.median(rounds, axis=0), strict=True):
            print(f"{workload:8}{rate:.1f} tokens/s, {share:.0%} of the limit", flush=True)
        ours = [run(engine, shortened(work, SHORTER), pick)[0] for work in works]
        del engine
        engine = load(folder, shape.general_path)
        print(f"At 1/{SHORTER} of the length, against the {shape.general_path} path:")
        for workload, work, own in zip(TIMED, works, ours, strict=True):
            other, _ = run(engine, shortened(work, SHORTER), pick)
            print(f"{workload:8}{own:.1f} / {other:.1f} tokens/s = {own / other:.2f} times", flush=True)


def count_tokens() -> None:
    """In the same memory. The packed path keeps every token in every layer."""
    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.for_model(**GEMMA | TOY).save_pretrained(folder)
        ours, general = (load(folder, path).info for path in ("fused", "packed"))
    print(f"\nGemma-3: the tokens that {format_size(ours.cache_bytes)} hold, at a context of {ours.max_model_len:,}")
    print(f"{ours.cache_tokens:,} / {general.cache_tokens:,} = {ours.cache_tokens / general.cache_tokens:.2f} times")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = [*SHAPES, "Gemma-3"]
    parser.add_argument("--shape", choices=names, nargs="+", default=names)
    parser.add_argument("--toy", action="store_true", help="tiny sizes, which only show that this works")
    options = parser.parse_args(arguments)
    for name in options.shape:
        if name in SHAPES:
            time_shape(name, options.toy)
        else:
            count_tokens()


if __name__ == "__main__":
    main()
