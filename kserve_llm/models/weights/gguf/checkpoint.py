"""A GGUF file's tensors, under transformers' names and in its order, so that adapters and sharding need not know."""

from collections.abc import Iterable, Sequence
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
from kserve_llm.models.weights.gguf import gemma4, hybrids
from kserve_llm.models.weights.gguf.attention import LATENT_NAMES, joined_expansion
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
    "out_proj": "attn_output",  # LFM2's
    "w1": "ffn_gate",
    "w3": "ffn_up",
    "w2": "ffn_down",
    "input_linear": "ffn_gate",  # Granite 4's, whose second half is stored as ffn_up
    "output_linear": "ffn_down",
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
        if self._model.recurrence:
            self._tensors = hybrids.reshaped(self._tensors, self._model.recurrence)
        self._interleaved, self._names = conversion.interleaved, _stored_names(self._model, conversion, self._tensors)
        self.file_bytes = sum(info.nbytes for info in self._tensors.values())
        self.quantization = None if header.main_type in FLOATS else f"GGUF {header.main_type}"
        known = {*self._names.values(), *ROPE_TENSORS}
        for name in [name for name in self._tensors if ".attn_qkv." in name and name not in known]:
            self._part_qkv(name)
        for name, info in self._tensors.items():
            check_type(name, info)
            module, _, part = name.rpartition(".")
            # NVFP4 comes with a scale for the whole matrix, and one for activations, which are not rounded to it here.
            if name not in known and not (part in ("scale", "input_scale") and f"{module}.weight" in known):
                raise StartupError(f"{path} holds the tensor {excerpt(name)}, which has no place in its architecture")

    def __contains__(self, name: str) -> bool:
        return self._names.get(name) in self._tensors

    def matrix(self, name: str, out_features: int, in_features: int) -> Matrix:
        if f"{name}.keys" in self:
            return Weight(joined_expansion(self.read, name, self._model), self.format)
        pieces = self.pieces(name, out_features, in_features, [slice(None)], slice(None))
        return pieces[0] if len(pieces) == 1 else Weight(torch.cat([each.widen() for each in pieces]), self.format)

    def pieces(
        self, name: str, out_features: int, in_features: int, outputs: Sequence[slice], inputs: slice
    ) -> list[Matrix]:
        matrices = [self._matrix(name, *each) for each in self._sources(name, out_features, in_features)]
        order = self._row_order(name, out_features)
        if len(matrices) == 1:
            return [matrices[0].split(rows if order is None else order[rows], inputs) for rows in outputs]
        order, height, found = torch.arange(out_features) if order is None else order, matrices[0].shape[0], []
        for wanted in (order[rows] for rows in outputs):
            sources, counts = (wanted >= height).long().unique_consecutive(return_counts=True)
            runs = zip(sources.tolist(), wanted.split(counts.tolist()), strict=True)
            found += [matrices[source].split(rows - source * height, inputs) for source, rows in runs]
        return found

    def _matrix(self, name: str, stored: str, info: TensorInfo) -> Matrix:
        tensor = read_tensor(stored, info)
        if (scale_name := stored.removesuffix("weight") + "scale") in self._tensors:
            scale = read_floats(scale_name, self._shaped(scale_name, 1)).float()
            if isinstance(tensor, Tensor):
                tensor = tensor * scale
            else:
                mins = None if tensor.mins is None else tensor.mins * scale
                tensor = replace(tensor, scales=tensor.scales * scale, mins=mins)
        if (shape := self._model.recurrence) and (order := hybrids.column_order(name, shape)) is not None:
            # A group of codes may span several heads, so the kernels gather their inputs instead.
            tensor = tensor[:, order] if isinstance(tensor, Tensor) else replace(tensor, order=order.argsort().int())
        return Weight(tensor, self.format) if isinstance(tensor, Tensor) else tensor

    def quantized_bytes(self, name: str, out_features: int, in_features: int) -> int | None:
        infos = [info for _, info in self._sources(name, out_features, in_features)]
        if all(info.type in FLOATS for info in infos):
            return None
        return sum(info.nbytes if info.type in FLOATS else held_bytes(info) for info in infos)

    def read(self, name: str, *shape: int) -> Tensor:
        if name.endswith(".bias") and name not in self:  # to llama.cpp, each bias is optional
            return torch.zeros(shape)
        tensor = read_floats(*self._find(name, *shape))
        tensor = tensor if (order := self._row_order(name, shape[0])) is None else tensor[order]
        if name.endswith(".A_log"):  # stored as the rates of decay
            if tensor.max() > 0:
                raise StartupError(f"{self._path} is damaged: {self._names[name]} must not hold positive numbers")
            return tensor.float().neg().log()
        has_offset = name.endswith("norm.weight") and ".linear_attn." not in name
        return tensor.float() - self._model.family.norm_offset if has_offset else tensor

    def _sources(self, name: str, rows: int, columns: int) -> list[tuple[str, TensorInfo]]:
        """The tensor that holds a matrix, or the two, which may differ in their types."""
        if name + hybrids.REST not in self._names:
            return [self._find(name, rows, columns)]
        shape = self._model.recurrence
        last = shape.values if shape and ".linear_attn." in name else rows // 2
        return [self._find(name, rows - last, columns), self._find(name + hybrids.REST, last, columns)]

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

    def _row_order(self, name: str, rows: int) -> Tensor | None:
        """llama.cpp rotates a head's adjacent features together, and transformers its two halves."""
        if not self._interleaved or name.split(".")[-2] not in ("q_proj", "k_proj"):
            shape = self._model.recurrence
            return hybrids.row_order(name, shape, rows, name + hybrids.REST in self._names) if shape else None
        return torch.arange(rows).view(-1, self._model.head_dim // 2, 2).mT.flatten()

    def _part_qkv(self, name: str) -> None:
        """The converter may join what transformers keeps apart."""
        model = self._model
        queries = model.heads * (1 + model.family.gated_attention)
        heights = [heads * model.head_dim for heads in (queries, model.kv_heads, model.kv_heads)]
        info = self._shaped(name, sum(heights), *self._tensors[name].shape[1:])
        del self._tensors[name]
        for letter, first, height in zip("qkv", accumulate(heights, initial=0), heights, strict=False):
            self._tensors[name.replace("qkv", letter)] = some_rows(info, first, height)


def _stored_names(model: Architecture, conversion: Conversion, tensors: Iterable[str]) -> dict[str, str]:
    """GGUF's name for each tensor that the decoder reads."""
    family = model.family

    def linear(modules: dict[str, str], bias: str | bool) -> dict[str, str]:
        parts = ("weight", "bias") if model.setting(bias) else ("weight",)
        return {f"{name}.{part}": f"{stored}.{part}" for name, stored in modules.items() for part in parts}

    def projections(parent: str, names: Sequence[str], bias: str | bool, ending: str = "") -> dict[str, str]:
        rest = (
            {f"{parent}.input_linear.weight{hybrids.REST}": f"ffn_up{ending}.weight"} if "input_linear" in names else {}
        )
        return linear({f"{parent}.{name}": _PROJECTIONS[name] + ending for name in names}, bias) | rest

    norms = {
        **dict(zip(family.input_norms, ("attn_norm", conversion.second_norm), strict=True)),
        **dict(zip(family.output_norms, ("post_attention_norm", "post_ffw_norm"), strict=False)),
    }
    attention = {
        **linear({f"self_attn.{norm}": f"attn_{norm[0]}_norm" for norm in model.head_norms}, False),
        **projections("self_attn", family.qkv, family.qkv_bias),
        **projections("self_attn", (family.output,), family.output_bias),
        **({"self_attn.sinks": "attn_sinks.weight"} if family.sinks else {}),
    }
    gated = (*family.gate_up, family.down)
    parts = {"attention": attention, "gated_mlp": projections(family.mlp, gated, family.mlp_bias)}
    parts["latent_attention"] = attention | LATENT_NAMES
    parts["experts_beside_mlp"] = parts["gated_mlp"]  # the rest of it is among Gemma 4's own
    if family.routing and model.experts:
        parts["experts"] = expert_names(family.routing, model.experts.count)
        if family.routing.shared and model.shared_width:
            parts["experts"] |= projections(family.routing.shared, gated, family.mlp_bias, "_shexp")
    if model.recurrence:
        stored = {name.split(".", 2)[-1] for name in tensors}
        parts |= {mixer: hybrids.mixer_names(mixer, model.recurrence, stored) for mixer in family.mixers.values()}
    names = linear({"model.embed_tokens": "token_embd", f"model.{family.final_norm}": conversion.final_norm}, False)
    for at, (mixer, feed_forward) in enumerate(model.parts):
        layer = linear(norms, False) | parts[mixer] | parts[feed_forward]
        names |= {f"model.layers.{at}.{name}": f"blk.{at}.{stored}" for name, stored in layer.items()}
    return names | (gemma4.stored_names(model) if family.layer_ends else {}) | {"lm_head.weight": "output.weight"}
