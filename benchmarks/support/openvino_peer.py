"""One workload on OpenVINO GenAI's continuous batching. It runs in process, so it pays nothing for HTTP.

`benchmarks.compare` runs this with the Python of a venv that has openvino-genai.
"""

import json
import random
import sys
import time

import openvino_genai as genai

from benchmarks.support.workloads import SAMPLING, WORKLOADS, Workload, prompts


def run(pipeline: genai.ContinuousBatchingPipeline, workload: Workload, rng: random.Random) -> dict:
    config = genai.GenerationConfig(max_new_tokens=workload.new_tokens, do_sample=True, **SAMPLING)
    waiting, running, tokens = prompts(workload, rng), [], 0
    start = time.perf_counter()
    while waiting or running:
        while waiting and len(running) < workload.clients:
            running.append(pipeline.add_request(rng.getrandbits(31), waiting.pop(), config))
        pipeline.step()
        for handle in [each for each in running if each.get_status() != genai.GenerationStatus.RUNNING]:
            tokens += len(handle.read_all()[0].generated_ids)
            running.remove(handle)
    return {"tokens": tokens, "tokens_per_s": round(tokens / (time.perf_counter() - start), 2)}


def main(folder: str, name: str, *flags: str) -> None:
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.enable_prefix_caching, scheduler.max_num_batched_tokens = 2, True, 512
    with open("/proc/cpuinfo") as cpu:
        precision = "bf16" if "avx512_bf16" in cpu.read() else "f16"
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", {"KV_CACHE_PRECISION": precision})
    rng = random.Random()
    run(pipeline, Workload(clients=1, requests=1, shared_tokens=0, own_tokens=8, new_tokens=4), rng)
    workload = WORKLOADS[name]
    if "--wave" in flags:
        workload = workload._replace(requests=workload.clients)
    print(json.dumps(run(pipeline, workload, rng)))


if __name__ == "__main__":
    main(*sys.argv[1:])
