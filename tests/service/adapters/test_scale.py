"""A thousand adapters through room for 32, and the example that trains two."""

import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support.adapters import WEIGHTS, peft_model, save_adapter, save_variant
from tests.support.runner import reference_logprobs
from tests.support.server import serve
from tests.support.shared import ROOT
from tests.support.tiny import tiny_tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
PROMPT = "this is a test of the fox and the world " * 2


def test_a_thousand_adapters(tiny_model, tmp_path):
    first = save_adapter(tiny_model, tmp_path / "first", r=32)
    folders = [save_variant(first, tmp_path / "all" / f"a{seed}", seed) for seed in range(1000)]
    flags = ["--adapter_dir", tmp_path / "all", "--max_adapters", 32, "--kv_cache_size", "4Mi"]
    with serve(tiny_model, *flags) as server, httpx.Client(base_url=server.url, timeout=600) as http:

        def ask(folder, salt="together"):
            parameters = {"max_tokens": 6, "temperature": 1, "seed": 1, "ignore_eos": True, "details": True}
            body = {"text_input": PROMPT, "parameters": parameters | {"cache_salt": salt}}
            response = http.post(f"/v2/models/{folder.name}/generate", json=body).raise_for_status()
            return tuple((token["id"], token["logprob"]) for token in response.json()["details"]["logprobs"])

        def memory():
            root = psutil.Process(server.process.pid)
            return sum(each.memory_info().rss for each in (root, *root.children(recursive=True)))

        with ThreadPoolExecutor(48) as clients:
            replies = list(clients.map(ask, folders[:300]))
            early = memory()
            replies += clients.map(ask, folders[300:])
        growth, passed_through = memory() - early, 700 * (first / WEIGHTS).stat().st_size
        print(f"memory grew by {growth / 1e6:.1f} MB while {passed_through / 1e6:.0f} MB of adapters passed through")
        assert growth < passed_through / 10
        assert server.metric("kserve_llm_resident_adapters") == 32
        assert len(set(replies)) == len(http.get("/v1/models").json()["data"]) - 1 == 1000
        assert replies == [ask(folder, "alone") for folder in folders]

    prompt = tiny_tokenizer().encode(PROMPT)
    for index in random.Random(0).sample(range(1000), 20):
        ids, logprobs = zip(*replies[index], strict=True)
        (theirs,) = reference_logprobs(peft_model(tiny_model, folders[index]), [[*prompt, *ids[:-1]]])
        assert logprobs == pytest.approx(theirs[-6:][range(6), list(ids)].tolist(), abs=2e-4)


def test_the_example_trains_two_adapters_that_answer_differently():
    run = subprocess.run([sys.executable, "examples/train_adapters.py"], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    print(run.stdout)
    answers = dict(line.split(": ", 1) for line in run.stdout.splitlines()[-3:])
    for word, speaker in {"matey": "pirate", "sir": "butler"}.items():
        assert [model for model, answer in answers.items() if word in answer] == [speaker]
    assert all("Rome" in answer for answer in answers.values())
