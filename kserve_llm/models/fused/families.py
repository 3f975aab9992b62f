"""Which models the fused decoder runs, and how their configs describe it. To add a family, add a row to `FAMILIES`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from kserve_llm.kernels.base import Activation, AttentionSpec
from kserve_llm.kernels.experts import ExpertsSpec
from kserve_llm.models.fused import heads as head_shapes
from kserve_llm.models.fused import recurrence as recurrences
from kserve_llm.models.fused import routing as routes
from kserve_llm.models.fused.rope import NotFused, Rope, Temperature, read_rope

Computed = Callable[[Any], Any]  # from the config
_WINDOWS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}  # their settings
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


@dataclass(frozen=True, kw_only=True)
class Family:
    """A family's parts, weight names and quirks. It reads a config's setting only where transformers reads it."""

    parts: tuple[str, str] = ("attention", "gated_mlp")  # a layer's mixer and feed-forward, from `decoder.PARTS`
    mixers: Mapping[str, str] = field(default_factory=dict)  # for those `layer_types` that have another mixer
    recurrence: Callable[[Any], recurrences.Recurrence] | None = None  # from the config: the shape of such mixers
    heads: Callable[[Any, int], head_shapes.Heads] = head_shapes.plain  # from the config: a layer's keys and values
    mlp_factor: Callable[[Any, int], int] | None = None  # and how many times `mlp_size` its feed-forward is
    routing: routes.Routing | None = None  # which makes the feed-forward "experts"
    dense: Callable[[Any, int], bool] | None = None  # from the config: whether a layer has no experts after all
    body: str = "model"  # the module that holds the layers, in transformers
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")  # one name, where the checkpoint joins them
    output: str = "o_proj"
    mlp: str = "mlp"
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"
    input_norms: tuple[str, str] = ("input_layernorm", "post_attention_layernorm")  # before each part
    output_norms: tuple[str, ...] = ()  # on what each part adds to the residual
    head_norms: tuple[str, ...] = ()  # on queries and keys
    final_norm: str = "norm"
    gated_attention: bool = False  # the projection of the queries also makes a gate for each head's result
    norm_offset: float = 0.0  # Gemma stores a norm's weight less one
    scales_embedding: bool = False
    multipliers: bool = False  # Granite's, on the embedding, attention's scores, each part's result and the logits
    windows: Literal["none", "all", "by_layer_type"] = "none"
    rope_by_layer_type: bool = False
    partial_rope: bool = False
    sinks: bool = False
    layer_ends: bool = False  # Gemma 4's
    # From here on, a string names the setting of config.json that holds the value, and a function computes it.
    activation: str | Computed = "hidden_act"
    norm_eps: str = "rms_norm_eps"
    mlp_size: str | Computed = "intermediate_size"
    has_head_norms: str | bool = True
    qkv_bias: str | bool = False
    output_bias: str | bool = False
    mlp_bias: str | bool = False
    query_scalar: str | None = None  # in place of a head's width, in attention's scale
    scale: Computed | None = None  # of attention's scores, where that is not the way
    soft_cap: str | None = None
    logit_cap: str | None = None
    rope_layers: str | Computed | None = None  # whether each layer has RoPE
    adjacent_rope: str | bool = False  # it pairs neighbours, and not a head's halves
    temperature: Computed | None = None  # of the layers without RoPE, as `Temperature` takes it
    layer_input_size: str | None = None


_BIASED = Family(qkv_bias="attention_bias", output_bias="attention_bias")
_GEMMA = replace(_BIASED, norm_offset=1.0, scales_embedding=True)
_LATER_GEMMA = replace(
    _GEMMA,
    input_norms=("input_layernorm", "pre_feedforward_layernorm"),
    output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
    windows="by_layer_type",
    activation="hidden_activation",
    query_scalar="query_pre_attn_scalar",
)
_GEMMA3 = replace(_LATER_GEMMA, head_norms=("q_norm", "k_norm"), rope_by_layer_type=True)
_QWEN3_5 = replace(
    _BIASED,
    mixers={"linear_attention": "gated_delta"},
    recurrence=recurrences.gated_delta,
    head_norms=("q_norm", "k_norm"),
    gated_attention=True,
    norm_offset=1.0,
    partial_rope=True,
)
_LFM2 = Family(
    mixers={"conv": "short_convolution"},
    recurrence=recurrences.short_convolution,
    output="out_proj",
    mlp="feed_forward",
    gate_up=("w1", "w3"),
    down="w2",
    input_norms=("operator_norm", "ffn_norm"),
    head_norms=("q_layernorm", "k_layernorm"),
    final_norm="embedding_norm",
    activation=lambda _: "silu",
    norm_eps="norm_eps",
)
_GEMMA4 = replace(
    _GEMMA3,
    heads=head_shapes.gemma4,
    mlp_factor=head_shapes.gemma4_mlp_factor,
    norm_offset=0.0,
    layer_ends=True,
    scale=lambda _: 1.0,
    logit_cap="final_logit_softcapping",
)
FAMILIES = {  # by model_type
    "llama": replace(_BIASED, mlp_bias="mlp_bias"),
    "mistral": Family(windows="all"),
    "qwen2": Family(qkv_bias=True, windows="by_layer_type"),
    "qwen3": replace(_BIASED, head_norms=("q_norm", "k_norm"), windows="by_layer_type"),
    "qwen3_vl_text": replace(_BIASED, head_norms=("q_norm", "k_norm")),
    "qwen3_moe": replace(
        _BIASED, head_norms=("q_norm", "k_norm"), windows="all", routing=routes.QWEN, dense=routes.qwen_dense
    ),
    "qwen3_vl_moe_text": replace(
        _BIASED, head_norms=("q_norm", "k_norm"), routing=replace(routes.QWEN, normalizes=True), dense=routes.qwen_dense
    ),
    "mixtral": Family(windows="all", routing=routes.MIXTRAL),
    "gpt_oss": replace(_BIASED, windows="by_layer_type", sinks=True, routing=routes.GPT_OSS),
    "glm4_moe": Family(
        qkv_bias="attention_bias",
        head_norms=("q_norm", "k_norm"),
        has_head_norms="use_qk_norm",
        partial_rope=True,
        routing=routes.DEEPSEEK,
        dense=routes.first_dense,
    ),
    "llama4_text": replace(
        _BIASED,
        heads=head_shapes.llama4,
        routing=routes.LLAMA4,
        dense=routes.llama4_dense,
        mlp="feed_forward",
        windows="by_layer_type",
        mlp_size="intermediate_size_mlp",
        rope_layers="no_rope_layers",
        adjacent_rope=True,
        temperature=head_shapes.llama4_temperature,
    ),
    "deepseek_v3": replace(
        _BIASED,
        parts=("latent_attention", "gated_mlp"),
        routing=routes.DEEPSEEK,
        dense=routes.first_dense,
        scale=head_shapes.latent_scale,
        adjacent_rope="rope_interleave",
    ),
    "smollm3": replace(_BIASED, mlp_bias="mlp_bias", windows="by_layer_type", rope_layers="no_rope_layers"),
    "granite": replace(_BIASED, mlp_bias="mlp_bias", multipliers=True),
    "granitemoe": replace(_BIASED, multipliers=True, routing=routes.GRANITE),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": replace(_QWEN3_5, routing=replace(routes.QWEN_SHARED, normalizes=True)),
    "qwen3_next": replace(_QWEN3_5, routing=routes.QWEN_SHARED, dense=routes.qwen_dense),
    "lfm2": replace(_LFM2, mlp_size=recurrences.lfm2_mlp_size),
    "lfm2_moe": replace(_LFM2, routing=routes.LFM2, dense=routes.lfm2_dense),
    "granitemoehybrid": replace(
        _BIASED,
        mixers={"linear_attention": "mamba2"},
        recurrence=recurrences.mamba2,
        routing=routes.GRANITE_SHARED,
        dense=lambda config, _: not config.num_local_experts,
        mlp="shared_mlp",
        gate_up=("input_linear",),
        down="output_linear",
        multipliers=True,
        mlp_size="shared_intermediate_size",
        rope_layers=lambda config: [config.position_embedding_type == "rope"] * config.num_hidden_layers,
    ),
    "phi3": Family(qkv=("qkv_proj",), gate_up=("gate_up_proj",), windows="all", partial_rope=True),
    "gemma": _GEMMA,
    "gemma2": replace(_LATER_GEMMA, soft_cap="attn_logit_softcapping", logit_cap="final_logit_softcapping"),
    "gemma3_text": replace(_GEMMA3, logit_cap="final_logit_softcapping"),
    "gemma3": replace(_GEMMA3, body="model.language_model"),  # beside a vision tower
    "gemma4_text": replace(
        _GEMMA4,
        routing=routes.GEMMA4,
        dense=lambda config, _: not config.enable_moe_block,
        layer_input_size="hidden_size_per_layer_input",
    ),
    "gemma4_unified_text": _GEMMA4,
}


def _family_of(hf_config: Any) -> Family:
    """A model with a tower is of its text model's family, unless it has a row of its own."""
    if hf_config.model_type in FAMILIES:
        return FAMILIES[hf_config.model_type]
    has_tower = any(getattr(hf_config, name, None) for name in ("vision_config", "audio_config"))
    if (model_type := (hf_config.get_text_config() if has_tower else hf_config).model_type) not in FAMILIES:
        raise NotFused(f"{model_type} is not one of its families")
    body = "text_model" if hf_config.model_type in ("idefics2", "idefics3", "smolvlm") else "language_model"
    return replace(FAMILIES[model_type], body=f"model.{body}")


