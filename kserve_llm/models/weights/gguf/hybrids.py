"""How GGUF holds recurrent layers: their settings, their tensors' names and shapes, and the order of their heads."""

import math
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor

from kserve_llm.errors import StartupError
from kserve_llm.models.fused.families import Family
from kserve_llm.models.fused.recurrence import Recurrence
from kserve_llm.models.weights.gguf.metadata import Metadata
from kserve_llm.models.weights.gguf.tensors import some_rows
from kserve_llm.storage.gguf import TensorInfo

REST = " rest"  # after the name of a matrix that is stored as two, for the second
_FILTERS = ("ssm_conv1d.weight", "shortconv.conv.weight")
_VECTORS = ("ssm_a", "ssm_d", "ssm_norm.weight")
_SCAN = {
    "conv1d.weight": "ssm_conv1d.weight",
    "A_log": "ssm_a",
    "dt_bias": "ssm_dt.bias",
    "norm.weight": "ssm_norm.weight",
}


def hybrid_settings(metadata: Metadata, family: Family, depth: int) -> dict[str, Any]:
    """Under the names that the family's config has for them. The tensors show which layers are recurrent."""
    ((layer_type, mixer),) = family.mixers.items()
    stored = {name.split(".", 2)[-1] for name in metadata.tensors}
    recurs = [any(f"blk.{at}.{name}" in metadata.tensors for name in _FILTERS) for at in range(depth)]
    settings: dict[str, Any] = {"layer_types": [layer_type if each else "full_attention" for each in recurs]}
    if metadata.stated.get("attention.sliding_window"):
        raise StartupError(f"{metadata.path} has a sliding window, which is not served for its architecture")
    if mixer == "short_convolution":
        return settings | {
            "conv_L_cache": metadata.count("shortconv.l_cache"),
            "conv_bias": "shortconv.conv.bias" in stored,
            "block_auto_adjust_ff_dim": False,
            "norm_eps": metadata.number("attention.layer_norm_rms_epsilon"),
        }
    keys = ("conv_kernel", "time_step_rank", "inner_size", "group_count", "state_size")
    taps, heads, values, key_heads, key_dim = (metadata.count(f"ssm.{key}") for key in keys)
    if mixer == "gated_delta":
        return settings | {
            "linear_conv_kernel_dim": taps,
            "linear_num_value_heads": heads,
            "linear_value_head_dim": values // heads,
            "linear_num_key_heads": key_heads,
            "linear_key_head_dim": key_dim,
        }
    shared_width = metadata.count("expert_shared_feed_forward_length", None)
    return settings | {
        "mamba_d_conv": taps,
        "mamba_n_heads": heads,
        "mamba_expand": values // metadata.count("embedding_length"),
        "mamba_n_groups": key_heads,
        "mamba_d_state": key_dim,
        "mamba_conv_bias": "ssm_conv1d.bias" in stored,
        "mamba_proj_bias": "ssm_in.bias" in stored,
        "shared_intermediate_size": shared_width or metadata.count("feed_forward_length"),
        # The converter's switch for RoPE.
        "position_embedding_type": "nope" if metadata.stated.get("rope.scaling.finetuned") is False else "rope",
    }


def mixer_names(mixer: str, shape: Recurrence, stored: Container[str]) -> dict[str, str]:
    """Within a layer, from transformers' names to GGUF's. `stored` has those of the file, without their layers."""
    if mixer == "short_convolution":
        parent, names, linears = "conv", {}, {name: f"shortconv.{name}" for name in ("conv", "in_proj", "out_proj")}
    elif mixer == "mamba2":
        parent, linears = "mamba", {"in_proj": "ssm_in", "out_proj": "ssm_out"}
        names = _SCAN | {"D": "ssm_d"} | ({"conv1d.bias": "ssm_conv1d.bias"} if shape.convolution_bias else {})
    else:
        parent, names, linears = "linear_attn", dict(_SCAN), {"out_proj": "ssm_out"}
        if not shape.joined:
            linears |= {
                "in_proj_qkv": "attn_qkv",
                "in_proj_z": "attn_gate",
                "in_proj_a": "ssm_alpha",
                "in_proj_b": "ssm_beta",
            }
        elif "ssm_in.weight" in stored:  # as the first files of Qwen3-Next have it
            linears |= {"in_proj_qkvz": "ssm_in", "in_proj_ba": "ssm_ba"}
        else:
            linears |= {"in_proj_qkvz": "attn_qkv", "in_proj_ba": "ssm_ba"}
            names[f"in_proj_qkvz.weight{REST}"] = "attn_gate.weight"
    for part in ("weight", "bias") if shape.bias else ("weight",):
        names |= {f"{name}.{part}": f"{own}.{part}" for name, own in linears.items()}
    return {f"{parent}.{name}": own for name, own in names.items()}


def reshaped(tensors: dict[str, TensorInfo], shape: Recurrence) -> dict[str, TensorInfo]:
    """With the shapes that transformers has, and with Qwen3.5's matrices apart where the converter joined them."""
    found = {}
    joined = {
        "attn_qkv_gate.weight": ("attn_qkv.weight", "attn_gate.weight", shape.values),
        "ssm_beta_alpha.weight": ("ssm_beta.weight", "ssm_alpha.weight", shape.heads),
    }
    for name, info in tensors.items():
        own = name.split(".", 2)[-1]
        if own in _FILTERS:
            found[name] = info._replace(shape=(math.prod(info.shape[:-1]), 1, info.shape[-1]))
        elif own in _VECTORS:
            found[name] = info._replace(shape=(math.prod(info.shape),))
        elif own in joined and info.shape[0] > joined[own][2]:
            first, second, height = joined[own]
            found[name.replace(own, first)] = some_rows(info, 0, info.shape[0] - height)
            found[name.replace(own, second)] = some_rows(info, info.shape[0] - height, height)
        else:
            found[name] = info
    return found


def row_order(name: str, shape: Recurrence, rows: int, is_split: bool) -> Tensor | None:
    """Where each of a tensor's rows is stored, if llama.cpp has them in another order, or `is_split` in two."""
    module = name.partition(".linear_attn.")[2].removesuffix(".weight")
    if module == "in_proj_qkvz" and is_split:  # each output is whole, and is not shared out by key head
        outputs = torch.arange(rows).split([shape.keys, shape.keys, shape.values, shape.values])
        return torch.cat([output.view(shape.key_heads, -1) for output in outputs], dim=1).flatten()
    if shape.joined or module in ("", "norm", "out_proj"):
        return None
    first = 2 * shape.keys if module in ("in_proj_qkv", "conv1d") else 0
    return torch.cat((torch.arange(first), first + _tiled(shape, rows - first)))


def column_order(name: str, shape: Recurrence) -> Tensor | None:
    """The same for a matrix's columns."""
    is_tiled = name.endswith(".linear_attn.out_proj.weight") and not shape.joined and shape.heads > shape.key_heads
    return _tiled(shape, shape.values) if is_tiled else None


def _tiled(shape: Recurrence, features: int) -> Tensor:
    """Qwen3.5's heads share a key head in runs, but in llama.cpp they take the key heads in turns."""
    return torch.arange(features).view(-1, shape.key_heads, features // shape.heads).transpose(0, 1).flatten()
