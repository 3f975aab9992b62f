"""Texts a second on all-MiniLM-L6-v2 in float32: ours through HTTP, and two peers in this process, in turns.

python -m benchmarks.embeddings [--rounds 3] [--requests 16]
"""

import argparse
import asyncio
import base64
import os
import random
import statistics
import time
from collections.abc import Callable

import aiohttp
import numpy as np
import onnxruntime
import orjson
import torch
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer

from benchmarks.support import servers

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
# Texts in a request, their least and most tokens, clients, and how many times `--requests` are sent.
WORKLOADS = {"batches": (32, 8, 256, 2, 1), "short": (1, 8, 24, 16, 50)}
Embedder = Callable[[list[list[str]], int], list[np.ndarray]]  # from requests and a number of clients


def through_http(url: str) -> Embedder:
    async def drive(requests: list[list[str]], clients: int) -> list[np.ndarray]:
        waiting, replies = list(enumerate(requests))[::-1], {}

        async def client(session: aiohttp.ClientSession) -> None:
            while waiting:
                index, texts = waiting.pop()
                body = {"input": texts, "encoding_format": "base64"}  # as OpenAI's own client asks
                async with session.post(f"{url}/v1/embeddings", json=body, raise_for_status=True) as response:
                    data = orjson.loads(await response.read())["data"]
                replies[index] = np.stack([np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in data])

        async with aiohttp.ClientSession() as session:
            await asyncio.gather(*(client(session) for _ in range(clients)))
        return [replies[index] for index in range(len(requests))]

    return lambda requests, clients: asyncio.run(drive(requests, clients))


def onnx_runtime(tokenizer, threads: int) -> Embedder:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_MODEL, "onnx/model.onnx"), options)

    def embed(texts: list[str]) -> np.ndarray:
        inputs = tokenizer(texts, padding=True, return_tensors="np", return_token_type_ids=True)
        states = session.run(None, dict(inputs))[0]
        sums = (inputs["attention_mask"][:, None].astype(np.float32) @ states)[:, 0]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    return lambda requests, _: [embed(texts) for texts in requests]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=16)
    args, threads, rng = parser.parse_args(), len(os.sched_getaffinity(0)), random.Random(0)
    torch.set_num_threads(threads)
    model = SentenceTransformer(MODEL, device="cpu", model_kwargs={"dtype": torch.float32})
    words = sorted(word for word in model.tokenizer.get_vocab() if word.isascii() and word.isalpha())  # a token each
    with servers.ours("--dtype", "float32", "--device", "cpu", model=MODEL) as server:
        embedders: dict[str, Embedder] = {
            "kserve-llm": through_http(server.url),
            "sentence-transformers": lambda requests, _: [model.encode(texts) for texts in requests],
            "ONNX Runtime": onnx_runtime(model.tokenizer, threads),
        }
        for workload, (size, least, most, clients, times) in WORKLOADS.items():
            requests = [
                [" ".join(rng.choices(words, k=rng.randint(least, most) - 2)) for _ in range(size)]
                for _ in range(args.requests * times)
            ]
            rates: dict[str, list[float]] = {name: [] for name in embedders}
            ours, *others = (np.concatenate(embed(requests[:times], clients)) for embed in embedders.values())
            for other in others:  # that was the warm-up too
                np.testing.assert_allclose(ours, other, atol=1e-4)
            for _ in range(args.rounds):
                for name, embed in embedders.items():
                    time.sleep(0.3)  # the last one's threads stop spinning
                    start = time.perf_counter()
                    embed(requests, clients)
                    rates[name].append(len(requests) * size / (time.perf_counter() - start))
            medians = {name: statistics.median(each) for name, each in rates.items()}
            for name, rate in medians.items():
                ratio = medians["kserve-llm"] / rate
                print(f"{workload:8} {name:22} {rate:7.1f} texts a second; ours is {ratio:.2f} times that", flush=True)


if __name__ == "__main__":
    main()
