"""A ready server holds its model's file and at most 1 GB besides, even with a vocabulary as large as Gemma's."""

import itertools
import string

import psutil
import pytest
import torch

from tests.support.checkpoints.gguf_files import Source
from tests.support.server import serve, wait_for


@pytest.mark.slow
@pytest.mark.skipif(torch.version.cuda is not None, reason="the limit is for the CPU build of torch")
def test_a_ready_server_holds_at_most_a_gigabyte_besides_its_file(tiny_model, tmp_path):
    source, characters = Source(tiny_model), string.ascii_letters + string.digits
    words = ["".join(word) for length in (2, 3) for word in itertools.product(characters, repeat=length)]
    for key, more in {"tokens": words, "scores": [-1e4] * len(words), "token_type": [1] * len(words)}.items():
        source.metadata[f"tokenizer.ggml.{key}"] += more
    for name in source.tensors.keys() & {"token_embd.weight", "output.weight"}:
        source.tensors[name] = torch.nn.functional.pad(source.tensors[name], (0, 0, 0, len(words)))
    file = source.write(tmp_path / "model.gguf", "Q8_0")
    with serve(file) as server:
        wait_for(lambda: "is ready" in server.log(), "the summary")
        web = psutil.Process(server.process.pid)
        held = sum(process.memory_full_info().pss for process in [web, *web.children(recursive=True)])
    assert held - file.stat().st_size <= 10**9