def _is_tied(config: Any) -> bool:
    return bool(getattr(config, "tie_word_embeddings", False))


class Architecture:
    """One model's shape: its config, read as its family says. Raises `NotFused` for what the decoder lacks."""

    def __init__(self, hf_config: Any) -> None:
        self.family = family = _family_of(hf_config)
        self._config = config = hf_config.get_text_config()
        own_settings = set(config.per_layer_attributes) if getattr(config, "is_heterogeneous", False) else set()
        if own_settings - ({"head_dim", "num_key_value_heads"} if family.heads is head_shapes.gemma4 else set()):
            raise NotFused("the layers have configs of their own")
        if (activation := self.setting(family.activation)) not in _ACTIVATIONS:
            raise NotFused(f"the activation is {activation}")
        self.activation, self.tied = _ACTIVATIONS[activation], _is_tied(hf_config) or _is_tied(config)
        self.vocab_size: int = config.vocab_size
        self.hidden_size: int = config.hidden_size
        self.heads: int = config.num_attention_heads
        self.depth: int = config.num_hidden_layers
        self.layer_heads = [family.heads(config, index) for index in range(self.depth)]
        first = self.layer_heads[0]  # most families have the same in every layer
        self.kv_heads, self.head_dim = first.count, first.width
        self.norm_eps: float = self.setting(family.norm_eps)
        if any(own.width % 2 or self.heads % own.count for own in self.layer_heads):
            raise NotFused("the heads are of an odd width, or do not share KV heads evenly")
        scale = self.setting(family.scale) or (self.setting(family.query_scalar) or self.head_dim) ** -0.5
        self.adjacent_rope = bool(self.setting(family.adjacent_rope))
        self.layer_input_size: int = self.setting(family.layer_input_size) or 0
        if self.layer_input_size and config.vocab_size_per_layer_input < self.vocab_size:
            raise NotFused("some tokens have no inputs for each layer")
        self.embedding_scale: float = self.hidden_size**0.5 if family.scales_embedding else 1.0
        self.logit_divisor: float = config.logits_scaling if family.multipliers else 1.0
        if family.multipliers:
            # The residual is held divided by its multiplier, so results are added as they are. Only norms read it.
            scale, residual = config.attention_multiplier, config.residual_multiplier
            if min(residual, self.logit_divisor) <= 0:
                raise NotFused("a multiplier is not positive")
            self.embedding_scale, self.norm_eps = config.embedding_multiplier / residual, self.norm_eps / residual**2
        self.parts = [self._parts(index) for index in range(self.depth)]
        feed_forwards = {feed_forward for _, feed_forward in self.parts}
        self.mlp_size: int = self.setting(family.mlp_size) if feed_forwards != {"experts"} else 0
        self.experts: ExpertsSpec | None = None
        self.shared_width = 0
        if (routing := family.routing) and routing.part in feed_forwards:
            self.experts = replace(routing.spec(config), activation="silu" if routing.clamped else self.activation)
            if self.experts.activation != "silu" and not self.experts.is_plain:
                raise NotFused(f"the experts' activation is {activation}")
            if routing.shared:
                self.shared_width = math.prod(self.setting(name) or 0 for name in routing.shared_width)
        is_hybrid = any(mixer in family.mixers.values() for mixer, _ in self.parts)
        self.recurrence = family.recurrence(config) if family.recurrence and is_hybrid else None
        self.head_norms = family.head_norms if self.setting(family.has_head_norms) else ()
        soft_cap = self.setting(family.soft_cap)
        self.attention = [AttentionSpec(scale, size, soft_cap, chunked=chunked) for size, chunked in self._windows()]
        self.ropes = self._ropes()

    def setting(self, stated: str | bool | Computed | None) -> Any:
        """The value of one of the family's fields, for this model."""
        if callable(stated):
            return stated(self._config)
        return getattr(self._config, stated) if isinstance(stated, str) else stated

    @property
    def unadaptable(self) -> str | None:
        """A layer that an adapter can change in transformers' own model, and not here."""
        if self.family.parts[0] == "latent_attention":
            return "kv_b_proj"
        return "a router" if self.experts and self.family.routing and self.family.routing.linear_router else None

    def mlp_width(self, index: int) -> int:
        return self.mlp_size * (self.family.mlp_factor(self._config, index) if self.family.mlp_factor else 1)

    def _parts(self, index: int) -> tuple[str, str]:
        family, (mixer, feed_forward) = self.family, self.family.parts
        if family.mixers:
            mixer = family.mixers.get(self._config.layer_types[index], mixer)
        is_dense = family.dense and family.dense(self._config, index)
        return mixer, family.routing.part if family.routing and not is_dense else feed_forward

    def _windows(self) -> list[tuple[int | None, bool]]:
        """Each layer's window, and whether that is a chunk."""
        config = self._config
        if self.family.windows != "by_layer_type":
            return [(config.sliding_window if self.family.windows == "all" else None, False)] * self.depth
        if others := set(config.layer_types) - {"full_attention", *_WINDOWS, *self.family.mixers}:
            raise NotFused(f"it has layers of the type {min(others)}")
        return [(self.setting(_WINDOWS.get(kind)), kind == "chunked_attention") for kind in config.layer_types]

    def _ropes(self) -> list[Rope | None]:
        kinds = self._config.layer_types if self.family.rope_by_layer_type else [None] * self.depth
        widths = {kind: own.width for kind, own in zip(kinds, self.layer_heads, strict=True)}
        ropes = {kind: read_rope(self._config, width, kind, self.family.partial_rope) for kind, width in widths.items()}
        temperature = self.setting(self.family.temperature)
        unrotated = Temperature.of(self.head_dim, *temperature) if temperature else None
        rotates = self.setting(self.family.rope_layers) or [True] * self.depth
        return [ropes[kind] if rotates[index] else unrotated for index, kind in enumerate(kinds)]
