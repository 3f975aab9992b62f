"""How the families with experts describe them. Strings name the settings of config.json, or a layer's modules."""

from dataclasses import dataclass, replace
from typing import Any

from kserve_llm.kernels.experts import ExpertsSpec
from kserve_llm.models.fused.rope import NotFused

_MOST_EXPERTS = 4096  # a GPU ranks them in one block


@dataclass(frozen=True, kw_only=True)
class Routing:
    """A family's routed feed-forward. The checkpoint itself shows how the experts' weights are laid out."""

    routers: tuple[str, ...] = ("mlp.gate",)  # the names that it is stored under. The experts are its neighbours
    linear_router: bool = False  # a plain linear layer in transformers, where it can be adapted
    part: str = "experts"  # from `decoder.PARTS`
    count: str = "num_local_experts"
    chosen: str = "num_experts_per_tok"
    width: str = "moe_intermediate_size"
    sigmoid: bool = False
    normalizes: str | bool = True
    balanced: bool = False  # DeepSeek's choice: with a bias, among the best groups, and scaled
    choice_bias: str | None = None  # LFM2's: the same without groups, where this names the bias, if there is one
    weighs_inputs: bool = False
    bias: bool = False  # in the router and the experts
    clamped: bool = False  # gpt-oss's activation
    alternating: bool = False  # the rows of gate and up, where they are stored as one
    shared: str | None = None  # a dense feed-forward that every token passes through too
    shared_width: tuple[str, ...] = ()  # multiplied together
    shared_gate: str | None = None

    def spec(self, config: Any) -> ExpertsSpec:
        """Without the parts that are weights."""
        count, chosen = getattr(config, self.count), getattr(config, self.chosen)
        groups, kept = (config.n_group, config.topk_group) if self.balanced else (1, 1)
        if not all(type(each) is int and each > 0 for each in (count, chosen, groups, kept)) or count > _MOST_EXPERTS:
            raise NotFused(f"the experts and their groups must number from 1 to {_MOST_EXPERTS}")
        if count % groups or chosen > count // groups * min(kept, groups) or (kept < groups and count < 2 * groups):
            raise NotFused(f"a token cannot choose {chosen} of {count} experts, from {kept} of {groups} groups")
        normalizes = getattr(config, self.normalizes) if isinstance(self.normalizes, str) else self.normalizes
        spec = ExpertsSpec(count, chosen, config.hidden_size, getattr(config, self.width), self.sigmoid, normalizes)
        if self.clamped:
            sharpness, limit = getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0)
            spec = replace(spec, sharpness=float(sharpness), limit=float(limit), offset=1.0)
        return replace(spec, groups=groups, kept_groups=kept, weighs_inputs=self.weighs_inputs)


MIXTRAL = Routing(routers=("block_sparse_moe.gate", "mlp.gate"), width="intermediate_size")
QWEN = Routing(count="num_experts", normalizes="norm_topk_prob")
QWEN_SHARED = replace(
    QWEN,
    shared="mlp.shared_expert",
    shared_width=("shared_expert_intermediate_size",),
    shared_gate="mlp.shared_expert_gate",
)
GPT_OSS = Routing(routers=("mlp.router",), width="intermediate_size", bias=True, clamped=True, alternating=True)
DEEPSEEK = Routing(
    count="n_routed_experts",
    sigmoid=True,
    normalizes="norm_topk_prob",
    balanced=True,
    shared="mlp.shared_experts",
    shared_width=("moe_intermediate_size", "n_shared_experts"),
)
LLAMA4 = Routing(
    routers=("feed_forward.router",),
    width="intermediate_size",
    sigmoid=True,
    normalizes=False,
    weighs_inputs=True,
    shared="feed_forward.shared_expert",
    shared_width=("intermediate_size",),
)
LFM2 = replace(QWEN, routers=("feed_forward.gate",), sigmoid=True, choice_bias="feed_forward.expert_bias")
GEMMA4 = Routing(
    routers=("router.proj",), linear_router=True, part="experts_beside_mlp", count="num_experts", chosen="top_k_experts"
)
GRANITE = Routing(routers=("block_sparse_moe.router.layer", "block_sparse_moe.router"), width="intermediate_size")
GRANITE_SHARED = replace(GRANITE, shared="shared_mlp", shared_width=("shared_intermediate_size",))


def qwen_dense(config: Any, index: int) -> bool:
    return index in config.mlp_only_layers or not config.num_experts or (index + 1) % config.decoder_sparse_step != 0


def first_dense(config: Any, index: int) -> bool:
    return bool(index < config.first_k_dense_replace)


def lfm2_dense(config: Any, index: int) -> bool:
    return bool(index < config.num_dense_layers)


def llama4_dense(config: Any, index: int) -> bool:
    return index not in config.moe_layers
