"""What cannot be served stops the start with one line that names the file."""

import contextlib
import copy
import random

import pytest
import torch

from kserve_llm.config import EngineConfig
from kserve_llm.errors import StartupError
from kserve_llm.models.config import read_config
from kserve_llm.models.fused.rope import NotFused
from kserve_llm.models.weights.select import open_checkpoint
from kserve_llm.storage.gguf import read_header
from tests.support.checkpoints.gguf_files import Source
from tests.support.runner import load


@pytest.fixture(scope="module")
def original(tiny_model):
    return Source(tiny_model)


@pytest.fixture
def source(original):
    source = copy.copy(original)
    source.metadata, source.tensors = dict(original.metadata), dict(original.tensors)
    return source


def refusal(file, **settings):
    with pytest.raises(StartupError) as caught:
        load(file, **settings)
    assert "\n" not in str(caught.value)
    return str(caught.value).replace(str(file), "FILE")


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.type": "adapter"}, "FILE is an adapter"),
        ({"llama.expert_count": 8}, "llama.expert_used_count in FILE must be a positive integer"),
        ({"llama.expert_count": 8, "llama.expert_used_count": 9}, "a token cannot choose 9 of 8 experts"),
        ({"llama.expert_count": 8, "llama.expert_used_count": 2}, "which has no place in its architecture"),
        ({"llama.pooling_type": 3}, "FILE is an embedding model"),
        ({"llama.attention.causal": False}, "FILE is not a causal language model"),
        ({"llama.block_count": None}, "llama.block_count in FILE must be a positive integer"),
        ({"llama.block_count": 2**30}, "FILE is damaged: it states 1,073,741,824 layers"),
        ({"llama.block_count": 3}, "FILE has no blk.2."),
        ({"llama.block_count": 1}, "FILE holds the tensor 'blk.1."),
        ({"llama.attention.head_count_kv": [2, 1]}, "the same for every layer, got [2, 1]"),
        ({"llama.feed_forward_length": 128}, "in FILE has the shape [96, 64], but the metadata implies [128, 64]"),
        ({"llama.rope.freq_base": "high"}, "llama.rope.freq_base in FILE must be a positive number"),
        ({"llama.rope.scaling.type": "longrope"}, "FILE has the RoPE scaling 'longrope', but no factors"),
        ({"llama.rope.dimension_count": 8}, "FILE is GGUF, which only the fused decoder reads, but RoPE covers part"),
    ],
)
def test_metadata(tmp_path, source, metadata, message):
    source.metadata |= metadata
    assert message in refusal(source.write(tmp_path / "m.gguf"))


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("output.bias", torch.ones(8), "FILE holds the tensor 'output.bias', which has no place"),
        ("rope_freqs.weight", torch.zeros(8), "FILE is damaged: rope_freqs.weight must hold 8 positive numbers"),
        ("output_norm.weight", torch.full((64,), torch.nan), "FILE is damaged: output_norm.weight holds values that"),
    ],
)
def test_tensors(tmp_path, source, name, tensor, message):
    source.tensors[name] = tensor
    assert message in refusal(source.write(tmp_path / "m.gguf"))


def test_an_unknown_architecture_is_named(tmp_path, source):
    source.architecture = "mamba"
    assert "FILE is of the architecture 'mamba'" in refusal(source.write(tmp_path / "m.gguf"))


def test_flags_that_cannot_apply(tmp_path, source):
    file = source.write(tmp_path / "m.gguf", "Q4_0")
    assert "only the fused decoder reads, but --model_path is packed" in refusal(file, model_path="packed")
    assert "already quantized with GGUF Q4_0" in refusal(file, quantize="int8")
    assert "--gguf_file Q8_0 matches none" in refusal(file, gguf_file="Q8_0")


def test_damaged_files(tmp_path, source):
    file = source.write(tmp_path / "m.gguf", "Q4_0")
    whole, tensors = file.read_bytes(), read_header(file).tensors
    scale = tensors["blk.1.ffn_up.weight"].offset + 18 * 5
    kind = whole.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 2 * 8
    norm = whole.index(b"output_norm.weight") + len("output_norm.weight") + 4 + 8
    cases = {
        "FILE is cut short: it has": whole[:-100],
        "FILE is cut short or damaged: its header": whole[:1000],
        "FILE is not a GGUF file": b"<html>" + whole,
        "FILE is a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
        "FILE is of GGUF version 1": whole[:4] + b"\1" + whole[5:],
        "FILE is big-endian": whole[:4] + whole[7:3:-1] + whole[8:],
        "FILE holds 'token_embd.weight' in the type 200": whole[:kind] + bytes([200]) + whole[kind + 1 :],
        "FILE holds 'output_norm.weight' in the type I32": whole[:norm] + bytes([26]) + whole[norm + 1 :],
        "misaligned or overlaps another tensor": whole[: kind + 4] + bytes([32]) + whole[kind + 5 :],
        "FILE is damaged: blk.1.ffn_up.weight holds": whole[:scale] + b"\xff\xff" + whole[scale + 2 :],
    }
    for message, content in cases.items():
        file.write_bytes(content)
        assert message in refusal(file)


def test_a_missing_part_is_named(tmp_path, source):
    first = source.write(tmp_path / "m.gguf", split_max_tensors=15)
    (tmp_path / "m-00002-of-00002.gguf").unlink()
    assert "m-00002-of-00002.gguf is missing" in refusal(first)
    assert "FILE belongs to a model of 2 files" in refusal(first.rename(tmp_path / "renamed.gguf"))


def test_a_missing_first_part_is_named(tmp_path, source):
    source.write(tmp_path / "m.gguf", split_max_tensors=15).unlink()
    for given in (tmp_path, tmp_path / "m-00002-of-00002.gguf"):
        assert refusal(given).endswith("m-00001-of-00002.gguf is missing")


def test_any_damage_to_the_header_is_refused_or_harmless(tmp_path, source):
    source.metadata = {key: value for key, value in source.metadata.items() if not key.startswith("tokenizer.")}
    file, generator, config = source.write(tmp_path / "m.gguf", "Q4_0"), random.Random(0), EngineConfig()
    whole, end = file.read_bytes(), min(tensor.offset for tensor in read_header(file).tensors.values())
    messages = []
    for _ in range(400):
        damaged = bytearray(whole)
        damaged[generator.randrange(end)] = generator.choice([0, 1, 255, generator.randrange(256)])
        file.write_bytes(damaged)
        try:
            with contextlib.suppress(NotFused):  # which the loader puts into words
                open_checkpoint(file, read_config(file, config), config)
        except StartupError as error:
            messages.append(str(error))
    assert len(messages) > 200
    assert [message for message in messages if str(file) not in message or "\n" in message] == []
