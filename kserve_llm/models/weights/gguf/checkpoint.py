"""A GGUF file's tensors, under transformers' names and in its order, so that adapters and sharding need not know."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kserve_llm.errors import StartupError, excerpt
from kserve_llm.kernels.weight import Format, Matrix, Weight
from kserve_llm.models.fused.families import Architecture
from kserve_llm.models.weights.checkpoint import Checkpoint
from kserve_llm.models.weights.gguf import gemma4
from kserve_llm.models.weights.gguf.config import ROPE_TENSORS, Conversion, conversion_of
from kserve_llm.models.weights.gguf.experts import expert_names, unstacked
from kserve_llm.models.weights.gguf.metadata import Metadata
from kserve_llm.models.weights.gguf.tensors import FLOATS, check_type, held_bytes, read_floats, read_tensor, some_rows
from kserve_llm.storage.gguf import TensorInfo, read_header

_PROJECTIONS = {
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "qkv_proj": "attn_qkv",
    "o_proj": "attn_output",
    "gate_proj": "ffn_gate",
    "up_proj": "ffn_up",
    "gate_up_proj": "ffn_up",
    "down_proj": "ffn_down",
}


class GGUFCheckpoint(Checkpoint):
    """Making it checks that every tensor has a place in the model, since one that was left out would go unnoticed."""

    def __init__(self, path: Path, hf_config: Any, format: Format) -> None:
        super().__init__([], format)
        header = read_header(path)
        self._path, self._model, conversion = path, Architecture(hf_config), conversion_of(path, header)
        # The layers past the model's own only guess at later tokens.
        extra = range(self._model.depth, Metadata(path, header).count("block_count"))
        unused = tuple(f"blk.{index}." for index in extra)
        self._tensors = {name: info for name, info in header.tensors.items() if not name.startswith(unused)}
        if self._model.family.layer_ends:
            self._tensors = gemma4.renamed(self._tensors)
        if self._model.experts:
            self._tensors = unstacked(self._tensors, self._model.experts.count)
        self._interleaved, self._names = conversion.interleaved, _stored_names(self._model, conversion)
        self.file_bytes = sum(info.nbytes for info in self._tensors.values())
        self.quantization = None if header.main_type in FLOATS else f"GGUF {header.main_type}"
        if len(self._model.family.qkv) > 1:
            for name in [name for name in self._tensors if ".attn_qkv." in name]:
                self._part_qkv(name)
        known = {*self._names.values(), *ROPE_TENSORS}
        for name, info in self._tensors.items():
            check_type(name, info)
            module, _, part = name.rpartition(".")
            # NVFP4 comes with a scale for the whole matrix, and one for activations, which are not rounded to it here.
            if name not in known and not (part in ("scale", "input_scale") and f"{module}.weight" in known):
                raise StartupError(f"{path} holds the tensor {excerpt(name)}, which has no place in its architecture")

    def __contains__(self, name: str) -> bool:
        return self._names.get(name) in self._tensors

    def matrix(self, name: str, out_features: int, in_features: int) -> Matrix:
        stored, info = self._find(name, out_features, in_features)
        tensor = read_tensor(stored, info)
        if (scale_name := stored.removesuffix("weight") + "scale") in self._tensors:
            scale = read_floats(scale_name, self._shaped(scale_name, 1)).float()
            if isinstance(tensor, Tensor):
                tensor = tensor * scale
            else:
                mins = None if tensor.mins is None else tensor.mins * scale
                tensor = replace(tensor, scales=tensor.scales * scale, mins=mins)
        matrix = Weight(tensor, self.format) if isinstance(tensor, Tensor) else tensor
        return matrix.split(self._row_order(name, out_features))

    def quantized_bytes(self, name: str, out_features: int, in_features: int) -> int | None:
        _, info = self._find(name, out_features, in_features)
        return None if info.type in FLOATS else held_bytes(info)

    def read(self, name: str, *shape: int) -> Tensor:
        if name.endswith(".bias") and name not in self:  # to llama.cpp, each bias is optional
            return torch.zeros(shape)
        tensor = read_floats(*self._find(name, *shape))[self._row_order(name, shape[0])]
        return tensor.float() - self._model.family.norm_offset if name.endswith("norm.weight") else tensor

    def _find(self, name: str, *shape: int) -> tuple[str, TensorInfo]:
        stored = self._names[name]
        return stored, self._shaped(stored, *shape)

    def _shaped(self, stored: str, *shape: int) -> TensorInfo:
        if (info := self._tensors.get(stored)) is None:
            raise StartupError(f"the weights are incomplete: {self._path} has no {stored}")
        if info.shape != shape:
            raise StartupError(
                f"{stored} in {info.file} has the shape {list(info.shape)}, but the metadata implies {list(shape)}"
            )
        return info

    def _row_order(self, name: str, rows: int) -> slice | Tensor:
        """llama.cpp rotates a head's adjacent features together, and transformers its two halves."""
        if not self._interleaved or name.split(".")[-2] not in ("q_proj", "k_proj"):
            return slice(None)
        return torch.arange(rows).view(-1, self._model.head_dim // 2, 2).mT.flatten()

    def _part_qkv(self, name: str) -> None:
        """The converter may join what transformers keeps apart."""
        model = self._model
        heights = [heads * model.head_dim for heads in (model.heads, model.kv_heads, model.kv_heads)]
        info = self._shaped(name, sum(heights), *self._tensors[name].shape[1:])
        del self._tensors[name]
        for letter, first, height in zip("qkv", accumulate(heights, initial=0), heights, strict=False):
            self._tensors[name.replace("qkv", letter)] = some_rows(info, first, height)


def _stored_names(model: Architecture, conversion: Conversion) -> dict[str, str]:
    """GGUF's name for each tensor that the decoder reads."""
    family = model.family

    def linear(modules: dict[str, str], bias: str | bool) -> dict[str, str]:
        parts = ("weight", "bias") if model.setting(bias) else ("weight",)
        return {f"{name}.{part}": f"{stored}.{part}" for name, stored in modules.items() for part in parts}

    def projections(parent: str, names: Sequence[str], bias: str | bool, ending: str = "") -> dict[str, str]:
        return linear({f"{parent}.{name}": _PROJECTIONS[name] + ending for name in names}, bias)

    norms = {
        **dict(zip(family.input_norms, ("attn_norm", conversion.second_norm), strict=True)),
        **dict(zip(family.output_norms, ("post_attention_norm", "post_ffw_norm"), strict=False)),
    }
    attention = {
        **linear({f"self_attn.{norm}": f"attn_{norm}" for norm in model.head_norms}, False),
        **projections("self_attn", family.qkv, family.qkv_bias),
        **projections("self_attn", ("o_proj",), family.output_bias),
        **({"self_attn.sinks": "attn_sinks.weight"} if family.sinks else {}),
    }
    gated = (*family.gate_up, family.down)
    parts = {"attention": attention, "gated_mlp": projections(family.mlp, gated, family.mlp_bias)}
    parts["experts_beside_mlp"] = parts["gated_mlp"]  # the rest of it is among Gemma 4's own
    if family.routing and model.experts:
        parts["experts"] = expert_names(family.routing, model.experts.count)
        if family.routing.shared and model.shared_width:
            parts["experts"] |= projections(family.routing.shared, gated, family.mlp_bias, "_shexp")
    names = {"model.embed_tokens.weight": "token_embd.weight", "model.norm.weight": "output_norm.weight"}
    for at, (mixer, feed_forward) in enumerate(model.parts):
        layer = linear(norms, False) | parts[mixer] | parts[feed_forward]
        names |= {f"model.layers.{at}.{name}": f"blk.{at}.{stored}" for name, stored in layer.items()}
    return names | (gemma4.stored_names(model) if family.layer_ends else {}) | {"lm_head.weight": "output.weight"}
