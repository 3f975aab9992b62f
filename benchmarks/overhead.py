"""What the engine and the HTTP layer cost by themselves. These costs are what would starve a GPU.

python -m benchmarks.overhead
"""

import asyncio
import statistics
import tempfile
import time
from dataclasses import replace

import torch

from benchmarks.support import load, servers
from kserve_llm.engine.loop import Engine
from tests.support.engine import job, load_engine
from tests.support.tiny import save_tiny_model

STREAMS = 256


class FreeRunner:
    """A model that costs nothing."""

    def __init__(self, info):
        self.info, self.local, self.draft = info, self, None

    def forward(self, batch):
        return torch.empty(len(batch.scored_rows), 0)

    def logits(self, states, adapters):
        return torch.zeros(len(states), self.info.vocab_size)

    def release(self, sequence_id):
        pass


def decode_step_ms(engine: Engine, sequences: int, steps: int) -> float:
    engine.submit([job(index, [index + 3] * 128, 1000, temperature=1.0, seed=index) for index in range(sequences)])
    while len(engine.step()) < sequences:
        pass
    times = []
    for _ in range(steps):
        start = time.perf_counter()
        engine.step()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def main() -> None:
    real = load_engine(servers.MODEL, kv_cache_size="1Gi", speculation=False)
    model_ms = decode_step_ms(real, 16, 30)
    info = replace(real.info, vocab_size=512, max_num_seqs=STREAMS, max_num_batched_tokens=8192, num_blocks=2**15)
    own_ms = decode_step_ms(Engine(FreeRunner(info), real.config), STREAMS, 300)
    print(f"A step of {servers.MODEL} at batch 16: {model_ms:.1f} ms")
    print(f"The engine's own step with {STREAMS} sequences: {own_ms:.2f} ms, {own_ms / model_ms:.3f} of that")

    with tempfile.TemporaryDirectory() as folder:
        shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
        save_tiny_model(folder, num_hidden_layers=1, **shape)
        with servers.ours("--max_num_seqs", STREAMS, "--threads", 1, "--no_speculation", model=folder) as server:
            bodies = [{"prompt": "hello", "max_tokens": 512, "ignore_eos": True}] * STREAMS
            rates = [asyncio.run(load.drive(server.url, STREAMS, bodies))["tokens_per_s"] for _ in range(3)]
    print(f"Through HTTP, {STREAMS} streams of a near-empty model: {statistics.median(rates):.0f} tokens a second")


if __name__ == "__main__":
    main()
