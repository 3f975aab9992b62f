"""The time of an engine's step under what real requests ask for, on random weights of a real shape.

python -m benchmarks.serving [--shape Qwen3-0.6B] [--kv_cache_dtype fp8]

It needs neither the web stack nor a network.
"""

import hashlib
import importlib.util
import itertools
import json
import random
import string
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from benchmarks.engine import load_engine, parse_options, shape_config
from kserve_llm.engine.loop import Engine
from kserve_llm.parameters import Sampling
from kserve_llm.types import BLOCK_SIZE, AdapterPart, AdapterSpec, GrammarSpec, Job

ADAPTERS, ADAPTER_RANK = 8, 16
PERSON = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 40}, "age": {"type": "integer"}}}
# No reply is long enough to finish it.
SCHEMA = {"type": "array", "minItems": 1000, "items": PERSON | {"required": ["name", "age"]}}


class Sizes(NamedTuple):
    """How much work each row of the table has."""

    streams: int
    prompt: int
    long_prompt: int
    steps: int  # that are timed, after a quarter as many to warm up


REAL, TINY = Sizes(256, 128, 100_000, 128), Sizes(4, 8, 100, 4)


def save_tokenizer(folder: str, vocab_size: int) -> None:
    """Every byte, and then made-up words, so that a grammar's masks cost about what they do on a real vocabulary."""
    pick, pieces = random.Random(0), dict.fromkeys(["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())])
    while len(pieces) < vocab_size:
        pieces[pick.choice(["", "Ġ"]) + "".join(pick.choices(string.ascii_lowercase, k=pick.randint(2, 9)))] = None
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>").save_pretrained(folder)


def install_adapter(engine: Engine, config, folder: Path) -> str:
    """A random adapter on every linear layer. Returns its key."""
    hidden, inner = config.hidden_size, config.intermediate_size
    queries, keys = (heads * config.head_dim for heads in (config.num_attention_heads, config.num_key_value_heads))
    shapes = {f"self_attn.{name}_proj": (hidden, width) for name, width in (("q", queries), ("k", keys), ("v", keys))}
    shapes |= {"self_attn.o_proj": (queries, hidden), "mlp.down_proj": (inner, hidden)}
    shapes |= {"mlp.gate_proj": (hidden, inner), "mlp.up_proj": (hidden, inner)}
    tensors = {}
    for layer, (name, (inputs, outputs)) in itertools.product(range(config.num_hidden_layers), shapes.items()):
        module = f"base_model.model.model.layers.{layer}.{name}"
        tensors[f"{module}.lora_A.weight"] = (torch.randn(ADAPTER_RANK, inputs) / 100).half()
        tensors[f"{module}.lora_B.weight"] = (torch.randn(outputs, ADAPTER_RANK) / 100).half()
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    digest = hashlib.sha256((folder / "adapter_model.safetensors").read_bytes()).hexdigest()
    options = {"r": ADAPTER_RANK, "lora_alpha": ADAPTER_RANK, "target_modules": "all-linear"}
    prepared, _ = engine.runner.prepare_adapter(AdapterSpec(digest, (AdapterPart(str(folder), options, digest),)))
    engine.runner.install_adapter(digest, prepared)
    return digest


class Table:
    """Times workloads on one engine, and prints a row for each."""

    def __init__(self, engine: Engine, sizes: Sizes) -> None:
        self._engine, self._sizes, self._ids, self._pick = engine, sizes, itertools.count(), random.Random(0)
        capacity = engine.info.num_blocks * BLOCK_SIZE // len(engine.info.cache_groups)
        # With room for each stream to grow, drafts included, so that none is preempted.
        self.streams = min(sizes.streams, capacity // (sizes.prompt + 4 * sizes.steps))
        self.long_prompt = min(sizes.long_prompt, capacity // 2)

    def job(self, prompt: int | None = None, *, grammar=None, adapter=None, **sampling) -> Job:
        """A new prompt, which no cache holds, and a reply that outlasts the timing."""
        job_id = next(self._ids)
        tokens = self._pick.choices(range(self._engine.info.vocab_size), k=prompt or self._sizes.prompt)
        endless = {"max_tokens": self._engine.info.max_model_len - len(tokens), "ignore_eos": True}
        sampling = Sampling(**endless | {"temperature": 1.0, "seed": job_id} | sampling)
        return Job(job_id, tokens, sampling, grammar=grammar, adapter=adapter)

    def row(self, name: str, jobs: list[Job], arriving_prompt: int = 0) -> None:
        """With `arriving_prompt`, each step also reads a new prompt of that length."""
        engine, steps = self._engine, self._sizes.steps
        arrivals = [self.job(arriving_prompt, max_tokens=1) for _ in range(2 * steps if arriving_prompt else 0)]
        every_id, unstarted = [job.id for job in jobs + arrivals], {job.id for job in jobs}
        for job in jobs:
            engine.submit([job])
        while unstarted:
            unstarted -= {output.id for output in self._step()}
        for count in (steps // 4, steps):
            start, tokens = time.perf_counter(), 0
            for _ in range(count):
                if arrivals:
                    engine.submit([arrivals.pop()])
                tokens += sum(len(output.tokens) for output in self._step())
            seconds = time.perf_counter() - start
        engine.cancel(every_id)
        while engine.busy:
            engine.step()
        print(f"{name:<36}{len(jobs):>8}{1000 * seconds / steps:>12.2f}{tokens / seconds:>12,.0f}", flush=True)

    def _step(self):
        outputs = self._engine.step()
        if errors := [output.error for output in outputs if output.error]:
            raise RuntimeError(errors[0])
        return outputs


def time_sampling_and_contexts(table: Table, sizes: Sizes) -> None:
    many, some = range(table.streams), range(max(2, table.streams // 4))
    table.row("Default sampling", [table.job()])
    table.row("Default sampling", [table.job() for _ in range(max(2, table.streams // 16))])
    table.row("Default sampling", [table.job() for _ in many])
    table.row("Top-p and penalties", [table.job(top_p=0.9, repetition_penalty=1.1, presence_penalty=0.5) for _ in many])
    table.row(f"A prompt of {2 * sizes.prompt} in each step", [table.job() for _ in some], 2 * sizes.prompt)
    table.row("Short contexts", [table.job() for _ in some])
    table.row(f"One of them of {table.long_prompt:,}", [table.job(table.long_prompt), *(table.job() for _ in some[1:])])
    if importlib.util.find_spec("llguidance") is None:
        print("Grammars are NOT TIMED: llguidance is not installed")
    else:
        grammar = GrammarSpec(json.dumps({"grammars": [{"json_schema": SCHEMA}]}))
        table.row("A JSON schema", [table.job(grammar=grammar) for _ in some])


def main(arguments: list[str] | None = None) -> None:
    options = parse_options(__doc__, arguments)
    for shape in options.shape:
        sizes = TINY if shape == "tiny" else REAL
        config = shape_config(shape, eos_token_id=0, max_position_embeddings=sizes.long_prompt + 32 * sizes.steps)
        with tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder)
            save_tokenizer(folder, config.vocab_size)
            engine = load_engine(folder, options, max_num_seqs=sizes.streams)
            print(f"{shape:<36}{'streams':>8}{'ms a step':>12}{'tokens/s':>12}")
            time_sampling_and_contexts(Table(engine, sizes), sizes)

            # A server that takes adapters launches their kernels in every step, so it is a start of its own.
            del engine
            engine = load_engine(folder, options, max_num_seqs=sizes.streams, enable_adapter_routes=True)
            keys = [install_adapter(engine, config, Path(folder, f"adapter{index}")) for index in range(ADAPTERS)]
            table = Table(engine, sizes)
            some = range(max(2, table.streams // 4))
            table.row("Adapters on, and none asked for", [table.job() for _ in some])
            table.row(
                f"{ADAPTERS} adapters of rank {ADAPTER_RANK}", [table.job(adapter=keys[i % ADAPTERS]) for i in some]
            )
            del engine, table


if __name__ == "__main__":
    main()
