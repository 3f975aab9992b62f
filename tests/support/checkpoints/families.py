"""A tiny model of each fused family, with everything switched on that the family has."""

import torch
from safetensors.torch import load_file, save_file

from tests.support.tiny import save_tiny_model

WINDOW = 20
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 24, **_MIXED}

_ROUTED = {"num_experts_per_tok": 3, "moe_intermediate_size": 48}
_BALANCED = _ROUTED | {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}

_DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 32,
}
_DELTA |= {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
}
_SHARED = _ROUTED | {"num_experts": 6, "shared_expert_intermediate_size": 32}
_CONVOLUTIONS = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.3,
    "logits_scaling": 2.0,
}
_MAMBA = _MULTIPLIERS | {"mamba_n_heads": 8, "mamba_d_state": 24, "shared_intermediate_size": 32, "rms_norm_eps": 0.01}
_MAMBA |= {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}


def _rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


def _long_rope(pairs, **parameters):
    short, long = ([1 + step * index for index in range(pairs)] for step in (0.1, 1.5))
    rope = _rope("longrope", short_factor=short, long_factor=long, **parameters)
    return rope | {"original_max_position_embeddings": 40}


_LLAMA4 = {"head_dim": 32, "num_local_experts": 4, "intermediate_size_mlp": 80, "moe_layers": [1]}
_LLAMA4 |= {"no_rope_layers": [1, 0], "attention_chunk_size": WINDOW + 4, "floor_scale": 8, "attn_scale": 0.5}
_LATENT = _BALANCED | {"first_k_dense_replace": 1, "num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 48}
_LATENT |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 24, "v_head_dim": 32}
_GEMMA4 = {"head_dim": 16, "global_head_dim": 32, **_MIXED}
_SHARED_KEYS = {"num_hidden_layers": 5, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
_SHARED_KEYS |= {"layer_types": ["sliding_attention", *_MIXED["layer_types"] * 2]}

FAMILIES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3": (
        "llama",
        _rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32)
        | {"tie_word_embeddings": True},
    ),
    "llama-dynamic": ("llama", _rope("dynamic", factor=4.0) | {"max_position_embeddings": 80}),
    "mistral": ("mistral", {"sliding_window": WINDOW, "head_dim": 32}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}),
    "qwen3-yarn": (
        "qwen3",
        _rope("yarn", factor=4.0, original_max_position_embeddings=32)
        | {"head_dim": 32, "max_position_embeddings": 32},
    ),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": WINDOW}),
    "granite": (
        "granite",
        _MULTIPLIERS | {"rms_norm_eps": 0.01},
    ),
    "phi3-longrope": ("phi3", _long_rope(8) | {"sliding_window": WINDOW}),
    "phi3-partial": ("phi3", _long_rope(6, partial_rotary_factor=0.75)),
    "gemma": ("gemma", {"head_dim": 32, "num_key_value_heads": 1}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", _GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "qwen3.5": ("qwen3_5_text", _DELTA | {"attention_bias": True}),
    "qwen3.5-moe": ("qwen3_5_moe_text", _DELTA | _SHARED),
    "qwen3-next": ("qwen3_next", _DELTA | _SHARED | {"mlp_only_layers": [1], "linear_conv_kernel_dim": 3}),
    "lfm2": ("lfm2", _CONVOLUTIONS | {"conv_bias": True, "block_multiple_of": 32, "block_ffn_dim_multiplier": 1.2}),
    "lfm2-moe": (
        "lfm2_moe",
        _CONVOLUTIONS | _ROUTED | {"num_experts": 6, "num_dense_layers": 1, "routed_scaling_factor": 1.5},
    ),
    "granite4": ("granitemoehybrid", _MAMBA | {"num_local_experts": 0}),
    "granite4-moe": (
        "granitemoehybrid",
        _MAMBA | {"mamba_n_groups": 2, "mamba_proj_bias": True, "position_embedding_type": "rope"},
    ),
    "gemma4": (
        "gemma4_text",
        _GEMMA4 | _SHARED_KEYS | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 512},
    ),
    "gemma4-moe": (
        "gemma4_text",
        _GEMMA4
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 48}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    ),
    "gemma4-unified": ("gemma4_unified_text", _GEMMA4 | {"attention_k_eq_v": True, "final_logit_softcapping": 3.0}),
    "llama4": ("llama4_text", _LLAMA4),
    "deepseek-v3": (
        "deepseek_v3",
        _LATENT
        | _rope("yarn", factor=4.0, original_max_position_embeddings=32, mscale=1.0, mscale_all_dim=1.0)
        | {"max_position_embeddings": 128, "attention_bias": True},
    ),
    "deepseek-v3-plain": ("deepseek_v3", _LATENT | {"q_lora_rank": None, "rope_interleave": False}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": WINDOW}),
    "granite-moe": ("granitemoe", _MULTIPLIERS | {"num_local_experts": 5, "rms_norm_eps": 0.01}),
    "qwen3-moe": ("qwen3_moe", _ROUTED | {"num_experts": 6, "mlp_only_layers": [1], "head_dim": 32}),
    "gpt-oss": (
        "gpt_oss",
        {"num_local_experts": 5, "num_experts_per_tok": 2, "head_dim": 16, "swiglu_limit": 1.0, **_MIXED},
    ),
    "glm4-moe": ("glm4_moe", _BALANCED | {"n_shared_experts": 2, "use_qk_norm": True, "attention_bias": True}),
}


def disturb(folder):
    """Fresh biases are zero and fresh norms are one, which would hide a mistake in either."""
    file = f"{folder}/model.safetensors"
    generator = torch.Generator().manual_seed(1)

    def is_fresh(name, tensor):
        return tensor.ndim == 1 or name.endswith("_bias")

    tensors = {
        name: (tensor + 0.3 * torch.randn(tensor.shape, generator=generator) * is_fresh(name, tensor)).to(tensor.dtype)
        for name, tensor in load_file(file).items()
    }
    # Fresh states forget within a token or two, which would hide a mistake in keeping them.
    tensors |= {name: tensor - 5 for name, tensor in tensors.items() if name.endswith("A_log")}
    save_file(tensors, file, {"format": "pt"})
    return str(folder)


def save_family(folder, name, **settings):
    model_type, own = FAMILIES[name]
    return disturb(save_tiny_model(folder, model_type, **own | settings))
