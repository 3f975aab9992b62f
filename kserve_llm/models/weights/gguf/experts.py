"""How GGUF holds a mixture of experts: its settings, its tensors' names, and a stack for each kind of matrix."""

from typing import Any

from kserve_llm.errors import StartupError, excerpt
from kserve_llm.models.fused.routing import Routing
from kserve_llm.models.weights.gguf.metadata import Metadata
from kserve_llm.models.weights.gguf.tensors import some_rows
from kserve_llm.storage.gguf import TensorInfo

_SOFTMAX, _SIGMOID = 1, 2  # values of `expert_gating_func`


def expert_settings(metadata: Metadata, routing: Routing | None) -> dict[str, Any]:
    """Under the names that the family's config has for them."""
    if routing is None or not metadata.stated.get("expert_count"):
        if metadata.stated.get("expert_count"):
            raise StartupError(f"{metadata.path} has experts, which are not served for its architecture")
        return {routing.count: 0} if routing else {}
    gating = _SIGMOID if routing.sigmoid else _SOFTMAX
    if metadata.count("expert_gating_func", gating) != gating:
        raise StartupError(f"{metadata.path} scores its experts in another way than its architecture does")
    width = metadata.count("expert_feed_forward_length", None) or metadata.count("feed_forward_length")
    settings = {
        routing.count: metadata.count("expert_count"),
        routing.chosen: metadata.count("expert_used_count"),
        routing.width: width,
    }
    if isinstance(routing.normalizes, str):
        settings[routing.normalizes] = bool(metadata.stated.get("expert_weights_norm", not routing.balanced))
    if routing.balanced:
        settings |= {
            "n_group": metadata.count("expert_group_count", 1),
            "topk_group": metadata.count("expert_group_used_count", 1),
            "routed_scaling_factor": metadata.number("expert_weights_scale", 1.0),
            "n_shared_experts": metadata.count("expert_shared_count", 0),
            "first_k_dense_replace": metadata.count("leading_dense_block_count", 0),
        }
    if routing.choice_bias:
        settings |= {
            "routed_scaling_factor": metadata.number("expert_weights_scale", 1.0),
            "num_dense_layers": metadata.count("leading_dense_block_count", 0),
            "use_expert_bias": any(name.endswith(".exp_probs_b.bias") for name in metadata.tensors),
        }
    shared_width = metadata.count("expert_shared_feed_forward_length", 0)
    return dict.fromkeys(routing.shared_width, shared_width) | settings


def expert_names(routing: Routing, count: int) -> dict[str, str]:
    """Within a layer, from transformers' names to those that `unstacked` leaves. A shared expert's are not here."""
    router, parent = routing.routers[0], routing.routers[0].partition(".")[0]
    modules = {router: "ffn_gate_inp"}
    for kind in ("gate", "up", "down"):
        modules |= {f"{parent}.experts.{index}.{kind}_proj": f"ffn_{kind}_exps.{index}" for index in range(count)}
    parts = ("weight", "bias") if routing.bias else ("weight",)
    names = {f"{name}.{part}": f"{stored}.{part}" for name, stored in modules.items() for part in parts}
    if routing.balanced:
        names[f"{router}.e_score_correction_bias"] = "exp_probs_b.bias"
    if routing.choice_bias:
        names[routing.choice_bias] = "exp_probs_b.bias"
    if routing.shared_gate:
        names[f"{routing.shared_gate}.weight"] = "ffn_gate_inp_shexp.weight"
    return names


def unstacked(tensors: dict[str, TensorInfo], count: int) -> dict[str, TensorInfo]:
    """With each expert's slab as a tensor of its own, and gates apart from ups where the converter joined them."""
    found = {}
    for name, info in tensors.items():
        module, _, part = name.rpartition(".")
        if module.endswith("ffn_gate_inp_shexp"):  # one row, which may be stored as a vector
            info = info._replace(shape=(1, *info.shape)[-2:])
        if not module.endswith("_exps"):
            found[name] = info
            continue
        if info.shape[0] != count:
            stated = f"the shape {list(info.shape)}, but the metadata implies {count} experts"
            raise StartupError(f"{excerpt(name)} in {info.file} has {stated}")
        kinds = [module.replace("gate_up", kind) for kind in ("gate", "up")] if "gate_up" in module else [module]
        for index in range(count):
            slab = some_rows(info, index, 1)._replace(shape=info.shape[1:] or (1,))
            height = -(-slab.shape[0] // len(kinds))
            for half, kind in enumerate(kinds):  # a scale for the whole matrix serves both halves
                found[f"{kind}.{index}.{part}"] = some_rows(slab, half * (slab.shape[0] - height), height)
    return found
