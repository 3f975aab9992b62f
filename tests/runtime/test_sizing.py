"""What real models get on real cards. The pretend device counts the loader's own allocations, at their real sizes."""

import contextlib
import functools
import gc
import re
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import AutoConfig

from kserve_llm.config import EngineConfig
from kserve_llm.engine.loop import Engine
from kserve_llm.errors import StartupError
from kserve_llm.kernels import check
from kserve_llm.models.ranks import Rank
from kserve_llm.runtime.loader import Loader
from kserve_llm.runtime.start import choose_loader
from kserve_llm.types import BLOCK_SIZE, held_tokens
from tests.support.engine import job
from tests.support.pretend import pretend_gpu
from tests.support.shared import ROOT

pytestmark = pytest.mark.pretend

MIB = 2**20
FIELDS = ("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
FIELDS += ("num_key_value_heads", "head_dim", "max_position_embeddings", "tie_word_embeddings")
MODELS = {
    "Llama-3.2-3B": ("llama", 128_256, 3072, 8192, 28, 24, 8, 128, 131_072, True),
    "Llama-3.1-8B": ("llama", 128_256, 4096, 14_336, 32, 32, 8, 128, 131_072, False),
    "Qwen3-8B": ("qwen3", 151_936, 4096, 12_288, 36, 32, 8, 128, 40_960, False),
    "Gemma-2-9B": ("gemma2", 256_000, 3584, 14_336, 42, 16, 8, 256, 8192, True),
}
CAPABILITIES = {"T4": (7, 5), "L4": (8, 9), "A10": (8, 6), "A100": (8, 0), "H100": (9, 0)}


class SkipLargeWork(TorchDispatchMode):
    """A large result gets its memory, which costs nothing until it is written, but no values."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if func.is_view or not any(tensor.numel() > 2**22 for tensor in tensors):
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            return kwargs.get("out", args[0])
        on_meta = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), args)
        try:
            result = func(*on_meta, **{name: value for name, value in kwargs.items() if name != "device"})
        except (NotImplementedError, RuntimeError):  # its shape depends on values
            return func(*args, **kwargs)
        return tree_map_only(torch.Tensor, lambda each: torch.empty(each.shape, dtype=each.dtype), result)


@contextlib.contextmanager
def loading(folder, model, card, memory, **settings):
    AutoConfig.for_model(**dict(zip(FIELDS, MODELS[model], strict=True)), dtype="bfloat16").save_pretrained(folder)
    device = pretend_gpu(memory=memory * MIB, context=400 * MIB, capability=CAPABILITIES[card], runs_kernels=False)
    with SkipLargeWork(), device as gpu, mock.patch.object(check, "compare"), mock.patch("torch.testing.assert_close"):
        config = EngineConfig(model_id=str(folder), random_weights=True, device="cuda", **settings)
        yield gpu, functools.partial(Loader, config, Rank(), print)
    gc.collect()


@pytest.mark.parametrize(
    ("memory", "gpus", "settings", "ranks"),
    [
        (22_560, 4, {}, 1),
        (15_000, 4, {}, 4),
        (15_000, 3, {}, 2),  # three do not divide its heads
        (15_000, 4, {"tensor_parallel_size": 2}, 2),
        (15_000, 4, {"tensor_parallel_size": 1}, "or take a smaller model$"),
        (6000, 2, {}, "Splitting it over the 2 GPUs fails too: the model needs"),
        (15_000, 2, {"model_path": "packed"}, "fails too: .* needs the fused decoder"),
    ],
)
def test_a_model_that_does_not_fit_one_gpu_is_split(tmp_path, memory, gpus, settings, ranks):
    with loading(tmp_path, "Llama-3.1-8B", "L4", memory, **settings) as (_, new_loader):
        config = new_loader.args[0]
        with (
            mock.patch("torch.cuda.device_count", return_value=gpus),
            mock.patch("kserve_llm.runtime.loader.select_kernels"),
        ):
            if isinstance(ranks, int):
                assert choose_loader(config, print).rank.count == ranks
            else:
                with pytest.raises(StartupError, match=ranks):
                    choose_loader(config, print)


def test_an_l4_caches_25000_tokens_of_the_8b_model(tmp_path):
    with loading(tmp_path, "Llama-3.1-8B", "L4", 22_560) as (_, new_loader):
        loader = new_loader()
        assert loader.divide_memory(loader.read_network(), None).blocks * BLOCK_SIZE >= 25_000


@pytest.mark.slow
def test_the_largest_step_fits_in_what_was_left_for_it(tmp_path):
    with loading(tmp_path, "Llama-3.1-8B", "L4", 22_560) as (gpu, new_loader):
        loader = new_loader()
        with mock.patch("kserve_llm.runtime.stepper.Stepper.start_capturing"):
            runner = loader.make_runner(loader.read_network())
        info, engine = runner.info, Engine(runner, loader.config)
        assert (info.dtype, info.max_num_seqs, info.max_num_batched_tokens) == ("bfloat16", 256, 2048)
        assert info.num_blocks * BLOCK_SIZE >= 25_000

        # Every token and every sequence that a step may hold, with the costliest sampling.
        torch.cuda.reset_peak_memory_stats()
        costly = {"temperature": 1.0, "top_p": 0.9, "typical_p": 0.9, "frequency_penalty": 0.5, "top_logprobs": 20}
        engine.submit([job(index, [index] * 8, **costly) for index in range(256)])
        engine.step()
        assert len(engine.scheduler.running) == 256
        assert 0.87 * gpu.memory < gpu.context + gpu.peak <= 0.9 * gpu.memory


def table():
    """The manual's rows, by card."""
    page = (ROOT / "docs/gpu.md").read_text()
    header, *rows = re.findall(r"(?m)^\| (?:Card|T4|L4|A10|A100|H100)\b.*", page)
    names, *cells = ([cell.strip() for cell in line.strip("|").split("|")] for line in (header, *rows))
    return [dict(zip(names, row, strict=True)) for row in cells]


@pytest.mark.slow
@pytest.mark.parametrize("row", table(), ids=lambda row: row["Card"])
def test_the_manuals_table_is_what_the_loader_computes(row, tmp_path):
    card, memory = row["Card"].split(",")[0], int(row["MiB"].replace(",", ""))
    computed = {"Card": row["Card"], "MiB": row["MiB"]}
    for column in (*MODELS, "Llama-3.1-8B, FP8 cache"):
        model, _, fp8 = column.partition(",")
        with loading(tmp_path, model, card, memory, kv_cache_dtype="fp8" if fp8 else "auto") as (_, new_loader):
            try:
                loader = new_loader()
                divided = loader.divide_memory(network := loader.read_network(), None)
            except StartupError:
                computed[column] = "Refused"
                continue
        step = loader._limits.max_num_batched_tokens
        tokens = held_tokens(network.cache_groups(), divided.blocks, divided.max_model_len, step)
        del network  # or its memory would count against the next model's
        computed |= {
            column: f"{tokens // 1000 * 1000:,}",
            "Tokens a step": f"{step:,}",
        }
    assert computed == row
