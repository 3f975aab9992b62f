"""How GGUF holds Gemma 4, whose two types of layer have heads of their own."""

from collections.abc import Callable
from typing import Any

from kserve_llm.errors import StartupError
from kserve_llm.models.fused.families import Architecture
from kserve_llm.models.weights.gguf.metadata import Metadata
from kserve_llm.storage.gguf import TensorInfo

_UNROTATED = 1e20  # a divisor of RoPE's frequencies from which they count as zero
_SCALES = {"ffn_gate_inp.scale": "router_scale", "ffn_down_exps.scale": "expert_scales"}
_MODULES = {
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
}
_LAYER_INPUT = {
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
}
_BESIDE_EXPERTS = {
    "router.proj": "ffn_gate_inp",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}


def settings(metadata: Metadata, usual: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """`usual` reads what every architecture has, once the values that differ by layer are set aside."""
    kv_heads, widths = (_first_and_last(metadata, key) for key in ("attention.head_count_kv", "feed_forward_length"))
    found = usual()
    full, divisors = found["rope_parameters"], found.pop("rope_freqs", [])
    rotated = divisors.count(1)
    if not divisors or min(divisors[rotated:], default=_UNROTATED) < _UNROTATED:
        raise StartupError(f"{metadata.path} is damaged: rope_freqs.weight must leave each frequency whole or stop it")
    full |= {"rope_type": "proportional", "partial_rotary_factor": (rotated + 0.25) / len(divisors)}
    sliding = {"rope_type": "default", "rope_theta": metadata.number("rope.freq_base_swa", 10_000.0)}
    own = {"head_dim": found["head_dim"], "num_key_value_heads": kv_heads[1]}
    full_layers = [index for index, kind in enumerate(found["layer_types"]) if kind == "full_attention"]
    inputs = metadata.tensors.get(f"{_MODULES['embed_tokens_per_layer']}.weight")
    return found | {
        "head_dim": metadata.count("attention.key_length_swa"),
        "per_layer_config": dict.fromkeys(full_layers, own),
        "rope_parameters": {"full_attention": full, "sliding_attention": sliding},
        "attention_k_eq_v": not any(f"blk.{index}.attn_v.weight" in metadata.tensors for index in full_layers),
        "num_kv_shared_layers": metadata.count("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": widths[1] != widths[0],
        "hidden_size_per_layer_input": metadata.count("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": inputs.shape[0] if inputs else found["vocab_size"],
        "enable_moe_block": bool(found["num_experts"]),
    }


def renamed(tensors: dict[str, TensorInfo]) -> dict[str, TensorInfo]:
    """Two of the router's weights are stored under names that elsewhere mean a matrix's own scale."""
    found = {}
    for name, info in tensors.items():
        ending = name.split(".", 2)[-1]
        found[name.removesuffix(ending) + _SCALES.get(ending, ending)] = info
    return found


def stored_names(model: Architecture) -> dict[str, str]:
    """GGUF's name for each tensor that the Llama shape lacks."""
    modules = _LAYER_INPUT.copy() if model.layer_input_size else {}
    layer = {"layer_scalar": "layer_output_scale.weight"}
    if model.experts:
        modules |= _BESIDE_EXPERTS
        for kind in ("gate", "up", "down"):
            modules |= {f"experts.{at}.{kind}_proj": f"ffn_{kind}_exps.{at}" for at in range(model.experts.count)}
        layer |= dict(zip(("router.scale", "router.per_expert_scale"), _SCALES.values(), strict=True))
    layer |= {f"{name}.weight": f"{stored}.weight" for name, stored in modules.items()}
    names = {f"model.{name}.weight": f"{stored}.weight" for name, stored in _MODULES.items() if model.layer_input_size}
    for at in range(model.depth):
        names |= {f"model.layers.{at}.{name}": f"blk.{at}.{stored}" for name, stored in layer.items()}
    return names


def _first_and_last(metadata: Metadata, key: str) -> tuple[int, int]:
    """The first layer slides and has keys, and the last is full. The metadata is left with the first's value."""
    stated, found = metadata.stated.get(key), []
    for value in (stated[-1], stated[0]) if isinstance(stated, list) and stated else (stated, stated):
        metadata.stated[key] = value
        found.append(metadata.count(key))
    return found[1], found[0]
