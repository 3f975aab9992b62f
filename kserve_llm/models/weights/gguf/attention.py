"""How GGUF holds Llama 4's attention in chunks, and DeepSeek's latent attention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kserve_llm.errors import StartupError
from kserve_llm.models.fused.families import Architecture
from kserve_llm.models.weights.gguf.metadata import Metadata

YARN_MULTIPLIER = "rope.scaling.yarn_log_multiplier"
_EXPANSION = "self_attn.kv_b_proj.weight"
LATENT_NAMES = {
    "self_attn.q_a_proj.weight": "attn_q_a.weight",
    "self_attn.q_a_layernorm.weight": "attn_q_a_norm.weight",
    "self_attn.q_b_proj.weight": "attn_q_b.weight",
    "self_attn.kv_a_proj_with_mqa.weight": "attn_kv_a_mqa.weight",
    "self_attn.kv_a_layernorm.weight": "attn_kv_a_norm.weight",
    _EXPANSION: "attn_kv_b.weight",  # older files have this, and newer ones the next two
    f"{_EXPANSION}.keys": "attn_k_b.weight",
    f"{_EXPANSION}.values": "attn_v_b.weight",
}


def llama4_settings(metadata: Metadata, depth: int) -> dict[str, Any]:
    """The file says little, so the chunks' size and the temperature are those of the published models."""
    in_chunks, experts = metadata.stated.get("attention.sliding_window") != 0, metadata.count("expert_count", 0)
    rotates = metadata.pattern("attention.sliding_window_pattern", 4 * in_chunks, depth)
    return {
        "intermediate_size_mlp": metadata.count("feed_forward_length"),
        "interleave_moe_layer_step": metadata.count("interleave_moe_layer_step", 1),
        "moe_layers": None if experts else [],
        "no_rope_layers": [int(each) for each in rotates],
        "layer_types": ["chunked_attention" if in_chunks and each else "full_attention" for each in rotates],
        "attention_chunk_size": 8192,
        "attn_temperature_tuning": in_chunks,
        "use_qk_norm": experts != 128,  # which Maverick alone has
    }


def latent_settings(metadata: Metadata, rope: dict[str, Any]) -> dict[str, Any]:
    if not any(name.endswith(".exp_probs_b.bias") for name in metadata.tensors):
        raise StartupError(f"{metadata.path} does not choose its experts as DeepSeek-V3 does: take its safetensors")
    rotated = metadata.count("rope.dimension_count")
    # Newer files give the plain keys to what is cached.
    key, value = (
        metadata.count(f"attention.{part}_length_mla", None) or metadata.count(f"attention.{part}_length")
        for part in ("key", "value")
    )
    if key <= rotated:
        raise StartupError(f"{metadata.path} is damaged: RoPE covers {rotated} of a head's {key} features")
    rope = {name: each for name, each in rope.items() if name != "partial_rotary_factor"}
    if rope["rope_type"] == "yarn" and (multiplier := metadata.number(YARN_MULTIPLIER, None)):
        del rope["attention_factor"]  # the whole score is scaled, and not its rotated part alone
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), 10 * multiplier)
    return {
        "num_key_value_heads": metadata.count("attention.head_count"),
        "q_lora_rank": metadata.count("attention.q_lora_rank", None),
        "kv_lora_rank": metadata.count("attention.kv_lora_rank"),
        "head_dim": rotated,
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": key - rotated,
        "v_head_dim": value,
        "rope_parameters": rope,
    }


def joined_expansion(read: Callable[..., Tensor], name: str, model: Architecture) -> Tensor:
    """The matrix that expands a latent, from its two halves for each head. That of the keys is stored transposed."""
    latent, unrotated, value = map(model.setting, ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim"))
    keys = read(f"{name}.keys", model.heads, latent, unrotated).float()
    return torch.cat((keys.mT, read(f"{name}.values", model.heads, value, latent).float()), dim=1).flatten(0, 1)
