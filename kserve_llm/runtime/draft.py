"""The settings of a draft model, and what it must have in common with the model that it drafts for."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from kserve_llm.config import EngineConfig
from kserve_llm.errors import StartupError
from kserve_llm.models.network import Network
from kserve_llm.storage.tokenizer import read_tokenizer

STEP_TOKENS = 256  # the most that it reads in one pass
_MOST_PADDING = 512  # ids that only one vocabulary has: a family pads each of its sizes differently
_OWN_FLAGS = {"--model_id": "--draft_model", "--model_revision": "--draft_revision", "--gguf_file": "--draft_gguf_file"}


def draft_config(config: EngineConfig, device: torch.device, threads: int) -> EngineConfig:
    """It runs whole on one device."""
    return EngineConfig(
        model_id=config.draft_model,
        model_revision=config.draft_revision,
        gguf_file=config.draft_gguf_file,
        trust_remote_code=config.trust_remote_code,
        allow_pickle=config.allow_pickle,
        random_weights=config.random_weights,
        device=str(device),
        dtype=config.dtype,
        kernels=config.kernels,
        threads=threads,
        max_images=0,
        gpu_memory_utilization=config.gpu_memory_utilization,
    )


def made_cheaper(config: EngineConfig) -> EngineConfig:
    """On a CPU, int8 halves the bytes that a pass waits for, and costs hardly any guesses."""
    return replace(config, quantize="int8") if config.device == "cpu" and config.kernels != "reference" else config


@contextlib.contextmanager
def draft_errors() -> Iterator[None]:
    """Say which of the two models a refusal is about."""
    try:
        yield
    except StartupError as error:
        message = str(error)
        for flag, own in _OWN_FLAGS.items():
            message = message.replace(flag, own)
        raise StartupError(f"--draft_model: {message}") from None


def check_vocabulary(model: Path, draft: Path, trust_remote_code: bool) -> None:
    """Added tokens may differ, since a family renames the spare ones from one release to the next."""
    tokenizers = [read_tokenizer(folder, trust_remote_code) for folder in (model, draft)]
    ours, theirs = ({index: token for token, index in each.get_vocab().items()} for each in tokenizers)
    needs = "its vocabulary must be the model's"
    if abs(len(ours) - len(theirs)) > _MOST_PADDING:
        raise StartupError(f"{needs}, but it has {len(theirs):,} tokens and the model has {len(ours):,}")
    added = {index for each in tokenizers for index in each.added_tokens_decoder}
    for index in sorted((ours.keys() & theirs.keys()) - added):
        if ours[index] != theirs[index]:
            raise StartupError(f"{needs}, but its token {index} is {theirs[index]!r} and the model's {ours[index]!r}")


def check_paged(network: Network, whose: str) -> None:
    if not all(group.paged for group in network.cache_groups()):
        raise StartupError(f"{whose} runs on the {network.path} path, whose cache cannot take back a wrong guess")


def check_drafter(network: Network) -> None:
    check_paged(network, "it")
    if network.state_bytes:
        raise StartupError("it has recurrent layers, which only the model itself may have")
