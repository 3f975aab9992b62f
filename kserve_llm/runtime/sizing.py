"""How long, how many, and how much cache: the defaults that follow from the model and the hardware."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kserve_llm.config import EngineConfig
from kserve_llm.errors import StartupError
from kserve_llm.kernels.sampling import MAX_DRAFT_ROWS
from kserve_llm.kernels.weight import FORMATS, Format
from kserve_llm.models.ranks import Rank
from kserve_llm.system.hardware import format_size, free_memory
from kserve_llm.types import BLOCK_SIZE, CacheGroup, blocks_for, held_tokens

logger = logging.getLogger(__name__)

_CONTEXT_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_target_positions")
_UNSTATED_CONTEXT = 2048
_HEADROOM = 256 * 2**20  # for what is not counted: a step's temporaries, graphs, the allocator's slack
_CPU_CACHE_SHARE = 0.5  # the rest is for the server's process, and for neighbours on the machine
_ADAPTER_SHARE = 0.2
_STATE_SHARE = 0.5  # of the cache, at most, for recurrent states
_STATES_A_SEQUENCE = 4  # its own, and those that are saved from its prompt and its reply
_FEWEST_STATES = 2  # one that a prompt starts from, and one that it writes


class DoesNotFit(StartupError):
    """The weights need more memory than the device has."""


class Limits(NamedTuple):
    """The most that a sequence and a step may hold."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int


class Needs(NamedTuple):
    """What sequences take in the cache."""

    groups: tuple[CacheGroup, ...]
    token_bytes: int  # in a block of any group, a draft model's share included
    state_bytes: int


class Memory(NamedTuple):
    """How the memory beside the weights is divided, and the context that fits in it."""

    blocks: int
    max_model_len: int
    adapter_memory: int
    state_rows: int = 0

    def cache_bytes(self, token_bytes: int, state_bytes: int) -> int:
        return self.blocks * BLOCK_SIZE * token_bytes + self.state_rows * state_bytes


def choose_limits(config: EngineConfig, hf_config: Any, device: torch.device) -> Limits:
    context = _context_length(hf_config.get_text_config())
    if config.max_model_len and context and config.max_model_len > context:
        raise StartupError(f"--max_model_len must be at most the model's {context} tokens, got {config.max_model_len}")
    sequences, tokens = (256, _gpu_step_tokens(device)) if device.type == "cuda" else (64, 512)
    sequences = config.max_num_seqs or min(sequences, config.max_num_batched_tokens or sequences)
    tokens = config.max_num_batched_tokens or max(tokens, sequences)
    return Limits(config.max_model_len or context or _UNSTATED_CONTEXT, sequences, tokens)


def _gpu_step_tokens(device: torch.device) -> int:
    """A longer step takes memory from the cache and holds up every stream, so only a large, fast card gets one."""
    card = torch.cuda.get_device_properties(device)
    return 8192 if card.total_memory >= 70 * 2**30 and card.major >= 9 else 2048


def spare_memory(config: EngineConfig, device: torch.device, rank: Rank) -> int:
    """What this rank may still take. On a GPU, what other processes use counts against the share."""
    if device.type != "cuda":
        return free_memory() // rank.count
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return int(free - total * (1 - config.gpu_memory_utilization))


def check_weights_fit(bytes_in: Callable[[Format], int], format: Format, spare: int, device: torch.device) -> None:
    if (size := bytes_in(format)) + _HEADROOM > spare:
        ways = ["raise the memory limit" if device.type == "cpu" else "raise --gpu_memory_utilization"]
        ways += ["raise --tensor_parallel_size"] if device.type == "cuda" else []
        ways += [f"pass --quantize {name}" for name, other in FORMATS.items() if name and bytes_in(other) < size]
        raise DoesNotFit(
            f"the model needs {format_size(size + _HEADROOM)}, but {format_size(max(0, spare))} of memory is free "
            f"on {device}: {', '.join(ways)}, or take a smaller model"
        )


def divide_memory(config: EngineConfig, limits: Limits, spare: int, needs: Needs, device: torch.device) -> Memory:
    """Share what the weights left between adapters, the KV cache and recurrent states."""
    adapter_memory = 0
    if config.serves_adapters:
        adapter_memory = config.adapter_memory or int(max(0, spare) * _ADAPTER_SHARE)
    left = max(0, spare - adapter_memory)
    block_bytes = BLOCK_SIZE * max(1, needs.token_bytes)
    free = f"{format_size(left)} is free on {device} beside the weights{' and adapters' if adapter_memory else ''}"
    if config.kv_cache_size and config.kv_cache_size > left:
        raise StartupError(f"--kv_cache_size is {format_size(config.kv_cache_size)}, but only {free}")
    size = config.kv_cache_size or (left - _HEADROOM if device.type == "cuda" else int(left * _CPU_CACHE_SHARE))
    if size < (least := len(needs.groups) * block_bytes + _FEWEST_STATES * needs.state_bytes):
        if config.kv_cache_size:
            raise StartupError(f"--kv_cache_size must be at least {least} bytes, for {BLOCK_SIZE} tokens")
        raise StartupError(f"no memory is left for the KV cache: only {free}")
    rows, length = _state_rows(limits, size, needs), limits.max_model_len
    blocks = (size - rows * needs.state_bytes) // block_bytes
    if not (config.kv_cache_size and needs.token_bytes):
        blocks = min(blocks, limits.max_num_seqs * len(needs.groups) * blocks_for(length))

    capacity = held_tokens(needs.groups, blocks, length, limits.max_num_batched_tokens)
    if capacity < length and config.max_model_len:
        logger.warning("The KV cache holds %d tokens, less than --max_model_len: longer requests are refused", capacity)
    elif capacity < length:
        logger.warning("The context is %d tokens, not the model's %d: the KV cache holds no more", capacity, length)
        length = capacity
    return Memory(blocks, length, adapter_memory, rows)


def _state_rows(limits: Limits, size: int, needs: Needs) -> int:
    if not needs.state_bytes:
        return 0
    for_blocks = max(size * (1 - _STATE_SHARE), len(needs.groups) * BLOCK_SIZE * needs.token_bytes)
    wanted = _STATES_A_SEQUENCE * limits.max_num_seqs + MAX_DRAFT_ROWS
    return max(_FEWEST_STATES, min(wanted, int(size - for_blocks) // needs.state_bytes))


def _context_length(config: Any) -> int | None:
    lengths = (getattr(config, name, None) for name in _CONTEXT_NAMES)
    length = next((length for length in lengths if isinstance(length, int) and length > 0), None)
    rope = getattr(config, "rope_parameters", None) or {}
    if length and rope.get("rope_type") == "yarn" and rope.get("factor"):
        # YaRN is often switched on by hand, with the stated length left as it was.
        return max(length, int(rope["factor"] * rope["original_max_position_embeddings"]))
    return length
